"""Which versions and settings of vLLM the plugin serves. With the others it stays out."""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

TESTED_SERIES = "0.35"
MAX_LOGPROBS = 512  # the most that a decoder reports

# The parameters of what the plugin wraps, overrides or calls. None of it is a stable interface, and
# forks keep the version's number.
_FRONT_END = {
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": "self",
    "vllm.v1.engine.input_processor:InputProcessor._validate_params": "self params supported_tasks",
}
_SAMPLE = "vllm.v1.worker.gpu.sample"
_REJECTION = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"
_WORKER = {
    f"{_SAMPLE}.sampler:Sampler.add_request": "self req_idx sampling_params",
    f"{_SAMPLE}.sampler:Sampler.apply_staged_writes": "self",
    f"{_SAMPLE}.sampler:Sampler.get_logprobs_dims": "self idx_mapping_np",
    f"{_SAMPLE}.sampler:Sampler.__call__": "self logits input_batch",
    f"{_SAMPLE}.output:SamplerOutput": "sampled_token_ids logprobs_tensors num_nans num_sampled "
    "num_rejected sampling_mask_tensors",
    f"{_SAMPLE}.logits_processor.interface:LogitsContext": "expanded_idx_mapping idx_mapping "
    "idx_mapping_np expanded_local_pos input_ids pos seq_lens_upper_bound_np",
    f"{_SAMPLE}.logprob:compute_topk_scores": "logits num_logprobs sampled_token_ids cu_num_logits "
    "logprob_token_ids_state expanded_idx_mapping max_per_req_token_ids logits_mode",
    "vllm.v1.outputs:LogprobsTensors": "logprob_token_ids logprobs selected_token_ranks "
    "cu_num_generated_tokens cu_num_generated_tokens_tensor",
    f"{_REJECTION}:RejectionSampler.__call__": "self logits input_batch draft_logits",
    f"{_REJECTION}:RejectionSampler._verify": "self logits draft_logits draft_sampled pos "
    "cu_num_logits idx_mapping idx_mapping_np expanded_idx_mapping expanded_local_pos "
    "seq_lens_upper_bound_np",
    f"{_REJECTION}:RejectionSampler._get_logprobs_tensors": "self sampled num_sampled logits "
    "cu_num_logits cu_num_logits_np expanded_idx_mapping logprobs_dims",
    # A field that is not here could be a sampler that we would drop in silence.
    "vllm.sampling_params:SamplingParams": """
        n presence_penalty frequency_penalty repetition_penalty temperature watermarking top_p top_k
        min_p seed stop stop_token_ids ignore_eos max_tokens min_tokens logprobs prompt_logprobs
        prompt_logprob_token_ids prompt_logprob_start logprob_token_ids flat_logprobs detokenize
        skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind
        stream_interval skip_clone output_text_buffer_length _eos_token_id _all_stop_token_ids
        _watermarking_skipped _stop_token_ids_set structured_outputs logit_bias allowed_token_ids
        extra_args bad_words _bad_words_token_ids _detokenize_logprobs skip_reading_prefix_cache
        thinking_token_budget repetition_detection routed_experts_prompt_start
        trace_decode_token_ids
    """,
}


def front_end_difference() -> str | None:
    """How this vLLM differs from the tested one, as far as any process can see."""
    from vllm import __version__

    if not __version__.startswith(f"{TESTED_SERIES}."):
        return f"this is vLLM {__version__}, and the plugin was tested with {TESTED_SERIES}"
    return hook_difference(_FRONT_END)


def worker_difference() -> str | None:
    """The same for the modules that only a worker may import."""
    return hook_difference(_WORKER)


def hook_difference(hooks: Mapping[str, str]) -> str | None:
    for name, expected in hooks.items():
        try:
            found = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except (ImportError, AttributeError):
            return f"{name} is missing, unlike in vLLM {TESTED_SERIES}"
        if found != expected.split():
            return f"{name} has other parameters than in vLLM {TESTED_SERIES}"
    return None


def unserved_setting(config: Any) -> str | None:
    """What in a `VllmConfig` needs vLLM's own sampler for every request."""
    model, speculation = config.model_config, config.speculative_config
    if model.is_diffusion:
        return "a diffusion model"
    if config.watermark_config is not None:
        return "watermarking"
    if model.enable_trace_replay:
        return "--enable-trace-replay"
    if model.return_sampling_mask:
        return "--return-sampling-mask"
    if config.parallel_config.enable_batch_sharded_sampling:
        # A request moves between ranks, and its slot would not follow.
        return "--enable-batch-sharded-sampling"
    if model.logprobs_mode == "processed_logits":
        return "--logprobs-mode processed_logits"
    if model.logprobs_mode == "processed_logprobs" and not 0 <= model.max_logprobs <= MAX_LOGPROBS:
        return f"processed log-probs with --max-logprobs above {MAX_LOGPROBS}"
    if speculation is not None and speculation.rejection_sample_method != "standard":
        return f"rejection_sample_method={speculation.rejection_sample_method}"
    return None
