"""`output_scores`: what a step's filters have kept, and at which values.

A probability of 0 does not show that a token was cut, since it may have underflowed. So for the
tokens far below the best, the parameters decide.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.decoder import DynamicDecodeLayer
from decoding.hf.settings import samples
from decoding.layers import Stage
from decoding.params import SamplingParams

_FAR = 20.0  # below the best logit: well before any probability underflows
_TINY = 1e-30  # well above the subnormal numbers, which have few digits


def _depth(params: SamplingParams, vocab: int) -> int:
    """How many of the best tokens a request keeps however unlikely they are."""
    by_probability = (
        0 < params.top_p < 1
        or params.top_p_decay < 1
        or params.typical_p < 1
        or params.top_h
        or params.min_p
        or params.epsilon_cutoff
        or params.eta_cutoff
    )
    greedy = not samples(params) or (params.top_p == 0 and params.top_k <= 0)
    if by_probability or greedy:
        return 0
    return params.top_k if 0 < params.top_k < vocab else vocab


def _among_best(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Whether each token is within its row's depth. Ties go to the lower id."""
    vocab = logits.shape[1]
    depths = [_depth(p, vocab) for p in params]
    depth = torch.tensor(depths, device=logits.device)[:, None]
    most = max((k for k in depths if k < vocab), default=0)
    if most == 0:
        return depth == vocab
    last = logits.topk(most).values.gather(1, depth.clamp(1, most) - 1)
    above, tied = logits > last, logits == last
    room = depth - above.sum(1, keepdim=True)
    return (depth == vocab) | above | (tied & (tied.cumsum(1) <= room))


def kept(logits: Tensor, probs: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Which tokens a step has kept, from the logits before its top-k and its `probs`."""
    best = logits.gather(1, probs.argmax(1, keepdim=True))
    return (probs > 0) | ((logits < best - _FAR) & _among_best(logits, params))


def before_top_k(decoder: DynamicDecodeLayer, logits: Tensor, slots: Tensor) -> Tensor:
    """What the decoder's next step will make of the logits before it selects. No slot changes."""
    edited = torch.empty(logits.shape, dtype=torch.float32, device=logits.device).copy_(logits)
    for layer in decoder.layers:
        if layer.stage <= Stage.EARLY_FILTER:
            layer.forward(edited, slots)
    return edited


def log_probs(logits: Tensor, probs: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """The logarithm of `probs`, finite for every token that was kept."""
    # A dynamic temperature that comes last is not known here, so its highest stands for it.
    late = [p.temperature + p.dynatemp_range if p.temperature_last else 0 for p in params]
    if any(late):
        logits = logits / logits.new_tensor([[each or 1] for each in late])
    most, best = probs.max(1, keepdim=True)
    tail = logits - logits.gather(1, best) + most.log()
    tail.masked_fill_(~kept(logits, probs, params), -math.inf)
    return torch.where(probs > _TINY, probs.log(), tail)
