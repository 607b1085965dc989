"""End ids, lengths, and what a finished slot does."""

import math

import torch

from decoding import FinishReason, SamplingParams
from decoding.layers import StopCriteriaLayer
from tests.support.backends import alone, everywhere
from tests.support.checked import Checked, seeded
from tests.support.rows import favouring

NONE, END_ID, LENGTH = FinishReason.NONE, FinishReason.END_ID, FinishReason.LENGTH


def test_finish_reasons_keep_their_numbers():
    names = ["NONE", "END_ID", "STOP_WORD", "LENGTH", "ERROR"]
    assert [FinishReason[name] for name in names] == [0, 1, 2, 3, 4]


@everywhere
def test_each_request_ends_for_its_own_reason(backend):
    settings = [{"end_ids": [7, 2]}, {"max_tokens": 1}, {"end_ids": 2, "max_tokens": 2}, {}]
    slots = [3, 0, 2, 1]
    checked = Checked(backend, 4, 9).setup(slots, seeded(settings), prompts=[[2, 7]] * 4)
    reasons = [
        checked.step(favouring([t] * 4, 9), slots).finish_reasons.tolist() for t in (1, 2, 3)
    ]
    assert reasons == [[NONE, LENGTH, NONE, NONE]] + [[END_ID, LENGTH, END_ID, NONE]] * 2
    assert [checked.decoder.output_ids(slot) for slot in slots] == [[1, 2], [1], [1, 2], [1, 2, 3]]


def test_the_last_of_many_end_ids_counts(backend):
    checked = Checked(backend, 1, 200).setup([0], SamplingParams(end_ids=range(100, 164)))
    reasons = [checked.step(favouring([t], 200), [0]).finish_reasons.item() for t in (0, 164, 163)]
    assert reasons == [NONE, NONE, END_ID]


@everywhere
def test_max_seq_len_counts_prompt_and_output(backend):
    checked = Checked(backend, 2, 9)
    checked.setup([0, 1], SamplingParams(max_tokens=100), prompts=[[1] * 8191, [1] * 8190])
    steps = [checked.step(torch.zeros(2, 9), [0, 1]).finish_reasons.tolist() for _ in range(3)]
    assert steps == [[LENGTH, NONE], [LENGTH, LENGTH], [LENGTH, LENGTH]]


def test_max_tokens_wins_over_min_tokens(backend):
    checked = Checked(backend, 1, 9).setup([0], SamplingParams(min_tokens=5, max_tokens=1))
    assert checked.step(torch.zeros(1, 9), [0]).finish_reasons.item() == LENGTH


@everywhere
def test_a_finished_slot_is_frozen_whatever_its_logits(backend):
    checked = Checked(backend, 1, 9).setup([0], SamplingParams(max_tokens=1, logprobs=2, seed=0))
    last = checked.step(torch.zeros(1, 9), [0])
    checked.append([0], [[3]])
    for value in (0, math.nan, -math.inf):
        frozen = checked.step(torch.full((1, 9), float(value)), [0])
        assert frozen.token_ids == last.token_ids
        assert frozen.cum_log_probs == last.cum_log_probs
        assert frozen.finish_reasons == LENGTH


@alone
def test_layer_alone_judges_appended_tokens(backend):
    layer = backend.layer(StopCriteriaLayer, 4, 9)
    layer.setup([0, 1, 2], seeded([{"end_ids": [5]}, {"max_tokens": 2}, {}]))
    layer.append([0, 1, 2], [4, 4, 4])
    assert layer.forward(None, [0, 1, 2]).tolist() == [NONE] * 3
    layer.append([0, 1, 2], [5, 5, 5])
    reasons = layer.forward(backend.tensor(torch.zeros(4, 9)), [2, 1, -1, 0])
    assert (reasons.tolist(), reasons.dtype) == ([NONE, LENGTH, NONE, END_ID], torch.int32)
    layer.rewind([0], 1)
    assert layer.forward(None, [0, 1]).tolist() == [NONE, LENGTH]
