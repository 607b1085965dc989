"""The `forks` suite: `fork` beside one plain copy of the bytes that its requests use."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.bench.cases import Bench, Case
from decoding.bench.report import Figure
from decoding.bench.timing import GraphClock, median

_GOALS = {256: 2.0}
_PLAIN = SamplingParams(temperature=0.8, top_p=0.9)
_PENALISED = SamplingParams(temperature=0.8, top_p=0.9, repetition_penalty=1.1)


def _device_us(bench: Bench, call: Callable[[], object]) -> float:
    """A fork cannot be captured, so on a GPU this times one eager call, by events."""
    clock = bench.clock
    if not isinstance(clock, GraphClock):
        return clock.host_us(call)

    def once() -> float:
        torch.cuda._sleep(4_000_000)  # cycles in which the host checks and records the slots
        return clock._events_us(call)

    once()
    return median(once, 0.1)


def _used_bytes(decoder: DynamicDecodeLayer, tokens: int) -> int:
    """Of slot 0: its state, its tokens, and the tables of the layers that it uses."""
    layout, uses = decoder._slots.storage.layout, decoder._slots.requests[0].uses
    tables = enumerate(itertools.pairwise(layout.table_starts))
    used = sum(end - start for layer, (start, end) in tables if uses >> layer & 1)
    return layout.state_bytes + 4 * tokens + used


def _measure(
    bench: Bench, batch: int, params: SamplingParams, tokens: int, seeded: bool, host: bool
) -> Figure:
    """Each fork has a source of its own, so that none finds its bytes in a cache."""
    decoder = DynamicDecodeLayer(2 * batch, bench.vocab, device=bench.device)
    sources, targets = list(range(batch)), list(range(batch, 2 * batch))
    decoder.setup(sources, params, torch.randint(bench.vocab, (batch, tokens), device=bench.device))
    fork = functools.partial(decoder.fork, sources, targets, seeds=targets if seeded else None)
    if host:
        return Figure(value=bench.clock.host_us(fork))
    value = _device_us(bench, fork)
    if decoder.export(targets[-1:])[0].prompt != decoder.export(sources[-1:])[0].prompt:
        raise RuntimeError("a fork lacks its source's tokens, so it would look faster than it is")
    source = torch.ones(
        batch * _used_bytes(decoder, tokens), dtype=torch.uint8, device=bench.device
    )
    return Figure(
        value=value,
        reference=_device_us(bench, functools.partial(torch.empty_like(source).copy_, source)),
        against=f"a copy of {source.nbytes / 1e6:.3g} MB",
        goal=_GOALS.get(batch) if bench.device.type == "cuda" else None,
    )


def forks(bench: Bench) -> Iterator[Case]:
    """Forks of short and long requests, with and without a table as wide as the vocabulary."""
    for batch in (batch for batch in bench.batches if batch <= max(_GOALS)):
        for name, params, tokens, seeded, host in (
            ("fork, 1,000 tokens", _PLAIN, 1000, False, False),
            ("fork, 1,000 tokens, with seeds", _PLAIN, 1000, True, False),
            ("fork, 8,000 tokens", _PLAIN, 8000, False, False),
            ("fork, 1,000 tokens and a penalty", _PENALISED, 1000, False, False),
            ("fork on the host, 1,000 tokens", _PLAIN, 1000, False, True),
            ("fork on the host, 8,000 tokens", _PLAIN, 8000, False, True),
        ):
            measure = functools.partial(_measure, bench, batch, params, tokens, seeded, host)
            yield Case(name, measure, batch)
