"""The GRPO example learns, and its trainer agrees with its rollouts."""

import importlib

import pytest

from tests.support.examples import EXAMPLES, MODEL

pytestmark = pytest.mark.model


def test_the_reward_rises_and_the_ratio_starts_at_1(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("grpo")
    monkeypatch.setattr(example, "PROMPTS", example.PROMPTS[:1])
    sizes = "--steps", "5", "--tokens", "3", "--group", "12", "--learning-rate", "1e-4"
    example.main(["--model", MODEL, "--device", "cpu", *sizes])
    lines = capsys.readouterr().out.splitlines()[1:]
    _, rewards, _, same, recomputed = zip(
        *(map(float, line.split()) for line in lines), strict=True
    )
    assert rewards[-1] > rewards[0] + 0.15
    assert max(same) == 0 and max(recomputed) < 1e-3
