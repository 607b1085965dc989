"""Joins CUDA files and a list of layers into one source, which needs no header."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import torch

from decoding.kernels import protocol
from decoding.kernels.layout import Layout, Struct
from decoding.kernels.protocol import EDITING, TILE, Change, LayerSpec, LogprobsMode, Route, Stage
from decoding.philox import Purpose
from decoding.result import FinishReason

THREADS = 512
RESIDENT_BLOCKS = 2  # per multiprocessor, which leaves a thread 64 registers
_SHORTLIST_SIZE = 6144
_DTYPES = {torch.float32: "kFloat32", torch.float16: "kFloat16", torch.bfloat16: "kBFloat16"}

DEVICE_FOLDER = Path(__file__).parents[1] / "device"
INTRINSICS = '#include "platform/intrinsics.cuh"\n'
"""The one include that a program keeps. Whoever compiles it puts that file, or its like, there."""

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


class Program(NamedTuple):
    """A whole source but for `INTRINSICS`, and what it needs of the compiler and of a launch."""

    source: str
    shared_bytes: int
    options: tuple[str, ...] = ()
    leaner: Callable[[], "Program"] | None = None
    """Gives the same kernels with less shared memory, and slower wide cuts."""

    def within(self, limit: int) -> "Program":
        """This program, for a GPU whose blocks have so many bytes of shared memory."""
        if self.shared_bytes <= limit:
            return self
        if self.leaner:
            return self.leaner().within(limit)
        raise ValueError(
            f"the kernels need {self.shared_bytes:,} bytes of shared memory for this vocabulary, "
            f'and this GPU has {limit:,}; use backend="torch"'
        )


@dataclass(frozen=True, eq=False)
class KernelFile:
    """A `.cu` file, and what the host declares for it."""

    path: str
    kernels: Mapping[str, Struct]
    """Each kernel's one argument."""
    structs: Sequence[Struct] = ()
    """Further structs that the host and the file share."""
    constants: Mapping[str, float] = field(default_factory=dict)
    logits_source: tuple[str, str] = "scan/load.cuh", "whole_row"
    """A header, and its namespace with the functions that read logits: see scan/source.cuh."""
    more_shared_bytes: int = 0
    """What follows `Shared` in shared memory."""


def named(name: str, text: str, line: int = 1) -> str:
    """Mark `text` so that the compiler's messages give this name and the text's own lines."""
    return f'#line {line} "{name}"\n{text}\n'


@functools.cache
def read(name: str) -> str:
    """The text of a file in `kernels/device`."""
    return (DEVICE_FOLDER / name).read_text(encoding="utf-8")


def include(name: str) -> str:
    return f'#include "{name}"\n'


@functools.lru_cache(maxsize=256)
def _split(name: str, text: str) -> list[str]:
    """A file's own passages, and between them the names of the files that it includes."""
    parts, line = _INCLUDE.split(text), 1
    for place in range(0, len(parts), 2):
        passage = parts[place]
        parts[place] = named(name, passage, line) if passage else ""
        line += passage.count("\n") + 1
    return parts


def inline(name: str, generated: Mapping[str, str], seen: set[str]) -> str:
    """A file with what it includes, but for the files in `seen`, which gains the others."""
    if name in seen:
        return ""
    seen.add(name)
    if include(name) == INTRINSICS:
        return INTRINSICS
    parts = _split(name, generated[name] if name in generated else read(name))
    return "".join(inline(x, generated, seen) if i % 2 else x for i, x in enumerate(parts))


def enumerators(members: type[IntEnum], suffix: str = "") -> dict[str, int]:
    """The constants that stand for an enum's members: `END_ID` is `kEndId`."""
    return {f"k{each.name.title().replace('_', '')}{suffix}": each.value for each in members}


def _constants(values: Mapping[str, float]) -> str:
    return "".join(
        f"constexpr {type(x).__name__} {name} = {str(x).lower()};\n" for name, x in values.items()
    )


