"""The calls of FastDeploy and Paddle."""

import math

import numpy as np
import pytest
import torch

from decoding import SamplingParams, ops
from tests import oracle
from tests.support import ops as helpers_ops
from tests.support.backends import alone, on
from tests.support.checked import assert_follows
from tests.support.ops import distribution
from tests.support.rows import DTYPES, SMALL, TENTHS, make_rows

on_device = helpers_ops.on_device

PROBS = torch.tensor([[0.1, 0.4, 0.2, 0.3]])


def penalized(pre_ids, logits, penalties):
    rows = []
    for ids, z, penalty in zip(pre_ids.tolist(), logits.float(), penalties.tolist(), strict=True):
        history = ids[: [i < 0 for i in [*ids, -1]].index(True)]
        params = SamplingParams(repetition_penalty=penalty)
        rows.append(oracle.Request(params, [i for i in history if i < len(z)]).edited(z.numpy()))
    return torch.tensor(np.stack(rows)).to(logits.dtype)


@alone
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab", "padding"), [(2048, 0), (SMALL, 0), (SMALL, 2), (3, 0)])
def test_each_listed_id_is_penalised_once(on_device, dtype, vocab, padding):
    generator = torch.Generator().manual_seed(0)
    padded = torch.randn(4, vocab + padding, generator=generator).to(DTYPES[dtype])
    pre_ids = torch.randint(vocab + 9, (4, 2500), generator=generator)
    pre_ids[0, :3] = torch.tensor([0, vocab - 1, 2**32 + 1])
    pre_ids[1, 0], pre_ids[2, 40], pre_ids[3, 2100] = -1, -7, -1
    penalties = torch.tensor([1.2, 3, 0.5, 2]).to(DTYPES[dtype])
    logits = on_device(padded.clone())[:, :vocab]
    out = ops.token_penalty_once(on_device(pre_ids), logits, on_device(penalties[:, None]))
    assert out.dtype == logits.dtype
    assert torch.equal(out.cpu(), penalized(pre_ids, padded[:, :vocab], penalties))
    assert torch.equal(logits.cpu(), padded[:, :vocab])


@alone
@pytest.mark.parametrize(("rows", "vocab"), [(1, 50257), (4, 270001)])
def test_the_penalty_over_rows_that_several_blocks_share(on_device, rows, vocab):
    logits = make_rows("zipf", rows, vocab, torch.bfloat16)
    pre_ids = torch.arange(vocab - 1, -1, -3, dtype=torch.int32).expand(rows, -1)
    out = ops.token_penalty_once(on_device(pre_ids), on_device(logits), 1.5)
    assert torch.equal(out.cpu(), penalized(pre_ids, logits, torch.full((rows,), 1.5)))


@alone
def test_a_bad_penalty_gives_nan_in_its_own_row_and_no_history_gives_a_copy(on_device):
    logits, pre_ids = on_device([[2.0, -2]] * 4), on_device([[1]] * 4)
    out = ops.token_penalty_once(pre_ids, logits, on_device([0, math.nan, -1, 2]))
    assert out[:3, 1].isnan().all()
    assert (out[:, 0].tolist(), out[3, 1].item()) == ([2] * 4, -4)
    assert torch.equal(ops.token_penalty_once(pre_ids[:, :0], logits, 2), logits)
    assert ops.token_penalty_once(pre_ids[:0], logits[:0], 2).shape == (0, 2)


@on("cpu", "gpu")
@pytest.mark.parametrize(("top_p", "top_k"), [(0.9, None), (0.01, None), (0.7, 40)])
def test_rejection_is_exact_however_small_p_is(on_device, top_p, top_k):
    probs = make_rows("flat", 1, 500).softmax(1)
    rows, ps = on_device(probs).expand(2048, -1), on_device([[top_p]] * 2048)
    tokens = ops.top_p_sampling_reject(rows, ps, 11, top_k)[:, 0].cpu().numpy()
    expected = distribution(probs[0], top_p=top_p, top_k=top_k or 0)
    assert expected[tokens].all()
    assert_follows(tokens, expected)


@alone
def test_rejection_is_repeatable_and_its_rows_are_independent(on_device):
    probs = on_device(make_rows("flat", 1, SMALL).softmax(1)).expand(4, -1)
    tokens = ops.top_p_sampling_reject(probs, 0.9, seed=0)
    assert (tokens.dtype, tokens.shape, len(tokens.unique())) == (torch.int64, (4, 1), 4)
    assert torch.equal(ops.top_p_sampling_reject(probs, 0.9, seed=0), tokens)
    assert torch.equal(
        ops.sample(probs, top_p=0.9, seed=0, from_probs=True).token_ids, tokens[:, 0]
    )
    assert not torch.equal(*(ops.top_p_sampling_reject(probs, 0.9) for _ in range(2)))


