"""`ops.sample` and `ops.filtered_probs`."""

import math

import numpy as np
import pytest
import torch

from decoding import SamplingParams, ops
from tests import oracle
from tests.support import ops as helpers_ops
from tests.support.backends import alone, on
from tests.support.checked import RTOL, assert_follows, kept, seeded
from tests.support.ops import check_rows, columns, distribution
from tests.support.rows import DTYPES, KINDS, MEDIUM, SMALL, TENTHS, make_rows

on_device = helpers_ops.on_device

SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.5, "top_p": 0.9},
    {"top_p": 0.2},
    {"top_p": 0},
    {"top_k": 4, "top_p": 0},
    {"top_k": 1025},
    {"top_k": SMALL + 1, "min_p": 0.05},
    {"top_k": -1, "min_p": 0.01, "top_p": 0.95},
    {"temperature": 1e-40, "top_p": 1e-40},
]


@alone
@pytest.mark.parametrize("kind", KINDS)
def test_the_distribution_is_the_oracles(on_device, kind):
    params, logits = seeded(SETTINGS), make_rows(kind, len(SETTINGS), SMALL)
    settings = columns(on_device, params)
    out = ops.sample(on_device(logits), **settings, return_probs=True)
    check_rows(out.probs, logits, params)
    assert out.valid.all()
    assert out.probs.gather(1, out.token_ids[:, None]).all()
    del settings["seed"]
    assert torch.equal(ops.filtered_probs(on_device(logits), **settings), out.probs)


@alone
@pytest.mark.parametrize("mode", ["raw", "processed", "sampled"])
@pytest.mark.parametrize("shared", [{}, {"top_p_mode": "clipped", "min_p_last": True}], ids=str)
def test_tokens_and_log_probs_are_the_decoders(backend, on_device, mode, shared):
    shared = {**shared, "logprobs": 3, "logprobs_mode": mode}
    params, slots = seeded(SETTINGS, **shared), list(range(len(SETTINGS)))
    logits = on_device(make_rows("zipf", len(params), SMALL))
    decoder = backend.decoder(len(params), SMALL)
    decoder.setup(slots, params, outputs=[[0] * slot for slot in slots])
    expected = decoder.forward(logits, slots, return_probs=True)
    out = ops.sample(logits, **columns(on_device, params), position=on_device(slots), **shared)
    assert torch.equal(out.token_ids, expected.token_ids)
    assert torch.equal(out.top_ids, expected.top_ids[:, :3])
    torch.testing.assert_close(out.log_probs, expected.log_probs)
    torch.testing.assert_close(out.top_log_probs, expected.top_log_probs[:, :3])
    for row, p in enumerate(params):
        wanted = oracle.Request(p).log_probs(logits[row].cpu().numpy())[out.token_ids[row]]
        assert out.log_probs[row].item() == pytest.approx(wanted, abs=RTOL)


@alone
def test_clipping_does_not_change_a_processed_log_prob(on_device):
    logits = on_device([[0.3, 0.25, 0.25, 0.2]]).log().expand(12, -1)
    out = ops.sample(
        logits, top_p=0.45, top_p_mode="clipped", seed=1, logprobs=0, logprobs_mode="processed"
    )
    assert out.token_ids.unique().tolist() == [0, 1]
    torch.testing.assert_close(out.log_probs, logits[0][out.token_ids])


@alone
@pytest.mark.parametrize("seed", [7, -1, 2**64 - 1])
def test_one_seed_gives_each_row_the_stream_of_split(on_device, seed):
    logits = on_device(make_rows("flat", 1, SMALL)).expand(4, -1)
    streams = [p.seed for p in SamplingParams(seed=seed).split(4)]
    alone = [ops.sample(logits[:1], seed=s, position=5).token_ids.item() for s in streams]
    assert len(set(alone)) == 4
    assert ops.sample(logits, seed=seed, position=5).token_ids.tolist() == alone
    held = on_device(seed % 2**64, torch.uint64)
    assert ops.sample(logits, seed=held, position=5).token_ids.tolist() == alone
    per_row = on_device([streams[2] % 2**64], torch.uint64).expand(4)
    assert ops.sample(logits, seed=per_row, position=5).token_ids.tolist() == [alone[2]] * 4


