"""Speculation with drafts that are drawn at random. The model is its own drafter."""

import pytest
from vllm import SamplingParams

from tests.engines.vllm.engine import CAPITAL, COUNT, MODEL, greedy, start


@pytest.fixture(scope="module")
def engine():
    speculation = {
        "method": "draft_model",
        "model": MODEL,
        "num_speculative_tokens": 2,
        "draft_sample_method": "probabilistic",
    }
    with start(speculative_config=speculation, logprobs_mode="processed_logprobs") as engine:
        yield engine


def test_drafts_from_the_very_distribution_are_all_accepted(engine):
    """Any slip in the drafts' rows, positions or temperatures would reject some."""
    requests = [
        (prompt, SamplingParams(temperature=t, seed=1, max_tokens=7, ignore_eos=True))
        for prompt, t in [(CAPITAL, 0.7), (COUNT, 2), (CAPITAL, 1.5), (CAPITAL, 0)]
    ]
    engine.run(requests)
    assert len(engine.seen["verified"]) >= 8
    assert all(drafts == accepted for drafts, accepted in engine.seen["verified"])


def test_drafts_that_a_request_forbids_are_rejected(engine):
    allowed = engine.ids(" one two three")
    params = SamplingParams(allowed_token_ids=allowed, seed=1, max_tokens=4)
    (tokens,) = engine.tokens([(CAPITAL, params)])
    assert set(tokens) <= set(allowed)
    assert any(accepted < drafts for drafts, accepted in engine.seen["verified"])


def test_greedy_tokens_and_processed_logprobs_are_the_stock_ones(engine):
    engine.check_against_stock([(COUNT, greedy(repetition_penalty=1.5, max_tokens=5))])
    assert engine.seen["verified"]
