"""Shares a call's work between the decoder and the logits processors that it cannot replace."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from decoding.capacity import Capacity
from decoding.hf.call import Call
from decoding.hf.reports import asked_for
from decoding.params import SamplingParams

FILTERS = {
    "TopHLogitsWarper": "top_h",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
}
_FORCED_END = "ForcedEOSTokenLogitsProcessor"
_PENALTY = "RepetitionPenaltyLogitsProcessor"
WARPERS = FILTERS | {"TemperatureLogitsWarper": "temperature"}
GIVE_WAY = WARPERS | {_PENALTY: "repetition_penalty"}  # to the caller's `params`
# Each processor that a layer can replace, and the setting that it was made from.
_REPLACEABLE = GIVE_WAY | {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    _FORCED_END: "forced_eos_token_id",
}
_BEAM_FIELDS = (
    "beam_width",
    "length_penalty",
    "early_stopping",
    "beam_diversity_rate",
    "renormalize_logits",
    "n_best",
)


class Division(NamedTuple):
    """`first` runs in torch; then the decoder does what `replaced` would have done."""

    first: list[Any]
    replaced: list[Any]
    params: list[SamplingParams]  # one for all prompts, or one each
    without_padding: bool  # the decoder's prompts


def end_ids(call: Call, vocab: int) -> list[int]:
    """The config's end ids, unless the caller's own criterion has taken their place."""
    criteria = [c for c in call.criteria if call.kind(c) == "EosTokenCriteria"]
    return [t for c in criteria for t in c.eos_token_id.flatten().tolist() if 0 <= t < vocab]


def torch_only(call: Call, params: list[SamplingParams] | None) -> list[Any]:
    """The start of `Division.first`, up to the last processor that may change the scores' shape."""
    first = _processors(call) if params is None else beside_params(call)
    while first and call.kind(first[-1]) in _REPLACEABLE:
        first.pop()
    return first


def _processors(call: Call) -> list[Any]:
    """All but the one that only normalises, which changes no choice."""
    return [p for p in call.processors if call.kind(p) != "LogitNormalization"]


def beside_params(call: Call) -> list[Any]:
    """The processors that run before the decoder if the caller has passed `params`."""
    return [p for p in _processors(call) if call.kind(p) not in (*GIVE_WAY, _FORCED_END)]


def _suppresses(call: Call, forced: list[int]) -> bool:
    """transformers suppresses tokens after it has forced them, and the decoder before."""
    config = call.config
    return bool(
        {*(config.suppress_tokens or ()), *(config.begin_suppress_tokens or ())} & {*forced}
    )


def _can_replace(call: Call, processor: Any, ends: list[int], vocab: int, prompts: Tensor) -> bool:
    """Whether a layer does just what this processor does, after these prompts."""
    name = _REPLACEABLE.get(call.kind(processor) or "") if call.from_config else None
    if name == "sequence_bias":  # older versions overlook a word that is longer than the sequence
        return max(map(len, processor.sequence_bias)) <= max(prompts.shape[1], 1)
    if name == "begin_suppress_tokens":
        known = all(0 <= token < vocab for token in call.config.begin_suppress_tokens)
        return known and processor.begin_index == prompts.shape[1]
    if name == "forced_bos_token_id":
        return prompts.shape[1] == 1 and not _suppresses(call, [processor.bos_token_id])
    if name == "forced_eos_token_id":
        ends_there = any(call.kind(c) == "MaxLengthCriteria" for c in call.criteria)
        return ends_there and not _suppresses(call, processor.eos_token_id.tolist())
    if name == "no_repeat_ngram_size":  # transformers lets one image placeholder match another
        return bool(((prompts >= 0) & (prompts < vocab)).all())
    if name == "bad_words_ids":  # transformers overlooks a word that is longer than the sequence
        return bool(ends) and max(map(len, call.config.bad_words_ids)) <= prompts.shape[1]
    if name == "suppress_tokens":
        return all(0 <= token < vocab for token in call.config.suppress_tokens)
    if name in ("min_length", "min_new_tokens"):
        return bool(ends)
    return name is not None


def _biased_words(processors: list[Any]) -> list[Sequence[int]]:
    return [word for p in processors for word in getattr(p, "sequence_bias", ())]


