"""SGLang's requests as `SamplingParams`."""

import functools
from typing import Any

from decoding import SamplingParams
from decoding.engines.extras import read_extras
from decoding.engines.sglang.engine import Engine, Req

# How SGLang's sampler differs from this library's defaults.
_RULES = {
    "reverse_penalties": True,
    "repetition_scope": "output",
    # Top-k, top-p and min-p each judge the whole row, and a token must pass all three.
    "top_p_joint": True,
    "min_p_last": True,
    # SGLang decides when a request ends. To a row of NaNs its arg-max gives this token too.
    "fallback_id": 0,
}


def extras_of(req: Req) -> dict[str, Any]:
    """The further samplers that `custom_params` asks for. A bad value raises a `ValueError`."""
    custom = req.sampling_params.custom_params
    if not custom or req.custom_logit_processor:  # a processor's keys may have our names
        return {}
    if "thinking_start" not in custom and "thinking_end" not in custom:
        # By itself, this key is SGLang's own: `max_thinking_tokens` travels under it.
        custom = {key: value for key, value in custom.items() if key != "thinking_budget"}
    return read_extras(custom)


def refusal(req: Req, stock_reason: str) -> str | None:
    """The message for a request that goes to the stock sampler, if it would lose its extras."""
    try:
        extras = extras_of(req)
    except ValueError as error:
        return f"custom_params: {error}"
    if not extras:
        return None
    return f"custom_params: {', '.join(extras)} cannot be combined with {stock_reason}"


def stock_reason(req: Req, engine: Engine) -> str | None:
    """What only the stock sampler can do for this request, if anything."""
    if refusal := engine.refusal():
        return refusal
    if req.custom_logit_processor:
        return "a custom logit processor"
    if req.return_sampling_mask:
        return "return_sampling_mask"
    if req.beam_group is not None:
        return "beam search"
    if engine.is_watermarked(req):
        return "a watermark"
    if _needs_raw_logprobs(req, engine) and _edits_logits(req.sampling_params):
        return "SGLANG_RETURN_ORIGINAL_LOGPROB with a temperature and a penalty or bias"
    return None


def params_of(req: Req, engine: Engine, extras: dict[str, Any]) -> SamplingParams:
    """All that the request asks for, but for its seed."""
    given = req.sampling_params
    fields = _RULES | {
        "presence_penalty": given.presence_penalty,
        "frequency_penalty": given.frequency_penalty,
        "repetition_penalty": given.repetition_penalty,
    }
    if given.top_k == 1:  # how SGLang spells greedy
        fields["temperature"] = 0.0
        extras = extras | {"dynatemp_range": 0.0}
    else:
        fields["temperature"] = given.temperature
        fields["top_k"] = given.top_k if given.top_k < engine.vocab_size else 0
        fields["top_p"] = given.top_p
        fields["min_p"] = given.min_p
    if given.logit_bias:
        fields["logit_bias"] = tuple(given.logit_bias.items())
    if given.min_new_tokens:
        fields["min_tokens"] = given.min_new_tokens
        fields["min_tokens_ids"] = tuple(engine.stop_token_ids(req))
    if req.return_logprob:
        fields["logprobs"] = req.logprob.top_logprobs_num
        fields["logprob_ids"] = tuple(req.logprob.token_ids_logprob or ())
        fields["logprobs_mode"] = "raw" if _needs_raw_logprobs(req, engine) else "processed"
    if extras.get("penalize_prompt"):
        fields["repetition_scope"] = "sequence"
    return _shared_params(tuple((fields | extras).items()))


@functools.lru_cache(maxsize=256)
def _shared_params(items: tuple[tuple[str, Any], ...]) -> SamplingParams:
    """Most requests repeat a few settings, and `setup` is quickest if they share one object."""
    fields = dict(items)
    if "logit_bias" in fields:
        fields["logit_bias"] = {int(token): bias for token, bias in fields["logit_bias"]}
    return SamplingParams(**fields)


def _needs_raw_logprobs(req: Req, engine: Engine) -> bool:
    """SGLang's "original" log-probs are our "processed" ones unless a temperature applies."""
    given = req.sampling_params
    scaled = given.top_k != 1 and given.temperature != 1
    return bool(engine.original_logprobs and req.return_logprob and scaled)


def _edits_logits(given: Any) -> bool:
    penalised = given.presence_penalty or given.frequency_penalty or given.repetition_penalty != 1
    return bool(penalised or given.logit_bias or given.min_new_tokens)
