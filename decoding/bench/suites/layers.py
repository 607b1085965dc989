"""The `layers` suite: what each constraint and each further sampler costs. Goals are an H100's."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from decoding import DynamicDecodeLayer
from decoding.bench.cases import Bench, Case
from decoding.bench.report import Figure
from decoding.bench.samplers import OURS, Step, make_decoder, ours
from decoding.bench.workloads import EVERYDAY, Problem
from decoding.layers import MinPLayer, PenaltyLayer, TopKSamplingLayer, TopPSamplingLayer
from decoding.layers.base import LayerFactory
from decoding.layers.temperature import TemperatureLayer
from decoding.params import SamplingParams

_BASE = "topk_topp"
_MAX_ADDED, _MAX_READS, _MAX_UNUSED = 1.25, 5, 1.05
_SAMPLERS: dict[str, dict[str, Any]] = {
    "typical_p": {"typical_p": 0.9},
    "epsilon_cutoff": {"epsilon_cutoff": 3e-4},
    "eta_cutoff": {"eta_cutoff": 1e-3},
    "top_n_sigma": {"top_n_sigma": 1.5},
    "xtc": {"xtc_probability": 0.5},
    "top_h": {"top_h": 0.4},
    "dynamic temperature": {"dynatemp_range": 0.5},
    "top-k, then the temperature": {"top_k": 40, "temperature": 0.8, "temperature_last": True},
    "dry": {"dry_multiplier": 0.8},
}
# The bias keeps a request that has only ever drawn token 7 at it, whatever DRY does.
_STUCK: dict[str, Any] = {"logit_bias": {7: 100}}
_LOOP = _STUCK | {"dry_multiplier": 1e-20, "dry_base": 1.01}
_WORDS: dict[str, Callable[[list[int]], dict[str, Any]]] = {
    "stop word": lambda word: {"stop_words": [word]},
    "DRY breaker": lambda word: {"dry_multiplier": 1e-20, "dry_base": 1, "dry_breakers": [word]},
    "n-gram": lambda word: {"no_repeat_ngram_size": len(word)},
}


class _EverydayDecoder(DynamicDecodeLayer):
    """Has only the layers that the default workloads use."""

    def _lineup(self) -> Sequence[LayerFactory]:
        filters = MinPLayer, TopKSamplingLayer, TopPSamplingLayer
        return PenaltyLayer, TemperatureLayer, *filters


def _unused_layers(bench: Bench, problem: Problem) -> Figure:
    """What a default decoder's other layers cost the requests that do not use them."""
    buffers = bench.inputs.logits(problem)
    without = ours(problem, bench.inputs.history(problem, buffers[0]), _EverydayDecoder)
    return Figure(
        value=bench.step_us(problem, OURS),
        reference=bench.clock.step_us(without, buffers),
        against="a decoder without them",
        goal=_MAX_UNUSED if bench.device.type == "cuda" else None,
    )


def _constraints(vocab: int) -> dict[str, dict[str, Any]]:
    rng = random.Random(0)
    words = [rng.choices(range(vocab), k=1 + i % 3) for i in range(100)]
    return {
        "100 bad words": {"bad_words": words},
        "100 stop words": {"stop_words": [[vocab - 1, *word, 0, 0] for word in words]},
        "no repeated 3-gram": {"no_repeat_ngram_size": 3},
        "a penalty's window": {"repetition_penalty": 1.1, "penalty_window": 64},
        "half the ids allowed": {"allowed_ids": range(0, vocab, 2)},
        "thinking budget": {"thinking_budget": 9999, "thinking_start": 1, "thinking_end": 2},
    }


def _step_us(
    bench: Bench, problem: Problem, settings: dict[str, Any], masked: bool = False
) -> float:
    """The time of a step. With `masked`, a grammar allows a random half of the tokens."""
    buffers, listed = bench.inputs.logits(problem), list(range(problem.batch))
    history = bench.inputs.history(problem, buffers[0])
    if settings.get("logit_bias") == _STUCK["logit_bias"]:
        history.fill_(7)
    decoder, params = make_decoder(problem, bench.device), SamplingParams(**settings)
    slots, bitmask = torch.tensor(listed, dtype=torch.int32, device=bench.device), None
    if masked:
        shape, generator = (problem.batch, -(-problem.vocab // 32)), torch.Generator()
        bitmask = torch.randint(-(2**31), 2**31, shape, generator=generator).int().to(bench.device)

    def check(result: Any) -> None:
        if not bool((result.num_tokens == 1).all()):
            raise RuntimeError("some rows drew no token, so they would look faster than they are")

    step = Step(
        lambda logits: decoder.forward(logits, slots, bitmask),
        lambda: decoder.setup(listed, params, outputs=history),
        check,
    )
    return bench.clock.step_us(step, buffers)


def layers(bench: Bench) -> Iterator[Case]:
    """Constraints on top of an everyday request, samplers by themselves, and all of them unused."""
    batch, on_gpu = min(256, max(bench.batches)), bench.device.type == "cuda"
    problem = bench.problem(_BASE, batch, text=True)
    base = problem.requests[0].model_dump(exclude_defaults=True)

    def constraint(settings: dict[str, Any], masked: bool = False) -> Figure:
        return Figure(
            value=_step_us(bench, problem, base | settings, masked),
            reference=bench.step_us(problem, OURS),
            against=_BASE,
            goal=_MAX_ADDED if on_gpu and (masked or "bad_words" in settings) else None,
        )

    def sampler(settings: dict[str, Any]) -> Figure:
        return Figure(
            value=_step_us(bench, bench.problem(_BASE, batch, text=True, history=4096), settings),
            reference=bench.read_us(problem),
            against="one read",
            goal=_MAX_READS if on_gpu else None,
        )

    def long_word(request: Callable[[list[int]], dict[str, Any]]) -> Figure:
        stuck = bench.problem(_BASE, batch, text=True, history=4096)
        long, short = (_step_us(bench, stuck, _STUCK | request([8, *[7] * n])) for n in (1999, 0))
        return Figure(value=long, reference=short, against="one token")

    yield Case("grammar mask", functools.partial(constraint, {}, True), batch)
    for name, settings in _constraints(bench.vocab).items():
        yield Case(name, functools.partial(constraint, settings), batch)
    for name, settings in (*_SAMPLERS.items(), ("dry on one repeated token", _LOOP)):
        yield Case(name, functools.partial(sampler, settings), batch)
    for name, request in _WORDS.items():
        name = f"{name} of 2,000 tokens on one repeated token"
        yield Case(name, functools.partial(long_word, request), batch)
    for workload, rows in itertools.product(bench.workloads, bench.batches):
        if workload in EVERYDAY and rows >= len(EVERYDAY[workload].requests):
            measure = functools.partial(_unused_layers, bench, bench.problem(workload, rows))
            yield Case(f"unused layers, {workload}", measure, rows)
