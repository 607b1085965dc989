"""Compiles CUDA source with NVRTC, through a cache on disk."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from decoding.kernels.jit.program import INTRINSICS, named, read


class CompileError(RuntimeError):
    """The compiler is missing, or has rejected a source."""


def cache_folder() -> Path:
    """Where compiled kernels are kept: `DECODING_CACHE_DIR`, or the user's cache folder."""
    if chosen := os.environ.get("DECODING_CACHE_DIR"):
        return Path(chosen)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "decoding-layers")


def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the bindings raise their own types for a missing library
        raise CompileError(
            f"NVRTC could not be loaded ({error}). It comes with CUDA builds of torch, or with "
            "`pip install cuda-bindings nvidia-cuda-nvrtc` for the same major version of CUDA"
        ) from error
    return major, minor


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise CompileError(f"NVRTC failed with {result[0]!r}")
    return result[-1]


def run_nvrtc(source: str, options: list[str]) -> tuple[bytes, str]:
    """Return the machine code and the compiler's log.

    Machine code, unlike PTX, also loads on a driver that is a minor version older than NVRTC.
    """
    nvrtc_version()
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"decoding.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        buffer = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, buffer))
        log = buffer.decode(errors="replace").rstrip("\0")
        if int(status):
            raise CompileError(f"NVRTC {' '.join(options)} failed:\n{log}")
        buffer = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, buffer))
        return bytes(buffer), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def with_intrinsics(source: str, name: str = "platform/intrinsics.cuh") -> str:
    return source.replace(INTRINSICS, named(name, read(name)), 1)


def options_for(capability: tuple[int, int]) -> list[str]:
    architecture = f"--gpu-architecture=sm_{capability[0]}{capability[1]}"
    return [architecture, "--std=c++17", "--split-compile=4"]


def compile_cached(source: str, capability: tuple[int, int], extra: Sequence[str] = ()) -> bytes:
    """The machine code of a program's source."""
    source, options = with_intrinsics(source), [*options_for(capability), *extra]
    return cached(f"{nvrtc_version()}{options}{source}", lambda: run_nvrtc(source, options)[0])


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The code that `build` gives, which `key` determines.

    An entry starts with a digest of its code, so that a damaged one is compiled again and never
    reaches the driver. Entries appear by renaming, so processes can share the folder. If it cannot
    be written, nothing is cached.
    """
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code
