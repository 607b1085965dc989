"""`decoding.flashinfer`: FlashInfer's calls, with the oracle's distributions."""

import inspect
import math

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from decoding import flashinfer
from tests.support import ops as helpers_ops
from tests.support.backends import alone, on
from tests.support.checked import assert_follows
from tests.support.gpu import capture

on_device = helpers_ops.on_device
quick = on("cpu", "gpu")

ROW = [0.1, 0.4, 0.2, 0.3]
DRAWS = 2000
RANDOM = "deterministic generator check_nan seed offset"

# The parameters of FlashInfer 0.7.8's functions, in order.
SIGNATURES = {
    "softmax": "logits temperature enable_pdl * batch_invariant out_dtype out",
    "sampling_from_logits": f"logits indices {RANDOM} * batch_invariant temperature "
    "return_logprob out logprob_out",
    "sampling_from_probs": f"probs indices {RANDOM} return_valid * batch_invariant out",
    **{
        f"{name}_sampling_from_probs": f"probs {name} indices {RANDOM} return_valid * "
        "batch_invariant out"
        for name in ("top_p", "top_k", "min_p")
    },
    "top_k_top_p_sampling_from_probs": f"probs top_k top_p indices filter_apply_order {RANDOM} "
    "return_valid top_k_max * batch_invariant out",
    "top_k_top_p_sampling_from_logits": f"logits top_k top_p indices filter_apply_order {RANDOM} "
    "top_k_max * batch_invariant temperature return_logprob return_kept_logprob out logprob_out "
    "kept_logprob_out",
    **{f"top_p_renorm_{x}": "probs top_p is_deterministic" for x in ("prob", "probs")},
    **{f"top_k_renorm_{x}": "probs top_k is_deterministic" for x in ("prob", "probs")},
    "top_k_mask_logits": "logits top_k",
    "chain_speculative_sampling": "draft_probs draft_token_ids target_probs "
    "maybe_output_accepted_token_num maybe_output_emitted_draft_token_num deterministic generator "
    "seed offset",
}

# A function, its filters, and the weights that they leave of ROW.
JOINT = {"filter_apply_order": "joint"}
SAMPLERS = [
    ("sampling_from_probs", {}, ROW),
    ("sampling_from_logits", {}, ROW),
    ("sampling_from_logits", {"temperature": 0.5}, [1, 16, 4, 9]),
    ("top_k_sampling_from_probs", {"top_k": 3}, [0, 4, 2, 3]),
    ("top_p_sampling_from_probs", {"top_p": 0.5}, [0, 4, 0, 3]),
    ("min_p_sampling_from_probs", {"min_p": 0.4}, [0, 4, 2, 3]),
    *(
        (f"top_k_top_p_sampling_from_{kind}", {"top_k": 3, "top_p": top_p, **order}, weights)
        for kind in ("probs", "logits")
        for top_p, order, weights in [
            (0.75, {}, [0, 4, 0, 3]),
            (0.75, JOINT, [0, 4, 2, 3]),
            (0.0, {}, [0, 1, 0, 0]),
        ]
    ),
]


def check_tokens(tokens, weights):
    weights = np.array(weights, dtype=np.float64)
    assert set(tokens.tolist()) == set(np.flatnonzero(weights))
    assert_follows(tokens.cpu().numpy(), weights / weights.sum())


def test_the_signatures_are_flashinfers():
    assert set(SIGNATURES) == set(flashinfer.__all__)
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(flashinfer, name)).parameters.values()
        names = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        if keywords := [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]:
            names += ["*", *keywords]
        assert names == expected.split(), name


@quick
@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize(("name", "filters", "weights"), SAMPLERS)
def test_each_sampler_draws_what_its_filters_leave(on_device, name, filters, weights, as_tensors):
    x = on_device([ROW]).expand(DRAWS, -1)
    if as_tensors:
        filters = {
            k: v if isinstance(v, str) else on_device([v] * DRAWS) for k, v in filters.items()
        }
    function = getattr(flashinfer, name)
    tokens = function(x.log() if "logits" in name else x, **filters, seed=1, offset=0)
    assert (tokens.dtype, tokens.shape) == (torch.int32, (DRAWS,))
    check_tokens(tokens, weights)


@quick
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_choose_a_row_with_its_filter_and_set_the_dtype(on_device, dtype):
    probs, indices = on_device([ROW, ROW[::-1]]), on_device([1, 0] * 500, dtype)
    tokens = flashinfer.top_k_sampling_from_probs(
        probs, on_device([3, 2]), indices, seed=2, offset=0
    )
    assert tokens.dtype == dtype
    check_tokens(tokens[0::2], [3, 0, 4, 0])
    check_tokens(tokens[1::2], [0, 4, 2, 3])


