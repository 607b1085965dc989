"""Chooses the back end. No other module asks which one it has."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import torch

from decoding.capacity import Capacity
from decoding.kernels.cuda.backend import CudaBackend
from decoding.kernels.cuda.operators import CudaOperators
from decoding.kernels.cuda.shards import CudaShard
from decoding.kernels.interfaces import Backend, Ranks, TorchRules
from decoding.kernels.jit import hip_runtime, runtime
from decoding.kernels.layout import Layout
from decoding.kernels.operators import Operators
from decoding.kernels.portable import operators as torch_operators
from decoding.kernels.portable.backend import TorchBackend

NAMES = "cuda", "torch", "hip"

_preferred = os.environ.get("DECODING_BACKEND") or None


@contextlib.contextmanager
def preferring(name: str | None) -> Iterator[None]:
    """For all threads, act as if DECODING_BACKEND had this value."""
    global _preferred
    before, _preferred = _preferred, name
    try:
        yield
    finally:
        _preferred = before


def _runtime(device: torch.device, name: str | None) -> runtime.Runtime | None:
    """What runs the kernels of the back end with this name, or None for the torch back end."""
    source = "backend"
    if name is None:
        if _preferred is None or device.type != "cuda":
            return runtime.runtime_for(device)
        source, name = "DECODING_BACKEND", _preferred
    if name == "torch":
        return None
    if name == "cuda":
        if kernels := runtime.runtime_for(device):
            return kernels
        needs = "an NVIDIA GPU and a CUDA build of torch"
    elif name == "hip":
        if device.type == "cuda" and torch.version.hip:
            return hip_runtime.amd_gpu(device.index)
        needs = "an AMD GPU and a ROCm build of torch"
    else:
        raise ValueError(f"{source} must be one of {NAMES}, not {name!r}")
    raise ValueError(
        f"{source}={name!r} needs {needs}, but the device is {device} under torch "
        f'{torch.__version__}; "torch" serves any device'
    )


def backend_for(
    device: torch.device,
    name: str | None,
    capacity: Capacity,
    layout: Layout,
    layers: Sequence[TorchRules],
) -> Backend:
    """Allocate slots on a device, under the back end with this name, or the one that suits it."""
    if kernels := _runtime(device, name):
        return CudaBackend(kernels, capacity, layout, device, [layer.spec for layer in layers])
    return TorchBackend(capacity, layout, device, layers)


_cuda_operators: Callable[..., Operators] = functools.cache(CudaOperators)


def operators_for(device: torch.device) -> Operators:
    kernels = _runtime(device, None)
    return _cuda_operators(kernels) if kernels else torch_operators


def shard_for(backend: Backend, ranks: Ranks) -> CudaShard | None:
    """What draws from this rank's columns, or None if the back end needs whole rows."""
    return CudaShard(backend.kernels, ranks) if isinstance(backend, CudaBackend) else None
