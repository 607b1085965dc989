"""FlashInfer's verification of a chain of drafts, by rejection sampling."""

import torch
from torch import Tensor

from decoding import ops
from decoding.flashinfer import common
from decoding.flashinfer.common import Key

# The drafter may have drawn with the same seed and offset, from the streams of its rows.
_FIRST_STREAM = 1 << 32


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    seed: Key = None,
    offset: Key = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Verify K drafts for each row, given the target's probabilities `[B, K + 1, V]`.

    Returns:
        The int32 tokens `[B, K + 1]`: the drafts up to the first that is rejected, one more token,
        then -1. How many drafts pass their own test, also after a rejection. How many are emitted.
        The two counts are added to the tensors that are passed for them.
    """
    draft = common.rows_of(draft_probs, "draft_probs", dims=3)
    target = common.rows_of(target_probs, "target_probs", dims=3)
    (rows, drafts, vocab), device = draft.shape, draft.device
    common.require(target, "target_probs", (rows, drafts + 1, vocab), device)
    common.require_integers(draft_token_ids, "draft_token_ids")
    common.require(draft_token_ids, "draft_token_ids", (rows, drafts), device)
    accepted = _counter(maybe_output_accepted_token_num, "accepted_token_num", rows, device)
    emitted = _counter(
        maybe_output_emitted_draft_token_num, "emitted_draft_token_num", rows, device
    )

    seed, offset = common.seed_and_offset(seed, offset, generator, rows, device)
    streams = torch.arange(_FIRST_STREAM, _FIRST_STREAM + rows * (drafts + 1), device=device)
    seeds = common.stream_seeds(
        common.as_tensor(seed, device)[:, None], streams.view(rows, drafts + 1)
    )
    offsets = common.as_tensor(offset, device)[:, None].expand_as(seeds)

    ids = draft_token_ids.long()
    is_token = (ids >= 0) & (ids < vocab)
    passes = is_token & _test(draft, target, ids, seeds[:, :-1], offsets[:, :-1])
    end = passes.cumprod(1).sum(1, keepdim=True)
    left = _left_over(draft, target, is_token, end)
    last = ops.sample(left, seed=seeds[:, -1], position=offsets[:, -1], from_probs=True).token_ids

    places = torch.arange(drafts + 1, device=device)
    tokens = torch.where(places < end, torch.nn.functional.pad(ids, (0, 1)), -1)
    tokens.scatter_(1, end, last[:, None])
    return tokens.int(), accepted.add_(passes.sum(1)), emitted.add_(end[:, 0])


def _counter(given: Tensor | None, name: str, rows: int, device: torch.device) -> Tensor:
    if given is None:
        return torch.zeros(rows, dtype=torch.int32, device=device)
    common.require_integers(given, f"maybe_output_{name}")
    common.require(given, f"maybe_output_{name}", (rows,), device)
    return given


def _test(draft: Tensor, target: Tensor, ids: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
    """Pass each draft with probability min(1, p / q): a draw between the weights p and q - p."""
    places = ids.clamp(0, draft.shape[2] - 1)[:, :, None]
    p, q = target.gather(2, places).float(), draft.gather(2, places).float()
    weights = torch.cat([(q - p).clamp(min=0), p], dim=2).flatten(0, 1)
    coins = ops.sample(weights, seed=seeds.flatten(), position=offsets.flatten(), from_probs=True)
    return coins.token_ids.view_as(ids) == 1  # an invalid row gives 0, so a NaN rejects


def _left_over(draft: Tensor, target: Tensor, is_token: Tensor, end: Tensor) -> Tensor:
    """The weights of each row's last token: max(p - q, 0) after a rejection, and otherwise p."""
    rows, drafts, _ = draft.shape
    row, place = torch.arange(rows, device=draft.device), end[:, 0]
    p = target[row, place].float()
    if drafts == 0:
        return p
    last_draft = place.clamp(max=drafts - 1)
    rejected = (place < drafts) & is_token[row, last_draft]
    excess = (p - draft[row, last_draft]).clamp_(min=0)
    # Rounding can reject a draft although p is nowhere above q.
    return torch.where(rejected[:, None] & excess.any(1, keepdim=True), excess, p)
