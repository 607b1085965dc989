"""How the functions of `decoding.ops`, once they have checked their arguments, reach torch.

A parameter that may be a number or a tensor travels as both, and the tensor wins if there is one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from decoding.kernels.operators import Column, Columns

_LIBRARY = torch.library.Library("decoding", "FRAGMENT")

Tensors = Sequence[Tensor | None]


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
) -> None:
    """Add an operator to `torch.ops.decoding`."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"decoding::{name}", fake, lib=_LIBRARY)
    if backward:
        torch.library.register_autograd(
            f"decoding::{name}", backward, setup_context=save, lib=_LIBRARY
        )
    else:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")


def is_plain(x: Tensor) -> bool:
    """Whether nothing needs to see a call on `x`, so that it may skip the slow dispatcher."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and not x.is_meta
        and forward_ad._current_level < 0
        and not (x.requires_grad or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
        and not (
            torch._C._are_functorch_transforms_active() or torch._C._len_torch_function_stack()
        )
    )


def columns_of(names: Sequence[Column], tensors: Tensors, numbers: Sequence[float]) -> Columns:
    both = zip(names, tensors, numbers, strict=False)  # columns that are left out keep defaults
    return {name: number if tensor is None else tensor for name, tensor, number in both}
