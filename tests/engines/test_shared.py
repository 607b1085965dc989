"""What the plugins share: the switch, the log, and a request's extra arguments."""

import pytest

from decoding import SamplingParams
from decoding.engines import switch
from decoding.engines.extras import EXTRA_FIELDS, MAX_JSON_LENGTH, read_extras
from decoding.engines.log import Log


@pytest.mark.parametrize(("value", "on"), [(None, False), ("", False), ("0", False), ("1", True)])
def test_only_a_1_turns_the_switch_on(value, on, monkeypatch):
    monkeypatch.delenv("DECODING_SAMPLER", raising=False)
    if value is not None:
        monkeypatch.setenv("DECODING_SAMPLER", value)
    assert switch.is_on() is on


def test_a_warning_is_given_once_whatever_its_details(caplog):
    log = Log("engine")
    log.once("too many words", 7)
    log.once("too many words", 8)
    log.once("too many ids")
    assert caplog.messages == [
        "decoding-layers: too many words (7)",
        "decoding-layers: too many ids",
    ]


def test_every_field_is_an_extra_or_is_the_engines_to_set():
    """A new sampler goes into extras.py and docs/serving.md; an end or a report goes here."""
    engines_own = """
        logit_bias embedding_bias repetition_penalty presence_penalty frequency_penalty
        repetition_scope reverse_penalties min_tokens min_tokens_ids bad_words bad_words_scope
        allowed_ids forced_bos_token_id forced_eos_token_id temperature min_p top_k top_p
        top_p_joint seed fallback_id end_ids stop_words max_tokens logprobs logprobs_mode
        logprob_ids return_rank beam_width length_penalty early_stopping beam_diversity_rate
        renormalize_logits n_best return_entropy return_kept
    """
    assert sorted(SamplingParams.model_fields) == sorted([*EXTRA_FIELDS, *engines_own.split()])


def test_keys_that_are_not_ours_are_left_alone():
    extras = {"kv_transfer_params": {"a": 1}, "temperature": "hot", 3: 4, "typical_p": None}
    before = dict(extras)
    assert read_extras(extras) == read_extras(None) == {}
    assert extras == before


@pytest.mark.parametrize("breakers", [[[1, 2], [3]], "[[1, 2], [3]]"])
def test_nested_values_may_be_json(breakers):
    extras = {"dry_multiplier": "0.5", "dry_breakers": breakers, "min_p_last": 1}
    expected = {"dry_multiplier": 0.5, "dry_breakers": ((1, 2), (3,)), "min_p_last": True}
    assert read_extras(extras) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("xtc_probability", 2),
        ("typical_p", "most"),
        ("dry_multiplier", float("nan")),
        ("no_repeat_ngram_size", [3]),
        ("thinking_budget", 5),
        ("dry_breakers", "[[1,"),
        pytest.param("dry_breakers", "[" * 5000, id="deep"),
        pytest.param("dry_breakers", "[[1]]" + " " * MAX_JSON_LENGTH, id="long"),
        pytest.param("dry_breakers", [[-1] * 1000], id="many"),
    ],
)
def test_a_bad_value_gets_one_short_line_with_its_name(name, value):
    with pytest.raises(ValueError, match=name) as caught:
        read_extras({name: value})
    assert len(str(caught.value)) < 200
    assert "\n" not in str(caught.value)
