"""Biases on the last tokens of words."""

import math

import pytest
import torch

from decoding import SamplingParams
from decoding.layers import PenaltyLayer
from tests.support.backends import alone, everywhere, on
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import check_histories, check_refused, edited_alone

BIASES = {(1,): 0.5, (0, 1): 1.0, (300, 0, 1): -2.0, (1, 1): 0.25, (1, 0, 300): 3.0, (0, 31): -4.0}


@everywhere
def test_biases_follow_the_history(backend):
    settings = [
        {},
        {"logit_bias": {1: -1, 5: 9}, "repetition_penalty": 1.3},
        {"repetition_penalty": 1.3, "reverse_penalties": True, "top_k": 3},
        {"sequence_bias": [[[0, 0], -math.inf], [[1, 0, 0], 5]]},
    ]
    settings = [{"sequence_bias": BIASES, **each} for each in settings]
    check_histories(backend, settings, rounds=15, letters=(0, 1, 300))


@alone
def test_layer_alone_equals_transformers(backend):
    processor = pytest.importorskip("transformers").SequenceBiasLogitsProcessor(BIASES)
    prompts, logits = [[5, 300, 0], [5, 1, 0], [5, 0, 1], [0, 1, 5]], make_rows("zipf", 4, SMALL)
    edited = edited_alone(backend, PenaltyLayer, [{"sequence_bias": BIASES}] * 4, logits, prompts)
    assert torch.equal(edited, processor(torch.tensor(prompts), logits))


def test_a_dict_becomes_pairs_that_json_can_hold():
    params = SamplingParams(sequence_bias={(1, 2): -math.inf})
    assert params.sequence_bias == (((1, 2), -math.inf),)
    assert SamplingParams.model_validate_json(params.model_dump_json()) == params


@on("cpu")
def test_limits(backend):
    check_refused(backend, {"sequence_bias": {(SMALL, 1): 1}}, f"sequence_bias holds .* {SMALL}")
    check_refused(backend, {"sequence_bias": {(1,) * 1023: 1}}, "needs max_bias_entries=1025")
