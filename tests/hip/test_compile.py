"""hipRTC compiles every kernel for AMD's GPUs, with none at hand."""

import functools
import re
import struct
import subprocess
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer
from decoding.kernels.jit.compiler import CompileError
from decoding.kernels.jit.hiprtc import SHARED_BYTES, Hiprtc
from decoding.kernels.jit.program import INTRINSICS, Program, read
from tests.support.programs import all_kernels, every_program, programs_of
from tests.support.user_layers import EchoLayer, watermark

# Each compile takes seconds, so targets, dtypes and sizes are paired and not crossed. A target is
# spelt as torch gives it.
TARGETS = {
    "gfx90a:sramecc+:xnack-": (32000, torch.float16),
    "gfx942:sramecc+:xnack-": (151_936, torch.bfloat16),
    "gfx1100": (300_000, torch.float32),
}
programs_for = functools.cache(every_program)


@pytest.fixture
def readelf(tmp_path):
    def run(code, *options):
        (tmp_path / "code").write_bytes(code)
        return subprocess.check_output(["readelf", "-W", *options, tmp_path / "code"], text=True)

    return run


def tiny(statement):
    head = "constexpr int kThreads = 512, kDtype = 0, kFloat16 = 1;\n"
    return Program(f"{head}{INTRINSICS}KERNEL tiny(float* x) {{ {statement}; }}", shared_bytes=16)


@pytest.mark.parametrize("kernel", sorted(all_kernels()))
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_within_the_shared_memory(hiprtc, readelf, target, kernel):
    code = hiprtc.compile(programs_for(*TARGETS[target])[kernel], target)
    assert f"amdgcn-amd-amdhsa--{target}".encode() in code
    (address,) = set(re.findall(rf": (\w+) .* {kernel}\.kd$", readelf(code, "-s"), re.MULTILINE))
    # The kernel's descriptor, as in LLVM's AMDGPUUsage. Its segment starts both file and memory.
    shared_bytes, properties = struct.unpack_from("<I52xH", code, int(address, 16))
    assert shared_bytes <= SHARED_BYTES
    assert shared_bytes > 16384 or kernel not in ("step", "sample")
    has_32_lanes, needs_a_dynamic_stack = properties >> 10 & 1, properties >> 11 & 1
    assert (has_32_lanes, needs_a_dynamic_stack) == (not target.startswith("gfx9"), False)


def test_users_layers_compile(hiprtc):
    def load():
        layers = [EchoLayer, watermark.GreenListLayer]
        DynamicDecodeLayer(1, 9, device="cpu", layers=layers, fuse=False).warmup(torch.float32)

    assert b"rewrite.kd" in hiprtc.compile(programs_of(load)["rewrite"], "gfx942")


def test_a_product_is_rounded_before_it_is_subtracted(hiprtc, readelf):
    def instructions(statement):
        return readelf(hiprtc.compile(tiny(statement), "gfx942"), "-x", ".text")

    ours = instructions("*x = __fsub_rn(x[0], __fmul_rn(x[1], x[2]))")
    assert ours == instructions('_Pragma("clang fp contract(off)") *x = x[0] - x[1] * x[2]')
    assert ours != instructions('_Pragma("clang fp contract(fast)") *x = x[0] - x[1] * x[2]')


def test_an_error_shows_the_compilers_message(hiprtc):
    with pytest.raises(CompileError, match="no_such_name"):
        hiprtc.compile(tiny("*x = no_such_name"), "gfx942")


def test_a_cache_entry_serves_one_target_size_and_release(hiprtc, tmp_path, monkeypatch):
    monkeypatch.setenv("DECODING_CACHE_DIR", str(tmp_path))
    program = tiny("*x = 7")
    with mock.patch.object(Hiprtc, "_run", return_value=b"code") as run:
        for _ in range(2):
            hiprtc.compile(program, "gfx942")
            hiprtc.compile(program, "gfx90a")
            hiprtc.compile(program._replace(shared_bytes=32), "gfx942")
            Hiprtc(hiprtc._library, "another").compile(program, "gfx942")
    assert run.call_count == 4


# The rest needs no hipRTC.


def test_both_headers_define_the_same_functions():
    def functions(name):
        code = re.sub(r"namespace hip \{.*// namespace hip", "", read(name), flags=re.DOTALL)
        return set(re.findall(r"^(?:INLINE|constexpr) [^(=]*?(\w+)(?:\(| =)", code, re.MULTILINE))

    nvidia = functions("platform/intrinsics.cuh")
    assert {"global", "kComparesPairs"} < nvidia <= functions("platform/hip.cuh")
    for name in re.findall(r"\b__\w+_sync\b", read("platform/warp.cuh")):
        assert f"#define {name}(" in read("platform/hip.cuh")


def test_the_shortlist_gives_way_only_where_it_must():
    program = programs_for(151_936, torch.bfloat16)["step"]
    assert program.within(program.shared_bytes) is program
    assert "kShortlistSize = 0;" not in program.source
    assert "kShortlistSize = 0;" in program.within(program.shared_bytes - 1).source


def test_the_stated_vocabulary_fits_and_the_largest_is_refused():
    for program in every_program(2**20, torch.float32).values():
        assert program.within(SHARED_BYTES).shared_bytes <= SHARED_BYTES
    with pytest.raises(ValueError, match=r'shared memory .* use backend="torch"'):
        every_program(2**21, torch.float32)["change_slots"].within(SHARED_BYTES)
