"""`ops.score`."""

import math

import numpy as np
import pytest
import torch

from decoding import ops
from tests import oracle
from tests.support import ops as helpers_ops
from tests.support.backends import alone, on
from tests.support.checked import RTOL
from tests.support.gpu import require_gpu_memory
from tests.support.rows import DTYPES, KINDS, LARGE_PADDED, MEDIUM, SMALL, make_rows

on_device = helpers_ops.on_device


def check(logits, tokens, top_n, temperature):
    out = ops.score(logits, tokens, top_n=top_n, temperature=temperature)
    for row, z in enumerate(logits.float().cpu().numpy()):
        token, order = tokens[row].item(), oracle.rank(z)
        expected = oracle.log_softmax(z, temperature[row].item() or 1)
        best = order[:top_n]
        assert out.ranks[row] == order.tolist().index(token) + 1
        assert out.top_ids[row].tolist() == np.where(expected[best] > -np.inf, best, -1).tolist()
        got = [out.log_probs[row].item(), *out.top_log_probs[row].tolist()]
        np.testing.assert_allclose(got, expected[[token, *best]], rtol=1e-5, atol=RTOL)


@alone
@pytest.mark.parametrize("kind", KINDS)
def test_scores_are_the_oracles(on_device, kind):
    tokens, temperature = on_device([0, 7, 8, 1029, SMALL - 1]), on_device([1, 0.5, 0, 2, 1])
    check(on_device(make_rows(kind, 5, SMALL)), tokens, 6, temperature)


@alone
@pytest.mark.parametrize("top_n", [0, 20])
def test_rows_that_several_blocks_share_at_any_alignment(on_device, top_n):
    padded = on_device(make_rows("sparse", 2, MEDIUM + 3, torch.bfloat16))
    padded[:, MEDIUM - 5 :] = math.nan
    tokens = on_device([MEDIUM - 6, 30005], torch.int32)
    for rows in (slice(1), slice(1, 2), slice(2)):
        check(padded[rows, : MEDIUM - 5], tokens[rows], top_n, on_device([1.0, 1.0])[rows])


@on("cpu", "gpu")
def test_float16_and_the_most_top_tokens(on_device):
    logits = on_device(make_rows("zipf", 2, SMALL, torch.float16))
    check(logits, on_device([5, 6]), 512, on_device([1e-5, 1.0]))


@alone
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_ranks_tell_neighbouring_values_apart_around_zero_and_at_the_ends(on_device, dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([0, info.tiny * info.eps, 1, 1 + info.eps, info.max, math.inf]).to(dtype)
    values = torch.cat((sizes, -sizes))
    row = values[torch.randint(12, (90,), generator=torch.Generator().manual_seed(0))]
    out = ops.score(on_device(row).expand(90, -1), on_device(list(range(90))))
    assert out.ranks.tolist() == (oracle.rank(row.float().numpy()).argsort() + 1).tolist()


@alone
def test_infinite_logits(on_device):
    logits = on_device([[1, math.inf, -math.inf, math.inf]]).expand(4, -1)
    check(logits, on_device([0, 1, 2, 3]), 2, on_device([1.0] * 4))


@alone
def test_padding_scores_0_and_what_has_no_answer_nan(on_device):
    logits = on_device([[0.0, 1]] * 6)
    logits[2, 1], logits[3] = math.nan, -math.inf
    tokens, temperature = on_device([-100, 2**32, 0, 0, 0, 0]), on_device([1, 1, 1, 1, -1, 1.0])
    out = ops.score(logits, tokens, top_n=3, temperature=temperature)
    expected = [0, *[math.nan] * 4, -math.log(1 + math.e)]
    assert out.log_probs.tolist() == pytest.approx(expected, nan_ok=True, abs=1e-5)
    assert out.ranks.tolist() == [0, 0, 0, 0, 0, 2]
    assert out.top_ids.tolist() == [[1, 0, -1]] * 2 + [[-1] * 3] * 3 + [[1, 0, -1]]
    assert ops.score(logits[:0], tokens[:0], top_n=3).top_ids.shape == (0, 3)


@alone
def test_a_sampled_token_scores_what_the_sampler_reported(on_device):
    logits = on_device(make_rows("zipf", 4, SMALL))
    drawn = ops.sample(logits, temperature=0.7, seed=1, logprobs=0, logprobs_mode="processed")
    scores = ops.score(logits, drawn.token_ids, temperature=0.7)
    assert torch.equal(scores.log_probs, drawn.log_probs)


@on("cpu", "gpu")
@pytest.mark.parametrize("per_row", [False, True])
def test_the_gradient_is_that_of_cross_entropy(on_device, per_row):
    logits = on_device(make_rows("zipf", 3, SMALL)).requires_grad_()
    tokens, weights = on_device([4, -100, 9]), on_device([1.0, 2, -3])
    divisor = on_device([[0.5], [1], [2]]) if per_row else 0.7
    ours = ops.score(logits, tokens, temperature=divisor).log_probs
    theirs = -torch.nn.functional.cross_entropy(logits / divisor, tokens, reduction="none")
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, weights) for x in (ours, theirs)))


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits_need_no_large_temporary():
    require_gpu_memory(6)
    logits = torch.zeros(15408, LARGE_PADDED, dtype=torch.bfloat16, device="cuda")
    logits[-1, -1] = 40
    tokens = torch.full((len(logits),), LARGE_PADDED - 1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.score(logits, tokens)
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 20
    assert out.ranks[-2:].tolist() == [LARGE_PADDED, 1]
    assert out.log_probs[-2:].tolist() == pytest.approx([-math.log(LARGE_PADDED), 0], abs=RTOL)
    assert ops.sample(logits, seed=0).token_ids[-1] == LARGE_PADDED - 1


def test_one_token_is_needed_for_each_row():
    with pytest.raises(ValueError, match=r"token_ids has the shape \[1\].*logits.*\[2, 9\]"):
        ops.score(torch.zeros(2, 9), torch.tensor([1]))


@alone
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_lowest_finite_logit_has_a_finite_log_prob(on_device, dtype):
    lowest = torch.finfo(dtype).min
    logits = on_device([[3, lowest, 1]], dtype).requires_grad_()
    out = ops.score(logits, on_device([1]), top_n=3)
    assert out.log_probs.item() == pytest.approx(lowest) and out.top_ids.tolist() == [[0, 2, 1]]
    expected = on_device([[0, 1, 0]]) - logits.softmax(1)
    torch.testing.assert_close(torch.autograd.grad(out.log_probs, logits)[0], expected)
