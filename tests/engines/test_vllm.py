"""What of the vLLM plugin needs no vLLM. The folder vllm/ has the tests with the real engine."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch

from decoding.engines import vllm as plugin
from decoding.engines.vllm import support
from decoding.engines.vllm.requests import ExtrasCheck, Planner, build_decoder

VOCAB = 8


def config(speculation=None, watermark=None, sharded=False, **model):
    model = {
        "get_vocab_size": lambda: VOCAB,
        "max_model_len": 6,
        "max_logprobs": 3,
        "logprobs_mode": "raw_logprobs",
        "is_diffusion": False,
        "enable_trace_replay": False,
        "return_sampling_mask": False,
    } | model
    return SimpleNamespace(
        model_config=SimpleNamespace(**model),
        speculative_config=speculation,
        watermark_config=watermark,
        parallel_config=SimpleNamespace(enable_batch_sharded_sampling=sharded),
    )


def request(**fields):
    """What a worker reads of vLLM's `SamplingParams`."""
    neutral = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "min_tokens": 0}
    neutral |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    neutral |= dict.fromkeys(["logit_bias", "allowed_token_ids", "bad_words_token_ids"])
    neutral |= dict.fromkeys(["logprobs", "logprob_token_ids", "extra_args"])
    neutral |= dict.fromkeys(["thinking_token_budget", "structured_outputs"])
    return SimpleNamespace(**neutral | {"all_stop_token_ids": {7}} | fields)


def planner(mode="raw_logprobs"):
    return Planner(build_decoder(config(logprobs_mode=mode), 1, "cpu"), mode)


def generate(fields, logits, steps, prompt=()):
    decoder = build_decoder(config(), 1, "cpu")
    plan = Planner(decoder, "raw_logprobs").plan(request(temperature=0, **fields))
    decoder.setup([0], plan.params, [prompt] if plan.reads_prompt else None)
    for _ in range(steps):
        assert decoder.forward(logits[None], [0]).num_tokens.item() == 1
    return decoder.output_ids(0)


@pytest.fixture(autouse=True)
def fresh_log():
    plugin.log._said.clear()


def test_without_the_switch_the_plugin_does_not_even_import_vllm(monkeypatch, caplog):
    monkeypatch.delenv("DECODING_SAMPLER", raising=False)
    monkeypatch.setitem(sys.modules, "vllm", None)  # importing it now raises
    plugin.register()
    assert not caplog.messages


@pytest.mark.parametrize(
    ("version", "words"), [("0.36.0", "this is vLLM 0.36.0"), ("0.35.1", "init_device is missing")]
)
def test_another_vllm_keeps_its_sampler_and_the_log_says_why(version, words, monkeypatch, caplog):
    monkeypatch.setenv("DECODING_SAMPLER", "1")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    plugin.register()
    (message,) = caplog.messages
    assert "keeping vLLM's own sampler" in message and words in message
    assert "decoding.engines.vllm.hooks" not in sys.modules


def test_a_hook_with_other_parameters_is_named():
    assert support.hook_difference({"os.path:join": "a p"}) is None
    assert "os.path:join has other parameters" in support.hook_difference({"os.path:join": "a"})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"is_diffusion": True}, "diffusion"),
        ({"watermark": object()}, "watermarking"),
        ({"enable_trace_replay": True}, "trace-replay"),
        ({"return_sampling_mask": True}, "sampling-mask"),
        ({"sharded": True}, "batch-sharded"),
        ({"logprobs_mode": "processed_logits"}, "processed_logits"),
        ({"logprobs_mode": "processed_logprobs", "max_logprobs": -1}, "max-logprobs"),
        ({"speculation": SimpleNamespace(rejection_sample_method="block")}, "block"),
    ],
)
def test_a_setting_that_needs_the_stock_sampler_is_named(settings, words):
    assert support.unserved_setting(config(max_logprobs=-1)) is None
    assert words in support.unserved_setting(config(**settings))


