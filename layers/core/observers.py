"""Tells the layers that keep their state in torch about new requests and changed tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from decoding.kernels.interfaces import Backend
from decoding.kernels.protocol import TokenChange
from decoding.layers.core.members import Member


@contextmanager
def observed(
    backend: Backend,
    observers: Sequence[Member],
    slots: Tensor,
    most: int,
    taken_back: bool,
    prompt: bool,
) -> Iterator[bool]:
    """Note the lengths of some slots, and report what has changed when the context ends.

    Beside a back end that never waits, no shape may depend on data. Then a layer gets every row,
    with the spare slot and no tokens in those that are not its own.
    """
    storage = backend.storage
    index = storage.index(slots)
    lengths = torch.zeros_like(index) if prompt else storage.core.length[index]
    yield True
    with torch.inference_mode():
        steps = torch.arange(most, device=storage.device)
        for member in observers:
            mine = storage.using(index, member.spec.bit)
            if backend.never_waits:
                own, before = torch.where(mine, index, storage.spare), lengths * mine
            elif mine.any():
                own, before = index[mine], lengths[mine]
            else:
                continue
            if prompt:
                member.layer.reset(own)
            after = storage.core.length[own]
            start, count = torch.minimum(before, after).long(), (after - before).abs()
            positions = torch.where(steps < count[:, None], start[:, None] + steps, -1)
            tokens = storage.tokens_at(own, positions)
            member.layer.observe(TokenChange(own, tokens, start, taken_back, prompt))
