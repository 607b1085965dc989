"""`decoding.hf.generate` without beams returns what stock `generate` returns."""

import concurrent.futures
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams, hf
from tests.support.backends import alone, on
from tests.support.checked import assert_follows, label
from tests.support.hf import END, PAD, PROMPTS, REAL_MODELS, VOCAB, Generator, transformers
from tests.support.user_layers import NewLayer, Params

cpu = on("cpu")
devices = on("cpu", "gpu")
DICT = {"return_dict_in_generate": True, "output_scores": True}


def shift(input_ids, scores):
    """A caller's processor that does not commute with the repetition penalty."""
    return scores - 3


@devices
@pytest.mark.parametrize("family", ["gpt2", "llama", "bart"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 3.0, "sequence_bias": {(PAD,): 5.0}},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1, "sequence_bias": {(PAD,): 9.0}},
        {"bad_words_ids": [[END], *([t] for t in range(30, 50)), *([t, t] for t in range(30))]},
        {"eos_token_id": list(range(1, 25))},
        {"eos_token_id": list(range(1, 50)), "min_new_tokens": 4},
        {"eos_token_id": list(range(1, 50)), "min_length": 8},
        {"eos_token_id": 50256, "min_new_tokens": 2},
        {"max_new_tokens": None, "max_length": 9},
        {"max_new_tokens": 1},
        {"suppress_tokens": list(range(20, 60)), "repetition_penalty": 1.3},
        {"sequence_bias": [[[12, 4], 50.0]], "repetition_penalty": 1.3},
        {"forced_eos_token_id": 3, "begin_suppress_tokens": list(range(40))},
        {"forced_bos_token_id": 9, "forced_eos_token_id": [3, 2], "no_repeat_ngram_size": 1},
        {"forced_bos_token_id": 9, "begin_suppress_tokens": list(range(10, 50))},
        {"forced_eos_token_id": 45, "begin_suppress_tokens": list(range(40))},
        {"exponential_decay_length_penalty": (2, 3.0), "repetition_penalty": 2.0},
        {"logits_processor": [shift], "repetition_penalty": 2.0},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 3, len(ids) + 10]},
        {"use_cache": False},
        {"do_sample": True, "top_k": 1, "temperature": 0.7, "repetition_penalty": 1.5},
    ],
    ids=lambda settings: "+".join(settings) or "plain",
)
def test_greedy_equals_stock(backend, family, settings):
    Generator(backend, family).assert_same(**settings)


@on("emulated")
def test_the_kernels_equal_stock(backend):
    Generator(backend).assert_same(repetition_penalty=2.0, eos_token_id=list(range(1, 25)))


@pytest.mark.model
@devices
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models_write_the_same_text(backend, name):
    generator = Generator.real(backend, name)
    ends = generator.tokenizer.convert_tokens_to_ids([".", generator.tokenizer.eos_token])
    plain = generator.assert_same(max_new_tokens=16)
    penalised = generator.assert_same(max_new_tokens=16, repetition_penalty=1.3, eos_token_id=ends)
    assert plain.tolist() != penalised.tolist()

    stop = transformers.StopStringCriteria(generator.tokenizer, ["e"])
    assert (
        generator.assert_same(max_new_tokens=16, stopping_criteria=[stop]).tolist()
        != plain.tolist()
    )

    settings = {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.2}
    settings["max_new_tokens"] = 1  # only the first scores are comparable
    ours, stock = (f(**settings, **DICT).scores[0] for f in (generator.ours, generator.stock))
    torch.testing.assert_close(ours, stock)


@devices
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.8},
        {"top_k": 0, "temperature": 2.0, "min_p": 0.3, "top_p": 0.8},
        {"typical_p": 0.6, "epsilon_cutoff": 0.02},
        {"eta_cutoff": 0.1, "renormalize_logits": True},
        {"top_h": 0.6, "temperature": 1.5, "top_k": 6},
        {"logits_processor": [shift], "repetition_penalty": 2.0, "temperature": 2.0},
    ],
    ids=lambda settings: "+".join(settings) or "plain",
)
def test_first_tokens_follow_the_distribution_of_stock(backend, settings):
    generator = Generator(backend, prompts=PROMPTS[:1])
    settings = {"do_sample": True, "max_new_tokens": 1, **DICT, **settings}
    expected = generator.stock(**settings).scores[0][0]
    ours = generator.ours(num_return_sequences=2000, seed=1, **settings)
    torch.testing.assert_close(ours.scores[0][0], expected, atol=1e-4, rtol=1e-4)
    tokens = ours.sequences[:, -1]
    assert expected[tokens].isfinite().all()
    assert_follows(tokens.cpu().numpy(), expected.double().softmax(0).cpu().numpy())


@devices
def test_a_tie_at_the_cut_keeps_exactly_k_and_the_scores_show_it(backend):
    flat = [lambda ids, scores: torch.zeros_like(scores)]
    output = Generator(backend).ours(do_sample=True, top_k=3, logits_processor=flat, **DICT)
    assert output.scores[0].isfinite().nonzero()[:, 1].tolist() == [0, 1, 2] * 3
    assert not torch.stack(output.scores).softmax(-1).isnan().any()


