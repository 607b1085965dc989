"""Two ranks, each in its own process."""

from vllm import SamplingParams

from tests.engines.vllm.engine import CAPITAL, start


def test_ranks_draw_the_same_tokens_for_unseeded_requests():
    # GPT-2's own activation is one more compiled operator.
    settings = {"tensor_parallel_size": 2, "hf_overrides": {"activation_function": "gelu"}}
    with start("distilbert/distilgpt2", **settings) as engine:
        engine.call("scramble_torch_seed")
        params = SamplingParams(temperature=1.5, max_tokens=5, ignore_eos=True)
        one, other = engine.tokens([(CAPITAL, params)] * 2)
        first, second = (seen["drawn"] for seen in engine.seen_by_rank)
    assert one != other
    assert first == second
    assert sorted(first) == sorted(one + other)
