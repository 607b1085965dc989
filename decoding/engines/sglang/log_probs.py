"""A step's log-probs, in the forms of SGLang's `LogitsProcessorOutput`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding import DecodeResult
from decoding.engines.sglang.slots import Served

_LOWEST = torch.finfo(torch.float32).min  # SGLang reports this for -inf, which JSON lacks


class LogProbs:
    """What the rows of one batch have asked for. A row that is not ours is None."""

    def __init__(self, served: Sequence[Served | None]) -> None:
        self._rows = len(served)
        self._best: dict[int, int] = {}
        self._given: dict[int, tuple[int, list[int]]] = {}
        self._width = 0
        self._has_extras = False
        for row, each in enumerate(served):
            if each is None or each.params.logprobs is None:
                continue
            count, ids = each.params.logprobs, each.params.logprob_ids
            if count:
                self._best[row] = count
            if each.wants_given_ids:
                self._given[row] = count, list(ids)
            self._width = max(self._width, count + len(ids))
            self._has_extras |= each.has_extras
        self._counts = set(self._best.values())

    def write(self, step: DecodeResult, output: Any, masked: bool) -> None:
        """Report a step in which every row is ours. `masked` tells whether it had a grammar."""
        output.next_token_logprobs = step.log_probs
        if not (self._best or self._given):
            return
        values, ids = self._tables(step, masked)
        if self._counts == {self._width}:
            # SGLang takes one tensor for all rows, and does not read those that asked for none.
            output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = values, ids
        elif self._best:
            output.next_token_top_logprobs_val = [values[0, :0]] * self._rows
            output.next_token_top_logprobs_idx = [ids[0, :0]] * self._rows
            self._put_best(values, ids, output)
        if self._given:
            output.next_token_token_ids_logprobs_val = [values[0, :0]] * self._rows
            output.next_token_token_ids_logprobs_idx = [[]] * self._rows
            self._put_given(values, output)

    def merge(self, step: DecodeResult, output: Any, ours: Tensor, masked: bool) -> None:
        """Replace our rows in what the stock sampler has reported for the whole batch."""
        output.next_token_logprobs = torch.where(ours, step.log_probs, output.next_token_logprobs)
        if self._best or self._given:
            values, ids = self._tables(step, masked)
            self._put_best(values, ids, output)
            self._put_given(values, output)

    def _tables(self, step: DecodeResult, masked: bool) -> tuple[Tensor, Tensor]:
        values = step.top_log_probs[:, : self._width].clamp(min=_LOWEST)
        ids = step.top_ids[:, : self._width]
        # SGLang turns every id into text, so none may be -1. Without a mask, only a NaN gives that.
        return values, _name_unused(ids) if masked or self._has_extras else ids.clamp(min=0)

    def _put_best(self, values: Tensor, ids: Tensor, output: Any) -> None:
        for row, count in self._best.items():
            output.next_token_top_logprobs_val[row] = values[row, :count]
            output.next_token_top_logprobs_idx[row] = ids[row, :count]

    def _put_given(self, values: Tensor, output: Any) -> None:
        for row, (start, ids) in self._given.items():
            output.next_token_token_ids_logprobs_val[row] = values[row, start : start + len(ids)]
            output.next_token_token_ids_logprobs_idx[row] = ids


def _name_unused(ids: Tensor) -> Tensor:
    """Replace each -1 by a different token of probability 0, as SGLang's `topk` would list.

    A row with a -1 lists every token that is possible, so any that it does not list will do.
    """
    lowest_ids = torch.arange(ids.shape[1], device=ids.device)
    listed = (ids[:, :, None] == lowest_ids).any(1)
    unlisted_first = listed.to(torch.uint8).argsort(dim=1, stable=True)
    unused = ids < 0
    return torch.where(unused, unlisted_first.gather(1, (unused.cumsum(1) - 1).clamp(min=0)), ids)
