"""With a real model, drafts save steps and leave the text as it is."""

import importlib
import re

import pytest

from tests.support.examples import EXAMPLES, MODEL


@pytest.mark.model
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_same_text_takes_fewer_steps(where, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    prompt = "a red cat, a red dog, a red cat, a big cow, a red cat, a red dog, a red cat,"
    flags = ["--model", MODEL, "--device", where, "--max-tokens", "24", "--prompt", prompt]
    importlib.import_module("speculative").main(flags)
    out = capsys.readouterr().out
    tokens, steps = map(int, re.search(r"(\d+) tokens in (\d+) steps", out).groups())
    assert 1 < steps < tokens
    assert out.endswith("Without drafts the text is the same.\n")
