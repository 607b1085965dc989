"""Checks the arguments of a step, and makes a `Step` of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.checks import adjacent, check_dtype, check_integers, check_tensor
from decoding.kernels.protocol import Step
from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.slots import Slots
from decoding.result import DecodeResult

_MAX_LAYOUTS = 4096


class StepChecks:
    """For steps through the layers with these bits. A batch's layout is checked only once."""

    def __init__(self, slots: Slots, layers: int) -> None:
        self.slots, self._device, self._layers = slots, slots.device, layers
        self._max_logprobs, self._max_kept = slots.capacity.max_logprobs, slots.capacity.max_kept
        self.passed: dict[object, tuple[Any, ...]] = {}
        """By the shapes, strides, dtypes and devices of a call: its layers, and its `layout`."""

    def layers(self, **step_inputs: Tensor | None) -> int:
        """The bits of the layers that take part in a step with these inputs."""
        specs = (member.spec for member in self.slots.members)
        idle = sum(x.bit for x in specs if x.step_input and step_inputs.get(x.step_input) is None)
        return self._layers & ~idle

    def check_columns(self, logits: Tensor) -> None:
        if logits.shape[-1] < (vocab := self.slots.capacity.vocab_size):
            raise ValueError(
                f"logits has the shape {list(logits.shape)}, but needs at least "
                f"vocab_size={vocab} columns"
            )

    def check_logits(self, logits: Tensor, dims: int) -> None:
        check_tensor(logits, "logits", dims, self._device)
        check_dtype(logits.dtype)
        self.check_columns(logits)

    def check_rows(self, rows: int) -> None:
        self.slots.capacity.require("max_rows", rows, f"a batch of {rows} rows")

    def check_bitmask(self, bitmask: Tensor, dims: int) -> Tensor:
        check_tensor(bitmask, "token_bitmask", dims, self._device)
        if bitmask.dtype != torch.int32:
            raise TypeError(f"token_bitmask must be int32, not {bitmask.dtype}")
        return adjacent(bitmask)

    def check(self, logits: Tensor, batch_slots: BatchSlots, bitmask: Tensor | None) -> Step[Any]:
        """A step with no result yet. Its logits are a copy if their columns are not adjacent."""
        on_device = isinstance(batch_slots, Tensor) and batch_slots.device == self._device
        slots: Any = batch_slots if on_device else self.slots.device_slots(batch_slots)
        key: Any = None
        if isinstance(logits, Tensor):
            key = (
                logits.shape,
                logits.stride(),
                logits.dtype,
                logits.device,
                slots.shape,
                slots.stride(),
                slots.dtype,
            )
            if isinstance(bitmask, Tensor):
                key += bitmask.shape, bitmask.stride(), bitmask.dtype, bitmask.device
            elif bitmask is not None:
                key = None
        if passed := self.passed.get(key):
            return Step(passed[0], logits, slots, bitmask, None, passed[1])
        step = self._check_afresh(logits, slots, bitmask)
        if step.logits is logits and step.slots is slots and step.token_bitmask is bitmask:
            self.remember(key, step)
        return step

    def remember(self, key: object, step: Step[Any], *more: object) -> None:
        """Note that a call has passed its checks with no argument converted."""
        if len(self.passed) == _MAX_LAYOUTS:
            self.passed.clear()
        step.layout = object()
        self.passed[key] = step.layers, step.layout, *more

    def _check_afresh(self, logits: Tensor, slots: Tensor, bitmask: Tensor | None) -> Step[Any]:
        self.check_logits(logits, 2)
        self.check_rows(len(logits))
        slots = self.slots.device_slots(slots)
        inputs.check_count(len(logits), "logits", len(slots))
        if bitmask is not None:
            bitmask = self.check_bitmask(bitmask, 2)
            inputs.check_count(len(bitmask), "token_bitmask", len(slots))
        return Step(self.layers(token_bitmask=bitmask), adjacent(logits), slots, bitmask, None)

    def check_draw(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        bitmask: Tensor | None,
        return_probs: bool,
        out: DecodeResult | None,
    ) -> Step[DecodeResult]:
        """`check`, with a new result, or with `out` once that is checked too."""
        step = self.check(logits, batch_slots, bitmask)
        rows = logits.shape[0]
        if out is None:
            out = DecodeResult(rows, self._max_logprobs, self._device, self._max_kept)
        else:
            self._check_out(out, rows)
        if return_probs:
            size = rows, self.slots.capacity.vocab_size
            if out.probs is None or out.probs.shape != size:
                out.probs = torch.empty(size, dtype=torch.float32, device=self._device)
        elif out.probs is not None:
            out.probs = None
        step.result = out
        return step

    def check_forced(self, ids: Tensor | Sequence[int], rows: int) -> Tensor:
        """`forced_ids` on the device. Those from the host must be negative or in the vocabulary."""
        if not (isinstance(ids, Tensor) and ids.device == self._device):
            self.slots.refuse_capture("forced_ids from the host (pass a device tensor instead)")
            if isinstance(ids, Tensor) and not ids.is_cpu:
                check_tensor(ids, "forced_ids", 1, self._device)
            values = [max(token, -1) for token in inputs.integer_list(ids, "forced_ids")]
            self.slots.capacity.require_id(max([0, *values]), "forced_ids")
            ids = torch.tensor(values, dtype=torch.int64, device="cpu")
            ids = self.slots.backend.sequences.upload(ids)
        check_tensor(ids, "forced_ids", 1, self._device)
        check_integers(ids, "forced_ids")
        inputs.check_count(len(ids), "forced_ids", rows)
        return ids if ids.dtype in (torch.int32, torch.int64) else ids.long()

    def _check_out(self, out: DecodeResult, rows: int) -> None:
        if not isinstance(out, DecodeResult):
            raise TypeError(f"out must be the result of an earlier step, not {type(out).__name__}")
        shape = rows, self._max_logprobs, self._max_kept
        if out._shape != shape or out._buffer.device != self._device:
            raise ValueError(
                f"out has (rows, max_logprobs, max_kept) = {out._shape} on {out._buffer.device}, "
                f"but this step needs {shape} on {self._device}"
            )
