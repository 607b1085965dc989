"""`score_for_training` against a float64 oracle, and against the rollout bit for bit."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from decoding import ops
from tests.oracle import training as oracle
from tests.support import ops as helpers_ops
from tests.support.backends import alone, on
from tests.support.checked import Allocations, label, seeded
from tests.support.rows import DTYPES, LARGE_PADDED, MEDIUM, SMALL, make_rows, pack_bitmask

on_device = helpers_ops.on_device
CLIPPED = {"top_p_mode": "clipped"}
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_p": 0.9},
    {"top_p": 0.3, "temperature": 1.5},
    {"top_k": 40},
    {"top_k": 600, "top_p": 0.95, "temperature": 2},
    {"min_p": 0.01},
    {"top_k": 50, "top_p": 0.8, "top_p_joint": True, "temperature": 1.5},
    {"top_p": 0.95, "min_p": 0.003, "min_p_last": True},
]
CLIPS = [
    CLIPPED | {"top_p": 0.8},
    CLIPPED | {"top_p": 0.8, "top_k": 30, "min_p": 1e-3},
    CLIPPED | {"top_p": 0.6, "top_k": 300, "top_p_joint": True},
    CLIPPED | {"top_p": 0.9, "min_p": 0.05, "min_p_last": True},
]
SAMPLED = {"logprobs": 0, "logprobs_mode": "sampled", "return_kept": True, "return_entropy": True}


def run(logits, tokens, **options):
    """The two results, and the gradient of a loss that weighs each position differently."""
    logits = logits.detach().requires_grad_()
    out = ops.score_for_training(logits, tokens, **options)
    (gradient,) = torch.autograd.grad(out, logits, weights(tokens))
    return out.log_probs.detach(), out.entropy.detach(), gradient


def weights(tokens):
    places = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
    return 1 + places % 3 / 2, places % 4 / 2 - 0.75


def check(on_device, logits, tokens, settings=(), kept_ids=None):
    settings, vocab = dict(settings), logits.shape[-1]
    lists = None if kept_ids is None else on_device(kept_ids)
    got = [x.cpu() for x in run(on_device(logits), on_device(tokens), kept_ids=lists, **settings)]
    exact, expected = logits.double().requires_grad_(), []
    for index, (row, token) in enumerate(zip(exact, tokens.tolist(), strict=True)):
        kept = None
        if kept_ids is not None and kept_ids[index].max() >= 0:
            kept = torch.isin(torch.arange(vocab), kept_ids[index])
        expected.append(torch.stack(oracle.scores(row, token, settings, kept)) * (token >= 0))
    expected = torch.stack(expected, 1).nan_to_num(0, neginf=-math.inf)
    (gradient,) = torch.autograd.grad(expected, exact, torch.stack(weights(tokens)).double())
    torch.testing.assert_close(torch.stack(got[:2]), expected.float(), rtol=1e-5, atol=2e-4)
    rtol = max(2e-3, torch.finfo(logits.dtype).eps)
    assert got[2].dtype == logits.dtype
    torch.testing.assert_close(got[2].double(), gradient, rtol=rtol, atol=2e-6)
    return got


def ranked(logits, places):
    order = logits.argsort(dim=1, descending=True, stable=True)
    return order[range(len(places)), places]


@alone
@pytest.mark.parametrize("settings", FILTERS + CLIPS, ids=label)
def test_values_and_gradients_under_each_filter(on_device, settings):
    logits = make_rows("zipf", 5, SMALL)
    logits[1, ::3] = -math.inf
    tokens = ranked(logits, [0, 1, 2, SMALL - 1, 0])
    probs = ops.filtered_probs(on_device(logits), **settings).cpu()
    tokens[4] = probs[4].masked_fill(probs[4] == 0, 1).argmin()  # a clipped one, if any is
    check(on_device, logits, tokens, settings)


@alone
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_with_padding_and_lists(on_device, dtype):
    logits = make_rows("zipf", 4, SMALL, DTYPES[dtype])
    tokens = ranked(logits, [0, 3, 1, 0]).index_fill(0, torch.tensor([3]), -100)
    kept_ids = logits.topk(30).indices.flip(1)
    kept_ids[0, ::2], kept_ids[1, :4], kept_ids[2] = -1, kept_ids[1, -1], -1  # gaps, repeats, none
    check(on_device, logits, tokens)
    check(on_device, logits, tokens, {"top_k": 9, "temperature": 0.8}, kept_ids)
    check(on_device, logits, tokens, {"top_k": 9}, kept_ids.int().T.contiguous().T)


@alone
@pytest.mark.parametrize("width", [2048, 2049])
def test_the_widest_list_that_is_gathered_and_one_that_becomes_a_mask(on_device, width):
    logits = make_rows("sorted", 3, SMALL)
    kept_ids = torch.arange(width).flip(0).repeat(3, 1) % (SMALL - 5)
    kept_ids[1, 40:], kept_ids[2] = -1, -1
    check(on_device, logits, torch.tensor([0, 40, 1]), {"top_p": 0.7}, kept_ids)


def check_ratios(backend, logits, settings, max_kept, masks=None, steps=2):
    rows, vocab = logits.shape
    decoder, logits = backend.decoder(rows, vocab, max_kept=max_kept), backend.tensor(logits)
    decoder.setup(range(rows), seeded([settings] * rows, **SAMPLED))
    for _ in range(steps):
        out = decoder.forward(logits, range(rows), None if masks is None else backend.tensor(masks))
        routes = [settings | {"kept_ids": out.kept_ids}] * ("top_p_mode" not in settings)
        for route in routes + [settings] * (masks is None):
            again = ops.score_for_training(logits, out.token_ids, **route)
            assert again.log_probs.tolist() == out.log_probs.tolist(), list(route)
            torch.testing.assert_close(again.entropy, out.entropy, rtol=1e-5, atol=1e-5)
    return out.num_kept.tolist()


@alone
@pytest.mark.parametrize("settings", FILTERS + CLIPS[:2], ids=label)
def test_every_ratio_is_exactly_1_on_real_rows(backend, on_device, real_logits, settings):
    rows = backend.pick(emulated=4, cpu=16, gpu=64)
    check_ratios(backend, real_logits[:: len(real_logits) // rows][:rows], settings, 1024, steps=1)


@alone
@pytest.mark.parametrize("count", [5, 6144, 6145, MEDIUM - 9])
def test_a_mask_gives_the_same_bits_on_each_side_of_the_fixed_point_sum(backend, on_device, count):
    logits = make_rows("flat", 2, MEDIUM, torch.bfloat16)
    allowed = torch.randperm(MEDIUM, generator=torch.Generator().manual_seed(0)) < count
    masks = pack_bitmask(allowed.expand(2, -1))
    assert check_ratios(backend, logits, {}, MEDIUM, masks, steps=1) == [count] * 2
    assert check_ratios(backend, logits, {"top_k": count}, MEDIUM, steps=1) == [count] * 2
    logits[:, ~allowed] = torch.finfo(torch.bfloat16).min
    assert check_ratios(backend, logits, {}, MEDIUM, steps=1) == [count] * 2


@alone
@pytest.mark.parametrize(
    "late",
    [
        {"typical_p": 0.5},
        {"xtc_probability": 1, "xtc_threshold": 0.01},
        {"typical_p": 0.3, "temperature_last": True},
    ],
)
def test_a_list_covers_late_filters_and_a_late_temperature(backend, on_device, late):
    logits = backend.tensor(make_rows("zipf", 4, SMALL))
    decoder = backend.decoder(4, SMALL, max_kept=SMALL)
    decoder.setup(range(4), seeded([late] * 4, temperature=1.6, **SAMPLED))
    out = decoder.forward(logits, range(4))
    assert (out.kept_ids == logits.argmax(1, keepdim=True)).any() == ("temperature_last" in late)
    again = ops.score_for_training(logits, out.token_ids, temperature=1.6, kept_ids=out.kept_ids)
    assert again.log_probs.tolist() == out.log_probs.tolist()


@alone
def test_slices_and_any_leading_shape_are_read_in_place(on_device):
    whole = on_device(make_rows("zipf", 36, SMALL + 4).view(3, 3, 4, -1))
    for logits in (
        whole[0, :, :-1, 1:],
        whole[::2, 1:, 1::2, :SMALL],
        whole[0, 0, 0],
        whole[:, :0],
    ):
        tokens = logits.argmax(-1) // 2
        flat = run(logits.flatten(0, -2) if logits.dim() > 1 else logits[None], tokens.flatten())
        for got, expected in zip(run(logits, tokens), flat, strict=True):
            assert got.flatten().tolist() == expected.flatten().tolist()
    temperature = on_device([[0.5], [1], [2]])
    out = ops.score_for_training(whole[0], whole[0].argmin(-1), temperature=temperature)
    expected = (whole[0] / temperature[..., None]).log_softmax(-1).amin(-1)
    torch.testing.assert_close(out.log_probs, expected)


@on("emulated", "gpu")
def test_nothing_of_the_logits_size_is_made_but_the_gradient(on_device):
    logits = on_device(make_rows("zipf", 6, SMALL).view(2, 3, -1))[:, :-1]
    tokens, size = logits.argmax(-1), logits.numel() * 4
    for in_place in (False, True):
        with Allocations() as made:
            run(logits, tokens, top_p=0.9, inplace_backward=in_place)
        assert size * (not in_place) <= made.nbytes < size * (1.2 - in_place)


@alone
@pytest.mark.parametrize("width", [0, 7, 3000])
def test_the_gradient_may_take_the_place_of_the_logits(on_device, width):
    whole = on_device(make_rows("zipf", 6, SMALL + 2, torch.bfloat16).view(2, 3, -1))
    logits, before = whole[:, :-1, :SMALL], whole.clone()
    kept_ids = (logits.argmax(-1, keepdim=True) + on_device(range(width), torch.int64)) % SMALL
    options = {"kept_ids": kept_ids, "top_k": 50}
    expected = run(logits, logits.argmax(-1), **options)[2]
    gradient = run(logits, logits.argmax(-1), inplace_backward=True, **options)[2]
    assert gradient.data_ptr() == logits.data_ptr()
    before[:, :-1, :SMALL] = expected
    assert torch.equal(whole, before)


@alone
def test_rows_without_an_answer_stay_alone(on_device):
    logits = make_rows("zipf", 8, SMALL)
    logits[0], logits[1, 5], logits[2], logits[5, [7, 9]] = math.nan, math.nan, -math.inf, math.inf
    tokens = on_device([-1, 0, 0, SMALL, 0, 7, 0, 0])
    temperature = on_device([1, 1, 1, 1, -1, 1, 0, 1.0])
    log_probs, entropy, gradient = run(on_device(logits), tokens, temperature=temperature)
    assert log_probs.isnan().tolist() == entropy.isnan().tolist() == [0, 1, 1, 1, 1, 0, 0, 0]
    assert log_probs[[0, 5, 6]].tolist() == [0, 0, -math.inf]
    assert not entropy[[0, 5, 6]].any() and not gradient[[0, 5, 6]].any()
    assert gradient[1:5].isnan().all() and gradient[7].isfinite().all() and gradient[7].any()
    beyond = ops.score_for_training(
        on_device(logits[7:]), tokens[7:], kept_ids=on_device([[0, SMALL]])
    )
    assert beyond.log_probs.isnan().all()


@alone
def test_a_token_outside_the_set_has_no_gradient_whatever_the_loss_makes_of_it(on_device):
    logits = on_device(make_rows("sorted", 2, SMALL)).requires_grad_()
    for options in ({"top_k": 3}, {"kept_ids": on_device([[0, 1, 2]] * 2)}):
        log_probs = ops.score_for_training(logits, on_device([900, 0]), **options).log_probs
        (gradient,) = torch.autograd.grad(log_probs.square().sum(), logits)
        assert log_probs[0] == -math.inf and not gradient[0].any()
        assert gradient[1].isfinite().all() and gradient[1].any()


@on("cpu", "gpu")
@pytest.mark.parametrize("way", ["autocast", "checkpoint", "compile"])
@pytest.mark.parametrize("in_place", [False, True])
def test_it_works_inside_torch_s_other_machinery(backend, way, in_place):
    hidden = backend.tensor(make_rows("flat", 6, 16).view(2, 3, 16))
    head = backend.tensor(make_rows("flat", 16, SMALL) * 9).requires_grad_()
    tokens = (hidden @ head).argmax(-1)[:, :-1]

    def loss(head, in_place):
        logits = hidden.bfloat16() @ head.bfloat16()
        options = {"top_p": 0.9, "temperature": hidden[:, :1, 0] + 1, "inplace_backward": in_place}
        out = ops.score_for_training(logits[:, :-1], tokens, **options)
        return (out.log_probs + 0.1 * out.entropy).sum()

    expected = torch.autograd.grad(loss(head, False), head)
    wrapped = {
        "autocast": torch.autocast(backend.device.type, torch.bfloat16)(loss),
        "checkpoint": lambda *args: checkpoint(loss, *args, use_reentrant=False),
        "compile": torch.compile(loss, fullgraph=True, backend="aot_eager"),
    }
    torch.testing.assert_close(torch.autograd.grad(wrapped[way](head, in_place), head), expected)


@pytest.mark.parametrize("score", [ops.score, ops.score_for_training])
def test_derivatives_that_do_not_exist_raise(score):
    logits, tokens = make_rows("zipf", 2, 9).requires_grad_(), torch.tensor([1, 2])
    (first,) = torch.autograd.grad(score(logits, tokens).log_probs.sum(), logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.square().sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        score(forward_ad.make_dual(logits.detach(), logits.detach()), tokens)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: score(x, tokens).log_probs, (logits.detach(),), (logits.detach(),))
    temperature = torch.ones(2, requires_grad=True)
    for x in (logits, logits.detach()):
        with pytest.raises(NotImplementedError, match="temperature"):
            score(x, tokens, temperature=temperature).log_probs.sum().backward()


def test_bad_arguments_are_named():
    logits, tokens = torch.zeros(2, 2, 9), torch.zeros(2, 2, dtype=torch.int64)
    for options, message in (
        ({"token_ids": tokens[0]}, r"token_ids has the shape \[2\]"),
        ({"temperature": torch.ones(2)}, "temperature has the shape"),
        ({"kept_ids": tokens}, "kept_ids has the shape"),
        ({"kept_ids": logits}, "kept_ids must be int64 or int32"),
        ({"top_p": 2}, "top_p must be"),
        ({"logits": logits[:1].expand(2, 2, 9), "inplace_backward": True}, "rows apart"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            ops.score_for_training(**{"logits": logits, "token_ids": tokens} | options)


def test_whatever_else_needed_overwritten_logits_raises():
    logits = make_rows("flat", 2, 9).requires_grad_().tanh()
    out = ops.score_for_training(logits, torch.tensor([1, 2]), inplace_backward=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.log_probs.sum().backward()


def test_under_checkpointing_the_logits_stay_for_whatever_else_needs_them():
    def loss(x, in_place):
        out = ops.score_for_training(x.tanh(), torch.tensor([1, 2]), inplace_backward=in_place)
        return out.log_probs.sum()

    x = make_rows("flat", 2, 9).requires_grad_()
    found = torch.autograd.grad(checkpoint(loss, x, True, use_reentrant=False), x)
    torch.testing.assert_close(found, torch.autograd.grad(loss(x, False), x))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    rows = make_rows("zipf", 4, LARGE_PADDED, torch.bfloat16).cuda()
    logits, tokens = rows.repeat(3540, 1).view(2, -1, LARGE_PADDED), rows.argmax(-1)
    assert logits.numel() > 2**31
    for lists in (None, rows.topk(5).indices):
        expected = run(
            rows.repeat(3, 1),
            tokens.repeat(3),
            kept_ids=lists if lists is None else lists.repeat(3, 1),
        )
        lists = None if lists is None else lists.repeat(3540, 1).view(2, -1, 5)
        got = run(logits, tokens.repeat(3540).view(2, -1), kept_ids=lists)
        assert all(torch.equal(a[1, -12:], b) for a, b in zip(got, expected, strict=True))
