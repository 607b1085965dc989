"""The benchmarks that need vLLM, at sizes that are small enough for a CPU."""

import json

import torch

from decoding import bench
from decoding.bench import serving
from decoding.bench.report import read_report
from decoding.bench.samplers import SAMPLERS
from decoding.bench.workloads import Problem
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


def test_its_kernels_are_timed_only_where_they_serve(tmp_path):
    path = tmp_path / "out.json"
    small = ["--device", "cpu", "--vocab", "500", "--batch", "1", "--json", str(path)]
    assert bench.main([*small, "--samplers", "vllm"]) == 0
    assert {r.name for r in read_report(path).records if r.series == "vllm"} == {"greedy", "temp"}


def test_its_kernels_draw_at_the_temperature_of_the_workload():
    logits, history = torch.tensor([[0.0, 2.0]] * 1000), torch.zeros(1000, 1, dtype=torch.int64)
    greedy, temp = (
        SAMPLERS["vllm"](Problem(name, 1000, 2, torch.float32), history).run(logits)
        for name in ("greedy", "temp")
    )
    assert greedy.all()
    assert abs(temp.float().mean() - (logits[0] / 0.8).softmax(0)[1]) < 0.025  # T=1 is .043 off
