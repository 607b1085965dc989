"""Checks of what callers pass in, as far as the host can see it."""

import itertools
import operator
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.jit.program import DTYPES
from decoding.kernels.protocol import TokenRows

BatchSlots = Sequence[int] | Tensor
TokenLists = Sequence[Sequence[int] | Tensor] | Tensor

_INTEGERS = frozenset((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device as tensors on it report it. The default is the GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch {torch.__version__} finds no GPU")
    return torch.empty(0, device=device).device


def check_dtype(dtype: torch.dtype, name: str = "logits") -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}")


def check_tensor(tensor: Any, name: str, dims: int, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != dims:
        raise ValueError(f"{name} must have {dims} dimensions, not the shape {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on the device {tensor.device}, but must be on {device}")


def check_integers(tensor: Tensor, name: str) -> None:
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold integers, not the dtype {tensor.dtype}")


def check_count(given: int, name: str, slots: int) -> None:
    if given != slots:
        raise ValueError(f"{name} has {given} rows, but batch_slots has {slots}")


def check_logits(logits: Tensor, capacity: Capacity, device: torch.device) -> int:
    """Return the number of rows."""
    check_tensor(logits, "logits", 2, device)
    check_dtype(logits.dtype)
    rows, columns = logits.shape
    if columns < capacity.vocab_size:
        raise ValueError(
            f"logits has the shape {[rows, columns]}, but needs at least "
            f"vocab_size={capacity.vocab_size} columns"
        )
    if rows > capacity.max_rows:
        capacity.require("max_rows", rows, f"a batch of {rows} rows")
    return rows


def check_bitmask(bitmask: Tensor, rows: int, device: torch.device) -> Tensor:
    """Return the mask with adjacent words."""
    check_tensor(bitmask, "token_bitmask", 2, device)
    if bitmask.dtype != torch.int32:
        raise TypeError(f"token_bitmask must be int32, not {bitmask.dtype}")
    check_count(len(bitmask), "token_bitmask", rows)
    return bitmask if bitmask.stride(1) == 1 else bitmask.contiguous()


def integer_list(values: Any, name: str) -> list[int]:
    """A list of Python integers from any sequence of integers. A GPU tensor synchronises."""
    if isinstance(values, Tensor):
        check_integers(values, name)
        values = values.tolist()
    try:
        return list(map(operator.index, values))
    except TypeError:
        raise TypeError(
            f"{name} must be a list or tensor of integers, not {values!r:.80}"
        ) from None


def check_slots(slots: list[int], limit: int, live: set[int] | None, may_skip: bool) -> None:
    """Refuse slots that are out of range or repeated, or not among `live` if that is given."""
    distinct = set(slots)
    skipped = slots.count(-1) if may_skip and -1 in distinct else 0
    if skipped:
        distinct.remove(-1)
    if live is not None and len(distinct) + skipped == len(slots) and distinct <= live:
        return
    seen = set()
    for slot in slots:
        if slot == -1 and may_skip:
            continue
        if not 0 <= slot < limit:
            raise ValueError(
                f"batch_slots holds the slot {slot}, which is out of range: with "
                f"max_batch_size={limit}, slots are 0 to {limit - 1}"
            )
        if slot in seen:
            raise ValueError(f"batch_slots holds the slot {slot} twice; no slot may be repeated")
        if live is not None and slot not in live:
            raise ValueError(f"batch_slots holds the slot {slot}, which is free; call setup first")
        seen.add(slot)


def _token_tensor(row: Any, name: str) -> Tensor:
    if isinstance(row, Tensor):
        check_integers(row, name)
        if row.dim() != 1:
            raise ValueError(f"each row of {name} must be flat, not of shape {list(row.shape)}")
        return row
    try:
        items = array("q", row if isinstance(row, list) else list(row))
    except TypeError:
        raise TypeError(
            f"{name} must hold one list of token ids per slot, not {row!r:.80}"
        ) from None
    except OverflowError:
        raise ValueError(f"{name} holds the token id {max(row, key=abs)}, which is none") from None
    if not items:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return torch.frombuffer(items, dtype=torch.int64)


def check_ids(tokens: Tensor, name: str, capacity: Capacity, device: torch.device) -> None:
    """Refuse ids outside the vocabulary, unless only the device can see them."""
    if not tokens.is_cpu:
        check_tensor(tokens, name, tokens.dim(), device)
    elif tokens.numel():
        for extreme in tokens.aminmax():
            capacity.require_id(int(extreme), name)


def token_rows(
    rows: TokenLists | None, name: str, slots: int, capacity: Capacity, device: torch.device
) -> TokenRows:
    """One list of tokens per slot, end to end, on the host or on the device."""
    if rows is None or slots == len(rows) == 0:
        return TokenRows(torch.empty(0, dtype=torch.int64, device="cpu"), [0] * (slots + 1))
    check_count(len(rows), name, slots)
    if isinstance(rows, Tensor) and rows.dim() == 2:
        check_integers(rows, name)
        flat, bounds = rows.reshape(-1), [row * rows.shape[1] for row in range(slots + 1)]
    else:
        parts = [_token_tensor(row, name) for row in rows]
        bounds = [0, *itertools.accumulate(part.shape[0] for part in parts)]
        parts = [part for part in parts if part.shape[0]] or parts[:1]
        if len(places := {part.device for part in parts}) > 1:
            raise ValueError(f"{name} mixes the devices {places}; put all its rows on one")
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
    check_ids(flat, name, capacity, device)
    return TokenRows(flat.long().contiguous(), bounds)
