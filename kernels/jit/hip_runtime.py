"""Loads and launches kernels through the HIP runtime, on torch's current stream."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

import torch

from decoding.kernels.jit.hiprtc import Hiprtc
from decoding.kernels.jit.program import THREADS, Program
from decoding.kernels.jit.runtime import Launcher, TorchGpu


class AmdGpu(TorchGpu):
    """One AMD GPU, which ROCm's torch calls a "cuda" device."""

    name = "hip"

    def __init__(self, index: int, hip: ctypes.CDLL, compiler: Hiprtc) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index, self.multiprocessors = index, properties.multi_processor_count
        self._hip, self._compiler, self._target = hip, compiler, properties.gcnArchName
        self._modules: dict[tuple[str, int], tuple[c_void_p, bytes]] = {}
        hip.hipGetErrorName.restype = c_char_p
        hip.hipModuleLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, *[c_void_p] * 3]

    def _check(self, status: int) -> None:
        if status:
            name = self._hip.hipGetErrorName(status).decode()
            raise RuntimeError(f"the HIP runtime failed with {name}")

    def _current_index(self) -> int:
        index = c_int()
        self._check(self._hip.hipGetDevice(byref(index)))
        return index.value

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        before = self._current_index()
        self._check(self._hip.hipSetDevice(self.index))
        try:
            yield
        finally:
            self._hip.hipSetDevice(before)

    def _function(self, program: Program, kernel: str) -> c_void_p:
        key, function = (program.source, program.shared_bytes), c_void_p()
        with self._current():
            if key not in self._modules:
                module, code = c_void_p(), self._compiler.compile(program, self._target)
                self._check(self._hip.hipModuleLoadData(byref(module), code))
                self._modules[key] = module, code  # HIP may go on reading the code where it lies
            module = self._modules[key][0]
            self._check(self._hip.hipModuleGetFunction(byref(function), module, kernel.encode()))
        return function

    def launcher(self, program: Program, kernel: str) -> Launcher:
        function, index = self._function(program, kernel), self.index
        addresses = (c_void_p * 1)()  # of the kernel's arguments
        current_stream = torch._C._cuda_getCurrentRawStream
        launch_kernel = self._hip.hipModuleLaunchKernel

        def launch(blocks: int, arguments: Any) -> None:
            addresses[0] = ctypes.addressof(arguments)
            shape = blocks, 1, 1, THREADS, 1, 1, 0  # the shared memory is static
            with contextlib.nullcontext() if self._current_index() == index else self._current():
                self._check(launch_kernel(function, *shape, current_stream(index), addresses, None))

        return launch


@functools.cache
def amd_gpu(index: int) -> AmdGpu:
    # A symbol is also sought in all that a library links to. So these are torch's own copies of HIP
    # and hipRTC, wherever its build keeps them; another copy would not know torch's streams.
    libraries = ctypes.CDLL(torch._C.__file__)
    return AmdGpu(index, libraries, Hiprtc(libraries, str(torch.version.hip)))
