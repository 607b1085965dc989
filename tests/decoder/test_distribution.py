"""Every mix of filters, on every shape of row: `probs` and the draws against the oracle."""

import math

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import Backend, everywhere, not_emulated, on
from tests.support.checked import check_draws, check_step, label, seeded
from tests.support.rows import (
    DTYPES,
    HUGE,
    KINDS,
    LARGE,
    LARGE_PADDED,
    MEDIUM,
    SMALL,
    make_rows,
)

CLIPPED = {"top_p_mode": "clipped"}

# One for each path through the kernels: they part at k = 512 and at p = 0.5.
PATHS = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"top_k": 50},
    {"top_k": 1500},
    {"top_p": 0.9},
    {"top_p": 0.3, "temperature": 1.5},
    {"top_p": 0.7, **CLIPPED},
    {"top_k": 20, "top_p": 0.8},
    {"top_k": 700, "top_p": 0.9, **CLIPPED},
    {"min_p": 0.05},
    {"min_p": 0.01, "top_p": 0.9},
    {"min_p": 0.01, "top_p": 0.9, "min_p_last": True},
]
MIXES = [
    *PATHS,
    {},
    {"top_k": 1},
    {"top_k": 512},
    {"top_k": 513, "temperature": 2},
    {"top_p": 0.5},
    {"top_p": 0.999},
    {"top_p": 0.2, **CLIPPED},
    {"top_k": 40, "top_p": 0.6, **CLIPPED},
    {"top_k": 1025, "top_p": 0.4},
    {"min_p": 0.02, "top_k": 30},
    {"min_p": 0.001, "top_k": 900},
    {"min_p": 0.02, "top_p": 0.4},
    {"min_p": 0.02, "top_k": 100, "top_p": 0.85, "temperature": 1.25},
    {"min_p": 0.1, "top_k": 100, "top_p": 0.85, "min_p_last": True},
    {"min_p": 0.1, "top_k": 600, "top_p": 0.85, "min_p_last": True, **CLIPPED},
    {"min_p": 0.1, "top_p": 0.6, "min_p_last": True, **CLIPPED},
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_probs_in_each_dtype(backend, kind, dtype):
    settings = PATHS if backend.kind == "emulated" and dtype != "fp32" else MIXES
    check_step(backend, make_rows(kind, len(settings), SMALL, DTYPES[dtype]), settings)


@on("emulated_unfused")
@pytest.mark.parametrize("kind", ["zipf", "tied"])
def test_probs_layer_by_layer(backend, kind):
    check_step(backend, make_rows(kind, len(PATHS), SMALL), PATHS)


@pytest.mark.parametrize("vocab", [2, 3, 31, 33, 255, 256, 257, 513, 2047, 2048])
def test_probs_at_awkward_vocabulary_sizes(backend, vocab):
    check_step(backend, make_rows("flat", len(PATHS), vocab) * 4, PATHS)


@pytest.mark.parametrize("kind", KINDS)
def test_probs_over_a_large_padded_vocabulary(backend, kind):
    settings = MIXES if backend.kind == "gpu" else PATHS
    logits = make_rows(kind, 1, LARGE, torch.bfloat16)
    logits = torch.nn.functional.pad(logits, (0, LARGE_PADDED - LARGE), value=math.nan)
    check_step(backend, logits, settings, vocab_size=LARGE, vocab_size_padded=LARGE_PADDED)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@not_emulated
def test_probs_over_a_large_vocabulary_in_the_other_dtypes(backend, dtype):
    check_step(backend, make_rows("sorted", 1, LARGE, DTYPES[dtype]), PATHS)


@pytest.mark.parametrize("kind", ["zipf", "tied"])
def test_probs_over_a_million_tokens(backend, kind):
    settings = [{"top_k": 50, "logprobs": 5}, {"top_p": 0.9}, {"top_k": 600_000, "top_p": 0.4}]
    logits = make_rows(kind, 1, HUGE, torch.bfloat16)
    logits[0, -1] = logits.max()
    check_step(backend, logits, settings)


def test_probs_on_real_logits(backend, real_logits):
    settings = MIXES * backend.pick(emulated=1, cpu=2, gpu=2)
    check_step(backend, real_logits[: len(settings)], settings)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda flat: flat[1 : 1 + 4 * SMALL].view(4, SMALL), id="misaligned"),
        pytest.param(lambda flat: flat[: 4 * 2051].view(4, -1)[:, 3 : 3 + SMALL], id="odd stride"),
        pytest.param(lambda flat: flat[: 4 * 2100].view(4, -1), id="wider than the vocabulary"),
        pytest.param(lambda flat: flat.view(4, 3, -1)[:, -1], id="last position"),
    ],
)
def test_any_layout_is_read_and_none_is_written(backend, view, dtype):
    flat = backend.tensor(make_rows("flat", 1, 12 * 2048)[0] * 8, DTYPES[dtype])
    before = flat.clone()
    settings = [{"temperature": 0}, {"top_k": 9}, {"top_p": 0.9}, {"logit_bias": {0: 3.0}}]
    check_step(backend, view(flat), settings, vocab_size=SMALL)
    assert torch.equal(flat, before)


