"""transformers' generation configs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from decoding.formats import settings
from decoding.formats.common import Fields, brief, json_object, refuse_unknown, warn, without_nulls
from decoding.formats.spellings import HF, SPELLINGS, Lacking, Served

_OWN_NAMES = [name for name, row in SPELLINGS.items() if HF in row.senders]
_GENERATE_DEFAULTS = {"top_k": 50}  # the one default of transformers that is not neutral
_SAMPLING_ONLY = {
    "temperature",
    "dynatemp_range",
    "top_h",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
}
_BEAMS_ONLY = {"length_penalty", "early_stopping", "renormalize_logits"}
_NEED_A_REQUEST = {"bad_texts", "thinking_budget"}  # its tokenizer, or the markers of its defaults


def generation_config_fields(source: Any, prompt_length: int, overrides: Fields) -> Fields:
    """The fields that sample as `generate` would with this config and these arguments."""
    if prompt_length < 0:
        raise ValueError(f"prompt_length must be at least 0, not {prompt_length}")
    config = _settings(source, overrides, _GENERATE_DEFAULTS)
    config |= _lengths(config, prompt_length)
    sample, beams = config.setdefault("do_sample", False), config.get("beam_width", 1) != 1
    unused = (set() if sample else _SAMPLING_ONLY) | (set() if beams else _BEAMS_ONLY)
    used = {name: value for name, value in config.items() if name not in unused}
    return settings.apply(used, {"min_p_last": sample})


def server_default_fields(source: Any, overrides: Fields) -> Fields:
    """The fields that the config sets, without the defaults of `generate`."""
    return settings.apply(_settings(source, overrides, {}), {})


def _read(source: Any) -> tuple[Mapping[str, Any], str]:
    """The names and values in `source`, and what to call it in a message."""
    if isinstance(source, Mapping):
        return source, "the generation config"
    if hasattr(source, "to_dict"):
        return source.to_dict(), "the generation config"
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a dict, a GenerationConfig or a path, not {brief(source)}")
    path = Path(source).expanduser()
    files = [path / "generation_config.json", path / "config.json"] if path.is_dir() else [path]
    for file in filter(Path.is_file, files):
        data = json_object(file.read_bytes(), file)
        # The config.json of a multimodal model nests the settings of its language model.
        return {**settings.section(data, "text_config"), **without_nulls(data)}, str(file)
    if path.is_dir():
        raise ValueError(f"{path} holds neither generation_config.json nor config.json")
    raise ValueError(
        f"{path} is not a file or a folder; for a model on the Hub, pass "
        "transformers.GenerationConfig.from_pretrained(name)"
    )


def _setting(name: str) -> str:
    row = SPELLINGS[name]
    return row.setting if isinstance(row, Served) else name


def _settings(source: Any, overrides: Fields, defaults: Fields) -> Fields:
    """What `overrides` set, or else `source`, or else `defaults`, as `settings.read` gives it."""
    refuse_unknown(overrides, SPELLINGS)
    stored, what = _read(source)
    # transformers' own names go first, and so win over other spellings.
    given = defaults | without_nulls({name: stored[name] for name in _OWN_NAMES if name in stored})
    # A model's own config has keys that mean something else, such as the seed of its training.
    if "model_type" not in stored:
        given |= settings.known_names(stored)
    overridden = set(map(_setting, overrides))
    given = {name: value for name, value in given.items() if _setting(name) not in overridden}
    given |= without_nulls(overrides)
    _refuse_lacking(given, overrides, what)
    try:
        config = settings.read(given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise ValueError(f"{what} sets {name}={brief(given[name])}: {first['msg']}") from None
    _refuse_impossible(config)
    for name in given:
        if _setting(name) in _NEED_A_REQUEST and config.pop(_setting(name), None) not in (None, []):
            warn(f"{name} is ignored in a config; from_openai applies it")
    return config


def _refuse_lacking(given: Fields, overrides: Fields, what: str) -> None:
    for name, value in given.items():
        row = SPELLINGS[name]
        if not isinstance(row, Lacking) or row.is_neutral(value):
            continue
        if row.refused_in_config or name in overrides:
            raise ValueError(
                f"{what} sets {name}={brief(value)}, which SamplingParams cannot express; "
                f"pass {name}=None to do without it"
            )


def _refuse_impossible(config: Fields) -> None:
    if config.get("do_sample") and config.get("beam_width", 1) != 1:
        raise ValueError(f"do_sample with num_beams={config['beam_width']} is not supported")
    if config.get("max_tokens") == 0:
        raise ValueError("max_new_tokens must be at least 1, not 0")


def _lengths(config: Fields, prompt_length: int) -> Fields:
    """`min_length` and `max_length` count the prompt, and give way to the limits that do not."""
    least = max(0, config.get("min_length", 0) - prompt_length)
    lengths = {"min_tokens": config.get("min_tokens", least)}
    if "max_tokens" not in config and "max_length" in config:
        lengths["max_tokens"] = config["max_length"] - prompt_length
        if lengths["max_tokens"] < 1:
            raise ValueError(
                f"max_length={config['max_length']} leaves no room after a prompt of "
                f"{prompt_length} tokens; pass max_new_tokens"
            )
    return lengths
