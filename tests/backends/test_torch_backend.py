"""What only the torch back end has: a way for accelerators, and shortcuts on the CPU."""

import math

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams, ops
from decoding.kernels.portable import random
from decoding.kernels.portable.masses import WHOLE, Cdf, log_probs_at, part
from decoding.kernels.portable.ranking import best_ids
from decoding.philox import Purpose, philox, signed
from tests.support.backends import Backend, on
from tests.support.checked import label, seeded
from tests.support.gpu import BUSY_REQUESTS, capture
from tests.support.unwaiting import NoFloat64, NoWaiting

both_ways = on("cpu", "cpu_masked", "gpu_torch")
masked = on("cpu_masked", "gpu_torch")

VOCAB = 9001  # wide enough for tiles of either size, and a multiple of neither
REQUESTS = [
    *BUSY_REQUESTS,
    {"top_k": 20, "top_p": 0.8, "temperature": 0.7},
    {"top_k": 30, "top_p": 0.2, "top_p_joint": True, "logprobs": 1, "logprobs_mode": "sampled"},
    {"top_p": 0.6, "top_p_mode": "clipped", "fallback_id": 4},
    {"top_p": 0.9, "top_p_decay": 0.5, "top_p_reset_id": 3, "min_p": 0.1, "min_p_last": True},
    {"typical_p": 0.7, "logprobs": 1, "logprob_ids": [5, 8], "return_rank": True},
    {"top_p": 0.8, "return_entropy": True, "return_kept": True},
    {"top_k": 40, "epsilon_cutoff": 0.01, "eta_cutoff": 0.02},
    {"top_n_sigma": 1.5, "xtc_probability": 0.5, "xtc_threshold": 0.05},
    {"allowed_ids": [1, 70, 9000], "bad_words": [[70], [3, 1]], "stop_words": [[1, 9000]]},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_window": 16, "no_repeat_ngram_size": 2},
    {"thinking_budget": 1, "thinking_start": [2], "thinking_end": [6, 7]},
    {"temperature": 0.9, "dynatemp_range": 0.5, "top_h": 0.6, "sequence_bias": [[[1, 5], 9.0]]},
    {"temperature": 2, "temperature_last": True, "top_k": 9, "forced_eos_token_id": 8},
]
SIZES = {"vocab_size": VOCAB, "max_seq_len": 32, "max_draft_tokens": 2, "max_rows": 32}
SIZES |= {"max_word_tokens": 8, "max_bias_entries": 8, "max_dry_window": 16}


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def logits_of(*shape):
    return (3 * torch.randn(*shape, VOCAB, generator=generator(), dtype=torch.float32)).bfloat16()


@both_ways
@pytest.mark.parametrize("width", [40_000, 40_037])
@pytest.mark.parametrize("count", [1, 5, 50])
def test_ranking_by_tiles_equals_a_stable_sort(backend, width, count):
    z = torch.randn(6, width + 3, generator=generator())[:, :width]
    z[1] = z[1].round()  # more ties at the cut than candidates
    z[2, -30:] += 9  # the best are in the last columns, which may fill no tile
    z[3, 640:704] += 9  # or all in one tile
    z[4] = z[4].bfloat16()
    z[5, 100:] = -math.inf
    expected = z.sort(descending=True, stable=True).indices[:, :count]
    assert torch.equal(best_ids(backend.tensor(z), count).cpu(), expected)


@masked
def test_philox_in_tensors_equals_that_in_python(backend):
    seeds, positions = [0, -1, 2**63 - 1, -(2**40) - 7], [0, 5, 2**31 + 1, 2**45 + 3]
    draws = (Purpose.DRAW, range(1)), (Purpose.RESIDUAL, range(2, 5))
    expected = [
        [list(map(signed, philox(*row, purpose, i))) for purpose, some in draws for i in some]
        for row in zip(seeds, positions, strict=True)
    ]
    got = random.bits(backend.tensor(seeds), backend.tensor(positions), *draws)
    assert got.permute(1, 2, 0).tolist() == expected


@both_ways
@pytest.mark.parametrize("width", [100, 8192, VOCAB])
def test_every_unit_of_mass_can_be_drawn(backend, width):
    masses = torch.randint(3, (2, width), generator=generator())
    masses[1] = masses[0].flip(0)
    expected = torch.stack([torch.arange(width).repeat_interleave(row) for row in masses])
    points = torch.arange(expected.shape[1]).repeat(2, 1)
    assert torch.equal(Cdf(backend.tensor(masses)).find(backend.tensor(points)).cpu(), expected)


