"""Reads settings under any of their spellings, and lays them over default fields."""

import json
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config
from typing_extensions import TypedDict

from decoding.formats import words
from decoding.formats.common import Fields, brief, warn
from decoding.formats.spellings import SPELLINGS, UNSET, Lacking, Served

SECTIONS = ("options", "sampling_params", "custom_params")
_RANKS = {name: rank for rank, name in enumerate(SPELLINGS)}


@cache
def _types() -> TypeAdapter[Any]:
    types = {name: row.type for name, row in SPELLINGS.items() if isinstance(row, Served)}
    spelt: Any = TypedDict("settings", types, total=False)  # type: ignore[misc]
    return TypeAdapter(with_config(ConfigDict(title="request body"))(spelt))


def known_names(source: Mapping[str, Any]) -> Fields:
    """The table's names that `source` sets, with their values; of rivals, the winner is first.

    Ollama's and SGLang's own sections win over the top level, which those servers would not read.
    """
    levels = [section(source, "options"), section(source, "sampling_params"), source]
    given: Fields = {}
    for level in filter(None, levels):
        names = sorted(_RANKS.keys() & level.keys(), key=_RANKS.__getitem__)
        found = {name: level[name] for name in names if level[name] is not None}
        if (budget := section(level, "custom_params").get("thinking_budget")) is not None:
            found["thinking_budget"] = budget
        if "max_completion_tokens" in found:  # OpenAI's clients may send the older name too
            found.pop("max_tokens", None)
        for name, value in found.items():
            if given.setdefault(name, value) is not value and given[name] != value:
                warn(f"{name} is given twice, with different values; the nested one is used")
    if given.get("return_logprob") is False:  # SGLang then reads no number
        given.pop("top_logprobs_num", None)
    return given


