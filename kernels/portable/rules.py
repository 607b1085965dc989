"""Rules in torch that several layers, or layers and operators, share."""

import math
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.portable.draw import make_certain_
from decoding.kernels.portable.masses import ONE as ONE
from decoding.kernels.portable.masses import Cdf as Cdf
from decoding.kernels.portable.masses import as_share as as_share
from decoding.kernels.portable.masses import by_cell as by_cell
from decoding.kernels.portable.masses import log_probs_at as log_probs_at
from decoding.kernels.portable.masses import part as part
from decoding.kernels.portable.masses import total as total
from decoding.kernels.portable.random import ONCE as ONCE
from decoding.kernels.portable.random import shares as shares
from decoding.kernels.protocol import SHIFT_FROM
from decoding.kernels.rows import may, on_host


def rows_at_once(like: Tensor, width: int) -> int:
    """On the CPU, as many as stay in the cache. Elsewhere, as keep the temporaries to a few GB."""
    return max((1 << 21 if like.is_cpu else 1 << 26) // width, 1)


def mask_(logits: Tensor, banned: Tensor) -> None:
    """Ban tokens in place. A NaN stays, so that its row still fails."""
    logits.masked_fill_(banned & ~logits.isnan(), -math.inf)


def ceilings(banned: Tensor) -> Tensor:
    """float32: -inf where a token is banned, and else inf."""
    return torch.full_like(banned, math.inf, dtype=torch.float32).masked_fill_(banned, -math.inf)


def ban_(logits: Tensor, ids: Tensor, banned: Tensor) -> None:
    """`mask_` for those of `ids` `[n, m]`, which may repeat, that are `banned`."""
    logits.scatter_reduce_(1, ids, ceilings(banned), "amin")


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """Ban the tokens whose bit is 0, and those beyond the mask's width."""
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    banned = (bitmask[:, :, None] >> shifts & 1 == 0).flatten(1)
    mask_(logits, torch.nn.functional.pad(banned, (0, logits.shape[1] - banned.shape[1]), value=1))


def repeat_penalty(z: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(z < 0, z * penalty, z / penalty)


def divide_(logits: Tensor, temperature: Tensor) -> None:
    """Divide rows by temperatures `[n, 1]`, shifting those whose quotients would lose precision.

    A temperature of 0 counts as 1.
    """
    top = logits.amax(1, keepdim=True)
    if not on_host(top) or not all(
        abs(best) < SHIFT_FROM * divisor
        for (best,), (divisor,) in zip(top.tolist(), temperature.tolist(), strict=True)
    ):
        # Beside a +inf, which wins, no other logit may become one.
        temperature = temperature.masked_fill((top == math.inf) | (temperature == 0), 1)
        shifted = (temperature != 1) & (top.abs() > SHIFT_FROM * temperature)
        logits -= top.mul_(shifted).nan_to_num_(0, 0, 0)
    logits /= temperature


def keep_min_p(logits: Tensor, min_p: Tensor) -> None:
    """Mask the tokens whose probability is below `min_p` `[n, 1]` times the best one's."""
    floor = logits.amax(1, keepdim=True) + min_p.to(logits.dtype).log()
    logits.masked_fill_(logits < floor, -math.inf)


class Softmax:
    """Each row's distribution, with sums that do not depend on their order."""

    def __init__(self, logits: Tensor) -> None:
        self.levels = logits - logits.amax(1, keepdim=True)
        self.weights = self.levels.exp().mul_(ONE)
        """Of which the best token's is `ONE`."""
        self.masses = self.weights.long()
        self.mass = self.masses.sum(1, keepdim=True)

    def mean_level(self) -> Tensor:
        """`[n, 1]`: the expected level."""
        terms = (self.weights * self.levels).nan_to_num_(0)
        return terms.long().sum(1, keepdim=True).float() / self.mass

    def entropy(self) -> Tensor:
        """`[n, 1]`, in nats."""
        return ((self.mass - ONE).float() / ONE).log1p_().sub_(self.mean_level())


def entropy_of(logits: Tensor) -> Tensor:
    """`[n, 1]`, in nats. A +inf takes all the mass."""
    return Softmax(logits).entropy().masked_fill_(logits.amax(1, keepdim=True) == math.inf, 0)


def is_greedy(temperature: Any, top_k: Any, top_p: Any) -> Any:
    """For numbers or tensors: whether the best token is taken."""
    return (temperature == 0) | ((top_p == 0) & (top_k <= 0))


def has_top_k(top_k: Any, vocab_size: int) -> Any:
    """For a number or a tensor: whether this k removes any token."""
    return (top_k > 0) & (top_k < vocab_size)


def log_softmax_(z: Tensor) -> None:
    """In a row with +inf the lowest such id takes all, and a row of -inf stays as it is."""
    top = z.amax(1, keepdim=True)
    if may(infinite := top == math.inf):
        make_certain_(z, infinite, z.argmax(1, keepdim=True))
    z -= top.masked_fill(top.isinf(), 0)
    z -= z.exp().sum(1, keepdim=True).clamp_(min=1).log_()


def length_score(sums: Tensor, n: int, length_penalty: Tensor) -> Tensor:
    """The scores of beams of n generated tokens."""
    return torch.where(sums == 0, 0, sums / n**length_penalty)