def test_a_share_of_the_greatest_mass_does_not_overflow():
    pairs = [(2**62, WHOLE), (2**62, WHOLE - 1), (2**62 - 1, WHOLE - 1), (2**41 + 12345, 3**39)]
    for got, (mass, share) in zip(part(*torch.tensor(pairs).T).tolist(), pairs, strict=True):
        assert 0 <= mass * share // WHOLE - got < 2


@both_ways
@pytest.mark.parametrize(
    "settings",
    [{"top_k": 37}, {"top_p": 0.9}, {"top_p": 0.4}, {"min_p": 0.01}, {"typical_p": 0.3}],
    ids=label,
)
def test_a_sampled_log_prob_follows_from_the_kept_values_alone(backend, settings):
    logits, slots = backend.tensor(logits_of(8)), list(range(8))
    decoder = backend.decoder(8, **SIZES)
    shared = {"temperature": 0.75, "logprobs": 0, "logprobs_mode": "sampled"}
    decoder.setup(slots, seeded([settings] * 8, **shared))
    out = decoder.forward(logits, slots, return_probs=True)
    for row, probs, token, log_prob in zip(
        logits, out.probs, out.token_ids, out.log_probs, strict=True
    ):
        ids = probs.nonzero()[:, 0].flip(0)
        z = row[None, ids].float() / backend.tensor([[0.75]])
        assert log_probs_at(z, (ids == token).nonzero()).item() == log_prob.item()


