"""The life of a slot: setup, resuming, append, rewind and release."""

import random

import pytest
import torch

from decoding import FinishReason, SamplingParams
from tests.support.backends import everywhere
from tests.support.checked import Checked, fields, seeded
from tests.support.rows import favouring, make_rows

STATEFUL = {
    "repetition_penalty": 1.5,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "top_p": 0.95,
    "top_p_decay": 0.9,
    "logprobs": 2,
}


def idle_reasons(backend, decoder, slots):
    """The slots' finish reasons after a step that draws token 0."""
    logits = backend.tensor(favouring([0] * len(slots), decoder.capacity.vocab_size))
    return decoder.forward(logits, slots).finish_reasons.tolist()


@everywhere
def test_skipped_rows_change_nothing(backend):
    checked = Checked(backend, 2, 9, max_rows=4).setup([0, 1], seeded([STATEFUL] * 2))
    logits = make_rows("flat", 4, 9)
    logits[0] = torch.nan
    assert checked.step(logits, [-1, 1, -1, -1]).num_tokens.tolist() == [0, 1, 0, 0]
    assert checked.decoder.output_ids(0) == []


@everywhere
def test_an_empty_batch(backend):
    decoder = backend.decoder(2, 9)
    decoder.setup([], [])
    decoder.append([], [])
    decoder.rewind([], 1)
    decoder.release([])
    result = decoder.forward(backend.tensor(torch.zeros(0, 9)), [], return_probs=True)
    assert (result.token_ids.shape, result.probs.shape) == ((0,), (0, 9))


@pytest.mark.parametrize("form", ["tuples", "host tensors", "device tensors", "device matrix"])
def test_prompts_and_outputs_in_every_form(backend, form):
    convert = {
        "tuples": lambda rows: tuple(map(tuple, rows)),
        "host tensors": lambda rows: [torch.tensor(row, dtype=torch.int32) for row in rows],
        "device tensors": lambda rows: [backend.tensor(row) for row in rows],
        "device matrix": lambda rows: backend.tensor(rows).T.contiguous().T,
    }[form]
    prompts, outputs, params = [[1, 2, 2], [3, 4, 5]], [[6, 6], [7, 1]], seeded([STATEFUL] * 2)
    checked = Checked(backend, 2, 9).setup([1, 0], params, prompts, outputs, [-1.0, -2.0])
    checked.decoder.setup([1, 0], params, convert(prompts), convert(outputs), [-1.0, -2.0])
    checked.step(torch.ones(2, 9), [0, 1])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_as_a_tensor(backend, dtype):
    decoder, logits = backend.decoder(4, 9), backend.tensor(favouring([5, 6, 7], 9))
    decoder.setup(torch.tensor([3, 1], dtype=dtype), SamplingParams())
    decoder.forward(logits, torch.tensor([3, -1, 1], dtype=dtype))
    decoder.forward(logits, backend.tensor([1, 0, 3, 0, -1, 0], dtype)[::2])
    assert [decoder.output_ids(3), decoder.output_ids(1)] == [[5, 6], [7, 5]]


def test_a_list_of_slots_may_be_edited_between_steps(backend):
    decoder, logits, slots = backend.decoder(2, 9), backend.tensor(favouring([5], 9)), [0]
    decoder.setup([0, 1], SamplingParams())
    decoder.forward(logits, slots)
    slots[0] = 1
    decoder.forward(logits, slots)
    assert [decoder.output_ids(0), decoder.output_ids(1)] == [[5], [5]]


@everywhere
def test_outputs_that_finish_a_request_start_it_finished(backend):
    settings = [{"end_ids": [2]}, {"max_tokens": 3}, {"max_tokens": 1}, {"max_tokens": 5}]
    checked = Checked(backend, 4, 9).setup([0, 1, 2, 3], seeded(settings), None, [[1, 2, 3]] * 4)
    result = checked.step(favouring([8] * 4, 9), [0, 1, 2, 3])
    assert result.token_ids.tolist() == [2, 3, 1, 8]
    assert result.finish_reasons.tolist() == [1, 3, 3, 0]


@everywhere
def test_appended_tokens_count_as_drawn(backend):
    checked = Checked(backend, 3, 9)
    checked.setup([0, 1, 2], seeded([STATEFUL, {**STATEFUL, "end_ids": [4]}, STATEFUL]))
    checked.append([2, 1, 0], [[3, 3, 5], [3, 4, 5], []])
    assert [checked.decoder.output_ids(slot) for slot in range(3)] == [[], [3, 4], [3, 3, 5]]
    checked.step(torch.ones(3, 9), [0, 1, 2])


def test_append_and_rewind_in_every_form(backend):
    decoder = backend.decoder(3, 9)
    decoder.setup([0, 1], SamplingParams())
    decoder.append([0, -1, 1], [1, 0, 2])
    decoder.append([1, 0], backend.tensor([3, 4]))
    decoder.append(backend.tensor([0, 1]), backend.tensor([[5, 6, 7], [8, -1, 2]], torch.int32))
    assert [decoder.output_ids(0), decoder.output_ids(1)] == [[1, 4, 5, 6, 7], [2, 3, 8]]
    decoder.rewind([0, -1, 1], [2, 1, 0])
    decoder.rewind(backend.tensor([1, 0]), backend.tensor([2, 1]))
    assert [decoder.output_ids(0), decoder.output_ids(1)] == [[1, 4], [2]]


