"""Scenarios that run alike in one process and on shards, and the program of a rank that runs them.

`python -m tests.support.shards FOLDER RANK SIZE BACKEND...` saves the rank's outcomes in FOLDER.
"""

import contextlib
import datetime
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.bench.local_ranks import run_ranks
from decoding.result import RESULT_FIELDS
from tests.emulator import emulated
from tests.support.backends import Backend
from tests.support.rows import make_rows, pack_bitmask

# Shards of 1008, 672 and 504 columns: none ends with a tile. Five ranks do not divide it.
VOCAB, PADDED = 2003, 2016
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# A kind of row, and a request: between them they take every way through a step.
CASES = [
    ("tied", {"temperature": 0, "logprobs": 3}),
    ("zipf", {"temperature": 1.5, "logprobs": 20, "logprobs_mode": "processed"}),
    ("flat", {"min_p": 0.6, "min_tokens": 1, "end_ids": [1500]}),
    ("tied", {"top_k": 100, "top_p": 0.7, "logprobs": 2, "logprobs_mode": "sampled"}),
    ("zipf", {"top_p": 0.8, "top_p_mode": "clipped", "top_p_decay": 0.5, "max_tokens": 1}),
    ("equal", {"top_p": 0.4, "top_p_mode": "clipped", "logprobs": 1, "logprobs_mode": "sampled"}),
    ("flat", {"top_p": 0.6, "repetition_penalty": 1.3, "logit_bias": {3: 2.0, 673: 2.5}}),
    ("tied", {"top_k": 500, "top_p": 0.97, "logprobs": 0, "logprobs_mode": "sampled"}),
    ("sparse", {"top_k": 150, "min_p": 0.001, "min_p_last": True, "frequency_penalty": -0.7}),
]


class Run:
    """A decoder that is given whole rows, passes on its own columns, and keeps every result."""

    def __init__(self, backend, group, *args, **kwargs):
        self.backend, self.group, self.steps = backend, group, []
        shards = {} if group is None else {"process_group": group}
        self.decoder = backend.layer(DynamicDecodeLayer, *args, **shards, **kwargs)

    def columns(self, logits):
        """A view, so a read outside the shard would find other ranks' logits."""
        logits, ranks = self.backend.tensor(logits), self.group and self.decoder._shards.ranks
        return logits if ranks is None else logits.chunk(ranks.size, -1)[ranks.rank]

    def keep(self, result):
        names = [*RESULT_FIELDS, "probs", "parents"]
        tensors = {name: getattr(result, name) for name in names}
        self.steps.append({n: x.to("cpu", copy=True) for n, x in tensors.items() if x is not None})
        return self.steps

    def step(self, logits, slots, bitmask=None, **kwargs):
        bitmask = None if bitmask is None else self.backend.tensor(bitmask)
        return self.keep(self.decoder.forward(self.columns(logits), slots, bitmask, **kwargs))


def case_rows(cases, seed, vocab=VOCAB, padded=PADDED, dtype=torch.bfloat16):
    rows = [make_rows(kind, 1, vocab, dtype, seed + 50 * i) for i, (kind, _) in enumerate(cases)]
    return torch.nn.functional.pad(torch.cat(rows), (0, padded - vocab), value=math.nan)


def start_cases(run, cases, seed=0):
    slots = list(range(len(cases)))
    params = [SamplingParams(seed=seed + i, **settings) for i, (_, settings) in enumerate(cases)]
    prompt = list(range(1, run.decoder.capacity.vocab_size, 7))[:4000]
    run.decoder.setup(slots, params, [prompt] * len(slots))
    return slots


def every_way(backend, group):
    run = Run(backend, group, len(CASES), VOCAB, PADDED)
    slots = start_cases(run, CASES)
    for seed in range(backend.pick(emulated=1, cpu=8, gpu=8)):
        run.step(case_rows(CASES, seed), slots)
    return run.steps


