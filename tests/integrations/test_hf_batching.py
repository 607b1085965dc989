"""transformers' continuous batching on an installed model."""

import contextlib
import functools
import gc
import math

import pytest
import torch

from decoding import SamplingParams, hf
from decoding.hf import batching_step
from tests.support.backends import on
from tests.support.checked import assert_follows
from tests.support.hf import VOCAB, installed, new_model, steps, transformers

cpu = on("cpu")
devices = on("cpu", "gpu")
PROMPTS = [[5, 9, 33, 7, 21], [40, 2, 17], [12], list(range(3, 24))]  # the last takes two batches
WATERMARK = transformers.WatermarkingConfig()
PARAMS = [
    SamplingParams(temperature=0, repetition_penalty=2, frequency_penalty=1),
    SamplingParams(top_k=20, top_p=0.9, presence_penalty=2, seed=1),
    SamplingParams(temperature=2, no_repeat_ngram_size=1, min_tokens=3, seed=2),
    SamplingParams(min_p=0.05, dry_multiplier=1, seed=3),
]
PAGE = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
COMPILE = transformers.CompileConfig(backend="eager", mode="default", fullgraph=False, dynamic=True)
COMPILED = {"varlen_compile_config": COMPILE, "decode_compile_config": COMPILE}
GRAPHS = {"use_cuda_graph": True, "use_async_batching": False}
ASYNC = {"use_cuda_graph": False, "use_async_batching": True}


def modes(*others):
    """The plain engine on each device, and on a GPU also the ways that only it has."""
    on_gpu = [{}, GRAPHS, ASYNC, GRAPHS | ASYNC | {"use_cuda_graph": True}, *others]
    cases = [pytest.param("cpu", {}, id="cpu")]
    for mode in on_gpu:
        name = "+".join(key for key, value in mode.items() if value) or "plain"
        cases.append(pytest.param("gpu", mode, marks=pytest.mark.gpu, id=f"gpu-{name}"))
    return pytest.mark.parametrize(("backend", "mode"), cases, indirect=["backend"])


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """A manager collects garbage when it stops, which takes longer than these tests."""
    monkeypatch.setattr(gc, "collect", lambda *generation: 0)


@functools.cache
def paged_model(backend):
    return new_model("llama", backend)


@pytest.fixture
def model(backend):
    with installed(paged_model(backend)) as model:
        yield model


def configs(engine=(), **settings):
    sizes = {PAGE: 4, "num_blocks": 64, "max_batch_tokens": 16, "max_requests_per_batch": 8}
    settings = {"max_new_tokens": 8, "eos_token_id": -1, "do_sample": False} | settings
    return {
        "generation_config": transformers.GenerationConfig(**settings),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**sizes | dict(engine)),
    }


def tokens_of(results):
    results = list(results.values()) if isinstance(results, dict) else results
    assert [result.error for result in results] == [None] * len(results)
    return [result.generated_tokens for result in results]


@contextlib.contextmanager
def running(model, engine=(), **settings):
    with model.continuous_batching_context_manager(**configs(engine, **settings)) as manager:
        yield manager


def results_of(manager, names):
    results = [manager.get_result(timeout=60) for _ in names]
    return sorted(results, key=lambda result: names.index(result.request_id))


@functools.cache
def one_by_one(model, length):
    """What `generate` gives for each prompt and its parameters."""
    settings = {"max_new_tokens": length, "eos_token_id": VOCAB}
    return [
        model.generate(torch.tensor([ids], device=model.device), params=params, **settings)[
            0, len(ids) :
        ].tolist()
        for ids, params in zip(PROMPTS, PARAMS, strict=True)
    ]


@modes()
def test_greedy_requests_get_the_tokens_and_log_probs_of_stock(backend, mode):
    model = paged_model(backend)
    settings = {"suppress_tokens": list(range(30)), "eos_token_id": list(range(50, 61))}
    if mode.get("use_cuda_graph"):  # that processor copies from the host
        del settings["suppress_tokens"]
    engine = mode | {"return_logprobs": True}
    # On a busy GPU, the asynchronous batches of 5.17 go wrong without this library's wait.
    in_turn = engine | {"use_async_batching": False}
    stock = model.generate_batch(PROMPTS, **configs(in_turn, **settings))
    with installed(model), steps() as taken:
        ours = model.generate_batch(PROMPTS, **configs(engine, **settings))
    assert taken
    assert tokens_of(ours) == tokens_of(stock)
    for name in stock:
        assert ours[name].logprobs == pytest.approx(stock[name].logprobs, abs=1e-4)


