"""The samplers that the benchmark times: this library, and what one would use without it."""

import functools
import importlib.util
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decoding import DynamicDecodeLayer
from decoding.bench.workloads import WORKLOADS, Problem
from decoding.params import SamplingParams

OURS = "decoding"
PEERS_HAVE = {"temperature", "top_k", "top_p", "min_p", "logprobs"} | {
    f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")
}


@dataclass(frozen=True)
class Step:
    """A sampler that is ready for one problem."""

    run: Callable[[Tensor], Any]
    """One step on a buffer of logits."""
    reset: Callable[[], object] = lambda: None
    """Undoes the steps. Called before every sweep over the buffers, and not timed."""
    check: Callable[[Any], None] = lambda _: None
    """Given the result of a sweep's last step, raises if the timing is worthless."""


Sampler = Callable[[Problem, Tensor], Step]  # the tensor is the history
Kind = Callable[..., DynamicDecodeLayer]
Draw = Callable[[Tensor], Tensor]  # from logits to token ids


def make_decoder(
    problem: Problem, device: torch.device, kind: Kind = DynamicDecodeLayer
) -> DynamicDecodeLayer:
    """A default decoder, with more room only where the history needs it."""
    return kind(
        max_batch_size=problem.batch,
        vocab_size=problem.vocab,
        max_seq_len=max(8192, problem.history + 1024),
        device=device,
    )


def ours(problem: Problem, history: Tensor, kind: Kind = DynamicDecodeLayer) -> Step:
    """A whole `forward`, with all of its state updates."""
    decoder, requests = make_decoder(problem, history.device, kind), problem.requests
    listed = list(range(problem.batch))
    slots = torch.tensor(listed, dtype=torch.int32, device=history.device)

    def check(result: Any) -> None:
        if not bool((result.num_tokens == 1).all()):
            raise RuntimeError("some rows drew no token, so they would look faster than they are")

    return Step(
        lambda logits: decoder.forward(logits, slots),
        lambda: decoder.setup(listed, requests, outputs=history),
        check,
    )


def _with_extras(draw: Draw, params: SamplingParams, history: Tensor, vocab: int) -> Draw:
    """Add penalties and log-probs in torch. The counts are made once, as if they came for free."""
    penalised = (
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )
    if not penalised and params.logprobs is None:
        return draw
    counts = torch.zeros(len(history), vocab, device=history.device)
    counts.scatter_add_(1, history, torch.ones_like(history, dtype=counts.dtype))
    fines = params.presence_penalty + params.frequency_penalty * counts.gather(1, history)

    def step(logits: Tensor) -> Tensor:
        scores = logits.to(torch.float32, copy=True)
        log_probs = None if params.logprobs is None else scores.log_softmax(1)
        seen, factor = scores.gather(1, history), params.repetition_penalty
        scores.scatter_(1, history, torch.where(seen < 0, seen * factor, seen / factor) - fines)
        tokens = draw(scores)
        if log_probs is not None:
            log_probs.gather(1, tokens.long()[:, None])
            log_probs.topk(params.logprobs or 0)
        return tokens

    return step


def _baseline(make: Callable[[SamplingParams, Tensor], Draw]) -> Sampler:
    """A sampler that serves each kind of request in a batch with a call of its own."""

    def sampler(problem: Problem, history: Tensor) -> Step:
        kinds = WORKLOADS[problem.workload].requests[: problem.batch]
        parts = [slice(first, None, len(kinds)) for first in range(len(kinds))]
        draws = [
            _with_extras(make(kind, history[rows]), kind, history[rows], problem.vocab)
            for kind, rows in zip(kinds, parts, strict=True)
        ]
        if len(draws) == 1:
            return Step(draws[0])

        def step(logits: Tensor) -> Tensor:
            tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
            for draw, rows in zip(draws, parts, strict=True):
                tokens[rows] = draw(logits[rows])
            return tokens

        return Step(step)

    return sampler


