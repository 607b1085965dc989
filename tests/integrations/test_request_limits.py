"""A request that is huge, deep or bad throughout gets one short error."""

import json

import pytest

from decoding import SamplingParams
from tests.support.tokenizers import byte_level

MANY = 100_000
LONG = "x" * 1_000_000
TOO_MANY = [0] * (2**21 + 1)


def deep(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def refusal(call, *arguments, **keywords):
    with pytest.raises(ValueError) as caught:
        call(*arguments, **keywords)
    message = str(caught.value)
    assert len(message) < 1000
    return message


@pytest.mark.parametrize("levels", [201, 1000, 100_000])
def test_json_past_the_limit_on_depth_is_refused(levels, tmp_path):
    text = '{"messages": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"
    (file := tmp_path / "generation_config.json").write_text(text)
    assert "more than 200 levels" in refusal(SamplingParams.from_openai, text)
    assert "more than 200 levels" in refusal(SamplingParams.from_generation_config, file)
    assert "more than 200 levels" in refusal(SamplingParams.server_defaults, file)
    assert refusal(SamplingParams.model_validate_json, text)


def test_json_at_the_limit_on_depth_is_read():
    assert SamplingParams.from_openai(json.dumps({"tools": deep(199), "top_k": 3})).top_k == 3


BAD_BODIES = {
    "allowed_token_ids": lambda: [["x"] * MANY, [-1] * MANY, TOO_MANY, deep(5000)],
    "stop_token_ids": lambda: [[0.5] * MANY, list(range(-MANY, 0))],
    "bad_words_ids": lambda: [[["x"] * 400] * 400, [[-1]] * MANY, [[]] * MANY],
    "sequence_bias": lambda: [[["x", "x"]] * MANY, {(f"x{i}",): 1 for i in range(MANY)}],
    "suppress_tokens": lambda: [list(range(-MANY, 0))],
    "eos_token_id": lambda: [["x"] * MANY, LONG],
    "temperature": lambda: [LONG, deep(5000), [0] * MANY],
    "logit_bias": lambda: [
        dict.fromkeys(range(-MANY, 0), 1),
        dict.fromkeys(range(MANY), "NaN"),
        {LONG: 1},
        {"1": LONG},
        [[1]] * MANY,
        TOO_MANY,
        deep(5000),
    ],
    "bad_words": lambda: [[1] * MANY, LONG, [LONG], [deep(5000)]],
    "options": lambda: [LONG, deep(5000)],
    "n": lambda: [10**9],
}


@pytest.mark.parametrize("name", BAD_BODIES)
def test_a_huge_bad_setting_gets_a_short_error(name):
    for value in BAD_BODIES[name]():
        refusal(SamplingParams.from_openai, {name: value})
        if name != "bad_words":  # which a config does not apply
            refusal(SamplingParams.server_defaults, {name: value})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"bad_words": ["a"] * 10_001}, "more than 10,000 strings"),
        ({"bad_words": ["a" * 100_001]}, "more than 100,000 characters"),
        ({"bad_words": ["\ud83d"]}, "surrogate"),
        ({"logit_bias": [["a", 1]] * MANY}, "more than 10,000 strings"),
        ({"reasoning_budget_start_tag": LONG}, "more than 100,000 characters"),
        ({"dry_sequence_breakers": list(map(str, range(65)))}, "at most 64 strings"),
        ({"dry_sequence_breakers": ["a" * 41]}, "of 40 characters"),
        ({"dry_sequence_breakers": "[" * MANY}, "must be a list"),
    ],
)
def test_too_much_text_is_refused_before_it_is_tokenised(body, cause):
    assert cause in refusal(SamplingParams.from_openai, body, tokenizer=object())


def test_the_longest_list_of_text_is_tokenised():
    words = [f"{number:010}" for number in range(10_000)]
    params = SamplingParams.from_openai({"bad_words": words}, tokenizer=byte_level([]))
    assert len(params.bad_words) == 20_000


BAD_FIELDS = {
    "allowed_ids": lambda: [[-1] * MANY, TOO_MANY],
    "end_ids": lambda: [["x"] * MANY],
    "stop_words": lambda: [[[-1] * 400] * 400, [TOO_MANY], deep(5000)],
    "logit_bias": lambda: [dict.fromkeys(range(-MANY, 0), 1), {LONG: 1}],
    "embedding_bias": lambda: [[float("nan")] * MANY, TOO_MANY],
    "top_p_mode": lambda: [LONG],
}


@pytest.mark.parametrize("name", BAD_FIELDS)
def test_a_huge_bad_field_gets_a_short_error_that_names_it(name):
    for value in BAD_FIELDS[name]():
        assert name in refusal(SamplingParams, **{name: value})
    assert name in refusal(SamplingParams().model_copy, update={name: BAD_FIELDS[name]()[0]})


def test_a_huge_unknown_name_or_batch_gets_a_short_error():
    assert "unknown parameter" in refusal(SamplingParams, **{LONG: 1})
    assert "unknown parameter" in refusal(SamplingParams.from_generation_config, {}, **{LONG: 1})
    assert "batch_size" in refusal(SamplingParams.from_trtllm, 10**9)
    assert "temperature" in refusal(SamplingParams.from_trtllm, temperature=[-1] * MANY)
