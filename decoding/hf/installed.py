"""`install`: stock `generate` runs as ever until it enters a loop, which we serve if we can."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from decoding.hf import batching, beams, decoder_cache, log, loops, patch, reports
from decoding.hf.call import (
    Call,
    callers,
    locals_of_generate,
    other_mode,
    own_loop,
    pipeline_defaults,
    read_call,
)
from decoding.hf.loops import Extras
from decoding.hf.rows import derived_seed, rows_of
from decoding.hf.sampling import NoTokenError, max_length_of

Model = TypeVar("Model")
Method = Callable[..., Any]

_MOST_TOKENS = 1 << 28  # in all slots: 1 GB, which stock takes only as the tokens come
_LOOP_ARGUMENTS = ("logits_processor", "stopping_criteria", "generation_config")
_CACHES = ("cache", "past_key_values", "cache_params")


@dataclass
class _Outer:
    """The caller's `generate`, which may run many loops, also of the model's parts."""

    model: Any
    extras: Extras
    arguments: dict[str, Any]
    passed: list[Any] = field(default_factory=list)  # what may be processors or criteria
    all_stock: bool = False
    failed_search: str | None = None  # why an earlier attempt at this call has failed
    main: Any = None  # the model of the first loop, which `params` are meant for
    running: bool = False
    main_loops: int = 0
    side_loops: int = 0
    declined: bool = False
    reported: dict[str, Tensor] = field(default_factory=dict)  # by the last main loop

    @functools.cached_property
    def parts(self) -> list[Any]:
        return _generating_parts(self.model)


class _SearchFailed(Exception):
    """Our beam search has met settings or scores with which stock's goes on."""


_outer: ContextVar[_Outer | None] = ContextVar("outer", default=None)


@contextlib.contextmanager
def _within(outer: _Outer) -> Iterator[None]:
    token = _outer.set(outer)
    try:
        yield
    finally:
        _outer.reset(token)


def _decline(model: Any, outer: _Outer, what: str, draws: bool = True) -> None:
    """Leave a loop to transformers, unless that would ignore an argument of ours."""
    if names := outer.extras.names(draws):
        raise ValueError(f"decoding.hf cannot honour {names} with {what}")
    outer.declined = True
    log.stock_path(model, what)


def _take_extras(stock: Method, kwargs: dict[str, Any]) -> Extras:
    """Remove our arguments, but not those that the model's own `generate` has under their names."""
    names = [name for name in Extras._fields if name in kwargs]
    theirs = inspect.signature(stock).parameters if names else {}
    taken = {name: kwargs.pop(name) for name in names if name not in theirs}
    return Extras(**{name: value for name, value in taken.items() if value is not None})


