"""DRY."""

import math
import random

import pytest
import torch

from decoding import SamplingParams
from decoding.layers import DryLayer
from tests.support.backends import alone, everywhere, on
from tests.support.checked import Checked, check_step
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import (
    check_edits_alone,
    check_histories,
    check_refused,
    edited_alone,
)

# The last three tokens have been followed by 3, the last two by 4, and the last one by 2.
TEXT = [1, 2, 3, 3, 2, 3, 4, 1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "penalties"),
    [
        ({}, {3: 1.0, 4: 0.5}),
        ({"dry_allowed_length": 1}, {3: 2.0, 4: 1.0, 2: 0.5}),
        ({"dry_allowed_length": 4}, {}),
        ({"dry_base": 1}, {3: 0.5, 4: 0.5}),
        ({"dry_window": 9}, {3: 0.5, 4: 0.5}),
        ({"dry_window": 5}, {}),
        ({"dry_window": 0}, {}),
        ({"dry_breakers": [[1]]}, {3: 0.5, 4: 0.5}),
        ({"dry_breakers": [[4]]}, {3: 1.0}),
        ({"dry_breakers": [[4, 1]]}, {3: 0.5, 4: 0.5}),
        ({"dry_breakers": [[1], [1, 2]]}, {}),
        ({"dry_breakers": [[1], [4, 1, 2]]}, {3: 0.5, 4: 0.5}),
    ],
)
@alone
def test_worked_cases(backend, settings, penalties):
    settings = [{"dry_multiplier": 0.5, "dry_base": 2, **settings}]
    edited = edited_alone(backend, DryLayer, settings, torch.zeros(1, 6), [TEXT[:4]], [TEXT[4:]])
    assert edited[0].tolist() == [-penalties.get(token, 0) for token in range(6)]


@everywhere
def test_penalties_follow_the_history(backend):
    settings = [
        {},
        {"dry_allowed_length": 1, "dry_window": 7, "repetition_penalty": 1.1},
        {"dry_allowed_length": 1, "dry_breakers": [[300], [0, 1, 0]], "dry_window": 12},
        {"dry_base": 1, "dry_breakers": [[1, 1], [0, 1, 1, 300]], "dry_multiplier": 2},
    ]
    settings = [{"dry_multiplier": 0.2, **each} for each in settings]
    check_histories(backend, settings, rounds=15, letters=(0, 1, 300), prompt_length=40)


@alone
def test_long_loops_and_a_full_table(backend):
    crowded = [token for other in range(2048) for token in (other % SMALL, 5)]
    prompts = [[7] * 700, [1, 2, 3] * 200, crowded, random.Random(0).choices([8, 9], k=5000)]
    settings = [{"dry_multiplier": 3}, {"dry_base": 1.01}, {"dry_allowed_length": 1}, {}]
    settings = [{"dry_multiplier": 0.8, **each} for each in settings]
    check_edits_alone(backend, DryLayer, settings, prompts, [[7], [1, 2], [], [8]])


def test_the_largest_penalty_is_no_ban(backend):
    logits = torch.tensor([[-math.inf, 1.0, -math.inf], [0, math.inf, 0]])
    result = check_step(backend, logits, [{"dry_multiplier": 1e30}] * 2, [[1] * 300] * 2)
    assert result.token_ids.tolist() == [1, 1]


def test_the_default_window_is_the_largest(backend):
    prompts = [[1, 2, 3, *[0] * gap, 1, 2] for gap in (4091, 4092)]
    result = check_step(backend, torch.zeros(1, 5), [{"dry_multiplier": 5}] * 2, prompts)
    assert (result.probs[:, 3] < 0.01).tolist() == [True, False]


@alone
def test_a_window_so_large_that_entries_need_64_bits(backend):
    vocab, window = 4097, 1 << 20
    layer = backend.layer(DryLayer, 1, vocab, max_dry_window=window)
    layer.setup([0], SamplingParams(dry_multiplier=2), [[1, 2, vocab - 1, *[0] * 5000, 1, 2]])
    logits = layer.forward(backend.tensor(torch.zeros(1, vocab)), [0])
    assert logits[0, -1] == logits.sum() == -2


def test_a_slot_forgets_the_penalties_of_its_last_request(backend):
    checked, logits = Checked(backend, 1, 9), make_rows("equal", 1, 9)
    for token in (3, 4):
        checked.setup([0], SamplingParams(dry_multiplier=9), [[1, 2, token, 1, 2]])
        assert (checked.step(logits, [0]).probs[0] < 0.01).nonzero().tolist() == [[token]]


def test_a_nan_under_a_penalty_still_fails_the_row(backend):
    logits = torch.tensor([[0, math.nan, 0]])
    assert check_step(backend, logits, [{"dry_multiplier": 1}], [[1] * 5]).num_tokens.item() == 0


@on("cpu")
def test_limits(backend):
    dry = {"dry_multiplier": 0.8}
    check_refused(backend, {**dry, "dry_window": 4097}, "needs max_dry_window=4097")
    check_refused(backend, {**dry, "dry_breakers": [[SMALL]]}, f"dry_breakers holds .* {SMALL}")
    check_refused(backend, {**dry, "dry_breakers": [[1] * 2049]}, "needs max_word_tokens=2049")
    check_step(backend, torch.zeros(1, 5), [{**dry, "dry_window": 10**6}], [TEXT], max_seq_len=99)
