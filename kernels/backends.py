"""Chooses the back end. No other module asks which one it has."""

from collections.abc import Sequence

import torch

from decoding.capacity import Capacity
from decoding.kernels.cuda.backend import CudaBackend
from decoding.kernels.cuda.operators import CudaOperators
from decoding.kernels.cuda.shards import CudaShard
from decoding.kernels.interfaces import Backend, Ranks, TorchRules
from decoding.kernels.jit import runtime
from decoding.kernels.layout import Layout
from decoding.kernels.operators import Operators
from decoding.kernels.portable import operators as torch_operators
from decoding.kernels.portable.backend import TorchBackend


def backend_for(
    device: torch.device, capacity: Capacity, layout: Layout, layers: Sequence[TorchRules]
) -> Backend:
    """Allocate slots on a device, under the back end that suits it."""
    if kernels := runtime.runtime_for(device):
        return CudaBackend(kernels, capacity, layout, device, [layer.spec for layer in layers])
    return TorchBackend(capacity, layout, device, layers)


def operators_for(device: torch.device) -> Operators:
    kernels = runtime.runtime_for(device)
    return CudaOperators(kernels) if kernels else torch_operators


def shard_for(backend: Backend, ranks: Ranks) -> CudaShard | None:
    """What draws from this rank's columns, or None if the back end needs whole rows."""
    return CudaShard(backend.kernels, ranks) if isinstance(backend, CudaBackend) else None
