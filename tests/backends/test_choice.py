"""Which back end a layer and the operators get."""

from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer
from decoding.kernels import backends
from decoding.kernels.cuda.operators import CudaOperators
from decoding.kernels.jit import runtime
from decoding.kernels.portable import operators as torch_operators
from decoding.layers import PenaltyLayer
from tests.emulator import Emulator, emulated

GPU = torch.device("cuda:0")


@pytest.mark.parametrize("cls", [DynamicDecodeLayer, PenaltyLayer])
@pytest.mark.parametrize(("name", "got"), [(None, "cuda"), ("cuda", "cuda"), ("torch", "torch")])
def test_a_device_with_kernels_offers_both_back_ends(cls, name, got):
    with emulated(), mock.patch.object(Emulator, "launcher"):
        assert cls(1, 10, device="cpu", backend=name).backend == got


@pytest.mark.parametrize(
    ("name", "words"),
    [("cuda", "needs an NVIDIA GPU"), ("hip", "needs an AMD GPU"), ("triton", "must be one of")],
)
def test_a_back_end_that_the_device_lacks_is_refused(name, words):
    with pytest.raises(ValueError, match=f"backend.*{words}"):
        DynamicDecodeLayer(1, 10, device="cpu", backend=name)


def test_rocm_gets_the_torch_back_end():
    with mock.patch.object(torch.version, "hip", "6.3"):
        assert backends.operators_for(GPU) is torch_operators


def test_the_environment_chooses_for_gpus_alone():
    with mock.patch.object(runtime, "_gpu", lambda index: Emulator()):
        with backends.preferring("torch"):
            assert backends.operators_for(GPU) is torch_operators
        with backends.preferring("cuda"):
            assert isinstance(backends.operators_for(GPU), CudaOperators)
            assert DynamicDecodeLayer(1, 10, device="cpu").backend == "torch"
        with backends.preferring("gpu"), pytest.raises(ValueError, match="DECODING_BACKEND must"):
            backends.operators_for(GPU)
