"""The calls that bring requests to the host: `outputs`, `error` and `export`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from decoding.kernels.protocol import REWIND_WINDOW
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.slots import Slots
from decoding.request_state import VERSION, RequestState
from decoding.result import Fault, FinishReason

# The host cannot know how long the sequences are, so its one copy takes this many tokens in all.
_TOKENS_AT_ONCE = 1 << 21


class _Copy(NamedTuple):
    """A slot, on the host."""

    core: Any  # the core's fields
    sums: Tensor  # the ring, or a part of it
    tokens: Tensor  # at least the whole sequence

    def between(self, start: int, end: int) -> list[int]:
        return self.tokens[start:end].tolist()

    def earlier_sums(self) -> list[float]:
        core = self.core
        generated = core.length - core.prompt_length
        first = max(core.sums_from, generated - REWIND_WINDOW)
        if core.logprobs < 0:
            return [core.cum_log_prob] * (generated - first)
        return self.sums.roll(-first)[: generated - first].tolist()


def _fetch(slots: Slots, numbers: list[int], sums: int) -> list[_Copy]:
    """Wait for the device, and copy these slots, with the first `sums` entries of their rings."""
    if not numbers:
        return []
    storage, index = slots.storage, slots.device_slots(numbers)
    width = _TOKENS_AT_ONCE // len(numbers)
    parts = [storage.states, storage.core.sums[:, :sums], storage.tokens[:, :width]]
    parts = [part.view(torch.int32).index_select(0, index) for part in parts]
    states, rings, tokens = torch.cat(parts, 1).cpu().split([x.shape[1] for x in parts], 1)
    cores = storage.read_core.unpack(states.view(torch.uint8))
    if (longest := max(core.length for core in cores)) > width:  # the device is idle by now
        rest = storage.tokens[:, width:longest].index_select(0, index)
        tokens = torch.cat((tokens, rest.cpu()), 1)
    return list(map(_Copy, cores, rings.view(torch.float32), tokens))


def outputs(slots: Slots, batch_slots: BatchSlots) -> list[list[int]]:
    numbers, found = slots.live_slots(batch_slots, "outputs"), []
    for slot, copy in zip(numbers, _fetch(slots, numbers, 0), strict=True):
        ids = copy.between(copy.core.prompt_length, copy.core.length)
        others = (hooks.output_ids(slot) for hooks in slots.hooks)
        found.append(next((other for other in others if other is not None), ids))
    return found


def error(slots: Slots, slot: int) -> str | None:
    slots.refuse_capture("error")
    slot = slots.live_slot(slot)
    others = {other for hooks in slots.hooks for other in hooks.fails_with(slot)} - {slot}
    cores = slots.storage.read_core(slots.device_slots([slot, *others]))
    if cores[0].finish != FinishReason.ERROR:
        return None
    # Of the faults of slots that fail together, causes have lower numbers than their effects.
    return Fault(min(core.fault for core in cores if core.finish == FinishReason.ERROR)).message


def export(slots: Slots, batch_slots: BatchSlots) -> list[RequestState[Any]]:
    numbers = slots.live_slots(batch_slots, "export")
    slots.check_change(numbers, "export")
    states: list[RequestState[Any]] = []
    for slot, copy in zip(numbers, _fetch(slots, numbers, REWIND_WINDOW), strict=True):
        core, request = copy.core, slots.requests[slot]
        state: RequestState[Any] = RequestState(
            version=VERSION,
            vocab_size=slots.capacity.vocab_size,
            params=request.params,
            seed=request.seed,
            prompt=tuple(copy.between(0, core.prompt_length)),
            output=tuple(copy.between(core.prompt_length, core.length)),
            cum_log_prob=core.cum_log_prob,
            earlier_sums=tuple(copy.earlier_sums()),
            finish_reason=core.finish,
            error=Fault(core.fault).name.lower() if core.finish == FinishReason.ERROR else None,
        )
        states.append(state)
    return states