def _generate(model: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("custom_generate") is loops.generate:
        del kwargs["custom_generate"]
    if kwargs.get("custom_generate") is not None:
        log.stock_path(model, "custom_generate")
        with _within(_Outer(model, Extras(), kwargs, all_stock=True)):
            return stock(*args, **kwargs)
    if kwargs.get("cache_implementation") == "paged":  # goes on to `generate_batch`
        return stock(*args, **kwargs)
    extras = _take_extras(stock, kwargs)
    if (outer := _outer.get()) and model in outer.parts and not extras.names():
        return stock(*args, **kwargs)
    if extras.params is not None and (default := pipeline_defaults().get("num_beams")):
        config = kwargs.get("generation_config")
        if kwargs.get("num_beams", config and config.num_beams) == default:
            kwargs["num_beams"] = 1  # like the pipeline's other defaults, beams give way

    passed = [x for given in (*args, *kwargs.values()) if isinstance(given, list) for x in given]
    outer = _Outer(model, extras, kwargs, passed)
    if what := _never_served(model):
        _decline(model, outer, what)
    try:
        with _within(outer):
            output = stock(*args, **kwargs)
    except _SearchFailed as error:
        outer = _Outer(model, extras, kwargs, passed, failed_search=str(error))
    if outer.failed_search:  # here the first attempt's cache has been freed
        with _within(outer):
            output = stock(*args, **kwargs)
    if not (outer.main_loops or outer.declined):
        _decline(model, outer, "a generate that enters none of transformers' loops")
    reports.put_back(output, outer.reported, outer.main_loops)
    return output


def _validate_mode(
    model: Any, stock: Method, /, generation_mode: Any, generation_config: Any, *args: Any
) -> None:
    """transformers calls this before any work, once it has chosen a way of decoding."""
    stock(generation_mode, generation_config, *args)
    outer, config = _outer.get(), generation_config
    if outer is None or outer.all_stock:
        return
    if config.is_assistant:  # it is part of a stock loop
        outer.declined = True
    elif what := other_mode(config, generation_mode, args[0].get("assistant_model")):
        _decline(model, outer, what, config.do_sample)


def _why_not(call: Call, outer: _Outer, input_ids: Tensor, loop_arguments: Any) -> str | None:
    """What keeps the decoder from giving stock's result in this loop, if anything."""
    search = (call.config.num_beams or 1) > 1
    if cls := own_loop(call.model, "_beam_search" if search else "_sample"):
        return f"the loop of {cls.__name__}"
    if what := loops.too_long(call):
        return what
    if not outer.extras.names():  # else it is worth the attempt
        if input_ids.device.type not in ("cpu", "cuda"):
            return f"the device {input_ids.device.type}"
        if len(input_ids) * max_length_of(call) > _MOST_TOKENS:
            return f"room for over {_MOST_TOKENS} tokens in one batch"
    if not search:
        return None
    if outer.failed_search:
        return outer.failed_search
    if any(outer.arguments.get(name) is not None for name in _CACHES):
        return "the caller's cache with num_beams"  # a failed search could not start again
    return beams.unsupported(call, loop_arguments)


def _side_seed(extras: Extras, prompts: int) -> Any:
    """The seed for a loop that is not the main one, and may have other rows."""
    seed = extras.seed.tolist() if hasattr(extras.seed, "tolist") else extras.seed
    if seed is None and isinstance(extras.params, Sequence):
        seed = [getattr(p, "seed", None) for p in extras.params]
    elif seed is None:
        seed = getattr(extras.params, "seed", None)
    if not isinstance(seed, list | tuple | range) or not seed:
        return seed
    if not all(isinstance(value, int) for value in seed):
        return None
    return seed if len(seed) == prompts else derived_seed(seed[0], (1, *seed[1:]))


def _loop(model: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `_sample` and `_beam_search`."""
    outer, usual = _outer.get(), functools.partial(stock, *args, **kwargs)
    if outer is None or outer.all_stock:
        return usual()
    if len(args) != 1 or not kwargs.keys() >= {*_LOOP_ARGUMENTS}:
        _decline(model, outer, "a generate that calls its loop in an unknown way")
        return usual()
    [input_ids], model_kwargs = args, dict(kwargs)
    logits_processor, stopping_criteria, config = map(model_kwargs.pop, _LOOP_ARGUMENTS)
    search = (config.num_beams or 1) > 1
    # `_validate_mode` has declined these.
    if config.is_assistant or (search and config.do_sample):
        return usual()
    given = locals_of_generate(logits_processor) or {
        "logits_processor": outer.passed,
        "stopping_criteria": (),
        "has_default_max_length": False,
        "kwargs": outer.arguments,
    }
    # What a model passes to its parts is not the caller's doing.
    given["kwargs"] = {k: x for k, x in given["kwargs"].items() if k in outer.arguments}
    call = read_call(model, config, logits_processor, stopping_criteria, given)
    call = call._replace(installed=True)
    names = [name for name in ("synced_gpus", "streamer") if name in model_kwargs]
    loop_arguments = {name: model_kwargs.pop(name) for name in names}
    if what := _why_not(call, outer, input_ids, loop_arguments):
        _decline(model, outer, what, config.do_sample or not search)
        return usual()

    healing = next(callers("GenerationMixin.heal_tokens"), None) is not None
    if outer.running or healing or (outer.main is not None and outer.main is not model):
        outer.side_loops += 1
        rows = rows_of(call, len(input_ids), (0, outer.side_loops))
        extras = Extras(seed=_side_seed(outer.extras, rows.prompts))
    else:
        rows, extras = rows_of(call, len(input_ids), (outer.main_loops,)), outer.extras
        outer.main, outer.main_loops = model, outer.main_loops + 1
    loop = functools.partial(stock, **loop_arguments)
    was_running, outer.running = outer.running, True
    try:
        output = loops.run(call, loop, input_ids, rows, extras, model_kwargs)
        outer.reported |= reports.found_in(output)
        return output
    except beams.SearchRefused as error:
        raise _SearchFailed("the settings of this beam search") from error
    except NoTokenError as error:
        if search:
            raise _SearchFailed("a beam search that meets a NaN or runs out of tokens") from error
        raise
    finally:
        outer.running = was_running


class Installed(patch.Mark):
    """The pickle of an installed model names this class, so it must stay here."""

    handlers = {
        "generate": _generate,
        "_validate_generation_mode": _validate_mode,
        "_sample": _loop,
        "_beam_search": _loop,
        "init_continuous_batching": batching.init_manager,
        "generate_batch": batching.generate_batch,
    }


def _generating_parts(model: Any) -> list[Any]:
    """The transformers models within `model` that have a `generate`, outermost first."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [m for m in modules if isinstance(m, PreTrainedModel) and hasattr(type(m), "generate")]


def _never_served(model: Any) -> str | None:
    if hasattr(model, "_sample"):
        cls = own_loop(model)
        return f"the loop of {cls.__name__}" if cls else None
    if any(hasattr(part, "_sample") for part in _generating_parts(model)):
        return None
    return "a generate that enters none of transformers' loops"


def install(model: Model) -> Model:
    """Make this library the sampler of `model.generate` and of its continuous batching.

    `generate` then also takes the arguments that `decoding.hf.generate` adds, such as `seed`. What
    cannot be served goes to transformers' own sampler, and the logger `decoding.hf` says so once.
    `model` may be wrapped, as by PEFT or `torch.compile`. It is changed in place, and returned.
    """
    parts = _generating_parts(model)
    if not parts:
        raise TypeError(
            f"install needs a transformers model that can generate, not a {type(model).__name__}"
        )
    for part in parts:
        if patch.mark_of(part) is None:
            patch.add_mark(part, Installed(type(part)))
    if what := _never_served(parts[0]):
        log.stock_path(parts[0], what)
    else:
        log.took_over(parts[0])
    return model


def uninstall(model: Model) -> Model:
    """Undo `install`, if it was done. A manager that is running keeps its sampler."""
    for part in _generating_parts(model):
        if patch.mark_of(part) is not None:
            patch.remove_mark(part)
            decoder_cache.forget(part)
            batching.forget_manager(part, ours=True)
    return model
