"""Bias, the three penalties, minimum length and temperature."""

import math

import numpy as np
import pytest
import torch

from decoding import SamplingParams
from decoding.layers import PenaltyLayer
from tests import oracle
from tests.support.backends import alone, everywhere, not_emulated
from tests.support.checked import (
    Checked,
    check_draws,
    check_step,
    kept,
    label,
    run_four_steps,
    seeded,
)
from tests.support.rows import DTYPES, LARGE, LONG, SMALL, make_rows

PENALTIES = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"presence_penalty": 1.5},
    {"frequency_penalty": 0.75},
    {"presence_penalty": -0.5, "frequency_penalty": -0.25},
    {"presence_penalty": 1.0, "frequency_penalty": 0.5, "penalize_prompt": True},
    {"repetition_penalty": 2.0, "presence_penalty": 0.5, "logit_bias": {1: 4.0, 2: -4.0}},
    {"logit_bias": {0: -math.inf, 5: 2.5}, "temperature": 0.5},
    {"end_ids": [3, 4], "min_tokens": 50, "temperature": 2.0},
]


@pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
@everywhere
def test_a_huge_penalty_forbids_repeats(backend, name):
    assert run_four_steps(backend, temperature=0, **{name: 1e9})[0] == [4, 0, 2, 1]


@pytest.mark.parametrize(("min_tokens", "output"), [(3, [4, 1, 2, 0]), (1, [4, 0])])
@everywhere
def test_min_tokens_masks_the_end_id(backend, min_tokens, output):
    assert run_four_steps(backend, temperature=0, end_ids=[0], min_tokens=min_tokens)[0] == output


def test_min_tokens_counts_the_output_and_not_the_prompt(backend):
    settings = [{"end_ids": [0, 2], "min_tokens": 2}] * 2
    result = check_step(backend, torch.zeros(1, 4), settings, [[1] * 9] * 2, [[1], [1, 1]])
    assert [kept(row) for row in result.probs] == [[1, 3], [0, 1, 2, 3]]


@everywhere
def test_bias_moves_the_top_two(backend):
    _, allowed = run_four_steps(backend, top_k=2, logit_bias=dict.fromkeys(range(2, 6), 2.0))
    assert allowed == [[4, 5], [2, 3], [2, 3], [2, 3]]


@everywhere
def test_repetition_applies_once_per_id(backend):
    logits = torch.tensor([[0.01, 0.88, 0.92, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]])
    history = [2, 2, 2, 1, 1]
    settings = [{"repetition_penalty": 2.4}] * 2
    result = check_step(backend, logits, settings, [history, []], [[], history])
    for row in result.probs:
        assert row[:3].tolist() == pytest.approx([0.069310, 0.099013, 0.100677], abs=2e-6)


@everywhere
def test_penalties_follow_the_drawn_tokens(backend):
    slots = list(range(len(PENALTIES)))
    checked = Checked(backend, len(slots), 7)
    checked.setup(slots, seeded(PENALTIES), prompts=[[1, 2, 2, 6]] * len(slots))
    for step in range(backend.pick(emulated=3, cpu=12, gpu=12)):
        checked.step(make_rows("flat", len(slots), 7, seed=step) * 4, slots)


@pytest.mark.parametrize(("vocab", "dtype"), [(SMALL, "fp32"), (SMALL, "fp16"), (LARGE, "bf16")])
def test_filters_see_the_edited_logits(backend, vocab, dtype):
    """The best tokens are pushed down and poor ones lifted, so no raw maximum is a safe bound."""
    logits = make_rows("zipf", 1, vocab, DTYPES[dtype])
    order = logits[0].argsort(descending=True).tolist()
    edits = {
        "repetition_penalty": 2.0,
        "frequency_penalty": 0.25,
        "logit_bias": {**dict.fromkeys(order[-600:], 8.0), order[1]: -math.inf, vocab - 1: 6.0},
    }
    filters = [{"temperature": 0}, {"top_k": 50}, {"top_k": 800}, {"top_p": 0.9}, {"top_p": 0.3}]
    settings = [{**edits, **f} for f in (*filters, {"min_p": 0.1})]
    check_step(backend, logits, settings, [order[:1400:2]] * 6, [order[:40] * 2] * 6)


