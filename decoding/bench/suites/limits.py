"""The `limits` suite: awkward inputs, host time, start-up time, memory, and CPU speed.

Each figure has a goal, set for an H100 or, in the last group, for a CPU. On other devices the
figures are measured without one.
"""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from decoding import SamplingParams, ops
from decoding.bench.cases import Bench, Case, serves
from decoding.bench.report import Figure
from decoding.bench.samplers import OURS, make_decoder, ours
from decoding.bench.workloads import AWKWARD, LONG_HISTORY, WORKLOADS, Problem

OTHER_WIDTHS = (32_000, 262_144)
ODD_WIDTH, EVEN_WIDTH = 50_257, 50_256
UNFILTERED = ("greedy", "temp")
_CALL_GOALS = {"forward": 1.1, "forward with a bitmask": 1.3, "verify": 2}
_CALL_GOALS |= {"ops.sample": 2, "ops.score": 2, "setup": 4}


def limits(bench: Bench) -> Iterator[Case]:
    """All the groups below."""
    large = min(256, max(bench.batches))
    compile_all = functools.cache(functools.partial(_compile_all, bench))
    for group in (_peers, _layouts, _awkward, _history):
        for case in group(bench, large):
            yield replace(case, measure=_after(compile_all, case.measure))
    for group in (_host, _calls, _start, _memory, _cpu):
        yield from group(bench, large)


def _after(first: Callable[[], None], measure: Callable[[], Figure]) -> Callable[[], Figure]:
    def both() -> Figure:
        first()
        return measure()

    return both


def _compile_all(bench: Bench) -> None:
    """Compile the suite's kernels side by side. A failure shows again in the case that it hits."""
    if bench.device.type != "cuda":
        return
    problems = [bench.problem("greedy", 1, vocab=v) for v in (*OTHER_WIDTHS, ODD_WIDTH)]
    problems += [bench.problem("greedy", 1, dtype=d) for d in {bench.dtype, torch.float32}]
    with ThreadPoolExecutor() as pool:
        for problem in problems:
            pool.submit(lambda p: make_decoder(p, bench.device).warmup(p.dtype), problem)
    torch.cuda.synchronize()


def _gpu_goal(bench: Bench, goal: float) -> float | None:
    return goal if bench.device.type == "cuda" else None


def _ratio(
    bench: Bench, name: str, problem: Problem, against: Callable[[], float], what: str, goal: float
) -> Case:
    """Our time on `problem`, as a multiple of another time."""

    def measure() -> Figure:
        value = bench.step_us(problem, OURS)
        return Figure(value=value, reference=against(), against=what, goal=_gpu_goal(bench, goal))

    return Case(name, measure, problem.batch)


def _peers(bench: Bench, large: int) -> Iterator[Case]:
    """Other widths and Zipf rows, against the fastest of the other samplers that are installed."""

    def measure(problem: Problem) -> Figure:
        value, workload = bench.step_us(problem, OURS), WORKLOADS[problem.workload]
        peers = [x for x in bench.samplers if x != OURS and serves(x, workload)]
        if not peers:
            return Figure(value=value)
        best, peer = min((bench.step_us(problem, peer), peer) for peer in peers)
        return Figure(value=value, reference=best, against=peer, goal=_gpu_goal(bench, 1))

    filtered = [name for name in bench.workloads if name not in UNFILTERED]
    for name, batch in itertools.product(filtered, sorted({1, large})):
        if batch < len(WORKLOADS[name].requests):
            continue
        variants = {f"{v} columns": bench.problem(name, batch, vocab=v) for v in OTHER_WIDTHS}
        if WORKLOADS[name].rows == "recorded":
            variants["Zipf rows"] = bench.problem(name, batch, rows="zipf")
        for label, problem in variants.items():
            yield Case(f"peers: {name}, {label}", functools.partial(measure, problem), batch)


