"""Each setting is applied under every name that it is sent by, or else it is named in a warning."""

import json
import math
import re
import warnings

import pydantic
import pytest

from decoding import SamplingParams
from decoding.formats.spellings import SPELLINGS, Lacking
from tests.support.examples import read
from tests.support.tokenizers import byte_fallback, byte_level

pytestmark = pytest.mark.filterwarnings("error")

from_openai = SamplingParams.from_openai
MARKERS = {"thinking_start": [8], "thinking_end": [9]}
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.5}
SAME_NAMES = PENALTIES | {
    "dry_multiplier": 0.8,
    "dry_base": 2,
    "dry_allowed_length": 3,
    "min_tokens": 2,
    "no_repeat_ngram_size": 3,
    "thinking_budget": 0,
    "top_n_sigma": 1.5,
    "temperature": 0.7,
    "dynatemp_range": 0.5,
    "dynatemp_exponent": 2,
    "top_h": 0.4,
    "begin_suppress_tokens": [220, 7],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "sequence_bias": [[[1, 2], 3.0]],
    "renormalize_logits": True,
    "min_p": 0.1,
    "top_k": 40,
    "top_p": 0.9,
    "typical_p": 0.7,
    "epsilon_cutoff": 3e-4,
    "eta_cutoff": 2e-3,
    "xtc_probability": 0.5,
    "xtc_threshold": 0.2,
    "seed": 7,
    "max_tokens": 9,
    "logprobs": 2,
    "beam_width": 3,
    "length_penalty": 2,
    "early_stopping": "never",
}
APPLIED = [({name: value}, {name: value}) for name, value in SAME_NAMES.items()] + [
    ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
    ({"repeat_last_n": 64}, {"penalty_window": 64}),
    ({"repeat_last_n": 0}, {"penalty_window": 0}),
    ({"reasoning_budget_message": "So"}, {"thinking_message": list(b"So")}),
    ({"do_sample": False, "dynatemp_range": 0.5}, {"temperature": 0}),
    ({"temperature_last": False}, {}),
    ({"dry_penalty_last_n": 64}, {"dry_window": 64}),
    ({"min_new_tokens": 2}, {"min_tokens": 2}),
    ({"allowed_token_ids": [4]}, {"allowed_ids": [4]}),
    ({"thinking_token_budget": 5}, {"thinking_budget": 5}),
    ({"reasoning_budget_tokens": 5}, {"thinking_budget": 5}),
    ({"thinking_budget_tokens": 5}, {"thinking_budget": 5}),
    ({"max_thinking_tokens": 5}, {"thinking_budget": 5}),
    ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"thinking_budget": 1024}),
    ({"thinking": {"type": "adaptive"}}, {}),
    ({"max_output_tokens": 9}, {"max_tokens": 9}),
    ({"return_sampling_mask": True}, {"return_kept": True}),
    ({"custom_params": {"thinking_budget": 5, "top_k": 1}}, {"thinking_budget": 5}),
    ({"reasoning_budget_start_tag": "<a"}, {"thinking_start": list(b"<a")}),
    ({"reasoning_budget_end_tag": "a>"}, {"thinking_end": list(b"a>")}),
    ({"reasoning_budget_end_tags": ["a>"]}, {"thinking_end": list(b"a>")}),
    ({"dry_sequence_breakers": ["\n"]}, {"dry_breakers": [[10]]}),
    ({"dry_sequence_breakers": '["\\n"]'}, {"dry_breakers": [[10]]}),
    ({"bad_words": ["\n", ""]}, {"bad_words": [[10], [32, 10]]}),
    ({"bad_words": ["\nQ"]}, {"bad_words": [list(b"\nQ"), list(b" \nQ")]}),
    ({"bad_words_ids": [[1, 2]]}, {"bad_words": [[1, 2]]}),
    ({"logit_bias": []}, {}),
    ({"logit_bias": [[3, 1.5], [4, False], [3, 1]]}, {"logit_bias": {3: 2.5, 4: -math.inf}}),
    ({"logit_bias": [["3a", -1]]}, {"logit_bias": {ord("3"): -1, ord("a"): -1}}),
    ({"logit_bias": {"3": 1, "a": 2}}, {"logit_bias": {3: 1, ord("a"): 2}}),
    ({"sequence_bias": [[[3], 2]], "suppress_tokens": [4]}, {"logit_bias": {3: 2, 4: -math.inf}}),
    ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
    ({"sampling_seed": 2**32 - 1}, {"seed": 2**32 - 1}),
    ({"eos_token_id": 2, "stop_token_ids": [3]}, {"end_ids": [2, 3]}),
    ({"max_completion_tokens": 9, "max_tokens": 5}, {"max_tokens": 9}),
    ({"max_new_tokens": 9}, {"max_tokens": 9}),
    ({"n_predict": 9}, {"max_tokens": 9}),
    ({"num_predict": 9}, {"max_tokens": 9}),
    ({"n_probs": 3, "post_sampling_probs": True}, {"logprobs": 3, "logprobs_mode": "sampled"}),
    ({"n_probs": 0, "top_logprobs": 2}, {"logprobs": 2}),
    ({"return_logprob": True, "top_logprobs_num": 3}, {"logprobs": 3}),
    ({"logprobs": 1, "logprob_token_ids": [5]}, {"logprobs": 1, "logprob_ids": [5]}),
    ({"token_ids_logprob": [5, 4]}, {"logprobs": 0, "logprob_ids": [5, 4]}),
    ({"use_beam_search": True}, {"temperature": 0}),
    ({"use_beam_search": True, "best_of": 3}, {"beam_width": 3}),
    ({"use_beam_search": True, "best_of": 3, "n": 2}, {"beam_width": 3, "n_best": 2}),
    ({"beam_width": 3, "n_cmpl": 2}, {"beam_width": 3, "n_best": 2}),
    ({"num_beams": 3, "num_return_sequences": 2}, {"beam_width": 3, "n_best": 2}),
    ({"n": 3, "best_of": 4, "echo": True, "max_length": 5, "min_length": 0}, {}),  # the server's
]
BYTES = byte_level([])


