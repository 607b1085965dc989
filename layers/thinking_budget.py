"""A limit on the length of a reasoning model's thinking."""

import math

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ceilings
from decoding.kernels.protocol import Stage, TokenChange
from decoding.kernels.rows import bound, may
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.core.substrings import repeats
from decoding.layers.core.words import Words, check_words
from decoding.params import SamplingParams


def _next_of(events: Tensor, places: Tensor) -> Tensor:
    """The first of the `events` `[n, m]` from each of `places` on, or m."""
    count = events.shape[1]
    padded = torch.nn.functional.pad(events, (0, 1))
    numbers = torch.where(padded, torch.arange(count + 1, device=events.device), count)
    return numbers.flip(1).cummin(1).values.flip(1).gather(1, places.clamp(0, count))


class ThinkingBudgetLayer(BaseSamplingLayer):
    """Forces `thinking_message` and `thinking_end` once a block has `thinking_budget` tokens."""

    stage = Stage.FORCE
    fields = dict.fromkeys(
        (
            *("budget", "start_length", "end_length"),
            "forced_length",  # of the message and the end, which follow the start in `markers`
            *("inside", "since", "forced", "written"),  # see thinking_budget.cuh
        ),
        torch.int32,
    )
    _device_header = "thinking_budget.cuh"
    _ignores_spare = True
    _shardable = True

    def tables(self) -> Tables:
        return {"markers": (torch.int32, self.capacity.max_word_tokens)}

    def pack(self, params: SamplingParams) -> Values:
        if params.thinking_budget is None:
            return None
        start, forced = params.thinking_start, params.thinking_message + params.thinking_end
        names = "thinking_start, thinking_message or thinking_end"
        check_words((start, forced), names, self.capacity)
        return {
            "budget": params.thinking_budget,
            "start_length": len(start),
            "end_length": len(params.thinking_end),
            "forced_length": len(forced),
            "markers": start + forced,
        }

    def _steps(self, lengths: Tensor) -> Tensor:
        """0, 1, ..., as far as these lengths of markers."""
        room = self.capacity.max_word_tokens
        limit = max(self._most("start_length", room), self._most("forced_length", room))
        return torch.arange(bound(lengths, limit), device=self.device)

    def _markers(self, slots: Tensor, places: Tensor) -> Tensor:
        places = places.clamp(0, self.capacity.max_word_tokens - 1)
        return self.state.markers[slots[:, None], places].long()

    def _ends_of(self, slots: Tensor, stop: Tensor, lengths: Tensor, ends: Tensor) -> Tensor:
        """Whether the marker of these lengths, which lies before `stop`, ends at `ends`."""
        steps, storage = self._steps(lengths), self._slots.storage
        tokens = self._markers(slots, stop - 1 - steps)
        words = Words(storage, slots, torch.where(steps == 0, ~tokens, tokens), lengths)
        return words.end_at(ends, torch.zeros_like(stop)) & (
            ends <= storage.core.length[slots, None]
        )

    def observe(self, change: TokenChange) -> None:
        state, slots = self.state, change.slots
        if not change.taken_back:
            if count := change.tokens.shape[1]:
                self._follow(slots, change.start[:, None], count)
            return
        lengths = self._slots.storage.core.length[slots]
        if may(undone := lengths < state.since[slots]):
            state.since[slots] *= ~undone
            state.inside[slots] *= ~undone
            start = (lengths * ~undone).long()[:, None]
            self._follow(slots, start, bound(lengths * undone, self.capacity.max_seq_len))

    def _follow(self, slots: Tensor, start: Tensor, count: int) -> None:
        """Follow the markers that end among `count` tokens from `start` `[n, 1]` on."""
        state, prompt = self.state, self._slots.storage.core.prompt_length[slots, None]
        opening, closing = state.start_length[slots, None], state.end_length[slots, None]
        ends = start + 1 + torch.arange(count, device=self.device)
        opens = self._ends_of(slots, opening, opening, ends)
        closes = self._ends_of(slots, opening + state.forced_length[slots, None], closing, ends)
        if not may(opens | closes):
            return
        # The states: after a close at each end, after an opening at each, and the present one.
        since = torch.cat((ends, ends, state.since[slots, None]), 1)
        inside = torch.cat((ends * 0, ends * 0 + 1, state.inside[slots, None]), 1) > 0
        opened = _next_of(opens, since + opening - start - 1)
        opened.masked_fill_(inside & (start + opened >= prompt), count)
        closed = _next_of(closes, since + closing - start - 1).masked_fill_(~inside, count)
        stays = torch.arange(2 * count + 1, device=self.device)
        leads_to = torch.where(closed < count, closed, stays)
        leads_to = torch.where(opened < closed, count + opened, leads_to)
        for _ in range((count - 1).bit_length()):
            leads_to = leads_to.gather(1, leads_to)
        state.since[slots] = since.gather(1, leads_to[:, -1:])[:, 0].int()
        state.inside[slots] = inside.gather(1, leads_to[:, -1:])[:, 0].int()

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        state, storage = self.state, self._slots.storage
        lengths, since = storage.core.length[slots, None], state.since[slots, None]
        spent = (state.inside[slots, None] > 0) & (lengths - since >= state.budget[slots, None])
        if not may(spent):
            return
        start, size = state.start_length[slots, None], state.forced_length[slots, None]
        steps = self._steps(size)
        word, positions = self._markers(slots, start + steps), lengths - len(steps) + steps
        recent = storage.tokens_at(slots, positions.masked_fill(positions < since, -1))
        runs = repeats(torch.cat((word, recent), 1), size - 1, len(steps))[:, len(steps) :]
        written = (runs * (runs == len(steps) - steps)).amax(1, keepdim=True)
        forced = word.gather(1, written) * spent
        z = logits.gather(1, forced)
        logits.clamp_(max=ceilings(spent))
        logits.scatter_(1, forced, z.masked_fill_(spent & (z == -math.inf), 0))
