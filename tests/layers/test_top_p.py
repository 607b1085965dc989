"""Top-p, whole and clipped, and its decay."""

import pytest
import torch

from decoding import SamplingParams
from decoding.layers import TopPSamplingLayer
from tests import oracle
from tests.support.backends import alone, everywhere, not_emulated
from tests.support.checked import (
    Checked,
    assert_probs,
    check_draws,
    check_step,
    kept,
    label,
    run_four_steps,
    seeded,
)
from tests.support.rows import SMALL, TENTHS, four_steps, make_rows

DECAY = {"top_p": 0.8, "top_p_decay": 0.3, "top_p_min": 0.5, "top_p_reset_id": 2}


@everywhere
def test_four_steps(backend):
    assert run_four_steps(backend, top_p=0.3)[0] == [4, 0, 2, 0]
    assert run_four_steps(backend, top_p=0.5)[1] == [[4, 5], [0, 1], [2, 3], [0, 1]]


@everywhere
def test_whole_and_clipped(backend):
    probs = check_step(
        backend, TENTHS, [{"top_p": 0.5}, {"top_p": 0.5, "top_p_mode": "clipped"}]
    ).probs
    assert probs[0].tolist() == pytest.approx([4 / 7, 3 / 7, 0, 0], abs=2e-6)
    assert probs[1].tolist() == pytest.approx([0.8, 0.2, 0, 0], abs=2e-6)


@everywhere
def test_top_p_sees_what_top_k_left_renormalised(backend):
    result = check_step(backend, TENTHS, [{"top_k": 3, "top_p": 0.75}, {"top_p": 0.75}])
    assert [kept(row) for row in result.probs] == [[0, 1], [0, 1, 2]]


@everywhere
def test_zero_means_not_set_in_a_mixed_batch(backend):
    settings = [{"top_k": k, "top_p": p} for k, p in [(4, 0), (0, 0.5), (4, 0.5)]]
    result = check_step(backend, -torch.arange(10.0)[None] / 100, settings)
    assert result.probs.count_nonzero(dim=1).tolist() == [4, 5, 2]


@pytest.mark.parametrize("top_k", [0, 1000])
def test_a_token_whose_preceding_mass_is_exactly_p_is_dropped(backend, top_k):
    logits = torch.zeros(1, 1001 if top_k else 1000)
    result = check_step(
        backend, logits, [{"top_p": p, "top_k": top_k} for p in (0.1, 0.3, 0.5, 0.9)]
    )
    assert [kept(row) for row in result.probs] == [list(range(n)) for n in (100, 300, 500, 900)]


def test_round_thresholds_keep_what_a_reader_expects(backend):
    result = check_step(backend, TENTHS, [{"top_p": p} for p in (0.4, 0.7, 0.9, 1)])
    assert result.probs.count_nonzero(dim=1).tolist() == [1, 2, 3, 4]


def test_the_best_token_survives_any_p(backend):
    settings = [
        {"top_p": p, "top_p_mode": mode, "top_k": k}
        for p in (1e-9, 1e-300)
        for mode in ("whole", "clipped")
        for k in (0, 3)
    ]
    result = check_step(backend, torch.tensor([[1.0, 2, 2, 0]]), settings)
    assert [kept(row) for row in result.probs] == [[1]] * len(settings)


@pytest.mark.parametrize("mode", ["whole", "clipped"])
@pytest.mark.parametrize("top_p", [0.45, 0.5, 0.55, 0.8])
@not_emulated
def test_draws_among_four_tokens(backend, top_p, mode):
    """A draw by rejection misses often here, so its later attempts and its fallback count too."""
    for row in (TENTHS[0].flip(0), torch.zeros(4)):
        check_draws(backend, row, SamplingParams(seed=6, top_p=top_p, top_p_mode=mode))


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 3}, {"min_p": 0.01, "min_p_last": True}], ids=label
)
def test_draws_give_the_clipped_token_only_its_share(backend, settings):
    params = SamplingParams(seed=7, top_p=0.5, top_p_mode="clipped", **settings)
    check_draws(backend, TENTHS[0], params)


@pytest.mark.parametrize(("third", "allowed"), [(2, 3), (3, 2)])
@everywhere
def test_decay_and_reset(backend, third, allowed):
    checked = Checked(backend, 1, 9).setup([0], SamplingParams(seed=0, **DECAY))
    sizes = []
    for step, logits in enumerate(four_steps()):
        sizes.append(len(kept(checked.step(logits, [0]).probs[0])))
        if step == 2:
            checked.rewind([0], 1)
            checked.append([0], [[third]])
    assert sizes == [3, 2, 2, allowed]


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.9, "top_p_decay": 0.8, "top_p_reset_id": 0},
        {"top_p": 0.9, "top_p_decay": 0.7, "top_p_min": 0.4, "top_p_mode": "clipped"},
        {"top_p": 0.9, "top_p_decay": 0.7, "top_k": 6},
        {"top_p": 1, "top_p_decay": 0.8},
        {"top_p": 0.3, "top_p_decay": 0.5, "top_p_min": 0.8},
        {"top_p": 0, "top_p_decay": 0.5, "top_p_min": 0.3, "top_k": 6},
    ],
    ids=label,
)
def test_decay_follows_draws_resumes_and_rewinds(backend, settings):
    logits = -torch.arange(12.0)[None] / 5
    checked = Checked(backend, 1, 12)
    checked.setup([0], SamplingParams(seed=1, **settings), [[0, 1]], [[1, 0, 3]])
    for back in (0, 0, 0, 0, 3, 0, 5, 0):
        checked.rewind([0], back)
        checked.step(logits, [0])


@pytest.mark.parametrize("from_probs", [False, True])
@alone
def test_layer_alone_draws_for_its_own_rows(backend, from_probs):
    own = [{}, {"top_p": 0.9}, {"top_p": 0.3, "top_p_mode": "clipped"}, DECAY]
    params = seeded([*own, {"top_k": 5, "top_p": 0.9}, {"temperature": 0}])
    slots, logits = list(range(len(params))), make_rows("sparse", len(params), SMALL)
    layer = backend.layer(TopPSamplingLayer, len(slots), SMALL)
    layer.setup(slots, params)
    requests = [oracle.Request(p) for p in params]
    given = backend.tensor(logits.softmax(-1) if from_probs else logits)
    for _ in range(2):
        result = layer.forward(given, slots, return_probs=True, from_probs=from_probs)
        assert result.num_tokens.tolist() == [1, 1, 1, 1, 0, 0]
        for row, token in enumerate(result.token_ids[: len(own)].tolist()):
            assert_probs(result.probs[row].cpu().numpy(), requests[row], logits[row].numpy())
            assert result.probs[row, token] > 0
            requests[row].append([token])
    assert [layer.output_ids(slot) for slot in slots] == [request.output for request in requests]