def test_append_stops_at_max_seq_len(backend):
    checked = Checked(backend, 2, 9).setup([0, 1], SamplingParams(), [[1] * 8190, [2]])
    checked.append([0], [[3] * 50])
    assert checked.decoder.output_ids(0) == [3, 3]
    checked.step(torch.zeros(2, 9), [0, 1])


@everywhere
def test_rewind_forgets_the_output_but_not_the_prompt(backend):
    checked = Checked(backend, 2, 9)
    params = seeded([STATEFUL, {**STATEFUL, "penalize_prompt": True}], logit_bias={3: 1.0})
    checked.setup([0, 1], params, [[1, 2]] * 2)
    checked.append([0, 1], [[4, 1, 3, 4, 5]] * 2)
    checked.rewind([0, 1], 4)
    checked.step(torch.ones(2, 9), [0, 1])


def test_rewind_reopens_a_finished_request(backend):
    checked = Checked(backend, 1, 9).setup([0], SamplingParams(end_ids=[2], min_tokens=1))
    checked.append([0], [[1, 2]])
    checked.rewind([0], 0)
    assert checked.step(torch.zeros(1, 9), [0]).finish_reasons == FinishReason.END_ID
    checked.rewind([0], 2)
    assert checked.step(torch.zeros(1, 9), [0]).probs[0, 2] == 0


def test_rewinding_into_the_prompt_fails_that_slot_alone(backend):
    decoder = backend.decoder(2, 9)
    decoder.setup([0, 1], SamplingParams(), [[1, 2, 3]] * 2, [[4], [4, 5]])
    decoder.rewind([0, 1], 2)
    assert idle_reasons(backend, decoder, [0, 1]) == [FinishReason.ERROR, FinishReason.NONE]
    assert [decoder.output_ids(0), decoder.output_ids(1)] == [[4], [0]]


@everywhere
def test_a_released_slot_is_free_until_the_next_setup(backend):
    decoder = backend.decoder(2, 9)
    decoder.setup([0, 1], SamplingParams(), outputs=[[4], [5]])
    decoder.release([0])
    with pytest.raises(ValueError, match="slot"):
        idle_reasons(backend, decoder, [0, 1])
    assert idle_reasons(backend, decoder, backend.tensor([0, 1])) == [FinishReason.ERROR, 0]
    decoder.setup([0], SamplingParams())
    assert idle_reasons(backend, decoder, [0, 1]) == [0, 0]
    assert [decoder.output_ids(0), decoder.output_ids(1)] == [[0], [5, 0, 0]]


def test_the_last_list_of_slots_is_checked_again_after_a_release(backend):
    decoder = backend.decoder(2, 9)
    decoder.setup([0, 1], SamplingParams())
    idle_reasons(backend, decoder, [0, 1])
    decoder.release([0, 1])
    with pytest.raises(ValueError, match="slot"):
        idle_reasons(backend, decoder, [0, 1])


@everywhere
def test_warmup_changes_no_slot(backend):
    results = []
    for warm in (False, True):
        decoder = backend.decoder(2, 9)
        decoder.setup([0, 1], seeded([STATEFUL] * 2), outputs=[[1], [2]])
        if warm:
            decoder.warmup(torch.float32)
        results.append(fields(decoder.forward(backend.tensor(torch.ones(2, 9)), [0, 1])))
        results.append(decoder.output_ids(0))
    assert results[:2] == results[2:]


@pytest.mark.parametrize("seed", range(3))
def test_a_random_schedule_follows_the_oracle(backend, seed):
    rng, checked = random.Random(seed), Checked(backend, 3, 11)
    options = {
        **STATEFUL,
        "top_k": 4,
        "min_p": 0.2,
        "temperature": 0.5,
        "end_ids": [10],
        "max_tokens": 9,
        "penalize_prompt": True,
        "logit_bias": {3: 1.5},
        "logprobs_mode": "sampled",
    }

    def admit(slot):
        settings = dict(rng.sample(list(options.items()), 6))
        prompt = rng.choices(range(11), k=rng.randrange(5))
        checked.setup([slot], SamplingParams(seed=rng.getrandbits(64), **settings), [prompt])

    for slot in range(3):
        admit(slot)
    for step in range(backend.pick(emulated=15, cpu=80, gpu=80)):
        slot, action = rng.randrange(3), rng.random()
        if action < 0.2:
            admit(slot)
        elif action < 0.4:
            checked.append([slot], [rng.choices(range(11), k=rng.randrange(4))])
        elif action < 0.7:
            checked.rewind([slot], rng.randint(0, len(checked.requests[slot].output)))
        slots = rng.sample([-1, 0, 1, 2], rng.randint(1, 3))
        checked.step(make_rows("flat", len(slots), 11, seed=step) * 4, slots)
