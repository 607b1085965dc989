"""Checks of the operators' arguments, as far as the host can see them. Dynamo traces them."""

import math
import numbers
from typing import Any, Literal

import torch
from torch import Tensor

from decoding.kernels.checks import check_dtype, check_integers, check_tensor
from decoding.kernels.operators import fresh_seed
from decoding.kernels.protocol import TINY
from decoding.params import FLOAT32_MAX
from decoding.philox import signed

MAX_TOKENS = 1 << 21
MAX_TOP = 512
INT64_MAX = 2**63 - 1

Argument = tuple[Tensor | None, float]
"""A 1-D tensor and 0, or None and a number."""
ZERO: Argument = None, 0
ONE: Argument = None, 1.0

TopPMode = Literal["whole", "clipped"]
TOP_P_MODES = "whole", "clipped"


def check_rows(x: Any, name: str, any_rank: bool = False) -> None:
    """A matrix of logits or probabilities, or with `any_rank` a tensor `[..., V]`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    check_tensor(x, name, max(x.dim(), 1) if any_rank else 2, x.device)
    check_dtype(x.dtype, name)
    if not 1 <= x.shape[-1] <= MAX_TOKENS:
        raise ValueError(
            f"{name} has the shape {list(x.shape)}, but must have 1 to {MAX_TOKENS} columns"
        )


def check_overwritable(x: Tensor, name: str) -> None:
    """Refuse a tensor whose columns are not adjacent, or whose rows may share memory."""
    reach = x.shape[-1]
    apart = reach == 1 or x.stride(-1) == 1
    for stride, size in sorted(zip(x.stride(), x.shape[:-1], strict=False)):
        apart &= size < 2 or stride >= reach
        reach += stride * (size - 1)
    if x.numel() and not apart:
        raise ValueError(
            f"{name} has the strides {x.stride()}, so the gradient cannot take its place; its "
            "columns must be adjacent, and its rows apart"
        )


def whole(value: Any, name: str, least: int, most: int = INT64_MAX) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"{name} must be an integer, not {value!r:.80}")
        value = int(value)
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return value  # type: ignore[no-any-return]


def choice(value: Any, name: str, allowed: tuple[str, ...]) -> int:
    """The value's place among the allowed ones."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value!r}")
    return allowed.index(value)


class Rows:
    """Checks arguments against the matrix `x`, which errors call `name`."""

    def __init__(self, x: Tensor, name: str) -> None:
        check_rows(x, name)
        self.x, self.name, self.count = x, name, x.shape[0]

    def mismatch(self, tensor: Tensor, name: str, wanted: str) -> ValueError:
        return ValueError(
            f"{name} has the shape {list(tensor.shape)}, but {self.name} has the shape "
            f"{list(self.x.shape)}; it must be {wanted}"
        )

    def check(self, tensor: Any, name: str) -> None:
        """A tensor of any shape, on the right device."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != self.x.device:
            raise ValueError(
                f"{name} is on the device {tensor.device}, but {self.name} is on {self.x.device}"
            )

    def vector(self, tensor: Any, name: str, shared: bool = True) -> Tensor:
        """`[B]` or `[B, 1]` as a 1-D tensor; with `shared`, one value may serve all rows."""
        self.check(tensor, name)
        count = tensor.numel()
        per_row = tensor.dim() in (1, 2) and tensor.shape[0] == self.count == count
        if not per_row and not (shared and count == 1):
            wanted = f"[{self.count}] or [{self.count}, 1]" + (", or one value" if shared else "")
            raise self.mismatch(tensor, name, wanted)
        return tensor if tensor.dim() == 1 else tensor.reshape(count)  # type: ignore[no-any-return]

    def ids(self, tensor: Any, name: str) -> None:
        """A matrix of token ids."""
        self.check(tensor, name)
        if tensor.dim() != 2 or tensor.shape[0] != self.count:
            raise self.mismatch(tensor, name, f"[{self.count}, any length]")
        if tensor.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"{name} must be int64 or int32, not {tensor.dtype}")

    def integers(self, tensor: Any, name: str, shared: bool = True) -> Tensor:
        values = self.vector(tensor, name, shared)
        if values.dtype in (torch.int64, torch.int32):
            return values
        if values.dtype == torch.uint64:
            return values.view(torch.int64)
        if values.dtype != torch.uint32:
            check_integers(values, name)
        return values.long()

    def integer(self, value: Any, name: str, least: int) -> Argument:
        if isinstance(value, Tensor):
            return self.integers(value, name), 0
        return None, whole(value, name, least)

    def real(
        self, value: Any, name: str, most: float = FLOAT32_MAX, positive: bool = False
    ) -> Argument:
        if isinstance(value, Tensor):
            values = self.vector(value, name)
            if values.dtype in (torch.float32, torch.float16, torch.bfloat16):
                return values, 0
            if values.dtype == torch.bool or values.dtype.is_complex:
                raise TypeError(f"{name} must hold real numbers, not the dtype {values.dtype}")
            return values.float(), 0
        if type(value) is not float:
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a number or a tensor, not {value!r:.80}")
            value = float(value)
        if not 0 <= value <= most or (positive and value == 0):
            least = "above 0" if positive else "at least 0"
            raise ValueError(f"{name} must be {least} and at most {most:.3g}, not {value}")
        return None, TINY if 0 < value < TINY else value

    def seed(self, value: Any, name: str = "seed") -> Argument:
        if value is None:
            return fresh_seed(self.x.device), 0
        if isinstance(value, Tensor):
            return self.integers(value, name), 0
        return None, signed(whole(value, name, -(2**63), 2**64 - 1))


class Positions(Rows):
    """`Rows` for logits `[..., V]`. Tensors come out flat, with a value for each position."""

    def __init__(self, x: Tensor, name: str) -> None:
        check_rows(x, name, any_rank=True)
        self.x, self.name, self.count = x, name, math.prod(x.shape[:-1])

    def vector(self, tensor: Any, name: str, shared: bool = True) -> Tensor:
        self.check(tensor, name)
        shape = self.x.shape[:-1]
        if shared and tensor.numel() == 1:
            return tensor.reshape(1)  # type: ignore[no-any-return]
        own = tensor[..., 0] if tensor.shape == (*shape, 1) else tensor
        sizes = zip(own.shape, shape, strict=False)
        if own.dim() != len(shape) or not all(a == b or (shared and a == 1) for a, b in sizes):
            wanted = ", with 1 for any axis that shares a value" if shared else ""
            raise self.mismatch(tensor, name, f"{list(shape)}{wanted}")
        return own.expand(shape).reshape(self.count)  # type: ignore[no-any-return]

    def lists(self, tensor: Any, name: str) -> Tensor:
        """A list of ids for each position, as a matrix."""
        self.check(tensor, name)
        if tensor.dim() != self.x.dim() or tensor.shape[:-1] != self.x.shape[:-1]:
            raise self.mismatch(tensor, name, f"{list(self.x.shape[:-1])}, and then any length")
        if tensor.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"{name} must be int64 or int32, not {tensor.dtype}")
        return tensor.reshape(self.count, tensor.shape[-1])  # type: ignore[no-any-return]
