"""The thinking budget."""

import math

import pytest
import torch

from decoding import SamplingParams
from decoding.layers import ThinkingBudgetLayer
from tests.support.backends import alone, everywhere, on
from tests.support.checked import Checked, check_step
from tests.support.rows import SMALL, make_rows, pack_bitmask
from tests.support.samplers import allowed_after, check_edits_alone, check_histories, check_refused


def thinking(budget, start=(1, 2), end=(7, 8, 9)):
    return {"thinking_budget": budget, "thinking_start": start, "thinking_end": end}


@pytest.mark.parametrize(
    ("budget", "output"), [(0, [7, 8, 9, 0, 0, 0, 0]), (3, [0, 0, 0, 7, 8, 9, 0])]
)
def test_the_end_is_forced_after_the_budget_and_then_the_answer_is_free(backend, budget, output):
    checked, logits = Checked(backend, 1, 10), make_rows("equal", 1, 10)
    checked.setup([0], SamplingParams(temperature=0, **thinking(budget)), [[5, 1, 2]])
    assert [checked.step(logits, [0]).token_ids.item() for _ in output] == output


@pytest.mark.parametrize(
    ("prompt", "output", "forced"),
    [
        pytest.param([], [0, 0, 0, 0], None, id="never started"),
        pytest.param([1], [2, 0, 0, 0], 7, id="start across the prompt's end"),
        pytest.param([1, 2, 0, 0], [0], 7, id="thinking in the prompt counts"),
        pytest.param([1, 2], [0, 7, 8], 9, id="an end that has begun goes on"),
        pytest.param([1, 2], [7, 8, 9, 0, 0], None, id="ended in time"),
        pytest.param([1, 2], [0, 1, 2], 7, id="a second start buys no time"),
        pytest.param([1, 2, 0, 0, 0, 1, 2], [0], None, id="the prompt's last start counts"),
        pytest.param([1, 2, 7, 8, 9] * 300, [1, 2, 0, 0], None, id="each block has its budget"),
        pytest.param([0] * 511 + [1, 2], [0] * 600, 7, id="long"),
    ],
)
def test_what_counts_as_thinking(backend, prompt, output, forced):
    expected = list(range(10)) if forced is None else [forced]
    assert allowed_after(backend, thinking(3), prompt, output) == expected


@everywhere
def test_forcing_follows_the_history(backend):
    settings = [
        thinking(2, [0], [300]),
        thinking(1, [1], [1]),
        thinking(0, [0, 1], [1, 1, 0, 1]),
        thinking(3, [300], [0, 0, 300]),
        thinking(1, [0], [1]) | {"thinking_message": [300, 300, 0]},
        thinking(1, [0], [1, 300]) | {"no_repeat_ngram_size": 2, "bad_words": [[300]]},
    ]
    check_histories(backend, settings, rounds=15, letters=(0, 1, 300))


def test_the_bare_end_closes_a_block_and_the_message_is_forced_only_into_an_open_one(backend):
    settings = thinking(2, [1], [9]) | {"thinking_message": [7, 8]}
    outputs = [0, 0], [0, 0, 7], [0, 0, 7, 8], [0, 0, 7, 8, 9], [0, 9, 0, 0]
    allowed = [allowed_after(backend, settings, [1], output) for output in outputs]
    assert allowed == [[7], [8], [9], [*range(10)], [*range(10)]]


@everywhere
def test_the_forced_token_wins_over_every_ban(backend):
    bans = [
        {"no_repeat_ngram_size": 1},
        {"bad_words": [[7]]},
        {"allowed_ids": [3]},
        {"logit_bias": {7: -math.inf}},
        {"end_ids": [7], "min_tokens": 9},
        {"begin_suppress_tokens": [7]},
        {},  # a grammar's mask
        {},  # a grammar that the engine has applied
    ]
    logits, allowed = torch.ones(8, SMALL), torch.ones(8, SMALL, dtype=torch.bool)
    allowed[6, 7], logits[7, 7] = False, -math.inf
    settings = [thinking(0) | ban | {"logprobs": 1, "top_p": 0.9} for ban in bans]
    result = check_step(backend, logits, settings, [[7, 1, 2]] * 8, bitmask=pack_bitmask(allowed))
    assert result.token_ids.tolist() == [7] * 8


@alone
def test_layer_alone(backend):
    settings = [thinking(2), thinking(0, [5], [SMALL - 1])]
    check_edits_alone(backend, ThinkingBudgetLayer, settings, [[1, 2], []], [[3, 7], [5]])


@on("cpu")
def test_limits(backend):
    check_refused(backend, thinking(1, end=[SMALL]), f"thinking_end holds .* {SMALL}")
    check_refused(backend, thinking(1), "needs max_word_tokens=5", max_word_tokens=4)
