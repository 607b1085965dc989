"""Beam search."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.cuda.backend import CudaBackend
from decoding.kernels.cuda.beams import CudaBeams
from decoding.kernels.portable.backend import TorchBackend
from decoding.kernels.portable.beams import Moves, TorchBeams, length_score, log_softmax_
from decoding.kernels.protocol import DrawOptions, Stage
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Tables, Values
from decoding.layers.beam_search.groups import BeamGroups
from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots, TokenLists
from decoding.layers.lineup import default_layers
from decoding.layers.token_bitmask import TokenBitmaskLayer
from decoding.params import INT32_MAX, SamplingParams
from decoding.result import Beam, DecodeResult, FinishReason

MAX_CANDIDATES = 512  # `kMaxCandidates`
_EDITING = Stage.PENALTY, Stage.EDIT, Stage.MASK


def refuse_beams(params: SamplingParams | Sequence[SamplingParams], capacity: Capacity) -> None:
    """Refuse the requests that are wider than `max_beam_width`."""
    for each in params if isinstance(params, Sequence) else [params]:
        if isinstance(each, SamplingParams) and (width := each.beam_width) > 1:
            capacity.require("max_beam_width", width, f"beam_width={width}")


class BeamLogProbsLayer(BaseSamplingLayer):
    """Turns a beam's logits into log-probs, before any other layer edits them."""

    stage = Stage.PENALTY
    fields = {"top": torch.float32, "log_mass": torch.float32, "winner": torch.int32}
    _source = "beam_log_probs.cuh"

    def pack(self, params: SamplingParams) -> Values:
        return {} if params.beam_width > 1 else None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        log_softmax_(logits)


