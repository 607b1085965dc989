"""Typical sampling."""

import torch

from decoding import SamplingParams
from decoding.layers import TypicalLayer
from tests.support.backends import alone, everywhere
from tests.support.checked import check_draws, check_step
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import (
    check_kinds_of_rows,
    check_like_transformers,
    check_odd_rows,
    kept_of,
)


@everywhere
def test_the_best_token_need_not_be_typical(backend):
    """The entropy is 1.28, and the surprises are .92, 1.20, 1.61 and 2.30."""
    settings = [{"typical_p": p} for p in (1e-9, 0.4, 0.6, 0.95)]
    assert kept_of(backend, [0.4, 0.3, 0.2, 0.1], settings) == [
        [1],
        [1, 2],
        [0, 1, 2],
        [0, 1, 2, 3],
    ]


def test_all_ties_at_the_edge_are_kept(backend):
    assert kept_of(backend, [0.2, 0.4, 0.2, 0.2], [{"typical_p": 0.1}]) == [[0, 2, 3]]
    result = check_step(backend, make_rows("equal", 1, SMALL), [{"typical_p": 0.1}])
    assert result.probs.count_nonzero() == SMALL


def test_with_other_filters_on_every_kind_of_row(backend):
    settings = [
        {"typical_p": 0.2, "logprobs": 4, "logprobs_mode": "sampled"},
        {"typical_p": 0.95, "temperature": 1.7},
        {"typical_p": 0.7, "top_k": 30, "temperature": 0.6},
        {"typical_p": 0.9, "top_p": 0.8, "top_p_mode": "clipped"},
        {"typical_p": 0.5, "min_p": 0.01, "min_p_last": True, "top_k": 700},
    ]
    check_kinds_of_rows(backend, settings)


def test_extreme_temperatures(backend):
    settings = [{"typical_p": 0.5, "temperature": t} for t in (0, 1e-30, 1e-3, 50)]
    check_step(backend, torch.tensor([[3.0, 11, 10, 11, -4]]), settings)


def test_draws_follow_the_kept_set(backend):
    check_draws(backend, make_rows("zipf", 1, SMALL)[0], SamplingParams(typical_p=0.5, seed=3))


def test_odd_rows(backend):
    check_odd_rows(backend, {"typical_p": 0.6})


@alone
def test_layer_alone_equals_transformers(backend):
    values = [0.01, 0.2, 0.5, 0.9, 0.99]
    check_like_transformers(backend, TypicalLayer, "typical_p", "TypicalLogitsWarper", values)
