"""The branches of the best-of-n example are the model's own, and the likely ones survive."""

import importlib

import pytest
import torch

from decoding import SamplingParams
from tests.support.examples import EXAMPLES, MODEL

pytestmark = pytest.mark.model


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("best_of_n")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_answers_grow_from_the_best_branch_and_have_the_models_log_probs(example, where):
    model, tokenizer = example.load_model(MODEL, where, "float32")
    prompt = tokenizer.encode("The old lighthouse keeper")

    def search(max_tokens):
        params = SamplingParams(top_k=50, logprobs=0, seed=1, max_tokens=max_tokens)
        return example.search(model, len(tokenizer), prompt, params, n=4, keep=1, every=3)

    starts, answers = search(3), search(8)
    assert len({tuple(answer.token_ids) for answer in starts}) == 4
    assert {tuple(answer.token_ids[:3]) for answer in answers} == {tuple(starts[0].token_ids)}
    assert len({tuple(answer.token_ids) for answer in answers}) > 1
    ids = torch.tensor([prompt + answer.token_ids for answer in answers], device=where)
    with torch.no_grad():
        log_probs = model(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])
    expected = log_probs[:, len(prompt) - 1 :].sum((1, 2)).tolist()
    assert [answer.log_prob for answer in answers] == pytest.approx(expected, abs=1e-2)


def test_the_command_line_prints_its_answers_best_first(example, capsys):
    example.main(
        ["--model", MODEL, "--device", "cpu", "-n", "3", "--every", "2", "--max-tokens", "4"]
    )
    scores = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True)
