"""Time a sampling step on this machine, beside its memory limit and other samplers.

Prints a table, and writes the figures as JSON and as a chart.
"""

import argparse
import contextlib
import gc
import importlib.metadata
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from decoding.bench.cases import Bench, Case, Suite, steps
from decoding.bench.recording import DEFAULT_MODEL, Recording, record
from decoding.bench.report import Record, Report, draw_chart, read_report, tables
from decoding.bench.samplers import SAMPLERS, default_samplers
from decoding.bench.suites.deployed import deployed
from decoding.bench.suites.drafts_and_beams import beams, speculative
from decoding.bench.suites.forks import forks
from decoding.bench.suites.generate import generate
from decoding.bench.suites.layers import layers
from decoding.bench.suites.limits import limits
from decoding.bench.suites.operators import operators
from decoding.bench.suites.portable import portable
from decoding.bench.suites.shards import shards
from decoding.bench.suites.training import training
from decoding.bench.timing import GraphClock, WallClock
from decoding.bench.workloads import EVERYDAY, WORKLOADS, Inputs, read_history, read_logits

_SUITES: dict[str, Suite] = {
    "steps": steps,
    "deployed": deployed,
    "training": training,
    "limits": limits,
    "layers": layers,
    "operators": operators,
    "speculative": speculative,
    "beams": beams,
    "forks": forks,
    "generate": generate,
    "shards": shards,
    "torch": portable,
}
_PACKAGES = ("decoding-layers", "torch", "cuda-bindings", "flashinfer-python", "transformers")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m decoding.bench", description=__doc__)
    add = parser.add_argument

    def add_names(flag: str, names: list[str], default: list[str] | None, note: str) -> None:
        text = f"any of {', '.join(names)}; {note}"
        add(flag, nargs="+", choices=names, default=default, metavar="NAME", help=text)

    add_names("--suite", list(_SUITES), ["steps"], "default: steps")
    add_names("--workloads", list(WORKLOADS), list(EVERYDAY), "default: greedy to topp_flat")
    add_names("--samplers", list(SAMPLERS), None, "default: the first three, where they can run")
    add("--only", default="", metavar="REGEX", help="run the cases that match, like 'chat.*B=8$'")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--vocab", type=int, default=151_936, help="default: %(default)s")
    add("--batch", type=int, nargs="+", help="default: 1 8 64 256 1024 on a GPU, else 1 32")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--logits", type=Path, metavar="FILE", help="a saved [rows, vocab] tensor; default: Zipf")
    add(
        "--model",
        help=f"record its logits, and save them to --logits; for deployed: {DEFAULT_MODEL}",
    )
    add("--history", type=Path, metavar="FILE", help="100,000 token ids of text, as .pt or text")
    add("--warm-l2", action="store_true", help="let small batches' logits stay in the GPU's cache")
    add("--json", type=Path, default="bench.json", metavar="FILE", help="default: %(default)s")
    add("--chart", type=Path, metavar="FILE", help="default: the JSON file's name with .png")
    add("--from-json", type=Path, metavar="FILE", help="show and draw a saved run; measure nothing")
    return parser


def _clock(name: str, warm_l2: bool, stack: contextlib.ExitStack) -> WallClock:
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use --device {name}: {error}") from None
    if device.type != "cuda" or torch.version.hip:
        return WallClock(device)
    stack.enter_context(torch.cuda.device(device))
    stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
    return GraphClock(device, warm_l2)


def _recording(args: argparse.Namespace) -> Recording | None:
    if args.logits and not args.model:
        return read_logits(args.logits)
    if args.logits and args.logits.exists():
        raise ValueError(f"{args.logits} exists; leave out --model to use it")
    if not (args.model or "deployed" in args.suite):
        return None
    args.model = args.model or DEFAULT_MODEL
    recording = record(args.model)
    if args.logits:
        torch.save(recording._asdict(), args.logits)
    return recording


