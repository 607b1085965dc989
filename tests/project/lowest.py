"""Run by `make test-lowest` alone: the lowest bounds are those stated, and they work."""

import importlib.metadata
import re
import tomllib

import pytest
import torch
from packaging.version import Version

from decoding import DynamicDecodeLayer
from decoding.kernels.jit import compiler
from tests.support.examples import ROOT
from tests.support.programs import programs_of


@pytest.mark.parametrize("name", ["pydantic", "typing-extensions", "cuda-bindings"])
def test_the_version_in_use_is_the_lowest_that_is_allowed(name):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (bound,) = re.findall(f"{name}>=([0-9.]+)", " ".join(needs))
    assert Version(importlib.metadata.version(name)) == Version(bound)


def test_nvrtc_12_6_compiles_the_step_and_the_kernels_of_the_slots():
    assert compiler.nvrtc_version() == (12, 6)
    programs = programs_of(lambda: DynamicDecodeLayer(1, 9, device="cpu").warmup(torch.bfloat16))
    for kernel in ("change_slots", "step"):
        assert compiler.compile_cached(programs[kernel].source, (8, 0)).startswith(b"\x7fELF")
