"""Speculation with drafts that are looked up in the prompt."""

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from tests.engines.vllm.engine import CAPITAL, COUNT, END, LONG, PROCESSOR, greedy, start


@pytest.fixture(scope="module")
def engine():
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with start(speculative_config=speculation, logits_processors=[PROCESSOR]) as engine:
        engine.call("warm_up_as_on_a_gpu")
        engine.call("take_seen")
        yield engine


def accepted(engine):
    return [count for _, count in engine.seen["verified"]]


def test_greedy_tokens_and_logprobs_are_the_stock_ones(engine):
    assert engine.said("took over sampling and the verification of drafts") == 1
    requests = [
        (COUNT, greedy(max_tokens=8)),
        (COUNT, greedy(frequency_penalty=2, repetition_penalty=1.2, logprobs=1)),
        (LONG, greedy(max_tokens=3, min_tokens=2, logit_bias={END: 30}, logprobs=None)),
    ]
    engine.check_against_stock(requests)
    assert {0, 3} <= set(accepted(engine))
    assert engine.seen["skipped"]


def test_a_grammar_and_a_custom_processor_act_at_each_position(engine):
    (comma,) = engine.ids(",")
    grammar = StructuredOutputsParams(regex=" 3, 1; 2")
    requests = [
        (COUNT, greedy(structured_outputs=grammar, max_tokens=8, logprobs=None)),
        (COUNT, greedy(extra_args={"favourite": comma}, frequency_penalty=2, max_tokens=4)),
    ]
    structured, _ = engine.check_against_stock(requests)
    assert structured.text == " 3, 1; 2"
    assert max(accepted(engine)) > 0


def test_a_batch_that_is_verified_in_chunks_gives_the_same(engine, monkeypatch):
    requests = [(COUNT, greedy()), (CAPITAL, greedy(logprobs=1)), (COUNT[3:], greedy())]

    def outputs():
        return [result.outputs[0] for result in engine.run(requests)]

    whole = outputs()
    monkeypatch.setattr(rejection_sampler, "MAX_CHUNK_BYTES", 1)
    assert outputs() == whole


def test_drafts_do_not_change_a_seeded_request(engine):
    requests = [
        (COUNT, SamplingParams(temperature=0.8, top_k=20, seed=s, max_tokens=6)) for s in (1, 2)
    ]
    tokens = engine.tokens(requests)
    assert max(accepted(engine)) > 0
    engine.call("spoil_drafts", True)
    try:
        assert engine.tokens(requests) == tokens
        assert not any(accepted(engine))
    finally:
        engine.call("spoil_drafts", False)
