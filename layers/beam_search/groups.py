"""The host's record of which slots make up each beam search."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.requests import Admission
from decoding.params import INT32_MAX


class Group(NamedTuple):
    """One beam search."""

    slots: list[int]
    n_best: int
    number: int


class BeamGroups:
    """Refuses the calls that would split a search, as far as the host can see them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_slot: dict[int, Group] = {}
        self._numbers = itertools.count()
        self._checked: list[int] | None = None

    def __contains__(self, slot: int) -> bool:
        return slot in self._by_slot

    def find(self, admission: Admission) -> list[Group]:
        """The searches among the arguments of a `setup`."""
        slots, each, prompts, outputs = admission
        if not any(p.beam_width > 1 for p in each):
            return []
        given = prompts.flat.split(prompts.lengths())
        generated = outputs.lengths() if outputs else []
        groups, start = [], 0
        while start < len(slots):
            first = each[start]
            width = first.beam_width
            part = slice(start, start + width)
            if width > 1:
                what = f"beam_width={width} takes {width} adjacent entries of batch_slots"
                if len(each[part]) < width or any(
                    p is not first and p != first for p in each[part]
                ):
                    raise ValueError(f"{what} with equal params, but has {slots[part]}")
                if not all(_same(given[start], prompt) for prompt in given[part]):
                    raise ValueError(f"{what} with one prompt, but those of {slots[part]} differ")
                if any(generated[part]):
                    raise ValueError("a beam search cannot resume from outputs; start it again")
                groups.append(Group(slots[part], first.n_best, next(self._numbers) % INT32_MAX + 1))
            start += width
        return groups

    def replace(self, slots: list[int], groups: list[Group]) -> None:
        """Forget the searches' claims to `slots`, and record new searches."""
        for slot in slots:
            self._by_slot.pop(slot, None)
        self._by_slot.update({slot: group for group in groups for slot in group.slots})
        self._checked = None

    def partners(self, slot: int) -> list[int]:
        """The slots that this one's search still has, if it is in any."""
        group = self._by_slot.get(slot)
        return [x for x in group.slots if self._by_slot.get(x) is group] if group else []

    def of(self, slot: int) -> Group:
        """The search that this slot belongs to, which must still have all its slots."""
        if (group := self._by_slot.get(slot)) is None:
            raise ValueError(f"slot {slot} holds no beam search")
        for member in group.slots:
            if self._by_slot.get(member) is not group:
                raise ValueError(
                    f"the beam search in the slots {group.slots} has lost slot {member} to a "
                    "setup or release"
                )
        return group

    def _on_host(self, batch_slots: BatchSlots) -> list[int]:
        """The slots, or none if there is no search or only the device can see them."""
        hidden = isinstance(batch_slots, Tensor) and (
            batch_slots.device == self._device or not batch_slots.is_cpu
        )
        return (
            [] if hidden or not self._by_slot else inputs.integer_list(batch_slots, "batch_slots")
        )

    def check_batch(self, batch_slots: BatchSlots) -> None:
        """Refuse a step that does not list each search's slots side by side."""
        slots, row = self._on_host(batch_slots), 0
        if slots == self._checked:
            return
        while row < len(slots):
            members = self.of(slots[row]).slots if slots[row] in self else [slots[row]]
            if slots[row : row + len(members)] != members:
                raise ValueError(
                    f"batch_slots must list the slots {members} of a beam search side by side "
                    f"and in that order, but has {slots[row : row + len(members)]}"
                )
            row += len(members)
        self._checked = slots

    def refuse(self, batch_slots: BatchSlots, call: str) -> None:
        """Refuse a call that makes no sense for a beam."""
        for slot in self._on_host(batch_slots):
            if slot in self:
                raise ValueError(f"{call} cannot take slot {slot}, which is in a beam search")


def _same(first: Tensor, second: Tensor) -> bool:
    """Whether two prompts are equal; of those on a GPU, only the lengths are compared."""
    return torch.equal(first, second) if first.is_cpu else first.shape == second.shape