def nested(body):
    return [body, {"options": body}, json.dumps({"text": "Hi", "sampling_params": body})]


@pytest.mark.parametrize(("body", "fields"), APPLIED, ids=[" ".join(body) for body, _ in APPLIED])
def test_a_setting_is_applied_at_the_top_and_in_each_section(body, fields):
    for request in nested(body):
        params = from_openai(request, SamplingParams(**MARKERS), BYTES)
        assert params == SamplingParams(**MARKERS | fields)


OFF = [
    ({"seed": -1}, {"seed": 3}),
    ({"seed": 4294967295}, {"seed": 3}),
    ({"top_n_sigma": -1}, {"top_n_sigma": 1}),
    ({"typical_p": 1.5}, {"typical_p": 0.5}),
    ({"repeat_penalty": 0}, {"repetition_penalty": 2}),
    ({"repeat_last_n": -1}, {"penalty_window": 64}),
    ({"dynatemp_range": -1}, {"dynatemp_range": 1}),
    ({"reasoning_budget_message": ""}, {"thinking_message": [5]}),
    ({"dry_penalty_last_n": -1}, {"dry_window": 5}),
    ({"dry_sequence_breakers": []}, {"dry_breakers": [[5]]}),
    ({"dry_multiplier": 0, "dry_base": 0, "dry_allowed_length": 0}, {"dry_multiplier": 1}),
    ({"thinking_token_budget": -1}, {"thinking_budget": 5}),
    ({"reasoning_budget_tokens": -1}, {"thinking_budget": 5}),
    ({"custom_params": {"thinking_budget": -1}}, {"thinking_budget": 5}),
    *[({"n_predict": n}, {"max_tokens": 5}) for n in (-1, -2)],
    *[({"num_predict": n}, {"max_tokens": 5}) for n in (0, -1, -2)],
    ({"n_probs": 0}, {"logprobs": 5}),
    ({"return_logprob": False, "top_logprobs_num": 0}, {"logprobs": 5}),
    ({"return_logprob": False, "top_logprobs_num": 3}, {"logprobs": 5}),
    ({"logprobs": False}, {"logprobs": 5, "logprob_ids": [1], "return_rank": True}),
    ({"post_sampling_probs": False}, {"logprobs_mode": "sampled"}),
    ({"ignore_eos": True}, {"end_ids": [2]}),
    ({"use_beam_search": False, "n": 2}, {"beam_width": 5, "n_best": 5}),
    ({"beam_width": 1, "n": 2}, {"beam_width": 5, "n_best": 5}),
]