@modes(COMPILED, COMPILED | GRAPHS)
def test_each_request_gets_what_generate_gives_it_alone(backend, mode, model):
    results = model.generate_batch(PROMPTS, params=PARAMS, **configs(mode))
    assert tokens_of(results) == one_by_one(model, 8)


@cpu
def test_padded_batches_hand_their_scores_over_in_one_buffer(model, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    results = model.generate_batch(PROMPTS, params=PARAMS, **configs(COMPILED))
    assert tokens_of(results) == one_by_one(model, 8)


@modes()
def test_requests_survive_preemption_and_a_growing_decoder(backend, mode, model, monkeypatch):
    from transformers.generation.continuous_batching.requests import RequestState

    preempted, restart = [], RequestState.create_equivalent_initial_request
    monkeypatch.setattr(
        RequestState,
        "create_equivalent_initial_request",
        lambda state: preempted.append(state.generated_len()) or restart(state),
    )
    monkeypatch.setattr(batching_step, "_FIRST_SIZES", {"max_batch_size": 1, "max_seq_len": 4})
    engine = mode | {"num_blocks": 14, "safety_margin": 0.0}
    with steps() as taken:
        results = model.generate_batch(PROMPTS, params=PARAMS, **configs(engine, max_new_tokens=16))
    assert tokens_of(results) == one_by_one(model, 16)
    assert any(preempted)
    assert len(set(taken)) > 2


@on("gpu")
def test_the_first_batch_waits_until_a_busy_gpu_has_cleared_the_inputs(model, monkeypatch):
    from transformers.generation.continuous_batching.input_outputs import HostDeviceIOPair

    reset = HostDeviceIOPair.reset
    monkeypatch.setattr(HostDeviceIOPair, "reset", lambda io: (torch.cuda._sleep(10**8), reset(io)))
    results = model.generate_batch(PROMPTS, params=PARAMS, **configs(ASYNC))
    assert tokens_of(results) == one_by_one(model, 8)


@devices
def test_the_configs_settings_and_a_requests_own_give_the_distribution_of_stock(backend, model):
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 9, "top_p": 0.95, "min_p": 0.02}
    own = {"temperature": 3.0, "top_k": 6}
    ids = torch.tensor([[12]], device=model.device)
    scores = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    engine = {"per_request_processors": True, "return_logprobs": True, "seed": 5}
    engine |= {"max_batch_tokens": 128, "max_requests_per_batch": 128, "num_blocks": 256}
    with running(model, engine, max_new_tokens=1, **settings) as manager:
        groups = [results_of(manager, manager.add_requests([[12]] * 256, **x)) for x in ({}, own)]
    hf.uninstall(model)
    for results, changes in zip(groups, ({}, own), strict=True):
        expected = model.generate(ids, **settings | changes, **scores).scores[0][0].log_softmax(0)
        tokens = torch.tensor(tokens_of(results))[:, 0]
        log_probs = [result.logprobs[0] for result in results]
        assert log_probs == pytest.approx(expected.cpu()[tokens].tolist(), abs=1e-3)
        assert_follows(tokens.numpy(), expected.double().softmax(0).cpu().numpy())


@cpu
def test_seeds_repeat_and_give_each_sequence_its_own_stream(model):
    def draw(prompts, engine=(), **arguments):
        with running(model, engine, do_sample=True, temperature=2.0, num_return_sequences=2) as its:
            names = its.add_requests(prompts, **arguments)
            return tokens_of(results_of(its, [x + end for x in names for end in ("", "__child#0")]))

    twice = [PROMPTS[0]] * 2
    assert draw(twice, seed=[1, 2])[2:] == draw(twice[:1], seed=2)
    assert len(set(map(tuple, draw(twice, seed=1)))) == 4
    assert (
        draw(twice[:1], {"seed": 1}) == draw(twice[:1], {"seed": 1}) != draw(twice[:1], {"seed": 2})
    )