def from_config(call: Call, vocab: int, prompts: Tensor) -> Division:
    """Replace as many of the last processors as possible, which keeps the order of them all."""
    config, ends, first = call.config, end_ids(call, vocab), _processors(call)
    replaced: list[Any] = []
    without_padding = False
    while first and _can_replace(call, first[-1], ends, vocab, prompts):
        # Later versions hide the padding from the penalty, though not from the bans.
        if getattr(first[-1], "prompt_ignore_length", None) is not None:
            phrases = any(len(word) > 1 for word in _biased_words(first))
            if config.no_repeat_ngram_size or config.bad_words_ids or phrases:
                break
            without_padding = True
        replaced.insert(0, first.pop())
    names = [_REPLACEABLE[type(processor).__name__] for processor in replaced]
    if (config.num_beams or 1) > 1:
        names += ["num_beams", "num_return_sequences", "length_penalty", "early_stopping"]
        if any(call.kind(p) == "LogitNormalization" for p in call.processors):
            names.append("renormalize_logits")
    if "forced_eos_token_id" in names:
        names.append("max_length")
    settings = {"top_k": 0, "do_sample": config.do_sample, "eos_token_id": ends}
    settings |= {name: getattr(config, name) for name in names}
    params = SamplingParams.from_generation_config(settings, prompts.shape[1])
    return Division(first, replaced, [params], without_padding)


def list_params(params: Any, prompts: int) -> list[SamplingParams]:
    """The caller's `params` as a list: one for all prompts, or one each."""
    each = list(params) if isinstance(params, Sequence) else [params]
    for item in each:
        if not isinstance(item, SamplingParams):
            raise TypeError(f"params must hold SamplingParams, not {type(item).__name__}")
        if item.max_tokens == 0:
            raise ValueError("params.max_tokens=0 cannot be served: transformers adds one at least")
        for name in _BEAM_FIELDS:
            if getattr(item, name) != SamplingParams.model_fields[name].default:
                raise ValueError(f"params.{name} has no effect; use generate's arguments for beams")
    if isinstance(params, Sequence) and len(each) != prompts:
        raise ValueError(f"params has {len(each)} entries for {prompts} prompts")
    return each


def samples(params: SamplingParams) -> bool:
    """Whether there is a temperature above 0."""
    return bool(params.temperature or params.dynatemp_range)


def refuse_clashes(arguments: Mapping[str, Any], params: Sequence[SamplingParams]) -> None:
    """Refuse the arguments that `params` would override."""
    given = {name for name, value in arguments.items() if value is not None}
    if clashes := sorted(given & {*GIVE_WAY.values()}):
        raise ValueError(f"params takes the place of {', '.join(clashes)}; set that in params")
    if "do_sample" in given and not arguments["do_sample"] and any(map(samples, params)):
        raise ValueError("params takes the place of do_sample=False; set temperature=0 in params")


def check_params(call: Call, params: Any, prompts: int) -> list[SamplingParams]:
    """The caller's `params` as a list, if nothing in them or in the call would be ignored."""
    each = list_params(params, prompts)
    if (names := asked_for(each)) and not call.config.return_dict_in_generate:
        raise ValueError(
            f"params.logprobs, return_entropy and return_kept need return_dict_in_generate=True, "
            f"whose result then has {', '.join(names)}"
        )
    refuse_clashes(call.arguments, each)
    if call.config.watermarking_config is not None:
        raise ValueError("watermarking_config acts after the filters, so it cannot go with params")
    return each


def completed(params: SamplingParams, ends: Iterable[int]) -> SamplingParams:
    """The caller's parameters with the config's end ids."""
    update: dict[str, Any] = {"end_ids": (*params.end_ids, *ends)}
    if params.dry_window is None:  # else it would follow a decoder that other requests have sized
        update["dry_window"] = Capacity.model_fields["max_dry_window"].default
    return params.model_copy(update=update)


def _ending_in_time(call: Call, params: SamplingParams, room: int) -> SamplingParams:
    """A forced end, be it the config's, must come at whichever limit is reached first."""
    theirs = [p.eos_token_id.tolist() for p in call.processors if call.kind(p) == _FORCED_END]
    if not (forced := params.forced_eos_token_id or next(iter(theirs), ())):
        return params
    limit = min(params.max_tokens or room, room)
    return params.model_copy(update={"forced_eos_token_id": forced, "max_tokens": limit})


def from_params(call: Call, params: list[SamplingParams], vocab: int, room: int) -> Division:
    """Drop the config's sampling settings for the caller's, and run its other processors first.

    The call's limits leave room for so many new tokens.
    """
    ends = end_ids(call, vocab)
    each = [_ending_in_time(call, completed(p, ends), room) for p in params]
    return Division(beside_params(call), [], each, True)


def prompts_of(input_ids: Tensor, mask: Tensor | None, vocab: int) -> Tensor | list[Tensor]:
    """The rows without what `mask` calls padding."""
    ids = input_ids.cpu()
    ids = ids.masked_fill(ids < 0, vocab)  # a placeholder too, but a last -1 would be padding
    if mask is None or mask.shape != ids.shape:
        return ids
    keep = mask.cpu().cumsum(1) > 0
    return ids if keep.all() else list(ids[keep].split(keep.sum(1).tolist()))