def calls(decoder, requests):
    """Every call that changes slots, with rows that are skipped, free and broken."""
    count, device = len(requests), decoder.device
    listed, logits = list(range(count)), logits_of(count + 2, 3)
    logits[0, 2, 17], logits[count // 2, 2, 40:42] = math.nan, math.inf
    logits, slots = logits.to(device), torch.tensor([*listed, -1, count]).to(device)
    ids, probs = logits[:, :2].argmax(2), logits[:, :2].float().roll(1, 0).softmax(2)
    mask = torch.full((count + 2, VOCAB // 32 + 1), ~8, dtype=torch.int32, device=device)
    prompts = torch.tensor([[3, 1, 2, 3, -1]] * count).to(device)
    decoder.setup(listed, seeded(requests), prompts, outputs=[[1]] * count)
    yield decoder.forward(logits[:, 0], slots)
    yield decoder.verify(logits, slots, ids)
    decoder.rewind(slots, 1)
    decoder.append(slots, ids)
    decoder.update(listed, seeded(requests[::-1]))
    yield decoder.forward(logits[:, 1], slots, mask, return_probs=True)
    decoder.fork([count - 1], [count], seeds=[9])
    yield decoder.verify(logits, slots, ids, probs)
    yield decoder.verify(logits, slots, ids, probs, block=True)
    decoder.release([count - 1])
    yield decoder.forward(logits[:, 2], slots)


def assert_same(got, expected):
    for name in ("token_ids", "num_tokens", "finish_reasons", "top_ids", "ranks"):
        assert getattr(got, name).tolist() == getattr(expected, name).tolist(), name
    for name in ("log_probs", "cum_log_probs", "top_log_probs", "probs"):
        if (values := getattr(expected, name, None)) is not None:
            torch.testing.assert_close(getattr(got, name).cpu(), values.cpu(), equal_nan=True)


# Alone, a request leaves out the work of the others.
BATCHES = [REQUESTS, *([request] * 2 for request in REQUESTS)]
batches = pytest.mark.parametrize("requests", BATCHES, ids=["all", *map(label, REQUESTS)])


@pytest.mark.parametrize("name", ["cpu_masked", pytest.param("gpu_torch", marks=pytest.mark.gpu)])
@batches
def test_the_shortcuts_change_no_result(name, requests):
    expected = list(calls(Backend("cpu").decoder(len(requests) + 1, **SIZES), requests))
    with Backend(name).context():
        got = list(calls(Backend(name).decoder(len(requests) + 1, **SIZES), requests))
    for pair in zip(got, expected, strict=True):
        assert_same(*pair)


@on("cpu", "cpu_masked")
def test_the_default_dtype_changes_no_result(backend):
    expected = list(calls(backend.decoder(len(REQUESTS) + 1, **SIZES), REQUESTS))
    torch.set_default_dtype(torch.bfloat16)
    try:
        got = list(calls(backend.decoder(len(REQUESTS) + 1, **SIZES), REQUESTS))
    finally:
        torch.set_default_dtype(torch.float32)
    for pair in zip(got, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("name", ["cpu_masked", pytest.param("gpu_torch", marks=pytest.mark.gpu)])
def test_numbers_made_ahead_follow_every_change_of_a_slot(name):
    def outputs(backend):
        decoder, logits = backend.decoder(3, 50), backend.tensor(torch.zeros(3, 50))
        slots = backend.tensor([0, 1, 2])
        for change, steps in (
            (lambda: decoder.setup([0, 1], seeded([{}, {}])), 70),
            (lambda: decoder.rewind([0], 9), 1),
            (lambda: decoder.append([1], [[3] * 40]), 1),
            (lambda: decoder.fork([0], [2], seeds=[7]), 1),
            (lambda: decoder.update([1], SamplingParams(seed=8)), 1),
        ):
            change()
            for _ in range(steps):
                decoder.forward(logits, slots)
        return decoder.outputs([0, 1, 2])

    expected = outputs(Backend("cpu"))
    with Backend(name).context():
        assert outputs(Backend(name)) == expected


def test_a_decoder_runs_on_a_device_without_values_or_float64():
    with NoWaiting("meta"), NoFloat64():
        decoder = DynamicDecodeLayer(len(REQUESTS) + 1, **SIZES, device="meta")
        for result in calls(decoder, REQUESTS):
            assert result.token_ids.is_meta and len(result.token_ids) == len(REQUESTS) + 2


def operate(logits):
    rows, device = len(logits), logits.device
    k, ids = torch.arange(rows, device=device) * 3, logits.argmax(1)
    options = {"seed": 3, "logprobs": 2, "logprobs_mode": "sampled", "return_probs": True}
    yield from ops.sample(logits, temperature=0.7, top_k=k, top_p=0.8, min_p=0.01, **options)
    yield from ops.sample(logits.float().softmax(1), top_k=9, from_probs=True, **options)
    yield from ops.score(logits, ids, top_n=3, temperature=0.5)
    yield ops.token_penalty_once(torch.stack((ids, k, ids), 1), logits, 1.5)


@pytest.mark.parametrize("name", ["cpu_masked", pytest.param("gpu_torch", marks=pytest.mark.gpu)])
def test_the_shortcuts_change_no_operator(name):
    logits = logits_of(6)
    logits[1, 5], logits[2], logits[3, 7:9] = math.nan, -math.inf, math.inf
    expected = list(operate(logits))
    with Backend(name).context():
        for got, values in zip(operate(Backend(name).tensor(logits)), expected, strict=True):
            torch.testing.assert_close(got.cpu(), values, equal_nan=True)


@pytest.mark.parametrize(("settings", "most"), [({"top_k": 20}, 150), ({}, 250)], ids=label)
def test_a_step_launches_few_operations(settings, most):
    """On an accelerator, their number sets the time of all but large batches."""
    decoder = DynamicDecodeLayer(1, **SIZES, device="meta")
    decoder.setup([0], SamplingParams(temperature=0.7, top_p=0.8, **settings))
    logits, slots = torch.empty(1, VOCAB, device="meta"), torch.zeros(1, device="meta").long()
    decoder.forward(logits, slots)
    with NoFloat64() as counter:
        decoder.forward(logits, slots)
    assert 0 < counter.launches <= most


@on("gpu_torch")
def test_a_graph_serves_requests_that_setup_had_not_seen(backend):
    count = len(REQUESTS)
    graphed, eager = (backend.decoder(count, **SIZES) for _ in range(2))
    logits, slots = backend.tensor(logits_of(count)), backend.tensor(list(range(count)))
    graphed.setup([0], SamplingParams(temperature=0))
    graph, result = capture(lambda: graphed.forward(logits, slots))
    for decoder in (graphed, eager):
        decoder.setup(range(count), seeded(REQUESTS), [[3, 1, 2, 3]] * count)
    for _ in range(3):
        graph.replay()
        assert_same(result, eager.forward(logits, slots))
        assert_same(graphed.forward(logits, slots), eager.forward(logits, slots))


@on("cpu_masked")
def test_a_step_that_knows_no_request_serves_all(backend):
    """That is what a graph records."""
    blind, knowing = (backend.decoder(len(REQUESTS), **SIZES) for _ in range(2))
    logits, slots = logits_of(len(REQUESTS)), torch.arange(len(REQUESTS))
    for decoder in (blind, knowing):
        decoder.setup(slots, seeded(REQUESTS), [[3, 1, 2, 3]] * len(REQUESTS))
    blind._slots.backend.capturing, blind._slots.storage.seen.knows = lambda: True, lambda: False
    blind._slots.requests.clear()
    for _ in range(3):
        assert_same(blind.forward(logits, slots), knowing.forward(logits, slots))
