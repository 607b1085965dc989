"""The repetition, presence and frequency penalties."""

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.kernels.portable.rules import repeat_penalty
from decoding.kernels.protocol import TILE, Stage, TokenChange
from decoding.kernels.rows import may, on_host
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Tables, Values
from decoding.layers.bias import LateLogitBiasLayer, bias_layers
from decoding.layers.min_tokens import MinTokensLayer
from decoding.layers.temperature import TemperatureLayer
from decoding.params import INT32_MAX, SamplingParams

# A token's 16-bit entry: see penalty.cuh.
_IN_PROMPT, _MAX_COUNT = -0x8000, 0x7FFF
_FLAG = 1 << 32  # stands for `_IN_PROMPT` in sums of counts
_LEAST_FLOAT32 = 2.0**-149


class PenaltyLayer(BaseSamplingLayer):
    """The three penalties. Alone, it also applies the biases, `min_tokens` and the temperature.

    Alone, it learns of generated tokens through `append`.
    """

    stage = Stage.PENALTY
    fields = {
        "repetition": torch.float32,
        "presence": torch.float32,
        "frequency": torch.float32,
        "inverse": torch.float32,  # of the repetition penalty
        "window": torch.int32,
        "counts_prompt": torch.bool,
        "skips_prompt": torch.bool,
        "reversed": torch.bool,  # the repetition penalty comes last
        "raises": torch.bool,  # whether any logit may rise
        "extreme": torch.bool,  # whether the kernels' quick arithmetic would not do
    }
    _device_header = "penalty.cuh"
    _ignores_spare = True
    _shardable = True

    def _lineup(self) -> Sequence[LayerFactory]:
        return (
            *bias_layers(self.capacity),
            type(self),
            LateLogitBiasLayer,
            MinTokensLayer,
            TemperatureLayer,
        )

    def tables(self) -> Tables:
        width, full = self.capacity.table_width, self.capacity.max_seq_len // _MAX_COUNT
        excess = 4 << (full // 4).bit_length()  # few distinct sizes, so few compiles
        longest = 1 << (max(self.capacity.max_seq_len, 32768) - 1).bit_length()
        return {
            "entries": (torch.int16, width),
            "marks": (torch.int32, width // TILE),
            "excess_owner": (torch.int32, excess),
            "excess": (torch.int32, excess),
            "last_in_prompt": (torch.uint8, longest // 8),
        }

    def pack(self, params: SamplingParams) -> Values:
        repetition = params.repetition_penalty
        presence, frequency = params.presence_penalty, params.frequency_penalty
        if (repetition == 1 and not (presence or frequency)) or params.penalty_window == 0:
            return None
        (repetition,) = array("f", [max(repetition, _LEAST_FLOAT32)])
        reverse = params.reverse_penalties and repetition != 1 and bool(presence or frequency)
        overflows = not 1e-6 < repetition < 1e6 or max(abs(presence), abs(frequency)) > 1e20
        return {
            "repetition": repetition,
            "presence": presence,
            "frequency": frequency,
            "inverse": 0 if overflows else 1 / repetition,
            "window": params.penalty_window or INT32_MAX,
            "counts_prompt": params.penalize_prompt,
            "skips_prompt": params.repetition_scope == "output",
            "reversed": reverse,
            "raises": repetition < 1 or presence < 0 or frequency < 0,
            "extreme": overflows or reverse,
        }

    def _may_be_full(self, counts: Tensor) -> bool:
        return self.capacity.max_seq_len >= _MAX_COUNT and may(counts == _MAX_COUNT)

    def _recount(self, slots: Tensor) -> Tensor:
        """`[n, table_width]`: the counts by the history, for where entries are full."""
        storage, state = self._slots.storage, self.state
        lengths, tokens = storage.core.length[slots, None], storage.tokens[slots].long()
        first = storage.core.prompt_length[slots, None] * ~state.counts_prompt[slots, None]
        first = first.maximum(lengths - state.window[slots, None])
        positions = torch.arange(tokens.shape[1], device=self.device)
        counted = (positions >= first) & (positions < lengths) & (tokens >= 0)
        counts = lengths.new_zeros(len(slots), self.capacity.table_width)
        return counts.scatter_add_(1, tokens * counted, counted.int())

    def _penalized(self, z: Tensor, counts: Tensor, owners: Tensor) -> Tensor:
        """The rule, for tokens that have an entry in these slots."""
        state = self.state
        repetition, presence, frequency, reverse = (
            field[owners]
            for field in (state.repetition, state.presence, state.frequency, state.reversed)
        )

        def fine(z: Tensor) -> Tensor:
            return torch.where(
                (counts > 0) & (z.abs() < math.inf), z - presence - frequency * counts, z
            )

        usual = fine(repeat_penalty(z, repetition))
        if not (self._any("reversed") and may(reverse)):
            return usual
        return torch.where(reverse, repeat_penalty(fine(z), repetition), usual)

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        entries = self.state.entries.index_select(0, slots)
        at: tuple[Tensor, Tensor] | tuple[slice, slice]
        if on_host(logits):  # few tokens have an entry
            places = entries.flatten().nonzero()[:, 0]
            rows = places // entries.shape[1]
            at, owners = (rows, places.sub(rows, alpha=entries.shape[1])), slots[rows]
        else:
            at, owners = (slice(None), slice(logits.shape[1])), slots[:, None]
        entries, given = entries[at], logits[at]
        counts = entries.int() & _MAX_COUNT
        if self._may_be_full(counts):
            counts = self._recount(slots)[at]
        logits[at] = torch.where(entries != 0, self._penalized(given, counts, owners), given)

    def reset(self, slots: Tensor) -> None:
        self.state.entries.index_fill_(0, slots, 0)

    def _mark_last(self, slots: Tensor, prompts: Tensor) -> None:
        """Set the bit of each position whose token does not come again in the prompt."""
        padding = -prompts.shape[1] % 8
        ordered, order = torch.nn.functional.pad(prompts, (0, padding), value=-1).sort(stable=True)
        following = torch.nn.functional.pad(ordered[:, 1:], (0, 1), value=-1)
        last = torch.zeros_like(order).scatter_(1, order, (ordered != following).long())
        bits = last.view(len(slots), -1, 8) << torch.arange(8, device=self.device)
        self.state.last_in_prompt[slots, : bits.shape[1]] = bits.sum(2).to(torch.uint8)

    def observe(self, change: TokenChange) -> None:
        storage, state, slots = self._slots.storage, self.state, change.slots
        if not (most := change.tokens.shape[1]):
            return
        if change.prompt:
            self._mark_last(slots, change.tokens)
        elif not self._any("window", lambda window: 0 < window < INT32_MAX):
            signs = (change.tokens >= 0).long()
            self._add(slots, change.tokens.clamp(min=0), -signs if change.taken_back else signs)
            return
        lengths, window = storage.core.length[slots, None], state.window[slots, None]
        low = change.start[:, None]
        high = lengths if change.prompt else low + (change.tokens >= 0).sum(1, keepdim=True)
        # From `low` tokens to `high`, the window gains the first positions and loses the others.
        positions = low + torch.arange(most, device=self.device)
        signs = ((positions < high) & (positions >= high - window)).long()
        if may(high > window):
            lost = (positions < high) & (positions >= window) & (positions - window < low)
            positions = torch.cat((positions, positions - window), 1)
            signs = torch.cat((signs, -lost.long()), 1)
        tokens = storage.tokens_at(slots, positions)
        amounts = (-signs if change.taken_back else signs) * (tokens >= 0)
        in_prompt = positions < storage.core.prompt_length[slots, None]
        if may(in_prompt):
            bytes_at = (positions >> 3).clamp(0, state.last_in_prompt.shape[1] - 1)
            last = state.last_in_prompt[slots[:, None], bytes_at] >> (positions & 7) & 1
            flags = last * ~state.skips_prompt[slots, None] * _FLAG
            amounts *= torch.where(in_prompt & ~state.counts_prompt[slots, None], flags, 1)
        self._add(slots, tokens.clamp(min=0), amounts)

    def _add(self, slots: Tensor, tokens: Tensor, amounts: Tensor) -> None:
        """Change the entries of tokens `[n, m]`, which may repeat, by counts and by `_FLAG`."""
        if tokens.shape[1] > 1:
            tokens, order = tokens.sort(1)
            sums = torch.nn.functional.pad(amounts.gather(1, order).cumsum(1), (1, 0))
            after, before = (torch.searchsorted(tokens, tokens, right=x) for x in (True, False))
            amounts = sums.gather(1, after) - sums.gather(1, before)
        entries = self.state.entries[slots[:, None], tokens].long()
        flags = (amounts + _FLAG // 2) // _FLAG
        counts = (entries & _MAX_COUNT) + amounts - flags * _FLAG
        if self._may_be_full(entries & _MAX_COUNT):
            counts = self._recount(slots).gather(1, tokens)
        entries = (entries & _IN_PROMPT) + flags * _IN_PROMPT + counts.clamp(max=_MAX_COUNT)
        self.state.entries[slots[:, None], tokens] = entries.short()
