"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from decoding.kernels.jit import program as programs
from decoding.kernels.jit.compiler import compile_cached
from decoding.kernels.jit.program import Program


class Launcher(Protocol):
    """Launches one kernel, with its one argument from `Struct.bind`. Not for two threads."""

    def __call__(self, blocks: int, arguments: Any) -> None: ...


class Runtime(Protocol):
    """Where kernels run: a GPU, or the emulator of the tests."""

    name: str
    """Of the back end."""
    multiprocessors: int

    def launcher(self, program: Program, kernel: str) -> Launcher: ...

    def staging(self, size: int) -> Tensor:
        """Host bytes that can be copied to the device without synchronising."""

    def capturing(self) -> bool: ...


class TorchGpu:
    """What torch does alike for the GPUs of both makers."""

    index: int

    def staging(self, size: int) -> Tensor:
        # torch reuses a pinned block only after the copies from it have run.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def capturing(self) -> bool:
        if torch.cuda.current_device() == self.index:
            return torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(self.index):
            return torch.cuda.is_current_stream_capturing()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0]!r}")
    return result[-1]


class Gpu(TorchGpu):
    """One NVIDIA GPU, in the primary context that torch uses too."""

    name = "cuda"

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index, self.multiprocessors = index, properties.multi_processor_count
        self.capability = properties.major, properties.minor
        if self.capability < (8, 0):
            raise RuntimeError(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}, "
                "and the kernels need 8.0 or later; use backend='torch'"
            )
        from cuda.bindings import driver

        self._driver = driver
        _checked(driver.cuInit(0))
        device = _checked(driver.cuDeviceGet(index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self._modules: dict[str, Any] = {}

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def _function(self, program: Program, kernel: str) -> Any:
        driver = self._driver
        with self._current():
            if program.source not in self._modules:
                code = compile_cached(program.source, self.capability, program.options)
                self._modules[program.source] = _checked(driver.cuModuleLoadData(code))
            module = self._modules[program.source]
            function = _checked(driver.cuModuleGetFunction(module, kernel.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, program.shared_bytes))
        return function

    def _configuration(self, shared_bytes: int) -> Any:
        driver = self._driver
        config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = programs.THREADS, shared_bytes
        # See `await_predecessor`. Graphs can hold such launches from the driver of CUDA 12.3 on.
        if self.capability >= (9, 0) and _checked(driver.cuDriverGetVersion()) >= 12030:
            overlap = driver.CUlaunchAttribute()
            kinds = driver.CUlaunchAttributeID
            overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        return config

    def launcher(self, program: Program, kernel: str) -> Launcher:
        driver, index, context = self._driver, self.index, int(self._context)
        function = self._function(program, kernel)
        config = self._configuration(program.shared_bytes)
        addresses = (ctypes.c_void_p * 1)()  # the driver takes a list of the arguments' addresses
        address, address_of = ctypes.addressof(addresses), ctypes.addressof
        current_stream = torch._C._cuda_getCurrentRawStream
        launch_kernel, current_context = driver.cuLaunchKernelEx, driver.cuCtxGetCurrent
        last_stream = None

        def launch(blocks: int, arguments: Any) -> None:
            nonlocal last_stream
            addresses[0] = address_of(arguments)
            config.gridDimX = blocks
            if (stream := current_stream(index)) != last_stream:
                config.hStream, last_stream = driver.CUstream(stream), stream
            if int(current_context()[1] or 0) == context:
                result = launch_kernel(config, function, address, 0)
            else:  # a new thread, or another GPU is the current one
                with self._current():
                    result = launch_kernel(config, function, address, 0)
            if result[0]:
                _checked(result)

        return launch


@functools.cache
def _gpu(index: int) -> Gpu:
    return Gpu(index)


def runtime_for(device: torch.device) -> Runtime | None:
    """The runtime of an NVIDIA GPU, or None for any other device. ROCm calls its own "cuda" too."""
    return _gpu(device.index) if device.type == "cuda" and torch.version.hip is None else None