@pytest.mark.parametrize("settings", [{}, {"top_k": 12}, {"top_p": 0.8}], ids=label)
@not_emulated
def test_draws_follow_the_penalties(backend, settings):
    row = make_rows("sorted", 1, 600)[0]
    edits = {"repetition_penalty": 1.2, "logit_bias": {1: -math.inf, 599: 7.0}}
    params = SamplingParams(seed=5, **edits, **settings)
    check_draws(backend, row, params, prompt=[0, 2, 300], count=2048)


def test_embedding_bias_adds_to_logit_bias(backend):
    dense = make_rows("tied", 1, SMALL, seed=1)[0]
    dense[7] = -math.inf
    settings = [
        {"embedding_bias": dense},
        {"embedding_bias": dense, "logit_bias": {3: 2.0, 7: 5.0}, "repetition_penalty": 2.0},
        {"embedding_bias": dense, "top_k": 40},
        {},
    ]
    check_step(backend, make_rows("tied", 4, SMALL), settings, [[3, 4]] * 4, dense_bias=True)


@pytest.mark.parametrize("limit", [2**15, 2**16])
def test_counts_pass_sixteen_bits_and_come_back(backend, limit):
    params = SamplingParams(seed=0, frequency_penalty=2.0**-15, presence_penalty=0.5)
    checked = Checked(backend, 1, 8, max_seq_len=LONG)
    checked.setup([0], params, outputs=[[4] * (limit - 2)])
    for change in (lambda: checked.append([0], [[4] * 5]), lambda: checked.rewind([0], 5)):
        change()
        checked.step(torch.zeros(1, 8), [0])
        checked.rewind([0], 1)
    checked.rewind([0], limit - 2)
    assert checked.step(torch.zeros(1, 8), [0]).probs[0].tolist() == pytest.approx([1 / 8] * 8)


def test_several_counts_may_pass_fifteen_bits_at_once(backend):
    params = SamplingParams(seed=0, frequency_penalty=2.0**-15)
    checked = Checked(backend, 1, 8, max_seq_len=LONG)
    checked.setup([0], params, outputs=[[4, 5, 0] * 33000 + [5] * 9000])
    checked.step(torch.zeros(1, 8), [0])
    checked.setup([0], params, outputs=[[4] * 40000]).step(torch.zeros(1, 8), [0])


def test_a_prompt_may_hold_one_token_over_65535_times(backend):
    settings = [{"frequency_penalty": 2.0**-15, "penalize_prompt": True}, {"repetition_penalty": 2}]
    prompts = [[4] * 70000, [4] * 65536]
    check_step(backend, torch.ones(1, 8), settings, prompts, max_seq_len=LONG)


@pytest.mark.parametrize("dtype", DTYPES)
@alone
def test_layer_alone_edits_in_place(backend, dtype):
    params = seeded([*PENALTIES, {"temperature": 0, "presence_penalty": 1.0}, {}])
    slots = list(range(len(params)))[::-1]
    layer = backend.layer(PenaltyLayer, len(slots), 40, max_rows=len(slots) + 1)
    layer.setup(slots, params, prompts=[[1, 2, 2]] * len(slots))
    layer.append(slots, [[2, 6, 6, 9]] * len(slots))
    layer.rewind(slots, 1)
    original = make_rows("flat", len(slots) + 1, 43, DTYPES[dtype]) * 8
    logits = backend.tensor(original).clone()

    assert layer.forward(logits, [*slots, -1]) is logits

    expected = original.float().numpy().copy()
    for row, p in enumerate(params):
        edited = oracle.Request(p, [1, 2, 2], [2, 6, 6]).edited(expected[row, :40])
        expected[row, :40] = edited / np.float32(p.temperature or 1)
    torch.testing.assert_close(logits.cpu(), torch.from_numpy(expected).to(DTYPES[dtype]))


@alone
def test_layer_alone_does_not_overflow(backend):
    layer = backend.layer(PenaltyLayer, 1, 2)
    layer.setup([0], SamplingParams(temperature=1e-5))
    logits = layer.forward(backend.tensor([[3, 11]], torch.float16), [0])
    assert logits.float().softmax(-1).tolist() == [[0, 1]]


@alone
def test_a_layer_alone_refuses_logits_that_need_a_gradient(backend):
    layer = backend.layer(PenaltyLayer, 1, 9)
    layer.setup([0], SamplingParams(temperature=2))
    logits = backend.tensor(torch.ones(1, 9)).requires_grad_() * 1
    with pytest.raises(ValueError, match="logits need a gradient"):
        layer.forward(logits, [0])
    with torch.no_grad():
        assert layer.forward(logits, [0])[0, 0] == 0.5