@devices
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_the_dict_form_equals_stock(backend, family):
    generator = Generator(backend, family)
    settings = {"repetition_penalty": 1.4, "eos_token_id": list(range(1, 25)), **DICT}
    settings |= {"output_logits": True, "output_hidden_states": True}
    ours, stock = generator.ours(**settings), generator.stock(**settings)
    assert (type(ours), list(ours)) == (type(stock), list(stock))
    for name in set(stock) - {"cache", "past_key_values"}:
        torch.testing.assert_close(ours[name], stock[name])


@devices
def test_embeddings_a_static_cache_and_a_continued_cache_work(backend):
    generator = Generator(backend, prompts=PROMPTS[:1])
    embeddings = generator.model.get_input_embeddings()(generator.defaults["input_ids"])
    generator.assert_same(input_ids=None, inputs_embeds=embeddings, repetition_penalty=2.0)
    generator.assert_same(cache_implementation="static", disable_compile=True)
    first = generator.ours(max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True)
    rest = {name: first[name] for name in first if name != "sequences"}
    second = generator.ours(input_ids=first.sequences, attention_mask=None, **rest)
    assert second.tolist() == generator.stock(max_new_tokens=14, min_new_tokens=4).tolist()


@devices
def test_the_callers_criteria_stop_their_rows_and_see_the_scores(backend):
    def third_of_first_row(input_ids, scores):
        return (torch.arange(3, device=input_ids.device) == 0) & (len(scores) == 3)

    generator = Generator(backend)
    settings = {"stopping_criteria": [third_of_first_row], "min_new_tokens": 10, **DICT}
    ours = generator.ours(**settings).sequences.tolist()
    assert ours == generator.stock(**settings).sequences.tolist()
    assert ours[0][8:] == [PAD] * 7


@cpu
def test_the_callers_processors_and_criteria_take_the_place_of_the_configs(backend):
    generator = Generator(backend)
    penalty = transformers.RepetitionPenaltyLogitsProcessor(0.3)
    generator.assert_same(repetition_penalty=3.0, logits_processor=[penalty])
    ends = transformers.EosTokenCriteria(list(range(40, 60)))
    generator.assert_same(stopping_criteria=[ends], eos_token_id=list(range(1, 40)))
    generator.assert_same(stopping_criteria=[transformers.MaxLengthCriteria(20)])


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@devices
def test_a_streamer_hears_what_it_hears_from_stock(backend):
    generator, ours, stock = Generator(backend), Recorder(), Recorder()
    generator.ours(streamer=ours, eos_token_id=list(range(1, 25)))
    generator.stock(streamer=stock, eos_token_id=list(range(1, 25)))
    assert ours == stock
    assert len(ours) > 3


@alone
def test_a_prompts_params_and_seed_give_the_same_tokens_in_any_batch(backend):
    params = [
        SamplingParams(top_k=9, seed=3, min_tokens=10),
        SamplingParams(seed=4, min_tokens=10, repetition_penalty=3, logit_bias={PAD: 4}),
        SamplingParams(temperature=0, max_tokens=2),
    ]
    together = Generator(backend).new(params=params)
    for prompt, each, tokens in zip(PROMPTS, params, together, strict=True):
        [by_itself] = Generator(backend, prompts=[[t for t in prompt if t]]).new(params=each)
        assert tokens == by_itself + [PAD] * (10 - len(by_itself))
    assert together[2][:2] == Generator(backend).stock()[2, 5:7].tolist()


@devices
@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 7},
        {"seed": [7, 8]},
        {"params": SamplingParams(seed=7)},
        {"params": [SamplingParams(top_k=40), SamplingParams()], "seed": 7},
        {"params": SamplingParams(), "seed": torch.tensor([7, 8])},
    ],
    ids=label,
)
def test_seeds_repeat_and_give_each_sequence_its_own_stream(backend, settings):
    generator = Generator(backend, prompts=[PROMPTS[0]] * 2)
    settings = {"do_sample": True, "num_return_sequences": 3, "min_new_tokens": 10, **settings}
    first = generator.new(**settings)
    assert first == generator.new(**settings)
    assert len(set(map(tuple, first))) == 6


@cpu
def test_torchs_seed_decides_unseeded_draws_and_greedy_search_leaves_it_alone(backend):
    generator = Generator(backend)
    torch.manual_seed(5)
    first, second = generator.new(do_sample=True), generator.new(do_sample=True)
    torch.manual_seed(5)
    generator.new()
    assert generator.new(do_sample=True) == first != second


