"""Runs the CUDA kernels on CPU tensors: g++ builds their unchanged sources against cuda.h."""

import contextlib
import ctypes
import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from decoding.kernels.jit import program as programs
from decoding.kernels.jit import runtime
from decoding.kernels.jit.compiler import CompileError, cache_folder

FLAGS = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fwrapv"]
FLAGS += [
    "-ffp-contract=off",
    "-U_FORTIFY_SOURCE",
    "-fcf-protection=none",
    "-fvisibility-inlines-hidden",
    "-fno-gnu-unique",
    "-Wl,-Bsymbolic",
]
# A barrier is known by the calls that lead to it, so no branch may get a copy of its own.
FLAGS += ["-fno-omit-frame-pointer", "-fno-thread-jumps"]
FAULTS = {
    1: "threads waited for each other in vain",
    2: "shared memory was overrun",
    3: "the halves of a 64-lane wave waited at different barriers, which AMD's GPUs cannot do",
}


def prelude(amd):
    """What goes before a source. For AMD, the real platform/hip.cuh replaces the end of cuda.h."""
    text = Path(__file__).with_name("cuda.h").read_text()
    if not amd:
        return text
    builtins = Path(__file__).with_name("amdgcn.h").read_text()
    return text[: text.rindex("// platform/intrinsics.cuh")] + builtins


@functools.cache
def build(source, amd=False):
    kernels = re.findall(r"^KERNEL (\w+)\(const (\w+) \w+\)", source, re.MULTILINE)
    header = programs.read("platform/hip.cuh") if amd else ""
    text = prelude(amd) + source.replace(programs.INTRINSICS, header, 1)
    text += "".join(f"EMULATE({name}, {arguments})\n" for name, arguments in kernels)
    key = hashlib.sha256(f"{FLAGS}{text}".encode()).hexdigest()
    path = cache_folder() / "emulator" / f"{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            command = ["g++", *FLAGS, "-x", "c++", "-", "-o", draft]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
            if done.returncode:
                raise CompileError(done.stderr)
            draft.replace(path)
    return ctypes.PyDLL(str(path))  # keeps the GIL: the fibers are not for two threads


class Emulator:
    """Implements `decoding.kernels.jit.runtime.Runtime`."""

    name, multiprocessors = "cuda", 2
    rounds = 0
    """Counts the warps' votes, shuffles and barriers: a measure of work that repeats exactly."""

    def launcher(self, program, kernel):
        library = build(program.source)
        function = getattr(library, f"emulate_{kernel}")

        def launch(blocks, arguments):
            assert 0 < blocks < 2**31
            fault = function(bytes(arguments), blocks, programs.THREADS, program.shared_bytes)
            assert not fault, f"in the kernel {kernel}, {FAULTS[fault]}"
            self.rounds += library.emulated_rounds()

        return launch

    def staging(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def capturing(self):
        return False


EMULATOR = Emulator()


@contextlib.contextmanager
def emulated():
    """Layers built on the CPU in this context run the kernels, for as long as they live."""
    with mock.patch.object(runtime, "runtime_for", lambda device: EMULATOR):
        yield
