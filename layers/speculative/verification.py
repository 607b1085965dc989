"""One call of `verify`: its checks, and its way to the back end."""

import operator
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.checks import adjacent
from decoding.kernels.protocol import Drafts, PrepareDraw, Step
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.steps import StepChecks
from decoding.layers.speculative.drafts import DraftArguments, check_drafts, check_shape
from decoding.result import VERIFY_FIELDS, VerifyResult


def _layout_of(argument: Any) -> object:
    """All that the checks look at, or an object that equals no other."""
    if argument is None or type(argument) is int:
        return argument
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.device
    return object()


def _check(
    checks: StepChecks, logits: Tensor, slots: Tensor, given: DraftArguments, bitmask: Tensor | None
) -> tuple[Step[Any], Drafts]:
    key = tuple(map(_layout_of, (logits, slots, bitmask, *given[:-1])))
    if passed := checks.passed.get(key):
        layers, layout, max_depth = passed
        ids: Any = given.ids  # a tensor, like the parents, or the key would be new
        parents: Any = given.parents
        drafts = Drafts(
            ids, given.probs, parents, max_depth, given.starts, checks.slots.needs_history()
        )
        return Step(layers, logits, slots, bitmask, None, layout), drafts
    dims, rows = 3 if given.starts is None else 2, slots.shape[0]
    checks.check_logits(logits, dims)
    checks.check_rows(rows)
    drafts = check_drafts(checks.slots, logits, rows, given)
    mask = None if bitmask is None else checks.check_bitmask(bitmask, dims)
    if mask is not None:
        check_shape(mask, "token_bitmask", logits, *logits.shape[:-1])
    step = Step(checks.layers(token_bitmask=mask), adjacent(logits), slots, mask, None)
    before = logits, bitmask, given.ids, given.probs, given.parents, given.starts
    after = step.logits, mask, drafts.ids, drafts.probs, drafts.parents, drafts.starts
    if all(map(operator.is_, before, after)):
        checks.remember(key, step, drafts.max_depth)
    return step, drafts._replace(sequential=checks.slots.needs_history())


def _check_out(out: VerifyResult, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(out, VerifyResult):
        raise TypeError(f"out must be the result of a verification, not {type(out).__name__}")
    if (
        own := (*out.top_ids.shape, out.kept_ids.shape[-1])
    ) != shape or out.top_ids.device != device:
        raise ValueError(
            f"out has (rows, positions, max_logprobs, max_kept) = {own} on "
            f"{out.top_ids.device}, but this step needs {shape} on {device}"
        )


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
    step, drafts = _check(checks, logits, slots.device_slots(batch_slots), given, bitmask)
    rows, count = drafts.ids.shape
    if given.block:
        if drafts.probs is None:
            raise ValueError("block=True needs draft_probs or draft_logits")
        drafts = drafts._replace(block=count > 0)
    shape = rows, count + 1, slots.capacity.max_logprobs, slots.capacity.max_kept
    if out is not None:
        _check_out(out, shape, slots.device)
    # A result that the caller has put together from tensors is not one allocation.
    result = step.result = (
        out if out and "_buffer" in vars(out) else VerifyResult._empty(shape, slots.device)
    )
    if rows and not prepare:
        slots.backend.verify(step, drafts, None, slots.changing)
    elif rows:
        with torch.inference_mode():
            slots.backend.verify(step, drafts, prepare, slots.changing)
    if out is None or out is result:
        return result
    for name in VERIFY_FIELDS:
        getattr(out, name).copy_(getattr(result, name))
    return out
