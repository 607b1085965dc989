"""The verification of drafts in torch: the counterpart of residual.cuh, with the same draws."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.portable.backend import TorchBackend
from decoding.kernels.portable.draw import weights
from decoding.kernels.protocol import Part, Plan
from decoding.kernels.storage import Storage
from decoding.philox import Purpose, uniforms

RESIDUAL_ATTEMPTS = 128
"""How many tokens are tried, the draft included, before the residual is summed."""


class Drafts(NamedTuple):
    """Checked drafts, on the device."""

    ids: Tensor  # int32 or int64 [B, K], contiguous
    probs: Tensor | None  # float32 [B, K, >= V]
    parents: Tensor | None  # int32 or int64 [B, K]; None for a chain
    max_depth: int

    def children(self, rows: Tensor, nodes: Tensor, tokens: Tensor) -> Tensor:
        """For each of these rows, the first draft that follows its node and is its token, or -1."""
        chain = torch.arange(self.ids.shape[1], device=rows.device) - 1
        parents = chain if self.parents is None else self.parents[rows]
        matches = (self.ids[rows] == tokens[:, None]) & (parents == nodes[:, None] - 1)
        return torch.where(matches.any(1), matches.byte().argmax(1), -1)


def _find(cdf: Tensor, u: float) -> int:
    return int(torch.searchsorted(cdf, u * cdf[-1], right=True))


def accept_or_resample(weight: Tensor, draft: int, q: Tensor, seed: int, position: int) -> int:
    """The draft, or a token from what `weight` exceeds `q` by."""
    cdf = weight.cumsum(0, dtype=torch.float64)
    mass = float(cdf[-1])

    def rival(token: int) -> float:
        return max(0.0, float(q[token])) * mass  # a NaN counts as 0

    if 0 <= draft < len(weight):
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


class RejectionSampler(TorchBackend):
    """Draws by rejection, for running slots that each have a draft (or -1) and its q (or None)."""

    def __init__(
        self, storage: Storage, layers: Sequence[Part], drafts: Sequence[tuple[int, Tensor | None]]
    ) -> None:
        super().__init__(storage, layers)
        self._drafts = drafts

    def choose(self, layers: int, z: Tensor, slots: Tensor, plan: Plan) -> Tensor:
        plan.needs_final = torch.ones_like(plan.needs_final)
        tokens = super().choose(layers, z, slots, plan)
        nothing = z.new_zeros(1).expand(z.shape[1])
        for row, (draft, q) in enumerate(self._drafts):
            if tokens[row] >= 0:
                weight, stream = weights(z[row, None])[0], (plan.seeds[row], plan.positions[row])
                tokens[row] = accept_or_resample(
                    weight, draft, nothing if q is None else q, *stream
                )
        return tokens
