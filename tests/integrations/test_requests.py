"""Parameters from OpenAI requests, transformers' configs, TensorRT-LLM's fields and JSON."""

import json
import math

import pydantic
import pytest
import torch
import transformers

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams

from_openai = SamplingParams.from_openai
from_config = SamplingParams.from_generation_config
server_defaults = SamplingParams.server_defaults
from_trtllm = SamplingParams.from_trtllm


def probs_of(params, logits, prompt):
    decoder = DynamicDecodeLayer(1, len(logits), device="cpu")
    decoder.setup([0], params, prompts=[prompt])
    return decoder.forward(logits[None], [0], return_probs=True).probs[0]


CHAT = {
    "model": "any",
    "messages": [{"role": "user", "content": "Hi"}],
    "stream": True,
    "stop": ["\n"],
    "n": 2,
    "tools": None,
    "temperature": 0.7,
    "top_p": None,
    "seed": -5,
    "logit_bias": {"50256": -100, "7": 1.5},
    "max_tokens": 10,
    "max_completion_tokens": 20,
    "logprobs": True,
    "top_logprobs": 3,
}


@pytest.mark.parametrize("body", [CHAT, json.dumps(CHAT), json.dumps(CHAT).encode()])
def test_chat_request(body):
    assert from_openai(body) == SamplingParams(
        temperature=0.7, seed=-5, logit_bias={50256: -100, 7: 1.5}, max_tokens=20, logprobs=3
    )


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({}, {}),
        ({"logprobs": 0, "max_tokens": 16}, {"logprobs": 0, "max_tokens": 16}),
        ({"logprobs": 1}, {"logprobs": 1}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"top_logprobs": 2}, {"logprobs": 2}),
        ({"seed": -1, "max_tokens": -1, "logit_bias": {}, "bad_words": []}, {}),
        ({"seed": 0}, {"seed": 0}),
        ({"logit_bias": {"3": False, "4": 0}}, {"logit_bias": {3: -math.inf, 4: 0}}),
        ({"top_p": 0, "top_k": 40}, {"top_p": 0, "top_k": 1}),
        (
            {"top_k": -1, "min_p": 0.1, "min_tokens": 2},
            {"top_k": -1, "min_p": 0.1, "min_tokens": 2},
        ),
        ({"allowed_token_ids": [1, 2]}, {"allowed_ids": [1, 2]}),
        ({"use_beam_search": True, "n": 3}, {"beam_width": 3, "n_best": 3}),
    ],
)
def test_openai_field(body, fields):
    assert from_openai(body) == SamplingParams(**fields)


def test_openai_defaults_fill_what_the_request_leaves_out():
    class Body(pydantic.BaseModel):
        temperature: float = 1.0
        top_k: int | None = None

    defaults = SamplingParams(temperature=0.6, top_k=20, end_ids=[2])
    assert from_openai({"temperature": None}, defaults) == defaults
    assert from_openai(Body(top_k=5), defaults) == defaults.model_copy(update={"top_k": 5})
    assert from_openai({"stop_token_ids": [9, 2]}, defaults).end_ids == (2, 9)
    assert from_openai({"stop_token_ids": [9], "ignore_eos": True}, defaults).end_ids == (9,)


def test_with_ignore_eos_the_end_id_is_masked_until_min_tokens_and_then_ends_nothing():
    body = {"ignore_eos": True, "min_tokens": 2, "temperature": 0}
    decoder = DynamicDecodeLayer(1, 3, device="cpu")
    decoder.setup([0], from_openai(body, SamplingParams(end_ids=2)))
    steps = [decoder.forward(torch.tensor([[0.0, 1, 2]]), [0]) for _ in range(4)]
    assert decoder.output_ids(0) == [1, 1, 2, 2]
    assert steps[-1].finish_reasons.tolist() == [FinishReason.NONE]


@pytest.mark.parametrize(
    "body",
    [{"echo": True, "max_tokens": 0}, {"sampling_params": {"max_new_tokens": 0}}, {"n_predict": 0}],
)
def test_a_request_that_only_reads_its_prompt_generates_nothing(body):
    decoder = DynamicDecodeLayer(1, 3, device="cpu")
    decoder.setup([0], from_openai(body | {"logprobs": 1}), prompts=[[1]])
    step = decoder.forward(torch.zeros(1, 3), [0])
    assert (decoder.output_ids(0), step.finish_reasons.tolist()) == ([], [FinishReason.LENGTH])


