"""Joins the CUDA sources and a list of layers into one program."""

import functools
from collections.abc import Iterable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import torch

from decoding.kernels import protocol
from decoding.kernels.layout import STATE_BYTES, Layout, Struct
from decoding.kernels.protocol import Change, LogprobsMode, Part, Route, Stage
from decoding.philox import Purpose
from decoding.result import FinishReason

TILE = 256
THREADS = 512
RESIDENT_BLOCKS = 2  # per multiprocessor, which leaves a thread 64 registers
DTYPES = {torch.float32: "kFloat32", torch.float16: "kFloat16", torch.bfloat16: "kBFloat16"}

INTRINSICS = "#include <intrinsics.cuh>\n"  # whoever compiles a program puts that file here
_SELECTION = (
    "summarize.cuh",
    "scan.cuh",
    "view.cuh",
    "bins.cuh",
    "list.cuh",
    "rank.cuh",
    "raw_search.cuh",
    "draw.cuh",
    "report.cuh",
)


class Program(NamedTuple):
    """A whole source but for `intrinsics.cuh`, and the shared memory that its kernels need."""

    source: str
    shared_bytes: int


def named(name: str, text: str) -> str:
    """Mark `text` so that the compiler's messages give this name and the text's own lines."""
    return f'#line 1 "{name}"\n{text}\n'


@functools.cache
def read(name: str) -> str:
    """One of the CUDA files of this package."""
    return named(name, (Path(__file__).parents[1] / name).read_text(encoding="utf-8"))


def _enum(members: type[IntEnum]) -> str:
    names = (f"k{member.name.title().replace('_', '')} = {member.value}" for member in members)
    return f"enum : int {{ {', '.join(names)} }};\n"


def _layer_lists(layers: Sequence[Part]) -> str:
    def macro(name: str, stages: Sequence[Stage]) -> str:
        calls = (
            f"X({layer._bit.bit_length() - 1}, {layer._name}, {type(layer).__name__})"
            for layer in layers
            if layer.stage in stages
        )
        return f"#define {name}(X) {' '.join(calls)}\n"

    def bits(name: str, stages: Sequence[Stage]) -> str:
        mask = sum(layer._bit for layer in layers if layer.stage in stages)
        return f"constexpr unsigned {name} = {mask};\n"

    return (
        macro("LAYERS", list(Stage))
        + macro("EDIT_LAYERS", [Stage.PENALTY, Stage.EDIT])
        + macro("MASK_LAYERS", [Stage.MASK])
        + bits("kEditingLayers", [Stage.PENALTY, Stage.EDIT, Stage.MASK])
        + bits("kMaskLayers", [Stage.MASK])
        + bits("kEarlyLayers", [Stage.EARLY_FILTER])
        + bits("kLateLayers", [Stage.LATE_FILTER])
    )


def assemble(
    files: Sequence[str],
    structs: Iterable[Struct],
    layout: Layout,
    layers: Sequence[Part],
    table_width: int,
    dtype: torch.dtype,
    from_probs: bool = False,
) -> Program:
    """The program whose kernels are in `files` and take `structs`.

    It is specialised on what is fixed for a decoder, and on nothing that a request chooses.
    """
    codes = {layer._name: layer._device_code() for layer in layers}
    layers = sorted((x for x in layers if codes[x._name]), key=lambda layer: layer.stage)

    def code(edits: bool) -> str:
        chosen = (codes[x._name] or "" for x in layers if (x.stage <= Stage.MASK) == edits)
        return "".join(dict.fromkeys(chosen))  # layers may share a file

    tiles = -(-table_width // (TILE * THREADS)) * THREADS
    shared_bytes = 16384 + 2688 + 10 * tiles  # `Shared` asserts that it fits
    header = f"""
enum : int {{ {", ".join(DTYPES.values())} }};
constexpr int kDtype = {DTYPES[dtype]};
constexpr bool kFromProbs = {str(from_probs).lower()};
constexpr int kThreads = {THREADS}, kResidentBlocks = {RESIDENT_BLOCKS};
constexpr int kTableWidth = {table_width};
constexpr int kSharedBytes = {shared_bytes}, kStateBytes = {STATE_BYTES};
constexpr int kRewindWindow = {protocol.REWIND_WINDOW}, kAttempts = {protocol.ATTEMPTS};
constexpr float kRejectFrom = {protocol.REJECT_FROM}, kShiftFrom = {protocol.SHIFT_FROM};
"""
    header += "".join(map(_enum, (FinishReason, LogprobsMode, Route, Change, Purpose)))
    header += "".join(struct.source for struct in structs) + layout.source() + _layer_lists(layers)
    parts = [
        named("generated", header),
        INTRINSICS,
        *map(read, ("random.cuh", "row.cuh", "shared.cuh", "load.cuh")),
        code(edits=True),
        *map(read, ("edits.cuh", *_SELECTION)),
        code(edits=False),
        *map(read, ("hooks.cuh", *files)),
    ]
    return Program("".join(parts), shared_bytes)
