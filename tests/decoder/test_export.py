"""`export` and `restore` move a request, as a `RequestState`; `outputs` reads many."""

import json
import math
import pickle

import pydantic
import pytest
import torch

from decoding import FinishReason, RequestState, SamplingParams
from decoding.layers.core import reading
from tests.support.backends import Backend, everywhere, on
from tests.support.moves import busy_decoder, run, steps_of
from tests.support.rows import SMALL
from tests.support.user_layers import FatigueLayer, Params

CPU = Backend("cpu")


def through_json(states, cls=RequestState):
    return [cls.model_validate_json(state.model_dump_json()) for state in states]


@everywhere
def test_a_request_continues_elsewhere_as_if_it_had_never_left(backend):
    decoder, slots = busy_decoder(backend, 7)
    states, (other, _) = decoder.export(slots), busy_decoder(backend, 9, max_seq_len=50)
    assert through_json(states) == states == pickle.loads(pickle.dumps(states))
    other.restore(slots[::-1], through_json(states))
    assert other.export(slots[::-1]) == states
    assert steps_of(backend, other, slots[::-1]) == steps_of(backend, decoder, slots)


@on("emulated", "gpu")
def test_a_request_moves_between_back_ends(backend):
    torch.manual_seed(0)
    for first, second in ((backend, CPU), (CPU, backend)):
        (decoder, slots), other = busy_decoder(first, 7), second.decoder(7, SMALL)
        other.restore(slots, decoder.export(slots))
        steps = zip(steps_of(first, decoder, slots), steps_of(second, other, slots), strict=True)
        for stayed, moved in steps:
            assert moved["token_ids"] == stayed["token_ids"]
            assert moved["cum_log_probs"] == pytest.approx(stayed["cum_log_probs"], abs=1e-3)


def test_rewind_reaches_as_far_after_a_move_and_no_further(backend):
    decoder = backend.decoder(3, SMALL)
    decoder.setup([0], SamplingParams(logprobs=0))
    for _ in range(3):
        sums = run(backend, decoder, [0], 1)[0]["cum_log_probs"]
        decoder.append([0], [[7] * 500])
    decoder.restore([1, 2], through_json(decoder.export([0])) * 2)
    decoder.rewind([0, 1, 2], [1024, 1024, 1025])
    stayed, moved, beyond = (state.cum_log_prob for state in decoder.export([0, 1, 2]))
    assert sums[0] < stayed == moved < 0
    assert math.isnan(beyond)


def test_a_finish_moves_with_its_cause_and_sums_that_are_no_numbers(backend):
    decoder, slots = backend.decoder(3, SMALL), [0, 1, 2]
    params = SamplingParams(end_ids=[3], logprobs=0, logit_bias={1: -math.inf})
    decoder.setup(slots, params, None, [[3], [4], [4]], [math.nan, -math.inf, -1])
    decoder.rewind([1], 2)
    decoder.restore(slots[::-1], through_json(decoder.export(slots)))
    result = decoder.forward(backend.tensor(torch.zeros(3, SMALL)), [2, 1, -1])
    assert result.finish_reasons.tolist()[:2] == [FinishReason.END_ID, FinishReason.ERROR]
    assert result.cum_log_probs.tolist()[:2] == pytest.approx([math.nan, -math.inf], nan_ok=True)
    assert "rewind" in decoder.error(1)


@on("cpu")
def test_the_caller_names_the_class_of_its_own_parameters(backend):
    decoder = backend.decoder(2, SMALL, layers=[FatigueLayer])
    decoder.setup([0], Params(fatigue=3, logit_bias={9: -math.inf}), [[1, 2]], [[2]])
    states = decoder.export([0])
    with pytest.raises(ValueError, match=r"fatigue.*RequestState\[YourParams\]"):
        through_json(states)
    (state,) = through_json(states, RequestState[Params])
    assert state == states[0] == pickle.loads(pickle.dumps(state))
    decoder.restore([1], [state])
    assert run(backend, decoder, [1], 3) == run(backend, decoder, [0], 3)


class Renamed(SamplingParams):
    key: int = pydantic.Field(0, alias="wmKey")

    @pydantic.computed_field
    def twice(self) -> int:
        return 2 * self.key


