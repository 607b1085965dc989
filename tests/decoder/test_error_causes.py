"""`error` says why a request has failed, in the same words on every back end."""

import math

import pytest
import torch

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams
from tests.support.backends import everywhere
from tests.support.rows import SMALL, make_rows
from tests.support.shards import in_threads

SELECTIONS = [{}, {"temperature": 0}, {"top_k": 5, "repetition_penalty": 1.2}, {"top_p": 0.9}]


def spoilt_rows():
    """A NaN under a mask of -inf, nothing but -inf, and a healthy row."""
    logits = make_rows("zipf", 3, SMALL)
    logits[:2], logits[0, SMALL - 2] = -math.inf, math.nan
    return logits


def assert_causes(decoder, *expected):
    for slot, words in enumerate(expected):
        cause = decoder.error(slot)
        assert cause is None if words is None else words in cause, (slot, cause)


@everywhere
def test_a_step_tells_a_nan_from_an_empty_row(backend):
    decoder = backend.decoder(3, SMALL)
    for settings in SELECTIONS:
        decoder.setup([0, 1, 2], SamplingParams(**settings))
        assert_causes(decoder, None, None, None)
        decoder.forward(backend.tensor(spoilt_rows()), [0, 1, 2])
        assert_causes(decoder, "logits hold a NaN", "no token is left", None)


def test_masks_that_leave_nothing_are_no_nan(backend):
    decoder = backend.decoder(2, SMALL)
    empty = SamplingParams(allowed_ids=[3], bad_words=[[3]])
    decoder.setup([0, 1], [empty, empty.model_copy(update={"fallback_id": 1})])
    decoder.forward(backend.tensor(make_rows("zipf", 2, SMALL)), [0, 1])
    assert_causes(decoder, "no token is left", None)


def test_calls_between_steps_leave_their_cause_until_a_rewind_lifts_it(backend):
    decoder = backend.decoder(3, SMALL)
    decoder.setup([0, 1, 2], SamplingParams(max_tokens=2))
    decoder.append([0, 1, 2], backend.tensor([[4, SMALL], [4, -1], [4, 5]]))
    decoder.rewind([1], 2)
    assert_causes(decoder, "outside the vocabulary", "rewind", None)
    decoder.rewind([0], 1)
    assert_causes(decoder, None, "rewind", None)


@pytest.mark.gpu
def test_a_bad_id_in_a_prompt_on_the_gpu_is_named_and_can_be_moved():
    decoder = DynamicDecodeLayer(2, SMALL)
    decoder.setup([0], SamplingParams(), torch.tensor([[1, SMALL]], device="cuda"))
    decoder.restore([1], decoder.export([0]))
    assert_causes(decoder, "outside the vocabulary", "outside the vocabulary")


def test_a_verification_names_the_fault_at_any_depth(backend):
    decoder, slots = backend.decoder(4, SMALL), [0, 1, 2, 3]
    logits = torch.zeros(4, 3, SMALL)
    logits[:, :, 7], logits[:3, 1] = 100, spoilt_rows()
    decoder.setup(slots, SamplingParams())
    result = decoder.verify(backend.tensor(logits), slots, [[7, 7]] * 4)
    assert result.token_ids[:2].tolist() == [[7, -1, -1]] * 2
    assert_causes(decoder, "logits hold a NaN", "no token is left", None, None)

    decoder.setup(slots, SamplingParams())
    probs, starts = torch.zeros(3, 2, SMALL), backend.tensor([0, 3, 3, 6])
    probs[0, 0, 7] = math.nan
    flat = backend.tensor(make_rows("zipf", 6, SMALL))
    decoder.verify(flat, slots[:3], [[7, 7]] * 3, backend.tensor(probs), cu_num_logits=starts)
    assert_causes(decoder, "drafts is a NaN", "cu_num_logits", None)


def test_every_beam_gives_the_cause_of_its_search(backend):
    decoder, slots = backend.decoder(2, SMALL, max_beam_width=16), [0, 1]
    logits = backend.tensor(make_rows("zipf", 2, SMALL))

    def search():
        decoder.setup(slots, SamplingParams(beam_width=2))
        decoder.forward(logits, slots)

    search()
    decoder.forward(backend.tensor(spoilt_rows()[[2, 0]]), slots)
    assert_causes(decoder, "logits hold a NaN", "logits hold a NaN")
    search()
    decoder.forward(backend.tensor(spoilt_rows()[[1, 1]]), slots)
    assert_causes(decoder, "no token is left", "no token is left")
    search()
    decoder.forward(logits, backend.tensor([1, 0]))
    assert_causes(decoder, "side by side", "side by side")
    search()
    decoder.verify(logits[:, None], backend.tensor(slots), [[], []])
    assert_causes(decoder, "cannot be verified", "cannot be verified")


def test_every_rank_knows_the_cause(backend):
    logits = torch.nn.functional.pad(spoilt_rows(), (0, 2016 - SMALL))

    def rank(ranks):
        decoder = backend.decoder(3, SMALL, 2016, process_group=ranks)
        decoder.setup([0, 1, 2], SamplingParams(top_k=5))
        columns = backend.tensor(logits.chunk(2, 1)[ranks.rank])
        reasons = decoder.forward(columns, [0, 1, 2]).finish_reasons.tolist()
        assert reasons == [FinishReason.ERROR, FinishReason.ERROR, FinishReason.NONE]
        assert_causes(decoder, "logits hold a NaN", "no token is left", None)

    in_threads(backend, 2, rank)


def test_a_free_slot_has_no_error_to_ask_for(backend):
    with pytest.raises(ValueError, match="slot 0, which is free"):
        backend.decoder(1, SMALL).error(0)