def _bench(args: argparse.Namespace, stack: contextlib.ExitStack) -> Bench:
    if args.vocab < 64 or min(args.batch or [1]) < 1:
        raise ValueError("--vocab must be at least 64, and every --batch at least 1")
    recorded = _recording(args)
    text = args.history and read_history(args.history, args.vocab)
    clock = _clock(args.device, args.warm_l2, stack)
    batches = [1, 8, 64, 256, 1024] if clock.device.type == "cuda" else [1, 32]
    return Bench(
        clock,
        Inputs(clock.device, recorded, text),
        args.vocab,
        getattr(torch, args.dtype),
        sorted(set(args.batch or batches)),
        args.workloads,
        args.samplers or default_samplers(clock.device),
    )


def _empty_report(args: argparse.Namespace, argv: list[str], bench: Bench) -> Report:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package) or "unknown"
    names = {"cpu": f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"}
    if bench.device.type == "cuda":
        names["cuda"] = torch.cuda.get_device_name(bench.device)
    return Report(
        command=shlex.join(["python", "-m", "decoding.bench", *argv]),
        device=names.get(bench.device.type, str(bench.device)),
        method=bench.clock.method,
        vocab=args.vocab,
        dtype=args.dtype,
        logits="recorded logits" if args.logits or args.model else "Zipf logits",
        history="recorded text" if args.history else "Zipf ids",
        versions=versions,
    )


def _with_progress(cases: list[Case]) -> Iterator[Case]:
    try:
        from tqdm import tqdm
    except ImportError:
        print(f"Running {len(cases)} cases. For a progress bar: pip install tqdm", file=sys.stderr)
        yield from cases
        return
    with tqdm(
        cases, unit="case", leave=False, mininterval=0.1 if sys.stderr.isatty() else 5
    ) as bar:
        for case in bar:
            bar.set_description(case.name, refresh=False)
            yield case


def _blank(case: Case) -> Record:
    return Record(name=case.name, batch=case.batch, series=case.series)


def _measure(args: argparse.Namespace, argv: list[str]) -> Report:
    with contextlib.ExitStack() as stack:
        bench = _bench(args, stack)
        cases = [case for suite in args.suite for case in _SUITES[suite](bench)]
        cases = [case for case in cases if re.search(args.only, _blank(case).label)]
        if not cases:
            raise ValueError(f"no case matches --only {args.only!r}")
        report = _empty_report(args, argv, bench)
        gc.freeze()  # so that collections are quick
        stack.callback(gc.unfreeze)
        for case in _with_progress(cases):
            gc.collect()  # frees the last case's decoder
            outcome = _blank(case)
            try:
                outcome.figure = case.measure()
            except Exception as error:  # such as a baseline that runs out of memory
                outcome.error = f"{type(error).__name__}: {error!s:.500}"
            report.records.append(outcome)
            # Saved as it grows, so that an interrupted run loses nothing.
            args.json.write_text(report.model_dump_json(indent=1, exclude_none=True), "utf-8")
    return report


def _run(args: argparse.Namespace, argv: list[str]) -> Report:
    saved = args.from_json or args.json
    chart = args.chart or saved.with_suffix(".png")
    for path in (saved, chart):
        if not path.parent.is_dir():
            raise ValueError(f"the folder of {path} does not exist")
    report = read_report(saved) if args.from_json else _measure(args, argv)
    print(f"{tables(report)}\n\nFigures: {saved}")
    try:
        if draw_chart(report, chart):
            print(f"Chart: {chart}")
    except ImportError:
        print(f"For a chart: pip install matplotlib, then run this with --from-json {saved}")
    return report


def main(argv: list[str] | None = None) -> int:
    """Run the command line; the exit status is 1 if a case failed."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        report = _run(args, argv)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    except re.error as error:
        parser.exit(2, f"error: --only {args.only!r} is not a regular expression: {error}\n")
    return int(any(each.error for each in report.records))