@modes()
def test_params_end_their_request_and_a_bad_one_fails_alone(backend, mode, model):
    fours, long_words = {"logit_bias": {4: 99}}, [[5, 6]] * 1100  # more than a decoder's default
    each = [
        SamplingParams(max_tokens=3, **fours),
        SamplingParams(stop_words=[[4, 4]], **fours),
        SamplingParams(end_ids=[4], **fours),
        SamplingParams(min_tokens=2, logit_bias={4: 50, 1: 99}),  # masks the request's own end id
        SamplingParams(logit_bias=dict.fromkeys(range(VOCAB), -math.inf)),
        SamplingParams(allowed_ids=[4, 5], no_repeat_ngram_size=1, **fours),
        SamplingParams(logit_bias={VOCAB: 1}),
        SamplingParams(
            end_ids=range(5, 61), min_tokens_ids=range(5, 61), bad_words=long_words, **fours
        ),
    ]
    with running(model, mode) as manager:
        names = [manager.add_request([12], params=params, eos_token_id=1) for params in each]
        results = results_of(manager, names)
        later = results_of(manager, [manager.add_request(PROMPTS[1], params=PARAMS[1])])
    tokens = [result.generated_tokens for result in results]
    assert tokens == [[4] * 3, [4, 4], [4], [4, 4, 1], [], [4, 5], [], [4] * 8]
    assert [bool(result.error) for result in results] == [False] * 4 + [True] * 3 + [False]
    assert "no token could be chosen: no token is left" in results[5].error
    assert "logit_bias holds the token id 61" in results[6].error
    assert tokens_of(later) == one_by_one(model, 8)[1:2]


@cpu
def test_slots_are_used_again_also_under_one_request_id(model):
    with running(model, max_new_tokens=2) as manager, steps() as taken:
        for token in range(3, 23):
            params = SamplingParams(logit_bias={token: 99})
            names = [manager.add_request([12], name, params=params) for name in ("same", None)]
            assert tokens_of(results_of(manager, names)) == [[token] * 2] * 2
    assert len(set(taken)) == 1


@cpu
@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"params": {"top_k": 3}}, "params must hold SamplingParams, not dict"),
        ({}, {"seed": [1, 2]}, "seed has 2 entries for 1 prompts"),
        ({}, {"seed": 1.5}, "seed must hold integers"),
        ({}, {"seed": 1, "params": PARAMS[1]}, "either seed, or params with seeds"),
        ({}, {"params": PARAMS[0], "temperature": 0.5}, "the place of temperature"),
        ({}, {"params": SamplingParams(logprobs=0)}, "return_logprobs=True"),
        ({}, {"params": SamplingParams(logprobs=0, return_rank=True)}, "params.return_rank"),
        ({}, {"params": SamplingParams(beam_width=2)}, "params.beam_width"),
        ({}, {"layers": [object]}, "cannot honour layers"),
        ({"watermarking_config": WATERMARK}, {"params": PARAMS[0]}, "sets watermarking_config"),
    ],
)
def test_what_a_request_cannot_have_is_refused_at_once(model, settings, arguments, message):
    manager = model.init_continuous_batching(**configs(**settings))
    with pytest.raises((TypeError, ValueError), match=message):
        manager.add_request([12], **arguments)
    assert manager.input_queue.empty()
    with pytest.raises((TypeError, ValueError), match=message):
        model.generate_batch([[12]], **configs(**settings), **arguments)


@cpu
def test_a_kept_manager_follows_install_and_uninstall(backend):
    model = new_model("llama", backend)

    def is_served():
        with steps() as taken:
            tokens_of(model.generate_batch([[12]], persistent_manager=True, **configs()))
        return len(taken)

    assert is_served() == 0
    hf.install(model)
    assert is_served() == is_served() == 8
    hf.uninstall(model)
    assert is_served() == 0


@cpu
def test_generate_passes_params_on_to_a_paged_cache(backend):
    model = hf.install(new_model("llama", backend))
    each = [SamplingParams(logit_bias={token: 99}) for token in (4, 5)]
    call = configs(max_new_tokens=2) | {"cache_implementation": "paged", "params": each}
    assert model.generate(torch.tensor([[12], [13]]), **call).tolist() == [[[12, 4, 4], [13, 5, 5]]]


@cpu
def test_a_greedy_request_goes_on_after_a_nan_as_with_stock(backend):
    model = new_model("llama", backend)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * math.nan)
    expected = tokens_of(model.generate_batch([[12]], **configs()))
    assert tokens_of(hf.install(model).generate_batch([[12]], **configs())) == expected
