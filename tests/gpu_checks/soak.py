"""Replay graphs of steps while requests come and go, on several threads and beside a busy stream.

Every request must give the tokens and the log-prob of its solo run, and memory must not grow.
"""

import contextlib
import faulthandler
import gc
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from decoding import SamplingParams
from tests.gpu_checks import count, parser_for
from tests.support.gpu import BUSY_REQUESTS, capture
from tests.support.rows import MEDIUM, make_rows

MIB = 2**20
ALLOWED_GROWTH = {"tensors": 0, "reserved": 8 * MIB, "host": 32 * MIB}


class Solo(NamedTuple):
    params: SamplingParams
    prompt: list[int]
    output: list[int]
    sums: list[float]  # after each step


def toy_model(backend, vocab):
    """Row t holds the logits that follow token t, so one wrong token changes all that follow."""
    values = backend.tensor(make_rows("zipf", 9, vocab, torch.bfloat16))
    return values.as_strided((vocab, vocab), (8, 1))


def run_solo(backend, model, index, steps):
    decoder, prompt = backend.decoder(1, len(model)), [3, 1, 4, index]
    params = SamplingParams(seed=index, **BUSY_REQUESTS[index % len(BUSY_REQUESTS)])
    decoder.setup([0], params, [prompt])
    tokens, sums = backend.tensor(prompt[-1:]), []
    for _ in range(steps):
        result = decoder.forward(model[tokens], [0])
        tokens = result.token_ids
        sums.append(result.cum_log_probs)
    return Solo(params, prompt, decoder.output_ids(0), torch.cat(sums).tolist())


class Engine:
    """A decoder with a stream, and a graph of `burst` steps. Without a GPU it has neither."""

    def __init__(self, backend, model, solos, rows, burst, seed):
        self.decoder, self.model = backend.decoder(rows, len(model)), model
        self.solos, self.burst, self.random = solos, burst, random.Random(seed)
        self.slots = backend.tensor([-1] * rows)
        self.result = self.decoder.forward(model[:rows], self.slots)
        self.running, self.turn, self.served = {}, 0, 0
        self.replay, self.stream = self.steps, None
        if backend.kind == "gpu":
            self.replay, self.stream = capture(self.steps)[0].replay, torch.cuda.Stream()
            torch.cuda.synchronize()

    def steps(self):
        for _ in range(self.burst):
            self.decoder.forward(self.model[self.result.token_ids], self.slots, out=self.result)

    def admit(self, row):
        taken = {slot for slot, *_ in self.running.values()}
        slot = self.random.choice([s for s in range(len(self.slots)) if s not in taken])
        solo = self.random.choice(self.solos)
        self.decoder.setup([slot], solo.params, [solo.prompt])
        self.slots[row].fill_(slot)
        self.result.token_ids[row].fill_(solo.prompt[-1])
        turns = self.random.randint(1, len(solo.sums) // self.burst)
        self.running[row] = slot, solo, turns * self.burst, self.turn + turns

    def retire(self, row):
        slot, solo, steps, _ = self.running.pop(row)
        what = f"{solo.params.model_dump(exclude_defaults=True)} at turn {self.turn}"
        assert self.decoder.output_ids(slot) == solo.output[:steps], what
        assert self.result.cum_log_probs[row].item() == solo.sums[steps - 1], what
        if self.random.random() < 0.5:  # otherwise the next request finds the slot as it was left
            self.decoder.release([slot])
        self.slots[row].fill_(-1)
        self.served += 1

    def serve(self, steps):
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            for _ in range(-(-steps // self.burst)):
                for row in range(len(self.slots)):
                    if row not in self.running and self.random.random() < 0.5:
                        self.admit(row)
                self.replay()
                self.turn += 1
                for row in [row for row, (*_, end) in self.running.items() if end == self.turn]:
                    self.retire(row)


@contextlib.contextmanager
def busy_stream(backend):
    """Keeps another stream full of kernels that fill the GPU."""
    if backend.kind != "gpu":
        yield
        return
    load = torch.ones(2**21, device=backend.device).sin_()
    graph, _ = capture(lambda: [load.sin_() for _ in range(500)])
    stream, done = torch.cuda.Stream(), threading.Event()

    def work():
        with torch.cuda.stream(stream):
            while not done.is_set():
                graph.replay()
                stream.synchronize()

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            yield
        finally:
            done.set()
        working.result()


def memory(backend):
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    used = {"host": pages * os.sysconf("SC_PAGE_SIZE")}
    if backend.kind == "gpu":
        used |= {"tensors": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
    return used


def soak(args):
    backend, model = args.backend, toy_model(args.backend, args.vocab)
    solos = [run_solo(backend, model, i, args.longest) for i in range(args.requests)]
    engines = [
        Engine(backend, model, solos, args.rows, args.burst, seed) for seed in range(args.decoders)
    ]
    start, used = time.monotonic(), []
    with busy_stream(backend), ThreadPoolExecutor(len(engines)) as pool:
        for share in (args.steps // 10, args.steps - args.steps // 10):
            list(pool.map(Engine.serve, engines, [-(-share // len(engines))] * len(engines)))
            used.append(memory(backend))
    growth = {kind: used[1][kind] - used[0][kind] for kind in used[0]}
    passed = all(growth[kind] <= ALLOWED_GROWTH[kind] for kind in growth)
    served = sum(engine.served for engine in engines)
    print(
        f"{sum(engine.turn for engine in engines) * args.burst} steps on {len(engines)} threads in "
        f"{time.monotonic() - start:.1f} s; {served} requests equal their solo runs; growth in "
        f"bytes after the first tenth: {growth}; {'ok' if passed and served else 'FAILED'}"
    )
    return passed and served > 0


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=count, default=10**6, help="of all decoders together")
    parser.add_argument("--decoders", type=count, default=4, help="each on a thread and a stream")
    parser.add_argument("--rows", type=count, default=8, help="of each step")
    parser.add_argument("--vocab", type=count, default=MEDIUM, help="columns of each row")
    parser.add_argument("--burst", type=count, default=50, help="steps in one graph")
    parser.add_argument("--requests", type=count, default=16, help="distinct ones")
    parser.add_argument("--longest", type=count, default=2000, help="the most steps of a request")
    parser.add_argument("--timeout", type=float, default=300, help="seconds that count as a hang")
    args = parser.parse_args(argv)
    faulthandler.dump_traceback_later(args.timeout, exit=True, file=sys.__stderr__)
    try:
        return soak(args)
    finally:
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    sys.exit(not main())
