"""The HIP launcher, against a stand-in for the runtime that runs the kernels in the emulator."""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer
from decoding.check.inputs import Sizes
from decoding.kernels import backends
from decoding.kernels.jit import hip_runtime, runtime
from decoding.kernels.jit.hip_runtime import AmdGpu
from decoding.kernels.jit.hiprtc import SHARED_BYTES, Hiprtc
from decoding.kernels.jit.program import INTRINSICS, THREADS, Program
from decoding.kernels.layout import Struct
from tests import emulator
from tests.support.self_check import check_on

STREAM = 0x7F12_3456_7890  # too long for an int
ARGS = Struct("Args", out="P", add="q")
SOURCE = f"""
constexpr int kThreads = {THREADS}, kDtype = 0, kFloat16 = 1;
{ARGS.source}{INTRINSICS}
KERNEL count(const Args args) {{
  int index = blockIdx.x * kThreads + threadIdx.x;
  static_cast<long long*>(args.out)[index] = index + args.add;
}}
KERNEL hang(const Args args) {{
  if (threadIdx.x) __syncthreads();
}}
"""
TINY = Program(SOURCE, shared_bytes=SHARED_BYTES)


class EmulatorAsCompiler:
    def compile(self, program, target):
        program = program.within(SHARED_BYTES)
        return f"{program.shared_bytes} {emulator.build(program.source, amd=True)._name}".encode()


def link(path, *arguments):
    subprocess.run(["g++", "-shared", "-fPIC", "-o", path, *arguments], check=True)
    return path


@pytest.fixture(scope="module")
def stand_in(hip_headers, tmp_path_factory):
    source = Path(__file__).with_name("stand_in.cpp")
    path = tmp_path_factory.mktemp("hip") / "stand_in.so"
    return link(path, source, "-D__HIP_PLATFORM_AMD__", "-isystem", hip_headers)


@pytest.fixture
def hip(stand_in, monkeypatch):
    """The stand-in, and what ROCm's torch would say of two GPUs. Device 0 is the current one."""
    properties = SimpleNamespace(multi_processor_count=2, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: STREAM + i, raising=False)
    return ctypes.CDLL(stand_in)


@pytest.mark.parametrize("index", [0, 1])
def test_a_launch_runs_on_its_device_and_on_torchs_stream(hip, index):
    launch = AmdGpu(index, hip, EmulatorAsCompiler()).launcher(TINY, "count")
    for blocks, add in ((3, 2**40), (1, -5)):
        out = torch.zeros(4 * THREADS, dtype=torch.int64)
        launch(blocks, ARGS.bind(out=out.data_ptr(), add=add))
        assert torch.equal(out[: blocks * THREADS], torch.arange(blocks * THREADS) + add)
        assert not out[blocks * THREADS :].any()
    assert ctypes.c_void_p.in_dll(hip, "last_stream").value == STREAM + index
    current = ctypes.c_int(-1)
    assert (hip.hipGetDevice(ctypes.byref(current)), current.value) == (0, 0)


def test_kernels_share_a_module_and_errors_have_their_names(hip):
    gpu, loaded = AmdGpu(1, hip, EmulatorAsCompiler()), ctypes.c_int.in_dll(hip, "modules_loaded")
    before = loaded.value
    with pytest.raises(RuntimeError, match="hipErrorNotFound"):
        gpu.launcher(TINY, "absent")
    with pytest.raises(RuntimeError, match="hipErrorLaunchFailure"):
        gpu.launcher(TINY, "hang")(1, ARGS.bind())
    with pytest.raises(RuntimeError, match="hipErrorInvalidConfiguration"):
        gpu.launcher(TINY, "count")(2**23, ARGS.bind())
    assert loaded.value == before + 1


def test_both_libraries_are_found_through_torch(hip, stand_in, hiprtc_path, tmp_path, monkeypatch):
    """As in ROCm's torch, the extension links to a library that links to them."""
    empty = "-x", "c++", "/dev/null", "-x", "none", "-Wl,--no-as-needed"
    folder = f"-Wl,-rpath,{hiprtc_path.parent}"
    middle = link(tmp_path / "libtorch_hip.so", *empty, stand_in, hiprtc_path, folder)
    monkeypatch.setattr(torch._C, "__file__", str(link(tmp_path / "_C.so", *empty, middle)))
    monkeypatch.setattr(torch.version, "hip", hiprtc_path.name)
    monkeypatch.setattr(hip_runtime, "amd_gpu", hip_runtime.amd_gpu.__wrapped__)
    monkeypatch.setenv("DECODING_CACHE_DIR", str(tmp_path))
    gpu = backends._runtime(torch.device("cuda:1"), "hip")
    assert (gpu.index, gpu._current_index(), type(gpu._compiler)) == (1, 0, Hiprtc)
    assert b"count.kd" in gpu._compiler.compile(TINY, gpu._target)


@pytest.fixture
def amd(hip):
    """Layers and operators on the CPU get the launcher, and hip.cuh in the emulator."""
    gpu = AmdGpu(1, hip, EmulatorAsCompiler())
    gpu.staging, gpu.capturing = emulator.EMULATOR.staging, emulator.EMULATOR.capturing
    return gpu


def test_a_vocabulary_that_is_too_large_is_refused_by_the_constructor(amd):
    patched = mock.patch.object(runtime, "runtime_for", lambda device: amd)
    with patched, pytest.raises(ValueError, match="shared memory for this vocabulary"):
        DynamicDecodeLayer(1, 2**21, device="cpu")


def test_the_users_check_passes(amd, capsys):
    """The rows are long enough for several blocks each."""
    assert check_on(amd, Sizes(20_011, torch.bfloat16, draws=256, timed_rows=()))
    assert "hip    features       ok" in capsys.readouterr().out
