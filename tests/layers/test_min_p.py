"""Min-p, before or after the other filters."""

import math

import pytest
import torch

from decoding.layers import MinPLayer
from tests.support.backends import alone, everywhere
from tests.support.checked import check_step, kept, seeded
from tests.support.rows import DTYPES, SMALL, TENTHS, make_rows


@everywhere
def test_the_order_with_top_p_matters(backend):
    settings = [{"min_p": 0.4, "top_p": 0.75, "min_p_last": last} for last in (False, True)]
    assert [kept(row) for row in check_step(backend, TENTHS, settings).probs] == [[0, 1], [0, 1, 2]]


@everywhere
def test_last_min_p_sees_the_clipped_share(backend):
    """Top-p leaves (.4, .3, .05), and .05 is an eighth of the best."""
    shared = {"top_p": 0.75, "top_p_mode": "clipped", "min_p_last": True}
    result = check_step(backend, TENTHS, [{"min_p": m, **shared} for m in (0.1, 0.2)])
    assert [kept(row) for row in result.probs] == [[0, 1, 2], [0, 1]]


@everywhere
def test_min_p_comes_after_temperature(backend):
    result = check_step(backend, TENTHS, [{"min_p": 0.45, "temperature": t} for t in (0.5, 1, 2)])
    assert result.probs.count_nonzero(dim=1).tolist() == [2, 3, 4]


def test_min_p_one_keeps_every_tie_for_the_best(backend):
    settings = [{"min_p": 1}, {"min_p": 1, "temperature": 0.3}, {"min_p": 1, "top_k": 2}]
    result = check_step(backend, torch.tensor([[7.3, 7.2, 7.3, 7.3]]), settings)
    assert [kept(row) for row in result.probs] == [[0, 2, 3], [0, 2, 3], [0, 2]]


def test_min_p_is_measured_from_the_best_token_that_is_allowed(backend):
    settings = [{"min_p": 0.6, "logit_bias": {0: -math.inf}}]
    assert kept(check_step(backend, TENTHS, settings).probs[0]) == [1, 2]


@pytest.mark.parametrize("dtype", DTYPES)
@alone
def test_layer_alone_masks_in_place(backend, dtype):
    shares = [0.1, 0.001, 1, 0]
    layer = backend.layer(MinPLayer, 5, SMALL)
    layer.setup([4, 2, 1, 0], seeded([{"min_p": share} for share in shares], temperature=3))
    original = make_rows("zipf", 5, SMALL + 2, DTYPES[dtype])
    original[:, SMALL:] = torch.tensor([99, -99])
    logits = backend.tensor(original).clone()

    layer.forward(logits, [4, 2, 1, 0, -1])

    probs = original[:, :SMALL].double().softmax(-1)
    floor = probs.amax(-1) * torch.tensor([*shares, 0])
    original[:, :SMALL].masked_fill_(probs < floor[:, None], -math.inf)
    assert torch.equal(logits.cpu(), original)


@pytest.mark.parametrize("best", [0, 7.3, 100])
def test_last_min_p_of_one_keeps_just_the_ties_that_clipping_leaves_whole(backend, best):
    settings = [{"top_p": 0.5}, {"top_p": 0.5, "top_k": 4}, {"top_p": 0.6, "temperature": 1e-8}]
    decoder = backend.decoder(3, 5)
    decoder.setup([0, 1, 2], seeded(settings, min_p=1, min_p_last=True, top_p_mode="clipped"))
    logits = backend.tensor([[best] * 4 + [-math.inf]] * 3)
    probs = decoder.forward(logits, [0, 1, 2], return_probs=True).probs
    assert [kept(row) for row in probs] == [[0, 1]] * 3
