"""The ranks of a process group: their collectives, and what they agree on at the start."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from decoding.kernels.interfaces import Ranks

_RECORD_BYTES = 8192


class GroupRanks:
    """Implements `Ranks` with `torch.distributed`."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be a torch.distributed.ProcessGroup that this process is in, "
                f"not {group!r}"
            )
        self._group, self.rank, self.size = group, group.rank(), group.size()
        # Newer versions of torch deprecate the second name.
        self._gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

    def gather(self, mine: Tensor, everyone: Tensor) -> None:
        self._gather(everyone, mine, group=self._group)

    def add(self, integers: Tensor) -> None:
        dist.all_reduce(integers, group=self._group)


def connect(process_group: Any) -> Ranks:
    """The ranks of a process group. The benchmark and the tests pass `Ranks` of their own."""
    return process_group if isinstance(process_group, Ranks) else GroupRanks(process_group)


@contextlib.contextmanager
def sharing_failure(ranks: Ranks | None, device: torch.device) -> Iterator[None]:
    """Around a constructor: if it fails, tell the other ranks, which wait to hear from this one."""
    try:
        yield
    except Exception as error:
        if ranks:
            share_records(ranks, {"error": f"{error!s:.600}"}, device)
        raise


def gather_columns(ranks: Ranks, columns: Tensor) -> Tensor:
    """Join the ranks' tensors along their last dimension."""
    everyone = columns.new_empty(ranks.size, *columns.shape)
    if columns.numel():
        mine = torch.empty_like(everyone[0]).copy_(columns.detach())
        ranks.gather(mine.view(-1).view(torch.uint8), everyone.view(-1).view(torch.uint8))
    return everyone.movedim(0, -2).flatten(-2)


def share_records(
    ranks: Ranks, record: Mapping[str, Any], device: torch.device
) -> list[dict[str, Any]]:
    """Every rank's short JSON record. This synchronises."""
    text = json.dumps(record).encode().ljust(_RECORD_BYTES)
    everyone = torch.empty(ranks.size, _RECORD_BYTES, dtype=torch.uint8, device=device)
    ranks.gather(torch.tensor(list(text), dtype=torch.uint8, device=device), everyone.view(-1))
    return [json.loads(bytes(row)) for row in everyone.tolist()]


def require_alike(settings: list[dict[str, Any]]) -> None:
    """Refuse ranks that were built with different settings."""
    for rank, own in enumerate(settings):
        for name, value in own.items():
            if value != (first := settings[0].get(name)):
                raise ValueError(
                    f"the ranks of process_group must be built alike, but rank 0 has "
                    f"{name}={first} and rank {rank} has {name}={value}"
                )