def test_openai_bad_words_are_banned_with_and_without_a_space():
    class Bytes:
        def encode(self, text, add_special_tokens):
            return [1] * add_special_tokens + list(text.encode())

    params = from_openai({"bad_words": ["ab"]}, tokenizer=Bytes())
    assert params.bad_words == ((97, 98), (32, 97, 98))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"max_completion_tokens": "many"}, "max_completion_tokens"),
        ({"logit_bias": {"hello": 1}}, "logit_bias.hello"),
        ({"logprobs": False, "top_logprobs": 2}, "needs logprobs"),
        ({"seed": 2**64}, "seed"),
        ({"bad_words": ["x"]}, "tokenizer"),
        ({"bad_words": "x"}, "bad_words must be a list"),
        ({"logit_bias": {"1": True}}, "a number or false"),
        ({"logit_bias": [1, 2]}, "logit_bias"),
        ({"use_beam_search": True, "temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "unless echo"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"options": {"repeat_penalty": "1,1"}}, "repeat_penalty"),
        ({"sampling_params": [{"top_k": 1}, {"top_k": 2}]}, "sampling_params must be one object"),
        ({"dry_multiplier": 1, "dry_allowed_length": 0}, "dry_allowed_length"),
        ({"thinking_token_budget": 5}, "thinking_start"),
        ('{"temperature": ', "not valid JSON"),
        ("[]", "JSON object"),
    ],
)
def test_bad_request_names_the_cause(body, cause):
    with pytest.raises(ValueError, match=cause):
        from_openai(body)


CONFIG = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [1, 8]}
PARAMS = SamplingParams(temperature=0.6, top_k=50, top_p=0.9, min_p_last=True, end_ids=[1, 8])


def test_config_from_every_kind_of_source(tmp_path):
    config = transformers.GenerationConfig(**CONFIG, pad_token_id=0)
    config.save_pretrained(tmp_path)
    for source in (CONFIG, config, tmp_path, str(tmp_path / "generation_config.json")):
        assert from_config(source) == PARAMS
        assert server_defaults(source) == SamplingParams(temperature=0.6, top_p=0.9, end_ids=[1, 8])


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        ({"bos_token_id": 1, "eos_token_id": 2}, {"end_ids": 2}),
        (
            {"temperature": 0.9, "top_p": 0.6, "max_length": 4096},
            {"temperature": 0.9, "top_p": 0.6},
        ),
        ({"do_sample": True, "min_p": 0.1}, {"min_p": 0.1}),
        ({"do_sample": False, "top_p": 0.8}, {"temperature": 0, "top_p": 0.8}),
        ({"max_new_tokens": 9, "presence_penalty": 1}, {"max_tokens": 9, "presence_penalty": 1}),
        ({"num_beams": 4, "length_penalty": 2}, {"beam_width": 4, "length_penalty": 2}),
    ],
)
def test_a_servers_defaults_are_only_what_the_config_says(config, fields):
    assert from_openai({}, server_defaults(config)) == SamplingParams(**fields)


def test_a_server_may_override_or_drop_what_the_config_says():
    config = {"do_sample": False, "repeat_penalty": 2, "guidance_scale": 2}
    with pytest.raises(ValueError, match="pass guidance_scale=None"):
        server_defaults(config)
    dropped = dict.fromkeys(["do_sample", "repetition_penalty", "guidance_scale"])
    assert server_defaults(config, **dropped, top_k=5) == SamplingParams(top_k=5)


@pytest.mark.parametrize("read", [from_config, server_defaults])
@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"bad_words": ["x"]}, "bad_words"),
        ({"thinking_budget": 0}, "thinking_budget"),
        ({"max_tokens": 5, "max_new_tokens": 9}, "max_new_tokens is used"),
    ],
)
def test_what_a_config_sets_in_vain_is_named(read, config, name):
    with pytest.warns(UserWarning, match=name):
        read(config)


@pytest.mark.filterwarnings("error")
def test_renormalising_without_beams_changes_nothing():
    assert from_config(CONFIG | {"renormalize_logits": True}) == PARAMS


