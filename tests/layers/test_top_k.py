"""Top-k, and the layer that draws for the rows that use it."""

import pytest
import torch

from decoding import SamplingParams
from decoding.layers import TopKSamplingLayer, TopPSamplingLayer
from tests import oracle
from tests.support.backends import alone, everywhere
from tests.support.checked import (
    assert_probs,
    check_step,
    fields,
    kept,
    label,
    run_four_steps,
    seeded,
)
from tests.support.rows import MEDIUM, SMALL, TENTHS, make_rows


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 1}, {"top_k": 2, "top_p": 0.3}, {"top_k": 0, "top_p": 0}, {"temperature": 0}],
    ids=label,
)
@everywhere
def test_four_greedy_steps(backend, settings):
    assert run_four_steps(backend, **settings) == ([4, 0, 2, 0], [[4], [0], [2], [0]])


@pytest.mark.parametrize("top_p", [0, 1])
@everywhere
def test_four_steps_among_the_best_two(backend, top_p):
    assert run_four_steps(backend, top_k=2, top_p=top_p)[1] == [[4, 5], [0, 1], [2, 3], [0, 1]]


@everywhere
def test_the_best_two_are_renormalised(backend):
    logits = torch.tensor([[0.01, 0.8, 0.98, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]])
    probs = check_step(backend, logits, [{"top_k": 2}, {"top_k": 2, "temperature": 2}]).probs
    assert probs[0, 1:3].tolist() == pytest.approx([0.455121, 0.544879], abs=2e-6)
    assert probs[1, 1:3].tolist() == pytest.approx([0.477515, 0.522485], abs=2e-6)


@pytest.mark.parametrize(("vocab", "dtype"), [(SMALL, torch.float32), (MEDIUM, torch.bfloat16)])
@pytest.mark.parametrize("kind", ["sorted", "flat", "equal", "tied"])
def test_exactly_k_are_kept(backend, kind, vocab, dtype):
    ks = [1, 2, 7, 8, 9, 33, 192, 193, 256, 511, 512, 513, 1024, vocab // 2, vocab - 1, vocab]
    result = check_step(backend, make_rows(kind, 1, vocab, dtype), [{"top_k": k} for k in ks])
    assert result.probs.count_nonzero(dim=1).tolist() == ks


def test_ties_at_the_boundary_go_to_the_lower_ids(backend):
    logits = torch.zeros(1, SMALL)
    logits[0, 1::2] = -0.0
    logits[0, [900, 2000]] = 1
    result = check_step(backend, logits, [{"top_k": 5}, {"top_k": 602}])
    assert kept(result.probs[0]) == [0, 1, 2, 900, 2000]
    assert kept(result.probs[1]) == [*range(600), 900, 2000]


def test_neighbouring_floats_are_told_apart(backend):
    steps = torch.randperm(SMALL, generator=torch.Generator().manual_seed(0))
    logits = (1 + steps * 2.0**-23)[None]
    check_step(backend, torch.cat([logits, -logits] * 2), [{"top_k": k} for k in (9, 9, 999, 999)])


def test_values_that_turn_top_k_off(backend):
    settings = [{"top_k": k} for k in (0, -1, 4, 5, 2**31, 2**32 + 1, 2**70)]
    assert check_step(backend, TENTHS, settings).probs.all()


def test_top_p_zero_is_greedy_only_without_a_positive_k(backend):
    result = check_step(backend, TENTHS, [{"top_k": k, "top_p": 0} for k in (-1, 4, 3)])
    assert [kept(row) for row in result.probs] == [[0], [0, 1, 2, 3], [0, 1, 2]]


OWN = [
    {"top_k": 3},
    {"top_k": 600},
    {"top_k": 30, "top_p": 0.7},
    {"temperature": 0},
    {"top_p": 0},
]
OTHERS = [{}, {"top_p": 0.8}, {"top_k": SMALL, "top_p": 0.3}]


@pytest.mark.parametrize("from_probs", [False, True])
@alone
def test_layer_alone_draws_for_its_own_rows(backend, from_probs):
    params = seeded(OWN + OTHERS)
    slots, logits = list(range(len(params))), make_rows("zipf", len(params), SMALL)
    layer = backend.layer(TopKSamplingLayer, len(slots), SMALL)
    layer.setup(slots, params)
    given = backend.tensor(logits.softmax(-1) if from_probs else logits)
    before = given.clone()

    result = layer.forward(given, slots, return_probs=True, from_probs=from_probs)

    assert torch.equal(given, before)
    assert result.num_tokens.tolist() == [1] * len(OWN) + [0] * len(OTHERS)
    assert result.finish_reasons.count_nonzero() == 0
    for row, token in enumerate(result.token_ids.tolist()):
        probs = result.probs[row].cpu().numpy()
        if row < len(OWN):
            assert_probs(probs, oracle.Request(params[row]), logits[row].numpy())
            assert probs[token] > 0
            assert layer.output_ids(row) == [token]
        else:
            assert (token, layer.output_ids(row), probs.any()) == (0, [], False)


@alone
def test_layer_alone_leaves_temperature_to_the_penalty_layer(backend):
    layer = backend.layer(TopKSamplingLayer, 1, 4)
    layer.setup([0], SamplingParams(top_k=2, temperature=5))
    probs = layer.forward(backend.tensor(TENTHS), [0], return_probs=True).probs
    assert probs[0].tolist() == pytest.approx([4 / 7, 3 / 7, 0, 0], abs=1e-6)


@alone
def test_both_layers_fill_one_result_as_the_decoder_does(backend):
    params = seeded(OWN + OTHERS)
    slots = list(range(len(params)))
    logits = backend.tensor(make_rows("zipf", len(slots), SMALL))
    top_k, top_p = (
        backend.layer(cls, len(slots), SMALL) for cls in (TopKSamplingLayer, TopPSamplingLayer)
    )
    decoder = backend.decoder(len(slots), SMALL)
    for layer in (top_k, top_p, decoder):
        layer.setup(slots, params)
    for _ in range(2):
        result = top_p.forward(logits, slots, out=top_k.forward(logits, slots))
        assert fields(result) == fields(decoder.forward(logits, slots))
