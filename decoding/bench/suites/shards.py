"""The suite of tensor-parallel sampling: what one rank sends, and the time of its kernels.

The ranks run as threads on one device, and what each receives is recorded. A rank is then timed by
itself, with a copy from that record in place of each collective. So no time includes a network.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from decoding import DynamicDecodeLayer
from decoding.bench.cases import Bench, Case, timed
from decoding.bench.local_ranks import LocalRanks, run_ranks
from decoding.bench.report import Figure
from decoding.bench.samplers import OURS, Step
from decoding.bench.workloads import WORKLOADS, Problem

SIZES = 2, 4, 8
_BUFFERS = 4


_KINDS = "eager", "captured"
Rank = tuple[LocalRanks, Step, list[Tensor]]


def _record(bench: Bench, problem: Problem, size: int, kind: str) -> list[Rank]:
    """Run all ranks over their buffers of logits."""
    device, padded = bench.device, problem.vocab + -problem.vocab % size
    buffers = bench.inputs.logits(problem)[:_BUFFERS]
    history, listed = bench.inputs.history(problem, buffers[0]), list(range(problem.batch))
    slots = torch.tensor(listed, dtype=torch.int32, device=device)
    requests = [p.model_copy(update={"seed": row}) for row, p in enumerate(problem.requests)]
    buffers = [torch.nn.functional.pad(x, (0, padded - problem.vocab)) for x in buffers]
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def work(ranks: Any) -> Rank:
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            sizes = problem.batch, problem.vocab, padded
            decoder = DynamicDecodeLayer(*sizes, device=device, process_group=ranks)
            assert decoder._shards
            # A graph's exchanges are recorded in eager steps, and an eager step's timed in a graph.
            decoder._shards.serves_later_requests = lambda: kind == "captured"
            decoder.setup(listed, requests, outputs=history)
            ranks.forget()
            columns = [x.chunk(size, 1)[ranks.rank].contiguous() for x in buffers]
            tokens = [decoder.forward(x, slots).token_ids for x in columns]

        def reset() -> None:
            decoder.setup(listed, requests, outputs=history)
            ranks.replayed = 0

        def check(last: Tensor) -> None:
            if not torch.equal(last, tokens[-1]):
                raise RuntimeError("the rank has left the recorded steps, so its time is worthless")

        def run(logits: Tensor) -> Tensor:
            if logits is columns[0]:
                ranks.replayed = 0
            return decoder.forward(logits, slots).token_ids

        return ranks, Step(run, reset, check), columns

    return run_ranks(size, work)


def _rank_us(bench: Bench, problem: Problem, size: int, kind: str) -> float:
    """The slower of the first and the last rank. Models put their likely tokens on the first."""
    first, *_, last = _record(bench, problem, size, kind)
    return max(bench.clock.step_us(step, columns) for _, step, columns in (first, last))


def _traffic(sent: Callable[[], list[int]], problem: Problem) -> Figure:
    row_bytes = problem.vocab * problem.dtype.itemsize
    value = sum(sent()) / problem.batch
    return Figure(value=value, unit="B", reference=row_bytes, against="a row", goal=0.05)


def _collectives(sent: Callable[[], list[int]]) -> Figure:
    return Figure(value=len(sent()), unit="collectives")


def _sent(bench: Bench, problem: Problem, size: int, kind: str) -> list[int]:
    """The bytes of each collective of a step."""
    ranks, _, columns = _record(bench, problem, size, kind)[0]
    return ranks.sent[: len(ranks.sent) // len(columns)]


def shards(bench: Bench) -> Iterator[Case]:
    """Every workload on 2, 4 and 8 shards, beside the step on whole rows."""
    kinds = list(_KINDS) if bench.device.type == "cuda" else ["eager"]
    for workload in bench.workloads:
        least = len(WORKLOADS[workload].requests)
        for batch in (batch for batch in bench.batches if batch >= least):
            problem, name = bench.problem(workload, batch), f"{workload} on shards"
            yield timed(name, "whole rows", batch, functools.partial(bench.step_us, problem, OURS))
            for size in SIZES:
                for kind in kinds:
                    time = functools.partial(_rank_us, bench, problem, size, kind)
                    yield timed(name, f"{size} ranks, {kind}", batch, time)
    traffic = [(workload, 2, "eager") for workload in bench.workloads]
    for workload, size, kind in [*traffic, *(("mixed", n, kinds[-1]) for n in SIZES)]:
        problem = bench.problem(workload, len(WORKLOADS[workload].requests))
        sent = functools.cache(functools.partial(_sent, bench, problem, size, kind))
        name = f"{workload}, {size} ranks, {kind}"
        yield Case(
            f"sent per row: {name}", functools.partial(_traffic, sent, problem), problem.batch
        )
        yield Case(f"sent in: {name}", functools.partial(_collectives, sent), problem.batch)
