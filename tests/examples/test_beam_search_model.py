"""Beam search, through its example, finds the sequences and scores that transformers finds."""

import importlib
import re

import pytest
import torch

from decoding import SamplingParams
from tests.support.checked import label
from tests.support.examples import EXAMPLES, MODEL

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module("beam_search")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def loaded(request, example):
    return example.load_model(MODEL, request.param, "float32")


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 2},
        {"num_beams": 4, "length_penalty": 0.0},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 3, "length_penalty": 0.7, "early_stopping": "never"},
        {"num_beams": 3, "length_penalty": -1.0, "early_stopping": "never"},
        {"num_beams": 8, "repetition_penalty": 1.5, "min_new_tokens": 4},
        {"num_beams": 3, "no_repeat_ngram_size": 1, "min_new_tokens": 8},
        {"num_beams": 128, "max_new_tokens": 3},
    ],
    ids=label,
)
def test_sequences_and_scores_equal_those_of_transformers(example, loaded, settings):
    model, tokenizer = loaded
    prompt = tokenizer.encode("The capital of France is")
    ends = [tokenizer.encode(text)[-1] for text in (".", ",", " of")]
    settings = {"max_new_tokens": 10, "eos_token_id": ends, **settings}
    settings["num_return_sequences"] = settings["num_beams"]
    ids = torch.tensor([prompt], device=model.device)
    expected = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        pad_token_id=ends[0],
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    lengths = (expected.beam_indices >= 0).sum(1).tolist()
    outputs = [
        row[len(prompt) :][:n].tolist() for row, n in zip(expected.sequences, lengths, strict=True)
    ]
    scores = expected.sequences_scores.tolist()

    params = SamplingParams.from_generation_config(settings)
    beams = example.search(model, model.config.vocab_size, prompt, params)

    # Two sequences whose scores are equal within rounding may change places.
    assert [beam.score for beam in beams] == pytest.approx(scores, rel=2e-4)
    assert {tuple(beam.token_ids): beam.score for beam in beams} == pytest.approx(
        dict(zip(map(tuple, outputs), scores, strict=True)), rel=2e-4
    )


def test_the_command_line_prints_each_beam_best_first(example, capsys):
    example.main(["--model", MODEL, "--width", "3", "--max-tokens", "4"])
    scores = re.findall(r"^(-[\d.]+) (?:LENGTH|END_ID) ", capsys.readouterr().out, re.MULTILINE)
    assert len(scores) == 3
    assert scores == sorted(scores, key=float, reverse=True)
