"""Helpers for torch code that must also run where no value can be read.

A read would make the host wait for an accelerator, so there every row goes through every rule, and
a mask decides which results count. The CPU takes shortcuts: it leaves the other rows out.
"""

import torch
from torch import Tensor

SHORTCUTS = True
"""The tests turn this off, to check on the CPU what accelerators run."""


def on_host(tensor: Tensor) -> bool:
    """Whether code may read this tensor's values, to take a shortcut."""
    return SHORTCUTS and tensor.is_cpu


def may(condition: Tensor) -> bool:
    """False only if the condition holds nowhere."""
    if not on_host(condition):
        return True
    return bool(condition.item() if condition.numel() == 1 else condition.any())


def bound(values: Tensor, limit: int) -> int:
    """A number from 1 to `limit` that none of the values exceeds, unless it exceeds `limit`."""
    return max(min(int(values.max()), limit) if on_host(values) else limit, 1)


class Rows:
    """The rows where a mask is True; without one, all. It is false if known to be empty."""

    __slots__ = "_any", "_mask", "_numbers"

    def __init__(self, mask: Tensor | None = None) -> None:
        self._mask: Tensor | None = None
        self._numbers: Tensor | None = None
        self._any = True
        if mask is None or not on_host(mask):
            self._mask = mask
        elif not all(flags := mask.tolist()):
            self._any, self._numbers = any(flags), mask.nonzero()[:, 0]

    @classmethod
    def listed(cls, numbers: list[int], among: int) -> "Rows":
        """On the host: the rows with these ascending numbers, in a batch of `among`."""
        rows = cls()
        if len(numbers) < among:
            rows._any = bool(numbers)
            rows._numbers = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return rows

    def __bool__(self) -> bool:
        return self._any

    def take(self, batch: Tensor) -> Tensor:
        """These rows, and off the host the others too. It may be `batch` itself."""
        return batch if self._numbers is None else batch.index_select(0, self._numbers)

    def to_edit(self, batch: Tensor) -> Tensor:
        """`take`, for changes in place that must not reach the other rows."""
        return self.take(batch) if self._mask is None else batch.clone()

    def slots(self, slots: Tensor, spare: int) -> Tensor:
        """`take` for slots, in which any other row names the spare one."""
        return self.take(slots) if self._mask is None else torch.where(self._mask, slots, spare)

    def put_(self, batch: Tensor, values: Tensor) -> None:
        """The reverse of `take`. The other rows stay as they are."""
        if values is batch:
            return
        if self._mask is not None:
            torch.where(self._mask_for(batch), values.to(batch.dtype), batch, out=batch)
        elif self._numbers is not None:
            batch.index_copy_(0, self._numbers, values.to(batch.dtype))
        else:
            batch.copy_(values)

    def fill_(self, batch: Tensor, value: float) -> None:
        if self._mask is not None:
            batch.masked_fill_(self._mask_for(batch), value)
        elif self._numbers is not None:
            batch.index_fill_(0, self._numbers, value)
        else:
            batch.fill_(value)

    def _mask_for(self, batch: Tensor) -> Tensor:
        assert self._mask is not None
        return self._mask if batch.dim() == 1 else self._mask[:, None]


EVERY_ROW = Rows()


def by_size(sizes: Tensor) -> list[Rows]:
    """Groups of rows of like size, so that the CPU does not pad many short rows to a long one."""
    if not on_host(sizes):
        return [EVERY_ROW]
    groups: dict[int, list[int]] = {}
    for row, size in enumerate(sizes.tolist()):
        groups.setdefault(max(size, 256).bit_length() // 2, []).append(row)
    return [Rows.listed(rows, len(sizes)) for rows in groups.values()]
