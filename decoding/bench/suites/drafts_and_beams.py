"""The `speculative` and `beams` suites. Their goals are set for an H100."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from decoding import DecodeResult, DynamicDecodeLayer, SamplingParams, VerifyResult
from decoding.bench.cases import Bench, Case
from decoding.bench.report import Figure
from decoding.bench.samplers import Step, make_decoder

DRAFTS, DRAFT_NOISE, WIDTH, ROUNDS = 4, 0.5, 4, 16
_VERIFY_GOALS = {8: 25.0, 64: 117.0, 256: 394.0}


def _drafts(logits: Tensor, temperature: float, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """The ids and probabilities of a drafter whose logits are the target's with some noise."""
    noise = torch.randn(logits[:, :-1].shape, generator=random, device=logits.device)
    probs = noise.mul_(DRAFT_NOISE).add_(logits[:, :-1]).div_(temperature or 1).softmax(2)
    return torch.multinomial(probs.flatten(0, 1), 1, generator=random).view(len(logits), -1), probs


def accepted_drafts(bench: Bench, batch: int, count: int) -> Figure:
    """How many of `count` drafts a block accepts, against the same drafts token by token."""
    problem = bench.problem("temp", batch)
    decoder, slots = make_decoder(problem, bench.device), list(range(batch))
    rows = bench.inputs.logits(bench.problem("temp", batch * (count + 1), rows="zipf"))[0]
    logits, totals = rows.view(batch, count + 1, -1), [0, 0]
    random = torch.Generator(bench.device)
    for block in (False, True):
        decoder.setup(slots, problem.requests)
        random.manual_seed(3)
        for _ in range(ROUNDS):
            ids, probs = _drafts(logits, problem.requests[0].temperature, random)
            totals[block] += int(
                (decoder.verify(logits, slots, ids, probs, block=block).path >= 0).sum()
            )
    by_token, as_block = (total / (ROUNDS * batch) for total in totals)
    return Figure(value=as_block, unit="drafts", reference=by_token, against="token by token")


def verify_us(bench: Bench, workload: str, batch: int, with_probs: bool, block: bool) -> float:
    """A whole `verify` on Zipf rows."""
    problem = bench.problem(workload, batch)
    decoder, requests = make_decoder(problem, bench.device), problem.requests
    slots = torch.arange(batch, device=bench.device)
    random, buffers = torch.Generator(bench.device).manual_seed(3), []
    for rows in bench.inputs.logits(bench.problem(workload, batch * (DRAFTS + 1), rows="zipf")):
        logits = rows.view(batch, DRAFTS + 1, -1)
        ids, probs = _drafts(logits, requests[0].temperature, random)
        buffers.append((logits, slots, ids, probs if with_probs else None))

    def check(result: VerifyResult) -> None:
        if not bool(result.num_tokens.all()):
            raise RuntimeError("some rows drew no token, so they would look faster than they are")

    step = Step(
        lambda buffer: decoder.verify(*buffer, block=block),
        lambda: decoder.setup(range(batch), requests),
        check,
    )
    return bench.clock.step_us(step, buffers)


def speculative(bench: Bench) -> Iterator[Case]:
    """The verification of 4 drafts per row."""

    def measure(
        workload: str, batch: int, with_probs: bool, block: bool, goal: float | None
    ) -> Figure:
        value = verify_us(bench, workload, batch, with_probs, block)
        return Figure(value=value, goal=goal if bench.device.type == "cuda" else None)

    for batch in (batch for batch in bench.batches if batch <= max(_VERIFY_GOALS)):
        for name, workload, with_probs, block, goal in (
            ("verify with probabilities", "temp", True, False, _VERIFY_GOALS.get(batch)),
            ("verify without probabilities", "temp", False, False, None),
            ("verify with probabilities, chat", "chat", True, False, None),
            ("verify as a block", "temp", True, True, None),
        ):
            yield Case(
                name, functools.partial(measure, workload, batch, with_probs, block, goal), batch
            )
    batch = min(max(bench.batches), 64)
    for count in (DRAFTS, 2 * DRAFTS):
        name = f"accepted of {count} drafts as a block"
        yield Case(name, functools.partial(accepted_drafts, bench, batch, count), batch)


def beam_us(bench: Bench, batch: int, params: SamplingParams) -> float:
    """A whole `forward` of `batch` beams, from the second step on: the first reads few rows."""
    decoder = DynamicDecodeLayer(
        batch, bench.vocab, device=bench.device, max_beam_width=params.beam_width
    )
    slots = torch.arange(batch, device=bench.device)
    buffers = bench.inputs.logits(bench.problem("greedy", batch))

    def run(logits: Tensor) -> DecodeResult:
        return decoder.forward(logits, slots)

    def reset() -> None:
        decoder.setup(range(batch), params)
        run(buffers[0])

    def check(result: DecodeResult) -> None:
        if not bool((result.num_tokens * result.cum_log_probs.isfinite()).all()):
            raise RuntimeError("some beams were idle, so they would look faster than they are")

    return bench.clock.step_us(Step(run, reset, check), buffers)


def beams(bench: Bench) -> Iterator[Case]:
    """One step of beam search, against one read of the logits."""
    batch = max(min(256, max(bench.batches)) // WIDTH, 1) * WIDTH

    def measure(goal: float | None, repetition_penalty: float) -> Figure:
        params = SamplingParams(
            beam_width=WIDTH, end_ids=(bench.vocab - 1,), repetition_penalty=repetition_penalty
        )
        return Figure(
            value=beam_us(bench, batch, params),
            reference=bench.read_us(bench.problem("greedy", batch)),
            against="one read",
            goal=goal if bench.device.type == "cuda" else None,
        )

    yield Case(f"{WIDTH} beams", functools.partial(measure, 2.5, 1), batch)
    yield Case(f"{WIDTH} beams with a penalty", functools.partial(measure, None, 1.1), batch)
