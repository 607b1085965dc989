"""The `operators` suite: each stateless operator beside the time that it is meant to match."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from decoding import ops
from decoding.bench.cases import Bench, Case
from decoding.bench.report import Figure
from decoding.bench.samplers import OURS, Step, default_samplers
from decoding.bench.workloads import Problem

SAMPLED = ("greedy", "temp", "topk_topp", "topp")
TOP_P = 0.9


def operators(bench: Bench) -> Iterator[Case]:
    """The goals are set for an H100. On other devices the figures are measured without one."""

    def case(
        name: str,
        problem: Problem,
        ours: Callable[[Bench, Problem], float],
        against: str,
        theirs: Callable[[Problem], float],
        goal: float | None,
    ) -> Case:
        def measure() -> Figure:
            return Figure(
                value=ours(bench, problem),
                reference=theirs(problem),
                against=against,
                goal=goal if bench.device.type == "cuda" else None,
            )

        return Case(name, measure, problem.batch)

    decoder = functools.partial(bench.step_us, sampler=OURS)
    for workload, batch in itertools.product(SAMPLED, bench.batches):
        problem = bench.problem(workload, batch)
        yield case(f"sample, {workload}", problem, _sample, "the decoder", decoder, 1.1)
    unseeded = functools.partial(_sample, seeded=False)
    for batch in bench.batches:
        problem = bench.problem("topk_topp", batch)
        yield case("sample, topk_topp, no seed", problem, unseeded, "the decoder", decoder, 1.1)

    large = min(256, max(bench.batches))
    problem, copy = bench.problem("temp", large), functools.partial(_copy, bench)
    yield case("token_penalty_once", problem, _penalty, "a copy", copy, 1.2)
    yield case("score", problem, _score, "one read", bench.read_us, 1.3)
    with_top = functools.partial(_score, top_n=5)
    yield case("score, top 5", problem, with_top, "one read", bench.read_us, 1.3)
    problem = bench.problem("topp", large, dtype=torch.float32)
    if "flashinfer" in default_samplers(bench.device):
        peer = functools.partial(_flashinfer, bench)
        yield case("top_p_sampling_reject", problem, _reject, "FlashInfer", peer, 0.5)
    else:
        yield case("top_p_sampling_reject", problem, _reject, "one read", bench.read_us, None)


def _time(bench: Bench, problem: Problem, run: Callable[[Tensor], Any]) -> float:
    return bench.clock.step_us(Step(run), bench.inputs.logits(problem))


def _sample(bench: Bench, problem: Problem, seeded: bool = True) -> float:
    """With every parameter in a tensor, as an engine has them."""
    names = "temperature", "top_k", "top_p", "min_p"
    columns: dict[str, Any] = {
        name: torch.tensor([getattr(p, name) for p in problem.requests], device=bench.device)
        for name in names
    }
    columns["seed"] = torch.arange(problem.batch, device=bench.device) if seeded else None
    positions = itertools.count()

    def check(result: ops.Samples) -> None:
        if not bool(result.valid.all()):
            raise RuntimeError("some rows drew no token, so they would look faster than they are")

    step = Step(lambda x: ops.sample(x, position=next(positions), **columns), check=check)
    return bench.clock.step_us(step, bench.inputs.logits(problem))


def _copy(bench: Bench, problem: Problem) -> float:
    return _time(bench, problem, torch.clone)


def _penalty(bench: Bench, problem: Problem) -> float:
    history = bench.inputs.history(problem, bench.inputs.logits(problem)[0])
    penalties = torch.full((problem.batch,), 1.1, device=bench.device)
    return _time(bench, problem, lambda x: ops.token_penalty_once(history, x, penalties))


def _score(bench: Bench, problem: Problem, top_n: int = 0) -> float:
    tokens = torch.linspace(0, problem.vocab - 1, problem.batch, device=bench.device).long()
    return _time(bench, problem, lambda x: ops.score(x, tokens, top_n=top_n))


def _time_top_p(
    bench: Bench, problem: Problem, draw: Callable[[Tensor, Tensor, Tensor], Any]
) -> float:
    """The time of `draw(probs, p, seeds)`, with other seeds for each buffer."""
    buffers = [logits.softmax(1) for logits in bench.inputs.logits(problem)]
    p = torch.full((problem.batch,), TOP_P, device=bench.device)
    seeds = itertools.cycle(torch.arange(16 * problem.batch, device=bench.device).view(16, -1))
    return bench.clock.step_us(Step(lambda probs: draw(probs, p, next(seeds))), buffers)


def _reject(bench: Bench, problem: Problem) -> float:
    return _time_top_p(bench, problem, ops.top_p_sampling_reject)


def _flashinfer(bench: Bench, problem: Problem) -> float:
    from flashinfer.sampling import top_p_sampling_from_probs

    offset = torch.zeros(problem.batch, dtype=torch.int64, device=bench.device)
    return _time_top_p(
        bench,
        problem,
        lambda probs, p, seeds: top_p_sampling_from_probs(probs, p, seed=seeds, offset=offset),
    )
