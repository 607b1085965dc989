"""A seeded request's tokens depend on its seed and its position, and on nothing else."""

import numpy as np
import pytest
import torch

from decoding import SamplingParams
from decoding.philox import philox
from tests.support.backends import everywhere, not_emulated
from tests.support.checked import assert_follows, fields, label, seeded
from tests.support.rows import LARGE, MEDIUM, SMALL, make_rows

PROMPT = [5, 1, 5]
REQUESTS = [
    {"temperature": 1.5, "frequency_penalty": 0.5},
    {"top_k": 40, "top_p": 0.95, "repetition_penalty": 1.3, "logprobs_mode": "sampled"},
    {"top_p": 0.95, "top_p_decay": 0.9, "top_p_reset_id": 0, "logprobs_mode": "processed"},
]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5_E169C58D, 0xBC57AC4C_9B00DBD8)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D_41C83B0E, 0xA20BC7C6_6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09_94FDCCEB, 0x5001E420_24126EA1),
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    assert philox(key[0] | key[1] << 32, counter[0] | counter[1] << 32, *counter[2:]) == expected


def row_of(result, row):
    return {name: values[row] for name, values in fields(result).items()}


@pytest.fixture(params=REQUESTS, ids=label)
def solo(request, backend):
    """A request, its logits at each step, and the results that it gets alone."""
    params = SamplingParams(seed=2**40 + 7, logprobs=3, **request.param)
    vocab, steps = backend.pick(emulated=(SMALL, 4), cpu=(SMALL, 6), gpu=(LARGE, 12))
    logits = backend.tensor(make_rows("sorted", steps, vocab, torch.bfloat16))
    decoder = backend.decoder(1, vocab)
    decoder.setup([0], params, [PROMPT])
    return params, logits, [row_of(decoder.forward(row[None], [0]), 0) for row in logits]


def test_the_same_in_a_full_batch_in_any_row_and_slot(backend, solo):
    params, logits, expected = solo
    size, vocab = backend.pick(emulated=4, cpu=256, gpu=256), logits.shape[1]
    decoder, slot = backend.decoder(size, vocab), size - 2
    decoder.setup(list(range(size)), seeded((REQUESTS * size)[:size]))
    decoder.setup([slot], params, [PROMPT])
    generator = torch.Generator().manual_seed(0)
    for step, own in enumerate(logits):
        slots = torch.randperm(size, generator=generator).tolist()
        batch = logits[-1].flip(0).repeat(size, 1)
        batch[slots.index(slot)] = own
        assert row_of(decoder.forward(batch, slots), slots.index(slot)) == expected[step]


def test_the_same_after_resuming_in_another_slot(backend, solo):
    params, logits, expected = solo
    decoder = backend.decoder(3, logits.shape[1])
    output = [result["token_ids"] for result in expected[:2]]
    decoder.setup([2], params, [PROMPT], [output], [expected[1]["cum_log_probs"]])
    assert [row_of(decoder.forward(row[None], [2]), 0) for row in logits[2:]] == expected[2:]


def test_the_same_after_running_ahead_and_being_skipped(backend, solo):
    params, logits, expected = solo
    decoder = backend.decoder(1, logits.shape[1])
    decoder.setup([0], params, [PROMPT])
    for row, result in zip(logits, expected, strict=True):
        decoder.forward(row.flip(0)[None], [0])
        decoder.rewind([0], 1)
        decoder.forward(row[None], [-1])
        assert row_of(decoder.forward(row[None], [0]), 0) == result


def uniform_streams(backend, params, steps=3):
    slots = list(range(len(params)))
    decoder = backend.decoder(len(slots), SMALL)
    decoder.setup(slots, params)
    for _ in range(steps):
        decoder.forward(backend.tensor(torch.zeros(len(slots), SMALL)), slots)
    return decoder, [tuple(decoder.output_ids(slot)) for slot in slots]


def test_every_bit_of_the_seed_counts(backend):
    seeds = [0, 1, 2**31, 2**32, 2**32 + 1, 2**63, 2**64 - 1, -(2**63), -1]
    _, streams = uniform_streams(backend, [SamplingParams(seed=seed) for seed in seeds])
    assert len(set(streams)) == 7
    assert streams[5:7] == streams[7:]


@everywhere
def test_one_seed_gives_one_stream_and_split_gives_several(backend):
    params = SamplingParams(seed=9)
    _, streams = uniform_streams(backend, [params, *params.split(3)])
    assert streams[0] == streams[1]
    assert len(set(streams)) == 3


def test_unseeded_requests_take_their_seeds_from_torch(backend):
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(uniform_streams(backend, [SamplingParams()] * 2)[1])
    assert runs[0] == runs[1]
    assert len({*runs[0], *runs[2]}) == 4


def test_an_unseeded_request_can_be_repeated_from_its_reported_seed(backend):
    torch.manual_seed(0)
    decoder, streams = uniform_streams(backend, [SamplingParams()] * 4)
    again = [SamplingParams(seed=decoder.seed(slot)) for slot in range(4)]
    assert uniform_streams(backend, again)[1] == streams


def test_the_prompt_does_not_move_the_stream(backend):
    decoder = backend.decoder(2, SMALL)
    decoder.setup([0, 1], SamplingParams(seed=3), prompts=[[], [1, 2, 3]])
    first, second = decoder.forward(backend.tensor(torch.zeros(2, SMALL)), [0, 1]).token_ids
    assert first == second


@not_emulated
def test_consecutive_seeds_and_positions_are_independent(backend):
    slots = list(range(256))
    decoder, logits = backend.decoder(256, 4), backend.tensor(torch.zeros(256, 4))
    decoder.setup(slots, seeded([{}] * 256))
    tokens = (
        torch.stack([decoder.forward(logits, slots).token_ids for _ in range(32)]).cpu().numpy()
    )
    for first, second in [
        (tokens[::2], tokens[1::2]),
        (tokens[:, ::2], tokens[:, 1::2]),
        (tokens[::2, 1:], tokens[1::2, :-1]),
    ]:
        assert_follows((4 * first + second).ravel(), np.full(16, 1 / 16))


@pytest.mark.parametrize("seed", [2, 3])
def test_alignment_and_a_full_bitmask_change_no_token_at_the_edge_of_top_p(backend, seed):
    decoder, row = backend.decoder(1, MEDIUM), 4 * make_rows("flat", 1, MEDIUM, seed=seed)
    aligned, shifted = backend.tensor(row), backend.tensor(torch.cat((row[:, :1], row), 1))[:, 1:]
    full = backend.tensor(torch.full((1, MEDIUM // 32), -1, dtype=torch.int32))

    def token(steps, logits, bitmask=None):
        decoder.setup([0], SamplingParams(seed=seed, top_p=steps / 2**24))
        return decoder.forward(logits, [0], bitmask).token_ids.item()

    low, high = 2**23, 2**24 - 1  # every float32 from .5 on; the first attempt passes from `high`
    first = token(high, aligned)
    assert token(low, aligned) != first
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if token(middle, aligned) == first else (middle, high)
    for steps in (low, high):
        assert token(steps, aligned) == token(steps, shifted) == token(steps, aligned, full)
