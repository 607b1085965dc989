"""Beam search in torch: the counterpart of beam_search.cu, with the same state in the slots.

Unlike the rest of the torch back end, it reads the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.interfaces import BeamLayers
from decoding.kernels.portable.ranking import best_ids
from decoding.kernels.portable.rules import length_score
from decoding.kernels.portable.sequences import TorchSequences
from decoding.kernels.protocol import Changing, EditInPlace, Step
from decoding.kernels.storage import Views
from decoding.result import DecodeResult, Fault, FinishReason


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


class _Selection:
    """Chooses the next beams, and keeps the finished sequences."""

    def __init__(self, sequences: TorchSequences, state: Views) -> None:
        self._sequences, self._storage, self._state = sequences, sequences.storage, state

    def select(self, z: Tensor, slots: Tensor) -> Moves:
        """Decide a step from edited log-probs. `slots` holds the spare one for all but beams."""
        core, state = self._storage.core, self._state
        parents, sums = torch.arange(len(slots), device=z.device), core.cum_log_prob[slots]
        moves = Moves(parents, torch.full_like(slots, -1), torch.zeros_like(sums), sums)
        running = self._storage.running(slots)
        if not len(rows := running.nonzero()[:, 0]):
            return moves
        healthy = running & ((z.amax(1) < math.inf) | (sums == -math.inf))
        offers = self._offers(z if len(rows) == len(z) else z[rows], slots[rows])
        outcomes = torch.full_like(core.finish[slots], FinishReason.ERROR)
        faults = torch.where(healthy, int(Fault.SPLIT_SEARCH), int(Fault.NAN_LOGITS)).byte()
        for first, row in enumerate(rows.tolist()):
            width = int(state.width[slots[row]])
            group = slice(row, row + width)
            if self._is_whole(slots[group], width) and healthy[group].all():
                faults[group] = Fault.NO_TOKEN_LEFT  # the one way in which `_search` fails
                outcomes[group] = self._search(
                    slots[group],
                    _Offers(*(part[first : first + width] for part in offers)),
                    Moves(*(part[group] for part in moves)),
                )
        core.finish[slots[rows]], core.fault[slots[rows]] = outcomes[rows], faults[rows]
        return moves

    def _is_whole(self, slots: Tensor, width: int) -> bool:
        """Whether these are the beams of one request, in order and in step."""
        requests, lengths = self._state.request[slots], self._storage.core.length[slots]
        return self._state.place[slots].tolist() == list(range(width)) and bool(
            ((requests == requests[0]) & (lengths == lengths[0])).all()
        )

    def _offers(self, z: Tensor, slots: Tensor) -> _Offers:
        storage = self._storage
        tokens = best_ids(z, min(int(self._state.num_offers[slots].max()), z.shape[1]))
        log_probs = z.gather(1, tokens)
        if (again := self._state.renormalizes[slots, None] > 0).any():
            log_probs = log_probs - z.logsumexp(1, keepdim=True).nan_to_num(0, 0, 0) * again
        ends, reasons = storage.core.length[slots], []
        for column in tokens.T:
            storage.tokens[slots, ends] = column.int()
            reasons.append(self._sequences.finish_reasons(slots, ends[:, None] + 1))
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
            n = min(int(state.horizon[first]), room) or int(storage.generated(slots[:1])) + 1
            best_possible = length_score(sums.max(), n, state.length_penalty[first])
            if best_possible > state.finished_score[finished].min():
                return FinishReason.NONE
        return int(state.finished_reason[finished[state.finished_score[finished].argmax()]])


def _assign_slots(parents: list[int], width: int) -> Tensor:
    """The rank that each slot gets. A beam's best child stays in its slot."""
    new_ranks = {parent: rank for rank, parent in reversed(list(enumerate(parents)))}
    others = iter(sorted(set(range(width)) - set(new_ranks.values())))
    return torch.tensor([new_ranks[p] if p in new_ranks else next(others) for p in range(width)])


class TorchBeams:
    """A beam step."""

    def __init__(self, sequences: TorchSequences) -> None:
        self._sequences, self._storage = sequences, sequences.storage

    def set_aside(self, step: Step[DecodeResult], beams: BeamLayers, fused: bool) -> Tensor:
        if not self._storage.seen.knows():
            raise ValueError(
                "on the torch back end, a step cannot be captured in a graph if max_beam_width > 1"
            )
        return self._storage.only(step.slots, beams.search, users=False)

    def step(
        self,
        step: Step[DecodeResult],
        beams: BeamLayers,
        edit: EditInPlace | None,
        changing: Changing,
    ) -> None:
        storage, result = self._storage, step.result
        assert edit and result.parents is not None
        slots = storage.only(step.slots, beams.search)
        step = step.but(slots=slots).on_a_copy(storage.capacity.vocab_size)
        edit(step)
        index, mine = storage.index(slots), slots >= 0
        moves = _Selection(self._sequences, beams.state).select(step.logits, index)
        if (moving := moves.tokens >= 0).any():
            self._move(index[moving], index[moves.parents[moving]], moves.tokens[moving], changing)
            storage.core.cum_log_prob[index[moving]] = moves.sums[moving]
        for name, values in storage.outcome(slots[mine])._asdict().items():
            getattr(result, name)[mine] = values.to(getattr(result, name).dtype)
        result.num_tokens[mine] = moving[mine].int()
        result.log_probs[mine] = moves.log_probs[mine]
        result.parents.copy_(moves.parents)

    def _move(self, slots: Tensor, parents: Tensor, tokens: Tensor, changing: Changing) -> None:
        """Rewind each beam to where it parts from its parent, and append the rest and a token."""
        storage, core = self._storage, self._storage.core
        lengths = core.length[slots, None].long()
        steps = torch.arange(int(lengths.max()) + 1, device=slots.device)
        sequences = storage.tokens[parents, : len(steps)].long()
        differ = (sequences != storage.tokens[slots, : len(steps)]) | (steps >= lengths)
        common = (differ & (steps >= core.prompt_length[slots, None])).byte().argmax(1, True)
        sequences.scatter_(1, lengths, tokens[:, None])
        counts = (lengths - common)[:, 0]
        positions = common + steps[: int(counts.max()) + 1]
        rest = sequences.gather(1, positions.minimum(lengths)).masked_fill_(positions > lengths, -1)
        if (parted := counts > 0).any():
            with changing(slots[parted], rest.shape[1] - 1, taken_back=True):
                self._sequences.rewind(slots[parted], counts[parted])
        with changing(slots, rest.shape[1]):
            self._sequences.append(slots, rest)
