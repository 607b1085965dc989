"""Penalties that count only the last tokens."""

import random

import pytest
import torch

from decoding import SamplingParams
from decoding.layers import PenaltyLayer
from tests.support.backends import alone, everywhere, on
from tests.support.checked import Allocations, Checked, seeded
from tests.support.drafts import check_against_forward
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import LETTERS, check_histories, edited_alone

PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.4, "frequency_penalty": 0.2}
SCOPES = [{}, {"penalize_prompt": True}, {"repetition_scope": "output"}]


@alone
def test_worked_case(backend):
    penalties = {"repetition_penalty": 2, "frequency_penalty": 1}
    settings = [penalties | {"penalty_window": n} for n in (None, 5, 4, 3, 1, 0)]
    logits = torch.full((6, 4), 8.0)
    edited = edited_alone(backend, PenaltyLayer, settings, logits, [[0, 1, 2, 1]] * 6, [[3, 3]] * 6)
    expected = [[4, 4, 4, 2], [8, 4, 4, 2], [8, 4, 4, 2], [8, 4, 8, 2], [8, 8, 8, 3], [8] * 4]
    assert edited.tolist() == expected


@everywhere
def test_the_window_follows_the_history(backend):
    settings = [PENALTIES | scope | {"penalty_window": n} for scope in SCOPES for n in (1, 4, 11)]
    check_histories(backend, settings, prompt_letters=(*LETTERS, -5), prompt_placeholders=True)


def test_the_window_moves_over_a_long_prompt_and_back(backend):
    rng, slots, logits = random.Random(0), [0, 1], make_rows("flat", 2, SMALL)
    prompt, output = (rng.choices(range(700), k=n) for n in (1500, 1400))
    params = seeded([PENALTIES | {"penalty_window": 1200} | scope for scope in SCOPES[:2]])
    checked = Checked(backend, 2, SMALL).setup(slots, params, [prompt] * 2, [output[:300]] * 2)
    checked.step(logits, slots)
    checked.append(slots, [output[300:]] * 2)
    checked.step(logits, slots)
    checked.update(slots, params[::-1])
    for n in (700, 650):
        checked.rewind(slots, n)
        checked.step(logits, slots)
    checked.append(slots, [output[:500]] * 2)
    checked.step(logits, slots)


@alone
def test_a_count_beyond_an_entry_falls_again(backend):
    layer = backend.layer(PenaltyLayer, 1, 4, max_seq_len=40_000)
    layer.setup(
        [0], SamplingParams(frequency_penalty=1, penalty_window=33_000), [[]], [[1] * 34_000]
    )

    def counts():
        return (-layer.forward(backend.tensor(torch.zeros(1, 4)), [0]))[0].tolist()

    assert counts() == [0, 33_000, 0, 0]
    layer.append([0], [[2] * 1000])
    assert counts() == [0, 32_000, 1000, 0]
    layer.rewind([0], 900)
    assert counts() == [0, 32_900, 100, 0]


def test_drafts_move_the_window(backend):
    logits = make_rows("flat", 3 * 16, SMALL).view(3, 16, SMALL)
    logits[:, :, LETTERS] += 10
    check_against_forward(backend, [PENALTIES | {"penalty_window": 3} | x for x in SCOPES], logits)


@on("cpu")
def test_a_step_costs_the_same_for_any_window(backend):
    def work(window):
        decoder = backend.decoder(1, 50)
        params = SamplingParams(**PENALTIES, penalty_window=window)
        decoder.setup([0], params, outputs=[list(range(50)) * 160])
        with Allocations() as made:
            decoder.forward(torch.zeros(1, 50), [0])
        return made.nbytes

    assert work(7000) == pytest.approx(work(50), rel=0.05)
