"""The programs of the stateless operators, and the layout of their arguments."""

from enum import IntEnum

import torch

from decoding.kernels.jit.program import KernelFile, Program, assemble, enumerators, include
from decoding.kernels.layout import Struct
from decoding.kernels.operators import POLICY_WORDS, Column
from decoding.kernels.protocol import TINY, LayerSpec, Stage
from decoding.kernels.storage import core_layout

POOLED_COUNTERS = 1 << 18
LONGEST_RUN = 1 << 18
"""The most tokens that one block of `penalize_once` takes. It has a shared bit for each."""
MAX_LISTED = 2048
"""The widest `kept_ids` whose logits a block gathers. A wider one becomes a mask."""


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
    generator_offset="q",  # -1, or the seed is that of torch's generator, which has come this far
)
_SCORE_ARGS = Struct("ScoreArgs", _SCAN_ARGS, ranks="P", policies="P")
GROUPS = Struct("Groups", stride="q", row_stride="q", size="I")
LISTS = Struct("Lists", ids="P", stride="q", width="i", wide="i", masks="P")
_TRAINING_ARGS = Struct(
    "TrainingArgs", _SAMPLE_ARGS, groups=GROUPS, lists=LISTS, entropy="P", policies="P"
)
_GRADIENT_ARGS = Struct(
    "GradientArgs",
    logits="P",
    output="P",  # null for the logits themselves
    groups=GROUPS,
    lists=LISTS,
    policies="P",
    of_log_probs="P",
    log_probs_stride="q",
    of_entropy="P",
    entropy_stride="q",
    vocab="i",
    blocks="i",  # per row
    run="i",  # tokens per block
    mask_words="i",
)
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


def _layer(place: int, name: str, stage: Stage, header: str) -> LayerSpec:
    struct = f"{name.title().replace('_', '')}Layer"
    return LayerSpec(name, 1 << place, stage, struct, include(header), built_in=True)


# Layers that exist on the device alone, with their fields. `plan_sample` fills those in.
_LAYERS = {
    _layer(0, "repetition", Stage.PENALTY, "ops/repetition.cuh"): {"penalty": torch.float32},
    _layer(1, "banned_id", Stage.MASK, "ops/repetition.cuh"): {"id": torch.int32},
    _layer(2, "min_p", Stage.EARLY_FILTER, "layers/min_p.cuh"): {"min_p": torch.float32},
    _layer(3, "late_min_p", Stage.LATE_FILTER, "layers/late_min_p.cuh"): {"min_p": torch.float32},
    _layer(4, "threshold", Stage.LATE_FILTER, "ops/threshold.cuh"): {"least": torch.float32},
    _layer(5, "token_bitmask", Stage.MASK, "layers/token_bitmask.cuh"): {},
}
_CONSTANTS = {
    "kPooledCounters": POOLED_COUNTERS,
    "kColumns": len(Column),
    "kTiny": TINY,
    "kMaxListed": MAX_LISTED,
    "kPolicyWords": POLICY_WORDS,
    **enumerators(Column, "Column"),
    **enumerators(Cell, "Cell"),
    **{f"k{layer.struct}Bit": layer.bit for layer in _LAYERS},
}


def _file(path: str, kernels: dict[str, Struct], more_shared_bytes: int = 0) -> KernelFile:
    return KernelFile(
        path, kernels, (_SCAN_ARGS, GROUPS, LISTS), _CONSTANTS, more_shared_bytes=more_shared_bytes
    )


_HISTORY = dict.fromkeys(("penalize_once", "mark_seen"), _HISTORY_ARGS)
FILES = {
    "sample": _file("ops/sample.cu", {"sample": _SAMPLE_ARGS}),
    "score": _file("ops/score.cu", {"score": _SCORE_ARGS}),
    "penalize_once": _file("ops/history.cu", _HISTORY, 16 + LONGEST_RUN // 8),
    "mark_seen": _file("ops/history.cu", _HISTORY),
    "score_for_training": _file("ops/training.cu", {"score_for_training": _TRAINING_ARGS}),
    "write_gradient": _file("ops/gradient.cu", {"write_gradient": _GRADIENT_ARGS}),
}
_SELECTING = "sample", "score", "score_for_training"
_TRAINING_LAYERS = "min_p", "late_min_p", "token_bitmask"


def operator_program(
    kernel: str, table_width: int, dtype: torch.dtype, from_probs: bool = False
) -> Program:
    """The program that holds one of the kernels of `FILES`."""
    layout = core_layout(len(_LAYERS))
    for layer, fields in _LAYERS.items():
        layout.add(layer.name, fields, {})
    if kernel == "score_for_training":
        layers = [layer for layer in _LAYERS if layer.name in _TRAINING_LAYERS]
    else:
        layers = [layer for layer in _LAYERS if layer.name != "token_bitmask"]
    arguments = FILES[kernel], layout, layers, table_width, dtype, from_probs
    return assemble(*arguments) if kernel in _SELECTING else assemble(*arguments, shortlist=0)
