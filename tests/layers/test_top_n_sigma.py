"""Top-n-sigma."""

import math

import torch

from decoding.layers import TopNSigmaLayer
from tests.support.backends import alone, everywhere
from tests.support.checked import check_step, kept
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import check_kinds_of_rows, check_odd_rows, edited_alone

ROW = torch.tensor([[2.0, 4, 4, 4, 5, 5, 7, 9, -math.inf]])  # sigma is 2


@everywhere
def test_the_temperature_does_not_change_the_set(backend):
    settings = [{"top_n_sigma": n, "temperature": t} for n in (0.9, 2.1) for t in (0.5, 1, 7)]
    sets = [kept(row) for row in check_step(backend, ROW, settings).probs]
    assert sets == [[7]] * 3 + [[4, 5, 6, 7]] * 3


def test_a_logit_at_the_bound_is_kept(backend):
    assert kept(check_step(backend, ROW, [{"top_n_sigma": 1}]).probs[0]) == [6, 7]


def test_masked_logits_do_not_count(backend):
    settings = {"top_n_sigma": 1.1, "bad_words": [[9]]}
    logits = torch.cat((ROW, torch.tensor([[-500.0]])), 1)
    assert kept(check_step(backend, logits, [settings]).probs[0]) == [6, 7]


def test_with_other_filters_on_every_kind_of_row(backend):
    others = [{}, {"top_k": 600}, {"top_p": 0.9}, {"top_k": 20, "min_p": 0.01, "logprobs": 3}]
    check_kinds_of_rows(backend, [{"top_n_sigma": 2.9, "temperature": 2, **o} for o in others])


def test_odd_rows(backend):
    check_odd_rows(backend, {"top_n_sigma": 1})


@alone
def test_layer_alone_with_a_large_offset(backend):
    logits = make_rows("flat", 2, SMALL) + torch.tensor([[0], [3000]])
    edited = edited_alone(backend, TopNSigmaLayer, [{"top_n_sigma": 1.5}] * 2, logits)
    floor = logits.amax(1, True) - 1.5 * logits.double().std(1, correction=0, keepdim=True)
    assert torch.equal(edited, logits.masked_fill(logits < floor, -math.inf))
