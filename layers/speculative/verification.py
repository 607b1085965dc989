"""One call of `verify`: its checks, and its way to the back end."""

import torch
from torch import Tensor

from decoding.kernels.checks import adjacent
from decoding.kernels.protocol import PrepareDraw, Step
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.slots import Slots
from decoding.layers.core.steps import StepChecks
from decoding.layers.speculative.drafts import DraftArguments, check_drafts, check_shape
from decoding.result import VerifyResult


def _result(slots: Slots, rows: int, count: int, out: VerifyResult | None) -> VerifyResult:
    shape, device = (rows, count + 1, slots.capacity.max_logprobs), slots.device
    if out is None:
        return VerifyResult._empty(*shape, device)
    if not isinstance(out, VerifyResult):
        raise TypeError(f"out must be the result of a verification, not {type(out).__name__}")
    if out.top_ids.shape != shape or out.top_ids.device != device:
        raise ValueError(
            f"out has (rows, positions, max_logprobs) = {tuple(out.top_ids.shape)} on "
            f"{out.top_ids.device}, but this step needs {shape} on {device}"
        )
    return out


def verify(
    checks: StepChecks,
    prepare: PrepareDraw | None,
    logits: Tensor,
    batch_slots: BatchSlots,
    given: DraftArguments,
    bitmask: Tensor | None,
    out: VerifyResult | None,
) -> VerifyResult:
    """Without `prepare`, the layers run inside the kernel."""
    slots = checks.slots
    slots.check_change(batch_slots, "verify")
    dims = 3 if given.starts is None else 2
    checks.check_logits(logits, dims)
    on_device = slots.device_slots(batch_slots)
    rows = on_device.shape[0]
    checks.check_rows(rows)
    drafts = check_drafts(slots, logits, rows, given)
    if bitmask is not None:
        bitmask = checks.check_bitmask(bitmask, dims)
        check_shape(bitmask, "token_bitmask", logits, *logits.shape[:-1])
    result = _result(slots, rows, drafts.ids.shape[1], out)
    if rows:
        layers = checks.layers(token_bitmask=bitmask) & slots.wanted()
        step = Step(layers, adjacent(logits), on_device, bitmask, result)
        with torch.inference_mode():
            slots.backend.verify(step, drafts, prepare, slots.changing)
    return result
