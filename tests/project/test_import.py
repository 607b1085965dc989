"""Importing the library has no side effects, and shadows no other package."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

FORK_AND_SAMPLE = """
import multiprocessing, sys, torch, decoding

assert "transformers" not in sys.modules
assert not torch.cuda.is_initialized()

def sample():
    decoder = decoding.DynamicDecodeLayer(1, 3, device=sys.argv[1])
    decoder.setup([0], decoding.SamplingParams(top_k=1))
    print(decoder.forward(torch.tensor([[0.0, 1, 9]], device=sys.argv[1]), [0]).token_ids.item())

child = multiprocessing.get_context("fork").Process(target=sample)
child.start()
child.join()
sys.exit(child.exitcode)
"""


def test_the_kernels_folder_is_not_a_top_level_package():
    """From a checkout it would hide the `kernels` package that transformers imports."""
    assert (ROOT / "kernels").is_dir()
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_import_loads_neither_transformers_nor_cuda_so_a_forked_child_can_sample(device):
    command = [sys.executable, "-c", FORK_AND_SAMPLE, device]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (child.returncode, child.stdout.strip()) == (0, "2"), child.stderr