@quick
def test_seeds_offsets_and_generators_repeat_a_draw_and_nothing_else_does(on_device, backend):
    probs = on_device([[1.0] * 64])
    indices = on_device([0] * 16)

    def draw(**random):
        return flashinfer.sampling_from_probs(probs, indices, **random).tolist()

    first = draw(seed=2**63 + 5, offset=8)
    keys = {"seed": on_device([2**63 + 5], torch.uint64), "offset": on_device([8])}
    assert first == draw(seed=2**63 + 5, offset=8) == draw(**keys)
    assert first != draw(seed=2**63 + 5, offset=9)
    assert first != draw(seed=6, offset=8)

    generator = torch.Generator(backend.device).manual_seed(3)
    before = torch.random.get_rng_state()
    draws = [draw(generator=generator), draw(generator=generator, seed=1)]
    assert draws[0] != draws[1]
    assert torch.equal(before, torch.random.get_rng_state())
    generator.manual_seed(3)
    assert draws == [draw(generator=generator), draw(generator=generator)]


@quick
def test_rows_with_equal_seeds_draw_alike_only_if_batch_invariant(on_device):
    probs = on_device([ROW]).expand(DRAWS, -1)
    same = {"seed": on_device([7] * DRAWS), "offset": on_device([3] * DRAWS)}
    check_tokens(flashinfer.sampling_from_probs(probs, **same), ROW)

    offsets = on_device(range(DRAWS))
    tokens = flashinfer.sampling_from_probs(probs, seed=7, offset=offsets, batch_invariant=True)
    check_tokens(tokens, ROW)
    keys = {"seed": same["seed"], "offset": offsets.flip(0)}
    assert torch.equal(
        flashinfer.sampling_from_probs(probs, **keys, batch_invariant=True), tokens.flip(0)
    )


@quick
def test_an_invalid_row_is_reported_and_leaves_the_others_alone(on_device):
    probs = on_device([[0, 0, 1.0], [0, 0, 0], [1, math.nan, 0]])
    tokens, valid = flashinfer.top_p_sampling_from_probs(probs, 0.9, return_valid=True)
    assert (tokens.tolist(), valid.tolist()) == ([2, 0, 0], [True, False, False])
    assert flashinfer.sampling_from_probs(probs, batch_invariant=True).tolist() == [2, -1, -1]
    with pytest.raises(ValueError, match="contains NaN"):
        flashinfer.sampling_from_probs(probs, check_nan=True)


@quick
def test_log_probs_before_and_after_the_filters_go_to_the_callers_buffers(on_device):
    logits = on_device([ROW] * 8).log()
    out, kept_out = on_device([0] * 8, torch.int32), on_device([0.0] * 8)
    tokens, whole, kept = flashinfer.top_k_top_p_sampling_from_logits(
        *(logits, 2, 1.0),
        batch_invariant=True,
        temperature=0.5,
        return_logprob=True,
        out=out,
        kept_logprob_out=kept_out,
    )
    assert tokens is out and kept is kept_out
    weights = on_device([1, 16, 4, 9])[tokens]
    assert torch.allclose(whole.exp(), weights / 30)
    assert torch.allclose(kept.exp(), weights / 25)


@quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_softmax_and_renormalising_have_flashinfers_values_and_dtypes(on_device, dtype):
    probs = on_device([ROW, ROW], dtype)

    def check(got, weights, expected_dtype):
        expected = torch.tensor(weights, dtype=torch.float64)
        assert got.dtype == expected_dtype
        assert torch.allclose(got.cpu().double(), expected / expected.sum(1, True), rtol=0.03)

    check(flashinfer.softmax(probs.log()), [ROW, ROW], torch.float32)
    scaled = flashinfer.softmax(probs.log(), on_device([1, 0.5]))
    check(scaled, [ROW, [1, 16, 4, 9]], torch.float32)
    by_p = flashinfer.top_p_renorm_probs(probs, on_device([0.5, 0.8]))
    check(by_p, [[0, 4, 0, 3], [0, 4, 2, 3]], torch.float32)
    check(flashinfer.top_k_renorm_probs(probs, on_device([1, 9])), [[0, 1, 0, 0], ROW], dtype)


@quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masking_keeps_tokens_whose_probability_underflows(on_device, dtype):
    row, cut = [-(2.0**100), 0, -1024, -(2.0**120), -4096], -math.inf
    logits = on_device([row] * 4, dtype)
    best_four = [-(2.0**100), 0, -1024, cut, -4096]
    masked = flashinfer.top_k_mask_logits(logits, on_device([4, 2, 5, 1 << 30]))
    assert masked.dtype == dtype
    assert masked.tolist() == [best_four, [cut, 0, -1024, cut, cut], row, row]
    assert flashinfer.top_k_mask_logits(logits, 4).tolist() == [best_four] * 4
    assert flashinfer.top_k_mask_logits(logits, 9).tolist() == logits.tolist() == [row] * 4


