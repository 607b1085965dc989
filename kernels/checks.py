"""Checks of tensors, which the layers and the operators share."""

from typing import Any

import torch
from torch import Tensor

DTYPES = torch.float32, torch.float16, torch.bfloat16
_INTEGERS = frozenset((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))


def check_dtype(dtype: torch.dtype, name: str = "logits") -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}")


def check_tensor(tensor: Any, name: str, dims: int, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != dims:
        raise ValueError(f"{name} must have {dims} dimensions, not the shape {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on the device {tensor.device}, but must be on {device}")


def check_integers(tensor: Tensor, name: str) -> None:
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold integers, not the dtype {tensor.dtype}")


def adjacent(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if its last stride is not 1."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
