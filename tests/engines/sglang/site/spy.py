"""A plugin for the tests, which writes down each step. What a request's id starts with steers it.

shadow   the distribution of the draw is compared with the one that SGLang's own code gives
retract  the scheduler retracts a request every third step
nan      the third step's logits are NaN
skew     one rank's logits differ from the other's
"""

import collections
import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import torch
from sglang.srt.layers import sampler
from sglang.srt.managers import scheduler
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling import sampling_pipeline

from decoding import DynamicDecodeLayer
from decoding.engines.sglang import hooks

launched = []
prefilling = []
steps_of = collections.Counter()


def register():
    hooks.FIRST_SLOTS = 2  # so that the decoder has to grow while requests run
    info = "sglang.srt.sampling.sampling_batch_info.SamplingBatchInfo"
    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    HookRegistry.register(f"{info}.set_launch_state", note_rows)
    HookRegistry.register(f"{runner}.sample", watch, HookType.AROUND)


def note_rows(_, info, reqs, rows, num_prefill_rows):
    launched[:], prefilling[:] = reqs, reqs[:num_prefill_rows]


def rows_of(prefix):
    return [row for row, req in enumerate(launched) if req.rid.startswith(prefix)]


def stock_distribution(logits, info):
    """Every stage of the stock pipeline but the draw."""
    logits = logits.clone()
    sampling_pipeline._adjust_before_watermark(logits, info)
    probs, order = (logits / info.temperatures).softmax(-1).sort(descending=True, stable=True)
    sampler.top_k_top_p_min_p_filter_sorted_probs_torch(
        probs, info.top_ks, info.top_ps, info.min_ps, info.facts.need_min_p
    )
    return torch.zeros_like(probs).scatter_(1, order, probs / probs.sum(-1, keepdim=True))


@contextlib.contextmanager
def calls_noted(record, results):
    forward, adjust = DynamicDecodeLayer.forward, sampling_pipeline._adjust_before_watermark

    def ours(decoder, logits, slots, bitmask=None):
        record["histories"] = [decoder.output_ids(int(slots[row])) for row in rows_of("skew")]
        results.append(forward(decoder, logits, slots, bitmask, return_probs=True))
        record["drawn"] = results[-1].token_ids.tolist()
        record["ours"] = [launched[row].rid for row in (slots >= 0).nonzero().flatten()]
        record["slots"] = decoder.capacity.max_batch_size
        return results[-1]

    def stock(*args, **kwargs):
        record["stock_ran"] = True
        return adjust(*args, **kwargs)

    with (
        mock.patch.object(DynamicDecodeLayer, "forward", ours),
        mock.patch.object(sampling_pipeline, "_adjust_before_watermark", stock),
    ):
        yield


def watch(sample, runner, logits_output, forward_batch, **options):
    logits, info = logits_output.next_token_logits, forward_batch.sampling_info
    rids, rank = [req.rid for req in launched], get_parallel().tp_rank
    steps_of.update(rids)
    scheduler.TEST_RETRACT = bool(rows_of("retract"))
    for row in rows_of("nan"):
        if steps_of[rids[row]] == 3:
            logits[row] = torch.nan
    for row in rows_of("skew"):
        if rank == 1 and steps_of[rids[row]] <= 3:
            logits[row] = logits[row].roll(1)
    shadowed = rows_of("shadow")
    expected = stock_distribution(logits, info) if shadowed else None

    record, results = {"rids": rids, "ours": [], "stock_ran": False}, []
    with calls_noted(record, results):
        tokens = sample(runner, logits_output, forward_batch, **options)

    record["prefilling"] = [req.rid for req in prefilling]
    if shadowed:
        distances = (results[0].probs - expected).abs().sum(-1) / 2
        record["distances"] = {rids[row]: float(distances[row]) for row in shadowed}
        if info.penalties is not None:  # keeps SGLang's own counts up to date
            info.penalties.commit(tokens)
    with Path(os.environ["SPY_FOLDER"], f"rank{rank}.jsonl").open("a") as file:
        print(json.dumps(record), file=file)
    return tokens
