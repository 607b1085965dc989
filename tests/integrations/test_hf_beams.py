"""`decoding.hf.generate` with `num_beams` returns what stock `generate` returns."""

import math
from unittest import mock

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import on
from tests.support.hf import PAD, REAL_MODELS, Generator, transformers

devices = on("cpu", "gpu")
ENDS = list(range(1, 9))
DICT = {"return_dict_in_generate": True, "output_scores": True}


@devices
@pytest.mark.parametrize("family", ["gpt2", "bart"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_return_sequences": 3, "eos_token_id": ENDS},
        {"eos_token_id": ENDS, "early_stopping": True, "length_penalty": 2.0, "pad_token_id": 60},
        {"eos_token_id": ENDS, "early_stopping": "never", "min_new_tokens": 4},
        {"repetition_penalty": 2.0, "sequence_bias": {(PAD,): 3.0}},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[t] for t in range(30, 50)]},
        {"forced_bos_token_id": 9, "forced_eos_token_id": 1, "repetition_penalty": 1.5},
        {"logits_processor": [lambda ids, scores: scores + ids[:, -1:] % 3], "eos_token_id": ENDS},
        {"suppress_tokens": list(range(20, 60)), "renormalize_logits": True},
        {"use_cache": False, "max_time": 600},
    ],
    ids=lambda settings: "+".join(settings) or "plain",
)
def test_beams_equal_stock(backend, family, settings):
    Generator(backend, family).assert_same(num_beams=4, **settings)


@on("emulated")
@pytest.mark.parametrize("settings", [{}, {"forced_eos_token_id": 1}])
def test_the_kernels_equal_stock(backend, settings):
    Generator(backend).assert_same(num_beams=2, max_new_tokens=5, eos_token_id=ENDS, **settings)


@pytest.mark.model
@devices
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models_find_the_same_beams(backend, name):
    generator = Generator.real(backend, name)
    ends = generator.tokenizer.convert_tokens_to_ids([".", generator.tokenizer.eos_token])
    generator.assert_same(
        num_beams=3, num_return_sequences=2, eos_token_id=ends, repetition_penalty=1.2
    )


@devices
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_the_dict_form_equals_stock(backend, family):
    generator = Generator(backend, family)
    settings = {"num_beams": 3, "num_return_sequences": 2, "min_new_tokens": 10, **DICT}
    settings |= {"output_logits": True, "output_hidden_states": True, "repetition_penalty": 1.2}
    ours, stock = generator.ours(**settings), generator.stock(**settings)
    assert (type(ours), list(ours)) == (type(stock), list(stock))
    for name in set(stock) - {"cache", "past_key_values"}:
        torch.testing.assert_close(ours[name], stock[name], atol=1e-4, rtol=1e-4)


@devices
def test_beams_that_end_early_have_the_indices_and_scores_of_stock(backend):
    generator = Generator(backend)
    settings = {"num_beams": 4, "num_return_sequences": 4, "eos_token_id": ENDS, **DICT}
    ours, stock = generator.ours(**settings), generator.stock(**settings)
    assert (stock.beam_indices == -1).any()
    assert ours.beam_indices.tolist() == stock.beam_indices.tolist()
    transitions = [
        generator.model.compute_transition_scores(x.sequences, x.scores, x.beam_indices)
        for x in (ours, stock)
    ]
    torch.testing.assert_close(*transitions, atol=1e-4, rtol=1e-4)


@on("cpu")
def test_max_time_ends_a_search(backend):
    assert Generator(backend).assert_same(num_beams=2, max_time=1e-9).shape == (3, 6)


@on("cpu")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"streamer": mock.Mock()}, "cannot honour streamer with num_beams"),
        ({"stopping_criteria": [transformers.MaxLengthCriteria(9)]}, "stopping_criteria"),
        ({"params": SamplingParams()}, "cannot honour params with num_beams"),
    ],
)
def test_what_beams_cannot_honour_is_named(backend, settings, message):
    with pytest.raises(ValueError, match=message):
        Generator(backend).ours(num_beams=2, **settings)


@devices
def test_a_nan_is_an_error(backend):
    with pytest.raises(RuntimeError, match=r"the prompts \[0, 1, 2\]: its logits hold a NaN"):
        Generator(backend).ours(num_beams=2, logits_processor=[lambda ids, z: z * math.nan])