@pytest.mark.parametrize(("body", "defaults"), OFF, ids=[" ".join(body) for body, _ in OFF])
def test_a_senders_value_for_off_undoes_the_default(body, defaults):
    for request in nested(body):
        params = from_openai(request, SamplingParams(**MARKERS, **defaults))
        assert params == SamplingParams(**MARKERS)


# Each setting that is not applied: a value that changes the tokens, and one that does not.
LACKING = {
    "samplers": (["temperature", "top_k"], "edskypmxt"),
    "temperature_last": (True, False),
    "min_length": (5, 0),
    "mirostat": (2, 0),
    "adaptive_target": (0.0, -1.0),
    "tfs_z": (0.9, 1.0),
    "min_keep": (2, 1),
    "n_indent": (4, 0),
    "penalize_nl": (False, True),
    "penalize_newline": (False, True),
    "repetition_detection": ({"max_pattern_size": 4}, {"max_pattern_size": 0, "min_count": 0}),
    "trace_decode_token_ids": ([0], []),
    "logits_processors": (["mine.Processor"], []),
    "watermarking": (True, False),
    "watermark": ({"key": 1}, {"enabled": False}),
    "custom_logit_processor": ("{}", None),
    "dynamic_temperature": (True, False),
    "mirostat_mode": (2, 0),
    "tfs": (0.9, 1),
    "top_a": (0.2, 0),
    "smoothing_factor": (0.3, 0),
    "remove_invalid_values": (True, False),
    "constraints": (["any"], []),
    "diversity_penalty": (1.0, 0.0),
    "dola_layers": ("high", None),
    "encoder_no_repeat_ngram_size": (3, 0),
    "encoder_repetition_penalty": (1.2, 1.0),
    "exponential_decay_length_penalty": ([5, 1.1], None),
    "force_words_ids": ([[1]], []),
    "guidance_scale": (3, 1),
    "num_beam_groups": (2, 1),
    "penalty_alpha": (0.6, 0),
    "watermarking_config": ({}, None),
}


@pytest.mark.parametrize("name", LACKING)
def test_a_sampler_that_is_lacking_is_named_unless_it_is_neutral(name):
    active, neutral = LACKING[name]
    for request in nested({name: active}):
        with pytest.warns(UserWarning, match=f"^{name} ") as caught:
            assert from_openai(request) == SamplingParams()
        assert [warning.filename for warning in caught] == [__file__]
    assert from_openai({name: neutral}) == SamplingParams()


def test_n_counts_the_results_of_a_search_that_the_defaults_ask_for():
    params = from_openai({"n": 3}, SamplingParams.server_defaults({"num_beams": 4}))
    assert (params.beam_width, params.n_best) == (4, 3)


@pytest.mark.parametrize("body", [{"logprobs": -1}, {"logprobs": True, "top_logprobs": -1}])
def test_the_log_probs_of_all_tokens_are_refused_by_name(body):
    with pytest.raises(ValueError, match="is -1, for all tokens"):
        from_openai(body)


def test_a_config_sets_the_order_that_a_request_cannot():
    defaults = SamplingParams.server_defaults({"temperature_last": True})
    assert from_openai({"temperature_last": True}, defaults).temperature_last
    with pytest.warns(UserWarning, match="^temperature_last "):
        assert from_openai({"temperature_last": False}, defaults).temperature_last


def test_every_spelling_is_tested_here_and_listed_in_the_manual():
    applied = {name for body, _ in APPLIED + OFF for name in body}
    lacking = {name for name, row in SPELLINGS.items() if isinstance(row, Lacking)}
    assert lacking <= LACKING.keys()
    assert SPELLINGS.keys() - lacking <= applied
    assert SPELLINGS.keys() <= set(re.findall(r"`(\w+)", read("docs/requests.md")))


