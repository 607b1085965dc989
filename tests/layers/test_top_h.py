"""Top-h sampling."""

from decoding.layers import TopHLayer
from tests.support.backends import alone, everywhere
from tests.support.checked import check_draws, seeded
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import (
    check_kinds_of_rows,
    check_like_transformers,
    check_odd_rows,
    kept_of,
)


def test_worked_cases(backend):
    settings = [{"top_h": h} for h in (0.1, 0.6, 0.9, 1)]
    assert kept_of(backend, [0.1, 0.3, 0.2, 0.4], settings) == [
        [3],
        [1, 3],
        [1, 2, 3],
        [0, 1, 2, 3],
    ]


def test_ties_go_to_the_lower_id_and_at_most_100_tokens_stay(backend):
    settings = [{"top_h": 0.255}, {"top_h": 1}]
    assert kept_of(backend, [1 / SMALL] * SMALL, settings) == [[*range(25)], [*range(100)]]


@everywhere
def test_every_kind_of_row_under_other_filters(backend):
    others = [
        {},
        {"temperature": 1.4, "top_k": 5},
        {"top_k": 700, "top_p": 0.4},
        {"top_p": 0.9, "logprobs": 3, "logprobs_mode": "sampled"},
        {"top_n_sigma": 2, "min_p": 0.1, "typical_p": 0.8},
    ]
    check_kinds_of_rows(backend, [{"top_h": 0.777, **each} for each in others])


def test_odd_rows(backend):
    check_odd_rows(backend, {"top_h": 0.5})


def test_draws_follow_the_distribution(backend):
    check_draws(backend, make_rows("flat", 1, SMALL)[0], *seeded([{"top_h": 0.8, "top_p": 0.7}]))


@alone
def test_layer_alone_equals_transformers(backend):
    check_like_transformers(backend, TopHLayer, "top_h", "TopHLogitsWarper", [0.05, 0.4, 0.7, 0.95])
