"""Greedy search and sampling: the decoder chooses the tokens inside transformers' own loop."""

import copy
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from decoding.decoder import DynamicDecodeLayer
from decoding.hf import decoder_cache as decoders
from decoding.hf import scores as reported
from decoding.hf import settings
from decoding.hf.call import Call, Loop
from decoding.hf.reports import RawReplay, Reports, wants_raw
from decoding.hf.rows import Rows, per_row
from decoding.layers.base import LayerFactory
from decoding.params import SamplingParams
from decoding.result import DecodeResult, FinishReason


class NoTokenError(RuntimeError):
    """Some rows have finished with `ERROR`."""


def run_all(processors: Sequence[Any], input_ids: Tensor, logits: Tensor) -> Tensor:
    for processor in processors:
        logits = processor(input_ids, logits)
    return logits


def refuse_failed(decoder: DynamicDecodeLayer, reasons: Tensor, what: str, width: int = 1) -> None:
    """Name the requests that have failed, by their cause. Each has `width` slots, in order."""
    failed: dict[str | None, list[int]] = {}
    for number, reason in enumerate(reasons[::width].tolist()):
        if reason == FinishReason.ERROR:
            failed.setdefault(decoder.error(number * width), []).append(number)
    if failed:
        causes = (f"for the {what} {numbers}: {cause}" for cause, numbers in failed.items())
        raise NoTokenError(f"no token could be chosen {'; '.join(causes)}")


def _limits(call: Call) -> list[Any]:
    return [c for c in call.criteria if type(c).__name__ == "MaxLengthCriteria"]


def max_length_of(call: Call) -> int:
    """A length that no sequence of the call will pass."""
    return int(min((c.max_length for c in _limits(call)), default=decoders.LONGEST))


class _Criteria(list[Any]):
    """Stands in for a `StoppingCriteriaList`.

    The loop pads if an item has an `eos_token_id`, and CSM's lowers the length limits in it.
    """

    def __init__(self, sampling: "Sampling") -> None:
        super().__init__(sampling.limits)
        if sampling.pads:
            self.append(SimpleNamespace(eos_token_id=None))
        self.max_length, self._sampling = sampling.max_length, sampling

    def __call__(self, input_ids: Tensor, scores: Any) -> Tensor:
        return self._sampling.finished(input_ids)