def _layouts(bench: Bench, large: int) -> Iterator[Case]:
    """Twice the bytes, and rows that start at unaligned addresses."""
    for name in ("temp", "topk_topp", "topp", "chat"):
        usual = bench.problem(name, large)
        narrow = functools.partial(bench.step_us, usual, OURS)
        wide = replace(usual, dtype=torch.float32)
        dtype = str(bench.dtype).removeprefix("torch.")
        yield _ratio(bench, f"layout: {name}, float32", wide, narrow, dtype, 2.2)
        even = functools.partial(bench.step_us, replace(usual, vocab=EVEN_WIDTH), OURS)
        odd = replace(usual, vocab=ODD_WIDTH)
        label = f"layout: {name}, {ODD_WIDTH} columns"
        yield _ratio(bench, label, odd, even, f"{EVEN_WIDTH} columns", 1.25)


def _awkward(bench: Bench, large: int) -> Iterator[Case]:
    for name in AWKWARD:
        problem = bench.problem(name, large)
        read = functools.partial(bench.read_us, problem)
        yield _ratio(bench, f"awkward: {name}", problem, read, "one read", 8)


def _history(bench: Bench, large: int) -> Iterator[Case]:
    for batch in sorted({1, large}):
        short = bench.problem("chat", batch, history=1000, text=True)
        against = functools.partial(bench.step_us, short, OURS)
        long = replace(short, history=LONG_HISTORY)
        name = f"history: chat, {LONG_HISTORY} tokens"
        yield _ratio(bench, name, long, against, "1000 tokens", 1.3)

    def rewind_us(history: int) -> float:
        problem = bench.problem("chat", large, history=history, text=True)
        tokens = bench.inputs.history(problem, bench.inputs.logits(problem)[0])
        decoder, slots = make_decoder(problem, bench.device), range(large)
        decoder.setup(slots, problem.requests, outputs=tokens)
        return bench.clock.eager_us(
            lambda: decoder.rewind(slots, 1), lambda: decoder.append(slots, tokens[:, -1])
        )

    def rewind() -> Figure:
        return Figure(
            value=rewind_us(LONG_HISTORY), reference=rewind_us(1000), against="1000 tokens"
        )

    yield Case(f"history: rewind by one, {LONG_HISTORY} tokens", rewind, large)


def _host(bench: Bench, large: int) -> Iterator[Case]:
    def measure(call: str, batch: int, goal: float) -> Figure:
        problem = bench.problem("chat", batch, history=1000, text=True)
        logits = bench.inputs.logits(problem)[0]
        prompts = bench.inputs.history(problem, logits).cpu()
        requests = [request.model_copy() for request in problem.requests]  # as clients send them
        decoder, listed = make_decoder(problem, bench.device), list(range(batch))
        slots = torch.tensor(listed, dtype=torch.int32, device=bench.device)
        lists, tensors = prompts.tolist(), list(prompts)
        orders = itertools.cycle([listed, listed[::-1]])
        decoder.setup(listed, requests, prompts=prompts)
        calls: dict[str, Callable[[], object]] = {
            "forward, slot tensor": lambda: decoder.forward(logits, slots),
            "forward, same slot list": lambda: decoder.forward(logits, listed),
            "forward, changed slot list": lambda: decoder.forward(logits, next(orders)),
            "setup, prompts as lists": lambda: decoder.setup(listed, requests, prompts=lists),
            "setup, prompts as tensors": lambda: decoder.setup(listed, requests, prompts=tensors),
        }
        return Figure(value=bench.clock.host_us(calls[call]), goal=_gpu_goal(bench, goal))

    cases = [("forward, slot tensor", batch, 15) for batch in sorted({1, max(bench.batches)})]
    cases += [(f"forward, {kind} slot list", large, 40) for kind in ("same", "changed")]
    cases += [("setup, prompts as lists", 1, 150), ("setup, prompts as tensors", large, 10_000)]
    for call, batch, goal in cases:
        yield Case(f"host: {call}", functools.partial(measure, call, batch, goal), batch)


