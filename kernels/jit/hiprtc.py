"""Compiles the device sources for AMD's GPUs with hipRTC."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_void_p

from decoding.kernels.jit.compiler import CompileError, cached, with_intrinsics
from decoding.kernels.jit.program import Program

SHARED_BYTES = 64 * 1024
"""The shared memory that a block may have."""

_OPTIONS = (
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",  # or HIP fuses even `__fmul_rn` with a sum, and copies round differently
    "-fno-strict-aliasing",  # these two as in the test emulator
    "-fwrapv",
)


class Hiprtc:
    """The compiler that `library` holds or links to.

    `release` tells its cache entries from another's, since `hiprtcVersion` is the same in all.
    """

    def __init__(self, library: ctypes.CDLL, release: str) -> None:
        self._library, self._release = library, release
        library.hiprtcGetErrorString.restype = c_char_p

    def compile(self, program: Program, target: str) -> bytes:
        """The code object for a target such as "gfx942", with its shared memory built in."""
        program = program.within(SHARED_BYTES)
        source = with_intrinsics(program.source, "platform/hip.cuh")
        # `program.options` only turn off NVRTC's fused multiply-adds.
        options = [f"--offload-arch={target}", f"-DSHARED_BYTES={program.shared_bytes}", *_OPTIONS]
        key = f"hipRTC {self._release}{options}{source}"
        return cached(key, lambda: self._run(source, options))

    def _check(self, status: int) -> None:
        if status:
            name = self._library.hiprtcGetErrorString(status).decode()
            raise CompileError(f"hipRTC failed with {name}")

    def _fetch(self, what: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._check(self._library[f"hiprtcGet{what}Size"](program, byref(size)))
        buffer = ctypes.create_string_buffer(size.value + 1)
        self._check(self._library[f"hiprtcGet{what}"](program, buffer))
        return buffer.raw[: size.value]

    def _run(self, source: str, options: list[str]) -> bytes:
        library, program, text = self._library, c_void_p(), source.encode()
        words = (c_char_p * len(options))(*(option.encode() for option in options))
        self._check(library.hiprtcCreateProgram(byref(program), text, b"decoding", 0, None, None))
        try:
            if library.hiprtcCompileProgram(program, len(words), words):
                log = self._fetch("ProgramLog", program).decode(errors="replace").rstrip("\0")
                raise CompileError(f"hipRTC {' '.join(options)} failed:\n{log}")
            return self._fetch("Code", program)
        finally:
            library.hiprtcDestroyProgram(byref(program))
