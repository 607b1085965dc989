"""Running layers one at a time, each through its own `forward`, on a copy of the logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from decoding.kernels.protocol import DRAWING, LogprobsMode, Stage, Step
from decoding.layers.core.slots import Slots

if TYPE_CHECKING:
    from decoding.layers.base import BaseSamplingLayer


class StepOnCopy:
    """A step whose logits are a float32 copy, for each layer to edit in turn."""

    def __init__(self, slots: Slots, step: Step[Any]) -> None:
        self._slots, self._raw = slots, step.logits[:, : slots.capacity.vocab_size]
        self._step = step.on_a_copy(slots.capacity.vocab_size)

    def run(self, layer: "BaseSamplingLayer") -> None:
        """Call the layer's `forward`."""
        if layer.stage > Stage.TEMPERATURE:
            self._keep_reference()
        layer._forward_in_step(self._step)

    def for_the_draw(self) -> Step[Any]:
        """What is left of the step once the layers before the draw have run."""
        self._keep_reference()
        return self._step.but(layers=self._slots.bits(*DRAWING), token_bitmask=None)

    def _keep_reference(self) -> None:
        """Before the first filter: save what raw and processed log-probs are taken from."""
        step, storage = self._step, self._slots.storage
        if step.reference is not None:
            return
        step.reference = step.logits
        reports = bool(self._slots.wanted() & self._slots.bits(Stage.REPORT))
        if not (reports or storage.seen.any("core", "logprobs", lambda count: count >= 0)):
            return
        index = storage.index(step.slots)
        if (
            reports
            or self._slots.backend.never_waits
            or any(s.logprobs >= 0 for s in storage.read_core(index))
        ):
            processed = storage.core.logprobs_mode[index, None] == LogprobsMode.PROCESSED
            step.reference = torch.empty_like(step.logits)
            torch.where(processed, step.logits, self._raw, out=step.reference)


class LayerOrder:
    """Some layers, in the order in which they act."""

    def __init__(self, slots: Slots, layers: Sequence["BaseSamplingLayer"]) -> None:
        self._slots, self.layers = slots, tuple(sorted(layers, key=lambda layer: layer.stage))
        self._last: tuple[object, list[BaseSamplingLayer]] = None, []  # those that may have work

    def in_use(self, step: Step[Any], last: Stage = Stage.FINISH) -> Iterator["BaseSamplingLayer"]:
        """The layers up to a stage whose `forward` has work in this step."""
        wanted = step.layers & self._slots.wanted()
        if self._last[0] != (wanted, last):
            some = (x for x in self.layers if x._member.spec.bit & wanted or x.stage is Stage.DRAW)
            self._last = (wanted, last), [x for x in some if x.stage <= last]
        return (x for x in self._last[1] if x._has_work(wanted))

    def edit_in_place(self, step: Step[Any]) -> None:
        """Implements `EditInPlace`."""
        for layer in self.in_use(step, Stage.FORCE):
            layer._forward_in_step(step)

    def prepare_draw(self, step: Step[Any]) -> Step[Any]:
        """Implements `PrepareDraw`."""
        copy = StepOnCopy(self._slots, step)
        for layer in self.in_use(step, Stage.EARLY_FILTER):
            copy.run(layer)
        return copy.for_the_draw()


def edit_own_rows(
    slots: Slots, bit: int, edit: Callable[[Tensor, Tensor], None], step: Step[Any]
) -> None:
    """Apply a user's torch code to the running requests that use the layer with this bit."""
    storage, logits = slots.storage, step.logits[:, : slots.capacity.vocab_size]
    index = storage.index(step.slots)
    mine = storage.running(index) & storage.using(index, bit)
    if slots.backend.never_waits:
        edited = logits.to(torch.float32, copy=True)
        edit(edited, torch.where(mine, index, storage.spare))
        logits.copy_(torch.where(mine[:, None], edited, logits))
    elif mine.any():
        edited = logits[mine].float()
        edit(edited, index[mine])
        logits[mine] = edited.to(logits.dtype)
