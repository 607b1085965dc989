"""The `deployed` suite: what servers are asked for, on real rows after their own text."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from decoding import DynamicDecodeLayer
from decoding.bench.cases import Bench, Case, serves, timed
from decoding.bench.report import LIMIT
from decoding.bench.samplers import OURS, Step
from decoding.bench.workloads import DEPLOYED, WORKLOADS

DRAFTS, MAX_KEPT = 3, 1024
_WITH_GRAMMAR = "nucleus", "presence"
_WITH_DRAFTS = "greedy", "nucleus", "presence", "rollout_nucleus"


def _grammar(logits: Tensor) -> Tensor:
    """A bitmask. Every other row allows a few tokens, as between the values of JSON."""
    rows, vocab = logits.shape
    random = torch.Generator(logits.device).manual_seed(4)
    chance = torch.rand(rows, vocab + -vocab % 32, device=logits.device, generator=random)
    allowed = chance < 0.97
    allowed[::2] = chance[::2] < 2e-4
    allowed[range(rows), logits.topk(2).indices[:, 1]] = True
    bits = allowed.view(rows, -1, 32) << torch.arange(32, device=logits.device)
    return bits.sum(2).int()


def deployed_us(bench: Bench, workload: str, batch: int, call: str = "forward") -> float:
    """Groups of requests take a step each, so that no row or table is still in the cache."""
    rows, histories = bench.inputs.rows_with_histories(bench.problem(workload, batch))
    if call == "filled":  # as other code masks: all but five logits are the lowest number
        rows = rows.masked_fill(rows < rows.topk(5).values[:, -1:], torch.finfo(rows.dtype).min)
    count = batch * (8 if batch <= 256 and bench.device.type == "cuda" else 2)
    requests = bench.problem(workload, count).requests
    decoder = DynamicDecodeLayer(
        count,
        bench.vocab,
        max_seq_len=2048,
        device=bench.device,
        max_kept=MAX_KEPT if any(p.return_kept for p in requests) else 0,
    )
    every_slot = torch.arange(count, device=bench.device)
    picks, buffers = every_slot * 7 % len(rows), list[tuple[Any, ...]]()
    for slots, own in zip(every_slot.split(batch), picks.split(batch), strict=True):
        if call == "verify":
            logits = rows[(own[:, None] + torch.arange(DRAFTS + 1, device=own.device)) % len(rows)]
            buffers.append((logits, slots, logits[:, :DRAFTS].argmax(2)))
        else:
            buffers.append((rows[own], slots, _grammar(rows[own]) if call == "masked" else None))

    def reset() -> None:
        decoder.setup(range(count), requests, outputs=histories[picks], seeds=range(count))

    def check(result: Any) -> None:
        if not bool(result.num_tokens.all()):
            raise RuntimeError("some rows drew no token, so they would look faster than they are")

    method: Any = decoder.verify if call == "verify" else decoder.forward
    return bench.clock.step_us(Step(lambda buffer: method(*buffer), reset, check), buffers)


def deployed(bench: Bench) -> Iterator[Case]:
    """Each setting, beside the peers that have it; then with masks, and with drafts."""
    for batch in bench.batches:
        read = functools.partial(bench.read_us, bench.problem("greedy", batch))
        yield timed("one read", LIMIT, batch, read)
    cells = [(name, name, "forward") for name in DEPLOYED]
    cells += [(f"json_{name}", name, "masked") for name in _WITH_GRAMMAR]
    cells += [(f"filled_{name}", name, "filled") for name in _WITH_GRAMMAR]
    cells += [(f"verify_{name}", name, "verify") for name in _WITH_DRAFTS]
    for name, workload, call in cells:
        for batch in bench.batches:
            yield timed(
                name, OURS, batch, functools.partial(deployed_us, bench, workload, batch, call)
            )
            for peer in bench.samplers:
                if peer != OURS and call == "forward" and serves(peer, WORKLOADS[workload]):
                    step = functools.partial(bench.step_us, bench.problem(workload, batch), peer)
                    yield timed(name, peer, batch, step)
