"""The temperature after the filters, and by the entropy."""

import math

import pytest
import torch

from tests.support.backends import everywhere
from tests.support.checked import check_draws, check_step, kept, seeded
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import check_kinds_of_rows, check_odd_rows

FALLING = torch.tensor([[0.4, 0.3, 0.2, 0.1]])
LAST = {"temperature_last": True}
FILTERS = [
    {},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "min_p_last": True},
    {"top_p": 0.8, "top_p_mode": "clipped"},
    {"top_k": 600, "typical_p": 0.3},
    {"min_p": 0.01, "xtc_probability": 1, "xtc_threshold": 0.02},
]


def normalised(weights):
    return weights / weights.sum()


def test_the_last_temperature_does_not_change_what_is_kept(backend):
    settings = [{"top_p": 0.8, "temperature": t, **LAST} for t in (0.5, 4, 1e-30, 0)]
    probs = check_step(backend, FALLING.log(), settings).probs
    assert [kept(row) for row in probs] == [[0, 1, 2], [0, 1, 2], [0], [0]]
    torch.testing.assert_close(probs[0, :3], normalised(FALLING[0, :3] ** 2))


@pytest.mark.parametrize(
    ("settings", "low", "high", "left"),
    [
        ({"dynatemp_range": 0.5}, 0.5, 1.5, 4),
        ({"dynatemp_range": 2, "temperature": 0.8, "dynatemp_exponent": 3}, 0, 2.8, 4),
        ({"dynatemp_range": 2, "temperature": 0, "dynatemp_exponent": 0}, 0, 2, 4),
        ({"dynatemp_range": 0.5, "top_k": 3, **LAST}, 0.5, 1.5, 3),
        ({"dynatemp_range": 0.5, "bad_words": [[3]]}, 0.5, 1.5, 3),
    ],
)
def test_the_entropy_sets_the_temperature_as_in_llama_cpp(backend, settings, low, high, left):
    p = normalised(FALLING[0, :left])
    share = -(p * p.log()).sum() / math.log(left)
    temperature = low + (high - low) * share ** settings.get("dynatemp_exponent", 1)
    probs = check_step(backend, FALLING.log(), [settings]).probs[0]
    torch.testing.assert_close(probs[:left], normalised(p ** (1 / temperature)))


@everywhere
def test_every_kind_of_row_under_other_filters(backend):
    dynamic = {"dynatemp_range": 0.6, "temperature": 1.2}
    temperatures = {"temperature": 0.6, **LAST}, dynamic, dynamic | LAST
    check_kinds_of_rows(backend, [each | t for each in FILTERS for t in temperatures])


@everywhere
@pytest.mark.parametrize("last", [False, True])
def test_odd_rows(backend, last):
    check_odd_rows(backend, {"dynatemp_range": 0.5, "temperature_last": last})


def test_a_low_temperature_after_a_filter_that_removes_the_best_token(backend):
    filters = {"typical_p": 0.4}, {"xtc_probability": 1, "xtc_threshold": 0.25}
    settings = [each | {"temperature": t, **LAST} for each in filters for t in (1e-4, 0)]
    assert [kept(row) for row in check_step(backend, FALLING.log(), settings).probs] == [[1]] * 4


@everywhere
def test_log_probs_in_every_mode(backend):
    temperatures = {"temperature": 0.5, **LAST}, {"dynatemp_range": 0.5, "temperature": 0.7}
    settings = [
        {"logprobs": 3, "logprobs_mode": mode, "top_k": 20, "logit_bias": {3: 2.0}, **each}
        for mode in ("raw", "processed", "sampled")
        for each in temperatures
    ]
    check_step(backend, make_rows("zipf", 1, SMALL), settings)


@everywhere
def test_a_request_that_is_greedy_by_its_cut_has_processed_log_probs_at_its_temperature(backend):
    reports = {"logprobs": 0, "logprobs_mode": "processed", "temperature": 0.5}
    settings = [reports | each for each in ({"top_p": 0}, {"top_k": 1}, {"temperature": 0})]
    result = check_step(backend, FALLING.log(), settings)
    assert result.token_ids.tolist() == [0] * 3
    assert result.log_probs.exp().tolist() == pytest.approx([16 / 30, 16 / 30, 0.4])


@pytest.mark.parametrize("settings", [{"temperature": 2, **LAST}, {"dynatemp_range": 0.9}])
def test_draws_follow_the_distribution(backend, settings):
    check_draws(backend, make_rows("zipf", 1, SMALL)[0], *seeded([settings | {"top_p": 0.9}]))
