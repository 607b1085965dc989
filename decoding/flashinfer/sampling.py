"""FlashInfer's sampling functions. Each returns int32 tokens, or those of the dtype of `indices`.

`deterministic` and `top_k_max` choose among FlashInfer's kernels, and change nothing here.
"""

import torch
from torch import Tensor

from decoding.flashinfer.common import Key
from decoding.flashinfer.draw import Draw, both_filters


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draw from each row."""
    draw = Draw(indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draw from the fewest best tokens that hold `top_p`."""
    draw = Draw(indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid, top_p=top_p)


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draw from the `top_k` best tokens."""
    draw = Draw(indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid, top_k=top_k)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draw from the tokens with at least `min_p` times the largest probability."""
    draw = Draw(indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid, min_p=min_p)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Top-k and top-p. With "joint", top-p is measured on the whole row."""
    draw = Draw(indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid, **both_filters(top_k, top_p, filter_apply_order))


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    *,
    batch_invariant: bool = False,
    temperature: Tensor | float | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Draw from the softmax of each row."""
    draw = Draw(indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_logits(logits, temperature, _report("processed", return_logprob, logprob_out))


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: Tensor | float | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Top-k and top-p on logits. The log-probs are those before and after the filters."""
    draw = Draw(indices, generator, check_nan, seed, offset, batch_invariant, out)
    reports = _report("processed", return_logprob, logprob_out)
    reports |= _report("sampled", return_kept_logprob, kept_logprob_out)
    filters = both_filters(top_k, top_p, filter_apply_order)
    return draw.from_logits(logits, temperature, reports, **filters)


def _report(mode: str, wanted: bool, out: Tensor | None) -> dict[str, Tensor | None]:
    """Passing a buffer for a log-prob asks for it too."""
    return {mode: out} if wanted or out is not None else {}
