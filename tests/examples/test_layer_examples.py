"""The examples explain.py and custom_layer.py, and the CUDA of the page on layers."""

import importlib
import os
import re
from pathlib import Path

import pytest
import torch

from tests.support.backends import on
from tests.support.examples import code_blocks
from tests.support.user_layers import cuda_layer, nvrtc

MODEL = os.environ.get("DECODING_TEST_MODEL", "distilbert/distilgpt2")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.mark.parametrize(
    ("last", "labels", "kept"),
    [
        ("false", ["model", "min_p=0.4", "top_p=0.75"], [4, 3, 2]),
        ("true", ["model", "top_p=0.75", "min_p=0.4"], [4, 3, 3]),
    ],
)
def test_explain_turns_on_one_layer_after_another(example, last, labels, kept):
    explain, row = example("explain"), torch.tensor([0.4, 0.3, 0.2, 0.1])
    stages = explain.stages(explain.read_settings(["top_p=.75", "min_p=0.4", f"min_p_last={last}"]))
    assert list(stages) == labels
    probs = explain.probabilities(row.log(), list(stages.values()), [1], [])
    for actual, n in zip(probs, kept, strict=True):
        torch.testing.assert_close(actual, row * (torch.arange(4) < n) / row[:n].sum())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "topk=5"], "did you mean 'top_k'"),
        (["Hi", "top_p=2"], "top_p: Input should be less than or equal to 1"),
        (["Hi", "there"], "'there' is not like top_k=5"),
        (["--top", "0"], "--top must be at least 1"),
    ],
)
def test_explain_names_a_bad_argument(example, arguments, message):
    with pytest.raises(SystemExit, match=message):
        example("explain").main(arguments)


@pytest.mark.model
@on("cpu", "gpu")
def test_explain_prints_a_table_and_draws_it(example, backend, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    flags = ["--model", MODEL, "--device", str(backend.device), "--picture", f"{tmp_path}/a.png"]
    example("explain").main([r"It costs $\frac or $", "top_k=3", "temperature=2", *flags])
    out = capsys.readouterr().out
    assert re.search(r"token +model +temperature=2 +top_k=3\n", out)
    assert re.search(r"all others +[\d.]+% +[\d.]+% +-\ntokens kept +[\d,]+ +[\d,]+ +3\n", out)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.model
@on("cpu", "gpu")
def test_the_watermark_shows_in_a_real_models_text(example, backend, capsys):
    example("custom_layer").main(["--model", MODEL, "--device", str(backend.device)])
    scores = dict(re.findall(r"^(plain|marked): z = (\S+)$", capsys.readouterr().out, re.MULTILINE))
    assert abs(float(scores["plain"])) < 4 < float(scores["marked"])


def test_the_cuda_of_the_page_on_layers_compiles():
    for block in code_blocks("docs/writing-a-layer.md", "cuda"):
        cls = cuda_layer(block, fields={"token": torch.int64, "rate": torch.float32})
        assert nvrtc([cls]).startswith(b"\x7fELF")
