"""This library's sampler inside transformers' `generate`. docs/transformers.md has the details."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from decoding.hf.beams import BeamSearch
from decoding.hf.call import current_call
from decoding.hf.sampling import Sampling
from decoding.hf.settings import check_params, check_seeds
from decoding.layers.base import LayerFactory
from decoding.params import SamplingParams

__all__ = ["generate"]


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    generation_config: Any = None,
    *,
    params: SamplingParams | Sequence[SamplingParams] | None = None,
    seed: int | Sequence[int] | Tensor | None = None,
    layers: Sequence[LayerFactory] = (),
    **model_kwargs: Any,
) -> Any:
    """Use as `model.generate(..., custom_generate=decoding.hf.generate)`.

    That call reads the usual arguments and returns the usual result. It also takes:

    Args:
        params: One for all prompts or one each, in place of the config's sampling settings.
        seed: One for the whole batch, or one for each prompt.
        layers: Your own layers, as for `DynamicDecodeLayer`.
    """
    call = current_call(model, generation_config, logits_processor, stopping_criteria)
    if not isinstance(layers, Sequence):
        raise TypeError(f"layers must be a list of classes, not {layers!r}")
    config = generation_config
    prompts = len(input_ids) // max(config.num_beams, config.num_return_sequences)
    each = None if params is None else check_params(call, params, prompts)
    seeds = check_seeds(seed, each, prompts)
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    mask = model_kwargs.get(f"{prefix}attention_mask")
    if config.num_beams > 1:
        if each is not None:
            raise ValueError("decoding.hf.generate cannot honour params with num_beams")
        return BeamSearch(call, input_ids, layers).run(model_kwargs, mask)
    return Sampling(call, input_ids, each, seeds, layers, mask).run(model_kwargs)
