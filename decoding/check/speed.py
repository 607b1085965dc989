"""A step's time, beside that of a plain sort."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from decoding import SamplingParams
from decoding.bench.samplers import Step
from decoding.bench.timing import WallClock
from decoding.check import inputs
from decoding.check.runs import Subject

_WORKLOADS = {
    "top-p .9": SamplingParams(top_p=0.9),
    "top-k 20, top-p .8": SamplingParams(top_k=20, top_p=0.8),
}


def _plain_sort(params: SamplingParams) -> Step:
    def run(logits: Tensor) -> Tensor:
        probs, ids = logits.float().softmax(-1).sort(descending=True)
        probs = probs[:, : params.top_k or None]
        sums = probs.cumsum(-1)
        kept = probs * (sums - probs < params.top_p * sums[:, -1:])
        return ids.gather(1, kept.multinomial(1))

    return Step(run)


def _ours(subject: Subject, params: SamplingParams, rows: int) -> Step:
    decoder, slots = subject.decoder(rows), list(range(rows))
    on_device = torch.tensor(slots, device=subject.device)
    return Step(
        lambda logits: decoder.forward(logits, on_device), lambda: decoder.setup(slots, params)
    )


def table(subjects: list[Subject]) -> Iterator[list[Any]]:
    """A heading, and then microseconds of wall time. The subjects share a device."""
    device, sizes = subjects[0].device, subjects[0].sizes
    yield ["one step, µs", "rows", *(each.backend for each in subjects), "plain sort"]
    for most in sizes.timed_rows:
        # A sweep of several steps hides the wait for an accelerator after the last.
        rows, sweep = (min(most, 8), 1) if device.type == "cpu" else (most, 8)
        buffers = [inputs.logits(sizes, rows, 0).to(device)] * sweep
        for name, params in _WORKLOADS.items():
            steps = [*(_ours(each, params, rows) for each in subjects), _plain_sort(params)]
            times = (WallClock(device).step_us(step, buffers) for step in steps)
            yield [name, rows, *(f"{time:,.0f}" for time in times)]
