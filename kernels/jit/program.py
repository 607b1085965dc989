"""Joins the CUDA sources and a list of layers into one program."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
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

DEVICE_FOLDER = Path(__file__).parents[1] / "device"
INTRINSICS = '#include "platform/intrinsics.cuh"\n'
"""The one include that a program keeps. Whoever compiles it puts that file, or its like, there."""

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


class Program(NamedTuple):
    """A whole source but for `INTRINSICS`, and what it needs of the compiler and of a launch."""

    source: str
    shared_bytes: int
    options: tuple[str, ...] = ()


class LogitsSource(NamedTuple):
    """A header, and its namespace with the functions that read logits: see scan/source.cuh."""

    header: str = "scan/load.cuh"
    namespace: str = "whole_row"


def named(name: str, text: str, line: int = 1) -> str:
    """Mark `text` so that the compiler's messages give this name and the text's own lines."""
    return f'#line {line} "{name}"\n{text}\n'


@functools.cache
def read(name: str) -> str:
    """The text of a file in `kernels/device`."""
    return (DEVICE_FOLDER / name).read_text(encoding="utf-8")


def include(name: str) -> str:
    return f'#include "{name}"\n'


def inline(name: str, generated: Mapping[str, str], seen: set[str]) -> str:
    """A file with what it includes, but for the files in `seen`, which gains the others."""
    if name in seen:
        return ""
    seen.add(name)
    if include(name) == INTRINSICS:
        return INTRINSICS
    text = generated[name] if name in generated else read(name)
    parts, line = [], 1
    for place, part in enumerate(_INCLUDE.split(text)):
        if place % 2:
            parts.append(inline(part, generated, seen))
            line += 1
        elif part:
            parts.append(named(name, part, line))
            line += part.count("\n")
    return "".join(parts)


def _enum(members: type[IntEnum]) -> str:
    names = (f"k{member.name.title().replace('_', '')} = {member.value}" for member in members)
    return f"enum : int {{ {', '.join(names)} }};\n"


def _layer_lists(layers: Sequence[Part]) -> str:
    def macro(name: str, stages: Sequence[Stage]) -> str:
        calls = (
            f"X({layer._bit.bit_length() - 1}, {layer._name}, {layer._name + '::Fused' if getattr(layer, '_user_code', None) else type(layer).__name__})"
            for layer in layers
            if layer.stage in stages
        )
        return f"#define {name}(X) {' '.join(calls)}\n"

    def bits(name: str, stages: Sequence[Stage]) -> str:
        mask = sum(layer._bit for layer in layers if layer.stage in stages)
        return f"constexpr LayerBits {name} = {mask};\n"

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
    kernels: str,
    structs: Iterable[Struct],
    layout: Layout,
    layers: Sequence[Part],
    table_width: int,
    dtype: torch.dtype,
    from_probs: bool = False,
    constants: str = "",
    source: LogitsSource = LogitsSource(),  # noqa: B008
) -> Program:
    """The program whose kernels are in the file `kernels`, and take `structs`.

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
using LayerBits = unsigned;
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
    generated = {
        "generated/program.cu": include("generated/config.cuh") + include(kernels),
        "generated/config.cuh": constants + header,
        "generated/source.cuh": f"{include(source.header)}#define LOGITS_SOURCE {source.namespace}",
        "generated/editing_layers.cuh": code(edits=True),
        "generated/layers.cuh": include("generated/editing_layers.cuh") + code(edits=False),
    }
    options = ("--fmad=false",) * any(getattr(x, "_user_code", None) for x in layers)
    return Program(inline("generated/program.cu", generated, set()), shared_bytes, options)