def _layer_lists(layers: Sequence[LayerSpec], wide: bool) -> str:
    """The macros that call their argument for each layer, and the sets of layers."""

    def macro(name: str, stages: Iterable[Stage]) -> str:
        calls = (
            f"X({x.bit.bit_length() - 1}, {x.name}, {x.struct})"
            for x in layers
            if x.stage in stages
        )
        return f"#define {name}(X) {' '.join(calls)}\n"

    def bits(name: str, stages: Iterable[Stage]) -> str:
        return f"constexpr LayerBits {name} = {sum(x.bit for x in layers if x.stage in stages)};\n"

    return (
        f"using LayerBits = {'unsigned long long' if wide else 'unsigned'};\n"
        + macro("LAYERS", list(Stage))
        + macro("EDIT_LAYERS", [Stage.PENALTY, Stage.EDIT, Stage.FORCE])
        + macro("MASK_LAYERS", [Stage.MASK])
        + bits("kEditingLayers", EDITING)
        + bits("kMaskLayers", [Stage.MASK])
        + bits("kForceLayers", [Stage.FORCE])
        + bits("kEarlyLayers", [Stage.EARLY_FILTER])
        + bits("kLateLayers", [Stage.LATE_FILTER])
        + bits("kReportLayers", [Stage.REPORT])
    )


def assemble(
    file: KernelFile,
    layout: Layout,
    layers: Sequence[LayerSpec],
    table_width: int,
    dtype: torch.dtype,
    from_probs: bool = False,
    shortlist: int = _SHORTLIST_SIZE,
) -> Program:
    """The program of a file's kernels, with the hooks of those of `layers` that have any.

    It is specialised on what is fixed for a decoder, and on nothing that a request chooses.
    """
    layers = sorted((layer for layer in layers if layer.struct), key=lambda layer: layer.stage)
    tiles = -(-table_width // (TILE * THREADS)) * THREADS
    shortlist = shortlist if tiles <= 2048 else 0  # wider rows have no room left for one
    # `Shared` asserts that it fits.
    shared_bytes = 16384 + 2272 + layout.state_stride + 10 * tiles + 8 * shortlist
    constants = {
        **{name: place for place, name in enumerate(_DTYPES.values())},
        "kDtype": list(_DTYPES).index(dtype),
        "kFromProbs": bool(from_probs),
        "kThreads": THREADS,
        "kResidentBlocks": RESIDENT_BLOCKS,
        "kTableWidth": table_width,
        "kSharedBytes": shared_bytes,
        "kStateBytes": layout.state_stride,
        "kShortlistSize": shortlist,
        "kMaxCandidates": protocol.MAX_CANDIDATES,
        "kRewindWindow": protocol.REWIND_WINDOW,
        "kAttempts": protocol.ATTEMPTS,
        "kRejectFrom": protocol.REJECT_FROM,
        "kShiftFrom": protocol.SHIFT_FROM,
        "kWeightless": protocol.WEIGHTLESS,
        "kMaxAssumed": protocol.MAX_ASSUMED,
        "kAssumesDrafts": False,
        "kLongChanges": False,  # whether a sequence may gain any number of tokens at once
        **file.constants,
    }
    for members in (FinishReason, LogprobsMode, Route, Change, Purpose):
        constants |= enumerators(members)
    structs = (each for struct in (*file.kernels.values(), *file.structs) for each in struct.needs)
    wide = layout.sections["core"].fields["uses"][0] is torch.int64
    config = _constants(constants) + "".join(struct.source for struct in dict.fromkeys(structs))
    header, namespace = file.logits_source
    generated = {
        "generated/program.cu": include("generated/config.cuh") + include(file.path),
        "generated/config.cuh": config + layout.source() + _layer_lists(layers, wide),
        "generated/source.cuh": f"{include(header)}#define LOGITS_SOURCE {namespace}",
        # The scan includes the first, so those layers cannot build on the selection.
        "generated/editing_layers.cuh": "".join(x.header for x in layers if x.stage in EDITING),
        "generated/layers.cuh": include("generated/editing_layers.cuh")
        + "".join(x.header for x in layers if x.stage not in EDITING),
    }
    # Each inlined copy of a user's edit must round alike.
    options = () if all(layer.built_in for layer in layers) else ("--fmad=false",)
    source = inline("generated/program.cu", generated, set())
    leaner = functools.partial(assemble, file, layout, layers, table_width, dtype, from_probs, 0)
    shared_bytes += file.more_shared_bytes
    return Program(source, shared_bytes, options, leaner if shortlist else None)
