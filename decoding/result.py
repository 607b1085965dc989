"""What a step returns."""

import functools
from dataclasses import dataclass, field
from enum import IntEnum

import torch
from torch import Tensor


class FinishReason(IntEnum):
    """Why a request has ended. Where several hold, the lowest above `NONE` is reported."""

    NONE = 0
    END_ID = 1
    STOP_WORD = 2
    LENGTH = 3
    ERROR = 4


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


# Each field's dtype, and whether it has `max_logprobs` columns.
RESULT_FIELDS = {
    "token_ids": (torch.int64, False),
    "top_ids": (torch.int64, True),
    "top_log_probs": (torch.float32, True),
    "log_probs": (torch.float32, False),
    "cum_log_probs": (torch.float32, False),
    "num_tokens": (torch.int32, False),
    "finish_reasons": (torch.int32, False),
    "ranks": (torch.int64, False),
}


@functools.lru_cache(maxsize=4096)
def _offsets(rows: int, top: int) -> tuple[tuple[int, ...], int]:
    """The byte at which each field starts, and the number of int64 words that hold them all."""
    starts, end = [], 0
    for dtype, wide in RESULT_FIELDS.values():
        end += -end % dtype.itemsize
        starts.append(end)
        end += rows * (top if wide else 1) * dtype.itemsize
    return tuple(starts), -(-end // 8)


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
    probs: Tensor | None = None
    """float32 `[B, vocab_size]` with `return_probs`: the distribution of the draw."""
    parents: Tensor | None = None
    """int64 `[B]`, if `max_beam_width` > 1: the row whose sequence each row's token continues."""

    def __init__(self, rows: int, max_logprobs: int, device: torch.device) -> None:
        self._shape = rows, max_logprobs
        self._starts, words = _offsets(rows, max_logprobs)
        self._buffer = torch.empty(words, dtype=torch.int64, device=device)

    def __getattr__(self, name: str) -> Tensor:
        if name not in RESULT_FIELDS:
            raise AttributeError(f"a DecodeResult has no {name!r}")
        dtype, wide = RESULT_FIELDS[name]
        start = self._starts[list(RESULT_FIELDS).index(name)] // dtype.itemsize
        words = self._buffer if dtype is torch.int64 else self._buffer.view(dtype)
        rows, top = self._shape
        shape, strides = ((rows, top), (top, 1)) if wide else ((rows,), (1,))
        view = self.__dict__[name] = words.as_strided(shape, strides, start)
        return view

    def _rows(self, rows: slice) -> "DecodeResult":
        """Views of some rows, for the torch back end to fill."""
        part = DecodeResult.__new__(DecodeResult)
        vars(part).update({name: getattr(self, name)[rows] for name in RESULT_FIELDS})
        part._shape, part._buffer = tuple(part.top_ids.shape), self._buffer  # type: ignore[assignment]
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
    """The tensors of one verification of K drafts per row, on the decoder's device."""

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
    ranks: Tensor = field(default=None)  # type: ignore[assignment]
    """int64 `[B, K + 1]`; 0 where not asked for, and in unused places."""

    def __post_init__(self) -> None:
        if self.ranks is None:
            object.__setattr__(self, "ranks", torch.zeros_like(self.token_ids))

    @classmethod
    def _empty(cls, rows: int, positions: int, top: int, device: torch.device) -> "VerifyResult":
        def empty(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty((rows, *shape), dtype=dtype, device=device)

        return cls(
            token_ids=empty(torch.int64, positions),
            path=empty(torch.int64, positions - 1),
            num_tokens=empty(torch.int32),
            finish_reasons=empty(torch.int32),
            log_probs=empty(torch.float32, positions),
            cum_log_probs=empty(torch.float32),
            top_ids=empty(torch.int64, positions, top),
            top_log_probs=empty(torch.float32, positions, top),
            ranks=empty(torch.int64, positions),
        )


VERIFY_FIELDS = tuple(VerifyResult.__annotations__)
