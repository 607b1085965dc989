"""An engine with processed log-probs, a custom logits processor and a thinking budget."""

import pytest
from vllm import SamplingParams

from tests.engines.vllm.engine import CAPITAL, COUNT, PROCESSOR, check_logprobs, greedy, start


@pytest.fixture(scope="module")
def engine():
    with start(
        logprobs_mode="processed_logprobs",
        logits_processors=[PROCESSOR],
        reasoning_config={"reasoning_start_str": "<repo_name>", "reasoning_end_str": "<file_sep>"},
    ) as engine:
        yield engine


def test_greedy_requests_report_the_logits_after_their_edits(engine):
    allowed = [0, *engine.ids(" one")]  # 0 is also the first id that could fill unused columns
    requests = [
        (COUNT, greedy(repetition_penalty=1.5, frequency_penalty=1, max_tokens=3)),
        (CAPITAL, greedy(allowed_token_ids=allowed, logprobs=4, max_tokens=2)),
        (CAPITAL, greedy(logprobs=None, logprob_token_ids=list(range(300, 400)), max_tokens=1)),
    ]
    engine.check_against_stock(requests)


def test_sampled_requests_report_the_distribution_after_their_filters(engine):
    cases = [{"top_k": 4}, {"top_k": 15, "top_p": 0.8}, {"min_p": 0.2}]
    fields = {"temperature": 1.4, "max_tokens": 1, "logprobs": 20}
    requests = [(CAPITAL, SamplingParams(**fields, **case)) for case in cases]
    # Every token that can be drawn is listed, so it does not matter which one is.
    for ours, stock in zip(engine.run(requests), engine.run(requests, "stock"), strict=True):
        check_logprobs(ours.outputs[0].logprobs, stock.outputs[0].logprobs)


def test_a_custom_processor_acts_in_its_place_and_on_its_own_requests(engine):
    (lyon,) = engine.ids(" Lyon")
    fields = {"logit_bias": {lyon: 2}, "frequency_penalty": 2, "max_tokens": 3}
    requests = [
        (CAPITAL, greedy(extra_args={"favourite": lyon}, **fields)),
        (CAPITAL, greedy(**fields)),
    ]
    favoured, plain = engine.check_against_stock(requests)
    assert favoured.token_ids[0] == lyon != plain.token_ids[0]
    assert engine.said("a custom logits processor") == 1


def test_our_extras_act_beside_a_custom_processor(engine):
    (lyon,) = engine.ids(" Lyon")
    fields = {"logit_bias": {lyon: 50}, "max_tokens": 3}
    extras = {"favourite": lyon, "no_repeat_ngram_size": 2}
    (tokens,) = engine.tokens([(CAPITAL, greedy(extra_args=extras, **fields))])
    assert tokens[0] == tokens[1] == lyon != tokens[2]


def test_a_thinking_budget_ends_the_thinking_where_stock_does(engine):
    params = greedy(thinking_token_budget=2, max_tokens=4, logprobs=None)
    (output,) = engine.check_against_stock([("<repo_name>", params)])
    assert output.token_ids[2:3] == engine.ids("<file_sep>")
    assert engine.said("thinking_token_budget") == 1
