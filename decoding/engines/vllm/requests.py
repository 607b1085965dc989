"""vLLM's `SamplingParams` as ours."""

import functools
from typing import Any, NamedTuple

import torch

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.engines.extras import read_extras, short_message
from decoding.engines.vllm import log
from decoding.engines.vllm.support import MAX_LOGPROBS

NO_REPORT = -1
_MAX_ID_LIST = 128  # vLLM's limit on stop ids, and on logprob_token_ids
_CACHED_REQUESTS = 256

# A mapping as a tuple of pairs, so that it can be a key.
Fields = tuple[tuple[str, Any], ...]


def build_decoder(config: Any, slots: int, device: torch.device | str) -> DynamicDecodeLayer:
    """A decoder with room for what an engine with this `VllmConfig` accepts."""
    model, speculation = config.model_config, config.speculative_config
    drafts = 0 if speculation is None else speculation.num_speculative_tokens
    max_logprobs = model.max_logprobs if 0 <= model.max_logprobs <= MAX_LOGPROBS else MAX_LOGPROBS
    if model.logprobs_mode == "processed_logprobs":  # only raw reports can be left to vLLM
        max_logprobs = max(max_logprobs, _MAX_ID_LIST)
    return DynamicDecodeLayer(
        slots,
        model.get_vocab_size(),
        # Async scheduling runs past the limit, and a slot must not freeze there.
        max_seq_len=model.max_model_len + 2 * (drafts + 1),
        device=device,
        prompt_placeholders=True,
        max_logprobs=max_logprobs,
        max_draft_tokens=drafts,
        max_end_ids=_MAX_ID_LIST,
    )


class ExtrasCheck:
    """Tells a process that has no device whether the workers' decoders take some extras."""

    def __init__(self, config: Any) -> None:
        self._decoder = build_decoder(config, 1, "cpu")

    def __call__(self, extras: dict[str, Any]) -> None:
        try:
            self._decoder.validate(SamplingParams(**extras))
        except ValueError as error:
            raise ValueError(short_message(error)) from None


class Plan(NamedTuple):
    """How one request is served."""

    params: SamplingParams
    """Without the seed, so that requests which differ only in that share one object."""
    stock_edits: bool
    """vLLM's processors apply the bias, penalties and masks, and `params` has none of those."""
    reads_prompt: bool
    columns: int
    """How many log-probs it asks for besides its token's, or `NO_REPORT`."""


class Planner:
    """Plans requests for one decoder. It never raises: that would stop the engine."""

    def __init__(self, decoder: DynamicDecodeLayer, logprobs_mode: str) -> None:
        self._decoder, self._mode = decoder, logprobs_mode
        self._cached = functools.lru_cache(_CACHED_REQUESTS)(self._convert)

    def plan(self, request: Any, stock_edits: bool = False) -> Plan:
        if request.thinking_token_budget is not None:
            stock_edits = leave_edits_to_stock("thinking_token_budget")
        if request.min_tokens and request.structured_outputs is not None:
            # vLLM lifts min_tokens where the grammar allows nothing but an end.
            stock_edits = leave_edits_to_stock("min_tokens and structured output")
        filters = request.temperature, request.top_k, request.top_p, request.min_p
        report = request.logprobs, tuple(request.logprob_token_ids or ())
        extras = self._extras(request.extra_args) if request.extra_args else ()
        if not stock_edits:
            try:
                return self._cached(filters, report, extras, _edits(request))
            except ValueError as error:
                leave_edits_to_stock("a value past our limits", short_message(error))
        return self._cached(filters, report, extras, None)

    def _extras(self, extra_args: dict[str, Any]) -> Fields:
        """The front end has checked these, unless it runs without the plugin."""
        try:
            extras = tuple(read_extras(extra_args).items())
            self._cached((1.0, 0, 1.0, 0.0), (None, ()), extras, ())
        except ValueError as error:
            log.once("ignoring extra_args that the front end let through", short_message(error))
            return ()
        return extras

    def _convert(
        self,
        filters: tuple[float, int, float, float],
        report: tuple[int | None, tuple[int, ...]],
        extras: Fields,
        edits: Fields | None,
    ) -> Plan:
        fields = dict(extras + (edits or ()))
        if "logit_bias" in fields:
            fields["logit_bias"] = dict(fields["logit_bias"])
        temperature, top_k, top_p, min_p = filters
        if temperature == 0:  # vLLM has dropped its filters, and drafts greedily for it
            fields.pop("dynatemp_range", None)
        columns = self._columns(*report)
        params = SamplingParams(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            bad_words_scope="output",
            fallback_id=0,  # vLLM has no way to fail one row, and goes on with some token too
            **self._report(columns, report[1], greedy=temperature == 0),
            **fields,
        )
        self._decoder.validate(params)
        return Plan(params, edits is None, bool(extras) or params.repetition_penalty != 1, columns)

    def _columns(self, best: int | None, ids: tuple[int, ...]) -> int:
        """Given ids take the place of the best tokens, and -1 asks for all tokens."""
        if ids:
            return len(ids)
        if best is None:
            return NO_REPORT
        return self._decoder.capacity.vocab_size if best == -1 else best

    def _report(self, columns: int, ids: tuple[int, ...], greedy: bool) -> dict[str, Any]:
        """Nothing for a report that is left to vLLM."""
        if not 0 <= columns <= self._decoder.capacity.max_logprobs or self._mode == "raw_logits":
            return {}
        mode = "raw"
        if self._mode == "processed_logprobs":
            mode = "processed" if greedy else "sampled"
        return {
            "logprobs": 0 if ids else columns,
            "logprob_ids": ids,
            "logprobs_mode": mode,
            "return_rank": True,
        }


def leave_edits_to_stock(cause: str, detail: object = None) -> bool:
    log.once(f"vLLM's own processors edit the logits of requests with {cause}", detail)
    return True


def _edits(request: Any) -> Fields:
    edits: Fields = (
        ("repetition_penalty", request.repetition_penalty),
        ("presence_penalty", request.presence_penalty),
        ("frequency_penalty", request.frequency_penalty),
    )
    if request.logit_bias:
        edits += (("logit_bias", tuple(request.logit_bias.items())),)
    if request.allowed_token_ids:
        edits += (("allowed_ids", tuple(request.allowed_token_ids)),)
    if words := request.bad_words_token_ids:
        edits += (("bad_words", tuple(map(tuple, words))),)
    if request.min_tokens:
        ids = tuple(request.all_stop_token_ids)
        edits += (("min_tokens", request.min_tokens), ("min_tokens_ids", ids))
    return edits
