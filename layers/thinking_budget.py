"""A limit on the length of a reasoning model's thinking."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import mask_
from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.core.words import check_words
from decoding.params import SamplingParams


def _ends_of(marker: Tensor, tokens: Tensor) -> list[int]:
    """The position after each occurrence of `marker`."""
    if len(marker) > len(tokens):
        return []
    windows = tokens.unfold(0, len(marker), 1)
    starts = (windows[:, 0] == marker[0]).nonzero()[:, 0]
    return (starts[(windows[starts] == marker).all(1)] + len(marker)).tolist()


def _thinking_since(tokens: Tensor, prompt: int, start: Tensor, end: Tensor) -> int | None:
    """Where the tokens of the open block of thinking begin, if there is one."""
    events = [(place, True) for place in _ends_of(start, tokens)]
    events += [(place, False) for place in _ends_of(end, tokens)]
    inside, since = False, 0
    for place, opens in sorted(events):
        counts = (not inside or place <= prompt) if opens else inside
        if counts and place - len(start if opens else end) >= since:
            inside, since = opens, place
    return since if inside else None


class ThinkingBudgetLayer(BaseSamplingLayer):
    """Forces `thinking_end` once `thinking_budget` tokens have followed `thinking_start`."""

    stage = Stage.MASK
    fields = dict.fromkeys(
        ("budget", "start_length", "end_length", "inside", "since", "forced"), torch.int32
    )
    _device_header = "thinking_budget.cuh"
    _shardable = True

    def tables(self) -> Tables:
        return {"markers": (torch.int32, self.capacity.max_word_tokens)}

    def pack(self, params: SamplingParams) -> Values:
        if params.thinking_budget is None:
            return None
        start, end = params.thinking_start, params.thinking_end
        check_words((start, end), "thinking_start or thinking_end", self.capacity)
        return {
            "budget": params.thinking_budget,
            "start_length": len(start),
            "end_length": len(end),
            "markers": start + end,
        }

    def _forced(self, slot: int) -> int | None:
        state, storage = self.state, self._slots.storage
        sizes = [int(state.start_length[slot]), int(state.end_length[slot])]
        start, end = state.markers[slot, : sum(sizes)].split(sizes)
        tokens = storage.tokens[slot, : storage.core.length[slot]]
        since = _thinking_since(tokens, int(storage.core.prompt_length[slot]), start, end)
        if since is None or len(tokens) - since < state.budget[slot]:
            return None
        tail, marker = tokens[since:][-len(end) :].tolist(), end.tolist()
        written = (n for n in range(1, len(marker)) if tail[-n:] == marker[:n])
        return int(marker[max(written, default=0)])

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        for row, slot in zip(logits, slots.tolist(), strict=True):
            if (forced := self._forced(slot)) is not None:
                mask_(row, torch.arange(len(row), device=self.device) != forced)