@devices
def test_params_set_lengths_sizes_and_layers(backend):
    generator, never_ends = Generator(backend), {END: -math.inf}
    params = [
        SamplingParams(max_tokens=30, logit_bias={4: 99}),
        SamplingParams(embedding_bias=[99.0 * (token == 6) for token in range(VOCAB)]),
        Params(shift=1, temperature=0, logit_bias=never_ends, stop_words=[[5, 5]]),
    ]
    flat = [lambda ids, scores: torch.zeros_like(scores)]
    tokens = generator.new(
        params=params, layers=[NewLayer], max_new_tokens=None, logits_processor=flat
    )
    assert tokens == [[4] * 30, [6] * 20 + [PAD] * 10, [5, 5] + [PAD] * 28]
    assert generator.new(params=params[0], max_new_tokens=3) == [[4] * 3] * 3


@cpu
def test_with_params_the_scores_are_the_log_probs_of_the_draw(backend):
    output = Generator(backend).ours(params=SamplingParams(top_k=2), output_logits=True, **DICT)
    best = output.logits[0].topk(2)
    torch.testing.assert_close(output.scores[0].gather(1, best.indices), best.values.log_softmax(1))


@cpu
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt_lookup_num_tokens": 3}, "cannot honour prompt_lookup_num_tokens"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "cannot honour penalty_alpha"),
        ({"dola_layers": "high"}, "cannot honour dola_layers"),
        ({"num_beams": 2, "do_sample": True}, "cannot honour do_sample with num_beams"),
        ({"num_beams": 2, "num_beam_groups": 2, "diversity_penalty": 1.0}, "num_beam_groups"),
        ({"params": [SamplingParams()]}, "params has 1 entries for 3 prompts"),
        ({"params": {"top_k": 3}}, "params must hold SamplingParams, not dict"),
        ({"params": SamplingParams(), "do_sample": True, "top_p": 0.5}, "the place of top_p"),
        ({"params": SamplingParams(), "do_sample": False}, "the place of do_sample=False"),
        ({"params": SamplingParams(logprobs=1)}, "params.logprobs"),
        ({"params": SamplingParams(max_tokens=0)}, "params.max_tokens=0"),
        ({"params": SamplingParams(beam_width=2)}, "params.beam_width"),
        ({"params": SamplingParams(logit_bias={VOCAB: 1})}, "logit_bias holds the token id 61"),
        ({"params": SamplingParams(seed=1), "seed": 2}, "either seed, or params with seeds"),
        ({"seed": [1, 2]}, "seed has 2 entries for 3 prompts"),
        ({"layers": NewLayer}, "layers must be a list of classes"),
        ({"max_new_tokens": 10**9}, "max_new_tokens or max_length allows 1000000005 tokens"),
        ({"seed": 2**64}, "seed must hold integers"),
    ],
)
def test_what_cannot_be_honoured_is_named(backend, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Generator(backend).ours(**settings)


@cpu
def test_an_assistant_and_a_direct_call_are_refused(backend):
    generator = Generator(backend)
    with pytest.raises(ValueError, match="cannot honour assistant_model"):
        generator.ours(assistant_model=generator.model)
    with pytest.raises(TypeError, match=r"model.generate\(..., custom_generate="):
        hf.generate(generator.model, torch.tensor(PROMPTS))


@devices
def test_a_nan_is_an_error_that_names_its_row_and_cause_and_spoils_no_later_call(backend):
    def poison(input_ids, scores):
        scores[0], scores[1, 8] = -math.inf, math.nan
        return scores

    generator = Generator(backend)
    causes = r"sequences \[0\]: no token is left.*; for the sequences \[1\]: its logits hold a NaN$"
    with pytest.raises(RuntimeError, match=causes):
        generator.ours(logits_processor=[poison])
    generator.assert_same()


@cpu
def test_calls_reuse_a_decoder_but_threads_do_not_share_it(backend, monkeypatch):
    generator, built = Generator(backend), []
    expected = [generator.new(do_sample=True, seed=seed) for seed in range(6)]
    build = DynamicDecodeLayer.__init__
    monkeypatch.setattr(
        DynamicDecodeLayer, "__init__", lambda *a, **k: built.append(1) or build(*a, **k)
    )
    Generator(backend, prompts=PROMPTS[:1]).ours(max_new_tokens=3)
    assert not built
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda s: generator.new(do_sample=True, seed=s), range(6))) == expected


def test_importing_the_integration_does_not_import_transformers():
    code = "import sys, decoding.hf; sys.exit('transformers' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
    )


@on("cpu")
@pytest.mark.parametrize(
    ("own", "arguments", "length"),
    [
        ({"forced_eos_token_id": 7}, {"max_new_tokens": 3}, 3),
        ({"max_tokens": 3}, {"forced_eos_token_id": 7}, 3),
        ({"max_tokens": 9}, {"forced_eos_token_id": 7, "max_new_tokens": 4}, 4),
        ({"max_tokens": 30}, {"forced_eos_token_id": 7, "max_new_tokens": None}, 30),
    ],
)
def test_a_forced_end_comes_at_the_limit_that_holds(backend, own, arguments, length):
    params = SamplingParams(allowed_ids=[5], **own)
    assert Generator(backend).new(params=params, **arguments) == [[5] * (length - 1) + [7]] * 3
