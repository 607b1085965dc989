"""Checks of the arguments of a verification, as far as the host can see them."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decoding.kernels.checks import adjacent, check_dtype, check_integers, check_tensor
from decoding.kernels.protocol import Drafts
from decoding.layers.core import inputs
from decoding.layers.core.slots import Slots

DraftIds = Tensor | Sequence[Sequence[int]]
DraftParents = Tensor | Sequence[int] | Sequence[Sequence[int]]


class DraftArguments(NamedTuple):
    """What `verify` was told about the drafts."""

    ids: DraftIds
    probs: Tensor | None
    parents: DraftParents | None
    max_depth: int | None
    starts: Tensor | None  # `cu_num_logits`
    logits: Tensor | None
    block: bool


def check_shape(tensor: Tensor, name: str, logits: Tensor, *wanted: int) -> None:
    if tensor.shape[: len(wanted)] != wanted:
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}, but must start with {list(wanted)} to go "
            f"with logits of the shape {list(logits.shape)}"
        )


def _padded(rows: Any, name: str, width: int) -> Tensor:
    """Lists of at most `width` integers, filled up with -1."""
    if not hasattr(rows, "__len__"):
        raise TypeError(f"{name} must be a tensor or lists of integers, not {rows!r:.80}")
    lists = [inputs.integer_list(row, f"each row of {name}") for row in rows]
    for row in lists:
        if len(row) > width:
            raise ValueError(f"{name} has a row of {len(row)}, but logits has room for {width}")
        if any(abs(value) >= 2**63 for value in row):
            raise ValueError(f"{name} holds {max(row, key=abs)}, which is out of range")
    filled = [row + [-1] * (width - len(row)) for row in lists]
    return torch.tensor(filled, dtype=torch.int64, device="cpu").view(len(lists), width)


def _on_device(slots: Slots, values: Any, name: str, width: int, limit: int) -> Tensor:
    """An int32 or int64 matrix. Values from the host must be from -1 to below `limit`."""
    on_host = not isinstance(values, Tensor) or (values.is_cpu and slots.device.type != "cpu")
    tensor = values if isinstance(values, Tensor) else _padded(values, name, width)
    check_integers(tensor, name)
    check_tensor(tensor, name, 2, tensor.device if on_host else slots.device)
    if tensor.dtype not in (torch.int32, torch.int64):
        tensor = tensor.long()
    if not on_host:
        return tensor
    slots.refuse_capture(f"{name} from the host (pass a tensor on the device instead)")
    if not tensor.numel():
        return torch.empty_like(tensor, device=slots.device)
    for extreme in map(int, tensor.aminmax()):
        if not -1 <= extreme < limit:
            raise ValueError(f"{name} holds {extreme}; its values must be from -1 to {limit - 1}")
    return slots.backend.sequences.upload(tensor)


def _parents(slots: Slots, parents: Any, logits: Tensor, rows: int, count: int) -> Tensor:
    if isinstance(parents, Tensor):
        shared_tree = parents.dim() == 1
    else:
        shared_tree = isinstance(parents, Sequence) and not any(
            isinstance(row, Sequence) for row in parents
        )
    if shared_tree and len(parents) != count:
        raise ValueError(f"draft_parents has {len(parents)} entries, but there are {count} drafts")
    if shared_tree:
        parents = parents[None] if isinstance(parents, Tensor) else [parents]
    tensor = adjacent(_on_device(slots, parents, "draft_parents", count, count))
    tensor = tensor.expand(rows, -1) if shared_tree else tensor
    check_shape(tensor, "draft_parents", logits, rows, count)
    return tensor


def _probs(
    slots: Slots, given: DraftArguments, logits: Tensor, rows: int, count: int
) -> Tensor | None:
    if given.probs is not None and given.logits is not None:
        raise ValueError("pass draft_probs or draft_logits, not both")
    name, tensor = (
        ("draft_probs", given.probs) if given.logits is None else ("draft_logits", given.logits)
    )
    if tensor is None:
        return None
    check_tensor(tensor, name, 3, slots.device)
    check_dtype(tensor.dtype, name)
    check_shape(tensor, name, logits, rows, count)
    if not tensor.shape[2]:
        raise ValueError(f"{name} has no columns")
    if given.logits is not None:
        return tensor.detach()[:, :, : slots.capacity.vocab_size].softmax(2, dtype=torch.float32)
    return adjacent(tensor.float())


def _starts(slots: Slots, starts: Tensor, logits: Tensor, rows: int) -> Tensor:
    check_tensor(starts, "cu_num_logits", 1, slots.device)
    check_integers(starts, "cu_num_logits")
    if len(starts) != rows + 1:
        raise ValueError(
            f"cu_num_logits has {len(starts)} entries, but {rows} rows need {rows + 1}"
        )
    if rows and not len(logits):
        raise ValueError(f"logits has no row, but batch_slots has {rows}")
    return (starts if starts.dtype is torch.int32 else starts.long()).contiguous()


def _count(ids: Any) -> int:
    """K, where the logits do not tell it. Anything but a matrix is refused later."""
    if isinstance(ids, Tensor):
        return ids.shape[-1] if ids.dim() else 0
    lists = ids if isinstance(ids, Sequence) else ()
    return max((len(row) for row in lists if hasattr(row, "__len__")), default=0)


def check_drafts(slots: Slots, logits: Tensor, rows: int, given: DraftArguments) -> Drafts:
    """The drafts that go with checked logits, and with this many slots."""
    if given.starts is None:
        if not logits.shape[1]:
            raise ValueError(f"logits must have the shape [B, K + 1, V], not {list(logits.shape)}")
        inputs.check_count(logits.shape[0], "logits", rows)
        starts, count = None, logits.shape[1] - 1
    else:
        starts, count = _starts(slots, given.starts, logits, rows), _count(given.ids)
    slots.capacity.require("max_draft_tokens", count, f"a draft of {count} tokens")
    ids = _on_device(slots, given.ids, "draft_ids", count, slots.capacity.vocab_size).contiguous()
    check_shape(ids, "draft_ids", logits, rows, count)
    if given.parents is None:
        if given.max_depth is not None:
            raise ValueError("max_depth is the depth of a tree, and needs draft_parents")
        return Drafts(ids, _probs(slots, given, logits, rows, count), None, count, starts)
    if given.probs is not None or given.logits is not None:
        raise ValueError("a tree (draft_parents) is verified without draft_probs")
    depth = count if given.max_depth is None else operator.index(given.max_depth)
    if depth < 0:
        raise ValueError(f"max_depth must be at least 0, not {depth}")
    parents = _parents(slots, given.parents, logits, rows, count)
    return Drafts(ids, None, parents, min(depth, count), starts)
