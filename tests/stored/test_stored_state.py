"""A `RequestState` of each version opens whole, and runs on. Never write these files again."""

import math
from pathlib import Path

import pytest
import torch

from decoding import DynamicDecodeLayer, FinishReason, RequestState, SamplingParams
from decoding.result import Fault

FOLDER = Path(__file__).parent


def test_version_1_opens_and_continues():
    state = RequestState.model_validate_json((FOLDER / "request-state-1.json").read_bytes())
    assert state.params == SamplingParams(
        temperature=0.7,
        frequency_penalty=0.5,
        logit_bias={5: -math.inf, 7: 1.5},
        bad_words=[[1, 2]],
        end_ids=[8],
        logprobs=2,
        max_tokens=9,
    )
    assert (state.prompt, state.finish_reason) == ((1, -1, 2), FinishReason.ERROR)
    decoder = DynamicDecodeLayer(1, 9, device="cpu", prompt_placeholders=True)
    decoder.restore([0], [state])
    assert (decoder.output_ids(0), decoder.seed(0)) == ([3, 3, 4, 4, 6], 2**63 + 5)
    assert "NaN" in decoder.error(0)

    decoder.rewind([0], 2)
    step = decoder.forward(torch.zeros(1, 9), [0], return_probs=True)
    edited = torch.tensor([0, 0, 0, -1, -0.5, -math.inf, 0, 1.5, 0])
    torch.testing.assert_close(step.probs[0], (edited / 0.7).softmax(0))
    assert step.cum_log_probs.item() == pytest.approx(-1.6367357 - math.log(9))


def test_the_names_of_errors_in_version_1_stay():
    names = "nan_logits no_token_left unknown_id long_rewind nan_draft bad_bounds beam_verified"
    assert {*names.split(), "split_search"} <= {fault.name.lower() for fault in Fault}
