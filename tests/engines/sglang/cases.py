"""Requests whose answers must be the same with and without the switch."""

import json

import pytest
from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

END_ID, PARIS, PERIOD = 2, 7042, 30
FRANCE = "The capital of France is"
ECHO = "one two one two one two one two one"
STORY = (  # three chunks of prefill
    "Once upon a time, in a small village by the sea, there lived an old man who mended nets and "
    "told long stories to the children, and every evening when the boats came home he"
)
SCHEMA = {"type": "object", "properties": {"age": {"enum": [7, 42]}}, "required": ["age"]}
PENALTIES = {"frequency_penalty": 0.8, "presence_penalty": 0.6, "repetition_penalty": 1.4}


def request(text, top=3, report=None, **params):
    """A body of /generate: greedy, with log-probs, unless told otherwise."""
    body = {"text": text, "sampling_params": {"temperature": 0, "max_new_tokens": 10} | params}
    if top is not None:
        body |= {"return_logprob": True, "top_logprobs_num": top}
    return body | (report or {})


SERVED = {
    "greedy": request(FRANCE),
    "no log-probs": request(FRANCE, top=None),
    "the token's log-prob alone": request(FRANCE, top=0),
    "many log-probs": request(FRANCE, top=32),
    "prompt log-probs": request(f"Listen. {STORY}", report={"logprob_start_len": 0}),
    "no output": request(FRANCE, max_new_tokens=0, report={"logprob_start_len": 0}),
    "frequency": request(ECHO, frequency_penalty=1.5),
    "presence": request(ECHO, presence_penalty=2),
    "repetition": request(ECHO, repetition_penalty=2),
    "rewards": request(FRANCE, frequency_penalty=-2, presence_penalty=-1, repetition_penalty=0.6),
    "penalties, then bias": request(FRANCE, **PENALTIES, logit_bias={PARIS: 14, PERIOD: -2}),
    "chunked prefill": request(STORY, **PENALTIES),
    "min_new_tokens": request(FRANCE, min_new_tokens=4, logit_bias={END_ID: 40}),
    "min_new_tokens with ignore_eos": request(
        FRANCE, min_new_tokens=2, ignore_eos=True, logit_bias={END_ID: 22}
    ),
    "stop ids": request(FRANCE, min_new_tokens=3, stop_token_ids=[PERIOD]),
    "stop string": request(FRANCE, stop="largest"),
    "a regex that leaves few tokens": request("Is it? Answer:", top=8, regex="(yes|no)"),
    "JSON with penalties": request("Age as JSON:", json_schema=json.dumps(SCHEMA), **PENALTIES),
    "another plugin's keys": request(FRANCE, custom_params={"colour": "red"}),
    "SGLang's own thinking_budget": request(FRANCE, custom_params={"thinking_budget": 2}),
}
GIVEN_IDS = {
    "given ids": request(FRANCE, **PENALTIES, report={"token_ids_logprob": [PERIOD, 5, PERIOD]}),
    "given ids alone": request(FRANCE, top=0, report={"token_ids_logprob": [PARIS]}),
    "a masked given id": request(FRANCE, min_new_tokens=3, report={"token_ids_logprob": [END_ID]}),
    "no given ids": request(FRANCE, report={"token_ids_logprob": []}),
}
LEFT_TO_STOCK = {
    "too many log-probs": request(ECHO, top=40, **PENALTIES),
    "too long a bias": request(FRANCE, logit_bias=dict.fromkeys(range(6000, 8000), -9)),
    "a sampling mask": request(ECHO, **PENALTIES, report={"return_sampling_mask": True}),
    "a custom processor": request(
        FRANCE,
        custom_params={"token_ids": [PARIS], "dry_base": "the processor's own"},
        report={"custom_logit_processor": DisallowedTokensLogitsProcessor.to_str()},
    ),
}
# A tiny top-p is greedy too, but its log-probs are those at the temperature.
HOT = {
    "temperature": request(FRANCE, temperature=0.6, top_p=1e-6),
    "temperature with a grammar": request(FRANCE, temperature=1.5, top_p=1e-6, regex="[a-z ]+"),
    "temperature with penalties": request(ECHO, temperature=0.6, top_p=1e-6, **PENALTIES),
}
BEAMS = request(FRANCE, top=None, beam_width=2, max_new_tokens=4)


def answers(server, *groups):
    """Each case's answer by name. The cases of a group run in one batch."""
    found = {}
    for group in groups:
        found |= zip(group, server.generate(list(group.values())), strict=True)
    return found


def assert_same(got, expected):
    assert got["output_ids"] == expected["output_ids"]
    got, expected = got["meta_info"], expected["meta_info"]
    assert got["finish_reason"] == expected["finish_reason"]
    assert got.keys() == expected.keys()
    for key in expected:
        if key.endswith("token_logprobs"):
            _assert_same_entries(got[key], expected[key], key)
        elif key.endswith(("top_logprobs", "ids_logprobs")):
            for got_row, expected_row in zip(got[key], expected[key], strict=True):
                _assert_same_entries(got_row or [], expected_row or [], key)
        elif "sampling" in key:
            assert got[key] == expected[key]


def _assert_same_entries(got, expected, key):
    """Entries are (log-prob, id, text). The model's own rounding depends on the batch."""
    assert [entry[0] for entry in got] == pytest.approx([e[0] for e in expected], abs=5e-4)
    ids, expected_ids = [entry[1] for entry in got], [entry[1] for entry in expected]
    if key.endswith("top_logprobs"):  # any different tokens may fill the places of probability 0
        assert len(set(ids)) == len(ids) and min(ids, default=0) >= 0
        possible = sum(entry[0] > -1e38 for entry in expected)
        ids, expected_ids = ids[:possible], expected_ids[:possible]
    assert ids == expected_ids