class BeamSearchLayer(BaseSamplingLayer):
    """Keeps a request's `beam_width` most likely sequences, one in each of its slots.

    Alone, it needs `max_beam_width`, and applies the biases, penalties, bans and stop criteria too.
    """

    stage = Stage.DRAW
    fields = {
        # The request.
        "width": torch.int32,
        "num_offers": torch.int32,  # among so many tokens, `width` do not finish a beam
        "length_penalty": torch.float32,
        "diversity_rate": torch.float32,
        "stops_when_full": torch.int32,
        "horizon": torch.int32,  # the length at which running beams are judged; 0 is their own
        "request": torch.int32,  # a number that the request's slots share
        # This slot's beam. It is idle while its sum of log-probs is -inf.
        "place": torch.int32,
        "rank": torch.int32,
        # One of the request's finished sequences, unless the length is 0.
        "finished_length": torch.int32,
        "finished_reason": torch.int32,
        "finished_score": torch.float32,
        "finished_sum": torch.float32,
        # What the kernels of a step tell each other.
        "offer_count": torch.int32,  # -1 if the row has failed
        "outcome": torch.int32,
        "parent": torch.int32,  # a place
        "parent_length": torch.int32,
        "token": torch.int32,
        "log_prob": torch.float32,
        "sum": torch.float32,
    }
    _source = "beam_search.cuh"

    def _lineup(self) -> Sequence[LayerFactory]:
        stages = *_EDITING, Stage.FINISH
        others = [x for x in default_layers(self.capacity) if getattr(x, "stage", None) in stages]
        return BeamLogProbsLayer, type(self), *others

    def tables(self) -> Tables:
        # Few distinct sizes, so few compiles.
        offers = 2 * (16 if self.capacity.max_beam_width <= 16 else 256)
        longest = 1 << (max(self.capacity.max_seq_len, 8192) - 1).bit_length()
        return {
            "offers": (torch.int32, offers),
            "offer_log_probs": (torch.float32, offers),
            "finished_tokens": (torch.int32, longest),
        }

    def pack(self, params: SamplingParams) -> Values:
        if (width := params.beam_width) == 1:
            if self._alone:
                raise ValueError("a BeamSearchLayer alone needs a beam_width of at least 2")
            return None
        if params.logprobs:
            raise ValueError(
                f"logprobs={params.logprobs} cannot go with beam_width={width}: a beam reports the "
                "log-prob of its own token only"
            )
        endings = len({*params.end_ids, *(word[-1] for word in params.stop_words)})
        if width + endings > MAX_CANDIDATES:
            raise ValueError(
                f"with beam_width={width}, end_ids and stop_words may end in at most "
                f"{MAX_CANDIDATES - width} different tokens, not {endings}"
            )
        looks_ahead = params.early_stopping == "never" and params.length_penalty > 0
        return {
            "width": width,
            "num_offers": width + endings,
            "length_penalty": params.length_penalty,
            "diversity_rate": params.beam_diversity_rate,
            "stops_when_full": params.early_stopping is True,
            "horizon": (params.max_tokens or INT32_MAX) if looks_ahead else 0,
        }

    @functools.cached_property
    def _groups(self) -> BeamGroups:
        return BeamGroups(self.capacity, self.device)

    @functools.cached_property
    def _beams(self) -> CudaBeams | TorchBeams:
        backend = self._slots.backend
        if isinstance(backend, CudaBackend):
            return CudaBeams(backend)
        assert isinstance(backend, TorchBackend)
        return TorchBeams(backend, self.state)

    def setup(
        self,
        batch_slots: BatchSlots,
        params: SamplingParams | Sequence[SamplingParams],
        prompts: TokenLists | None = None,
        outputs: TokenLists | None = None,
        cum_log_probs: Sequence[float] | Tensor | None = None,
    ) -> None:
        """As `BaseSamplingLayer.setup`. A request takes `beam_width` adjacent, equal entries."""
        refuse_beams(params, self.capacity)
        slots = self._slots._host_slots(batch_slots, "setup")
        groups = self._groups.find(slots, params, prompts, outputs)
        self._slots.setup(slots, params, prompts, outputs, cum_log_probs)
        self._groups.replace(slots, groups)
        if not groups:
            return
        members = [(slot, g.number, place) for g in groups for place, slot in enumerate(g.slots)]
        table = self._slots.backend.upload(torch.tensor(members, dtype=torch.int32, device="cpu"))
        index, places = table[:, 0].long(), table[:, 2]
        self.state.request.index_copy_(0, index, table[:, 1])
        self.state.place.index_copy_(0, index, places)
        self.state.rank.index_copy_(0, index, places)
        sums = torch.zeros_like(places, dtype=torch.float32).masked_fill_(places > 0, -math.inf)
        self._slots.storage.core.cum_log_prob.index_copy_(0, index, sums)

    def append(self, batch_slots: BatchSlots, tokens: Any) -> None:
        self._groups.refuse(batch_slots, "append")
        self._slots.append(batch_slots, tokens)

    def rewind(self, batch_slots: BatchSlots, n: int | Sequence[int] | Tensor) -> None:
        self._groups.refuse(batch_slots, "rewind")
        self._slots.rewind(batch_slots, n)

    def release(self, batch_slots: BatchSlots) -> None:
        slots = self._slots._host_slots(batch_slots, "release")
        self._slots.release(slots)
        self._groups.replace(slots, [])

    def output_ids(self, slot: int) -> list[int]:
        """The slot's running beam; once the search has ended, in its slot i, the i-th best."""
        slot = self._slots.live_slot(slot)
        if slot not in self._groups or not self._slots.storage.core.finish[slot]:
            return self._slots.output_ids(slot)
        slots = self._groups.of(slot).slots
        beams = self._ranked(slots, slots.index(slot) + 1)[slots.index(slot) :]
        return beams[0].token_ids if beams else []

    def beams(self, slot: int) -> list[Beam]:
        """The `n_best` sequences of the search in this slot, best first. This synchronises.

        Until the search ends, its running beams are among the candidates.
        """
        group = self._groups.of(self._slots.live_slot(slot))
        return self._ranked(group.slots, group.n_best)

    def _ranked(self, slots: Sequence[int], count: int) -> list[Beam]:
        storage, state, index, first = self._slots.storage, self.state, list(slots), slots[0]
        columns = (
            state.finished_score,
            state.finished_sum,
            state.finished_reason,
            state.finished_length,
        )
        kept = zip(slots, *(column[index].tolist() for column in columns), strict=True)
        found = [(s, total, why, state.finished_tokens[i, :n]) for i, s, total, why, n in kept if n]
        start, end = int(storage.core.prompt_length[first]), int(storage.core.length[first])
        if end > start and not storage.core.finish[first]:
            sums = storage.core.cum_log_prob[index]
            scores = length_score(sums, end - start, state.length_penalty[first])
            running = zip(slots, scores.tolist(), sums.tolist(), strict=True)
            found += [
                (s, t, 0, storage.tokens[i, start:end]) for i, s, t in running if t > -math.inf
            ]
        found.sort(key=lambda beam: (-beam[0], len(beam[3])))
        return [Beam(ids.tolist(), s, t, FinishReason(why)) for s, t, why, ids in found[:count]]

    def warmup(self, dtype: torch.dtype) -> None:
        super().warmup(dtype)
        self._load(dtype)

    def _load(self, dtype: torch.dtype) -> None:
        if isinstance(self._beams, CudaBeams):
            self._beams.load(dtype)

    def forward(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        token_bitmask: Tensor | None = None,
        out: DecodeResult | None = None,
    ) -> DecodeResult:
        """Take one step of each search. A request's beams are adjacent rows, in `setup`'s order."""
        shared = self._slots
        slots = shared.batch(logits, batch_slots)
        if token_bitmask is not None:
            token_bitmask = inputs.check_bitmask(token_bitmask, len(slots), self.device)
        self._check_batch(batch_slots)
        result = shared.result(len(slots), False, out)
        logits = logits if logits.stride(1) == 1 else logits.contiguous()

        def report(others: Tensor) -> None:
            with torch.inference_mode():
                shared.draw(DrawOptions(0), logits, others, result)

        def edit(scratch: Tensor, beams: Tensor) -> None:
            shared.backend.edit(self._editing(token_bitmask), scratch, beams, token_bitmask)

        fused = self.backend == "cuda"
        self._step(logits, slots, token_bitmask, result, report, None if fused else edit)
        return result

    def _check_batch(self, batch_slots: BatchSlots) -> None:
        self._groups.check_batch(batch_slots)

    @functools.cached_property
    def _layer_bits(self) -> tuple[int, int, int]:
        """The bits of the editing layers, and among them of the normaliser and of the bitmask."""
        normaliser, mask = (
            sum(layer._bit for layer in self._slots.layers if isinstance(layer, kind))
            for kind in (BeamLogProbsLayer, TokenBitmaskLayer)
        )
        return self._slots.bits(*_EDITING), normaliser, mask

    def _editing(self, bitmask: Tensor | None) -> int:
        editing, _, mask = self._layer_bits
        return editing & ~mask if bitmask is None else editing

    def _step(
        self,
        logits: Tensor,
        slots: Tensor,
        bitmask: Tensor | None,
        result: DecodeResult,
        sample: Callable[[Tensor], None],
        edit: Callable[[Tensor, Tensor], None] | None,
    ) -> None:
        """A step of a batch that may mix beams with other requests.

        `sample` fills in the result, given the slots with -1 for every beam. `edit` applies the
        editing layers to a copy of the logits; without it they run inside the kernels.
        """
        rows, beams = slots.shape[0], self._beams
        if result.parents is None:
            result.parents = torch.empty(rows, dtype=torch.int64, device=self.device)
        if not rows:
            return
        wanted = self._slots.wanted()
        if not wanted & self._bit:
            with torch.inference_mode():
                torch.arange(rows, out=result.parents)
            sample(slots)
            return
        if edit is None:
            assert isinstance(beams, CudaBeams)
            logits = logits if logits.stride(1) == 1 else logits.contiguous()
            layers = self._editing(bitmask)
            edits = layers & ~self._layer_bits[1]
            sample(beams.scan(logits, slots, edits))
            if edits & wanted:
                beams.scan_edited(layers, logits, slots, bitmask, edits)
            self._move_by_kernels(beams, logits.dtype, slots, result)
            return
        with torch.inference_mode():
            storage = self._slots.storage
            mine = storage.using(storage.index(slots), self._bit)
            sample(slots.masked_fill(mine, -1))
            slots, logits = slots.masked_fill(~mine, -1), logits[:, : self.capacity.vocab_size]
            scratch = torch.empty(logits.shape, dtype=torch.float32, device=self.device)
            scratch.copy_(logits)
            if isinstance(beams, CudaBeams):
                beams.scan(scratch, slots, self._bit)
                edit(scratch, slots)
                beams.scan_edited(0, scratch, slots, None, self._bit)
                self._move_by_kernels(beams, scratch.dtype, slots, result)
            else:
                edit(scratch, slots)
                self._move_by_torch(beams.select(scratch, storage.index(slots)), slots, result)

    def _move_by_kernels(
        self, beams: CudaBeams, dtype: torch.dtype, slots: Tensor, result: DecodeResult
    ) -> None:
        beams.select(dtype, slots)
        if not self._slots.watch(slots):
            beams.move(dtype, slots, result, rewinds=True, extends=True)
            return
        for rewinds in (True, False):
            watch = self._slots.watch(slots)
            beams.move(dtype, slots, result, rewinds, not rewinds)
            assert watch
            watch.report(self.capacity.max_seq_len, taken_back=rewinds)

    def _move_by_torch(self, moves: Moves, slots: Tensor, result: DecodeResult) -> None:
        """Rewind each beam to where it parts from its parent, and append the rest."""
        shared, storage, core = self._slots, self._slots.storage, self._slots.storage.core
        index, moving = storage.index(slots), moves.tokens >= 0
        if moving.any():
            own, parents = index[moving], index[moves.parents[moving]]
            lengths = core.length[own, None].long()
            steps = torch.arange(int(lengths.max()) + 1, device=self.device)
            sequences = storage.tokens[parents, : len(steps)].long()
            differ = (sequences != storage.tokens[own, : len(steps)]) | (steps >= lengths)
            common = (differ & (steps >= core.prompt_length[own, None])).byte().argmax(1, True)
            sequences.scatter_(1, lengths, moves.tokens[moving, None])
            positions = common + steps[: int((lengths - common).max()) + 1]
            rest = sequences.gather(1, positions.minimum(lengths))
            if (counts := (lengths - common)[:, 0]).any():
                shared.rewind(own[counts > 0], counts[counts > 0])
            shared.append(own, rest.masked_fill_(positions > lengths, -1))
            core.cum_log_prob[own] = moves.sums[moving]
        mine = slots >= 0
        own = index[mine]
        result.token_ids[mine] = (core.last_token[own] * (storage.generated(own) > 0)).long()
        result.num_tokens[mine] = moving[mine].int()
        result.finish_reasons[mine] = core.finish[own]
        result.log_probs[mine] = moves.log_probs[mine]
        result.cum_log_probs[mine] = core.cum_log_prob[own]
        assert result.parents is not None
        result.parents.copy_(moves.parents)
