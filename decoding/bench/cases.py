"""What a benchmark suite is made of, and the default suite."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from decoding.bench.report import LIMIT, Figure
from decoding.bench.samplers import OURS, PEERS_HAVE, SAMPLERS
from decoding.bench.timing import WallClock
from decoding.bench.workloads import WORKLOADS, Inputs, Problem, Workload


@dataclass(frozen=True)
class Case:
    """One figure to measure. Nothing runs until `measure` is called.

    Cases with a `series` form a table and a chart by batch size; the others form a list.
    """

    name: str
    measure: Callable[[], Figure]
    batch: int
    series: str | None = None


@dataclass
class Bench:
    """The settings of a run, and the measurements that its cases share."""

    clock: WallClock
    inputs: Inputs
    vocab: int
    dtype: torch.dtype
    batches: list[int]
    workloads: list[str]
    samplers: list[str]
    _times: dict[tuple[Problem, str], float] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.clock.device

    def problem(self, workload: str, batch: int, **changes: Any) -> Problem:
        """A problem with the run's vocabulary and dtype, unless `changes` say otherwise."""
        return replace(Problem(workload, batch, self.vocab, self.dtype), **changes)

    def step_us(self, problem: Problem, sampler: str) -> float:
        """The time of one step; measured once, however many cases ask."""
        if (problem, sampler) not in self._times:
            buffers = self.inputs.logits(problem)
            step = SAMPLERS[sampler](problem, self.inputs.history(problem, buffers[0]))
            self._times[problem, sampler] = self.clock.step_us(step, buffers)
        return self._times[problem, sampler]

    def read_us(self, problem: Problem) -> float:
        """The time of one read of the logits at the device's memory bandwidth."""
        return problem.logits_bytes / self.bytes_per_second * 1e6

    @functools.cached_property
    def bytes_per_second(self) -> float:
        return self.clock.bytes_per_second()


Suite = Callable[[Bench], Iterator[Case]]


def timed(name: str, series: str, batch: int, microseconds: Callable[[], float]) -> Case:
    """One cell of the table of times."""
    return Case(name, lambda: Figure(value=microseconds()), batch, series)


def serves(sampler: str, workload: Workload) -> bool:
    """Whether a sampler has all that a workload asks for. FlashInfer has no greedy search."""
    if sampler == "flashinfer" and not any(p.temperature for p in workload.requests):
        return False
    used = {name for p in workload.requests for name in p.model_dump(exclude_defaults=True)}
    return sampler == OURS or used <= ({"temperature"} if sampler == "vllm" else PEERS_HAVE)


def steps(bench: Bench) -> Iterator[Case]:
    """Every workload at every batch size, by every sampler, beside the memory limit."""
    for batch in bench.batches:
        read = functools.partial(bench.read_us, bench.problem("greedy", batch))
        yield timed("one read", LIMIT, batch, read)
    for workload in bench.workloads:
        for batch in bench.batches:
            if batch >= len(WORKLOADS[workload].requests):
                for sampler in (x for x in bench.samplers if serves(x, WORKLOADS[workload])):
                    step = functools.partial(bench.step_us, bench.problem(workload, batch), sampler)
                    yield timed(workload, sampler, batch, step)
