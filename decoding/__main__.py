"""Print what a bug report needs: versions, device, back end and kernel cache. Then run one step."""

import argparse
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Callable

import torch

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.check import check
from decoding.check.inputs import Sizes
from decoding.kernels.jit import compiler

__all__: list[str] = []

_PACKAGES = ("decoding-layers", "torch", "pydantic", "cuda-bindings", "transformers")
_VOCAB = 1000


def _show(name: str, value: object) -> None:
    print(f"{name:<17}{value}", flush=True)  # a crash further on loses nothing


def _show_attempt(name: str, describe: Callable[[], str]) -> bool:
    """Show a description, or why there is none."""
    try:
        _show(name, describe())
    except Exception as error:  # whatever it is, the report is for it
        _show(name, f"FAILED with {type(error).__name__}: {error}")
        return False
    return True


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _nvrtc() -> str:
    try:
        return ".".join(map(str, compiler.nvrtc_version()))
    except compiler.CompileError:
        return "not found; only NVIDIA GPUs need it"


def _device(name: str) -> str:
    device = torch.empty(0, device=name).device
    if device.type != "cuda":
        return f"{device}, {torch.get_num_threads()} CPU threads"
    gpu = torch.cuda.get_device_properties(device)
    kind = gpu.gcnArchName if torch.version.hip else f"compute capability {gpu.major}.{gpu.minor}"
    return f"{device}, {gpu.name}, {kind}, {gpu.total_memory / 2**30:.0f} GiB"


def _cache() -> str:
    folder = compiler.cache_folder().absolute()
    sizes = [entry.stat().st_size for entry in folder.glob("*.bin")]
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    note = "" if writable else "; cannot be written, so set DECODING_CACHE_DIR"
    return f"{folder}, {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB{note}"


def _step(device: str) -> str:
    """One greedy and one sampled row, whose right answers are known."""
    start = time.perf_counter()
    decoder = DynamicDecodeLayer(2, _VOCAB, max_seq_len=8, device=device)
    _show("back end", decoder.backend)
    decoder.setup([0, 1], [SamplingParams(temperature=0), SamplingParams(top_k=5, seed=0)])
    logits = torch.linspace(0, 1, _VOCAB, device=decoder.device).expand(2, -1)
    greedy, sampled = decoder.forward(logits, [0, 1]).token_ids.tolist()
    if greedy != _VOCAB - 1 or not _VOCAB - 5 <= sampled < _VOCAB:
        raise RuntimeError(f"the step gave the wrong tokens {greedy} and {sampled}")
    return f"ok, tokens {greedy} and {sampled}, {time.perf_counter() - start:.2f} s with start-up"


def main(argv: list[str] | None = None) -> int:
    """Run the command line; the exit status is 1 if the step or a check failed."""
    parser = argparse.ArgumentParser(prog="python -m decoding", description=__doc__)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    parser.add_argument("--device", default=str(accelerator or "cpu"))
    parser.add_argument(
        "--check",
        action="store_true",
        help="in place of the one step, test each back end of the device against the CPU",
    )
    arguments = parser.parse_args(argv)
    device = arguments.device
    _show("python", f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        _show(package, _version(package))
    _show("torch's build", f"CUDA {torch.version.cuda}, ROCm {torch.version.hip}")
    _show("NVRTC", _nvrtc())
    _show_attempt("kernel cache", _cache)
    works = _show_attempt("device", lambda: _device(device))
    if works and arguments.check:
        return int(not check(torch.empty(0, device=device).device, Sizes()))
    return int(not (works and _show_attempt("one step", lambda: _step(device))))


if __name__ == "__main__":
    sys.exit(main())
