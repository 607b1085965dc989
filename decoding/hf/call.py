"""What transformers knows of a call of `generate`, and does not pass to the loop that decodes."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from decoding.hf.patch import defining_class

# The settings that select a way of decoding which this library does not offer through `generate`.
_OTHER_MODES = {
    "assisted_generation": (
        "assistant_model",
        "prompt_lookup_num_tokens",
        "assistant_early_exit",
        "use_mtp",
    ),
    "beam_sample": ("do_sample", "num_beams"),
    "constrained_beam_search": ("constraints", "force_words_ids"),
    "contrastive_search": ("penalty_alpha",),
    "dola_generation": ("dola_layers",),
    "group_beam_search": ("num_beam_groups",),
}


class Call(NamedTuple):
    """One entry into transformers' sampling loop or beam search."""

    model: Any
    config: Any
    processors: list[Any]
    criteria: list[Any]
    own: set[int]
    """The `id` of each processor and criterion that the caller has passed."""
    from_config: bool
    """Whether the other processors are known to do just what the config says."""
    arguments: dict[str, Any]
    """The keyword arguments that the caller has given a value."""
    limited: bool
    """Whether a length limit was set, by the caller or by the model's config."""
    installed: bool = False
    """Whether the caller wrote the call for stock `generate`, whose results must then stay."""

    def kind(self, item: Any) -> str | None:
        """The class name of a processor or criterion that transformers has made from the config."""
        return None if id(item) in self.own else type(item).__name__


def callers(*names: str) -> Iterator[dict[str, Any]]:
    """The variables of the running functions that have one of these names, innermost first."""
    frame: FrameType | None = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in names or frame.f_code.co_qualname in names:
            yield frame.f_locals


def locals_of_generate(processors: Any) -> dict[str, Any] | None:
    """The variables of the `generate` that has made these processors, if it is transformers'."""
    for given in callers("GenerationMixin.generate", "DiaGenerationMixin._main_generate_loop"):
        if given.get("prepared_logits_processor") is processors:
            return dict(given)
    return None


def pipeline_defaults() -> dict[str, Any]:
    """What the running pipeline, if any, passes to `generate` though its user did not."""
    for given in callers("Pipeline.forward"):
        pipeline, passed = given["self"], given["forward_params"]
        if (config := getattr(pipeline, "_default_generation_config", None)) is None:
            break
        named = {*passed, *(passed.get("generate_kwargs") or ())}
        named |= {*getattr(pipeline, "_generate_kwargs", ())}
        named |= {*pipeline.model.generation_config.to_diff_dict()}
        return {name: value for name, value in config.to_diff_dict().items() if name not in named}
    return {}


def other_mode(config: Any, mode: Any, assistant: Any) -> str | None:
    """The settings that select `mode`, unless it is one that this library serves."""
    if mode.value in ("greedy_search", "sample", "beam_search"):
        return None
    settings = vars(config) | {"assistant_model": assistant is not None}
    names = " with ".join(name for name in _OTHER_MODES.get(mode.value, ()) if settings.get(name))
    return f"{names or 'this call'} ({mode.value})"


def own_loop(model: Any, name: str = "_sample") -> type | None:
    """The class that gives a model a loop of its own, which may draw in ways that we cannot see."""
    cls = defining_class(type(model), name)
    # CSM's loop draws its first codebook as the usual one does.
    return None if cls.__name__ in ("GenerationMixin", "CsmGenerationMixin") else cls


def _is_stock(model: Any, name: str) -> bool:
    return defining_class(type(model), name).__name__ == "GenerationMixin"


def read_call(model: Any, config: Any, processors: Any, criteria: Any, given: Any) -> Call:
    """`given` has the variables of `generate`, or as much of them as is known."""
    defaults = pipeline_defaults()
    arguments: Mapping[str, Any] = given["kwargs"]
    limited = not given["has_default_max_length"]
    if config.max_new_tokens is not None:
        limited = config.max_new_tokens != defaults.get("max_new_tokens")
    return Call(
        model,
        config,
        list(processors),
        list(criteria),
        own={id(item) for item in (*given["logits_processor"], *given["stopping_criteria"])},
        from_config="prepared_logits_processor" in given
        and _is_stock(model, "_get_logits_processor")
        and _is_stock(model, "_sample"),
        arguments={k: x for k, x in arguments.items() if x is not None and k not in defaults},
        limited=limited,
    )


Loop = Callable[..., Any]
"""A model's `_sample`, with its `streamer` and `synced_gpus` already given."""
