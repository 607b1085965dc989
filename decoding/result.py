"""What a step returns."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor


class FinishReason(IntEnum):
    """Why a request has ended. Where several hold, the lowest above `NONE` is reported."""

    NONE = 0
    END_ID = 1
    STOP_WORD = 2
    LENGTH = 3
    ERROR = 4


class Fault(IntEnum):
    """Why a request has finished with `ERROR`. `RequestState` stores these names."""

    NAN_LOGITS = 1
    NO_TOKEN_LEFT = 2
    UNKNOWN_ID = 3
    LONG_REWIND = 4
    NAN_DRAFT = 5
    BAD_BOUNDS = 6
    BEAM_VERIFIED = 7
    SPLIT_SEARCH = 8

    @property
    def message(self) -> str:
        return _FAULTS[self]


_FAULTS = {
    Fault.NAN_LOGITS: "its logits hold a NaN",
    Fault.NO_TOKEN_LEFT: "no token is left: every logit is masked or -inf",
    Fault.UNKNOWN_ID: "it was given a token id outside the vocabulary",
    Fault.LONG_REWIND: "rewind was asked for more tokens than it has generated, or fewer than 0",
    Fault.NAN_DRAFT: "the probability of one of its drafts is a NaN",
    Fault.BAD_BOUNDS: "cu_num_logits gives it no rows of logits, or rows that do not exist",
    Fault.BEAM_VERIFIED: "it is a beam search, whose drafts cannot be verified",
    Fault.SPLIT_SEARCH: "a step did not list all the slots of its beam search, side by side",
}


@dataclass(frozen=True)
class Beam:
    """One sequence that a beam search has found."""

    token_ids: list[int]
    """The generated tokens, with the end id or stop word."""
    score: float
    """`cum_log_prob / len(token_ids) ** length_penalty`."""
    cum_log_prob: float
    finish_reason: FinishReason
    """`NONE` for a beam that is still running."""


# Each field's dtype, and what it has an entry for. A `DecodeResult` has one position for each row.
RESULT_FIELDS = {
    "token_ids": (torch.int64, "position"),
    "top_ids": (torch.int64, "top"),
    "top_log_probs": (torch.float32, "top"),
    "log_probs": (torch.float32, "position"),
    "cum_log_probs": (torch.float32, "row"),
    "num_tokens": (torch.int32, "row"),
    "finish_reasons": (torch.int32, "row"),
    "ranks": (torch.int64, "position"),
    "entropy": (torch.float32, "position"),
    "num_kept": (torch.int32, "position"),
    "kept_ids": (torch.int64, "kept"),
}
VERIFY_FIELDS = RESULT_FIELDS | {"path": (torch.int64, "draft")}


class _Place(NamedTuple):
    """Where a field lies in its result's one allocation."""

    start: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, buffer: Tensor) -> Tensor:
        if self.dtype is torch.int64:
            return buffer.as_strided(self.shape, self.strides, self.start // 8)
        if torch.is_inference_mode_enabled() and not buffer.is_inference():
            with torch.inference_mode(False):  # the result keeps this view, and outlives the mode
                return self.view(buffer)
        view = buffer.view(self.dtype).as_strided(self.shape, self.strides, self.start // 4)
        vars(view)["__reduce_ex__"] = functools.partial(self._pickled, buffer)
        return view

    def _pickled(self, buffer: Tensor, protocol: int) -> Any:
        """As a copy, since `torch.save` refuses tensors of several dtypes in one allocation."""
        return self.view(buffer).clone().__reduce_ex__(protocol)


@functools.lru_cache(maxsize=4096)
def places(*sizes: int) -> tuple[dict[str, _Place], int]:
    """Each field's place, and the number of int64 words that hold them all.

    `sizes` is the shape of `token_ids`, and then `max_logprobs` and `max_kept`.
    """
    rows, (*positions, best, kept) = sizes[0], sizes
    shapes = {"row": (rows,), "position": (*positions,), "draft": (rows, sizes[1] - 1)}
    shapes |= {"top": (*positions, best), "kept": (*positions, kept)}
    found, end = {}, 0
    for name, (dtype, kind) in (RESULT_FIELDS if len(sizes) == 3 else VERIFY_FIELDS).items():
        shape = shapes[kind]
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        end += -end % dtype.itemsize
        found[name] = _Place(end, dtype, shape, strides)
        end += math.prod(shape) * dtype.itemsize
    return found, -(-end // 8)


class DecodeResult:
    """The tensors of one step, on the decoder's device, with one row per row of logits.

    They are views of one allocation, each made when it is first read.
    """

    token_ids: Tensor
    """int64 `[B]`."""
    num_tokens: Tensor
    """int32 `[B]`: 1, or 0 for a skipped, frozen or failed row."""
    finish_reasons: Tensor
    """int32 `[B]`: values of `FinishReason`."""
    log_probs: Tensor
    """float32 `[B]`; 0 where not asked for."""
    cum_log_probs: Tensor
    """float32 `[B]`: the sum over the request's output; 0 where not asked for."""
    top_ids: Tensor
    """int64 `[B, max_logprobs]`, best first; -1 in unused places."""
    top_log_probs: Tensor
    """float32 `[B, max_logprobs]`; -inf in unused places."""
    ranks: Tensor
    """int64 `[B]` with `return_rank`: how many values are at least the token's; 0 elsewhere."""
    entropy: Tensor
    """float32 `[B]` with `return_entropy`, in nats; 0 elsewhere."""
    num_kept: Tensor
    """int32 `[B]` with `return_kept`: how many tokens could have been drawn; 0 elsewhere."""
    kept_ids: Tensor
    """int64 `[B, max_kept]`: those tokens in any order, then -1; all -1 if they do not fit."""
    probs: Tensor | None = None
    """float32 `[B, vocab_size]` with `return_probs`: the distribution of the draw."""
    parents: Tensor | None = None
    """int64 `[B]`, if `max_beam_width` > 1: the row whose sequence each row's token continues."""
    _whole = True  # whether all of `_buffer` is its own

    def __init__(
        self, rows: int, max_logprobs: int, device: torch.device, max_kept: int = 0
    ) -> None:
        self._shape = shape = rows, max_logprobs, max_kept
        self._buffer = torch.empty(places(*shape)[1], dtype=torch.int64, device=device)

    def __getattr__(self, name: str) -> Tensor:
        if name not in RESULT_FIELDS:
            raise AttributeError(f"a DecodeResult has no {name!r}")
        view = self.__dict__[name] = places(*self._shape)[0][name].view(self._buffer)
        return view

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "DecodeResult":
        """A copy on another device, in one transfer, and one more each for `probs` and `parents`.

        With `non_blocking`, the first use of a copy on the CPU waits until it has arrived, and for
        no later work.
        """
        names = "_buffer", "probs", "parents"
        return _copy(DecodeResult, self, names, device, non_blocking)

    def _rows(self, rows: slice) -> "DecodeResult":
        """Views of some rows, for the torch back end to fill."""
        part = DecodeResult.__new__(DecodeResult)
        vars(part).update({name: getattr(self, name)[rows] for name in RESULT_FIELDS})
        part._shape, part._buffer = (len(part.token_ids), *self._shape[1:]), self._buffer
        part._whole = False
        part.probs = None if self.probs is None else self.probs[rows]
        return part

    def _make_parents(self, themselves: bool) -> None:
        """Allocate `parents`; with `themselves`, for a step in which each row continues itself."""
        rows, device = self._shape[0], self._buffer.device
        if self.parents is None:
            self.parents = torch.empty(rows, dtype=torch.int64, device=device)
        if themselves:
            with torch.inference_mode():
                torch.arange(rows, out=self.parents)

    def __repr__(self) -> str:
        return f"DecodeResult(token_ids={self.token_ids}, finish_reasons={self.finish_reasons})"


@dataclass(frozen=True, eq=False)
class VerifyResult:
    """The tensors of one verification of K drafts per row, on the decoder's device.

    Like those of a `DecodeResult`, they are views of one allocation.
    """

    token_ids: Tensor
    """int64 `[B, K + 1]`: the tokens that were added, then -1."""
    path: Tensor
    """int64 `[B, K]`: the indices of the accepted drafts, then -1."""
    num_tokens: Tensor
    """int32 `[B]`: how many tokens were added; 0 for a skipped or frozen row."""
    finish_reasons: Tensor
    """int32 `[B]`: values of `FinishReason`."""
    log_probs: Tensor
    """float32 `[B, K + 1]`; 0 where not asked for, and in unused places."""
    cum_log_probs: Tensor
    """float32 `[B]`: the sum over the request's output; 0 where not asked for."""
    top_ids: Tensor
    """int64 `[B, K + 1, max_logprobs]`, best first; -1 in unused places."""
    top_log_probs: Tensor
    """float32 `[B, K + 1, max_logprobs]`; -inf in unused places."""
    ranks: Tensor = field(default_factory=lambda: None)  # type: ignore[assignment]
    """int64 `[B, K + 1]`; 0 where not asked for, and in unused places."""
    entropy: Tensor = field(default_factory=lambda: None)  # type: ignore[assignment]
    """float32 `[B, K + 1]`; likewise."""
    num_kept: Tensor = field(default_factory=lambda: None)  # type: ignore[assignment]
    """int32 `[B, K + 1]`; likewise."""
    kept_ids: Tensor = field(default_factory=lambda: None)  # type: ignore[assignment]
    """int64 `[B, K + 1, max_kept]`; -1 in unused places."""

    def __post_init__(self) -> None:
        for name in ("ranks", "entropy", "num_kept", "kept_ids"):
            if getattr(self, name) is None:
                dtype, kind = RESULT_FIELDS[name]
                shape = *self.token_ids.shape, *[0] * (kind == "kept")
                object.__setattr__(self, name, self.token_ids.new_zeros(shape, dtype=dtype))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "VerifyResult":
        """A copy on another device, in one transfer. `non_blocking` is as for a `DecodeResult`."""
        names = ["_buffer"] if "_buffer" in vars(self) else VERIFY_FIELDS  # a caller has built it
        return _copy(VerifyResult, self, names, device, non_blocking)

    @classmethod
    def _empty(cls, shape: tuple[int, ...], device: torch.device) -> "VerifyResult":
        result = cls.__new__(cls)
        buffer = torch.empty(places(*shape)[1], dtype=torch.int64, device=device)
        result.__dict__.update(_shape=shape, _buffer=buffer)
        return result

    def __getattr__(self, name: str) -> Any:
        if name not in VERIFY_FIELDS:
            raise AttributeError(f"a VerifyResult has no {name!r}")
        view = self.__dict__[name] = places(*self._shape)[0][name].view(self._buffer)
        return view


class _Arriving:
    """A result whose copy to the host has been queued. Any use waits, and makes it a plain one.

    As a class of its own, it costs the results of steps nothing.
    """

    def __getattribute__(self, name: str) -> Any:
        _, plain = type(self).__bases__
        object.__getattribute__(self, "_arrival").synchronize()
        object.__setattr__(self, "__class__", plain)
        vars(self).pop("_arrival", None)
        return getattr(self, name)


_ARRIVING = {cls: type(cls.__name__, (_Arriving, cls), {}) for cls in (DecodeResult, VerifyResult)}
_Result = TypeVar("_Result", DecodeResult, VerifyResult)


def _await(copy: DecodeResult | VerifyResult, arrival: torch.Event) -> None:
    vars(copy)["_arrival"] = arrival
    object.__setattr__(copy, "__class__", _ARRIVING[type(copy)])


def _copy(
    cls: type[_Result],
    result: _Result,
    names: Iterable[str],
    device: torch.device | str,
    non_blocking: bool,
) -> _Result:
    """A result with copies of the tensors that have these names."""
    device, own = torch.device(device), vars(result)
    tensors = {name: own[name] for name in names if own.get(name) is not None}
    values: dict[str, Any] = {
        name: tensor.to(device, non_blocking=non_blocking, copy=True)
        for name, tensor in tensors.items()
    }
    if "_shape" in own:
        values["_shape"] = own["_shape"]
    copy, source = cls.__new__(cls), next(iter(tensors.values())).device
    vars(copy).update(values)
    if non_blocking and device.type == "cpu" != source.type:
        _await(copy, torch.accelerator.current_stream(source).record_event())
    return copy