class Sampling:
    """One loop. It is told to be greedy, and is shown scores that single out our tokens."""

    _decoder: DynamicDecodeLayer
    _replay: RawReplay

    def __init__(
        self,
        call: Call,
        input_ids: Tensor,
        rows: Rows,
        params: list[SamplingParams] | None,
        seeds: list[int] | None,
        layers: Sequence[LayerFactory],
        mask: Tensor | None,
        reports: Reports,
    ) -> None:
        self._reports = reports
        self._call, self._input_ids, self._rows, self._mask = call, input_ids, rows, mask
        self._params, self._seeds, self._layers = params, seeds, layers
        config = call.config
        self.limits, self.max_length = _limits(call), max_length_of(call)
        others = [c for c in call.criteria if c not in self.limits]
        self._criteria = [c for c in others if call.kind(c) != "EosTokenCriteria"]
        if params and not call.limited and all(map(call.kind, self.limits)):
            self._let_params_set_the_length(params)
        self.pads = any(hasattr(c, "eos_token_id") for c in call.criteria) or (
            len(input_ids) > 1
            and any(p.end_ids or p.stop_words or p.max_tokens for p in self._params or ())
        )
        if self.pads and config._pad_token_tensor is None:
            raise ValueError("rows may end at different steps, so generate needs a pad_token_id")
        wants_scores = config.return_dict_in_generate and config.output_scores
        self._scores: tuple[Tensor, ...] | None = () if wants_scores else None
        # Stock's greedy search takes any row: it chooses the first NaN, or 0 if all are banned.
        self._takes_any_row = call.installed and params is None and not config.do_sample
        self._first = settings.torch_only(call, self._params)
        self._slots = torch.arange(len(input_ids), device=input_ids.device)
        self._result: DecodeResult | None = None
        self._hides_raw = any(map(wants_raw, params or ())) and bool(settings.beside_params(call))
        self._slots_in_use = len(input_ids) * (2 if self._hides_raw else 1)

    def _let_params_set_the_length(self, params: list[SamplingParams]) -> None:
        """Transformers' default length holds only for requests without `max_tokens`."""
        width = self._input_ids.shape[1]
        default = self.max_length - width
        longest = max(p.max_tokens or default for p in params)
        if longest <= default:
            return
        if "static" in (self._call.config.cache_implementation or ""):
            raise ValueError(f"a static cache needs max_new_tokens={longest} for these params")
        self._params = [
            p.model_copy(update={"max_tokens": p.max_tokens or default}) for p in params
        ]
        self.max_length = self.limits[0].max_length = width + longest

    def run(self, loop: Loop, model_kwargs: dict[str, Any]) -> Any:
        call, config = self._call, copy.copy(self._call.config)
        config.do_sample = config.output_scores = False
        output = loop(
            self._input_ids,
            logits_processor=self._choose,
            stopping_criteria=_Criteria(self),
            generation_config=config,
            **model_kwargs,
        )
        assert self._result is not None
        refuse_failed(self._decoder, self._result.finish_reasons, "sequences")
        self._decoder.release(list(range(self._slots_in_use)))
        decoders.give_back(call.model, self._decoder, self._layers)
        if not config.return_dict_in_generate:
            return output
        steps = None
        if output.sequences.dim() == 2:  # the usual loop may run a step ahead
            steps = output.sequences.shape[1] - self._input_ids.shape[1]
        if self._scores is not None:
            output = type(output)(**output, scores=self._scores[:steps])
        for name, values in self._reports.stacked(steps).items():
            output[name] = values
        return output

    def _set_up(self, division: settings.Division, vocab: int) -> None:
        """Give the rows to a decoder, from the one that has served them so far, if any."""
        slots = list(range(len(self._slots)))
        given = division.params
        if self._takes_any_row:
            given = [p.model_copy(update={"fallback_id": 0}) for p in given]
        params, outputs = per_row(given, self._seeds, self._rows), None
        if self._result is not None:
            outputs = self._decoder.outputs(slots)
        model, shape, device = self._call.model, (self._slots_in_use, vocab), self._slots.device
        decoder = decoders.take(
            model, shape, device, params, self.max_length, self._layers, self._reports.needs(vocab)
        )
        prompts = None
        if self._input_ids.dim() == 2:  # not frames of several codebooks
            mask = self._mask if division.without_padding else None
            prompts = settings.prompts_of(self._input_ids, mask, vocab)
        decoder.setup(slots, params, prompts, outputs)
        if self._hides_raw:
            self._replay = RawReplay(decoder, params)
        self._decoder, self._division, self._row_params = decoder, division, params

    def _start(self, vocab: int) -> None:
        """Only the scores tell the size of the vocabulary for every kind of model."""
        call, prompts = self._call, self._input_ids
        if self._params is not None:
            room = max(self.max_length - prompts.shape[1], 1)
            self._set_up(settings.from_params(call, self._params, vocab, room), vocab)
            return
        try:
            self._set_up(settings.from_config(call, vocab, prompts), vocab)
        except ValueError:  # a value that only transformers takes, such as a bias of +inf
            self._call = call._replace(from_config=False)
            self._set_up(settings.from_config(self._call, vocab, prompts), vocab)

    def _as_logits(self, scores: Tensor) -> Tensor:
        """Scores of any dtype and shape that the loop would take, as the decoder takes them."""
        if scores.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            scores = scores.double()
            if self._params is None:  # only filters follow, so spend the digits near the best
                scores = scores - scores.amax(-1, keepdim=True).nan_to_num(0, 0, 0)
            scores = scores.float()
        if self._takes_any_row:
            scores = scores.nan_to_num(math.inf, math.inf, -math.inf)
        if missing := self._decoder.capacity.vocab_size - scores.shape[-1]:
            scores = torch.nn.functional.pad(scores, (0, missing), value=-math.inf)
        return scores if scores.shape[:-1] == self._slots.shape else self._broadcast(scores)

    def _broadcast(self, scores: Tensor) -> Tensor:
        rows = len(self._slots)
        if scores.dim() > 2 or scores.numel() != scores.shape[-1]:
            raise ValueError(f"the processors gave scores {list(scores.shape)} for {rows} rows")
        return scores.expand(rows, -1)

    def _choose(self, input_ids: Tensor, raw: Tensor) -> Tensor:
        # A model with guidance has more rows of logits than sequences, and so no raw ones.
        replays = self._hides_raw and raw.shape[:-1] == self._slots.shape
        scores = run_all(self._first, input_ids, raw.clone() if replays else raw)
        if self._result is None or scores.shape[-1] > self._decoder.capacity.vocab_size:
            self._start(max(raw.shape[-1], scores.shape[-1]))
            self._result = None
        scores = run_all(self._division.first[len(self._first) :], input_ids, scores)
        logits, edited = self._as_logits(scores), None
        if self._scores is not None and self._params is not None:
            edited = reported.before_top_k(self._decoder, logits, self._slots)
        result = self._result = self._decoder.forward(
            logits, self._slots, return_probs=self._scores is not None, out=self._result
        )
        replayed = self._replay.step(self._as_logits(raw), result) if replays else None
        self._reports.add(result, replayed)
        if self._scores is not None:
            self._scores += (self._scores_of(input_ids, scores, edited, result),)
        chosen = torch.zeros(logits.shape, dtype=torch.uint8, device=logits.device)
        return chosen.scatter_(1, result.token_ids[:, None], 1)

    def _scores_of(
        self, input_ids: Tensor, scores: Tensor, edited: Tensor | None, result: DecodeResult
    ) -> Tensor:
        """What stock `generate` reports, but cut where the decoder has cut."""
        assert result.probs is not None
        drew, replaced = result.num_tokens[:, None] > 0, self._division.replaced
        filters = [p for p in replaced if type(p).__name__ in settings.FILTERS]
        scores = run_all([p for p in replaced if p not in filters], input_ids, scores)
        width = scores.shape[-1]
        if edited is not None:
            log_probs = reported.log_probs(edited, result.probs, self._row_params)
            scores = torch.where(drew, log_probs[:, :width], scores)
        elif filters:
            every_row = scores.expand(len(drew), -1)
            kept = reported.kept(every_row, result.probs[:, :width], self._row_params)
            cut = scores.masked_fill(~kept, -math.inf)
            scores = torch.where(drew, cut, run_all(filters, input_ids, scores))
        return scores.log_softmax(-1) if self._call.config.renormalize_logits else scores

    def finished(self, input_ids: Tensor) -> Tensor:
        """Which rows have ended with the token that was just added."""
        assert self._result is not None
        done = ended = self._result.finish_reasons.bool()
        for criterion in self._criteria:
            done = done | criterion(input_ids, self._scores)
        if self._criteria and self.pads:  # those rows go on with padding, so draw no more for them
            self._slots = self._slots.masked_fill(done & ~ended, -1)
        if any(input_ids.shape[1] >= limit.max_length for limit in self.limits):
            return torch.ones_like(done)
        return done
