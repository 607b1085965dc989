"""The sources that would be compiled."""

import re
from unittest import mock

from decoding import DynamicDecodeLayer
from decoding.bench.local_ranks import run_ranks
from decoding.kernels.cuda.operator_programs import FILES, operator_program
from decoding.kernels.jit.program import DEVICE_FOLDER
from decoding.kernels.protocol import Driver
from tests.emulator import Emulator, emulated


def all_kernels():
    sources = (path.read_text() for path in DEVICE_FOLDER.rglob("*.cu"))
    return {name for text in sources for name in re.findall(r"^KERNEL (\w+)", text, re.MULTILINE)}


def programs_of(load):
    """The program of each kernel that `load()` asks for. Nothing is compiled."""
    programs = {}

    def launcher(self, program, kernel):
        programs[kernel] = program
        return lambda *values: None

    with emulated(), mock.patch.object(Emulator, "launcher", launcher):
        load()
    return programs


def every_program(vocab, dtype):
    """The program of every kernel in `kernels/device`, with the longest list of layers."""
    sizes = {"max_batch_size": 1, "vocab_size": vocab, "device": "cpu", "dense_bias": True}

    def load():
        run_ranks(1, lambda ranks: DynamicDecodeLayer(**sizes, process_group=ranks).warmup(dtype))
        backend = DynamicDecodeLayer(**sizes, max_beam_width=256)._slots.backend
        for driver in Driver:
            backend.warmup(driver, dtype)

    programs = programs_of(load)
    for kernel, file in FILES.items():
        width = 2048 if file.path == "ops/history.cu" else -(-vocab // 2048) * 2048
        programs[kernel] = operator_program(kernel, width, dtype)
    assert set(programs) == all_kernels(), "`every_program` must learn how to load a new kernel"
    return programs
