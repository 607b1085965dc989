"""NVRTC compiles the kernels without a GPU, and its cache survives what happens to folders."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer
from decoding.kernels.jit import compiler
from decoding.kernels.protocol import Driver
from decoding.layers import TopPSamplingLayer
from tests.support.programs import every_program, programs_of

pytest.importorskip("cuda.bindings")

LARGEST_VOCABULARY = 1 << 21
LEAST_SHARED_MEMORY = 99 * 1024  # of a block on sm_86, sm_89 and sm_120
TINY, SM_80 = 'extern "C" __global__ void tiny(int* x) { *x = 7; }', (8, 0)
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def core_programs(vocab, dtype):
    def load():
        backend = DynamicDecodeLayer(1, vocab, device="cpu")._slots.backend
        for driver in (Driver.DRAW, Driver.EDIT):
            backend.warmup(driver, dtype)

    return programs_of(load)


def assert_compiles(program, kernel, capability):
    """To machine code, which unlike PTX loads on a driver older than NVRTC. No header is needed."""
    if capability >= (10, 0) and compiler.nvrtc_version() < (12, 8):
        pytest.skip("needs NVRTC 12.8")
    code = compiler.compile_cached(program.source, capability)
    assert code.startswith(b"\x7fELF")
    assert f".text.{kernel}\0".encode() in code
    assert "#include" not in compiler.with_intrinsics(program.source)


# Each compile takes seconds, so dtypes, sizes and architectures are paired and not crossed.
@pytest.mark.parametrize("kernel", ["step", "rewrite", "change_slots"])
@pytest.mark.parametrize(
    ("capability", "dtype", "vocab"),
    [((8, 0), FP16, 32000), ((9, 0), BF16, 151669), ((10, 0), FP32, 9)],
    ids=["sm_80-fp16", "sm_90-bf16", "sm_100-fp32"],
)
def test_the_core_kernels_compile_to_machine_code(kernel, capability, dtype, vocab):
    assert_compiles(core_programs(vocab, dtype)[kernel], kernel, capability)


def test_the_largest_vocabulary_compiles():
    """`Shared` asserts there that it fits the memory that a launch asks for."""
    assert_compiles(core_programs(LARGEST_VOCABULARY, BF16)["change_slots"], "change_slots", (8, 6))


def test_the_step_on_probabilities_compiles_for_sm_120():
    def load():
        layer = TopPSamplingLayer(1, 9, device="cpu")
        layer.forward(torch.ones(1, 9, dtype=BF16), [-1], from_probs=True)

    assert_compiles(programs_of(load)["step"], "step", (12, 0))


def test_shared_memory_fits_every_gpu_at_the_largest_vocabulary():
    programs = every_program(LARGEST_VOCABULARY, BF16)
    needed = {kernel: program.shared_bytes for kernel, program in programs.items()}
    assert max(needed.values()) <= LEAST_SHARED_MEMORY, needed


def test_an_error_shows_the_compilers_message():
    with pytest.raises(compiler.CompileError, match="no_such_name"):
        compiler.compile_cached(TINY.replace("7", "no_such_name"), SM_80)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODING_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def nvrtc():
    with mock.patch.object(compiler, "run_nvrtc", wraps=compiler.run_nvrtc) as counted:
        yield counted


def test_an_entry_serves_one_source_architecture_and_version(cache, nvrtc, monkeypatch):
    code = compiler.compile_cached(TINY, SM_80)
    assert (compiler.compile_cached(TINY, SM_80), nvrtc.call_count) == (code, 1)
    assert compiler.compile_cached(TINY.replace("7", "8"), SM_80) != code
    assert compiler.compile_cached(TINY, (8, 6)) != code
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.compile_cached(TINY, SM_80)
    assert nvrtc.call_count == 4


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:32], lambda x: x[:-1], lambda x: x[:99] + bytes(len(x) - 99)],
    ids=["empty", "digest only", "truncated", "zeroed"],
)
def test_a_damaged_entry_is_compiled_again_and_replaced(cache, nvrtc, damage):
    code = compiler.compile_cached(TINY, SM_80)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.compile_cached(TINY, SM_80) for _ in range(2)] == [code, code]
    assert nvrtc.call_count == 2


@pytest.mark.parametrize("obstacle", ["read-only folder", "file"])
def test_a_cache_that_cannot_be_written_is_done_without(cache, obstacle):
    if obstacle == "file":  # stops root too
        cache.touch()
    else:
        cache.mkdir(mode=0o555)
        if os.access(cache, os.W_OK):
            pytest.skip("this user may write to a read-only folder")
    assert compiler.compile_cached(TINY, SM_80).startswith(b"\x7fELF")
    assert list(cache.parent.rglob("*")) == [cache]


COLD_START = """
import multiprocessing, sys
from decoding.kernels.jit import compiler

def start(_):
    together.wait(120)
    return compiler.compile_cached(sys.argv[1], (8, 0))

context = multiprocessing.get_context("fork")
together = context.Barrier(8)
with context.Pool(8) as pool:
    print(pool.map(start, range(8), chunksize=1))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_eight_cold_processes_share_one_cache(cache, nvrtc):
    command = [sys.executable, "-c", COLD_START, TINY]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=300)
    assert ast.literal_eval(output) == [compiler.compile_cached(TINY, SM_80)] * 8
    assert (len(list(cache.iterdir())), nvrtc.call_count) == (1, 0)
