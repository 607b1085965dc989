"""Beam search."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.checks import check_dtype
from decoding.kernels.interfaces import BeamLayers
from decoding.kernels.portable.rules import log_softmax_
from decoding.kernels.protocol import EDITING, MAX_CANDIDATES, Driver, Stage
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Tables, Values
from decoding.layers.beam_search.searches import BeamSearches
from decoding.layers.core.by_layer import LayerOrder
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.lineup import layers_of
from decoding.params import INT32_MAX, SamplingParams
from decoding.result import Beam, DecodeResult


class BeamLogProbsLayer(BaseSamplingLayer):
    """Turns a beam's logits into log-probs, before any other layer edits them."""

    stage = Stage.PENALTY
    fields = {"top": torch.float32, "log_mass": torch.float32, "winner": torch.int32}
    _device_header = "beam_log_probs.cuh"

    def pack(self, params: SamplingParams) -> Values:
        return {} if params.beam_width > 1 else None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        log_softmax_(logits)


class BeamSearchLayer(BaseSamplingLayer):
    """Keeps a request's `beam_width` most likely sequences, one in each of its slots.

    `setup` takes a request as that many adjacent, equal entries. Alone, it needs `max_beam_width`,
    and applies the biases, penalties, bans and stop criteria too.
    """

    stage = Stage.DRAW
    fields = {
        # The request.
        "width": torch.int32,
        "num_offers": torch.int32,  # among so many tokens, `width` do not finish a beam
        "length_penalty": torch.float32,
        "diversity_rate": torch.float32,
        "stops_when_full": torch.int32,
        "renormalizes": torch.int32,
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
    _device_header = "beam_search.cuh"
    _steps_apart = True

    # So that it shows the real arguments.
    @functools.wraps(BaseSamplingLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._order = LayerOrder(self._slots, self._companions if self._alone else ())
        if self._alone:
            self._start_searches()

    def _start_searches(self) -> BeamSearches:
        """Call once, when the slots are built."""
        members = self._slots.members
        normaliser = sum(x.spec.bit for x in members if isinstance(x.layer, BeamLogProbsLayer))
        edits = self._slots.bits(*EDITING) & ~normaliser
        self._searches = BeamSearches(
            self._slots, BeamLayers(self._member.spec.bit, self.state, edits)
        )
        return self._searches

    def _lineup(self) -> Sequence[LayerFactory]:
        return *BEAM_LAYERS, *layers_of(self.capacity, *EDITING, Stage.FINISH)

    def _applied_layers(self) -> int:
        return self._slots.bits(*Stage)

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
        if params.return_entropy or params.return_kept:
            raise ValueError(f"return_entropy and return_kept cannot go with beam_width={width}")
        if params.max_tokens == 0 or params.return_rank or params.logprob_ids:
            raise ValueError(
                f"max_tokens=0, return_rank and logprob_ids cannot go with beam_width={width}"
            )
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
            "renormalizes": params.renormalize_logits,
            "horizon": (params.max_tokens or INT32_MAX) if looks_ahead else 0,
        }

    def beams(self, slot: int) -> list[Beam]:
        """The `n_best` sequences of the search in this slot, best first. This synchronises.

        Until the search ends, its running beams are among the candidates.
        """
        return self._searches.best(slot)

    def warmup(self, dtype: torch.dtype) -> None:
        check_dtype(dtype)
        for driver in (Driver.DRAW, Driver.BEAMS):
            self._slots.backend.warmup(driver, dtype)

    def forward(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        token_bitmask: Tensor | None = None,
        out: DecodeResult | None = None,
    ) -> DecodeResult:
        """Take one step of each search. A request's beams are adjacent rows, in `setup`'s order."""
        step = self._step_checks.check_draw(logits, batch_slots, token_bitmask, False, out)
        searching, fused = self._searches.begin(step, batch_slots), self._slots.backend.fuses
        if len(logits):  # the other rows are skipped or free, which a draw reports
            others = self._searches.others(step, fused) if searching else step
            with torch.inference_mode():
                self._slots.draw(others.but(layers=0))
        if searching:
            self._searches.advance(step, None if fused else self._order.edit_in_place)
        return step.result


BEAM_LAYERS = BeamLogProbsLayer, BeamSearchLayer


def searches_among(layers: Sequence[BaseSamplingLayer]) -> BeamSearches | None:
    """For the decoder that has just built these layers: its searches, if it can have any."""
    return next((x._start_searches() for x in layers if isinstance(x, BeamSearchLayer)), None)