def section(source: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    found = source.get(name) or {}
    if not isinstance(found, Mapping):
        raise ValueError(f"{name} must be one object, not {brief(found)}")
    return found


def read(given: Fields) -> Fields:
    """Return each setting under its one name, and warn of those that cannot be applied."""
    typed = _types().validate_python(given)
    settings: Fields = {}
    winners: dict[str, str] = {}
    for name, sent in given.items():
        row = SPELLINGS[name]
        if isinstance(row, Lacking):
            if not row.is_neutral(sent):
                warn(f"{name} is not supported, and is ignored")
            continue
        value = row.meaning(typed[name]) if row.meaning else typed[name]
        if value is UNSET:
            continue
        winner = winners.setdefault(row.setting, name)
        if settings.setdefault(row.setting, value) is not value and settings[row.setting] != value:
            warn(f"{winner} and {name} are one setting, with different values; {winner} is used")
    return settings


def apply(settings: Fields, defaults: Fields, tokenizer: Any = None) -> Fields:
    """`defaults`, overridden by the result of `read`."""
    # Each step takes out the settings that it handles. Those that are left are fields.
    rest, fields = dict(settings), dict(defaults)
    _lengths(rest)
    _biases(rest, fields, tokenizer)
    _dry(rest, fields, tokenizer)
    _thinking(rest, fields, tokenizer)
    _ends(rest, fields)
    _bans(rest, fields, tokenizer)
    _logprobs(rest, fields)
    _strategy(rest, fields)
    return fields | rest


def _lengths(rest: Fields) -> None:
    """Those that count the prompt. The longest sequence is the engine's own limit."""
    rest.pop("max_length", None)
    rest.pop("echo", None)
    if rest.pop("min_length", 0) > 0 and "min_tokens" not in rest:
        warn("min_length counts the prompt, and is ignored; set min_new_tokens")


def _biases(rest: Fields, fields: Fields, tokenizer: Any) -> None:
    bias = words.logit_bias(rest.pop("logit_bias"), tokenizer) if "logit_bias" in rest else {}
    longer = {}
    for tokens, value in dict(rest.pop("sequence_bias", ())).items():
        if len(tokens) == 1:
            bias[tokens[0]] = bias.get(tokens[0], 0) + value
        else:
            longer[tokens] = value
    if longer:
        fields["sequence_bias"] = dict(fields.get("sequence_bias", ())) | longer
    bias |= dict.fromkeys(rest.pop("suppress_tokens", ()), -math.inf)
    if bias:
        fields["logit_bias"] = (fields.get("logit_bias") or {}) | bias


def _dry(rest: Fields, fields: Fields, tokenizer: Any) -> None:
    # Front ends send all of DRY's settings with every request, also while it is off.
    breakers = rest.pop("breaker_texts", None)
    is_on = rest.get("dry_multiplier", fields.get("dry_multiplier"))
    if not is_on and rest.get("dry_allowed_length") == 0:
        del rest["dry_allowed_length"]
    if breakers is None or rest.get("dry_multiplier") == 0:
        return
    if isinstance(breakers, str):  # some send the list as JSON text
        breakers = _json_list(breakers)
    texts = words.texts_of(breakers, "dry_sequence_breakers")
    if not texts:
        fields["dry_breakers"] = ()
    elif tokenizer is not None:
        fields["dry_breakers"] = words.dry_breakers(tuple(texts), tokenizer)
    elif is_on:
        warn("dry_sequence_breakers is ignored: its strings need from_openai's tokenizer argument")


def _json_list(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text  # to be refused as no list


def _thinking(rest: Fields, fields: Fields, tokenizer: Any) -> None:
    if rest.get("message") == "":
        fields["thinking_message"] = ()
    if not rest.keys() & {"start_tag", "end_tags", "message"}:
        return
    sent = [
        ("thinking_start", "reasoning_budget_start_tag", [rest.pop("start_tag", "")]),
        ("thinking_end", "reasoning_budget_end_tags", rest.pop("end_tags", [])),
        ("thinking_message", "reasoning_budget_message", [rest.pop("message", "")]),
    ]
    for field, name, value in sent:
        if not (tags := words.texts_of(value, name)):
            continue
        if tokenizer is None:
            warn(f"{name} is ignored: text needs from_openai's tokenizer argument")
            continue
        fields[field] = words.encode_inside(tokenizer, tags[0])
        if len(tags) > 1:
            warn(f"{name} may hold one tag; the others are ignored")


def _ends(rest: Fields, fields: Fields) -> None:
    ends = (*fields.get("end_ids", ()), *rest.pop("eos_ids", ()))
    if rest.pop("ignore_eos", False):
        if rest.get("min_tokens", fields.get("min_tokens")):
            fields["min_tokens_ids"] = (*fields.get("min_tokens_ids", ()), *ends)
        ends = ()
    fields["end_ids"] = tuple(dict.fromkeys((*ends, *rest.pop("stop_ids", ()))))


def _bans(rest: Fields, fields: Fields, tokenizer: Any) -> None:
    # transformers never lets bad_words_ids ban an end id on its own.
    ends = {(token,) for token in fields["end_ids"]}
    banned = [word for word in rest.pop("bad_words_ids", ()) if word not in ends]
    if "bad_texts" in rest:
        banned += words.bad_words(rest.pop("bad_texts"), tokenizer)
    if banned:
        fields["bad_words"] = (*fields.get("bad_words", ()), *banned)


def _logprobs(rest: Fields, fields: Fields) -> None:
    wanted, top = rest.pop("logprobs", UNSET), rest.pop("top_logprobs", 0)
    if wanted is False and top:
        raise ValueError(f"top_logprobs={brief(top)} needs logprobs to be true")
    if -1 in (wanted, top):
        raise ValueError("logprobs or top_logprobs is -1, for all tokens; ask for a number of them")
    if wanted is True or top:
        fields["logprobs"] = top
    elif wanted is not UNSET:
        fields["logprobs"] = None if wanted is False else wanted
    if fields.get("logprobs") is not None:
        return
    if rest.get("logprob_ids"):
        fields["logprobs"] = 0
    elif fields.get("logprob_ids") or fields.get("return_rank"):  # of the defaults, now unwanted
        fields |= {"logprob_ids": (), "return_rank": False}


def _strategy(rest: Fields, fields: Fields) -> None:
    """Sampling, greedy decoding or beam search."""
    search, sample = rest.pop("use_beam_search", None), rest.pop("do_sample", None)
    if "n" in rest and fields.get("beam_width", 1) > 1:
        fields["n_best"] = rest["n"]
    choices, best_of = rest.pop("n", 1), rest.pop("best_of", None)
    width = rest.pop("beam_width", None)
    if search and width in (None, 1):
        width = best_of or choices  # vLLM's beams were best_of, and now are n
    elif search is False:
        if width not in (None, 1):
            warn("beam_width and num_beams are ignored, since use_beam_search is false")
        width = 1
    if width is not None:
        fields |= {"beam_width": width, "n_best": choices if search or width != 1 else 1}
    if fields.get("beam_width", 1) == 1:
        # A temperature that is out of range stays, to be refused.
        if (search or sample is False) and rest.get("temperature", 0) >= 0:
            rest |= {"temperature": 0, "dynatemp_range": 0}
    elif sample:
        warn("do_sample is not supported with beams, and is ignored")
    # Elsewhere top_p=0 keeps the best token alone; here, beside a top_k, it means "not set".
    if rest.get("top_p") == 0:
        rest["top_k"] = 1