def test_the_other_keys_of_a_models_own_config_are_not_settings():
    config = {"model_type": "any", "seed": 42, "logit_bias": -10.0, "eos_token_id": 2}
    assert server_defaults(config) == SamplingParams(end_ids=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_saved_on_windows(tmp_path, encoding):
    text = json.dumps(CONFIG, indent=2).replace("\n", "\r\n")
    (tmp_path / "generation_config.json").write_bytes(text.encode(encoding))
    assert from_config(tmp_path) == PARAMS


def test_folder_without_a_generation_config_uses_the_model_config(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"eos_token_id": null, "text_config": {"eos_token_id": 4}}'
    )
    assert from_config(tmp_path) == SamplingParams(temperature=0, end_ids=4)


@pytest.mark.parametrize(
    ("config", "arguments", "fields"),
    [
        ({"temperature": 0.7, "top_k": 5}, {}, {"temperature": 0, "top_k": 0}),
        ({"do_sample": True, "top_k": None}, {}, {"top_k": 50}),
        ({"do_sample": True}, {"top_k": None}, {"top_k": 0}),
        ({"do_sample": True, "top_p": 0}, {}, {"top_k": 1}),
        ({"max_length": 30, "min_length": 12}, {"prompt_length": 10}, {"max_tokens": 20}),
        ({"min_length": 12}, {"prompt_length": 10}, {"min_tokens": 2, "max_tokens": None}),
        ({"max_length": 30}, {"max_new_tokens": 99}, {"max_tokens": 99}),
        ({"eos_token_id": 0, "bad_words_ids": [[0], [0, 1]]}, {}, {"bad_words": ((0, 1),)}),
        ({"sequence_bias": {(3,): 2.0}}, {}, {"logit_bias": {3: 2.0}}),
        ({"num_beams": 4, "num_return_sequences": 2}, {}, {"beam_width": 4, "n_best": 2}),
        ({"presence_penalty": 1.5}, {}, {"presence_penalty": 1.5}),
        ({"do_sample": True, "xtc_probability": 0.5}, {}, {"xtc_probability": 0.5}),
        ({"repeat_penalty": 1.1, "num_predict": 9}, {"max_new_tokens": 5}, {"max_tokens": 5}),
        ({"repeat_penalty": 1.1}, {}, {"repetition_penalty": 1.1}),
        ({"forced_eos_token_id": 2}, {"forced_eos_token_id": None}, {"temperature": 0}),
    ],
)
def test_config_setting(config, arguments, fields):
    params = from_config(config, **arguments)
    assert {name: getattr(params, name) for name in fields} == fields


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 1.5},
        {"top_k": 0, "sequence_bias": [[[5], 3.0]], "suppress_tokens": [6], "min_new_tokens": 1},
        {"top_h": 0.6, "temperature": 1.3, "top_p": 0.9, "begin_suppress_tokens": list(range(60))},
        {"sequence_bias": [[[88, 89, 5], 3.0], [[89, 5], 1.0], [[88, 6], 9.0]]},
        {"forced_eos_token_id": [2, 7], "min_new_tokens": 1},
    ],
)
def test_config_gives_the_distribution_of_generate(settings):
    torch.manual_seed(0)
    shape = {"vocab_size": 200, "n_embd": 16, "n_layer": 1, "n_head": 1, "initializer_range": 0.3}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **ids)).eval()
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    config = transformers.GenerationConfig(
        do_sample=True, max_new_tokens=1, **ids, **outputs, **settings
    )
    params, prompt = from_config(config), list(range(10, 90))
    theirs = model.generate(torch.tensor([prompt]), generation_config=config)
    ours = probs_of(params, theirs.logits[0][0], prompt)
    torch.testing.assert_close(ours, theirs.scores[0][0].softmax(0))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"top_k": 5,\n}', r"generation_config.json is not valid JSON: .* line \d"),
        ("", "not valid JSON"),
        ("[1]", "must hold a JSON object"),
        ('{"temperature": "0,7"}', "generation_config.json sets temperature='0,7'"),
        ('{"do_sample": true, "top_p": 90}', "top_p"),
        ('{"max_new_tokens": 0}', "max_new_tokens"),
        ('{"text_config": [1]}', "text_config must be one object"),
        ('{"guidance_scale": 3}', "pass guidance_scale=None"),
        ('{"sequence_bias": [[[], 1.0]]}', "sequence_bias"),
        ('{"do_sample": true, "num_beams": 2}', "num_beams=2"),
    ],
)
def test_broken_config_names_the_cause(tmp_path, text, cause):
    (tmp_path / "generation_config.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        from_config(tmp_path)


def test_missing_config_is_named(tmp_path):
    with pytest.raises(ValueError, match="holds neither"):
        from_config(tmp_path)
    with pytest.raises(ValueError, match="absent is not a file or a folder"):
        from_config(tmp_path / "absent")


def trtllm_probs(logits, prompt, k, p, temperature, repetition, presence, frequency):
    """TensorRT-LLM's order: temperature, penalties over the prompt, top-k, clipped top-p."""
    counts = torch.bincount(torch.tensor(prompt), minlength=len(logits))
    z = logits.double() / temperature
    fined = torch.where(z < 0, z * repetition, z / repetition) - presence - frequency * counts
    ranked, ids = torch.where(counts > 0, fined, z).sort(descending=True)
    k, p = (k or (len(logits) if p else 1)), (p or 1)
    reached = ranked[:k].softmax(0).cumsum(0).clamp(max=p) / p
    return torch.zeros_like(z).scatter(0, ids[:k], reached.diff(prepend=z.new_zeros(1))).float()


def test_trtllm_fields_give_its_distribution():
    logits = torch.randn(40, generator=torch.Generator().manual_seed(0))
    prompt = logits.topk(4).indices[[0, 0, 1, 3]].tolist()
    ks, ps, temperatures = [0, 4, 0, 4], [0, 0, 0.5, 0.5], [1, 0.5, 2, 0.7]
    batch = from_trtllm(
        runtime_top_k=torch.tensor(ks),
        runtime_top_p=ps,
        temperature=temperatures,
        repetition_penalty=1.1,
        presence_penalty=[0.3],
        frequency_penalty=0.2,
    )
    for params, k, p, temperature in zip(batch, ks, ps, temperatures, strict=True):
        expected = trtllm_probs(logits, prompt, k, p, temperature, 1.1, 0.3, 0.2)
        torch.testing.assert_close(probs_of(params, logits, prompt), expected)


def test_trtllm_decays_without_top_k_and_normalises_with_it():
    with_k, without = from_trtllm(
        defaults=SamplingParams(end_ids=2, logprobs=0),
        runtime_top_k=[4, 0],
        runtime_top_p=0.8,
        top_p_decay=0.3,
        top_p_min=0.5,
        top_p_reset_ids=7,
        normalize_log_probs=True,
        random_seed=[1, 2],
        min_length=3,
    )
    assert (with_k.top_p_decay, with_k.logprobs_mode, with_k.seed) == (1, "sampled", 1)
    assert (without.top_p_decay, without.top_p_min, without.top_p_reset_id) == (0.3, 0.5, 7)
    assert (without.logprobs_mode, without.min_tokens, without.end_ids) == ("processed", 3, (2,))


def test_trtllm_lengths():
    assert len(from_trtllm()) == 1
    assert [params.top_k for params in from_trtllm(3, runtime_top_k=[2], temperature=[])] == [2] * 3
    with pytest.raises(ValueError, match="temperature has 2 values; it needs 1, or 3"):
        from_trtllm(runtime_top_k=[1, 2, 3], temperature=[1, 2])


@pytest.mark.parametrize(
    ("call", "right"),
    [
        (lambda: SamplingParams(temprature=1), "temperature"),
        (lambda: SamplingParams.model_validate_json('{"topk": 1}'), "top_k"),
        (lambda: from_config({}, max_new_token=1), "max_new_tokens"),
        (lambda: from_trtllm(runtime_topk=1), "runtime_top_k"),
    ],
)
def test_misspelt_field_suggests_the_right_one(call, right):
    with pytest.raises(ValueError, match=f"did you mean '{right}'"):
        call()


def test_parameters_round_trip_through_strict_json():
    params = SamplingParams(
        logit_bias={3: -math.inf, 4: 0.1},
        embedding_bias=[0.5, -math.inf],
        bad_words=[[1, 2]],
        allowed_ids=[1],
        seed=2**64 - 1,
        early_stopping="never",
    )
    text = params.model_dump_json()
    data = json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
    assert SamplingParams.model_validate_json(text) == params
    assert SamplingParams(**data) == params
    assert SamplingParams(**json.loads(json.dumps(params.model_dump()))) == params
