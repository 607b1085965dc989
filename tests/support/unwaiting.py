"""Checks that the torch back end neither waits for a device nor needs float64."""

import contextlib
import functools
import threading
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decoding.kernels.portable import operators
from decoding.kernels.portable.sequences import TorchSequences
from decoding.kernels.portable.step import TorchStep
from decoding.kernels.portable.verify import TorchVerifier
from decoding.layers import DryLayer, PenaltyLayer, ThinkingBudgetLayer

_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_READS |= {"nonzero", "unique", "masked_select", "isin", "bincount", "unique_consecutive"}
_ENTRIES = {
    TorchStep: ("edit", "draw"),
    TorchVerifier: ("verify",),
    TorchSequences: ("admit", "restore", "update", "fork", "append", "rewind", "release"),
    PenaltyLayer: ("reset", "observe"),
    DryLayer: ("observe",),
    ThinkingBudgetLayer: ("observe",),
    operators: ("sample", "score", "penalize_once", "score_for_training", "write_gradient"),
}


class NoFloat64(TorchDispatchMode):
    """Acts like Apple's GPUs. It also counts the operations that would be launched."""

    launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.launches += not (func.is_view or "empty" in func.__name__)
        for x in tree_leaves(result):
            assert getattr(x, "dtype", None) != torch.float64, f"{func} makes float64"
        return result


class NoWaiting(TorchFunctionMode):
    """Refuses what would wait on a GPU, were the tensors on this device there.

    Besides reads, that is a copy from ordinary host memory, which some indexing makes unseen.
    """

    def __init__(self, device):
        super().__init__()
        self.device = torch.device(device)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, first = func.__name__, args[0] if args else None
        if isinstance(first, torch.Tensor) and first.device == self.device:
            assert name not in _READS, f"{name} waits"
            if name in ("__getitem__", "__setitem__"):
                self.check_indexing(*args[1:])
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, f"{name} makes float64"
        if name in ("tensor", "as_tensor", "new_tensor") and result is not first:
            assert result.is_cpu, f"{name} copies from the host"
        return result

    def check_indexing(self, index, *values):
        parts = index if isinstance(index, tuple) else (index,)
        assert not any(isinstance(x, list) for x in parts), "a list as an index is copied"
        for x in (x for x in parts if isinstance(x, torch.Tensor)):
            assert x.dim() and x.dtype != torch.bool, "this index is read"
            assert all(isinstance(v, torch.Tensor) for v in values), "this number is copied"


@contextlib.contextmanager
def sync_errors():
    """The mode is the whole process's, so threads, whose neighbours may wait, go without."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def guarded(guard):
    """Run each call of the torch back end in the context `guard()`, and the test itself outside."""

    def wrap(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            with guard():
                return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for owner, names in _ENTRIES.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield
