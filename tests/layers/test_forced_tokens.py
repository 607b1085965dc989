"""The first and the last token of a translation, and those that must not come first."""

import math

import pytest
import torch

from tests.support.backends import everywhere, on
from tests.support.checked import check_step, kept
from tests.support.drafts import check_against_forward
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import allowed_after, check_histories, check_refused

MODEL = {"forced_bos_token_id": 3, "begin_suppress_tokens": [0, 4], "forced_eos_token_id": [0, 2]}


@pytest.mark.parametrize(
    ("prompt", "output", "limit", "allowed"),
    [
        ([1], [], 4, [3]),
        ([], [], 4, [3]),
        ([1], [3], 4, [1, 2, 3]),
        ([1], [3, 1], 4, [0, 1, 2, 3, 4]),
        ([1], [3, 1, 1], 4, [0, 2]),
        ([1], [], 1, [0, 2]),
        ([1, 3], [], 4, [1, 2, 3]),
        ([1, 3], [1], None, [0, 1, 2, 3, 4]),
        ([1] * 8190, [1], None, [0, 2]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_each_rule_has_its_step(backend, prompt, output, limit, allowed):
    assert allowed_after(backend, MODEL | {"max_tokens": limit}, prompt, output, 5) == allowed


@everywhere
def test_forced_tokens_win_over_bans_and_are_equally_likely(backend):
    logits = make_rows("zipf", 3, SMALL)
    logits[:, 0], logits[1, 5], logits[2, 900] = -math.inf, math.inf, math.nan
    ends = {"forced_eos_token_id": [0, SMALL - 1], "end_ids": [0], "max_tokens": 1, "min_tokens": 3}
    probs = check_step(backend, logits, [ends | {"top_k": 5, "bad_words": [[SMALL - 1]]}] * 3).probs
    assert [kept(row) for row in probs] == [[0, SMALL - 1], [0, SMALL - 1], []]
    assert probs[0, 0] == 0.5


@everywhere
def test_the_steps_follow_the_history(backend):
    settings = [MODEL | {"max_tokens": n, "begin_suppress_tokens": [0, 300]} for n in (2, 3, 5, 9)]
    settings += [{"begin_suppress_tokens": [1], "min_tokens": 2, "end_ids": [31]}]
    check_histories(backend, settings, prompt_length=2, rounds=3)


def test_drafts_meet_them_at_their_positions(backend):
    logits = make_rows("flat", 2 * 16, SMALL).view(2, 16, SMALL)
    logits[:, :, [0, 4]] += 10
    check_against_forward(backend, [MODEL | {"max_tokens": n} for n in (4, 11)], logits)


@on("cpu")
def test_limits(backend):
    for name in MODEL:
        check_refused(backend, {name: SMALL}, f"{name} holds .* {SMALL}")
    for name in ("begin_suppress_tokens", "forced_eos_token_id"):
        check_refused(backend, {name: torch.arange(65)}, f"{name} needs max_end_ids=65")
