"""The kernels' shortlist, at each edge where its guess misses and it has to give way."""

import pytest
import torch

from tests.support.backends import on
from tests.support.checked import check_step
from tests.support.rows import MEDIUM, make_rows, pack_bitmask

pytestmark = on("emulated", "gpu")
SIZE = 6144
SAMPLED = torch.arange(MEDIUM) // 8 % (MEDIUM // 4096) == 0  # the ids behind the guess
REPORTS = {"logprobs": 3, "logprobs_mode": "sampled", "return_rank": True}
CUTS = [{"top_k": 1000}, {"top_k": 1000, "top_p": 0.9, **REPORTS}, {"top_p": 0.9, **REPORTS}]


def noise():
    return make_rows("flat", 1, MEDIUM)


def raised(chosen, count, by=12):
    """A flat row in which `count` of the chosen tokens, spread evenly, stand far above the rest."""
    ids, row = chosen.nonzero()[:, 0], noise()
    row[0, ids[torch.arange(count) * len(ids) // count]] += by
    return row


@pytest.mark.parametrize("count", [999, 1000, 2000])
def test_a_sample_that_holds_all_the_best_tokens_guesses_too_high(backend, count):
    check_step(backend, raised(SAMPLED, count), CUTS)


@pytest.mark.parametrize("count", [2000, SIZE, 3 * SIZE])
def test_a_sample_that_holds_none_of_them_guesses_too_low(backend, count):
    check_step(backend, raised(~SAMPLED, count), CUTS)


@pytest.mark.parametrize("count", [700, SIZE, SIZE + 1])
def test_a_row_whose_finite_tokens_just_fit_or_do_not(backend, count):
    row = raised(~SAMPLED, count)
    check_step(backend, row.masked_fill(row < 6, -torch.inf), CUTS)


@pytest.mark.parametrize("ties", [512, 513])
def test_as_many_ties_at_the_cut_as_can_be_sorted_and_one_more(backend, ties):
    row = make_rows("zipf", 1, MEDIUM)
    ids = row[0].argsort(descending=True)
    row[0, ids[800 : 800 + ties]] = row[0, ids[800]] - 0.3
    row[0, ids[800 + ties :]] -= 1
    check_step(backend, row, [{"top_k": k} for k in (801, 1000, 800 + ties, 801 + ties)])


def test_each_side_of_the_k_at_which_it_takes_over_and_gives_up(backend):
    settings = [{"top_k": k, "top_p": 0.99} for k in (128, 129, 3000, SIZE)]
    check_step(backend, make_rows("sorted", 1, MEDIUM, torch.bfloat16).float(), settings)


def test_it_serves_edits_masks_a_clipped_token_and_the_late_filters(backend):
    wide = {"temperature": 1.5, "top_k": 700, **REPORTS}
    settings = [
        wide | {"repetition_penalty": 1.5, "logit_bias": {40000: 20}},
        wide | {"top_p": 0.6, "top_p_mode": "clipped", "min_p": 1e-3, "min_p_last": True},
        wide | {"xtc_probability": 1, "xtc_threshold": 0.02, "epsilon_cutoff": 1e-4},
        wide | {"top_k": 40, "typical_p": 0.7, "top_p": 0.9, "top_p_mode": "clipped"},
        wide | {"top_k": 0, "top_p": 0.45, "min_p": 1e-4},
    ]
    masks = pack_bitmask((torch.arange(MEDIUM) % 3 != 1).expand(len(settings), -1))
    prompts = [list(range(0, 3000, 7))] * len(settings)
    check_step(backend, make_rows("sorted", 1, MEDIUM), settings, prompts, bitmask=masks)


@pytest.mark.parametrize("count", [300, 5000])
def test_a_typical_band_above_the_guess_and_one_that_reaches_below_it(backend, count):
    settings = [{"typical_p": p} for p in (0.05, 0.5, 0.95)]
    check_step(backend, raised(SAMPLED, min(count, 2000), by=4), settings)
    check_step(backend, raised(~SAMPLED, count, by=9), settings)
