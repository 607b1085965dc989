"""Fixtures: `backend`, and a real model's logits."""

import gc
import os
import shutil

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support.backends import USUAL, Backend, backend_params  # noqa: E402
from tests.support.rows import load_real_logits  # noqa: E402


def pytest_configure():
    torch.set_num_threads(1)  # the tensors are small, and workers share the cores
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all of torch and transformers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_logits" in item.fixturenames and not os.environ.get("DECODING_TEST_LOGITS"):
            item.add_marker(pytest.mark.model)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=backend_params(*USUAL))
def backend(request):
    """Runs a test once per back end; the decorators of support/backends.py choose others."""
    backend = Backend(request.param)
    if backend.kind == "emulated" and not shutil.which("g++"):
        pytest.skip("the kernel emulator needs g++")
    with backend.context():
        yield backend


@pytest.fixture(scope="session")
def real_logits():
    if not os.environ.get("DECODING_TEST_LOGITS"):
        pytest.importorskip("transformers")
    return load_real_logits()
