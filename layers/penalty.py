"""The repetition, presence and frequency penalties."""

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.kernels.portable.rules import repeat_penalty
from decoding.kernels.protocol import TILE, Stage, TokenChange
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Tables, Values
from decoding.layers.bias import LateLogitBiasLayer, bias_layers
from decoding.layers.min_tokens import MinTokensLayer
from decoding.layers.temperature import TemperatureLayer
from decoding.params import SamplingParams

# A token's 16-bit entry: see penalty.cuh.
_IN_PROMPT, _MAX_COUNT = -0x8000, 0x7FFF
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
        "counts_prompt": torch.bool,
        "skips_prompt": torch.bool,
        "reversed": torch.bool,  # the repetition penalty comes last
        "raises": torch.bool,  # whether any logit may rise
        "extreme": torch.bool,  # whether the kernels' quick arithmetic would not do
    }
    _device_header = "penalty.cuh"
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
        return {
            "entries": (torch.int16, width),
            "marks": (torch.int32, width // TILE),
            "excess_owner": (torch.int32, excess),
            "excess": (torch.int32, excess),
        }

    def pack(self, params: SamplingParams) -> Values:
        repetition = params.repetition_penalty
        presence, frequency = params.presence_penalty, params.frequency_penalty
        if repetition == 1 and not (presence or frequency):
            return None
        (repetition,) = array("f", [max(repetition, _LEAST_FLOAT32)])
        reverse = params.reverse_penalties and repetition != 1 and bool(presence or frequency)
        overflows = not 1e-6 < repetition < 1e6 or max(abs(presence), abs(frequency)) > 1e20
        return {
            "repetition": repetition,
            "presence": presence,
            "frequency": frequency,
            "inverse": 0 if overflows else 1 / repetition,
            "counts_prompt": params.penalize_prompt,
            "skips_prompt": params.repetition_scope == "output",
            "reversed": reverse,
            "raises": repetition < 1 or presence < 0 or frequency < 0,
            "extreme": overflows or reverse,
        }

    def _recount_full(self, counts: Tensor, full: Tensor, slots: Tensor, ids: Tensor) -> None:
        """Replace the counts of entries that are `full` with those of the history."""
        storage = self._slots.storage
        for place in full.nonzero()[:, 0].tolist():
            slot = slots[place]
            start = 0 if self.state.counts_prompt[slot] else storage.core.prompt_length[slot]
            history = storage.tokens[slot, start : storage.core.length[slot]]
            counts[place] = (history == ids[place]).sum()

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        state = self.state
        entries = state.entries.index_select(0, slots)
        places = entries.flatten().nonzero()[:, 0]
        rows = places // entries.shape[1]
        ids = places.sub(rows, alpha=entries.shape[1])
        counts = (entries.take(places) & _MAX_COUNT).int()
        if len(counts) and counts.max() == _MAX_COUNT:
            self._recount_full(counts, counts == _MAX_COUNT, slots[rows], ids)
        repetition, presence, frequency = (
            field.index_select(0, slots).index_select(0, rows)
            for field in (state.repetition, state.presence, state.frequency)
        )

        def fine(z: Tensor) -> Tensor:
            return torch.where(
                (counts > 0) & (z.abs() < math.inf), z - presence - frequency * counts, z
            )

        given, reverse = logits[rows, ids], state.reversed.index_select(0, slots)
        z = fine(repeat_penalty(given, repetition))
        if reverse.any():
            z = torch.where(reverse[rows], repeat_penalty(fine(given), repetition), z)
        logits[rows, ids] = z

    def reset(self, slots: Tensor) -> None:
        self.state.entries[slots] = 0

    def observe(self, change: TokenChange) -> None:
        width, table = self.capacity.table_width, self.state.entries
        keys = (change.slots[:, None] * width + change.tokens)[change.tokens >= 0]
        keys, added = keys.unique(return_counts=True)
        slots, ids = keys // width, keys % width
        entries = table[slots, ids].long()
        if change.prompt:
            counted = self.state.counts_prompt[slots]
            entries = torch.where(counted | self.state.skips_prompt[slots], 0, _IN_PROMPT)
            added = added * counted
        counts = (entries & _MAX_COUNT) + (-added if change.taken_back else added)
        if change.taken_back:
            self._recount_full(counts, entries & _MAX_COUNT == _MAX_COUNT, slots, ids)
        table[slots, ids] = (entries & _IN_PROMPT | counts.clamp(max=_MAX_COUNT)).short()
