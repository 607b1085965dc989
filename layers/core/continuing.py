"""The calls that put a request with a past into a slot: `fork`, `update` and `restore`.

Each checks all that it is given before it changes anything.
"""

import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from decoding.kernels.protocol import REWIND_WINDOW, PackedRequest, Stage
from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.packing import Packed
from decoding.layers.core.requests import Admission, Request
from decoding.layers.core.slots import Slots
from decoding.params import INT32_MAX, SamplingParams
from decoding.philox import signed
from decoding.request_state import RequestState
from decoding.result import Fault, FinishReason


@contextmanager
def _replacing(slots: Slots, numbers: list[int], requests: list[Request]) -> Iterator[None]:
    """Around the launch that gives these slots other requests: keep the host's records."""
    no_prompts = inputs.token_rows(None, "prompts", len(numbers), slots.capacity, slots.device)
    admission = Admission(numbers, [request.params for request in requests], no_prompts, None)
    afterwards = [hooks.admit(admission) for hooks in slots.hooks]
    slots.record(numbers, requests)
    yield
    for finish in filter(None, afterwards):
        finish()


def _retell(slots: Slots, numbers: list[int], launch: Callable[[], None], longest: int) -> None:
    """Launch, and tell the layers in torch of the prompts and then the outputs, as `setup` does."""
    if not slots.observed():
        launch()
        return
    index, core = slots.device_slots(numbers).long(), slots.storage.core
    with ExitStack() as undo:  # even if a layer raises, the output must come back
        with slots.changing(index, longest, prompt=True):
            launch()
            undo.callback(core.length.index_copy_, 0, index, core.length[index])
            core.length.index_copy_(0, index, core.prompt_length[index])
        with slots.changing(index, longest):
            undo.close()


def _longest(slots: Slots, numbers: list[int]) -> int:
    """A bound on the length of these slots' sequences."""
    if slots.backend.never_waits:
        return slots.capacity.max_seq_len
    return int(slots.storage.core.length[numbers].max())


def _pack(slots: Slots, each: Sequence[SamplingParams], call: str) -> list[Packed]:
    packed = {}
    for key, params in {id(params): params for params in each}.items():
        packed[key] = slots.pack(params)
        for hooks in slots.hooks:
            hooks.check_under_way(params, call)
    return [packed[id(params)] for params in each]


def fork(
    slots: Slots,
    source_slots: BatchSlots,
    target_slots: BatchSlots,
    seeds: Sequence[int] | Tensor | None,
) -> None:
    targets = slots.host_slots(target_slots, "fork", "target_slots")
    sources = inputs.integer_list(source_slots, "source_slots")
    if len(sources) != len(targets):
        raise ValueError(
            f"source_slots has {len(sources)} slots, but target_slots has {len(targets)}; "
            "name a source once for each of its forks"
        )
    distinct = slots.live_slots(list(set(sources)), "fork", "source_slots")
    if both := set(targets).intersection(distinct):
        raise ValueError(f"slot {min(both)} is both a source and a target; fork in two calls")
    slots.check_change(distinct, "fork")
    requests, streams = [slots.requests[slot] for slot in sources], None
    if seeds is not None:
        given = inputs.given_seeds(seeds, len(targets), "target_slots")
        requests = [
            Request(x.params, seed, x.uses, x.needs_history)
            for x, seed in zip(requests, given, strict=True)
        ]
        streams = list(map(signed, given))
    if targets:
        with _replacing(slots, targets, requests):
            slots.backend.sequences.fork(sources, targets, streams)


def update(
    slots: Slots, batch_slots: BatchSlots, params: SamplingParams | Sequence[SamplingParams]
) -> None:
    numbers = slots.live_slots(batch_slots, "update")
    slots.check_change(numbers, "update")
    each = params if isinstance(params, Sequence) else [params] * len(numbers)
    inputs.check_count(len(each), "params", len(numbers))
    requests, states, limits, finishing = [], [], [], slots.bits(Stage.FINISH)
    for slot, new, packed in zip(numbers, each, _pack(slots, each, "update"), strict=True):
        old = slots.requests[slot]
        # Forks share their source's parameters, whose seed must not put them back on one stream.
        seed = old.seed if new.seed is None or new.seed == old.params.seed else new.seed
        requests.append(Request(new, seed, packed.uses, packed.needs_history))
        states.append(slots.packer.start(packed, seed, 0, 0))
        limit = new.max_tokens if packed.uses & finishing else None
        limits.append(INT32_MAX if limit is None else limit)
    if numbers:
        launch = functools.partial(slots.backend.sequences.update, numbers, states, limits)
        with _replacing(slots, numbers, requests):
            _retell(slots, numbers, launch, _longest(slots, numbers))


def _checked(slots: Slots, given: object) -> RequestState[Any]:
    """A state that is whole, and fits these slots but for its parameters."""
    if not isinstance(given, RequestState):
        raise TypeError(f"states must hold RequestState, not {type(given).__name__}")
    # Again, because `model_copy` checks nothing, and the kernels trust these ids.
    state: RequestState[Any] = RequestState.model_validate(dict(given))
    capacity = slots.capacity
    if state.vocab_size != capacity.vocab_size:
        raise ValueError(
            f"a state has vocab_size={state.vocab_size}, but this was built with "
            f"vocab_size={capacity.vocab_size}"
        )
    running = state.finish_reason is FinishReason.NONE
    slots.check_room(len(state.prompt), len(state.output) + running)
    # A prompt with a bad id has become one with a -1, and can never run.
    can_run = running or state.output
    if can_run and not capacity.prompt_placeholders and -1 in state.prompt:
        raise ValueError(
            "a state's prompt has placeholders, which need the constructor argument "
            "prompt_placeholders=True"
        )
    return state


def _resumed(slots: Slots, state: RequestState[Any], packed: Packed) -> PackedRequest:
    generated, sums = len(state.output), state.earlier_sums[-REWIND_WINDOW:]
    ring = array("f", bytes(4 * min(generated, REWIND_WINDOW)))
    for position, value in enumerate(sums, generated - len(sums)):
        ring[position % REWIND_WINDOW] = value
    core = {
        "seed": signed(state.seed),
        "finish": state.finish_reason,
        "fault": Fault[state.error.upper()] if state.error else 0,
        "prompt_length": len(state.prompt),
        "length": len(state.prompt) + generated,
        "cum_log_prob": state.cum_log_prob,
        "sums_from": generated - len(sums),
    }
    return slots.packer.resume(packed, core, ring)


def restore(slots: Slots, batch_slots: BatchSlots, states: Sequence[RequestState[Any]]) -> None:
    numbers = slots.host_slots(batch_slots, "restore")
    if not isinstance(states, Sequence):
        raise TypeError(
            f"states must be a list with one for each slot, not {type(states).__name__}"
        )
    inputs.check_count(len(states), "states", len(numbers))
    states = [_checked(slots, state) for state in states]
    packed = _pack(slots, [state.params for state in states], "restore")
    pairs = list(zip(states, packed, strict=True))
    requests = [Request(state.params, state.seed, x.uses, x.needs_history) for state, x in pairs]
    resumed = [_resumed(slots, *pair) for pair in pairs]
    sequences = [state.prompt + state.output for state in states]
    tokens = inputs.token_rows(
        sequences, "states", len(numbers), slots.capacity, slots.device, any_id=True
    )
    if numbers:
        launch = functools.partial(slots.backend.sequences.restore, numbers, resumed, tokens)
        with _replacing(slots, numbers, requests):
            _retell(slots, numbers, launch, max(tokens.lengths()))