def test_the_settings_that_llama_cpp_reports_come_back_without_a_warning():
    body = {
        "seed": 4294967295,
        "temperature": 0.8,
        "dynatemp_range": 0.0,
        "dynatemp_exponent": 1.0,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "top_n_sigma": -1.0,
        "xtc_probability": 0.0,
        "typical_p": 1.0,
        "repeat_penalty": 1.0,
        "dry_multiplier": 0.0,
        "dry_penalty_last_n": -1,
        "dry_sequence_breakers": ["\n", ":", '"', "*"],
        "mirostat": 0,
        "mirostat_tau": 5.0,
        "max_tokens": -1,
        "n_predict": -1,
        "logit_bias": [],
        "n_probs": 0,
        "min_keep": 0,
        "samplers": [
            "penalties",
            "dry",
            "top_n_sigma",
            "top_k",
            "typ_p",
            "top_p",
            "min_p",
            "xtc",
            "temperature",
        ],
    }
    assert from_openai(body) == SamplingParams(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)


@pytest.mark.parametrize(
    ("body", "warning", "fields"),
    [
        ({"n_predict": 5, "max_tokens": 9}, "max_tokens and n_predict", {"max_tokens": 9}),
        ({"top_k": 5, "options": {"top_k": 9}}, "top_k is given twice", {"top_k": 9}),
        (
            {"max_tokens": 5, "options": {"num_predict": 9}},
            "num_predict is used",
            {"max_tokens": 9},
        ),
        ({"use_beam_search": False, "num_beams": 2}, "num_beams", {}),
        ({"do_sample": True, "num_beams": 2}, "do_sample", {"beam_width": 2}),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["a"]}, "tokenizer", {"dry_multiplier": 1}),
        ({"reasoning_budget_start_tag": "a"}, "tokenizer", {}),
    ],
)
def test_what_cannot_hold_together_is_named(body, warning, fields):
    with pytest.warns(UserWarning, match=warning):
        assert from_openai(body) == SamplingParams(**fields)


def test_a_servers_model_of_a_body_is_read_with_its_sections_and_extras():
    class Options(pydantic.BaseModel):
        top_k: int = 40
        num_predict: int = -1

    class Body(pydantic.BaseModel, extra="allow"):
        options: Options

    body = Body(options=Options(num_predict=5), repeat_penalty=2)
    assert from_openai(body) == SamplingParams(max_tokens=5, repetition_penalty=2)


def test_clients_cannot_fill_the_registry_of_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for value in range(1, 50):
            from_openai({"mirostat": value})
    assert len(caught) == 1


def test_a_bad_word_is_banned_where_sentencepiece_puts_no_space_before_it():
    space, newline = 256, 10
    params = from_openai({"bad_words": ["\n"]}, tokenizer=byte_fallback([" "]))
    assert {(newline,), (space, newline)} <= set(params.bad_words)


def test_a_bad_word_that_has_no_tokens_is_named():
    class Words:
        def encode(self, text, add_special_tokens):
            return [7] * len(text.split())

    with pytest.warns(UserWarning, match="bad_words"):
        assert from_openai({"bad_words": ["\n", "a"]}, tokenizer=Words()).bad_words == ((7,),)


def test_every_token_that_holds_a_dry_breaker_breaks():
    words = [" ", ".\n", "\n\n", " x", " #", "a##b", "#!"]
    tokenizer, token = byte_fallback(words), {w: 256 + i for i, w in enumerate(words)}

    def breakers(text):
        body = {"dry_multiplier": 1, "dry_sequence_breakers": [text]}
        return set(from_openai(body, tokenizer=tokenizer).dry_breakers)

    assert breakers("\n") == {(10,), (token[".\n"],), (token["\n\n"],)}
    assert breakers("##") == {(35, 35), (token[" #"], 35), (token["a##b"],)}
    assert breakers(" ") == {(32,), (token[" "],), (token[" x"],), (token[" #"],)}