def test_min_tokens_masks_the_stop_ids_and_they_end_nothing():
    assert generate({"min_tokens": 2}, torch.arange(8.0), 4) == [6, 6, 7, 7]


def test_bad_words_match_the_output_alone_while_the_penalty_sees_the_prompt():
    fields = {"bad_words_token_ids": [[7, 6], [6, 5]], "repetition_penalty": 100}
    assert generate(fields, torch.arange(8.0), 2, prompt=[-3, 99, 7]) == [6, 4]


def test_a_slot_goes_on_after_nans_and_past_the_length_of_the_model():
    assert generate({}, torch.full((8,), math.nan), 7) == [0] * 7


def test_a_bias_on_a_word_sees_the_prompt():
    extras = {"sequence_bias": "[[[3, 1], 20]]", "begin_suppress_tokens": [1, 7]}
    assert generate({"extra_args": extras}, torch.arange(8.0), 2, prompt=[3]) == [6, 7]
    del extras["begin_suppress_tokens"]
    assert generate({"extra_args": extras}, torch.arange(8.0), 2, prompt=[3]) == [1, 7]


def test_a_dynamic_temperature_leaves_a_greedy_request_greedy():
    extras = {"dynatemp_range": 50}
    assert generate({"extra_args": extras}, torch.arange(8.0) / 100, 6) == [7] * 6
    assert planner().plan(request(extra_args=extras)).params.dynatemp_range == 50


def test_equal_requests_share_their_params():
    plans = planner()
    fields = {"logit_bias": {1: 2.0}, "extra_args": {"dry_breakers": "[[1]]", "theirs": {}}}
    first = plans.plan(request(**fields))
    assert first.params is plans.plan(request(**fields)).params
    assert (first.params.logit_bias, first.params.dry_breakers) == ({1: 2.0}, ((1,),))


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 0},
        {"min_tokens": 1, "structured_outputs": object()},
        {"logit_bias": {1: math.inf}},
        {"repetition_penalty": 1e300},
        {"bad_words_token_ids": [[VOCAB]]},
    ],
)
def test_edits_that_we_cannot_make_are_all_left_to_vllm_and_logged_once(fields, caplog):
    plans, extras = planner(), {"typical_p": 0.5}
    for _ in range(2):
        plan = plans.plan(request(top_k=3, presence_penalty=1, extra_args=extras, **fields))
    assert plan.stock_edits
    assert (plan.params.top_k, plan.params.typical_p, plan.params.presence_penalty) == (3, 0.5, 0)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("mode", "fields", "expected"),
    [
        ("raw_logprobs", {"logprobs": 3}, (3, (), "raw")),
        ("raw_logprobs", {"logprobs": 2, "logprob_token_ids": [5, 1]}, (0, (5, 1), "raw")),
        ("raw_logprobs", {"logprobs": -1}, (None, (), "raw")),
        ("raw_logits", {"logprobs": 1}, (None, (), "raw")),
        ("processed_logprobs", {"logprobs": 0}, (0, (), "sampled")),
        ("processed_logprobs", {"logprobs": 0, "temperature": 0}, (0, (), "processed")),
    ],
)
def test_each_mode_of_vllm_gets_the_report_that_equals_it(mode, fields, expected):
    params = planner(mode).plan(request(**fields)).params
    assert (params.logprobs, params.logprob_ids, params.logprobs_mode) == expected


def test_extras_past_the_limits_are_refused_in_front_and_never_raise_in_a_worker(caplog):
    extras = {"dry_multiplier": 1, "dry_breakers": [[VOCAB]]}
    with pytest.raises(ValueError, match=f"token id {VOCAB}"):
        ExtrasCheck(config())(extras)
    assert planner().plan(request(extra_args=extras)).params.dry_multiplier == 0
    assert "ignoring extra_args" in caplog.text
