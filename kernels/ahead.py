"""Lets layers that run one at a time decide a later position among a row's drafts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from decoding.kernels.storage import Storage


@contextmanager
def ahead(storage: Storage, slots: Tensor, depth: int) -> Iterator[Tensor]:
    """Make the sequences seem longer by `depth`, where a request needs no more than their length.

    This gives the slots of those requests, and -1 for the others.
    """
    index = storage.index(slots)
    own = storage.running(index) & (storage.core.reads_history[index] == 0)
    amounts = own.int() * depth
    storage.core.length.index_add_(0, index, amounts)
    try:
        yield torch.where(own, slots, -1)
    finally:
        storage.core.length.index_add_(0, index, -amounts)
