"""What the check asks of a back end. Each run gives its results as named tensors on the CPU."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decoding import DecodeResult, DynamicDecodeLayer, SamplingParams, ops
from decoding.check import inputs
from decoding.check.inputs import PROMPT, STEPS, Settings, Sizes
from decoding.kernels import backends
from decoding.result import RESULT_FIELDS, VERIFY_FIELDS

Record = dict[str, Tensor]


class Subject(NamedTuple):
    """A back end on a device."""

    backend: str
    device: torch.device
    sizes: Sizes

    def decoder(self, slots: int, **limits: Any) -> DynamicDecodeLayer:
        """Each dtype and list of layers costs a compile, so most runs share these."""
        limits = {"max_seq_len": 1024} | (limits or {"dense_bias": True})
        decoder = DynamicDecodeLayer(
            slots, self.sizes.vocab, device=self.device, backend=self.backend, **limits
        )
        decoder.warmup(self.sizes.dtype)
        return decoder

    def narrow_logits(self, rows: int, step: int) -> Tensor:
        return inputs.logits(self.sizes, rows, step, narrow=True).to(self.device)


def _record(result: Any, *names: str) -> Record:
    tensors = {name: getattr(result, name) for name in names}
    return {name: x.to("cpu", copy=True) for name, x in tensors.items() if x is not None}


def _start(decoder: DynamicDecodeLayer, requests: list[Settings]) -> list[int]:
    slots = list(range(len(requests)))
    prompts = [PROMPT[:1] if "forced_bos_token_id" in each else PROMPT for each in requests]
    decoder.setup(slots, [SamplingParams(**each) for each in requests], prompts)
    return slots


def _captured(call: Callable[[], DecodeResult], device: torch.device) -> Callable[[], DecodeResult]:
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            result = call()

    def replay() -> DecodeResult:
        graph.replay()
        return result

    return replay


def steps(
    subject: Subject,
    requests: Mapping[int, Settings] | None = None,
    probs: bool = False,
    graph: bool = False,
) -> list[Record]:
    """Each step of all requests, or of these, which stand for those with their numbers.

    Every other step has a bitmask. With `graph`, the steps are captured before any request comes.
    """
    sizes, device, every = subject.sizes, subject.device, inputs.requests(subject.sizes.vocab)
    requests = requests or dict(enumerate(every))
    rows, decoder = list(requests), subject.decoder(len(requests))
    slots = torch.arange(len(rows), device=device)
    logits = torch.zeros(len(rows), sizes.vocab, dtype=sizes.dtype, device=device)
    mask = inputs.bitmask(sizes, len(every))[rows].to(device)
    calls: list[Callable[[], DecodeResult]] = [
        lambda: decoder.forward(logits, slots, return_probs=probs),
        lambda: decoder.forward(logits, slots, mask, return_probs=probs),
    ]
    if graph:
        calls = [_captured(call, device) for call in calls]
    _start(decoder, list(requests.values()))
    records = []
    for step in range(STEPS):
        values = inputs.logits(sizes, len(every), step).clone()
        if step == 2:
            values[-2:, 1000] = math.nan
        logits.copy_(values[rows])
        records.append(_record(calls[step % 2](), *RESULT_FIELDS, "probs"))
    return records


def slot_calls(subject: Subject) -> list[Record]:
    requests = inputs.requests(subject.sizes.vocab)
    decoder = subject.decoder(2 * len(requests))
    slots = _start(decoder, requests)
    forks = [slot + len(slots) for slot in slots]
    records: list[Record] = []

    def step(step_slots: list[int]) -> None:
        logits = subject.narrow_logits(len(slots), len(records))
        records.append(_record(decoder.forward(logits, step_slots), *RESULT_FIELDS))

    decoder.append(slots, [[inputs.C, inputs.E]] * len(slots))
    decoder.rewind(slots, 1)
    step(slots)
    decoder.fork(slots, forks, seeds=forks)
    decoder.update(forks[:8], SamplingParams(top_k=10, frequency_penalty=1, logprobs=1))
    step(forks)
    decoder.restore(slots, decoder.export(forks[::-1]))
    decoder.release(forks)
    step(slots)
    return records


def drafts(subject: Subject) -> list[Record]:
    """A chain, the same by rejection sampling, and a tree."""
    requests = inputs.requests(subject.sizes.vocab)
    decoder, rows, device = subject.decoder(len(requests)), len(requests), subject.device
    logits = torch.stack([subject.narrow_logits(rows, step) for step in range(3)], 1)
    ids = torch.tensor([[inputs.A, inputs.B]] * rows, device=device)
    # Exact in any arithmetic: half for the draft, and an eighth for each of the other best tokens.
    probs = torch.zeros(rows, 2, subject.sizes.vocab, dtype=logits.dtype, device=device)
    probs[..., list(inputs.BEST)] = 1 / 8
    probs.scatter_(2, ids[..., None], 1 / 2)
    ways: list[Settings] = [{}, {"draft_probs": probs}, {"draft_parents": [-1, -1]}]
    return [
        _record(decoder.verify(logits, _start(decoder, requests), ids, **way), *VERIFY_FIELDS)
        for way in ways
    ]


def beams(subject: Subject, search: Settings = inputs.BEAM_SEARCH) -> list[Record]:
    decoder = subject.decoder(4, max_beam_width=16)
    slots, records = _start(decoder, [search] * 4), []
    for step in range(STEPS):
        result = decoder.forward(subject.narrow_logits(4, step), slots)
        records.append(_record(result, "token_ids", "parents", "finish_reasons", "cum_log_probs"))
    for beam in decoder.beams(0):
        found = {"token_ids": beam.token_ids, "score": [beam.score]}
        records.append({name: torch.tensor(x, device="cpu") for name, x in found.items()})
    return records


def operators(subject: Subject) -> list[Record]:
    logits, device = subject.narrow_logits(4, 0), subject.device
    top_k = torch.tensor([1, 0, 20, 900], device=device)
    top_p = torch.tensor([1, 0.9, 0.8, 0.3], device=device)
    history = torch.tensor([[*PROMPT, 0]] * 4, device=device)
    with backends.preferring(subject.backend):
        samples = ops.sample(logits, top_k=top_k, top_p=top_p, seed=0, logprobs=3)
        scores = ops.score(logits, history[0, :4], top_n=3)
        penalised = ops.token_penalty_once(history, logits, 2.0)
        ops.sample_greedy(
            logits, history, len(PROMPT), top_k, top_p, 0.8, random_seed=0, repetition_penalty=1.3
        )
    return [
        _record(samples, *samples._fields),
        _record(scores, *scores._fields),
        {"penalised logits": penalised.cpu(), "sample_greedy's tokens": history.cpu()},
    ]


def counts(subject: Subject, settings: Settings) -> Tensor:
    """How often each token is drawn from one row of logits."""
    draws = subject.sizes.draws // (16 if subject.backend == "torch" else 1)
    rows = min(draws, 128)
    decoder = subject.decoder(rows)
    slots = _start(decoder, [{"seed": seed, **settings} for seed in range(rows)])
    logits = inputs.logits(subject.sizes, 1, 0).to(subject.device).expand(rows, -1)
    tokens = [decoder.forward(logits, slots).token_ids for _ in range(draws // rows)]
    return torch.cat(tokens).cpu().bincount(minlength=subject.sizes.vocab)
