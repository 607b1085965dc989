"""A request with a `fallback_id` never fails."""

import math

import torch

from decoding import FinishReason, SamplingParams
from tests.support.backends import everywhere
from tests.support.checked import Checked, seeded
from tests.support.rows import SMALL, favouring
from tests.support.samplers import check_refused


@everywhere
def test_a_row_with_a_nan_or_no_token_gains_the_fallback_and_goes_on(backend):
    scored = {"top_k": 5, "logprobs": 2, "return_rank": True, "frequency_penalty": 1}
    settings = [{"fallback_id": 7, **s} for s in ({"temperature": 0}, scored, {"end_ids": [7]})]
    checked = Checked(backend, 4, SMALL).setup([0, 1, 2, 3], seeded([*settings, {}]))
    good, slots = favouring([4] * 4, SMALL), [0, 1, 2, 3]
    for logits in (good, good.index_fill(1, torch.tensor([900]), math.nan), good - math.inf, good):
        result = checked.step(logits, slots)
    outputs = [checked.decoder.output_ids(slot) for slot in slots]
    assert outputs == [[4, 7, 7, 4], [4, 7, 7, 4], [4, 7], [4]]
    assert result.finish_reasons.tolist() == [0, 0, FinishReason.END_ID, FinishReason.ERROR]


@everywhere
def test_so_does_a_position_of_a_verification(backend):
    decoder = backend.decoder(2, SMALL)
    decoder.setup([0, 1], SamplingParams(fallback_id=7))
    logits = favouring([4, 5, 6], SMALL).repeat(2, 1, 1)
    logits[:, 1, 0] = math.nan
    result = decoder.verify(backend.tensor(logits), [0, 1], [[4, 5], [4, 7]])
    assert result.token_ids.tolist() == [[4, 7, -1], [4, 7, 6]]
    assert result.finish_reasons.tolist() == [0, 0]


def test_the_fallback_must_be_a_token(backend):
    check_refused(backend, {"fallback_id": SMALL}, "fallback_id holds")