@alone
def test_p_zero_is_the_arg_max_even_beside_a_top_k(on_device):
    probs = on_device(make_rows("flat", 3, SMALL).softmax(1))
    best, ps = probs.argmax(1, keepdim=True), on_device([0, 0, 1e-30])
    assert torch.equal(ops.top_p_sampling_reject(probs, ps, top_k=on_device([0, 50, 0])), best)
    assert torch.equal(ops.top_p_sampling(probs, ps)[1], best)


@alone
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"ps": 0.5}, [0, 4, 0, 1]),
        ({"ps": 0.5, "mode": "non-truncated"}, [0, 4, 0, 3]),
        ({"ps": 1.0, "threshold": 0.2}, [0, 4, 2, 3]),
        ({"ps": 0.5, "threshold": 0.25}, [0, 4, 0, 1]),  # the clipped token was given as .3
        ({"ps": 0.95, "threshold": 0.25}, [0, 4, 0, 3]),
        ({"ps": 0.95, "threshold": 0.5}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_paddles_modes_and_threshold(backend, on_device, settings, weights):
    count = backend.pick(emulated=48, cpu=2048, gpu=65536)
    scores, ids = ops.top_p_sampling(on_device(PROBS).expand(count, -1), **settings, seed=2)
    assert torch.equal(scores.cpu(), PROBS[0][ids.cpu()])
    assert ids.unique().tolist() == np.flatnonzero(weights).tolist()
    assert_follows(ids[:, 0].cpu().numpy(), np.divide(weights, sum(weights)))


@on("emulated", "gpu")
def test_a_threshold_draws_the_same_on_both_back_ends(on_device):
    x = make_rows("tied", 12, SMALL).softmax(1)
    ps, threshold = torch.tensor([0.3, 0.9, 1] * 4), torch.tensor([0, 1e-4, 7e-4, 1] * 3)
    ids = ops.top_p_sampling(on_device(x), on_device(ps), on_device(threshold), seed=4)[1]
    with helpers_ops.in_torch():
        assert torch.equal(ids.cpu(), ops.top_p_sampling(x, ps, threshold, seed=4)[1])
    assert torch.equal(ids.cpu()[3::4, 0], x[3::4].argmax(1))


@alone
def test_paddles_k_reports_and_does_not_filter(on_device):
    x = on_device(make_rows("flat", 3, SMALL).softmax(1))
    x[1, 2:], x[2, 5] = 0, math.nan
    scores, ids, top_scores, top_ids = ops.top_p_sampling(x, 1.0, seed=1, k=3, return_top=True)
    assert torch.equal(ops.top_p_sampling(x, 1.0, seed=1, k=3)[1], ids)
    assert ids[0] not in top_ids[0]
    best = x[:2].topk(3)
    assert torch.equal(top_scores[:2], best.values)
    assert torch.equal(top_ids[:2], best.indices.where(best.values > 0, -1))
    assert scores[2].isnan()
    assert (ids[2].item(), top_ids[2].tolist()) == (0, [-1] * 3)


@on("cpu", "gpu")
@pytest.mark.parametrize("dtype", DTYPES)
def test_topp_seed_overrides_seed_and_scores_keep_the_dtype(on_device, dtype):
    x = on_device(make_rows("flat", 1, SMALL).softmax(1), DTYPES[dtype]).expand(3, -1)
    ps, seeds = on_device([[0.9]] * 3, DTYPES[dtype]), on_device([[5], [6], [5]])
    scores, ids = ops.top_p_sampling(x, ps, topp_seed=seeds, seed=1)
    assert scores.dtype == x.dtype
    assert ids[0] == ids[2] != ids[1]
    assert torch.equal(ops.top_p_sampling(x, ps, topp_seed=seeds, seed=2)[1], ids)


def test_bad_arguments_are_refused():
    ids, x = torch.zeros(1, 3, dtype=torch.int64), TENTHS.exp()
    with pytest.raises(ValueError, match=r"pre_ids has the shape \[2, 3\].*logits.*\[1, 4\]"):
        ops.token_penalty_once(ids.repeat(2, 1), x, 1.5)
    with pytest.raises(TypeError, match="pre_ids must be int64 or int32"):
        ops.token_penalty_once(ids.float(), x, 1.5)
    with pytest.raises(ValueError, match="penalty_scores must be above 0"):
        ops.token_penalty_once(ids, x, 0)
    with pytest.raises(ValueError, match=r"top_p has the shape \[2\].*probs.*\[1, 4\]"):
        ops.top_p_sampling_reject(x, torch.ones(2))
    with pytest.raises(ValueError, match=r"mode must be one of.*'whole'"):
        ops.top_p_sampling(x, 0.5, mode="whole")
    with pytest.raises(ValueError, match="k must be from 0 to 512"):
        ops.top_p_sampling(x, 0.5, k=513, return_top=True)
