"""Beam search: a loop around the model, with the decoder choosing the beams."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.hf import decoder_cache as decoders
from decoding.hf import settings
from decoding.hf.call import Call
from decoding.hf.sampling import NoTokenError, refuse_failed, run_all
from decoding.layers.base import BaseSamplingLayer, LayerFactory
from decoding.result import Beam, DecodeResult, FinishReason

_NOT_FOUND = Beam([], -1e9, -1e9, FinishReason.NONE)  # transformers' score for no sequence
_TRACES = {
    "output_attentions": ("attentions", "decoder_attentions", "cross_attentions"),
    "output_hidden_states": ("hidden_states", "decoder_hidden_states"),
}


class SearchRefused(ValueError):
    """The decoder does not take this search's settings, such as its number of beams."""


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SearchRefused(f"decoding.hf cannot run this search: {error}") from error


class GivenScoresLayer(BaseSamplingLayer):
    """Replaces log-probs with what processors have made of them, which is not renormalised."""

    scores: Tensor | None = None  # by slot

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        assert self.scores is not None
        logits.copy_(self.scores[slots.clamp(max=len(self.scores) - 1)])


def unsupported(call: Call, loop_arguments: Mapping[str, Any]) -> str | None:
    """A setting of this search that the decoder cannot honour, if there is one."""
    known = ("MaxLengthCriteria", "EosTokenCriteria", "MaxTimeCriteria")
    names = [name for name, value in loop_arguments.items() if value not in (None, False)]
    names += [
        f"stopping_criteria ({type(c).__name__})"
        for c in call.criteria
        if call.kind(c) not in known
    ]
    if call.config.low_memory:
        names.append("low_memory")
    return f"{names[0]} with num_beams" if names else None


