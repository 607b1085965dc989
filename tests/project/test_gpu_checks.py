"""The programs of `make gpu-check` work, and can fail."""

import sys
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer
from tests.gpu_checks import drive, exactness, sanitize, soak
from tests.support.backends import on
from tests.support.rows import make_rows

FEW_DRAWS = "--backend cpu --columns 64 --draws 8e3 --wide-draws 0 --batch 512"
FEW_STEPS = "--backend cpu --vocab 300 --steps 60 --decoders 2 --burst 2 --longest 8 --requests 4"


@pytest.fixture
def made_up_logits(monkeypatch):
    monkeypatch.setattr(exactness, "load_real_logits", lambda: make_rows("sorted", 8, 64))


@on("emulated")
def test_the_sanitized_program_launches_every_kernel(backend, capsys):
    drive.main(["--backend", backend.name])
    assert f"of {len(drive.all_kernels())} kernels" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_a_tool_that_fails_or_hangs_is_reported(tmp_path, monkeypatch, capsys):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text("#!/bin/sh\necho $2; case $2 in race*) exit 1;; init*) sleep 60;; esac\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert sanitize.main(["--cached", "--tools", "memcheck"])
    assert not sanitize.main(["--cached", "--timeout", "2", "--logs", str(tmp_path / "new")])
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("synccheck: ok", "racecheck: FAILED", "initcheck: FAILED"))
    assert (tmp_path / "new" / "racecheck.txt").read_text() == "racecheck\n"


def test_the_check_of_exactness_passes(made_up_logits):
    assert exactness.main(f"{FEW_DRAWS} --pair-draws 4e3 --only top_p xtc".split())


def test_the_check_of_exactness_sees_a_wrong_temperature(made_up_logits):
    forward = DynamicDecodeLayer.forward

    def colder(self, logits, *args, **kwargs):
        return forward(self, logits * 1.1, *args, **kwargs)

    with mock.patch.object(DynamicDecodeLayer, "forward", colder):
        assert not exactness.main(f"{FEW_DRAWS} --pair-draws 0 --only temperature".split())


@pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")
def test_the_soak_passes_unless_a_request_depends_on_its_batch():
    assert soak.main(FEW_STEPS.split())
    forward = DynamicDecodeLayer.forward

    def mixing(self, logits, *args, **kwargs):
        return forward(self, torch.roll(logits, 1, 0), *args, **kwargs)

    with mock.patch.object(DynamicDecodeLayer, "forward", mixing), pytest.raises(AssertionError):
        soak.main(FEW_STEPS.split())
