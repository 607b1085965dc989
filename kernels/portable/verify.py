"""The verification of drafts in torch: the counterpart of verify.cuh, with the same draws."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.kernels.ahead import ahead
from decoding.kernels.portable.block import Chains, draft_probs
from decoding.kernels.portable.masses import WHOLE, Cdf, scaled_weights
from decoding.kernels.portable.random import ONCE, shares
from decoding.kernels.portable.step import BLANK, Redraw, TorchStep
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
from decoding.kernels.rows import Rows, may, on_host
from decoding.philox import Purpose
from decoding.result import DecodeResult, Fault, VerifyResult

_ATTEMPTS = range(1, RESIDUAL_ATTEMPTS)
_ATTEMPTS_ON_HOST = _ATTEMPTS[:4], _ATTEMPTS[4:]  # one of the first mostly succeeds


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


def _resample(
    weights: Tensor, masses: Tensor, q: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    """`[n]`: a token from what `scaled_weights` exceed the probabilities `q` by."""
    cdf, tokens = Cdf(masses), torch.full_like(seeds, -1)

    def rivals(q: Tensor) -> Tensor:
        return q.nan_to_num(0).clamp_(min=0).mul_(cdf.total)

    for attempts in _ATTEMPTS_ON_HOST if on_host(q) else [_ATTEMPTS]:
        u, chances = shares(seeds, positions, (Purpose.RESIDUAL, attempts))
        tried = cdf.draw(u)
        taken = (WHOLE - chances).float() / WHOLE * weights.gather(1, tried) > rivals(
            q.gather(1, tried)
        )
        first = tried.gather(1, taken.byte().argmax(1, keepdim=True))[:, 0]
        tokens = torch.where(taken.any(1) & (tokens < 0), first, tokens)
        if not may(tokens < 0):
            return tokens
    residual = Cdf((weights - rivals(q)).clamp_(min=0).long())
    u = shares(seeds, positions, (Purpose.RESIDUAL, ONCE))[0]
    # Rounding, or a q that sums to more than 1, may leave no residual.
    last = torch.where(residual.total > 0, residual.draw(u), cdf.draw(u))[:, 0]
    return torch.where(tokens < 0, last, tokens)


def accept_or_resample(
    z: Tensor, drafts: Tensor, q: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    """`[n]`: each row's draft, or a token from what its distribution exceeds `q` by.

    A row whose draft's q is a NaN gets minus that `Fault`.
    """
    weights, ids = scaled_weights(z, z.amax(1, keepdim=True)), drafts.clamp(0, z.shape[1] - 1)
    known, at, masses = ids == drafts, ids[:, None], weights.long()
    weight, proposed = weights.gather(1, at)[:, 0], q.gather(1, at)[:, 0]
    u = shares(seeds, positions, (Purpose.ACCEPT_DRAFT, ONCE))[1, :, 0].float() / WHOLE
    accepted = known & (u * proposed.clamp(min=0) * masses.sum(1) < weight)
    faulty = known & proposed.isnan()
    tokens = ids.masked_fill(faulty, -Fault.NAN_DRAFT)
    if rows := Rows(~(accepted | faulty)):
        rows.put_(tokens, _resample(*map(rows.take, (weights, masses, q, seeds, positions))))
    return tokens


def _by_rejection(drafts: Drafts, chains: Chains | None, numbers: Tensor, depth: int) -> Redraw:
    """Replaces the plain draws of the rows with these numbers at this depth."""
    ids = torch.nn.functional.pad(drafts.ids, (0, 1), value=-1)[numbers, depth].long()

    def redraw(z: Tensor, plan: Plan, tokens: Tensor, had_choice: Tensor) -> Tensor:
        if rows := Rows(had_choice):
            z, own, theirs = rows.take(z), rows.take(ids), rows.take(numbers)
            q = draft_probs(drafts, theirs, depth, z.shape[1])
            if chains:
                own = chains.decided(theirs, depth, own, q)
            streams = rows.take(plan.seeds), rows.take(plan.positions)
            rows.put_(tokens, accept_or_resample(z, own, q, *streams))
        return tokens

    return redraw


class TorchVerifier:
    """Takes an ordinary step at each depth, with the rows that have accepted all drafts so far."""

    def __init__(self, step: TorchStep, layers: Sequence[LayerSpec]) -> None:
        self._draw, self._look, self._storage = step.draw, step.look, step.storage
        self._refused = sum(layer.bit for layer in layers if layer.steps_apart)

    def _weigh(self, step: Step[VerifyResult], drafts: Drafts, prepare: PrepareDraw) -> Chains:
        """Find where block verification stops in each row."""
        storage, masks = self._storage, step.token_bitmask
        index = storage.index(step.slots)
        chains, every = (
            Chains(storage, index, drafts),
            torch.arange(len(index), device=index.device),
        )
        for depth in range(drafts.max_depth):
            if not (rows := Rows(chains.weights > 0)):
                break
            numbers = rows.take(every)
            nodes = torch.full_like(numbers, depth)
            mask = None if masks is None else drafts.at(masks, numbers, nodes)
            logits = drafts.at(step.logits, numbers, nodes)
            with ahead(storage, rows.slots(index, -1), depth) as slots:
                seen = self._look(prepare(Step(step.layers, logits, slots, mask, None)))
            chains.weigh(numbers, depth, *seen)
        return chains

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
        for name, blank in (BLANK | {"token_ids": -1, "path": -1}).items():
            getattr(result, name).fill_(blank)
        if drafts.starts is not None:
            drafts, senseless = _within_bounds(drafts, drafts.starts, len(step.logits))
            storage.fail(index, Fault.BAD_BOUNDS, senseless & storage.running(index))
        if self._refused:
            refused = storage.using(index, self._refused)
            storage.fail(index, Fault.BEAM_VERIFIED, refused & storage.running(index))
        chains = self._weigh(step, drafts, prepare) if drafts.block else None
        # Off the host every row stays. One that has stopped is skipped, and gives blanks.
        numbers, slots = torch.arange(len(index), device=index.device), index
        nodes, goes_on = torch.zeros_like(numbers), storage.running(index)
        for depth in range(drafts.max_depth + 1):
            if not (rows := Rows(goes_on)):
                break
            numbers, nodes, slots = rows.take(numbers), rows.take(nodes), rows.slots(slots, -1)
            drawn = DecodeResult(
                len(numbers),
                storage.capacity.max_logprobs,
                storage.device,
                storage.capacity.max_kept,
            )
            mask = None if masks is None else drafts.at(masks, numbers, nodes)
            logits = drafts.at(step.logits, numbers, nodes)
            edited, probs = prepare(Step(step.layers, logits, slots, mask, drawn)), drafts.probs
            redraw = None if probs is None else _by_rejection(drafts, chains, numbers, depth)
            with changing(edited.slots, 1):
                self._draw(edited, DrawOptions(), redraw)
            drew = drawn.num_tokens > 0
            result.token_ids[numbers, depth] = torch.where(drew, drawn.token_ids, -1)
            for name in BLANK:
                getattr(result, name)[numbers, depth] = getattr(drawn, name)
            if depth < drafts.max_depth:
                children = torch.where(drew, _children(drafts, numbers, nodes, drawn.token_ids), -1)
                result.path[numbers, depth] = children
                nodes, goes_on = children + 1, (children >= 0) & (drawn.finish_reasons == 0)
        outcome = storage.outcome(step.slots)
        result.num_tokens.copy_((result.token_ids >= 0).sum(1))
        result.finish_reasons.copy_(outcome.finish_reasons)
        result.cum_log_probs.copy_(outcome.cum_log_probs)
