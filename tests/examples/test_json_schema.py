"""examples/json_schema.py makes a real model write JSON that fits a schema."""

import importlib
import json
import os
from pathlib import Path

import pytest

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

MODEL = ["--model", os.environ.get("DECODING_TEST_MODEL", "distilbert/distilgpt2")]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("json_schema")


@pytest.mark.model
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_answer_fits_the_schema(example, device, capsys):
    example.main([*MODEL, "--device", device])
    answers = capsys.readouterr().out.strip().split("\n")
    assert len(set(answers)) == 3
    for answer in answers:
        jsonschema.validate(json.loads(answer), example.SCHEMA)


@pytest.mark.model
def test_a_schema_file_saved_on_windows(example, tmp_path, capsys):
    path = tmp_path / "schema.json"
    path.write_text('{\r\n"enum": ["café"]}', encoding="utf-8-sig")
    example.main([*MODEL, "--device", "cpu", "--schema", str(path), "--answers", "1"])
    assert json.loads(capsys.readouterr().out) == "café"


@pytest.mark.model
def test_a_cut_answer_and_a_bad_schema_are_reported(example, tmp_path):
    with pytest.raises(SystemExit, match="raise --max-tokens"):
        example.main([*MODEL, "--device", "cpu", "--max-tokens", "2"])
    path = tmp_path / "schema.json"
    path.write_text('{"type": "town"}')
    with pytest.raises(SystemExit, match=r"Cannot use this schema.*town"):
        example.main([*MODEL, "--device", "cpu", "--schema", str(path)])


def test_a_missing_schema_file_is_named(example, tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot read the schema .*none\.json"):
        example.main(["--schema", str(tmp_path / "none.json")])