@pytest.mark.parametrize("settings", PATHS[1:], ids=label)
@pytest.mark.parametrize("kind", ["zipf", "tied"])
@not_emulated
def test_draws(backend, kind, settings):
    row = make_rows(kind, 1, backend.pick(emulated=0, cpu=1600, gpu=LARGE), torch.bfloat16)[0]
    check_draws(backend, row, SamplingParams(seed=1, **settings))


@pytest.mark.parametrize("settings", MIXES[1:], ids=label)
@not_emulated
def test_draws_among_few_tokens(backend, settings):
    """With 120 tokens each has a bin nearly to itself, so an error at the last one shows."""
    check_draws(backend, make_rows("flat", 1, 120)[0] * 6, SamplingParams(seed=2, **settings))


@pytest.mark.parametrize("settings", PATHS[1:], ids=label)
@not_emulated
def test_draws_on_real_logits(backend, real_logits, settings):
    least_certain = real_logits.float().softmax(-1).amax(-1).argmin()
    check_draws(backend, real_logits[least_certain], SamplingParams(seed=3, **settings))


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 5}, {"top_p": 0.55}, {"top_p": 0.55, **CLIPPED}, {"top_p": 0.4}],
    ids=label,
)
@on("emulated")
def test_draws_of_the_emulated_kernels(backend, settings):
    check_draws(backend, make_rows("flat", 1, 12)[0] * 3, SamplingParams(seed=4, **settings))


def tokens_of(backend, logits, settings, steps, return_probs=False, **shared):
    slots = list(range(len(settings)))
    decoder, logits = backend.decoder(len(slots), logits.shape[1]), backend.tensor(logits)
    decoder.setup(slots, seeded(settings, **shared), prompts=[[1, 2, 3, 2]] * len(slots))
    for _ in range(steps):
        decoder.forward(logits, slots, return_probs=return_probs)
    return [decoder.output_ids(slot) for slot in slots]


@pytest.mark.parametrize("kind", ["zipf", "tied"])
def test_asking_for_more_never_changes_the_token(backend, kind):
    settings = backend.pick(emulated=PATHS, cpu=MIXES, gpu=MIXES * 4)
    logits, steps = make_rows(kind, len(settings), SMALL), backend.pick(emulated=1, cpu=4, gpu=32)
    plain = tokens_of(backend, logits, settings, steps)
    assert tokens_of(backend, logits, settings, steps, return_probs=True) == plain
    for mode in ("raw", "processed", "sampled"):
        assert tokens_of(backend, logits, settings, steps, logprobs=3, logprobs_mode=mode) == plain


@pytest.mark.parametrize(
    ("kind", "vocab", "dtype"),
    [
        ("zipf", SMALL, "fp32"),
        ("tied", SMALL, "fp32"),
        ("sorted", MEDIUM, "bf16"),
        ("tied", MEDIUM, "bf16"),
    ],
)
@on("emulated", "emulated_unfused", "gpu", "gpu_unfused")
def test_back_ends_make_the_same_draws(backend, kind, vocab, dtype):
    settings = (MIXES if vocab == SMALL else PATHS) * 3  # a wrong path differs more than once
    logits = make_rows(kind, len(settings), vocab, DTYPES[dtype])
    ours, reference = (
        tokens_of(side, logits, settings, 2, repetition_penalty=1.25)
        for side in (backend, Backend("cpu"))
    )
    different = [s for s, a, b in zip(settings, ours, reference, strict=True) if a != b]
    assert len(different) <= 1, "only a draw within rounding of a boundary may differ"


@pytest.mark.parametrize("mode", ["whole", "clipped"])
@pytest.mark.parametrize(("kind", "vocab"), [("equal", 6), ("tied", 600), ("flat", MEDIUM)])
@on("emulated", "gpu")
def test_back_ends_reject_the_same_draws(backend, kind, vocab, mode):
    """Just above p = 0.5 half of the attempts are rejected, and some rows run out of them."""
    settings = [{"top_p": 0.51, "top_p_mode": mode}] * (24 if vocab == MEDIUM else 96)
    logits = make_rows(kind, len(settings), vocab, torch.bfloat16)
    ours, reference = (tokens_of(side, logits, settings, 1) for side in (backend, Backend("cpu")))
    assert sum(a != b for a, b in zip(ours, reference, strict=True)) <= 1


@everywhere
def test_huge_logits_and_extreme_temperatures(backend):
    logits = torch.tensor(
        [[-3e38, 3e38, 2.9e38, 0], [1e4, 1e4 + 1, -1e4, 1e4 - 1], [-9, -8, -7, -7]]
    )
    settings = [{"temperature": t} for t in (1e-300, 1e-40, 1e-6, 0.5, 1e6)]
    for row in logits:
        check_step(backend, row[None], settings)
