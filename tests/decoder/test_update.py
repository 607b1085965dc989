"""`update` replaces a request's parameters, and keeps its past."""

import math

import pytest
import torch

from decoding import FinishReason, SamplingParams
from decoding.layers import BaseSamplingLayer
from tests.support.backends import everywhere, on
from tests.support.checked import Checked
from tests.support.moves import PROMPT, STATEFUL, busy_decoder, run, steps_of
from tests.support.rows import SMALL, make_rows


@everywhere
def test_new_parameters_see_the_whole_history_as_after_a_setup(backend):
    count = len(STATEFUL)
    decoder, slots = busy_decoder(backend, 2 * count)
    fresh, before = [slot + count for slot in slots], decoder.export(slots)
    turned = STATEFUL[1:] + STATEFUL[:1]
    params = [SamplingParams(**s, logprobs=3, logprobs_mode="sampled") for s in turned]
    decoder.update(slots, params)
    for old, new, given in zip(before, decoder.export(slots), params, strict=True):
        assert new == old.model_copy(update={"params": given})
    outputs, sums, seeds = zip(*((x.output, x.cum_log_prob, x.seed) for x in before), strict=True)
    decoder.setup(fresh, params, [PROMPT] * count, outputs, sums, seeds=seeds)
    assert run(backend, decoder, slots, 3, seed=1) == run(backend, decoder, fresh, 3, seed=1)


def test_an_update_to_the_same_parameters_changes_nothing(backend):
    decoder, slots = busy_decoder(backend, 2 * len(STATEFUL))
    forks = [slot + len(slots) for slot in slots]
    decoder.fork(slots, forks)
    decoder.update(slots, [state.params for state in decoder.export(slots)])
    assert steps_of(backend, decoder, slots) == steps_of(backend, decoder, forks)


def test_a_new_end_id_or_stop_word_judges_later_tokens_only(backend):
    checked = Checked(backend, 2, SMALL).setup([0, 1], SamplingParams(), None, [[1, 2, 3]] * 2)
    checked.update([0, 1], [SamplingParams(end_ids=[2, 3]), SamplingParams(stop_words=[[2, 3]])])
    checked.decoder.restore([0, 1], checked.decoder.export([0, 1]))
    checked.append([0, 1], [[4, 2, 3, 4]] * 2)
    assert checked.decoder.outputs([0, 1]) == [[1, 2, 3, 4, 2], [1, 2, 3, 4, 2, 3]]
    checked.step(make_rows("zipf", 2, SMALL), [0, 1])


def test_a_finish_stays_and_a_limit_that_is_reached_finishes_at_once(backend):
    decoder, slots = backend.decoder(4, SMALL), [0, 1, 2, 3]
    decoder.setup(slots, SamplingParams(end_ids=[9]), None, [[1, 9], [1, 2], [1, 2], [1, 2]])
    decoder.rewind([3], 3)
    decoder.update(slots, [SamplingParams(max_tokens=n) for n in (1, 2, 4, None)])
    result = decoder.forward(backend.tensor(torch.zeros(4, SMALL)), slots)
    assert result.num_tokens.tolist() == [0, 0, 1, 0]
    names = [FinishReason(reason).name for reason in result.finish_reasons.tolist()]
    assert names == ["END_ID", "LENGTH", "NONE", "ERROR"]
    assert "rewind" in decoder.error(3)


def test_only_another_seed_than_the_last_parameters_had_is_a_new_one(backend):
    decoder, params = backend.decoder(4, SMALL), SamplingParams(seed=1)
    decoder.setup([0], params)
    decoder.fork([0, 0], [1, 2], seeds=[5, 6])
    decoder.update([0, 1, 2], [SamplingParams(), params, SamplingParams(seed=5)])
    assert [decoder.seed(slot) for slot in range(3)] == [1, 5, 5]
    logits = backend.tensor(make_rows("flat", 1, SMALL)).expand(3, -1)
    first, second, third = decoder.forward(logits, [0, 1, 2]).token_ids.tolist()
    assert first != second == third


def test_the_sum_waits_while_log_probs_are_off(backend):
    decoder, scored = backend.decoder(1, SMALL), SamplingParams(logprobs=0)

    def total():
        return decoder.export([0])[0].cum_log_prob

    decoder.setup([0], scored)
    run(backend, decoder, [0], 2)
    before = total()
    decoder.update([0], SamplingParams())
    run(backend, decoder, [0], 3)
    decoder.rewind([0], 1)
    assert total() == before < 0
    decoder.update([0], scored)
    (step,) = run(backend, decoder, [0], 1)
    assert total() == pytest.approx(before + step["log_probs"][0])
    decoder.rewind([0], 3)
    assert total() == before
    decoder.update([0], SamplingParams())
    decoder.rewind([0], 1)
    assert math.isnan(total())
    decoder.rewind([0], 1)
    assert total() == 0


@on("cpu")
def test_a_refused_update_changes_nothing(backend):
    decoder, fine = backend.decoder(3, SMALL), SamplingParams(top_k=3)
    decoder.setup([0, 1], SamplingParams())
    before = decoder.export([0, 1])
    for slots, params, message in [
        ([0, 1], [fine, SamplingParams(end_ids=[SMALL])], "end_ids holds the token id"),
        ([0, 2], fine, "slot 2, which is free"),
        ([0, 0], fine, "slot 0 twice"),
        ([0, 1], [fine], "params has 1 rows"),
        ([0], SamplingParams(beam_width=2), "max_beam_width"),
    ]:
        with pytest.raises(ValueError, match=message):
            decoder.update(slots, params)
    assert decoder.export([0, 1]) == before


@on("cpu")
def test_the_output_outlives_an_error_in_a_users_layer(backend):
    class Failing(BaseSamplingLayer):
        def pack(self, params):
            return {} if params.top_k else None

        def observe(self, change):
            raise MemoryError

        def edit(self, logits, slots):
            pass

    decoder = backend.decoder(1, 10, layers=[Failing])
    decoder.setup([0], SamplingParams(), [[1, 2]], [[3, 4, 5]])
    with pytest.raises(MemoryError):
        decoder.update([0], SamplingParams(top_k=2))
    assert decoder.output_ids(0) == [3, 4, 5]