def _torch_draw(params: SamplingParams, logits: Tensor) -> Tensor:
    """Top-k by `topk`, top-p by a sort of what is left, and a race of exponential variables."""
    if params.temperature == 0:
        return logits.argmax(1)
    ids = None
    if 0 < params.top_k < logits.shape[1]:
        logits, ids = logits.topk(params.top_k)
    elif params.top_p < 1:
        logits, ids = logits.sort(descending=True)
    probs = (logits.float() / params.temperature).softmax(1)
    if params.min_p:
        probs.masked_fill_(probs < params.min_p * probs.amax(1, keepdim=True), 0)
    if params.top_p < 1:
        probs.masked_fill_(probs.cumsum(1) - probs >= params.top_p, 0)
    picks = probs.div_(torch.empty_like(probs).exponential_()).argmax(1, keepdim=True)
    return (picks if ids is None else ids.gather(1, picks))[:, 0]


def _flashinfer(params: SamplingParams, history: Tensor) -> Draw:
    """Its quickest route: the top k first, and then the function for the other filters."""
    from flashinfer import sampling, top_k

    # Its time depends on the numbers that it draws, so the steps of a graph get different seeds.
    seeds = itertools.cycle(torch.randint(1 << 62, (16, len(history)), device=history.device))
    offset = torch.zeros(len(history), dtype=torch.int64, device=history.device)

    def pick(logits: Tensor) -> Any:
        random = {"seed": next(seeds), "offset": offset}
        probs = sampling.softmax(logits, params.temperature)
        if params.top_p < 1 and params.min_p:
            probs = probs * (probs >= params.min_p * probs.amax(1, keepdim=True))
            probs /= probs.sum(1, keepdim=True)
        if params.top_p < 1:
            return sampling.top_p_sampling_from_probs(probs, params.top_p, **random)
        if params.min_p:
            return sampling.min_p_sampling_from_probs(probs, params.min_p, **random)
        return sampling.sampling_from_probs(probs, **random)

    def draw(logits: Tensor) -> Any:
        if params.temperature == 0:
            return logits.argmax(1)
        if not 0 < params.top_k < logits.shape[1]:
            return pick(logits.contiguous())
        values, ids = top_k(logits.contiguous(), params.top_k)
        return ids.gather(1, pick(values).long()[:, None])[:, 0]

    return draw


def _vllm(params: SamplingParams, history: Tensor) -> Draw:
    """The kernels of vLLM 0.35's drafters, which read the logits once and cannot filter."""
    from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    rows = torch.arange(len(history), device=history.device)
    sample: Draw = functools.partial(
        gumbel_sample,
        expanded_idx_mapping=rows.int(),
        temperature=torch.full(rows.shape, float(params.temperature), device=rows.device),
        seed=rows,
        pos=torch.zeros_like(rows),
        apply_temperature=True,
        is_drafting=False,
    )
    return sample if params.temperature else greedy_argmax


def _transformers(params: SamplingParams, history: Tensor) -> Draw:
    """The logits processors and the `multinomial` of `generate`."""
    import transformers

    if params.temperature == 0:
        return lambda logits: logits.float().argmax(1)
    processors = []
    if params.temperature != 1:
        processors.append(transformers.TemperatureLogitsWarper(params.temperature))
    if params.top_k:
        processors.append(transformers.TopKLogitsWarper(params.top_k, -math.inf))
    if params.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(params.top_p))
    if params.min_p:
        processors.append(transformers.MinPLogitsWarper(params.min_p))

    def draw(logits: Tensor) -> Tensor:
        scores = logits.float()
        for processor in processors:
            scores = processor(history, scores)
        return torch.multinomial(scores.softmax(1), 1)[:, 0]

    return draw


SAMPLERS: dict[str, Sampler] = {
    OURS: ours,
    "torch": _baseline(lambda params, _: functools.partial(_torch_draw, params)),
    "flashinfer": _baseline(_flashinfer),
    "transformers": _baseline(_transformers),
    "vllm": _baseline(_vllm),
}


def default_samplers(device: torch.device) -> list[str]:
    """This library, torch, and FlashInfer where it can run."""
    flashinfer = device.type == "cuda" and importlib.util.find_spec("flashinfer") is not None
    return [OURS, "torch", *(["flashinfer"] if flashinfer else [])]
