"""The host refuses what it can see and changes nothing; the device fails one row at most."""

import math

import pytest
import torch

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams
from tests.support.backends import everywhere, gpu_only
from tests.support.checked import Checked, check_step, label, seeded
from tests.support.rows import DTYPES, SMALL, favouring, make_rows

ERROR, PLAIN, V = FinishReason.ERROR, SamplingParams(), 9
FILTERS = [{}, {"temperature": 0}, {"top_k": 5}, {"top_k": 600}, {"top_p": 0.9}, {"top_p": 0.2}]


def zeros(decoder, *shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=decoder.device)


def second_has(**settings):
    return lambda d: d.setup([0, 1], [PLAIN, SamplingParams(**settings)])


# Each call on a decoder with slots 0 and 1 of 4 in use, and what its error must mention.
REFUSED = {
    "setup: repeated slot": (lambda d: d.setup([0, 0], PLAIN), "slot"),
    "setup: slot too high": (lambda d: d.setup([0, 4], PLAIN), "slot.*4"),
    "setup: slot -1": (lambda d: d.setup([0, -1], PLAIN), "slot.*-1"),
    "setup: float slot": (lambda d: d.setup([0.5], PLAIN), "slot"),
    "setup: too few params": (lambda d: d.setup([0, 1, 2], [PLAIN] * 2), "params"),
    "setup: not params": (lambda d: d.setup([0, 1], [PLAIN, None]), "SamplingParams"),
    "setup: too few prompts": (lambda d: d.setup([0, 1], PLAIN, [[1]]), "prompts"),
    "setup: flat prompts": (lambda d: d.setup([0, 1], PLAIN, [1, 2]), "prompts"),
    "setup: prompt id": (lambda d: d.setup([0, 1], PLAIN, [[1], [V]]), "prompt.*9"),
    "setup: negative id": (lambda d: d.setup([0, 1], PLAIN, [[1], [-1]]), "prompt.*-1"),
    "setup: 33-bit id": (lambda d: d.setup([0], PLAIN, [[2**32 + 1]]), "prompt"),
    "setup: float id": (lambda d: d.setup([0], PLAIN, [[1.5]]), "prompt"),
    "setup: float tensor": (lambda d: d.setup([0], PLAIN, zeros(d, 1, 2)), "prompt"),
    "setup: output id": (lambda d: d.setup([0], PLAIN, None, [[V]]), "output.*9"),
    "setup: no room": (lambda d: d.setup([0], PLAIN, [[1] * 8192]), "max_seq_len"),
    "setup: too long": (lambda d: d.setup([0], PLAIN, [[1] * 8190], [[1] * 3]), "max_seq_len"),
    "setup: too few sums": (lambda d: d.setup([0, 1], PLAIN, None, None, [0.0]), "cum_log_probs"),
    "setup: bias id": (second_has(logit_bias={V: 1}), "logit_bias.*9"),
    "setup: end id": (second_has(end_ids=[V]), "end_ids.*9"),
    "setup: reset id": (second_has(top_p_reset_id=V), "top_p_reset_id.*9"),
    "setup: logprobs": (second_has(logprobs=21), "max_logprobs"),
    "setup: dense bias": (second_has(embedding_bias=[0.0] * V), "dense_bias"),
    "setup: beams": (second_has(beam_width=2), "beam_width"),
    "forward: repeated slot": (lambda d: d.forward(zeros(d, 2, V), [1, 1]), "slot"),
    "forward: free slot": (lambda d: d.forward(zeros(d, 2, V), [0, 2]), "slot.*2"),
    "forward: slot too high": (lambda d: d.forward(zeros(d, 2, V), [0, 4]), "slot.*4"),
    "forward: slot -2": (lambda d: d.forward(zeros(d, 2, V), [0, -2]), "slot.*-2"),
    "forward: float slots": (lambda d: d.forward(zeros(d, 1, V), zeros(d, 1)), "slots"),
    "forward: too few slots": (lambda d: d.forward(zeros(d, 2, V), [0]), "slot"),
    "forward: too many rows": (lambda d: d.forward(zeros(d, 5, V), [0] + [-1] * 4), "max_rows"),
    "forward: narrow": (lambda d: d.forward(zeros(d, 1, V - 1), [0]), "logits"),
    "forward: 1-D": (lambda d: d.forward(zeros(d, V), [0]), "logits"),
    "forward: 3-D": (lambda d: d.forward(zeros(d, 1, V, V), [0]), "logits"),
    "forward: a list": (lambda d: d.forward([[0.0] * V], [0]), "logits"),
    "forward: float64": (lambda d: d.forward(zeros(d, 1, V).double(), [0]), "float64"),
    "forward: device": (lambda d: d.forward(zeros(d, 1, V).to("meta"), [0]), "meta"),
    "forward: mask dtype": (lambda d: d.forward(zeros(d, 1, V), [0], zeros(d, 1, 1)), "bitmask"),
    "forward: mask rows": (
        lambda d: d.forward(zeros(d, 2, V), [0, 1], zeros(d, 1, 1, dtype=torch.int32)),
        "bitmask",
    ),
    "forward: out rows": (
        lambda d: d.forward(zeros(d, 2, V), [0, 1], out=d.forward(zeros(d, 1, V), [-1])),
        "out",
    ),
    "append: id": (lambda d: d.append([0, 1], [1, V]), "token.*9"),
    "append: too few": (lambda d: d.append([0, 1], [1]), "tokens"),
    "append: free slot": (lambda d: d.append([0, 2], [1, 1]), "slot.*2"),
    "rewind: negative": (lambda d: d.rewind([0, 1], [1, -1]), "-1"),
    "rewind: repeated slot": (lambda d: d.rewind([0, 0], 1), "slot"),
    "release: slot too high": (lambda d: d.release([0, 4]), "slot.*4"),
    "output_ids: free slot": (lambda d: d.output_ids(2), "slot.*2"),
    "output_ids: slot -1": (lambda d: d.output_ids(-1), "slot.*-1"),
    "warmup: dtype": (lambda d: d.warmup(torch.int32), "int32"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_call_names_the_cause_and_changes_no_slot(backend, case):
    call, cause = REFUSED[case]
    params = seeded([{"top_k": 4, "presence_penalty": 1.0, "logit_bias": {2: 2.0}}] * 2)
    checked = Checked(backend, 4, V).setup([0, 1], params, [[1], [2]], [[3], [4]])
    with pytest.raises((ValueError, TypeError), match=cause):
        call(checked.decoder)
    checked.step(torch.zeros(2, V), [0, 1])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1.0)}, "max_bias_entries"),
        ({"end_ids": list(range(65))}, "max_end_ids"),
        ({"embedding_bias": [0.0] * 5}, "embedding_bias"),
    ],
    ids=["bias entries", "end ids", "short dense bias"],
)
def test_a_request_that_does_not_fit_is_refused(backend, settings, cause):
    with pytest.raises(ValueError, match=cause):
        backend.decoder(1, SMALL, dense_bias=True).setup([0], SamplingParams(**settings))


