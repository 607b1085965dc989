"""The searches in some slots: how they start, take a step, and are read."""

import math
import weakref
from collections.abc import Callable, Sequence

import torch

from decoding.capacity import Capacity
from decoding.kernels.interfaces import BeamLayers
from decoding.kernels.portable.rules import length_score
from decoding.kernels.protocol import EDITING, EditInPlace, Step
from decoding.layers.beam_search.groups import BeamGroups, Group
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.requests import Admission, RequestHooks
from decoding.layers.core.slots import Slots
from decoding.params import SamplingParams
from decoding.result import Beam, DecodeResult, FinishReason


class WidthLimit(RequestHooks):
    """Refuses the requests that are wider than `max_beam_width`."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity

    def check(self, params: SamplingParams, uses: int) -> None:
        if (width := params.beam_width) > 1:
            self._capacity.require("max_beam_width", width, f"beam_width={width}")


class BeamSearches(WidthLimit):
    """A step of a batch with beams is `begin`, a draw for `others`, and `advance`."""

    def __init__(self, slots: Slots, layers: BeamLayers) -> None:
        super().__init__(slots.capacity)
        self._slots, self._layers, self._groups = slots, layers, BeamGroups(slots.device)
        slots.hooks.append(weakref.proxy(self))

    def check_under_way(self, params: SamplingParams, call: str) -> None:
        if params.beam_width > 1:
            raise ValueError(
                f"{call} cannot start a beam search (beam_width={params.beam_width}); use setup"
            )

    def fails_with(self, slot: int) -> list[int]:
        return self._groups.partners(slot)

    def admit(self, admission: Admission) -> Callable[[], None]:
        groups = self._groups.find(admission)
        return lambda: self._start(admission.slots, groups)

    def _start(self, slots: list[int], groups: list[Group]) -> None:
        self._groups.replace(slots, groups)
        if not groups:
            return
        members = [(slot, g.number, place) for g in groups for place, slot in enumerate(g.slots)]
        table = torch.tensor(members, dtype=torch.int32, device="cpu")
        table = self._slots.backend.sequences.upload(table)
        state, index, places = self._layers.state, table[:, 0].long(), table[:, 2]
        state.request.index_copy_(0, index, table[:, 1])
        state.place.index_copy_(0, index, places)
        state.rank.index_copy_(0, index, places)
        sums = torch.zeros_like(places, dtype=torch.float32).masked_fill_(places > 0, -math.inf)
        self._slots.storage.core.cum_log_prob.index_copy_(0, index, sums)

    def released(self, slots: list[int]) -> None:
        self._groups.replace(slots, [])

    def check_change(self, batch_slots: BatchSlots, call: str) -> None:
        self._groups.refuse(batch_slots, call)

    def begin(self, step: Step[DecodeResult], batch_slots: BatchSlots) -> bool:
        """Check the order of a batch, and return whether any of its rows may be a beam."""
        self._groups.check_batch(batch_slots)
        searching = bool(self._slots.wanted() & self._layers.search and len(step.slots))
        step.result._make_parents(themselves=not searching)
        return searching

    def others(self, step: Step[DecodeResult], fused: bool) -> Step[DecodeResult]:
        """The step with every beam's row skipped."""
        with torch.inference_mode():
            return step.but(slots=self._slots.backend.set_beams_aside(step, self._layers, fused))

    def advance(self, step: Step[DecodeResult], edit: EditInPlace | None) -> None:
        """Move the beams. Without `edit`, the editing layers run inside the kernels."""
        step = step.but(layers=step.layers & self._slots.bits(*EDITING) & self._slots.wanted())
        with torch.inference_mode():
            self._slots.backend.beam_step(step, self._layers, edit, self._slots.changing)

    def output_ids(self, slot: int) -> list[int] | None:
        """Once a search has ended, its slot i gives the i-th best sequence."""
        if slot not in self._groups or not self._slots.storage.core.finish[slot]:
            return None
        slots = self._groups.of(slot).slots
        beams = self._ranked(slots, slots.index(slot) + 1)[slots.index(slot) :]
        return beams[0].token_ids if beams else []

    def best(self, slot: int) -> list[Beam]:
        group = self._groups.of(self._slots.live_slot(slot))
        return self._ranked(group.slots, group.n_best)

    def _ranked(self, slots: Sequence[int], count: int) -> list[Beam]:
        storage, state, index, first = (
            self._slots.storage,
            self._layers.state,
            list(slots),
            slots[0],
        )
        columns = (
            state.finished_score,
            state.finished_sum,
            state.finished_reason,
            state.finished_length,
        )
        finished = zip(slots, *(column[index].tolist() for column in columns), strict=True)
        found = [
            (s, total, why, state.finished_tokens[i, :n]) for i, s, total, why, n in finished if n
        ]
        start, end = int(storage.core.prompt_length[first]), int(storage.core.length[first])
        if end > start and not storage.core.finish[first]:
            sums = storage.core.cum_log_prob[index]
            scores = length_score(sums, end - start, state.length_penalty[first])
            running = zip(slots, scores.tolist(), sums.tolist(), strict=True)
            found += [
                (s, t, 0, storage.tokens[i, start:end]) for i, s, t in running if t > -math.inf
            ]
        found.sort(key=lambda beam: (-beam[0], len(beam[3])))
        return [Beam(ids.tolist(), s, t, FinishReason(why)) for s, t, why, ids in found[:count]]
