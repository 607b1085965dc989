"""The serving benchmark, on a model that is small enough for a CPU."""

import json

from decoding.bench import serving
from tests.engines.vllm.engine import SETTINGS


def test_the_benchmark_prints_a_row_for_each_case(capsys, monkeypatch):
    monkeypatch.setenv("DECODING_SAMPLER", "0")  # the benchmark sets it, and this undoes that
    small = {"vocab_size": 1024, "num_hidden_layers": 1}
    settings = json.dumps(SETTINGS | {"hf_overrides": small, "max_num_batched_tokens": 64})
    serving.main(["--batches", "2", "--tokens", "4", "--rounds", "1", "--engine", settings])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    speedups = {row[0][2:]: float(row[3]) for row in rows if row[1:2] == ["2"]}
    assert speedups.keys() == serving.CASES.keys()
    assert min(speedups.values()) > 0
