"""The epsilon and eta cutoffs."""

import pytest

from decoding.layers import EpsilonCutoffLayer, EtaCutoffLayer
from tests.support.backends import alone, everywhere
from tests.support.samplers import (
    check_kinds_of_rows,
    check_like_transformers,
    check_odd_rows,
    kept_of,
)

TENTHS = [0.4, 0.3, 0.2, 0.1]
FIELDS = ["epsilon_cutoff", "eta_cutoff"]


@everywhere
def test_worked_cases(backend):
    """exp(-entropy) is .278, so an eta of .25 cuts at .139 and one of .64 at .222."""
    settings = [{"epsilon_cutoff": 0.25}, {"eta_cutoff": 0.25}, {"eta_cutoff": 0.64}]
    assert kept_of(backend, TENTHS, settings) == [[0, 1], [0, 1, 2], [0, 1]]


def test_a_probability_equal_to_epsilon_is_kept(backend):
    sets = kept_of(backend, TENTHS, [{"epsilon_cutoff": p} for p in TENTHS])
    assert sets == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]


def test_probabilities_are_those_left_by_earlier_filters(backend):
    settings = [{"epsilon_cutoff": 0.21, **other} for other in ({}, {"top_k": 3}, {"top_p": 0.8})]
    assert kept_of(backend, TENTHS, settings) == [[0, 1], [0, 1, 2], [0, 1, 2]]


def test_the_best_tokens_left_always_survive(backend):
    assert kept_of(backend, [0.4, 0.2, 0.4], [{"epsilon_cutoff": 0.9}]) == [[0, 2]]
    assert kept_of(backend, TENTHS, [{"epsilon_cutoff": 0.9, "typical_p": 0.4}]) == [[1]]


@pytest.mark.parametrize("field", FIELDS)
def test_with_other_filters_on_every_kind_of_row(backend, field):
    settings = [
        {field: 6e-4},
        {field: 0.03, "top_k": 40, "top_p": 0.9, "top_p_mode": "clipped"},
        {field: 2e-3, "typical_p": 0.4, "logprobs": 3, "logprobs_mode": "sampled"},
    ]
    check_kinds_of_rows(backend, settings)


@pytest.mark.parametrize("field", FIELDS)
def test_odd_rows(backend, field):
    check_odd_rows(backend, {field: 0.01})


@pytest.mark.parametrize(
    ("cls", "field", "processor"),
    [
        (EpsilonCutoffLayer, "epsilon_cutoff", "EpsilonLogitsWarper"),
        (EtaCutoffLayer, "eta_cutoff", "EtaLogitsWarper"),
    ],
)
@alone
def test_layer_alone_equals_transformers(backend, cls, field, processor):
    check_like_transformers(backend, cls, field, processor, [3e-5, 3e-4, 0.02, 0.9])
