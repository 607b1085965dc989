"""Whether this SGLang has the code that the plugin was tested with.

A signature would not show that SGLang has gained a parameter or changed a rule, and either would
give wrong tokens. So the source is compared: a release that leaves it alone is served.
"""

import inspect
import pkgutil
import zlib
from collections.abc import Collection

from decoding.engines.sglang.engine import log

VERSION = "1.0.1"

# The CRC-32 of each one's source. Names are under `sglang.srt`.
REPLACED = {
    "sampling.sampling_pipeline.SamplingPipeline.sample": 0x8F3C3FC3,
    "sampling.sampling_pipeline._adjust_before_watermark": 0x0ADAD964,
    "sampling.sampling_pipeline._adjust_after_watermark": 0xA2987BC1,
    "sampling.penalties.PenaltyRows.apply": 0x202B5D01,
    "sampling.penalties._compute_logit_penalties": 0xF31AAD40,
    "sampling.grammar_mask.apply_grammar_mask": 0x1FCCE10B,
    "sampling.logit_bias.apply_logit_bias": 0x8050FA41,
    "layers.sampler.Sampler.forward": 0xB0815BB3,
    "layers.sampler.Sampler._sample_from_probs": 0xA6ED6EA4,
    "layers.sampler.top_k_top_p_min_p_filter_sorted_probs_torch": 0x6751FBFA,
    "layers.logprob_processor.OutputLogprobProcessor.compute_logprobs": 0x4C2D7D50,
}
RELIED_ON = {
    "sampling.sampling_params.SamplingParams": 0xB122DBE2,
    "sampling.sampling_params_pool.SamplingParamsPool": 0xD71F9580,
    "sampling.sampling_batch_info.SamplingBatchInfo": 0x1E07E5E2,
    "sampling.penalties._stop_token_ids": 0x6F01D384,
    "sampling.grammar_mask.build_grammar_mask": 0xDC99A965,
    "sampling.watermarking.runtime.watermark_pool_values": 0xA226E711,
    "layers.sampler.Sampler._sync_token_ids_across_tp": 0xDCCC2756,
    "utils.async_probe.sanitize_nan_logits": 0x70A7EA9A,
    "model_executor.model_runner.ModelRunner.init_sampling_pipeline": 0xCE582814,
    "model_executor.model_runner.ModelRunner.sample": 0x2CD5FDA6,
    "managers.scheduler.Scheduler._finish_generate_request": 0x549ECE95,
    "managers.scheduler.Scheduler._set_sampling_launch_state": 0x19366EDC,
    "managers.scheduler_components.batch_result_processor._top_logprobs_to_lists": 0xC45525CE,
}


def checksum(name: str) -> int | None:
    """None if SGLang has no such thing, or no source for it."""
    try:
        source = inspect.getsource(pkgutil.resolve_name(f"sglang.srt.{name}"))
    except (ImportError, AttributeError, OSError, TypeError):
        return None
    return zlib.crc32(source.encode())


def check() -> bool:
    """Tell whether the plugin may run, and log why if it may not."""
    differing = [name for name, known in (REPLACED | RELIED_ON).items() if checksum(name) != known]
    if differing:
        log.once(
            f"this SGLang samples with other code than {VERSION}, which the plugin was tested "
            "with. The stock sampler serves all requests, and ignores our keys in custom_params",
            f"changed: {', '.join(differing)}",
        )
    return not differing


def hooked_by_others(targets: Collection[str]) -> str | None:
    """A target of other plugins' hooks that would never run, as our step stands in for it."""
    for target in targets:
        name = target.removeprefix("sglang.srt.")
        if any(replaced == name or replaced.startswith(f"{name}.") for replaced in REPLACED):
            return name
    return None