def test_fields_with_aliases_and_computed_ones_survive_as_pydantic_writes_them():
    decoder = CPU.decoder(1, 9)
    decoder.setup([0], Renamed(wmKey=3))
    text = decoder.export([0])[0].model_dump_json(by_alias=True, round_trip=True)
    assert RequestState[Renamed].model_validate_json(text).params.twice == 6


@pytest.fixture
def state():
    decoder = CPU.decoder(1, 9, prompt_placeholders=True)
    decoder.setup([0], SamplingParams(logprobs=2), [[1, 2]], [[3, 4]])
    return decoder.export([0])[0]


DAMAGE = [
    ({"version": 2, "new_field": 1}, "format version 2, and this release reads version 1"),
    ({"output": [3, 9]}, "output holds the token id 9"),
    ({"output": [-1]}, "output holds the token id -1"),
    ({"output": [True]}, "output.0"),
    ({"prompt": [-2]}, "prompt holds the token id -2"),
    ({"earlier_sums": [0, 0, 0]}, "3 sums for 2 tokens"),
    ({"cum_log_prob": 1e39}, "float32"),
    ({"seed": 2**64}, "seed"),
    ({"seed": True}, "seed"),
    ({"finish_reason": 7}, "finish_reason"),
    ({"finish_reason": 4}, "error must be one of"),
    ({"error": "nan_logits"}, "error must be one of"),
    ({"params": {"top_p": 2}}, "top_p"),
]
MISFITS = [
    ({"vocab_size": 10}, "vocab_size=10, but this was built with vocab_size=9"),
    ({"output": (1,) * 6}, "needs max_seq_len=9"),
    ({"prompt": (-1, 2)}, "prompt_placeholders=True"),
    ({"params": SamplingParams(logprobs=21)}, "max_logprobs=21"),
]


@pytest.mark.parametrize(("change", "message"), DAMAGE)
def test_damaged_json_is_refused_with_the_cause(state, change, message):
    with pytest.raises(ValueError, match=message):
        RequestState.model_validate_json(json.dumps(state.model_dump(mode="json") | change))


def test_many_unknown_fields_get_one_short_message(state):
    with pytest.raises(ValueError, match="a state has no fields") as caught:
        RequestState.model_validate(dict(state) | dict.fromkeys(map(str, range(5000))))
    assert len(str(caught.value)) < 1000


def test_no_field_may_be_missing(state):
    for name in RequestState.model_fields:
        with pytest.raises(ValueError, match=f"{name}\n  Field required"):
            RequestState.model_validate_json(state.model_dump_json(exclude={name}))


@pytest.mark.parametrize(("change", "message"), DAMAGE + MISFITS)
def test_a_refused_restore_changes_no_slot(state, change, message):
    decoder = CPU.decoder(2, 9, max_seq_len=8)
    decoder.setup([0, 1], SamplingParams(), None, [[5], [6]])
    before = decoder.export([0, 1])
    with pytest.raises(ValueError, match=message):
        decoder.restore([0, 1], [state, state.model_copy(update=change)])
    assert decoder.export([0, 1]) == before


def test_restore_takes_a_list_of_states(state):
    for states in (state, [state.model_dump()]):
        with pytest.raises(TypeError, match="states must"):
            CPU.decoder(1, 9).restore([0], states)


def test_placeholders_move(backend):
    decoder = backend.decoder(2, SMALL, prompt_placeholders=True)
    decoder.setup([0], SamplingParams(repetition_penalty=2), [[1, SMALL + 5, 2]])
    decoder.restore([1], through_json(decoder.export([0])))
    assert decoder.export([1])[0].prompt == (1, -1, 2)
    assert run(backend, decoder, [1], 2) == run(backend, decoder, [0], 2)


@pytest.mark.parametrize("at_once", [1 << 21, 8, 1])
def test_outputs_are_those_of_each_slot_however_long(backend, monkeypatch, at_once):
    monkeypatch.setattr(reading, "_TOKENS_AT_ONCE", at_once)
    decoder = backend.decoder(4, SMALL)
    decoder.setup([3, 0, 1], SamplingParams(), [[1], [], [1, 2, 3]], [[4, 5], [], [6] * 9])
    assert decoder.outputs([1, 3, 0]) == [[6] * 9, [4, 5], []]
    assert decoder.outputs([]) == decoder.export([]) == []
    with pytest.raises(ValueError, match="slot 2, which is free"):
        decoder.outputs([0, 2])
