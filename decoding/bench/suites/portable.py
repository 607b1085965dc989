"""The `torch` suite: the torch back end beside a plain sort, as devices without kernels have it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.bench.cases import Bench, Case
from decoding.bench.report import Figure
from decoding.bench.samplers import Step, ours
from decoding.bench.timing import WallClock
from decoding.bench.workloads import WORKLOADS, Problem

_GOALS = {"topp": 1.5, "topk_topp": 1 / 3}  # for an H100, from 64 rows on


def plain_sort(params: SamplingParams, logits: Tensor) -> Tensor:
    """Softmax, sort, cumsum and multinomial."""
    probs, ids = (logits.float() / params.temperature).softmax(1).sort(descending=True)
    if params.top_k:
        probs[:, params.top_k :] = 0
    probs.masked_fill_(probs.cumsum(1) - probs >= params.top_p, 0)
    return ids.gather(1, probs.multinomial(1))


def _busy_us(step: Step, buffers: Sequence[Any]) -> float:
    """How long the GPU's kernels run in an eager step. A graph would run all layers."""
    step.reset()
    step.run(buffers[0])
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for buffer in buffers:
            result = step.run(buffer)
        torch.cuda.synchronize()
    step.check(result)
    return float(sum(x.self_device_time_total for x in profile.key_averages())) / len(buffers)


def portable(bench: Bench) -> Iterator[Case]:
    clocks = {"wall": WallClock(bench.device).step_us}
    if on_gpu := bench.device.type == "cuda":
        clocks["GPU busy"] = _busy_us

    def measure(problem: Problem, clock: str) -> Figure:
        buffers = bench.inputs.logits(problem)
        kind = functools.partial(DynamicDecodeLayer, backend="torch")
        step = ours(problem, bench.inputs.history(problem, buffers[0]), kind)
        plain = Step(functools.partial(plain_sort, WORKLOADS[problem.workload].requests[0]))
        return Figure(
            value=clocks[clock](step, buffers),
            reference=clocks[clock](plain, buffers),
            against="a plain sort",
            goal=_GOALS[problem.workload] if on_gpu and problem.batch >= 64 else None,
        )

    # The profiler comes last, as launches stay slower once it has run.
    for clock, workload, batch in itertools.product(clocks, _GOALS, bench.batches):
        run = functools.partial(measure, bench.problem(workload, batch), clock)
        yield Case(f"torch back end, {workload}, {clock}", run, batch)
