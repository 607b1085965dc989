"""Engines that report logits in place of log-probs."""

import pytest
from vllm.exceptions import VLLMValidationError

from tests.engines.vllm.engine import CAPITAL, COUNT, greedy, start


def test_vllm_reports_the_raw_logits_of_our_tokens():
    with start(logprobs_mode="raw_logits", max_logprobs=-1) as engine:
        engine.check_against_stock([(COUNT, greedy(repetition_penalty=2, max_tokens=3))])
        every = greedy(logprobs=-1, max_tokens=1, detokenize=False)
        (output,) = engine.check_against_stock([(CAPITAL, every)])
        assert len(output.logprobs[0]) == 49152
        assert engine.said("reports raw logits") == 1


def test_processed_logits_keep_the_stock_sampler_and_refuse_our_extras():
    with start(logprobs_mode="processed_logits") as engine:
        assert engine.said("keeping vLLM's own sampler") == len(engine.log) == 1
        assert engine.tokens([(CAPITAL, greedy(max_tokens=1))]) == [engine.ids(" Paris")]
        assert not engine.seen
        with pytest.raises(VLLMValidationError, match=r"typical_p cannot .* processed_logits"):
            engine.run([(CAPITAL, greedy(extra_args={"typical_p": 0.5}))])
