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


def _parents(slots: Slots, parents: Any, logits: Tensor) -> Tensor:
    rows, count = logits.shape[0], logits.shape[1] - 1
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


def _probs(slots: Slots, probs: Tensor, logits: Tensor) -> Tensor:
    check_tensor(probs, "draft_probs", 3, slots.device)
    check_dtype(probs.dtype, "draft_probs")
    check_shape(probs, "draft_probs", logits, logits.shape[0], logits.shape[1] - 1)
    if probs.shape[2] < (vocab := slots.capacity.vocab_size):
        raise ValueError(
            f"draft_probs has {probs.shape[2]} columns, but needs at least vocab_size={vocab}"
        )
    return adjacent(probs.float())


def check_drafts(slots: Slots, logits: Tensor, given: DraftArguments) -> Drafts:
    """The drafts that go with checked logits."""
    ids, probs, parents, max_depth = given
    rows, count = logits.shape[0], logits.shape[1] - 1
    slots.capacity.require("max_draft_tokens", count, f"a draft of {count} tokens")
    ids = _on_device(slots, ids, "draft_ids", count, slots.capacity.vocab_size).contiguous()
    check_shape(ids, "draft_ids", logits, rows, count)
    if parents is None:
        if max_depth is not None:
            raise ValueError("max_depth is the depth of a tree, and needs draft_parents")
        return Drafts(ids, None if probs is None else _probs(slots, probs, logits), None, count)
    if probs is not None:
        raise ValueError("a tree (draft_parents) is verified without draft_probs")
    depth = count if max_depth is None else operator.index(max_depth)
    if depth < 0:
        raise ValueError(f"max_depth must be at least 0, not {depth}")
    return Drafts(ids, None, _parents(slots, parents, logits), min(depth, count))
