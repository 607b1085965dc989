"""The benchmark's plumbing, on inputs too small to say anything about speed."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from decoding import DynamicDecodeLayer, bench, flashinfer
from decoding.bench.recording import Recording
from decoding.bench.report import read_report
from decoding.bench.samplers import OURS, SAMPLERS, Step
from decoding.bench.timing import WallClock
from decoding.bench.workloads import DEPLOYED, EVERYDAY, Inputs, Problem, read_history, read_logits
from tests.support.examples import MODEL

CPU = torch.device("cpu")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a small benchmark, taking one sample of each figure; return its status and report."""
    monkeypatch.setattr("decoding.bench.timing.median", lambda measure, _: measure())

    def run(*flags):
        path = tmp_path / "out.json"
        small = ["--device", "cpu", "--vocab", "500", "--batch", "1", "7", "--json", str(path)]
        return bench.main([*small, *map(str, flags)]), read_report(path)

    return run


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_table_and_json_cover_every_workload(run, where, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    status, report = run("--device", where, "--samplers", OURS, "torch")
    assert [record.error for record in report.records if record.error] == []
    cells = {(r.name, r.series) for r in report.records if r.batch == 7 and r.figure.value > 0}
    assert cells >= {(name, sampler) for name in EVERYDAY for sampler in (OURS, "torch")}
    out, err = capsys.readouterr()
    assert status == 0 and "| topk_topp " in out and "memory limit" in out
    assert "pip install matplotlib" in out and "pip install tqdm" in err


def test_a_failing_case_is_reported_and_the_rest_run(run, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(SAMPLERS, "torch", lambda *_: Step(lambda logits: logits[99]))
    status, report = run("--workloads", "greedy", "topk")
    assert status == 1
    assert {(r.series, r.error is None) for r in report.records if r.name == "topk"} == {
        (OURS, True),
        ("torch", False),
    }
    table = capsys.readouterr().out.split("Figures")[0]
    assert "topk torch B=7 failed: IndexError" in table

    bench.main(["--from-json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "again.png")])
    assert capsys.readouterr().out.startswith(table)
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / "out.png").read_bytes()


def test_limits_suite_measures_every_group(run):
    only = "^(?!peers|layout)|topk_topp, (Zipf|float32)"
    status, report = run("--suite", "limits", "--batch", 1, "--only", only)
    assert [record.error for record in report.records if record.error] == []
    groups = {record.name.split(":")[0] for record in report.records if record.figure.value > 0}
    assert groups == {"peers", "layout", "awkward", "history", "host", "start", "memory", "cpu"}
    assert status == 0


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layers_suite_gives_every_figure_a_reference(run, where):
    _, report = run("--device", where, "--suite", "layers", "--batch", 7)
    assert [record.error for record in report.records if record.error] == []
    names = {r.name for r in report.records if r.figure.value > 0 and r.figure.reference > 0}
    assert names >= {"grammar mask", "xtc", *(f"unused layers, {name}" for name in EVERYDAY)}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_suite_times_the_back_end_beside_a_sort(run, where):
    _, report = run("--device", where, "--suite", "torch", "--batch", 2)
    assert [record.error for record in report.records if record.error] == []
    ratios = [record.figure.score for record in report.records]
    assert len(ratios) == (2 if where == "cpu" else 4) and min(ratios) > 0


@pytest.mark.model
def test_the_deployed_suite_records_logits_that_a_later_run_reads(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setattr("decoding.bench.recording._TEXTS", 1)
    monkeypatch.setattr("decoding.bench.recording._HISTORY", 40)
    saved = "--logits", tmp_path / "rows.pt", "--batch", 2
    status, report = run("--suite", "deployed", "--model", MODEL, *saved)
    cells = {(r.name, r.series) for r in report.records if r.figure.value > 0}
    assert status == 0 and {(name, OURS) for name in (*DEPLOYED, "json_nucleus")} < cells
    assert ("wide_k", "torch") in cells and ("roleplay", "torch") not in cells
    logits, history = read_logits(saved[1])
    assert torch.equal(history[1, :-1], history[0, 1:])
    assert (logits[:-1].topk(50).indices == history[1:, -1:]).any(1).sum() > 3
    status, report = run("--suite", "training", *saved)
    assert status == 0 and len(report.records) == 7


def test_a_sweep_that_finishes_a_slot_is_refused():
    problem = Problem("greedy", 1, 64, torch.float32)
    step = SAMPLERS[OURS](problem, torch.zeros(1, 8190, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="drew no token"):
        WallClock(CPU).step_us(step, [torch.zeros(1, 64)] * 3)


@pytest.mark.parametrize("sampler", ["torch", "transformers", "flashinfer"])
def test_baselines_draw_only_what_the_decoder_may(sampler, monkeypatch):
    stand_in = SimpleNamespace(sampling=flashinfer, top_k=torch.topk)  # the real one needs a GPU
    if sampler == "flashinfer":
        monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    problem = Problem("mixed", 70, 300, torch.float32)
    inputs = Inputs(CPU, None, None)
    logits = inputs.logits(problem)[0]
    history = inputs.history(problem, logits)
    decoder = DynamicDecodeLayer(70, 300, device="cpu")
    decoder.setup(list(range(70)), problem.requests, outputs=history)
    probs = decoder.forward(logits, list(range(70)), return_probs=True).probs

    torch.manual_seed(0)
    step = SAMPLERS[sampler](problem, history)
    tokens = torch.stack([step.run(logits) for _ in range(30)], 1)
    assert probs.gather(1, tokens).min() > 0
    best = (tokens == probs.argmax(1, keepdim=True)).float().mean()
    assert abs(best - probs.amax(1).mean()) < 0.04


def test_recorded_rows_are_widened_with_their_own_tail():
    recorded = torch.arange(200.0).view(2, 100)
    rows = Inputs(CPU, Recording(recorded), None).logits(Problem("topk", 8, 150, torch.float32))[0]
    offsets = rows - rows[:, :1]
    assert (offsets[:, :100] == torch.arange(100)).all()
    assert rows.shape == (8, 150) and 0 <= offsets[:, 100:].min() < offsets[:, 100:].max() < 50


def test_history_reads_the_same_from_every_format(tmp_path):
    ids = torch.arange(100_000) % 500
    torch.save(ids, tmp_path / "ids.pt")
    (tmp_path / "ids.json").write_text(json.dumps(ids.tolist()))
    (tmp_path / "ids.txt").write_text("\r\n".join(map(str, ids.tolist())), "utf-8-sig")
    for name in ("ids.pt", "ids.json", "ids.txt"):
        assert read_history(tmp_path / name, 500).equal(ids)


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [
        ("--logits", "text", "is not a tensor saved by torch.save"),
        ("--logits", torch.zeros(5), "shape [rows, vocabulary]"),
        ("--history", "1 2 3", "holds 3 token ids; 100000 are needed"),
        ("--history", "Call me Ishmael", "not 'Call'"),
        ("--history", torch.full([100_000], 500), "token id 500, outside --vocab 500"),
        ("--from-json", "{}", "is not a report of this benchmark"),
    ],
)
def test_bad_file_names_the_cause(run, tmp_path, capsys, flag, content, cause):
    path = tmp_path / ("file.txt" if isinstance(content, str) else "file.pt")
    path.write_text(content) if isinstance(content, str) else torch.save(content, path)
    with pytest.raises(SystemExit):
        run(flag, path)
    assert cause in capsys.readouterr().err
