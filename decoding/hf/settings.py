"""Shares a call's work between the decoder and the logits processors that it cannot replace."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from decoding.hf.call import Call
from decoding.params import SamplingParams

FILTERS = {
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
}
_PENALTY = "RepetitionPenaltyLogitsProcessor"
_SAMPLING = FILTERS | {"TemperatureLogitsWarper": "temperature", _PENALTY: "repetition_penalty"}
# Each processor that a layer can replace, and the setting that it was made from.
_REPLACEABLE = _SAMPLING | {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
}
_GIVE_WAY = _SAMPLING | {"TopHLogitsWarper": "top_h"}  # to the caller's `params`
_BEAM_FIELDS = ("beam_width", "length_penalty", "early_stopping", "beam_diversity_rate", "n_best")


class Division(NamedTuple):
    """`first` runs in torch; then the decoder does what `replaced` would have done."""

    first: list[Any]
    replaced: list[Any]
    params: list[SamplingParams]  # one for all prompts, or one each
    without_padding: bool  # the decoder's prompts


def end_ids(call: Call, vocab: int) -> list[int]:
    """The config's end ids, unless the caller's own criterion has taken their place."""
    if "EosTokenCriteria" not in map(call.kind, call.criteria):
        return []
    return [token for token in call.config._eos_token_tensor.tolist() if 0 <= token < vocab]


def _can_replace(call: Call, processor: Any, ends: list[int], vocab: int, width: int) -> bool:
    """Whether a layer does just what this processor does, after a prompt of `width` tokens."""
    name = _REPLACEABLE.get(call.kind(processor) or "")
    if name == "sequence_bias":
        return all(len(tokens) == 1 for tokens in processor.sequence_bias)
    if name == "bad_words_ids":  # transformers overlooks a word that is longer than the sequence
        return bool(ends) and max(map(len, call.config.bad_words_ids)) <= width
    if name == "suppress_tokens":
        return all(0 <= token < vocab for token in call.config.suppress_tokens)
    if name in ("min_length", "min_new_tokens"):
        return bool(ends)
    return name is not None


def from_config(call: Call, vocab: int, width: int) -> Division:
    """Replace as many of the last processors as possible, which keeps the order of them all."""
    config, ends = call.config, end_ids(call, vocab)
    first = [p for p in call.processors if call.kind(p) != "LogitNormalization"]
    replaced: list[Any] = []
    without_padding = False
    while first and _can_replace(call, first[-1], ends, vocab, width):
        # Later versions hide the padding from the penalty, though not from the bans.
        if getattr(first[-1], "prompt_ignore_length", None) is not None:
            if config.no_repeat_ngram_size or config.bad_words_ids:
                break
            without_padding = True
        replaced.insert(0, first.pop())
    names = [_REPLACEABLE[type(processor).__name__] for processor in replaced]
    if config.num_beams > 1:
        names += ["num_beams", "num_return_sequences", "length_penalty", "early_stopping"]
    settings = {"top_k": 0, "do_sample": config.do_sample, "eos_token_id": ends}
    settings |= {name: getattr(config, name) for name in names}
    params = SamplingParams.from_generation_config(settings, width)
    return Division(first, replaced, [params], without_padding)


def check_params(call: Call, params: Any, prompts: int) -> list[SamplingParams]:
    """The caller's `params` as a list, if nothing in them or in the call would be ignored."""
    each = list(params) if isinstance(params, Sequence) else [params]
    for item in each:
        if not isinstance(item, SamplingParams):
            raise TypeError(f"params must hold SamplingParams, not {type(item).__name__}")
        if item.logprobs is not None:
            raise ValueError("generate cannot return params.logprobs; pass output_scores=True")
        for name in _BEAM_FIELDS:
            if getattr(item, name) != SamplingParams.model_fields[name].default:
                raise ValueError(f"params.{name} has no effect; use generate's arguments for beams")
    if isinstance(params, Sequence) and len(each) != prompts:
        raise ValueError(f"params has {len(each)} entries for {prompts} prompts")
    if clashes := sorted(call.arguments.keys() & _GIVE_WAY.values()):
        raise ValueError(f"params takes the place of {', '.join(clashes)}; set that in params")
    if not call.arguments.get("do_sample", True) and any(item.temperature for item in each):
        raise ValueError("params takes the place of do_sample=False; set temperature=0 in params")
    if call.config.watermarking_config is not None:
        raise ValueError("watermarking_config acts after the filters, so it cannot go with params")
    return each


def from_params(call: Call, params: list[SamplingParams], vocab: int) -> Division:
    """Drop the config's sampling settings for the caller's, and run its other processors first."""
    first = [p for p in call.processors if call.kind(p) not in (*_GIVE_WAY, "LogitNormalization")]
    ends = end_ids(call, vocab)
    params = [p.model_copy(update={"end_ids": (*p.end_ids, *ends)}) for p in params]
    return Division(first, [], params, True)


def check_seeds(seed: Any, params: list[SamplingParams] | None, prompts: int) -> list[int] | None:
    """The caller's `seed` as a list: one for the batch, or one for each prompt."""
    if seed is None:
        return None
    if any(item.seed is not None for item in params or ()):
        raise ValueError("pass either seed, or params with seeds, but not both")
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    many = isinstance(seed, Sequence) and not isinstance(seed, str)
    if many and len(seed) != prompts:
        raise ValueError(f"seed has {len(seed)} entries for {prompts} prompts")
    seeds = list(seed) if many else [seed]
    for value in seeds:
        if not (isinstance(value, int) and -(2**63) <= value < 2**64):
            raise ValueError(f"seed must hold integers from -2^63 to 2^64 - 1, not {value!r}")
    return seeds


def per_row(
    params: list[SamplingParams], seeds: list[int] | None, rows: int
) -> list[SamplingParams]:
    """Each row's parameters. Rows that share a seed get independent streams from it."""
    if seeds and len(seeds) < len(params):
        streams = SamplingParams(seed=seeds[0]).split(rows)
        params = [p for p in params for _ in range(rows // len(params))]
        return [p.model_copy(update={"seed": s.seed}) for p, s in zip(params, streams, strict=True)]
    if seeds:
        pairs = zip(params * (len(seeds) // len(params)), seeds, strict=True)
        params = [p.model_copy(update={"seed": seed}) for p, seed in pairs]
    elif not any(p.temperature for p in params):  # leaves torch's generator alone, as stock does
        return [
            q for p in params for q in [p.model_copy(update={"seed": 0})] * (rows // len(params))
        ]
    return [copy for p in params for copy in p.split(rows // len(params))]


def prompts_of(input_ids: Tensor, mask: Tensor | None, vocab: int) -> Tensor | list[Tensor]:
    """The rows without what `mask` calls padding, and without placeholders for images."""
    ids = input_ids.cpu()
    keep = (ids >= 0) & (ids < vocab)
    if mask is not None and mask.shape == ids.shape:
        keep &= mask.cpu().cumsum(1) > 0
    return ids if keep.all() else list(ids[keep].split(keep.sum(1).tolist()))
