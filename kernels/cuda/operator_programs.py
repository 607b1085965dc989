"""The programs of the stateless operators, and the layout of their arguments."""

from enum import IntEnum
from typing import Any, NamedTuple

import torch

from decoding.kernels.jit import program
from decoding.kernels.jit.program import Program
from decoding.kernels.layout import Layout, Struct
from decoding.kernels.protocol import TINY, Stage
from decoding.kernels.storage import CORE_FIELDS, CORE_TABLES

POOLED_COUNTERS = 1 << 18
LONGEST_RUN = 1 << 18
"""The most tokens that one block of `penalize_once` takes. It has a shared bit for each."""


class Column(IntEnum):
    """The parameters that may differ from row to row. Those from `TEMPERATURE` on are floats."""

    SEED = 0
    POSITION = 1
    TOP_K = 2
    BANNED_ID = 3
    TOKEN = 4
    TEMPERATURE = 5
    TOP_P = 6
    MIN_P = 7
    THRESHOLD = 8
    PENALTY = 9


class Cell(IntEnum):
    """What a column holds."""

    CONSTANT = 0
    INT32 = 1
    INT64 = 2
    FLOAT32 = 3
    FLOAT16 = 4
    BFLOAT16 = 5


_COLUMN_ARGS = Struct(
    "ColumnArgs",
    sources=f"{len(Column)}Q",  # an address, or the bits of a constant
    strides=f"{len(Column)}q",  # bytes
    kinds=f"{len(Column)}i",
    logits="P",
    row_stride="q",
    vocab="i",
    blocks="i",  # per row
)
_SCAN_ARGS = Struct(
    "ScanArgs",
    _COLUMN_ARGS,
    workspace="P",
    counters="P",  # null for the program's own
    first_counter="i",
    logprobs="i",  # -1 is off
    log_probs="P",
    top_ids="P",
    top_log_probs="P",
)
_SAMPLE_ARGS = Struct(
    "SampleArgs",
    _SCAN_ARGS,
    token_ids="P",
    valid="P",
    probs="P",
    seen="P",
    **dict.fromkeys(("splits_seed", "clipped", "min_p_last", "zero_p_is_greedy"), "i"),
    logprobs_mode="i",
)
_SCORE_ARGS = Struct("ScoreArgs", _SCAN_ARGS, ranks="P")
_HISTORY_ARGS = Struct(
    "HistoryArgs",
    _COLUMN_ARGS,
    output="P",
    history="P",
    history_stride="q",  # bytes
    history_width="i",
    wide_ids="i",
    run="i",  # tokens per block
)

KERNELS = {
    "sample": ("ops/sample.cu", _SAMPLE_ARGS),
    "score": ("ops/score.cu", _SCORE_ARGS),
    "penalize_once": ("ops/history.cu", _HISTORY_ARGS),
    "mark_seen": ("ops/history.cu", _HISTORY_ARGS),
}


class _DeviceLayer(NamedTuple):
    name: str
    stage: Stage
    source: str
    fields: dict[str, torch.dtype]


_LAYERS = (
    _DeviceLayer("repetition", Stage.PENALTY, "ops/repetition.cuh", {"penalty": torch.float32}),
    _DeviceLayer("banned_id", Stage.MASK, "ops/repetition.cuh", {"id": torch.int32}),
    _DeviceLayer("min_p", Stage.EARLY_FILTER, "layers/min_p.cuh", {"min_p": torch.float32}),
    _DeviceLayer(
        "late_min_p", Stage.LATE_FILTER, "layers/late_min_p.cuh", {"min_p": torch.float32}
    ),
    _DeviceLayer("threshold", Stage.LATE_FILTER, "ops/threshold.cuh", {"least": torch.float32}),
)


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def _part(layer: _DeviceLayer, bit: int) -> Any:
    """As much of a layer as `assemble` reads. The class's name is that of the CUDA struct."""
    members = {"_name": layer.name, "_bit": bit, "stage": layer.stage}
    code = {"_device_code": lambda self: program.include(layer.source)}
    return type(f"{_camel(layer.name)}Layer", (), members | code)()


def operator_program(
    kernel: str, table_width: int, dtype: torch.dtype, from_probs: bool = False
) -> Program:
    """The program that holds one of `KERNELS`."""
    layout, parts = Layout(), []
    layout.add("core", CORE_FIELDS, CORE_TABLES)
    constants = {"PooledCounters": POOLED_COUNTERS, "Columns": len(Column)}
    for members in (Column, Cell):
        constants |= {_camel(x.name) + members.__name__: x.value for x in members}
    for place, layer in enumerate(_LAYERS):
        layout.add(layer.name, layer.fields, {})
        parts.append(_part(layer, 1 << place))
        constants[f"{_camel(layer.name)}Bit"] = 1 << place
    names = ", ".join(f"k{name} = {value}" for name, value in constants.items())
    header = f"enum : int {{ {names} }};\n#define TINY {TINY}f\n"
    file, arguments = KERNELS[kernel]
    files, structs = file, (_COLUMN_ARGS, _SCAN_ARGS, arguments)
    core = program.assemble(files, structs, layout, parts, table_width, dtype, from_probs)
    marks = 16 + LONGEST_RUN // 8 if kernel == "penalize_once" else 0
    return core._replace(source=header + core.source, shared_bytes=core.shared_bytes + marks)
