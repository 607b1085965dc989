"""XTC."""

import math

import numpy as np
import torch

from decoding import SamplingParams
from decoding.layers import XtcLayer
from tests.support.backends import alone, everywhere
from tests.support.checked import assert_follows, check_step, draw_many
from tests.support.rows import TENTHS
from tests.support.samplers import check_kinds_of_rows, check_odd_rows, edited_alone, kept_of


def always(threshold, **others):
    return {"xtc_probability": 1, "xtc_threshold": threshold, **others}


@everywhere
def test_only_the_last_token_that_reaches_the_threshold_stays(backend):
    settings = [always(threshold) for threshold in (0, 0.1, 0.15, 0.25, 0.35, 0.45, 0.6)]
    sets = kept_of(backend, [0.4, 0.3, 0.2, 0.1, 0], settings)
    assert sets == [[3], [3], [2, 3], [1, 2, 3], *[[0, 1, 2, 3]] * 3]


def test_of_equal_tokens_the_highest_id_stays(backend):
    assert kept_of(backend, [0.3, 0.3, 0.1, 0.3], [always(0.2)]) == [[2, 3]]
    assert kept_of(backend, [0.5, 0.5], [always(0.5)]) == [[1]]


def test_it_follows_the_other_filters_and_spares_greedy_rows(backend):
    settings = [always(0.35, top_k=2), always(0.35, typical_p=0.4), always(0.1, temperature=0)]
    assert kept_of(backend, [0.4, 0.3, 0.2, 0.1], settings) == [[1], [2], [0]]


def test_a_rest_too_unlikely_for_float32_is_still_drawn(backend):
    settings = [always(0, logprobs=1, logprobs_mode="sampled")]
    assert check_step(backend, torch.tensor([[0.0, -300, -200]]), settings).token_ids.item() == 1


def test_it_acts_in_its_share_of_steps(backend):
    params = SamplingParams(xtc_probability=0.7, xtc_threshold=0.15, seed=5)
    tokens = draw_many(backend, TENTHS[0], params, backend.draws(4))
    expected = 0.3 * np.array([0.4, 0.3, 0.2, 0.1]) + 0.7 * np.array([0, 0, 2 / 3, 1 / 3])
    assert_follows(tokens, expected)


def test_with_other_filters_on_every_kind_of_row(backend):
    settings = [
        always(0.02, logprobs=3, logprobs_mode="sampled"),
        always(3e-4, top_p=0.7),
        always(0.03, top_k=9, top_p=0.9, top_p_mode="clipped"),
        always(0.011, typical_p=0.5, epsilon_cutoff=3e-4, eta_cutoff=1e-3, top_n_sigma=5),
        *[{"xtc_probability": 0.5, "xtc_threshold": 0.02}] * 3,
    ]
    check_kinds_of_rows(backend, settings)


def test_odd_rows(backend):
    check_odd_rows(backend, always(0.05))


@alone
def test_layer_alone(backend):
    edited = edited_alone(backend, XtcLayer, [always(0.15)], TENTHS)
    assert edited[0].tolist() == [-math.inf, -math.inf, *TENTHS[0, 2:].tolist()]


def test_ties_below_the_threshold_stay_at_a_tiny_temperature(backend):
    settings = [{"xtc_probability": 1, "xtc_threshold": 0.3, "temperature": 1e-8}]
    assert check_step(backend, torch.full((1, 4), 7.3), settings).probs.count_nonzero() == 4
