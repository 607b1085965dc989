"""The options with which a request follows the rules of vLLM or SGLang."""

import pytest
import torch

from decoding import FinishReason, SamplingParams, ops
from tests.support.backends import alone, everywhere
from tests.support.checked import Checked, check_draws, check_step, kept
from tests.support.ops import on_device  # noqa: F401
from tests.support.rows import SMALL, TENTHS, make_rows
from tests.support.samplers import (
    allowed_after,
    check_histories,
    check_kinds_of_rows,
    check_refused,
    kept_of,
)

JOINT = {"top_p_joint": True}


def test_min_tokens_ids_are_masked_at_first_and_finish_nothing(backend):
    params = SamplingParams(temperature=0, min_tokens=2, min_tokens_ids=[8], end_ids=[7])
    checked = Checked(backend, 1, 9).setup([0], params)
    for _ in range(4):
        result = checked.step(torch.arange(9.0)[None], [0])
    assert checked.decoder.output_ids(0) == [6, 6, 8, 8]
    assert result.finish_reasons == FinishReason.NONE
    check_refused(backend, {"min_tokens": 1, "min_tokens_ids": range(65)}, "max_end_ids=65")


def test_a_bad_word_of_the_output_does_not_start_in_the_prompt(backend):
    words = {"bad_words": [[1, 2, 3], [9]], "bad_words_scope": "output"}
    assert 3 in allowed_after(backend, words, [1], [2])
    assert allowed_after(backend, words, [1], [1, 2]) == [0, 1, 2, 4, 5, 6, 7, 8]


@everywhere
def test_history_rules_and_the_reversed_order_follow_the_oracle(backend):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 6, "frequency_penalty": 2}
    bias = {"logit_bias": {0: -12, 1: 3, 300: 1.5}}
    reports = {"logprobs": 6, "logprobs_mode": "processed"}
    settings = [
        penalties | {"repetition_scope": "output"},
        penalties | bias | {"reverse_penalties": True},
        penalties | bias | {"reverse_penalties": True, "repetition_scope": "output", "top_k": 3},
        bias | {"reverse_penalties": True, "repetition_penalty": 0.5, "temperature": 0},
        {"bad_words": [[0, 1], [31, 31, 0]], "bad_words_scope": "output"},
    ]
    check_histories(backend, [each | reports for each in settings])


def test_the_reversed_order_by_hand(backend):
    """Token 0 has (1 - 3) * 2 + 5 = 1 and beats 0.5; in the usual order it has 6 / 2 - 3 = 0."""
    request = {
        "temperature": 0,
        "repetition_penalty": 2,
        "presence_penalty": 3,
        "logit_bias": {0: 5},
    }
    settings = [request | {"reverse_penalties": True}, request]
    result = check_step(backend, torch.tensor([[1.0, 0.5]]), settings, outputs=[[0], [0]])
    assert result.token_ids.tolist() == [0, 1]


def test_a_joint_top_p_is_measured_before_top_k(backend):
    request = {"top_k": 3, "top_p": 0.75}
    settings = [
        request | JOINT,
        request,
        {"top_k": 2, "top_p": 0.95, **JOINT},
        {"top_p": 0.5, **JOINT},
    ]
    assert kept_of(backend, [0.4, 0.3, 0.2, 0.1], settings) == [[0, 1, 2], [0, 1], [0, 1], [0, 1]]


def test_joint_filters_on_every_kind_of_row(backend):
    others = [
        {"top_k": 20, "top_p": 0.6, "logprobs": 3},
        {"top_k": 20, "top_p": 0.3, "top_p_mode": "clipped", "presence_penalty": 1},
        {"top_k": 900, "top_p": 0.35, "logprobs": 2, "logprobs_mode": "sampled"},
        {"top_k": 600, "top_p": 0.99, "top_p_mode": "clipped"},
        {"top_k": 50, "top_p": 0.8, "min_p": 0.02},
        {"top_k": 50, "top_p": 0.8, "min_p": 0.02, "min_p_last": True},
    ]
    check_kinds_of_rows(backend, [each | JOINT for each in others])


def test_joint_draws_follow_the_oracle(backend):
    params = SamplingParams(top_k=12, top_p=0.45, seed=1, logprobs=1, **JOINT)
    check_draws(backend, make_rows("zipf", 1, SMALL)[0], params)


@alone
def test_the_operators_take_a_joint_top_p(on_device):  # noqa: F811
    logits = on_device(TENTHS.expand(64, -1))
    for joint, ids in ((True, [0, 1, 2]), (False, [0, 1])):
        filters = {"top_k": 3, "top_p": 0.75, "top_p_joint": joint}
        assert kept(ops.filtered_probs(logits, **filters)[0]) == ids
        drawn = ops.top_p_sampling_reject(logits.exp(), seed=1, **filters)
        assert drawn.unique().tolist() == ids
        tokens = on_device(torch.zeros(64, 1, dtype=torch.int64))
        ops.sample_greedy(logits, tokens, 0, temperature=1, random_seed=1, **filters)
        assert tokens.unique().tolist() == ids


def test_a_penalty_cannot_both_count_and_ignore_the_prompt():
    with pytest.raises(ValueError, match="penalize_prompt cannot go with"):
        SamplingParams(penalize_prompt=True, repetition_scope="output")
