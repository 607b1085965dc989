"""FlashInfer's functions that return whole rows.

`enable_pdl` and `is_deterministic` choose among its kernels, and change nothing here.
"""

import math

import torch
from torch import Tensor

from decoding import ops
from decoding.flashinfer import common


def softmax(
    logits: Tensor,
    temperature: Tensor | float | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Probabilities in float32, or with `batch_invariant` in the dtype of the logits."""
    logits = common.rows_of(logits, "logits")
    probs = ops.filtered_probs(logits, temperature=1.0 if temperature is None else temperature)
    dtype = out_dtype or (logits.dtype if batch_invariant else torch.float32)
    return common.deliver(probs, dtype, out, "out")


def top_p_renorm_probs(
    probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False
) -> Tensor:
    """The distribution that top-p leaves, in float32."""
    return ops.filtered_probs(common.rows_of(probs, "probs"), top_p=top_p, from_probs=True)


def top_k_renorm_probs(
    probs: Tensor, top_k: Tensor | int, is_deterministic: bool = False
) -> Tensor:
    """The distribution that top-k leaves, in the dtype of `probs`."""
    kept = ops.filtered_probs(common.rows_of(probs, "probs"), top_k=top_k, from_probs=True)
    return kept.to(probs.dtype)


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """The logits, with -inf for those below the k-th best.

    No operator serves this: a kept token whose probability underflows would look like a cut one.
    """
    rows, vocab = common.rows_of(logits, "logits").shape
    if isinstance(top_k, Tensor):
        common.require_integers(top_k, "top_k")
        common.require(top_k, "top_k", (rows,), logits.device)
        # `topk` would need the largest k on the host.
        last = torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long() - 1
        least = logits.sort(descending=True).values.gather(1, last[:, None])
    elif not isinstance(top_k, int):
        raise TypeError(f"top_k must be an integer or a tensor, not {top_k!r:.80}")
    elif 0 < top_k < vocab:
        least = logits.topk(top_k, sorted=False).values.amin(1, keepdim=True)
    else:
        return logits.clone()
    return logits.masked_fill(logits < least, -math.inf)
