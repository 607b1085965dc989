"""The emulator reports the faults that a GPU would hide, or hang on."""

import ctypes
import shutil

import pytest

from decoding.kernels.jit.program import Program
from tests.emulator import EMULATOR

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the kernel emulator needs g++")

KERNELS = """
constexpr int kDtype = 0, kFloat16 = 1;
struct Args { int split; };
static volatile int sink;
__attribute__((noinline)) void meet() { __syncthreads(); }

KERNEL two_barriers(const Args args) {
  if (threadIdx.x < args.split) { sink = 1; __syncthreads(); sink = 2; }
  else { sink = 3; __syncthreads(); sink = 4; }
}
KERNEL two_callers(const Args args) {
  if (threadIdx.x < args.split) { sink = 1; meet(); sink = 2; }
  else { sink = 3; meet(); sink = 4; }
}
KERNEL one_barrier(const Args args) {
  bool first = threadIdx.x < args.split;
  if (first) sink = 1;
  __syncthreads();
  if (first) sink = 2;
}
KERNEL leave_early(const Args args) {
  if (threadIdx.x < args.split) __syncthreads();
}
KERNEL overrun(const Args args) { shared_memory[args.split] = 0; }
"""


def run(kernel, split):
    EMULATOR.launcher(Program(KERNELS, shared_bytes=96), kernel)(2, ctypes.c_int(split))


@pytest.mark.parametrize(
    ("kernel", "harmless", "fault"),
    [
        ("two_barriers", 64, "halves of a 64-lane wave"),
        ("two_callers", 64, "halves of a 64-lane wave"),
        ("leave_early", 512, "in vain"),
        ("overrun", 95, "overrun"),
    ],
)
def test_a_fault_ends_the_launch_and_the_next_one_runs(kernel, harmless, fault):
    with pytest.raises(AssertionError, match=fault):
        run(kernel, 96)
    run(kernel, harmless)


def test_the_halves_of_a_wave_may_part_between_barriers():
    run("one_barrier", 96)
