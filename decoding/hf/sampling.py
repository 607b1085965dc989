"""Greedy search and sampling: the decoder chooses the tokens inside transformers' own loop."""

import copy
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from decoding.hf import decoder_cache as decoders
from decoding.hf import settings
from decoding.hf.call import Call
from decoding.layers.base import LayerFactory
from decoding.params import SamplingParams
from decoding.result import DecodeResult, FinishReason


def run_all(processors: Sequence[Any], input_ids: Tensor, logits: Tensor) -> Tensor:
    for processor in processors:
        logits = processor(input_ids, logits)
    return logits


def refuse_failed(reasons: Tensor, what: str) -> None:
    if failed := [row for row, why in enumerate(reasons.tolist()) if why == FinishReason.ERROR]:
        raise RuntimeError(
            f"no token could be chosen for the {what} {failed}: the logits hold a NaN, or the "
            "settings ban every token"
        )


class _Criteria(list[Any]):
    """Stands in for a `StoppingCriteriaList`. The loop pads if an item has an `eos_token_id`."""

    def __init__(self, sampling: "Sampling") -> None:
        super().__init__([SimpleNamespace(eos_token_id=None)] * sampling.pads)
        self.max_length, self._sampling = sampling.max_length, sampling

    def __call__(self, input_ids: Tensor, scores: Any) -> Tensor:
        return self._sampling.finished(input_ids)


class Sampling:
    """One call. The loop is told to be greedy, and is shown scores that single out our tokens."""

    def __init__(
        self,
        call: Call,
        input_ids: Tensor,
        params: list[SamplingParams] | None,
        seeds: list[int] | None,
        layers: Sequence[LayerFactory],
        mask: Tensor | None,
    ) -> None:
        self._call, self._input_ids, self._mask = call, input_ids, mask
        self._params, self._seeds, self._layers = params, seeds, layers
        config = call.config
        built_in = ("EosTokenCriteria", "MaxLengthCriteria")
        self._criteria = [c for c in call.criteria if call.kind(c) not in built_in]
        self.max_length = max(getattr(c, "max_length", 0) or 0 for c in call.criteria)
        if "MaxLengthCriteria" in map(call.kind, call.criteria):
            self.max_length = config.max_length
        if params and not call.limited:
            self._let_params_set_the_length(params)
        self.pads = any(hasattr(c, "eos_token_id") for c in call.criteria) or (
            len(input_ids) > 1
            and any(p.end_ids or p.stop_words or p.max_tokens for p in self._params or ())
        )
        if self.pads and config._pad_token_tensor is None:
            raise ValueError("rows may end at different steps, so generate needs a pad_token_id")
        wants_scores = config.return_dict_in_generate and config.output_scores
        self._scores: tuple[Tensor, ...] | None = () if wants_scores else None
        self._result: DecodeResult | None = None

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
        self.max_length = width + longest

    def run(self, model_kwargs: dict[str, Any]) -> Any:
        call, config = self._call, copy.copy(self._call.config)
        config.do_sample = config.output_scores = False
        output = call.model._sample(
            self._input_ids,
            logits_processor=self._choose,
            stopping_criteria=_Criteria(self),
            generation_config=config,
            **call.loop_arguments,
            **model_kwargs,
        )
        assert self._result is not None
        self._decoder.release(list(range(len(self._slots))))
        refuse_failed(self._result.finish_reasons, "sequences")
        decoders.give_back(call.model, self._decoder)
        if self._scores is None:
            return output
        steps = output.sequences.shape[1] - self._input_ids.shape[1]  # the loop may run ahead
        return type(output)(**output, scores=self._scores[:steps])

    def _start(self, logits: Tensor) -> None:
        """Only the first logits tell the size of the vocabulary for every kind of model."""
        call, (rows, vocab) = self._call, logits.shape
        if self._params is None:
            self._division = settings.from_config(call, vocab, self._input_ids.shape[1])
        else:
            self._division = settings.from_params(call, self._params, vocab)
        params = settings.per_row(self._division.params, self._seeds, rows)
        mask = self._mask if self._division.without_padding else None
        self._decoder = decoders.take(call.model, logits, params, self.max_length, self._layers)
        prompts = settings.prompts_of(self._input_ids, mask, vocab)
        self._decoder.setup(list(range(rows)), params, prompts)
        self._slots = torch.arange(rows, device=logits.device)

    def _choose(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        if self._result is None:
            self._start(logits)
        logits = run_all(self._division.first, input_ids, logits)
        result = self._result = self._decoder.forward(
            logits, self._slots, return_probs=self._scores is not None, out=self._result
        )
        if self._scores is not None:
            self._scores += (self._scores_of(input_ids, logits, result),)
        chosen = torch.zeros(logits.shape, dtype=torch.uint8, device=logits.device)
        return chosen.scatter_(1, result.token_ids[:, None], 1)

    def _scores_of(self, input_ids: Tensor, logits: Tensor, result: DecodeResult) -> Tensor:
        """What stock `generate` reports, but cut where the decoder has cut."""
        assert result.probs is not None
        drew, replaced = result.num_tokens[:, None] > 0, self._division.replaced
        filters = [p for p in replaced if type(p).__name__ in settings.FILTERS]
        scores = run_all([p for p in replaced if p not in filters], input_ids, logits)
        if self._params is not None:
            scores = torch.where(drew, result.probs.log(), scores)
        elif filters:
            kept = scores.masked_fill(result.probs == 0, -math.inf)
            scores = torch.where(drew, kept, run_all(filters, input_ids, scores))
        return scores.log_softmax(1) if self._call.config.renormalize_logits else scores

    def finished(self, input_ids: Tensor) -> Tensor:
        """Which rows have ended with the token that was just added."""
        assert self._result is not None
        done = ended = self._result.finish_reasons.bool()
        for criterion in self._criteria:
            done = done | criterion(input_ids, self._scores)
        if self._criteria and self.pads:  # those rows go on with padding, so draw no more for them
            self._slots = self._slots.masked_fill(done & ~ended, -1)
        return torch.ones_like(done) if input_ids.shape[1] >= self.max_length else done
