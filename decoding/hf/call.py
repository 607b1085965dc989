"""What transformers' `generate` knows of a call, and does not pass to a `custom_generate`."""

import inspect
from typing import Any, NamedTuple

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
    """One call of `model.generate`."""

    model: Any
    config: Any
    processors: list[Any]
    criteria: list[Any]
    own: set[int]
    """The `id` of each processor and criterion that the caller has passed."""
    arguments: dict[str, Any]
    """The keyword arguments that the caller has given a value."""
    limited: bool
    """Whether a length limit was set, by the caller or by the model's config."""
    loop_arguments: dict[str, Any]
    """`streamer` and `synced_gpus`, as transformers' own loop would get them."""

    def kind(self, item: Any) -> str | None:
        """The class name of a processor or criterion that transformers has made from the config."""
        return None if id(item) in self.own else type(item).__name__


def _locals_of_generate(processors: Any) -> dict[str, Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "generate" and (
            frame.f_locals.get("prepared_logits_processor", frame) is processors
        ):
            return dict(frame.f_locals)
    raise TypeError(
        "decoding.hf.generate must be called by transformers 5.17 or later: "
        "model.generate(..., custom_generate=decoding.hf.generate)"
    )


def current_call(model: Any, config: Any, processors: Any, criteria: Any) -> Call:
    """Read the call from the stack, the only place that has its streamer or its assistant."""
    given = _locals_of_generate(processors)
    mode = given["generation_mode"].value
    if mode not in ("greedy_search", "sample", "beam_search"):
        settings = vars(config) | {"assistant_model": given["assistant_model"]}
        names = " with ".join(name for name in _OTHER_MODES.get(mode, ()) if settings.get(name))
        raise ValueError(f"decoding.hf.generate cannot honour {names or 'this call'} ({mode})")
    return Call(
        model,
        config,
        list(processors),
        list(criteria),
        own={id(item) for item in (*given["logits_processor"], *given["stopping_criteria"])},
        arguments={name: value for name, value in given["kwargs"].items() if value is not None},
        limited=not given["has_default_max_length"] or config.max_new_tokens is not None,
        loop_arguments=model._extract_generation_mode_kwargs(
            None, {}, given["synced_gpus"], None, given["streamer"]
        ),
    )
