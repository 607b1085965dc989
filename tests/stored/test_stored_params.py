"""`SamplingParams` that the first release wrote open whole, and run."""

import math
import pickle
from pathlib import Path

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams

FOLDER = Path(__file__).parent
EXPECTED = SamplingParams(
    temperature=0.7,
    top_k=40,
    logit_bias={5: -math.inf, 7: 1.5},
    bad_words=[[1, 2]],
    end_ids=[2],
    seed=2**63 + 5,
    logprobs=3,
    max_tokens=9,
)


@pytest.mark.parametrize(
    ("name", "load"),
    [("params-1.json", SamplingParams.model_validate_json), ("params-1.pickle", pickle.loads)],
)
def test_version_1_opens_with_the_defaults_of_later_fields(name, load):
    params = load((FOLDER / name).read_bytes())
    assert params.model_dump() == EXPECTED.model_dump()
    decoder = DynamicDecodeLayer(1, 9, device="cpu")
    decoder.setup([0], params)
    assert decoder.forward(100 * torch.eye(9)[[4]], [0]).token_ids.tolist() == [4]
