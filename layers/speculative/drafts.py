"""Checks of the arguments of a verification, as far as the host can see them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.portable.verify import Drafts
from decoding.layers.core import inputs
from decoding.layers.core.slots import Slots

DraftIds = Tensor | Sequence[Sequence[int]]
DraftParents = Tensor | Sequence[int] | Sequence[Sequence[int]]


def adjacent(tensor: Tensor) -> Tensor:
    """The tensor, or a copy in which the last dimension is contiguous."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _check_shape(tensor: Tensor, name: str, logits: Tensor, *wanted: int) -> None:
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


def _on_device(shared: Slots, values: Any, name: str, width: int, limit: int) -> Tensor:
    """An int32 or int64 matrix. Values from the host must be from -1 to below `limit`."""
    on_host = not isinstance(values, Tensor) or (values.is_cpu and shared.device.type != "cpu")
    tensor = values if isinstance(values, Tensor) else _padded(values, name, width)
    inputs.check_integers(tensor, name)
    inputs.check_tensor(tensor, name, 2, tensor.device if on_host else shared.device)
    if tensor.dtype not in (torch.int32, torch.int64):
        tensor = tensor.long()
    if not on_host:
        return tensor
    shared._refuse_capture(f"{name} from the host (pass a tensor on the device instead)")
    if not tensor.numel():
        return torch.empty_like(tensor, device=shared.device)
    for extreme in map(int, tensor.aminmax()):
        if not -1 <= extreme < limit:
            raise ValueError(f"{name} holds {extreme}; its values must be from -1 to {limit - 1}")
    return shared.backend.upload(tensor)


def _parents(shared: Slots, parents: Any, logits: Tensor) -> Tensor:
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
    tensor = adjacent(_on_device(shared, parents, "draft_parents", count, count))
    tensor = tensor.expand(rows, -1) if shared_tree else tensor
    _check_shape(tensor, "draft_parents", logits, rows, count)
    return tensor


def _probs(shared: Slots, probs: Tensor, logits: Tensor) -> Tensor:
    inputs.check_tensor(probs, "draft_probs", 3, shared.device)
    inputs.check_dtype(probs.dtype, "draft_probs")
    _check_shape(probs, "draft_probs", logits, logits.shape[0], logits.shape[1] - 1)
    if probs.shape[2] < (vocab := shared.capacity.vocab_size):
        raise ValueError(
            f"draft_probs has {probs.shape[2]} columns, but needs at least vocab_size={vocab}"
        )
    return adjacent(probs.float())


def check_drafts(
    shared: Slots,
    logits: Tensor,
    ids: DraftIds,
    probs: Tensor | None,
    parents: DraftParents | None,
    max_depth: int | None,
) -> Drafts:
    """The drafts that go with checked logits."""
    rows, count = logits.shape[0], logits.shape[1] - 1
    shared.capacity.require("max_draft_tokens", count, f"a draft of {count} tokens")
    ids = _on_device(shared, ids, "draft_ids", count, shared.capacity.vocab_size).contiguous()
    _check_shape(ids, "draft_ids", logits, rows, count)
    if parents is None:
        if max_depth is not None:
            raise ValueError("max_depth is the depth of a tree, and needs draft_parents")
        return Drafts(ids, None if probs is None else _probs(shared, probs, logits), None, count)
    if probs is not None:
        raise ValueError("a tree (draft_parents) is verified without draft_probs")
    depth = count if max_depth is None else operator.index(max_depth)
    if depth < 0:
        raise ValueError(f"max_depth must be at least 0, not {depth}")
    return Drafts(ids, None, _parents(shared, parents, logits), min(depth, count))


def check_bitmasks(bitmask: Tensor, logits: Tensor) -> Tensor:
    """Return the masks of all positions, with adjacent words."""
    inputs.check_tensor(bitmask, "token_bitmask", 3, logits.device)
    if bitmask.dtype != torch.int32:
        raise TypeError(f"token_bitmask must be int32, not {bitmask.dtype}")
    _check_shape(bitmask, "token_bitmask", logits, *logits.shape[:2])
    return adjacent(bitmask)
