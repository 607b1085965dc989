"""The way into this library's loops, for `custom_generate` and for installed models alike."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from decoding.hf import beams
from decoding.hf.call import Call, Loop, locals_of_generate, other_mode, own_loop, read_call
from decoding.hf.decoder_cache import LONGEST
from decoding.hf.reports import Reports
from decoding.hf.rows import Rows, check_seeds, rows_of
from decoding.hf.sampling import Sampling, max_length_of
from decoding.hf.settings import check_params
from decoding.layers.base import LayerFactory
from decoding.params import SamplingParams


class Extras(NamedTuple):
    """The arguments that this library adds to `generate`, as the caller has passed them."""

    params: Any = None
    seed: Any = None
    layers: Any = ()
    max_kept: Any = None

    def names(self, draws: bool = True) -> str:
        """Those that were passed and matter. A seed does only if something `draws`."""
        given = {
            "params": self.params is not None,
            "seed": self.seed is not None and draws,
            "layers": bool(self.layers),
            "max_kept": self.max_kept is not None,
        }
        return " and ".join(name for name in given if given[name])


def too_long(call: Call) -> str | None:
    length = max_length_of(call)
    if length < LONGEST:
        return None
    return f"max_new_tokens or max_length allows {length} tokens; a decoder holds under {LONGEST}"


def run(
    call: Call,
    loop: Loop,
    input_ids: Tensor,
    rows: Rows,
    extras: Extras,
    model_kwargs: dict[str, Any],
) -> Any:
    """Check what the caller has added, and decode."""
    if not isinstance(extras.layers, Sequence):
        raise TypeError(f"layers must be a list of classes, not {extras.layers!r}")
    params = None if extras.params is None else check_params(call, extras.params, rows.prompts)
    seeds = check_seeds(extras.seed, params, rows.prompts)
    reports = Reports(params or (), extras.max_kept)
    prefix = "decoder_" if call.model.config.is_encoder_decoder else ""
    mask = model_kwargs.get(f"{prefix}attention_mask")
    if (call.config.num_beams or 1) > 1:
        if params is not None:
            raise ValueError("decoding.hf cannot honour params with num_beams; pass num_beams=1")
        return beams.BeamSearch(call, input_ids, extras.layers).run(model_kwargs, mask)
    sampling = Sampling(call, input_ids, rows, params, seeds, extras.layers, mask, reports)
    return sampling.run(loop, model_kwargs)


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
    max_kept: int | None = None,
    **model_kwargs: Any,
) -> Any:
    """Use as `model.generate(..., custom_generate=decoding.hf.generate)`.

    That call reads the usual arguments and returns the usual result. It also takes:

    Args:
        params: One for all prompts or one each, in place of the config's sampling settings.
        seed: One for the whole batch, or one for each prompt.
        layers: Your own layers, as for `DynamicDecodeLayer`.
        max_kept: The most tokens of a set that `params.return_kept` lists.
    """
    # Only the stack has the call's streamer and its assistant.
    given, config = locals_of_generate(logits_processor), generation_config
    if given is None:
        raise TypeError(
            "decoding.hf.generate must be called by transformers 5.17 or later: "
            "model.generate(..., custom_generate=decoding.hf.generate)"
        )
    call = read_call(model, config, logits_processor, stopping_criteria, given)
    loop_arguments = model._extract_generation_mode_kwargs(
        None, {}, given["synced_gpus"], None, given["streamer"]
    )
    problem = other_mode(config, given["generation_mode"], given["assistant_model"])
    if config.num_beams > 1:
        problem = problem or beams.unsupported(call, loop_arguments)
    if problem := problem or too_long(call):
        raise ValueError(f"decoding.hf.generate cannot honour {problem}")

    extras, loop = (
        Extras(params, seed, layers, max_kept),
        functools.partial(model._sample, **loop_arguments),
    )
    cls = own_loop(model)
    if cls and cls.__module__.startswith("transformers.models.") and config.num_beams == 1:
        what = f"{type(model).__name__}, which draws in a loop of its own"
        if extras.names():
            raise ValueError(f"decoding.hf.generate cannot honour {extras.names()} for {what}")
        warnings.warn(f"decoding.hf.generate leaves the sampling to {what}", stacklevel=2)
        return loop(input_ids, logits_processor, stopping_criteria, config, **model_kwargs)
    if extras.names() and hasattr(model, "depth_decoder"):
        warnings.warn(
            f"{extras.names()} cannot reach the depth decoder through custom_generate; after "
            "decoding.hf.install(model), a seed decides every codebook",
            stacklevel=2,
        )
    return run(call, loop, input_ids, rows_of(call, len(input_ids)), extras, model_kwargs)
