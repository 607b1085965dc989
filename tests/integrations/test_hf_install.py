"""`hf.install`: plain `generate` uses the decoder, and all that worked before still does."""

import concurrent.futures
import copy
import functools
import gc
import inspect
import math
import pickle
import weakref

import pytest
import torch

from decoding import SamplingParams, hf
from tests.support.backends import on
from tests.support.hf import (
    PROMPTS,
    Generator,
    installed,
    new_model,
    said,
    steps,
    tiny_model,
    tiny_tokenizer,
    transformers,
)
from tests.support.user_layers import NewLayer, Params

cpu = on("cpu")
devices = on("cpu", "gpu")
FOURS = SamplingParams(logit_bias={4: 99})
IDS = torch.tensor(PROMPTS[:1])


def names(settings):
    return "+".join(settings) or "plain"


def poison(input_ids, scores):
    scores[0, [8, 30]], scores[1], scores[2] = math.nan, math.nan, -math.inf
    return scores


def is_served(model):
    with steps() as taken:
        model.generate(IDS, max_new_tokens=1)
    return bool(taken)


@pytest.fixture
def model(backend):
    """A model of the test's own."""
    return new_model("llama", backend)


@devices
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "eos_token_id": list(range(1, 20))},
        {"num_beams": 3, "num_return_sequences": 2},
        {"stop_strings": list("aeiouAEIOU")},
        {"sequence_bias": {(4,): math.inf}},
        {"logits_processor": [poison], "repetition_penalty": 1.5},
        {"custom_generate": hf.generate},
    ],
    ids=names,
)
def test_plain_generate_uses_the_decoder_and_gives_the_tokens_of_stock(backend, settings, caplog):
    generator = Generator(backend)
    if "stop_strings" in settings:
        settings = settings | {"tokenizer": tiny_tokenizer()}
    expected = generator.stock(**settings)
    with steps() as taken:
        assert generator.installed(**settings).tolist() == expected.tolist()
    assert len(taken) == expected.shape[1] - generator.width
    assert said(caplog) == []


@devices
def test_the_installed_generate_takes_params_seeds_and_layers(backend):
    generator = Generator(backend)
    for settings in [
        {"do_sample": True, "top_p": 0.9, "seed": [1, 2, 3]},
        {
            "params": [FOURS, SamplingParams(top_k=5), Params(shift=1)],
            "layers": [NewLayer],
            "seed": 4,
        },
    ]:
        assert generator.installed(**settings).tolist() == generator.ours(**settings).tolist()


@cpu
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"assistant_model": "gpt2"}, "assistant_model"),
        ({"assistant_model": "llama", "do_sample": True}, "assistant_model"),  # the model itself
        ({"num_beams": 2, "do_sample": True}, "do_sample with num_beams"),
        ({"num_beams": 2, "stop_strings": ["a"]}, "StopStringCriteria"),
        ({"num_beams": 2, "sequence_bias": {(4,): math.inf}}, "settings of this beam search"),
        ({"num_beams": 257}, "settings of this beam search"),
        ({"num_beams": 2, "logits_processor": [lambda ids, z: z * math.nan]}, "meets a NaN"),
        ({"max_new_tokens": 10**9, "eos_token_id": list(range(50))}, "allows 1000000005 tokens"),
    ],
    ids=lambda value: names(value) if isinstance(value, dict) else "",
)
def test_what_cannot_be_served_goes_to_stock_and_says_so_once(backend, settings, cause, caplog):
    generator = Generator(backend, prompts=[[5, 9, 7, 5, 9]])
    settings = {"max_new_tokens": 4, **settings}
    if "assistant_model" in settings:
        settings["assistant_model"] = tiny_model(settings["assistant_model"], backend)
    if "stop_strings" in settings:
        settings["tokenizer"] = tiny_tokenizer()

    def tokens():
        torch.manual_seed(3)
        return generator.stock(**settings).tolist()

    expected = tokens()
    with installed(generator.model):
        assert tokens() == tokens() == expected
        with pytest.raises(ValueError, match="cannot honour params with"):
            generator.stock(params=FOURS, **settings)
    [line] = said(caplog)
    assert cause in line
    assert "stock sampler" in line


@cpu
def test_a_seed_that_stock_would_ignore_is_refused_before_any_work(backend, model):
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model has run"))
    with pytest.raises(ValueError, match="cannot honour seed with prompt_lookup_num_tokens"):
        hf.install(model).generate(IDS, do_sample=True, prompt_lookup_num_tokens=2, seed=1)


