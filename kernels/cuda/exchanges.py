"""What the ranks that share a vocabulary exchange in a step.

1. Summaries: each rank's maximum, mass and best few tokens. They settle greedy rows and a small k.
2. Counts, for a larger k, and then masses, for top-p: histograms that find the value at the cut,
   one byte in each round. The first round of counts travels in the summaries.
3. Kept masses: each rank's mass above the cut and its number of ties at it.
4. Picks: the token, from the rank to which the draw falls, and what log-probs need.
"""

from enum import IntEnum
from typing import NamedTuple

import torch

from decoding.kernels.interfaces import Ranks

MAX_RANKS = 64
RADIX = 256
MAX_SHARD_CANDIDATES = 128
"""Up to this k, a summary holds tokens. They take as much room as a histogram of counts."""
NUCLEUS_CANDIDATES = 32


class Exchange(IntEnum):
    SUMMARIES = 0
    COUNTS = 1
    MASSES = 2
    KEPT_MASSES = 3
    PICKS = 4
    COMMIT = 5  # none: the step ends


class Needs(NamedTuple):
    """What some requests need of a step. Those of several requests join by their maxima."""

    num_top: int = 0  # tokens in a summary
    large_k: bool = False
    searches_p: bool = False
    kept_masses: bool = False
    picks: bool = False
    reported: int = 0  # tokens in a pick
    edits: bool = False  # values may need all 32 bits

    @classmethod
    def everything(cls, max_logprobs: int) -> "Needs":
        return cls(MAX_SHARD_CANDIDATES, True, True, True, True, max_logprobs, True)

    def rounds(self, dtype: torch.dtype) -> int:
        """The bytes of a float32 that tell any two values apart: see `empty_bits` in CUDA."""
        return 4 if self.edits else {torch.bfloat16: 2, torch.float16: 3}.get(dtype, 4)

    def exchanges(self, dtype: torch.dtype) -> list[Exchange]:
        rounds = self.rounds(dtype)
        order = [Exchange.SUMMARIES]
        if self.large_k:
            order += [Exchange.COUNTS] * (rounds - 1)
        if self.searches_p:
            order += [Exchange.MASSES] * rounds
        if self.kept_masses:
            order.append(Exchange.KEPT_MASSES)
        if self.picks:
            order.append(Exchange.PICKS)
        return order


def owned_ids(ranks: Ranks, vocab_size: int, vocab_size_padded: int) -> range:
    """The tokens among this rank's columns. There are none if all of those are padding."""
    width = vocab_size_padded // ranks.size
    first = ranks.rank * width
    return range(first, max(min(first + width, vocab_size), first))