@pytest.mark.parametrize(
    "capacity",
    [
        {"max_batch_size": 0},
        {"max_batch_size": 2**40},
        {"vocab_size": 1},
        {"vocab_size": 2**40},
        {"vocab_size_padded": 8},
        {"max_seq_len": 0},
        {"max_seq_len": 2**40},
        {"max_logprobs": -1},
        {"max_log_probs": 5},
    ],
    ids=label,
)
def test_a_bad_capacity_is_refused(capacity):
    with pytest.raises((ValueError, TypeError), match=next(iter(capacity))):
        DynamicDecodeLayer(**{"max_batch_size": 2, "vocab_size": V, "device": "cpu", **capacity})


@gpu_only
def test_logits_on_the_host_are_refused(backend):
    decoder = backend.decoder(1, V)
    decoder.setup([0], PLAIN)
    with pytest.raises((ValueError, TypeError), match="cpu"):
        decoder.forward(torch.zeros(1, V), [0])


@everywhere
def test_bad_slots_in_a_device_tensor_fail_their_rows(backend):
    decoder = backend.decoder(2, V, max_rows=6)
    decoder.setup([0], PLAIN)
    slots = backend.tensor([1, 2, 0, -2, 2**32, -1])
    result = decoder.forward(backend.tensor(favouring([5] * 6, V)), slots, return_probs=True)
    assert result.finish_reasons.tolist() == [ERROR, ERROR, 0, ERROR, ERROR, 0]
    assert result.num_tokens.tolist() == result.probs.sum(1).tolist() == [0, 0, 1, 0, 0, 0]
    assert all(0 <= token < V for token in result.token_ids.tolist())
    decoder.append(slots, backend.tensor([[6, 7]] * 6))
    decoder.rewind(slots, 1)
    assert decoder.output_ids(0) == [5, 6]


