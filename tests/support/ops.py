"""What the tests of `decoding.ops` share."""

import contextlib
from unittest import mock

import pytest
import torch

from decoding import SamplingParams
from decoding.kernels.jit import runtime
from tests import oracle
from tests.support.checked import assert_probs


@pytest.fixture
def on_device(backend):
    """Runs a test's operators on its back end, and gives the function that puts tensors there."""
    context = contextlib.nullcontext()
    if backend.kind == "emulated":
        from tests.emulator import emulated

        context = emulated()
    with context:
        yield backend.tensor


def columns(on_device, params):
    """The keyword arguments of `sample`, as tensors, for one `SamplingParams` per row."""
    names = "temperature", "top_k", "top_p", "min_p", "seed"
    return {name: on_device([getattr(p, name) for p in params]) for name in names}


def in_torch():
    """A context in which operators use the torch back end, even inside an emulated test."""
    return mock.patch.object(runtime, "runtime_for", lambda device: None)


def check_requests(probs, logits, requests):
    """Each row of `probs` is the oracle's distribution for a (params, prompt, output)."""
    for got, row, request in zip(probs.cpu(), logits.float().cpu(), requests, strict=True):
        assert_probs(got.numpy(), oracle.Request(*request), row.numpy())


def check_rows(probs, logits, params):
    check_requests(probs, logits, [(p,) for p in params])


def distribution(probs, **settings):
    """The oracle's distribution for one row of probabilities."""
    request = oracle.Request(SamplingParams(**settings))
    return request.distribution(torch.as_tensor(probs).double().log().numpy())