def empty_shards(backend, group):
    """The last ranks have only padding, and in half the rows the first is all masked."""
    cases = CASES[:2] + CASES[5:8]
    run = Run(backend, group, len(cases), 900, PADDED)
    allowed = torch.ones(len(cases), 900, dtype=torch.bool)
    allowed[::2, :700] = False
    logits = case_rows(cases, 1, 900)
    return run.step(logits, start_cases(run, cases), pack_bitmask(allowed))


def unusual_rows(backend, group):
    """A NaN on one rank, +inf on two, nothing to draw, and skipped and free slots."""
    run = Run(backend, group, 6, VOCAB, PADDED)
    start_cases(run, [CASES[1]] * 3)
    logits = case_rows(CASES[:5], 2)
    logits[0, 1999], logits[1, [700, 1800]], logits[2] = math.nan, math.inf, -math.inf
    return run.step(logits, backend.tensor([0, 1, 2, -1, 5]))


def gathered(backend, group):
    run = Run(backend, group, 2, VOCAB, PADDED)
    slots = start_cases(run, CASES[3:5])
    return run.step(case_rows(CASES[3:5], 3), slots, return_probs=True)


SCENARIOS = every_way, empty_shards, unusual_rows, gathered


def unseeded(backend, group):
    run = Run(backend, group, 4, VOCAB, PADDED)
    run.decoder.setup([0, 1, 2, 3], SamplingParams())
    tokens = run.step(case_rows([("equal", {})] * 4, 0), [0, 1, 2, 3])[0]["token_ids"]
    return tokens.tolist(), [run.decoder.seed(slot) for slot in range(4)]


def refusal(backend, group, **arguments_of_rank_1):
    arguments = {"max_batch_size": 2, "vocab_size": VOCAB, "vocab_size_padded": PADDED}
    try:
        Run(backend, group, **arguments | (arguments_of_rank_1 if group.rank() == 1 else {}))
    except ValueError as error:
        return str(error)
    return "accepted"


def in_threads(backend, size, work):
    """`run_ranks`. The emulator is chosen out here, since threads would undo each other's patch."""
    with emulated() if backend.kind == "emulated" else contextlib.nullcontext():
        return run_ranks(size, work)


def warm_up(backend):
    in_threads(
        backend,
        1,
        lambda ranks: Run(backend, ranks, 2, VOCAB, PADDED).decoder.warmup(torch.bfloat16),
    )


def assert_same(steps, expected):
    """Equal but for the rounding of log-probs."""
    assert len(steps) == len(expected)
    for step, wanted in zip(steps, expected, strict=True):
        torch.testing.assert_close(step, wanted, rtol=1e-5, atol=2e-5)


def assert_identical(ranks):
    for steps in ranks[1:]:
        torch.testing.assert_close(steps, ranks[0], rtol=0, atol=0)


def launch(folder, size, backends, seconds=400):
    """Run `main` in `size` processes, and return what each has saved."""
    command = [sys.executable, "-m", "tests.support.shards", str(folder)]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | LOOPBACK}
    ranks = [
        subprocess.Popen([*command, str(rank), str(size), *backends], **options)
        for rank in range(size)
    ]
    deadline = time.monotonic() + seconds
    try:
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            assert time.monotonic() < deadline, "the ranks have not finished in time"
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert statuses == [0] * size
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]


def main(folder, rank, size, backends):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    timeout = datetime.timedelta(seconds=180)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    outcomes = {}
    # The last processes, so that a rank in the group is not the one in the world.
    groups = {n: dist.new_group(list(range(size - n, size)), timeout) for n in range(size, 1, -1)}
    for ranks, group in groups.items():
        for backend in map(Backend, backends if rank >= size - ranks else ()):
            for scenario in (*SCENARIOS, unseeded):
                outcomes[backend.name, ranks, scenario.__name__] = scenario(backend, group)
    dist.barrier()
    backend, world = Backend(backends[0]), dist.group.WORLD
    outcomes["other size"] = refusal(backend, world, max_seq_len=100)
    outcomes["bad size"] = refusal(backend, world, vocab_size_padded=PADDED + 1)
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
