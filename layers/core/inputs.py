"""Checks of what callers pass in, as far as the host can see it."""

import math
import operator
import struct
from array import array
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.checks import check_integers, check_tensor
from decoding.kernels.protocol import TokenRows
from decoding.params import FLOAT32_MAX, SamplingParams

BatchSlots = Sequence[int] | Tensor
TokenLists = Sequence[Sequence[int] | Tensor] | Tensor

_NO_TOKENS = torch.empty(0, dtype=torch.int64, device="cpu")


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device as tensors on it report it. The default is the GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch {torch.__version__} finds no GPU")
    return torch.empty(0, device=device).device


def check_count(given: int, name: str, slots: int, of: str = "batch_slots") -> None:
    if given != slots:
        raise ValueError(f"{name} has {given} rows, but {of} has {slots}")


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


def check_slots(
    slots: list[int], limit: int, live: Set[int] | None, may_skip: bool, name: str = "batch_slots"
) -> None:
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
                f"{name} holds the slot {slot}, which is out of range: with "
                f"max_batch_size={limit}, slots are 0 to {limit - 1}"
            )
        if slot in seen:
            raise ValueError(f"{name} holds the slot {slot} twice; no slot may be repeated")
        if live is not None and slot not in live:
            raise ValueError(f"{name} holds the slot {slot}, which is free; call setup first")
        seen.add(slot)


def _extend(tokens: "array[int]", row: Any, name: str) -> None:
    try:
        ids = row if isinstance(row, list) else list(row)
        tokens.frombytes(struct.pack(f"{len(ids)}q", *ids))  # twice as fast as `fromlist`
    except (TypeError, struct.error):
        if isinstance(row, Sequence) and all(isinstance(token, int) for token in row):
            largest = max(row, key=abs)
            raise ValueError(f"{name} holds the token id {largest}, which is none") from None
        raise TypeError(
            f"{name} must hold one list of token ids per slot, not {row!r:.80}"
        ) from None


def _joined(rows: TokenLists, name: str) -> TokenRows:
    """Lists and flat tensors, end to end. Adjacent lists become one tensor."""
    parts: list[Tensor] = []
    listed, bounds = array("q"), [0]
    for row in rows:
        if not isinstance(row, Tensor):
            before = len(listed)
            _extend(listed, row, name)
            bounds.append(bounds[-1] + len(listed) - before)
            continue
        check_integers(row, name)
        if row.dim() != 1:
            raise ValueError(f"each row of {name} must be flat, not of shape {list(row.shape)}")
        if listed:
            parts.append(torch.frombuffer(listed, dtype=torch.int64))
            listed = array("q")
        if length := row.shape[0]:
            parts.append(row)
        bounds.append(bounds[-1] + length)
    if listed:
        parts.append(torch.frombuffer(listed, dtype=torch.int64))
        if len(parts) == 1:
            return TokenRows(parts[0], bounds)
    if len(places := {part.device for part in parts}) > 1:
        raise ValueError(f"{name} mixes the devices {places}; put all its rows on one")
    flat = torch.cat(parts) if len(parts) > 1 else parts[0] if parts else _NO_TOKENS
    return TokenRows(flat.long().contiguous(), bounds)


def check_ids(tokens: Tensor, name: str, capacity: Capacity, device: torch.device) -> None:
    """Refuse ids outside the vocabulary, unless only the device can see them."""
    if not tokens.is_cpu:
        check_tensor(tokens, name, tokens.dim(), device)
    elif tokens.numel():
        for extreme in tokens.aminmax():
            capacity.require_id(int(extreme), name)


def token_rows(
    rows: TokenLists | None,
    name: str,
    slots: int,
    capacity: Capacity,
    device: torch.device,
    any_id: bool = False,
) -> TokenRows:
    """One list of tokens per slot, end to end, on the host or on the device."""
    if rows is None or slots == len(rows) == 0:
        return TokenRows(_NO_TOKENS, [0] * (slots + 1))
    check_count(len(rows), name, slots)
    if isinstance(rows, Tensor) and rows.dim() == 2:
        check_integers(rows, name)
        bounds = [row * rows.shape[1] for row in range(slots + 1)]
        found = TokenRows(rows.reshape(-1).long().contiguous(), bounds, padded=True)
        if rows.is_cpu and (rows[:, -1:] == -1).any():
            found = found.trimmed()
    else:
        found = _joined(rows, name)
    if not (any_id and found.flat.is_cpu):
        check_ids(found.flat, name, capacity, device)
    return found


def new_tokens(
    tokens: Any, slots: int, capacity: Capacity, device: torch.device
) -> TokenRows | Tensor:
    """The argument of `append`, as rows or as an int64 matrix."""
    if not isinstance(tokens, Tensor):
        if not hasattr(tokens, "__len__"):
            raise TypeError(f"tokens must hold a token or a list for each slot, not {tokens!r}")
        lists = [row if getattr(row, "ndim", hasattr(row, "__len__")) else [row] for row in tokens]
        return token_rows(lists, "tokens", slots, capacity, device)
    check_integers(tokens, "tokens")
    if tokens.dim() not in (1, 2):
        raise ValueError(f"tokens must have the shape [B] or [B, n], not {list(tokens.shape)}")
    check_count(len(tokens), "tokens", slots)
    rows = (tokens if tokens.dim() == 2 else tokens[:, None]).long()
    if rows.device != device:
        check_ids(rows.clamp(min=0), "tokens", capacity, device)
    return rows


def sums(
    given: Sequence[float] | Tensor | None, slots: int, device: torch.device
) -> list[float] | Tensor:
    """`cum_log_probs` as numbers, or as a tensor if they are on the device."""
    if given is None:
        return [0.0] * slots
    check_count(len(given), "cum_log_probs", slots)
    if isinstance(given, Tensor) and not given.is_cpu:
        check_tensor(given, "cum_log_probs", 1, device)
        return given.detach().float()
    values = [float(value) for value in given]
    for value in values:
        if value > FLOAT32_MAX or -math.inf < value < -FLOAT32_MAX:
            raise ValueError(f"cum_log_probs must be sums of log-probs in float32, not {value}")
    return values


def seeds(
    given: Sequence[int] | Tensor | None, params: Sequence[SamplingParams]
) -> Sequence[int | None]:
    """Each request's seed, or None if it needs a fresh one."""
    if given is None:
        return [each.seed for each in params]
    return given_seeds(given, len(params), "batch_slots")


def given_seeds(given: Sequence[int] | Tensor, slots: int, of: str) -> list[int]:
    values = integer_list(given, "seeds")
    check_count(len(values), "seeds", slots, of)
    for seed in (min(values, default=0), max(values, default=0)):
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"seeds must be from -2**63 to 2**64 - 1, not {seed}")
    return values