@cpu
def test_token_healing_leaves_the_params_to_the_main_loop(backend):
    generator = Generator(backend)

    def heal_tokens(input_ids, tokenizer):
        """Calls `generate` on single rows, as the real one does for a larger vocabulary."""
        rows = [generator.model.generate(row[None, :-1], max_new_tokens=1) for row in input_ids]
        return torch.cat(rows)

    heal_tokens.__code__ = heal_tokens.__code__.replace(co_qualname="GenerationMixin.heal_tokens")
    generator.model.heal_tokens = heal_tokens
    try:
        expected = generator.stock(token_healing=True)[:, :5]
        output = generator.installed(token_healing=True, params=[FOURS] * 3, seed=[1, 2, 3])
    finally:
        del generator.model.heal_tokens
    assert output.tolist() == [row + [4] * 10 for row in expected.tolist()]


@cpu
def test_another_custom_generate_is_left_alone_and_gets_its_own_seed(backend, model, caplog):
    def recipe(model, input_ids, seed, **arguments):
        return seed, model._sample(input_ids, **arguments).tolist()

    expected = model.generate(IDS, max_new_tokens=3).tolist()
    with steps() as taken:
        output = hf.install(model).generate(IDS, max_new_tokens=3, custom_generate=recipe, seed=7)
    assert (output, taken) == ((7, expected), [])
    assert len(said(caplog)) == 1


class OwnLoop(transformers.LlamaForCausalLM):
    def _sample(self, input_ids, **arguments):
        return super()._sample(input_ids, **arguments)


class NoLoop(transformers.LlamaForCausalLM):
    def generate(self, input_ids, **arguments):
        return self(input_ids).logits.argmax(-1)


class OwnSeed(transformers.LlamaForCausalLM):
    def generate(self, input_ids, seed=None, **arguments):
        return seed, super().generate(input_ids, **arguments)


@cpu
@pytest.mark.parametrize(
    ("cls", "cause"), [(OwnLoop, "the loop of OwnLoop"), (NoLoop, "none of transformers' loops")]
)
def test_a_model_that_draws_by_itself_stays_as_it_is_and_says_so(model, cls, cause, caplog):
    model = cls(model.config).eval()
    expected = model.generate(IDS, max_new_tokens=3).tolist()
    assert hf.install(model).generate(IDS, max_new_tokens=3).tolist() == expected
    with pytest.raises(ValueError, match=f"cannot honour seed with .*{cause}"):
        model.generate(IDS, max_new_tokens=3, seed=1)
    [line] = said(caplog)
    assert cause in line


@cpu
def test_a_models_own_seed_argument_still_reaches_it(model):
    with installed(model):  # its base class is diverted too
        own = hf.install(OwnSeed(model.config))
        seed, output = own.generate(IDS, max_new_tokens=2, seed=5, params=FOURS)
    assert (seed, output[0, -2:].tolist()) == (5, [4, 4])


@cpu
def test_uninstall_undoes_it_and_other_models_are_never_touched(model):
    cls = type("Fresh", (OwnSeed,), {"init_continuous_batching": lambda self: None})
    model, other = cls(model.config), cls(model.config)
    before = dict(vars(cls)), set(vars(model)), inspect.signature(model.generate)
    assert hf.install(hf.install(model)) is model
    assert (is_served(model), is_served(other)) == (True, False)
    assert inspect.signature(model.generate) == before[2]
    hf.uninstall(hf.install(other))
    assert is_served(model)
    assert hf.uninstall(hf.uninstall(model)) is model
    assert (dict(vars(cls)), set(vars(model))) == before[:2]
    with pytest.raises(ValueError, match=r"not used by the model: \['params'\]"):
        model.generate(IDS, params=FOURS)


def test_install_refuses_what_cannot_generate():
    with pytest.raises(TypeError, match="a transformers model that can generate, not a Linear"):
        hf.install(torch.nn.Linear(1, 1))


@cpu
def test_copies_and_pickles_are_installed_and_independent(model):
    hf.install(model).generate(IDS, max_new_tokens=1)
    stored, deep, shallow = pickle.dumps(model), copy.deepcopy(model), copy.copy(model)
    hf.uninstall(model)
    assert (is_served(model), is_served(deep), is_served(shallow)) == (False, True, True)
    hf.uninstall(deep)
    hf.uninstall(shallow)
    loaded = pickle.loads(stored)  # with the class as in a new process
    assert loaded.generate(IDS, params=FOURS, max_new_tokens=1)[0, -1] == 4


@cpu
def test_saving_writes_the_same_files(model, tmp_path):
    model.save_pretrained(tmp_path / "stock")
    hf.install(model).generate(IDS, max_new_tokens=1, seed=1)
    model.save_pretrained(tmp_path / "ours")
    stock, ours = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("stock", "ours")
    )
    assert ours == stock


