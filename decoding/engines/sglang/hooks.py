"""Where SGLang calls the plugin. Only a scheduler's process ever runs these hooks."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers import sampler
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.sampling.grammar_mask import build_grammar_mask
from sglang.srt.sampling.penalties import _stop_token_ids
from sglang.srt.sampling.watermarking.runtime import watermark_pool_values
from sglang.srt.utils.async_probe import sanitize_nan_logits
from sglang.srt.utils.device import async_h2d

from decoding import DynamicDecodeLayer
from decoding.engines.extras import short_message
from decoding.engines.sglang import settings, tested
from decoding.engines.sglang.engine import LOGGER, Engine, Req, log
from decoding.engines.sglang.pipeline import Pipeline
from decoding.engines.sglang.slots import Slots

FIRST_SLOTS = 256
MAX_LOGPROBS = 32
_SPARE_TOKENS = 8  # the overlap scheduler samples past a request's end, and no slot may fill up


class Plugin:
    """The hooks, and what they know of the process's target model."""

    def __init__(self) -> None:
        self._pipeline: Pipeline | None = None
        self._refusal: str | None = None
        self._samples = False

    def attach(self, _: None, runner: Any) -> None:
        """After the runner has made its sampling pipeline."""
        if runner.is_draft_worker or not runner.is_generation:
            return
        self._pipeline, self._refusal = None, _refusal(runner)
        if self._refusal is None:
            try:
                self._pipeline = runner.sampling_pipeline = _pipeline(runner)
            except ValueError as error:
                self._refusal = f"a model beyond our limits ({short_message(error)})"
        self._samples = self._pipeline is not None and runner.pp_group.is_last_rank
        if get_parallel().tp_rank != 0 or not runner.pp_group.is_last_rank:
            logging.getLogger(LOGGER).disabled = True  # every rank would say the same
        if self._refusal:
            log.once(f"with {self._refusal}, the stock sampler serves all requests")
        else:
            log.info("took over SGLang's penalties, grammar masks, bias, sampling and log-probs")

    def screen(self, queue: Callable[[Any, Req], None], scheduler: Any, req: Req) -> None:
        """Around the last step of a request's arrival, which every rank takes."""
        if message := self._turn_down(req):
            req.set_finish_with_abort(message)
            scheduler._add_request_to_queue(req)
        else:
            queue(scheduler, req)

    def admit(self, _: None, pool: Any, reqs: list[Req]) -> None:
        if self._pipeline and self._samples:
            self._pipeline.slots.admit(reqs)

    def release(self, _: None, pool: Any, req: Req) -> None:
        if self._pipeline:
            self._pipeline.slots.release(req)

    def launch(self, _: None, info: Any, reqs: list[Req], *args: Any, **kwargs: Any) -> None:
        """Before each step. SGLang's sampler itself is not told whose rows it gets."""
        if self._pipeline:
            self._pipeline.launched = reqs

    def _turn_down(self, req: Req) -> str | None:
        if self._pipeline:
            return self._pipeline.slots.refusal(req)
        return settings.refusal(req, self._refusal) if self._refusal else None


def install() -> None:
    plugin = Plugin()
    for target, hook in (
        ("model_executor.model_runner.ModelRunner.init_sampling_pipeline", plugin.attach),
        ("sampling.sampling_params_pool.SamplingParamsPool.write", plugin.admit),
        ("sampling.sampling_params_pool.SamplingParamsPool.release", plugin.release),
        ("sampling.sampling_batch_info.SamplingBatchInfo.set_launch_state", plugin.launch),
    ):
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AFTER)
    arrival = "sglang.srt.managers.scheduler.Scheduler._finish_generate_request"
    HookRegistry.register(arrival, plugin.screen, HookType.AROUND)


def _refusal(runner: Any) -> str | None:
    """Why this server keeps its stock sampler, if it does."""
    if not runner.spec_algorithm.is_none():
        return "speculative decoding"  # each of SGLang's drafters has an acceptance of its own
    if get_exec().deterministic.enable_deterministic_inference:
        return "deterministic inference"  # its log-probs must equal a prefill's bit for bit
    if get_exec().dllm.dllm_algorithm is not None:
        return "a diffusion model"
    if runner.device not in ("cpu", "cuda") or torch.version.hip:
        return "an accelerator that is not NVIDIA's"
    if type(runner.sampler) is not sampler.Sampler:
        return "a custom sampling backend"
    if hooked := tested.hooked_by_others(HookRegistry._hooks):
        return f"another plugin's hook on {hooked}"
    return None


def _later_refusal(runner: Any) -> str | None:
    """The same, for what a runner may gain after it has made its pipeline."""
    if runner.sampling_observer is not None:
        return "a sampling observer"
    if runner.uocr_greedy_graph is not None:
        return "a model that samples inside its graph"
    return None


def _pipeline(runner: Any) -> Pipeline:
    vocab_size, device = runner.model_config.vocab_size, runner.device
    max_rows, max_tokens = runner.req_to_token_pool.req_to_token.shape
    engine = Engine(
        vocab_size=vocab_size,
        refusal=functools.partial(_later_refusal, runner),
        is_watermarked=lambda req: runner.watermark is not None and watermark_pool_values(req)[0],
        stop_token_ids=lambda req: _stop_token_ids(req, vocab_size),
        grammar_mask=functools.partial(build_grammar_mask, vocab_size=vocab_size, device=device),
        check_nan=functools.partial(sanitize_nan_logits, msg="sampler: model logits"),
        to_device=functools.partial(async_h2d, dtype=torch.int64, device=device),
        original_logprobs=sampler.SGLANG_RETURN_ORIGINAL_LOGPROB,
        sampling_ranks=torch.distributed.get_world_size(runner.sampler.tp_sync_group),
        always_syncs=sampler.SYNC_TOKEN_IDS_ACROSS_TP,
    )

    def build(slots: int) -> DynamicDecodeLayer:
        return DynamicDecodeLayer(
            slots,
            vocab_size,
            max_seq_len=max_tokens + _SPARE_TOKENS,
            device=device,
            max_rows=max(slots, max_rows),
            max_logprobs=MAX_LOGPROBS,
            max_draft_tokens=0,
            prompt_placeholders=True,
        )

    # SGLang has seeded torch with --random-seed, alike on all ranks. Replicas must not draw alike.
    seed = f"{torch.initial_seed()} {get_parallel().dp_rank} {get_parallel().attn_dp_rank}"
    # The earlier stages of a pipeline only check requests, to turn down the same ones as the last.
    samples = runner.pp_group.is_last_rank
    slots = Slots(engine, build, min(FIRST_SLOTS, max_rows) if samples else 1, seed)
    if samples:
        slots.decoder.warmup(torch.float32)
    return Pipeline(runner.sampling_pipeline, engine, slots)
