"""Fixtures: `backend`, and a real model's logits."""

import os
import shutil

import pytest
import torch

pytest.register_assert_rewrite("tests.helpers")

from tests.helpers_backends import USUAL, Backend, backend_params  # noqa: E402

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years. To reverse a "
    "list in Python, write `items[::-1]`. The capital of Australia is Canberra, and 3x + 5 = 20 "
    "gives x = 5. Whisk the flour, two eggs and a little milk until the batter is smooth."
)


def pytest_configure():
    torch.set_num_threads(1)  # the tensors are small, and workers share the cores


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_logits" in item.fixturenames and not os.environ.get("DECODING_TEST_LOGITS"):
            item.add_marker(pytest.mark.model)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=backend_params(*USUAL))
def backend(request):
    """Runs a test once per back end; the decorators of helpers_backends.py choose others."""
    backend = Backend(request.param)
    if backend.kind == "emulated" and not shutil.which("g++"):
        pytest.skip("the kernel emulator needs g++")
    return backend


@pytest.fixture(scope="session")
def real_logits():
    """At least 64 bf16 rows on the CPU: the tensor saved at DECODING_TEST_LOGITS, or fresh ones."""
    if path := os.environ.get("DECODING_TEST_LOGITS"):
        return torch.load(path)
    transformers = pytest.importorskip("transformers")
    name = os.environ.get("DECODING_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(**inputs).logits[0].bfloat16()
