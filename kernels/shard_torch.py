"""The step on a vocabulary shard in torch: the counterpart of shard.cu.

The ranks' slots are alike, so all ranks find on the host which rows take part in an exchange.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from decoding.kernels import shard_torch_search as search
from decoding.kernels.cuda.exchanges import MAX_SHARD_CANDIDATES, Needs, Ranks, owned_ids
from decoding.kernels.portable.backend import TorchBackend
from decoding.kernels.portable.draw import ranked, row_numbers
from decoding.kernels.protocol import (
    ATTEMPTS,
    REJECT_FROM,
    DrawOptions,
    LogprobsMode,
    Part,
    Plan,
    Stage,
)
from decoding.kernels.shard_torch_search import Cut, gather
from decoding.kernels.storage import Storage, Views
from decoding.philox import Purpose, uniforms
from decoding.result import DecodeResult


def _best(values: Tensor, count: int, first: int) -> tuple[Tensor, Tensor]:
    """The values and global ids of a shard's best `count` tokens, or of all if it has fewer."""
    if not count:
        return values[:, :0], values[:, :0].int()
    values, columns = ranked(values, min(count, values.shape[1]))
    return values, columns.int() + first


def _invert(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The column at which each row's weights pass each of its `shares`, and the share of that."""
    cdf = weights.cumsum(1)
    total = cdf[:, -1:].contiguous()
    columns = torch.searchsorted(cdf, shares * total, right=True)
    columns = columns.minimum(torch.searchsorted(cdf, total))
    weight = weights.gather(1, columns)
    return columns, (shares * total - (cdf.gather(1, columns) - weight)) / weight


def _random(plan: Plan, device: torch.device) -> Tensor:
    """`[n, ATTEMPTS + 1, 2]`: the numbers of the rejection attempts, and of the last draw."""
    draws = [*((Purpose.TOP_P_ATTEMPT, n) for n in range(ATTEMPTS)), (Purpose.DRAW, 0)]
    numbers = [
        [uniforms(seed, position, *draw) for draw in draws]
        for seed, position in zip(plan.seeds, plan.positions, strict=True)
    ]
    return torch.tensor(numbers, dtype=torch.float64, device=device)


class TorchShard(TorchBackend):
    """One rank's side of a step. Levels are float64 logits after the temperature, the best 0."""

    def __init__(self, storage: Storage, layers: Sequence[Part], ranks: Ranks) -> None:
        super().__init__(storage, layers)
        capacity, self._ranks = storage.capacity, ranks
        self._ids = owned_ids(ranks, capacity.vocab_size, capacity.vocab_size_padded)
        self._width = capacity.vocab_size_padded // ranks.size
        self._temperature = Views(storage, storage.layout.sections["temperature"]).temperature
        self._bitmask: Tensor | None = None
        self._rounds = 0

    def warmup(self, dtype: torch.dtype, draws: bool = True, edits: bool = False) -> None:
        """There is nothing to compile."""

    def step(
        self,
        layers: int,
        needs: Needs,
        logits: Tensor,
        slots: Tensor,
        bitmask: Tensor | None,
        result: DecodeResult,
    ) -> None:
        """Draw from this rank's columns and the others', fill `result` and advance the slots."""
        self._bitmask, self._rounds = bitmask, needs.rounds(logits.dtype)
        with torch.inference_mode():
            self.draw(DrawOptions(layers), logits[:, : len(self._ids)], slots, result)

    def _bits(self, *stages: Stage) -> int:
        return sum(layer._bit for layer in self._layers if layer.stage in stages)

    def _edit(self, layers: int, z: Tensor, slots: Tensor, bitmask: Tensor | None) -> None:
        """Apply the editing layers, which see whole rows with -inf in other ranks' columns."""
        layers &= self._bits(Stage.PENALTY, Stage.EDIT, Stage.MASK)
        rows, ids = row_numbers(self.storage.using(slots, layers)), self._ids
        if len(rows) and ids:
            whole = pad(z[rows], (ids.start, self._vocab - ids.stop), value=-math.inf)
            self._apply(layers, whole, slots[rows], None if bitmask is None else bitmask[rows])
            z[rows] = whole[:, ids.start : ids.stop]

    def _levels(self, values: Tensor, top: Tensor, slots: Tensor) -> Tensor:
        temperature = self._temperature[slots, None]
        return (values.double() - top) / torch.where(temperature > 0, temperature, 1)

    def _filter(self, stage: Stage, levels: Tensor, slots: Tensor) -> Tensor:
        """Apply min-p. A further column stands for the best token, wherever that is."""
        levels = pad(levels, (0, 1))
        self._apply(self._bits(stage), levels, slots)
        return levels[:, :-1]

    def _draw_rows(
        self,
        layers: int,
        z: Tensor,
        reference: Tensor,
        slots: Tensor,
        rows: Tensor,
        result: DecodeResult,
    ) -> None:
        self._edit(layers, z, slots, None if self._bitmask is None else self._bitmask[rows])
        spare = 0, self._width - z.shape[1]
        z, reference = pad(z, spare, value=-math.inf), pad(reference, spare, value=-math.inf)
        top_k, local_top = self.plan(layers, slots).top_k, z.amax(1, keepdim=True)
        z.masked_fill_(local_top.isnan(), -math.inf)
        small, large = (top_k > 0) & (top_k <= MAX_SHARD_CANDIDATES), top_k > MAX_SHARD_CANDIDATES
        best = _best(z, max(int((top_k * small).max()), 1), self._ids.start)
        counts = search.first_counts(z[large])
        tops, values, ids, counts = gather(self._ranks, local_top, *best, counts)
        top = tops.amax(1)

        tokens = torch.full_like(rows, -1)
        final = torch.full_like(z, -math.inf, dtype=torch.float64)  # the levels of the draw
        listed = (top[:, 0] > -math.inf) & (small | (top[:, 0] == math.inf))
        if listed.any():
            merged = values[listed].flatten(1), ids[listed].flatten(1).long()
            tokens[listed], final[listed] = self._draw_merged(layers, *merged, slots[listed])
        attempts = torch.where(tokens // self._width == self._ranks.rank, 0, ATTEMPTS + 1)
        if (rest := top[:, 0].isfinite() & ~small).any():
            drawn = self._draw_cut(layers, z[rest], top[rest], slots[rest], counts[rest[large]])
            attempts[rest], tokens[rest], final[rest] = drawn

        scored = row_numbers((listed | rest) & (self._core.logprobs[slots] >= 0))
        if rest.any() or len(scored):
            mode = self._core.logprobs_mode[slots[scored], None]
            processed = self._levels(z[scored], top[scored].nan_to_num(posinf=0), slots[scored])
            shown = torch.where(mode == LogprobsMode.RAW, reference[scored], processed)
            shown = torch.where(mode == LogprobsMode.SAMPLED, final[scored], shown)
            tokens, log_probs = self._pick(attempts, tokens, shown, scored, slots, rows, result)
        drew = tokens >= 0
        result.num_tokens[rows] = drew.int()
        self._extend(slots, tokens[:, None], drew.long(), ~drew)
        if len(scored):
            self._core.cum_log_prob[slots[scored]] += log_probs

    def _draw_merged(
        self, layers: int, values: Tensor, ids: Tensor, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Draw from the ranks' best tokens. Also returns this rank's levels of the draw."""
        ids, order = ids.sort()
        values = values.gather(1, order)
        self._apply(self._bits(Stage.TEMPERATURE, Stage.EARLY_FILTER), values, slots)
        columns = self.choose(layers, values, slots, self.plan(layers, slots, wants_probs=True))
        mine = ids // self._width == self._ranks.rank
        final = values.new_full((len(ids), self._width), -math.inf, dtype=torch.float64)
        final[mine.nonzero()[:, 0], ids[mine] - self._ids.start] = values[mine].double()
        return ids.gather(1, columns[:, None])[:, 0], final

    def _draw_cut(
        self, layers: int, z: Tensor, top: Tensor, slots: Tensor, first_counts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's first draw that falls to this rank and counts, its token, and the levels."""
        plan, ranks = self.plan(layers, slots), self._ranks
        levels = self._filter(Stage.EARLY_FILTER, self._levels(z, top, slots), slots)
        z, weights = z.masked_fill(levels == -math.inf, -math.inf), levels.exp()

        def level(values: Tensor) -> Tensor:
            return self._levels(values, top, slots)

        cut = search.cut_top_k(ranks, z, plan, first_counts.sum(1), self._rounds)
        cut = search.cut_top_p(ranks, z, weights, plan, cut, top, level, self._rounds)
        final, uncut, masses = self._share(z, levels, weights, cut, level(cut.value), slots)

        u = _random(plan, z.device)
        owners, shares = _invert(uncut, u[:, :-1, 0])
        columns = _invert(weights, shares.nan_to_num())[0]
        tries = (plan.top_k == 0) & ~plan.late & (plan.top_p < 1) & (plan.top_p >= REJECT_FROM)
        kept = u[:, :-1, 1] * weights.gather(1, columns) < final.gather(1, columns).exp()
        owner, share = _invert(masses, u[:, -1:, 0])
        columns = torch.cat((columns, _invert(final.exp(), share)[0]), 1)
        counts = torch.cat((tries[:, None] & kept & (owners == ranks.rank), owner == ranks.rank), 1)
        attempts = pad(counts, (0, 1), value=True).byte().argmax(1, keepdim=True)
        tokens = columns.gather(1, attempts.clamp(max=ATTEMPTS)) + self._ids.start
        return attempts[:, 0], tokens[:, 0], final

    def _share(
        self, z: Tensor, levels: Tensor, weights: Tensor, cut: Cut, tie: Tensor, slots: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's levels of the draw, and every rank's mass before the cut and after it."""
        last = torch.where(cut.clipped > 0, cut.clipped.log(), tie)
        levels = torch.cat((levels.masked_fill(z <= cut.value, -math.inf), tie, last), 1)
        above, tie, last = self._filter(Stage.LATE_FILTER, levels, slots).split(
            [self._width, 1, 1], 1
        )
        tied = (z == cut.value) & (cut.ties > 0)
        uncut, masses, ties = gather(self._ranks, weights.sum(1), above.exp().sum(1), tied.sum(1))
        # The ties that are kept go to the lowest ranks, which have the lowest ids.
        left = cut.ties.minimum(ties.sum(1, keepdim=True)) - (ties.cumsum(1) - ties)
        has_last = (left > 0) & (left <= ties)
        masses += (left.clamp(min=0).minimum(ties) - has_last.long()) * tie.exp()
        masses += has_last * last.exp()
        place, left = tied.cumsum(1), left[:, self._ranks.rank, None]
        final = torch.where(tied & (place <= left), torch.where(place == left, last, tie), above)
        return final, uncut, masses

    def _pick(
        self,
        attempts: Tensor,
        tokens: Tensor,
        shown: Tensor,
        scored: Tensor,
        slots: Tensor,
        rows: Tensor,
        result: DecodeResult,
    ) -> tuple[Tensor, Tensor]:
        """The tokens, and the log-probs of the `scored` rows, whose logits here are `shown`."""
        wanted = self._core.logprobs[slots[scored], None]
        width = int(wanted.max()) if len(scored) else 0
        columns = (tokens[scored, None] - self._ids.start).clamp(0, self._width - 1)
        best = _best(shown, max(width, 1), self._ids.start)
        log_mass = (shown - best[0][:, :1]).nan_to_num(nan=-math.inf).logsumexp(1)
        attempts, tokens, chosen, log_mass, values, ids = gather(
            self._ranks, attempts.int(), tokens.int(), shown.gather(1, columns), log_mass, *best
        )
        first, owner = attempts.min(1, keepdim=True)
        tokens = torch.where(first <= ATTEMPTS, tokens.gather(1, owner), -1)[:, 0].long()

        tops = values[:, :, 0]
        top = tops.amax(1, keepdim=True)
        values, order = values.flatten(1).sort(descending=True, stable=True)
        ids = torch.cat((tokens[scored, None], ids.flatten(1).gather(1, order)), 1)
        values = torch.cat((chosen[:, :, 0].gather(1, owner[scored]), values), 1)
        log_probs = values - top - (log_mass + (tops - top)).logsumexp(1, keepdim=True)
        certain = torch.where(ids == ids[:, 1:2], 0, -math.inf)  # the lowest id with +inf
        log_probs = torch.where(top == math.inf, certain, log_probs)[:, : width + 1].float()
        log_probs.masked_fill_(
            torch.arange(log_probs.shape[1], device=ids.device) > wanted, -math.inf
        )
        ids = ids[:, : width + 1].masked_fill(log_probs == -math.inf, -1)
        rows, width = rows[scored], ids.shape[1] - 1
        result.log_probs[rows] = log_probs[:, 0]
        result.top_ids[rows, :width] = ids[:, 1:]
        result.top_log_probs[rows, :width] = log_probs[:, 1:]
        return tokens, log_probs[:, 0]
