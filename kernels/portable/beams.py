"""Beam search in torch: the counterpart of beam_search.cu, with the same state in the slots."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.portable.backend import TorchBackend
from decoding.kernels.portable.draw import make_certain, ranked, row_numbers, take
from decoding.kernels.storage import Views
from decoding.result import FinishReason


def log_softmax_(z: Tensor) -> None:
    """In a row with +inf the lowest such id takes all, and a row of -inf stays as it is."""
    top = z.amax(1, keepdim=True)
    if len(rows := row_numbers(top[:, 0] == math.inf)):
        make_certain(z, rows, z[rows].argmax(1))
    z -= top.masked_fill(top.isinf(), 0)
    z -= z.exp().sum(1, keepdim=True).clamp_(min=1).log_()


def length_score(sums: Tensor, n: int, length_penalty: Tensor) -> Tensor:
    """The scores of sequences of n generated tokens."""
    return torch.where(sums == 0, 0, sums / n**length_penalty)


class Moves(NamedTuple):
    """What each row of a batch does next. Rows that add no token have the token -1."""

    parents: Tensor
    tokens: Tensor
    log_probs: Tensor
    sums: Tensor


class _Offers(NamedTuple):
    """Tokens that beams offer, and what would follow from each."""

    tokens: Tensor
    log_probs: Tensor
    reasons: Tensor


class TorchBeams:
    """Chooses the next beams, and keeps the finished sequences."""

    def __init__(self, backend: TorchBackend, state: Views) -> None:
        self._backend, self._storage, self._state = backend, backend.storage, state

    def select(self, z: Tensor, slots: Tensor) -> Moves:
        """Decide a step from edited log-probs. `slots` holds the spare one for all but beams."""
        core, state = self._storage.core, self._state
        parents, sums = torch.arange(len(slots), device=z.device), core.cum_log_prob[slots]
        moves = Moves(parents, torch.full_like(slots, -1), torch.zeros_like(sums), sums)
        running = self._storage.running(slots)
        if not len(rows := row_numbers(running)):
            return moves
        healthy = running & ((z.amax(1) < math.inf) | (sums == -math.inf))
        offers = self._offers(take(z, rows), slots[rows])
        outcomes = torch.full_like(core.finish[slots], FinishReason.ERROR)
        for first, row in enumerate(rows.tolist()):
            width = int(state.width[slots[row]])
            group = slice(row, row + width)
            if self._is_whole(slots[group], width) and healthy[group].all():
                outcomes[group] = self._search(
                    slots[group],
                    _Offers(*(part[first : first + width] for part in offers)),
                    Moves(*(part[group] for part in moves)),
                )
        core.finish[slots[rows]] = outcomes[rows]
        return moves

    def _is_whole(self, slots: Tensor, width: int) -> bool:
        """Whether these are the beams of one request, in order and in step."""
        requests, lengths = self._state.request[slots], self._storage.core.length[slots]
        return self._state.place[slots].tolist() == list(range(width)) and bool(
            ((requests == requests[0]) & (lengths == lengths[0])).all()
        )

    def _offers(self, z: Tensor, slots: Tensor) -> _Offers:
        storage = self._storage
        log_probs, tokens = ranked(z, min(int(self._state.num_offers[slots].max()), z.shape[1]))
        ends, reasons = storage.core.length[slots], []
        for column in tokens.T:
            storage.tokens[slots, ends] = column.int()
            reasons.append(self._backend._finish_reasons(slots, ends[:, None] + 1))
        return _Offers(tokens, log_probs, torch.cat(reasons, 1))

    def _search(self, slots: Tensor, offers: _Offers, moves: Moves) -> int:
        """One request's step. Fills in `moves` if it goes on, and returns its finish reason."""
        state, width = self._state, len(slots)
        by_rank = state.rank[slots].argsort()
        tokens, log_probs, reasons = (part[by_rank].flatten() for part in offers)
        parents = by_rank.repeat_interleave(offers.tokens.shape[1])
        sums = moves.sums[parents] + log_probs
        bonus = state.diversity_rate[slots[0]] * state.rank[slots][parents]
        order = (sums + bonus).argsort(descending=True, stable=True)
        order = order[sums[order] > -math.inf]
        for i in order[:width][reasons[order[:width]] > 0].tolist():
            self._keep(slots, int(slots[parents[i]]), int(tokens[i]), sums[i], int(reasons[i]))
        chosen = order[reasons[order] == 0][:width]
        if reason := self._judge(slots, sums[chosen]):
            return reason
        # Ranks without a candidate become idle copies of the best.
        new_ranks = _assign_slots(parents[chosen].tolist(), width).to(slots.device)
        idle = new_ranks >= len(chosen)
        chosen = chosen[new_ranks * ~idle]
        state.rank[slots] = new_ranks.int()
        moves.parents.copy_(moves.parents[parents[chosen]])
        moves.tokens.copy_(tokens[chosen])
        moves.log_probs.copy_(log_probs[chosen].masked_fill(idle, -math.inf))
        moves.sums.copy_(sums[chosen].masked_fill(idle, -math.inf))
        return FinishReason.NONE

    def _keep(self, slots: Tensor, parent: int, token: int, total: Tensor, reason: int) -> None:
        """Keep a sequence that finishes, if it beats the worst of those kept so far."""
        state, core = self._state, self._storage.core
        start, end = int(core.prompt_length[parent]), int(core.length[parent])
        score = length_score(total, end - start + 1, state.length_penalty[parent])
        empty = slots[state.finished_length[slots] == 0]
        slot = int(empty[0] if len(empty) else slots[state.finished_score[slots].argmin()])
        if len(empty) or score > state.finished_score[slot]:
            state.finished_score[slot], state.finished_sum[slot] = score, total
            state.finished_length[slot], state.finished_reason[slot] = end - start + 1, reason
            state.finished_tokens[slot, : end - start] = self._storage.tokens[parent, start:end]
            state.finished_tokens[slot, end - start] = token

    def _judge(self, slots: Tensor, sums: Tensor) -> int:
        """Why the search ends, if it does, given the sums of the beams that would go on."""
        state, storage, first = self._state, self._storage, slots[0]
        finished = slots[state.finished_length[slots] > 0]
        if len(sums) and len(finished) < len(slots):
            return FinishReason.NONE
        if not len(finished):
            return FinishReason.ERROR
        if len(sums) and not state.stops_when_full[first]:
            room = storage.capacity.max_seq_len - int(storage.core.prompt_length[first])
            n = min(int(state.horizon[first]), room) or int(storage.generated(first)) + 1
            best_possible = length_score(sums.max(), n, state.length_penalty[first])
            if best_possible > state.finished_score[finished].min():
                return FinishReason.NONE
        return int(state.finished_reason[finished[state.finished_score[finished].argmax()]])


def _assign_slots(parents: list[int], width: int) -> Tensor:
    """The rank that each slot gets. A beam's best child stays in its slot."""
    new_ranks = {parent: rank for rank, parent in reversed(list(enumerate(parents)))}
    others = iter(sorted(set(range(width)) - set(new_ranks.values())))
    return torch.tensor([new_ranks[p] if p in new_ranks else next(others) for p in range(width)])
