"""`python -m decoding`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from decoding import DynamicDecodeLayer
from decoding.__main__ import main


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "torch"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
)
def test_it_reports_versions_and_runs_a_step(device, backend):
    command = [sys.executable, "-m", "decoding", "--device", device]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = dict(re.split(r"\s{2,}", line, maxsplit=1) for line in done.stdout.splitlines())
    assert torch.__version__.startswith(report["torch"])
    assert report["device"].startswith(device)
    assert report["back end"] == backend
    assert report["one step"].startswith("ok, tokens 999 and 99")


def test_it_describes_the_kernel_cache(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.bin").write_bytes(bytes(2**19))
    for folder in (tmp_path, tmp_path / "a.bin" / "below"):
        monkeypatch.setenv("DECODING_CACHE_DIR", str(folder))
        assert main(["--device", "cpu"]) == 0
    usable, unusable = re.findall("kernel cache +(.*)", capsys.readouterr().out)
    assert usable == f"{tmp_path}, 1 entries, 0.5 MiB"
    assert "cannot be written" in unusable


def test_a_failure_is_part_of_the_report(monkeypatch, capsys):
    assert main(["--device", "abacus"]) == 1
    assert re.search("NVRTC(.|\n)*device +FAILED.*abacus", capsys.readouterr().out)
    forward = DynamicDecodeLayer.forward
    monkeypatch.setattr(DynamicDecodeLayer, "forward", lambda d, z, slots: forward(d, -z, slots))
    assert main(["--device", "cpu"]) == 1
    assert re.search("one step +FAILED.*wrong tokens 0", capsys.readouterr().out)