@alone
def test_without_a_seed_it_follows_torchs_generator(on_device):
    logits = on_device(make_rows("flat", 4, SMALL))
    torch.manual_seed(3)
    first, second = (ops.sample(logits).token_ids for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(ops.sample(logits).token_ids, first)
    assert not torch.equal(first, second)


@on("cpu", "gpu")
@pytest.mark.parametrize("settings", [{}, {"top_p": 0.8}, {"top_k": 30, "top_p": 0.9}], ids=str)
def test_draws_follow_the_distribution(on_device, settings):
    probs = make_rows("zipf", 1, 200).softmax(1)
    out = ops.sample(on_device(probs).expand(4096, -1), seed=1, from_probs=True, **settings)
    expected, tokens = distribution(probs[0], **settings), out.token_ids.cpu().numpy()
    assert expected[tokens].all()
    assert_follows(tokens, expected)


@alone
def test_probabilities_need_not_sum_to_one_and_take_every_parameter(on_device):
    params, probs = seeded(SETTINGS), make_rows("sparse", len(SETTINGS), SMALL).exp()
    out = ops.sample(
        on_device(probs), **columns(on_device, params), from_probs=True, return_probs=True
    )
    check_rows(out.probs, probs.double().log(), params)


@on("cpu", "gpu")
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("from_probs", [False, True])
def test_half_precision(on_device, dtype, from_probs):
    params, x = seeded(SETTINGS), make_rows("sorted", len(SETTINGS), SMALL)
    x = (x.softmax(1) if from_probs else x).to(DTYPES[dtype])
    settings = columns(on_device, params)
    out = ops.sample(on_device(x), **settings, from_probs=from_probs, return_probs=True)
    check_rows(out.probs, x.double().log() if from_probs else x, params)


@alone
def test_rows_that_several_blocks_share_at_any_alignment(on_device):
    padded = on_device(make_rows("zipf", 2, MEDIUM + 3, torch.bfloat16))
    padded[:, MEDIUM - 5 :] = math.nan
    logits, params = padded[:, : MEDIUM - 5], seeded([{"top_p": 0.9}, {"top_k": 50}])
    for rows in (slice(1), slice(1, 2), slice(2), slice(1)):
        out = ops.sample(logits[rows], **columns(on_device, params[rows]), return_probs=True)
        check_rows(out.probs, logits[rows], params[rows])


@alone
def test_parameters_of_any_dtype_and_stride(on_device):
    logits = on_device(TENTHS).expand(3, -1)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        p = on_device([[0, 0.25, 0], [0, 0.5, 0], [0, 0.75, 0]], dtype)[:, 1:2]
        assert ops.filtered_probs(logits, top_p=p).count_nonzero(1).tolist() == [1, 2, 3]
    for dtype in (torch.int8, torch.int32, torch.int64):
        k = on_device([9, 2, -1, 1], dtype)[1:]
        assert ops.filtered_probs(logits, top_k=k).count_nonzero(1).tolist() == [2, 4, 1]
    transposed = on_device(TENTHS.T.repeat(1, 3)).T
    assert kept(ops.filtered_probs(transposed, top_k=np.int64(2))[2]) == [0, 1]


@alone
def test_bad_rows_and_bad_cells_are_invalid_and_touch_no_other_row(on_device):
    cells = [("temperature", -1), ("temperature", math.inf), ("top_p", 1.5), ("top_p", math.nan)]
    cells += [("min_p", -0.1), ("top_k", -2), ("position", -1)]
    logits, params = make_rows("zipf", len(cells) + 4, SMALL), seeded([{"top_p": 0.9}] * 11)
    settings = columns(on_device, params) | {"position": on_device([0] * 11), "logprobs": 2}
    healthy = ops.sample(on_device(logits), **settings, return_probs=True)
    for row, (name, value) in enumerate(cells, 3):
        settings[name][row] = value
    logits[1, 77], logits[2] = math.nan, -math.inf
    out = ops.sample(on_device(logits), **settings, return_probs=True)
    for got, expected, blank in zip(out, healthy, (0, False, 0, -1, -math.inf, 0), strict=True):
        assert torch.equal(got[[0, -1]], expected[[0, -1]])
        assert (got[1:-1] == blank).all()
    probs = on_device([[0.5, -0.1], [0.0, 0.0], [0.0, 0.1]])
    assert ops.sample(probs, from_probs=True).valid.tolist() == [False, False, True]


@alone
def test_edges(on_device):
    assert ops.sample(on_device([[3, math.inf, math.inf]]), top_p=0.9).token_ids.tolist() == [1]
    assert ops.sample(on_device([[1.0, 5, 5]]), top_k=1).token_ids.tolist() == [1]
    single = ops.sample(on_device([[2.0]]), logprobs=2)
    assert (single.token_ids.tolist(), single.top_ids.tolist()) == ([0], [[0, -1]])
    empty = ops.sample(on_device(torch.zeros(0, 9)), logprobs=1, return_probs=True)
    assert [tuple(x.shape) for x in empty] == [(0,), (0,), (0,), (0, 1), (0, 1), (0, 9)]


@alone
def test_logits_are_not_written_and_autograd_makes_no_difference(on_device):
    logits = on_device(make_rows("zipf", 2, SMALL))
    original, settings = logits.clone(), {"temperature": 0.5, "min_p": 0.1, "seed": 1}
    out = ops.sample(logits.requires_grad_(), logprobs=0, **settings)
    assert not out.log_probs.requires_grad
    with torch.inference_mode():
        assert torch.equal(ops.sample(logits, **settings).token_ids, out.token_ids)
    assert torch.equal(logits, original)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be at least 0.*-1"),
        ({"temperature": math.nan}, ValueError, "temperature.*nan"),
        ({"top_p": 1.5}, ValueError, "top_p.*at most 1, not 1.5"),
        ({"top_p": [0.5, 0.5]}, TypeError, "top_p must be a number or a tensor"),
        ({"top_p": torch.ones(3)}, ValueError, r"top_p has the shape \[3\].*logits.*\[2, 9\]"),
        ({"top_p": torch.ones(1, 2)}, ValueError, r"top_p has the shape \[1, 2\]"),
        ({"min_p": torch.ones(2, device="meta")}, ValueError, "min_p is on the device meta"),
        ({"top_k": -2}, ValueError, "top_k must be from -1"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must hold integers"),
        ({"seed": 2**64}, ValueError, "seed must be from"),
        ({"position": -1}, ValueError, "position must be from 0"),
        ({"logprobs": 513}, ValueError, "logprobs must be from 0 to 512"),
        ({"top_p_mode": "truncated"}, ValueError, "top_p_mode must be one of.*clipped"),
        ({"logits": torch.ones(9)}, ValueError, "logits must have 2 dimensions"),
        ({"logits": torch.ones(2, 0)}, ValueError, "1 to 2097152 columns"),
        ({"logits": torch.ones(2, 9).double()}, TypeError, "float64"),
        ({"logits": [[1.0]]}, TypeError, "logits must be a tensor"),
    ],
)
def test_what_the_host_can_see_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.sample(**{"logits": torch.zeros(2, 9), **arguments})
