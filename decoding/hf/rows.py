"""Which of the caller's `params` and seeds each row of a loop gets."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from decoding.hf.call import Call, callers
from decoding.hf.settings import samples
from decoding.params import SamplingParams

Stage = tuple[int, ...]
"""Tells apart the loops that one call runs for a sequence. The first has only zeros."""


class Rows(NamedTuple):
    """Where a loop's rows belong in the call. A prompt's sequences are adjacent."""

    prompts: int
    sequences: int
    sequence_of_row: Sequence[int]
    stage_of_row: Sequence[Stage]


def _whisper_rows(model: Any, rows: int) -> Rows | None:
    """Whisper runs a loop for each window and each retry, on just the clips that need it."""
    window = next(callers("WhisperGenerationMixin.generate_with_fallback"), None)
    if window is None or window["self"] is not model:
        return None
    segments = next(callers("WhisperGenerationMixin.generate"))["current_segments"]
    seek = window["seek"].tolist()
    clips = [window["batch_idx_map"][row] for row in window["fallback_index_map"]]
    clips += clips[-1:] * (rows - len(clips))  # the padding of a static cache
    # A window may fail to advance `seek`, but then it adds a segment.
    stages = [(seek[clip], len(segments[clip]), window["fallback_idx"]) for clip in clips]
    return Rows(window["batch_size"], len(seek), clips, stages)


def _codebooks(model: Any) -> int:
    """How many rows of the loop make up one sequence."""
    config = model.config
    if config.model_type == "dia":
        return int(config.decoder_config.num_channels)
    if config.model_type.startswith("musicgen"):
        return int(getattr(config, "decoder", config).num_codebooks)
    return 1


def rows_of(call: Call, rows: int, stage: Stage = ()) -> Rows:
    if whisper := _whisper_rows(call.model, rows):
        return whisper
    each = max(call.config.num_beams or 1, call.config.num_return_sequences or 1)
    return Rows(max(rows // each // _codebooks(call.model), 1), rows, range(rows), [stage] * rows)


def derived_seed(seed: int, stage: Stage) -> int:
    """The seed of an independent stream; `seed` itself for the first stage."""
    if not any(stage):
        return seed
    digest = hashlib.blake2b(repr((seed % 2**64, *stage)).encode(), digest_size=8).digest()
    return int.from_bytes(digest)


def check_seeds(seed: Any, params: list[SamplingParams] | None, prompts: int) -> list[int] | None:
    """The caller's `seed` as a list: one for the batch, or one for each prompt."""
    if seed is None:
        return None
    if any(item.seed is not None for item in params or ()):
        raise ValueError("pass either seed, or params with seeds, but not both")
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    many = isinstance(seed, Sequence) and not isinstance(seed, str)
    if many and len(seed) != prompts:
        raise ValueError(f"seed has {len(seed)} entries for {prompts} prompts")
    seeds = list(seed) if many else [seed]
    for value in seeds:
        if not (isinstance(value, int) and -(2**63) <= value < 2**64):
            raise ValueError(f"seed must hold integers from -2^63 to 2^64 - 1, not {value!r:.80}")
    return seeds


def per_sequence(
    params: list[SamplingParams], seeds: list[int] | None, count: int
) -> list[SamplingParams]:
    """The parameters of `count` sequences. Those that share a seed get independent streams."""
    if seeds and len(seeds) < len(params):
        streams = SamplingParams(seed=seeds[0]).split(count)
        params = [p for p in params for _ in range(count // len(params))]
        return [p.model_copy(update={"seed": s.seed}) for p, s in zip(params, streams, strict=True)]
    if seeds:
        pairs = zip(params * (len(seeds) // len(params)), seeds, strict=True)
        params = [p.model_copy(update={"seed": seed}) for p, seed in pairs]
    return [copy for p in params for copy in p.split(count // len(params))]


def per_row(
    params: list[SamplingParams], seeds: list[int] | None, rows: Rows
) -> list[SamplingParams]:
    if not any(map(samples, params)):
        # Any seed will do, and leaves torch's generator alone, as stock does.
        seeded = [p.model_copy(update={"seed": 0}) for p in params]
        return [seeded[i * len(params) // rows.sequences] for i in rows.sequence_of_row]
    sequences, each = per_sequence(params, seeds, rows.sequences), []
    for sequence, stage in zip(rows.sequence_of_row, rows.stage_of_row, strict=True):
        p = sequences[sequence]
        if p.seed is not None and any(stage):
            p = p.model_copy(update={"seed": derived_seed(p.seed, stage)})
        each.append(p)
    return each