def test_a_slot_repeated_in_a_device_tensor_spoils_no_other(backend):
    checked = Checked(backend, 3, V, max_rows=4)
    params = seeded([{"frequency_penalty": 1.0}] * 3)
    checked.setup([0, 1, 2], params, [[1], [1] * 8191, [1]], [[2], [], [3]])
    checked.decoder.forward(zeros(checked.decoder, 4, V), backend.tensor([1] * 4))
    checked.step(torch.zeros(2, V), [0, 2])
    checked.setup([1], params[1]).step(torch.zeros(1, V), [1])


@gpu_only
def test_bad_ids_in_device_tensors_fail_their_slots(backend):
    decoder, slots = backend.decoder(4, V), [0, 1, 2, 3]
    params = SamplingParams(repetition_penalty=2)
    decoder.setup(slots, params, backend.tensor([[1, V], [2**32 + 1, 1], [1, 2], [1, 2]]))
    decoder.append([2], backend.tensor([10**6]))
    result = decoder.forward(zeros(decoder, 4, V), slots)
    assert result.finish_reasons.tolist() == [ERROR, ERROR, ERROR, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_nan_fails_the_row_under_every_filter(backend, dtype):
    logits = make_rows("zipf", 6, SMALL, DTYPES[dtype])
    logits[range(6), [0, 1, 255, 256, 1000, SMALL - 1]] = math.nan
    assert check_step(backend, logits, FILTERS).finish_reasons.tolist() == [ERROR] * 6


@everywhere
def test_a_nan_fails_the_row_even_under_a_mask(backend):
    logits = torch.tensor([[0, math.nan, 1, 2], [0, -math.nan, 1, math.inf]] * 2)
    settings = [{"logit_bias": {1: -math.inf}}, {}, {"end_ids": [1], "min_tokens": 1}, {}]
    bitmask = torch.tensor([[15], [15], [15], [13]], dtype=torch.int32)
    result = check_step(backend, logits, settings, bitmask=bitmask)
    assert result.finish_reasons.tolist() == [ERROR] * 4


@everywhere
def test_a_row_of_minus_infinity_fails_under_every_filter(backend):
    result = check_step(backend, torch.full((1, SMALL), -math.inf), FILTERS)
    assert result.finish_reasons.tolist() == [ERROR] * 6


@everywhere
def test_the_lowest_infinite_logit_that_is_not_banned_wins(backend):
    logits = make_rows("zipf", 1, SMALL)
    logits[0, [300, 700, 1900]] = math.inf
    edited = [{"logit_bias": {300: -math.inf}}, {"repetition_penalty": 2, "temperature": 0.5}]
    result = check_step(backend, logits, [*FILTERS, {"min_p": 0.5}, *edited], [[300]] * 9)
    assert result.token_ids.tolist() == [300] * 7 + [700, 300]
