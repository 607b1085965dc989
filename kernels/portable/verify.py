"""The verification of drafts in torch: the counterpart of verify.cu, with the same draws."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.kernels.portable.draw import row_numbers, weights
from decoding.kernels.portable.step import Redraw, TorchStep
from decoding.kernels.protocol import (
    RESIDUAL_ATTEMPTS,
    Changing,
    Drafts,
    DrawOptions,
    LayerSpec,
    Plan,
    PrepareDraw,
    Step,
)
from decoding.philox import Purpose, uniforms
from decoding.result import DecodeResult, Fault, VerifyResult

_PER_TOKEN = "log_probs", "top_ids", "top_log_probs", "ranks"


def _children(drafts: Drafts, rows: Tensor, nodes: Tensor, tokens: Tensor) -> Tensor:
    """For each of these rows, the first draft that follows its node and is its token, or -1."""
    chain = torch.arange(drafts.ids.shape[1], device=rows.device) - 1
    parents = chain if drafts.parents is None else drafts.parents[rows]
    matches = (drafts.ids[rows] == tokens[:, None]) & (parents == nodes[:, None] - 1)
    return torch.where(matches.any(1), matches.byte().argmax(1), -1)


def _within_bounds(drafts: Drafts, starts: Tensor, num_logits: int) -> tuple[Drafts, Tensor]:
    """For flat logits: the drafts that have any, and the rows whose bounds make no sense."""
    first, end = starts[:-1].long(), starts[1:].long()
    places = torch.arange(drafts.ids.shape[1], device=starts.device)
    ids = drafts.ids.masked_fill(places + 1 >= (end - first)[:, None], -1)
    return drafts._replace(ids=ids), (first < 0) | (first >= end) | (end > num_logits)


def _find(cdf: Tensor, u: float) -> int:
    return int(torch.searchsorted(cdf, u * cdf[-1], right=True))


def accept_or_resample(weight: Tensor, draft: int, q: Tensor, seed: int, position: int) -> int:
    """The draft, or a token from what `weight` exceeds `q` by; -1 if the draft's q is a NaN."""
    cdf = weight.cumsum(0, dtype=torch.float64)
    mass = float(cdf[-1])

    def rival(token: int) -> float:
        return max(0.0, float(q[token])) * mass  # a NaN counts as 0

    if 0 <= draft < len(weight):
        if q[draft].isnan():
            return -1
        u = uniforms(seed, position, Purpose.ACCEPT_DRAFT)[1]
        if u * rival(draft) < float(weight[draft]):
            return draft
    for attempt in range(1, RESIDUAL_ATTEMPTS):
        u, chance = uniforms(seed, position, Purpose.RESIDUAL, attempt)
        token = _find(cdf, u)
        if (1 - chance) * float(weight[token]) > rival(token):
            return token
    excess = weight - q[: len(weight)].nan_to_num(0).clamp(min=0) * mass
    residual = excess.clamp_(min=0).cumsum(0, dtype=torch.float64)
    # Rounding, or a q that sums to more than 1, may leave no residual.
    return _find(
        residual if residual[-1] > 0 else cdf, uniforms(seed, position, Purpose.RESIDUAL)[0]
    )


def _by_rejection(drafts: Drafts, probs: Tensor, rows: Tensor, depth: int) -> Redraw:
    """Replaces the plain draws of these rows at this depth."""
    ids = torch.nn.functional.pad(drafts.ids, (0, 1), value=-1)[rows, depth].tolist()

    def redraw(z: Tensor, plan: Plan, tokens: Tensor) -> None:
        for i, (row, draft) in enumerate(zip(rows.tolist(), ids, strict=True)):
            if tokens[i] >= 0 and i not in plan.certain:
                q = z.new_zeros(z.shape[1], dtype=probs.dtype)
                if draft >= 0:
                    q[: probs.shape[2]] = probs[row, depth, : len(q)]
                stream = plan.seeds[i], plan.positions[i]
                tokens[i] = accept_or_resample(weights(z[i, None])[0], draft, q, *stream)

    return redraw


class TorchVerifier:
    """Takes an ordinary step at each depth, with the rows that have accepted all drafts so far."""

    def __init__(self, step: TorchStep, layers: Sequence[LayerSpec]) -> None:
        self._draw, self._storage = step.draw, step.storage
        self._refused = sum(layer.bit for layer in layers if layer.steps_apart)

    def verify(
        self,
        step: Step[VerifyResult],
        drafts: Drafts,
        prepare: PrepareDraw | None,
        changing: Changing,
    ) -> None:
        assert prepare
        storage, result, masks = self._storage, step.result, step.token_bitmask
        index = storage.index(step.slots)
        for tensor in (result.token_ids, result.top_ids, result.path):
            tensor.fill_(-1)
        result.log_probs.zero_()
        result.ranks.zero_()
        result.top_log_probs.fill_(-math.inf)
        if drafts.starts is not None:
            drafts, senseless = _within_bounds(drafts, drafts.starts, len(step.logits))
            storage.fail(index[senseless & storage.running(index)], Fault.BAD_BOUNDS)
        refused = storage.using(index, self._refused)
        storage.fail(index[refused & storage.running(index)], Fault.BEAM_VERIFIED)
        rows = row_numbers(storage.running(index))
        nodes = torch.zeros_like(rows)
        for depth in range(drafts.max_depth + 1):
            if not len(rows):
                break
            drawn = DecodeResult(len(rows), storage.capacity.max_logprobs, storage.device)
            mask = None if masks is None else drafts.at(masks, rows, nodes)
            edited = prepare(
                Step(step.layers, drafts.at(step.logits, rows, nodes), index[rows], mask, drawn)
            )
            redraw = (
                None if drafts.probs is None else _by_rejection(drafts, drafts.probs, rows, depth)
            )
            with changing(edited.slots, 1):
                self._draw(edited, DrawOptions(), redraw)
            drew = drawn.num_tokens > 0
            result.token_ids[rows, depth] = torch.where(drew, drawn.token_ids, -1)
            for name in _PER_TOKEN:
                getattr(result, name)[rows, depth] = getattr(drawn, name)
            if depth < drafts.max_depth:
                children = torch.where(drew, _children(drafts, rows, nodes, drawn.token_ids), -1)
                result.path[rows, depth] = children
                goes_on = (children >= 0) & (drawn.finish_reasons == 0)
                rows, nodes = rows[goes_on], children[goes_on] + 1
        outcome = storage.outcome(step.slots)
        result.num_tokens.copy_((result.token_ids >= 0).sum(1))
        result.finish_reasons.copy_(outcome.finish_reasons)
        result.cum_log_probs.copy_(outcome.cum_log_probs)