@quick
def test_a_verified_chain_follows_the_target_even_with_the_drafters_seed(on_device):
    draft_rows, target_rows = [ROW[::-1], [0.5, 0.5, 0, 0]], [ROW, ROW[::-1], [0.7, 0, 0.2, 0.1]]
    draft, target = (on_device([x]).expand(DRAWS, -1, -1) for x in (draft_rows, target_rows))
    seeds = on_device([4] * DRAWS)
    ids = [flashinfer.sampling_from_probs(draft[:, i], seed=seeds, offset=i) for i in (0, 1)]
    ids = torch.stack(ids, 1)
    tokens, accepted, emitted = flashinfer.chain_speculative_sampling(
        draft, ids, target, seed=seeds, offset=0
    )
    assert tokens.dtype == accepted.dtype == emitted.dtype == torch.int32
    assert torch.equal((tokens >= 0).sum(1), emitted + 1)
    for place, weights in enumerate(target_rows):
        check_tokens(tokens[emitted >= place, place], weights)
    assert torch.equal(tokens[emitted == 2, :2], ids[emitted == 2])
    # The drafts pass with the probabilities 0.6 and 0.5, the overlaps of p and q.
    check_tokens(emitted, [0.4, 0.3, 0.3])
    check_tokens(accepted, [0.2, 0.5, 0.3])


@alone
def test_a_chain_ends_at_padding_or_a_nan_and_adds_to_the_callers_counts(on_device):
    certain = torch.eye(4)
    target = on_device(certain[[0, 1, 2]].repeat(4, 1, 1))
    ids = on_device([[0, 1], [3, 1], [0, -1], [0, 1]])
    draft = on_device(certain)[ids]
    draft[3, 0, 0] = math.nan
    counts = on_device([10] * 4, torch.int32), on_device([20] * 4, torch.int32)
    tokens, accepted, emitted = flashinfer.chain_speculative_sampling(draft, ids, target, *counts)
    assert tokens.tolist() == [[0, 1, 2], [0, -1, -1], [0, 1, -1], [0, -1, -1]]
    assert accepted is counts[0] and accepted.tolist() == [12, 11, 11, 11]
    assert emitted is counts[1] and emitted.tolist() == [22, 20, 21, 20]
    no_drafts = flashinfer.chain_speculative_sampling(draft[:, :0], ids[:, :0], target[:, 2:])
    assert no_drafts[0].tolist() == [[2]] * 4


def every_kind_of_call(device):
    probs = torch.full((3, 8), 0.125, device=device)
    k, p = torch.full((3,), 2, device=device), torch.full((3,), 0.5, device=device)
    ids = torch.zeros(3, 1, dtype=torch.int32, device=device)
    target = probs[:, None].expand(-1, 2, -1)
    return [
        flashinfer.top_k_top_p_sampling_from_probs(probs, k, p, k, "joint", seed=k, offset=k),
        *flashinfer.sampling_from_logits(probs, seed=1, offset=2, return_logprob=True),
        flashinfer.sampling_from_probs(probs, seed=1, offset=k, batch_invariant=True),
        flashinfer.softmax(probs, p),
        flashinfer.top_k_renorm_probs(probs, k),
        flashinfer.top_p_renorm_probs(probs, p),
        flashinfer.top_k_mask_logits(probs, k),
        flashinfer.top_k_mask_logits(probs, 2),
        *flashinfer.chain_speculative_sampling(target[:, :1], ids, target, seed=1, offset=2),
    ]


def test_no_function_reads_a_tensors_values_on_the_host():
    with FakeTensorMode():  # these tensors have no values, and reading one raises
        fakes = every_kind_of_call("cpu")
    real = every_kind_of_call("cpu")
    assert [(x.shape, x.dtype) for x in fakes] == [(x.shape, x.dtype) for x in real]


@pytest.mark.gpu
def test_nothing_synchronises_and_a_graph_replays_every_function():
    eager = every_kind_of_call("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        every_kind_of_call("cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph, replayed = capture(lambda: every_kind_of_call("cuda"))
    graph.replay()
    assert [x.tolist() for x in replayed] == [x.tolist() for x in eager]


PROBS, TWO = torch.ones(3, 4), torch.ones(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flashinfer.sampling_from_probs(PROBS[0]), "probs must have 2 dimensions"),
        (lambda: flashinfer.softmax([[1.0]]), "logits must be a floating-point tensor"),
        (lambda: flashinfer.sampling_from_probs(PROBS, TWO.float()), "indices must be an int32"),
        (lambda: flashinfer.top_k_sampling_from_probs(PROBS, TWO, TWO), r"top_k .* shape \[3\]"),
        (lambda: flashinfer.sampling_from_probs(PROBS, seed=TWO, offset=0), r"seed .* shape \[3\]"),
        (lambda: flashinfer.sampling_from_probs(PROBS, seed=1, offset=0.5), "offset must be"),
        (lambda: flashinfer.sampling_from_probs(PROBS, out=PROBS[:, 0]), "out must be torch.int32"),
        (lambda: flashinfer.top_p_sampling_from_probs(PROBS, 1.5), "top_p must be"),
        (lambda: flashinfer.top_k_mask_logits(PROBS, 0.5), "top_k must be an integer"),
        (
            lambda: flashinfer.top_k_top_p_sampling_from_probs(PROBS, 2, 0.5, None, "p_first"),
            "filter_apply_order must be",
        ),
        (
            lambda: flashinfer.chain_speculative_sampling(PROBS[None], TWO[None], PROBS[None]),
            r"target_probs .* shape \[1, 4, 4\]",
        ),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