class BeamSearch:
    """One call. The model's rows are sorted by score, as in transformers; the slots are not."""

    def __init__(self, call: Call, input_ids: Tensor, layers: Sequence[LayerFactory]) -> None:
        self._call, self._prompts, self._layers = call, input_ids, layers
        self._traces: dict[str, tuple[Any, ...]] = defaultdict(tuple)
        self._parents: list[Tensor] = []
        self._tokens: list[Tensor] = []

    def _wants(self, flag: str) -> bool:
        return bool(self._call.config.return_dict_in_generate and getattr(self._call.config, flag))

    def _start(self, input_ids: Tensor, logits: Tensor, mask: Tensor | None) -> Tensor | None:
        """Set the decoder up. Returns the first scores, if the processors are to run in torch."""
        call, vocab, scores = self._call, logits.shape[1], None
        with _refusing():
            division = settings.from_config(call, vocab, input_ids)
        if division.first or self._wants("output_scores"):
            # Then all of them do, which keeps their order.
            scores = self._process(input_ids, logits)
            vocab = max(vocab, scores.shape[1])
            division = settings.from_config(call._replace(processors=[]), vocab, input_ids)
            self._layers = [GivenScoresLayer, *self._layers]
        rows, longest = len(input_ids), call.config.max_length
        update = {"max_tokens": longest - input_ids.shape[1], "seed": 0}
        prompts = settings.prompts_of(input_ids, mask if division.without_padding else None, vocab)
        with _refusing():
            params = division.params[0].model_copy(update=update)
            self._decoder = decoders.take(
                call.model, (rows, vocab), logits.device, [params], longest, self._layers
            )
            self._decoder.setup(list(range(rows)), params, prompts)
        self._given = next((x for x in self._decoder.layers if type(x) is GivenScoresLayer), None)
        self._slots = self._row_of_slot = torch.arange(rows, device=logits.device)
        self._first_slots = self._slots[:: params.beam_width, None]
        return scores

    def _process(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        scores = run_all(self._call.processors, input_ids, logits.float().log_softmax(1))
        if self._wants("output_scores"):
            self._traces["scores"] += (scores,)
        return scores

    def _forward_given(self, scores: Tensor) -> DecodeResult:
        assert self._given is not None
        missing = self._decoder.capacity.vocab_size - scores.shape[1]
        if missing < 0:
            raise SearchRefused("decoding.hf cannot run a search whose scores grow wider")
        scores = torch.nn.functional.pad(scores.float(), (0, missing), value=-math.inf)
        self._given.scores = scores[self._row_of_slot]
        result = self._decoder.forward(torch.zeros_like(scores), self._slots)
        self._given.scores = None
        return result

    def _step(self, input_ids: Tensor, logits: Tensor, mask: Tensor | None) -> DecodeResult:
        """Advance the decoder, and note each new row's token and the row that it continues."""
        if not self._tokens:
            scores = self._start(input_ids, logits, mask)
        else:
            scores = self._process(input_ids, logits) if self._given else None
        if scores is None:
            result = self._decoder.forward(logits[self._row_of_slot], self._slots)
        else:
            result = self._forward_given(scores)
        assert result.parents is not None
        sums = result.cum_log_probs.view(len(self._first_slots), -1)
        order = sums.argsort(dim=1, descending=True, stable=True)
        slot_of_row = (order + self._first_slots).flatten()
        self._parents.append(self._row_of_slot[result.parents[slot_of_row]])
        self._tokens.append(result.token_ids[slot_of_row])
        self._row_of_slot = slot_of_row.argsort()
        return result

    def _trace(self, outputs: Any, logits: Tensor) -> None:
        if self._wants("output_logits"):
            self._traces["logits"] += (logits.to(torch.float32, copy=True),)
        for flag, names in _TRACES.items():
            for name in names if self._wants(flag) else ():
                if hasattr(outputs, name):
                    self._traces[name] += (getattr(outputs, name),)

    def _reorder_cache(self, model_kwargs: dict[str, Any]) -> Any:
        from transformers.generation.utils import ALL_CACHE_NAMES

        model = self._call.model
        for name in ALL_CACHE_NAMES:
            if (cache := model_kwargs.get(name)) is None:
                continue
            if hasattr(model, "_reorder_cache"):
                model_kwargs[name] = model._reorder_cache(cache, self._parents[-1])
            else:
                cache.reorder_cache(self._parents[-1])
            return model_kwargs[name]
        return None

    def run(self, model_kwargs: dict[str, Any], mask: Tensor | None) -> Any:
        call, model, input_ids = self._call, self._call.model, self._prompts
        clocks = [c for c in call.criteria if call.kind(c) == "MaxTimeCriteria"]
        outputs = model._prefill(input_ids, call.config, model_kwargs)
        while True:
            model_kwargs = model._update_model_kwargs_for_generation(
                outputs, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
            )
            logits = outputs.logits[:, -1].to(input_ids.device)
            logits = logits.float() if logits.dtype == torch.float64 else logits
            self._trace(outputs, logits)
            result = self._step(input_ids, logits, mask)
            del outputs, logits
            input_ids = torch.cat([input_ids[self._parents[-1]], self._tokens[-1][:, None]], 1)
            cache = self._reorder_cache(model_kwargs)
            if result.finish_reasons.all() or any(c(input_ids, None).all() for c in clocks):
                break
            inputs = model.prepare_inputs_for_generation(
                input_ids, next_sequence_length=1 if call.config.use_cache else None, **model_kwargs
            )
            outputs = model(**inputs, return_dict=True)
        refuse_failed(self._decoder, result.finish_reasons, "prompts", call.config.num_beams)
        return self._output(self._best(), model_kwargs.get("encoder_outputs"), cache)

    def _best(self) -> list[tuple[int, Beam]]:
        """The sequences to return, each with the first row of its prompt."""
        config, rows = self._call.config, len(self._prompts)
        count, best = config.num_return_sequences, []
        for first in range(0, rows, config.num_beams):
            beams = self._decoder.beams(first)
            if len(beams) < count and self._call.installed:  # stock fills up with dead beams
                raise NoTokenError(f"the settings leave fewer than {count} sequences")
            beams = beams + [_NOT_FOUND] * count
            best += [(first, beam) for beam in beams[:count]]
        self._decoder.release(list(range(rows)))
        decoders.give_back(self._call.model, self._decoder, self._layers)
        return best

    def _ancestries(self, best: list[tuple[int, Beam]]) -> list[list[int]]:
        """For each token of each sequence, the row that it was chosen from."""
        steps = zip(*(torch.stack(x).tolist() for x in (self._parents, self._tokens)), strict=True)
        # Backwards, so that a real beam takes the place of the spare rows that repeat it.
        children = [
            {pair: row for row, pair in reversed(list(enumerate(zip(*step, strict=True))))}
            for step in steps
        ]
        ancestries = []
        for first, beam in best:
            rows = [first]
            for child, token in zip(children, beam.token_ids[:-1], strict=False):
                rows.append(child[rows[-1], token])
            ancestries.append(rows[: len(beam.token_ids)])
        return ancestries

    def _padded(self, rows: list[list[int]], fill: int, dtype: torch.dtype) -> Tensor:
        longest = max(map(len, rows))
        filled = [row + [fill] * (longest - len(row)) for row in rows]
        return torch.tensor(filled, dtype=dtype, device=self._prompts.device)

    def _output(self, best: list[tuple[int, Beam]], encoder: Any, cache: Any) -> Any:
        from transformers import generation

        config, device = self._call.config, self._prompts.device
        ends = config._eos_token_tensor
        fill = -1 if ends is None else int(config._pad_token_tensor or ends[0])  # as transformers
        new = self._padded([beam.token_ids for _, beam in best], fill, torch.int64)
        sequences = torch.cat([self._prompts[[first for first, _ in best]], new], 1)
        if not config.return_dict_in_generate:
            return sequences
        fields: dict[str, Any] = dict(self._traces, sequences=sequences)
        fields["beam_indices"] = self._padded(self._ancestries(best), -1, torch.int32)
        if config.output_scores:
            scores = [beam.score for _, beam in best]
            fields["sequences_scores"] = torch.tensor(scores, dtype=torch.float32, device=device)
        cls = generation.GenerateBeamDecoderOnlyOutput
        if self._call.model.config.is_encoder_decoder:
            cls = generation.GenerateBeamEncoderDecoderOutput
            for flag, (name, *_) in _TRACES.items():
                fields[f"encoder_{name}"] = encoder.get(name) if self._wants(flag) else None
        fields["cache" if "cache" in cls.__dataclass_fields__ else "past_key_values"] = cache
        return cls(**fields)