def _calls(bench: Bench, large: int) -> Iterator[Case]:
    """Each call's time on the host beside that of an `argmax`, since hosts differ."""
    batch, params = min(64, large), SamplingParams(top_p=0.9)

    def measure(name: str, goal: float) -> Figure:
        problem = bench.problem("topp", batch + 1)
        decoder, logits = make_decoder(problem, bench.device), bench.inputs.logits(problem)[0][1:]
        slots, tokens = torch.arange(batch, device=bench.device), logits.argmax(1)
        mask = slots.new_full((batch, -(-bench.vocab // 32)), -1, dtype=torch.int32)
        stack, drafts = logits[:, None].repeat(1, 4, 1), tokens[:, None].repeat(1, 3)
        p, prompts = torch.full((batch,), 0.9, device=bench.device), [[7] * 1000]
        decoder.setup(range(batch), params)
        calls: dict[str, Callable[[], object]] = {
            "forward": lambda: decoder.forward(logits, slots),
            "forward with a bitmask": lambda: decoder.forward(logits, slots, mask),
            "verify": lambda: decoder.verify(stack, slots, drafts),
            "ops.sample": lambda: ops.sample(logits, temperature=p, top_p=p),
            "ops.score": lambda: ops.score(logits, tokens),
            "setup": lambda: decoder.setup([batch], params, prompts),
        }
        return Figure(
            value=bench.clock.host_us(calls[name]),
            reference=bench.clock.host_us(lambda: logits.argmax(-1)),
            against="argmax",
            goal=_gpu_goal(bench, goal),
        )

    for name, goal in _CALL_GOALS.items():
        yield Case(f"host: {name}", functools.partial(measure, name, goal), batch)


def _start(bench: Bench, large: int) -> Iterator[Case]:
    seconds = functools.cache(functools.partial(_start_seconds, bench, large))

    def measure(index: int, goal: float) -> Figure:
        return Figure(value=seconds()[index], unit="s", goal=_gpu_goal(bench, goal))

    yield Case("start: cold kernel cache", functools.partial(measure, 0, 5), large)
    yield Case("start: warm kernel cache", functools.partial(measure, 1, 0.3), large)


def _start_seconds(bench: Bench, batch: int) -> list[float]:
    """Two new processes import torch side by side, then take their first step in turn."""
    command = [sys.executable, "-m", "decoding.bench.cold_start", str(bench.device)]
    command += [str(batch), str(bench.vocab), str(bench.dtype).removeprefix("torch.")]
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        # NVRTC has a cache of its own, which would make a cold start look warm.
        env = os.environ | {"DECODING_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        pipe, children, seconds = subprocess.PIPE, [], []
        for _ in range(2):
            child = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        for child in children:
            assert child.stdout is not None
            child.stdout.readline()  # it is ready, or has failed
        for child in children:
            output, _ = child.communicate("\n", timeout=120)
            if child.returncode:
                raise RuntimeError(f"the new process exited with {child.returncode}; see above")
            seconds.append(float(output.split()[-1]))
    return seconds


def _memory(bench: Bench, large: int) -> Iterator[Case]:
    problem = bench.problem("mixed", large)

    def per_slot() -> Figure:
        decoder = make_decoder(problem, bench.device)
        return Figure(
            value=(decoder.allocated_size + decoder.workspace_size) / large,
            unit="bytes",
            reference=3 * bench.vocab + 4 * decoder.capacity.max_seq_len,
            against="3 vocab + 4 max_seq_len",
            goal=_gpu_goal(bench, 1),
        )

    def per_step() -> Figure:
        logits = bench.inputs.logits(problem)[0]
        step = ours(problem, bench.inputs.history(problem, logits))
        step.reset()
        step.run(logits)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step.run(logits)
        peak = (torch.cuda.max_memory_allocated() - before) / large
        return Figure(value=peak, unit="bytes", reference=bench.vocab, against="vocab", goal=0.1)

    yield Case("memory: state and workspace per slot", per_slot, large)
    if bench.device.type == "cuda":
        yield Case("memory: allocated by a step per row", per_step, large)


def _cpu(bench: Bench, large: int) -> Iterator[Case]:
    def measure(problem: Problem) -> Figure:
        value, theirs = (bench.step_us(problem, sampler) for sampler in (OURS, "transformers"))
        return Figure(value=value, reference=theirs, against="transformers", goal=1 / 8)

    if bench.device.type == "cpu":
        for name, batch in itertools.product(("topk_topp", "topp"), sorted({1, large})):
            yield Case(
                f"cpu: {name}", functools.partial(measure, bench.problem(name, batch)), batch
            )