@cpu
def test_a_dropped_model_is_freed_at_once(backend):
    model = hf.install(new_model("llama", backend))
    gc.disable()
    try:
        model.generate(IDS, max_new_tokens=2, do_sample=True, seed=1)
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


class Adapter(torch.nn.Module):
    """Wraps a model as PEFT does."""

    def __init__(self, model):
        super().__init__()
        self.base_model = model

    def generate(self, *args, **kwargs):
        return self.base_model.generate(*args, **kwargs)


@cpu
@pytest.mark.parametrize("wrap", [Adapter, functools.partial(torch.compile, backend="eager")])
def test_a_model_may_be_wrapped_before_or_after(model, wrap):
    for wrapped in (wrap(hf.install(copy.deepcopy(model))), hf.install(wrap(model))):
        assert wrapped.generate(IDS, params=FOURS, max_new_tokens=1)[0, -1] == 4
        assert not is_served(hf.uninstall(wrapped))


@cpu
def test_a_method_that_another_class_has_borrowed_still_works(backend, model):
    class Borrower(transformers.GPT2LMHeadModel):
        generate = type(hf.install(model)).generate

    other = Borrower(tiny_model("gpt2", backend).config).eval()
    assert other.generate(IDS, max_new_tokens=1).shape == (1, 6)


@cpu
def test_a_generate_that_others_have_wrapped_stays_wrapped(model):
    calls, stock = [], model.generate
    theirs = model.generate = lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs)
    assert hf.install(model).generate(IDS, params=FOURS, max_new_tokens=1)[0, -1] == 4
    assert (hf.uninstall(model).generate, calls) == (theirs, [1])

    ours = hf.install(model).generate
    model.generate = lambda *args, **kwargs: ours(*args, **kwargs)
    assert is_served(model)
    assert not is_served(hf.uninstall(model))


@devices
def test_calls_may_alternate_with_inference_mode(backend, model):
    ids, settings = IDS.to(backend.device), {"max_new_tokens": 3, "do_sample": True, "seed": 1}
    with torch.inference_mode():
        first = hf.install(model).generate(ids, **settings)
    assert model.generate(ids, **settings).tolist() == first.tolist()


@cpu
def test_threads_keep_their_own_arguments(model):
    def draw(seed):
        return model.generate(IDS, max_new_tokens=4, do_sample=True, seed=seed).tolist()

    hf.install(model)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(draw, range(6))) == list(map(draw, range(6)))


@pytest.mark.gpu
@on("gpu")
def test_a_compiled_model_with_a_static_cache_gives_the_tokens_of_stock(backend):
    generator = Generator(backend)
    settings = {"cache_implementation": "static", "eos_token_id": list(range(1, 25))}
    settings |= {"compile_config": transformers.CompileConfig(backend="eager", mode=None)}
    assert generator.installed(**settings).tolist() == generator.stock(**settings).tolist()


@cpu
@pytest.mark.parametrize("way", ["install", "custom_generate"])
def test_a_pipelines_defaults_give_way_to_params_but_its_users_arguments_do_not(
    model, way, monkeypatch
):
    defaults = transformers.TextGenerationPipeline._default_generation_config
    monkeypatch.setattr(defaults, "max_new_tokens", 5)
    pipeline = transformers.pipeline(
        "text-generation", model=model, tokenizer=tiny_tokenizer(), device="cpu"
    )
    if way == "install":
        hf.install(model)
    else:
        pipeline = functools.partial(pipeline, custom_generate=hf.generate)
    longer = FOURS.model_copy(update={"max_tokens": 25})  # than the pipeline's default
    assert pipeline("Hi", params=longer) == [{"generated_text": "Hi" + "b" * 25}]
    first, again, other = (pipeline("Hi", seed=seed, max_new_tokens=6) for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(ValueError, match="params takes the place of temperature"):
        pipeline("Hi", params=FOURS, temperature=0.7)
    assert pipeline("Hi", params=longer, max_new_tokens=3) == [{"generated_text": "Hibbb"}]


@cpu
def test_a_pipelines_default_beams_give_way_to_params(model, monkeypatch):
    defaults = transformers.TextGenerationPipeline._default_generation_config
    monkeypatch.setattr(defaults, "num_beams", 3)  # as the pipeline for speech has them
    pipeline = transformers.pipeline(
        "text-generation", model=hf.install(model), tokenizer=tiny_tokenizer(), device="cpu"
    )
    assert pipeline("Hi", params=FOURS, max_new_tokens=2) == [{"generated_text": "Hibb"}]
    with pytest.raises(ValueError, match=r"cannot honour params with .*num_beams"):
        pipeline("Hi", params=FOURS, max_new_tokens=2, num_beams=3)
