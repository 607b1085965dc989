"""Log-probs in their three modes."""

import math

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import everywhere
from tests.support.checked import Checked, check_step, seeded
from tests.support.rows import LARGE, SMALL, TENTHS, make_rows

MODES = ("raw", "processed", "sampled")
EDITS = {"temperature": 0.75, "repetition_penalty": 1.5, "logit_bias": {1: -math.inf, 8: 3.0}}
FILTERS = [
    {},
    {"temperature": 0},
    {"top_k": 7},
    {"top_k": 600},
    {"top_p": 0.9},
    {"top_p": 0.4, "top_p_mode": "clipped"},
    {"min_p": 0.1},
]


@everywhere
def test_the_three_modes_on_one_row(backend):
    shared = {"logprobs": 4, "temperature": 0.5, "logit_bias": {0: -math.inf}, "top_k": 2}
    result = check_step(backend, TENTHS, [{"logprobs_mode": mode, **shared} for mode in MODES])
    assert result.top_ids[:, :4].tolist() == [[0, 1, 2, 3], [1, 2, 3, -1], [1, 2, -1, -1]]
    expected = [[0.4, 0.3, 0.2, 0.1], [9 / 14, 4 / 14, 1 / 14, 0], [9 / 13, 4 / 13, 0, 0]]
    torch.testing.assert_close(result.top_log_probs[:, :4].exp(), torch.tensor(expected))


@everywhere
def test_greedy_reports_the_unscaled_row_or_certainty(backend):
    shared = {"logprobs": 0, "temperature": 0, "logit_bias": {0: -math.inf}}
    result = check_step(backend, TENTHS, [{"logprobs_mode": mode, **shared} for mode in MODES])
    assert result.log_probs.exp().tolist() == pytest.approx([0.3, 0.5, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "vocab", "dtype"),
    [
        ("sorted", SMALL, torch.float32),
        ("tied", SMALL, torch.float16),
        ("equal", SMALL, torch.bfloat16),
        ("sorted", LARGE, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_with_every_filter(backend, mode, kind, vocab, dtype):
    settings = [{**EDITS, **f, "logprobs": 20, "logprobs_mode": mode} for f in FILTERS]
    prompts = [[0, 2, 5]] * len(settings)
    check_step(backend, make_rows(kind, 1, vocab, dtype), settings, prompts)


def test_on_real_logits(backend, real_logits):
    settings = [{**f, "logprobs": 20, "logprobs_mode": mode} for f in FILTERS for mode in MODES]
    check_step(backend, real_logits[-len(settings) :], settings)


def test_each_request_gets_as_many_as_it_asked_for(backend):
    result = check_step(backend, TENTHS, [{"logprobs": n} for n in (None, 0, 1, 3, 20)])
    assert (result.top_ids >= 0).sum(1).tolist() == [0, 0, 1, 3, 4]
    assert (result.log_probs < 0).tolist() == [False, True, True, True, True]


@pytest.mark.parametrize("limit", [0, 512])
def test_max_logprobs_sets_the_width(backend, limit):
    settings = [{"logprobs": limit, "top_k": 5}]
    result = check_step(backend, make_rows("tied", 1, SMALL), settings, max_logprobs=limit)
    assert result.top_ids.shape == result.top_log_probs.shape == (1, limit)


def test_a_token_too_unlikely_for_float32_keeps_its_log_prob(backend):
    settings = [{"logprobs": 2, "logit_bias": {0: -math.inf}}]
    assert check_step(backend, torch.tensor([[0.0, -500]]), settings).log_probs.item() == -500


def test_an_infinite_logit_takes_all_the_probability(backend):
    logits = torch.tensor([[1, math.inf, 2, math.inf]])
    result = check_step(backend, logits, [{"logprobs": 3, "logprobs_mode": m} for m in MODES])
    assert result.log_probs.tolist() == [0, 0, 0]
    assert result.top_ids[:, :2].tolist() == [[1, -1]] * 3


@everywhere
def test_the_sum_follows_draws_appends_and_rewinds(backend):
    slots = [0, 1, 2]
    checked = Checked(backend, 3, 30)
    checked.setup(slots, seeded([{"logprobs_mode": mode} for mode in MODES], logprobs=0, top_k=5))
    logits = make_rows("zipf", 3, 30)
    first, second = (checked.step(logits, slots) for _ in range(2))
    torch.testing.assert_close(second.cum_log_probs, first.log_probs + second.log_probs)
    checked.append(slots, [[1, 2]] * 3)
    checked.step(logits, slots)
    checked.rewind(slots, 4)
    assert torch.equal(checked.step(logits, slots).cum_log_probs, second.cum_log_probs)


def test_the_sum_is_unknown_inside_resumed_outputs(backend):
    checked = Checked(backend, 3, 4)
    checked.setup([0, 1, 2], SamplingParams(logprobs=0), None, [[1, 2]] * 3, [-7.0] * 3)
    checked.rewind([1], 1)
    checked.rewind([2], 2)
    sums = checked.step(torch.zeros(3, 4), [0, 1, 2]).cum_log_probs + math.log(4)
    assert sums.tolist() == pytest.approx([-7, math.nan, 0], abs=1e-5, nan_ok=True)


def test_a_very_deep_rewind_never_reports_a_wrong_sum(backend):
    decoder, logits = backend.decoder(2, 4), backend.tensor(torch.zeros(2, 4))
    decoder.setup([0, 1], SamplingParams(logprobs=0))
    decoder.forward(logits, [0, 1])
    decoder.append([0, 1], [[1] * 1000, [1] * 1100])
    decoder.rewind([0, 1], [1000, 1100])
    sums = decoder.forward(logits, [0, 1]).cum_log_probs.tolist()
    assert sums == pytest.approx([-2 * math.log(4), math.nan], abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("last", ["drawn", "appended"])
def test_the_sum_is_known_for_exactly_1024_tokens_back(backend, last):
    decoder, logits = backend.decoder(2, 4), backend.tensor(torch.zeros(2, 4))
    decoder.setup([0, 1], SamplingParams(logprobs=0))
    decoder.forward(logits, [0, 1])
    decoder.forward(logits, [0, 1])
    decoder.append([0, 1], [[1] * 1022, [1] * 1023])
    if last == "drawn":
        decoder.forward(logits, [0, 1])
    else:
        decoder.append([0, 1], [1, 1])
    decoder.rewind([0, 1], [1024, 1025])
    sums = decoder.forward(logits, [0, 1]).cum_log_probs.tolist()
    assert sums == pytest.approx([-2 * math.log(4), math.nan], abs=1e-5, nan_ok=True)


def test_sampled_log_probs_skip_no_token_whose_weight_underflows(backend):
    logits = torch.zeros(1, SMALL)
    logits[0, [0, 300, 600, 1]] = torch.tensor([20.0, 10, 9, 8])
    decoder = backend.decoder(1, SMALL)
    decoder.setup([0], seeded([{"top_k": 4}], temperature=0.1, logprobs=3, logprobs_mode="sampled"))
    result = decoder.forward(backend.tensor(logits), [0])
    assert result.top_ids[0, :3].tolist() == [0, 300, 600]
    assert result.top_log_probs[0, :3].tolist() == pytest.approx([0, -100, -110], abs=1e-3)
