"""What the functions share: their inputs, their buffers and their random numbers."""

from typing import Any

import torch
from torch import Tensor

Key = int | Tensor | None
"""A seed or an offset: a number, or a tensor with one value or with one for each output."""

_STREAM_STRIDE = 0x5851F42D4C957F2D  # odd and large, so that no two streams of near seeds meet


def rows_of(x: Tensor, name: str, dims: int = 2) -> Tensor:
    """Logits or probabilities in a dtype that the operators take."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {_describe(x)}")
    if x.dim() != dims:
        raise ValueError(f"{name} must have {dims} dimensions, not the shape {list(x.shape)}")
    return x.float() if x.dtype == torch.float64 else x


def require(tensor: Any, name: str, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.shape != shape or tensor.device != device:
        raise ValueError(
            f"{name} must be a tensor of shape {list(shape)} on {device}, not {_describe(tensor)}"
        )


def require_integers(tensor: Any, name: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, not {_describe(tensor)}")


def deliver(values: Tensor, dtype: torch.dtype, out: Tensor | None, name: str) -> Tensor:
    """The values in this dtype, in the caller's buffer if there is one."""
    if out is None:
        return values.to(dtype)
    require(out, name, values.shape, values.device)
    if out.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, not {out.dtype}")
    return out.copy_(values)


def seed_and_offset(
    seed: Key, offset: Key, generator: torch.Generator | None, rows: int, device: torch.device
) -> tuple[int | Tensor, int | Tensor]:
    """The caller's, or else from the generator. FlashInfer, too, ignores one without the other."""
    if seed is None or offset is None:
        return torch.randint(1 << 62, (1,), generator=generator, device=device), 0
    return _checked(seed, "seed", rows, device), _checked(offset, "offset", rows, device)


def as_tensor(key: int | Tensor, device: torch.device) -> Tensor:
    """An int64 tensor with the key's bits. `torch.tensor` would wait for the GPU."""
    if isinstance(key, Tensor):
        return key
    signed = key - (1 << 64) if key >= 1 << 63 else key
    return torch.full((1,), signed, dtype=torch.int64, device=device)


def stream_seeds(seeds: Tensor, streams: Tensor) -> Tensor:
    """A seed for each numbered stream of `seeds`. Stream 0 is the seed itself."""
    return torch.add(seeds, streams, alpha=_STREAM_STRIDE)


def _checked(key: int | Tensor, name: str, rows: int, device: torch.device) -> int | Tensor:
    if not isinstance(key, Tensor):
        if not isinstance(key, int) or not -(2**63) <= key < 2**64:
            raise ValueError(f"{name} must be an integer of 64 bits or a tensor, not {key!r:.80}")
        return key
    if key.dtype not in (torch.int64, torch.uint64):
        raise ValueError(f"a {name} tensor must be int64 or uint64, not {key.dtype}")
    require(key, name, (1 if key.numel() == 1 else rows,), device)
    return key.view(torch.int64)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return type(value).__name__
