"""Continuous batching: a manager's requests, and the parameters that each of them gets."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from decoding.hf import log, settings
from decoding.hf.batching_step import Sampler
from decoding.hf.rows import check_seeds, derived_seed, per_sequence
from decoding.params import SamplingParams

Method = Callable[..., Any]

_CACHED = "_cached_continuous_batching_manager"
_OURS = "_decoding_requests"  # the attribute of a manager that we serve
_BUILDERS = ("_get_batch_processor", "_create_batch_processor")  # in 5.27 and in 5.17


class _Prompt(list[int]):
    """Carries its own arguments through `add_requests`, which sorts the prompts."""

    extras: dict[str, Any]
    refusal: ValueError | None = None


def _kind(processor: Any) -> str:
    """The same name for a processor and for its form with a value for each request."""
    return type(processor).__name__.removeprefix("ContinuousBatching")


class Requests:
    """Takes a manager's last processors over, and makes each request's `SamplingParams`."""

    def __init__(self, manager: Any) -> None:
        chain, config = manager.logit_processor, manager.generation_config
        self._logprobs = manager.continuous_batching_config.return_logprobs
        self._settings = {"do_sample": bool(config.do_sample), "top_k": 0}
        first = [p for p in chain.logits_processor if _kind(p) != "LogitNormalization"]
        while first and (name := settings.WARPERS.get(_kind(first[-1]))):
            self._settings[name] = getattr(config, name)
            first.pop()
        self._default = SamplingParams.from_generation_config(self._settings)
        self._unavoidable = [
            settings.GIVE_WAY[k] for k in map(_kind, first) if k in settings.GIVE_WAY
        ]
        if config.watermarking_config is not None:
            self._unavoidable.append("watermarking_config")
        chain.logits_processor[:] = first
        chain.do_processing = bool(first)
        chain.supported_keys |= {"params": SamplingParams, "seed": int}

    def check(self, arguments: Mapping[str, Any]) -> None:
        """Refuse a request's `params` if any part of them, or of the request, would be ignored."""
        if (params := arguments.get("params")) is None:
            return
        settings.refuse_clashes(arguments, [params])
        if self._unavoidable:
            names = " and ".join(self._unavoidable)
            raise ValueError(f"params cannot go with a manager whose config sets {names}")
        for name in ("logprob_ids", "return_rank", "return_entropy", "return_kept"):
            if getattr(params, name):
                raise ValueError(f"continuous batching cannot honour params.{name}")
        if params.logprobs or (params.logprobs == 0 and not self._logprobs):
            raise ValueError(
                "continuous batching returns only the token's own log-prob, for params.logprobs=0 "
                "and ContinuousBatchingConfig(return_logprobs=True)"
            )

    def _from_settings(self, arguments: Mapping[str, Any]) -> SamplingParams:
        """The config's settings, with those that transformers lets a request change."""
        own = {name: arguments[name] for name in self._settings if name in arguments}
        if not own:
            return self._default
        if "top_k" in own:  # transformers keeps at least one token, also for 0
            own["top_k"] = max(own["top_k"], 1)
        if "top_p" in own:
            own["top_p"] = min(max(own["top_p"], 0.0), 1.0)
        return SamplingParams.from_generation_config(self._settings | own)

    def params_of(self, state: Any, vocab: int, spare_seed: int) -> SamplingParams:
        arguments, update = state.logit_processor_kwargs, dict[str, Any]()
        if (params := arguments.get("params")) is not None:
            params = settings.completed(
                params, sorted(t for t in state._eos_token_ids if t < vocab)
            )
            greedy = not settings.samples(params)
        else:
            params, greedy = self._from_settings(arguments), not self._settings["do_sample"]
            if greedy:  # transformers' own greedy step never fails
                update["fallback_id"] = 0
        if self._logprobs and params.logprobs is None:
            update |= {"logprobs": 0, "logprobs_mode": "processed" if greedy else "sampled"}
        seed = arguments.get("seed", params.seed)
        # With `num_return_sequences`, the further sequences are copies of the request.
        _, is_child, number = str(state.request_id).rpartition("__child#")
        if seed is not None and is_child and number.isdecimal():
            seed = derived_seed(seed, (int(number) + 1,))
        return params.model_copy(update=update | {"seed": spare_seed if seed is None else seed})


def _each(inputs: Sequence[Any], arguments: dict[str, Any]) -> Sequence[Any]:
    """Move `params` and `seed`, for all prompts or one each, from `arguments` to the prompts."""
    params, seed = arguments.pop("params", None), arguments.pop("seed", None)
    if arguments.pop("layers", None):
        raise ValueError("decoding.hf cannot honour layers in continuous batching")
    if (params is None and seed is None) or not len(inputs):
        return inputs
    listed = None if params is None else settings.list_params(params, len(inputs))
    seeds = check_seeds(seed, listed, len(inputs))
    if listed:
        settings.refuse_clashes(arguments, listed)
    prompts = [_Prompt(ids) for ids in inputs]
    each = per_sequence(listed or [SamplingParams()], seeds, len(inputs))
    for prompt, its in zip(prompts, each, strict=True):
        prompt.extras = {"params": its} if listed else {"seed": its.seed}
    return prompts


def _add_request(
    requests: Requests, stock: Method, input_ids: Any, *args: Any, **kwargs: Any
) -> Any:
    [input_ids] = _each([input_ids], kwargs)
    kwargs |= getattr(input_ids, "extras", {})
    requests.check(kwargs)
    return stock(input_ids, *args, **kwargs)


def _add_requests(requests: Requests, stock: Method, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = _each(inputs, kwargs)
    for prompt in inputs:  # a refused call adds none
        if isinstance(prompt, _Prompt):
            try:
                requests.check(kwargs | prompt.extras)
            except ValueError as error:
                prompt.refusal = error
                raise
    return stock(inputs, *args, **kwargs)


def _batch_processor(requests: Requests, stock: Method) -> Any:
    processor = stock()
    if "_sample" not in vars(processor.model_runner):  # else it is kept from an earlier session
        Sampler(processor, requests.params_of)
    if processor.model_device.type == "cuda":
        # 5.17 clears its inputs on this stream, and may copy the first batch in before that.
        torch.cuda.current_stream(processor.model_device).synchronize()
    return processor


def forget_manager(model: Any, ours: bool) -> None:
    """Drop the manager that a model keeps between sessions, if it is of this kind."""
    if _CACHED in vars(model) and hasattr(vars(model)[_CACHED], _OURS) == ours:
        del vars(model)[_CACHED]


def _why_not(model: Any) -> str | None:
    from transformers.generation.continuous_batching import continuous_api as api

    if model.device.type not in ("cpu", "cuda"):
        return f"continuous batching on the device {model.device.type}"
    builds = any(hasattr(api.ContinuousBatchingManager, name) for name in _BUILDERS)
    runner = getattr(api, "ModelRunner", None)
    if not (builds and hasattr(runner, "_sample") and hasattr(runner, "compute_batch")):
        return "the continuous batching of this version of transformers"
    return None


def init_manager(model: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `init_continuous_batching`."""
    if what := _why_not(model):
        log.stock_path(model, what)
        return stock(*args, **kwargs)
    forget_manager(model, ours=False)  # its graphs hold the stock sampler
    manager = stock(*args, **kwargs)
    if not hasattr(manager, _OURS):
        requests = Requests(manager)
        setattr(manager, _OURS, requests)
        builder = next(name for name in _BUILDERS if hasattr(manager, name))
        hooks: dict[str, Method] = {"add_request": _add_request, "add_requests": _add_requests}
        for name, hook in (hooks | {builder: _batch_processor}).items():
            setattr(manager, name, functools.partial(hook, requests, getattr(manager, name)))
    return manager


def generate_batch(model: Any, stock: Method, /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `generate_batch`, which drops the arguments that it does not know."""
    prompts = _each(inputs, kwargs)
    if prompts is not inputs and (what := _why_not(model)):
        raise ValueError(f"decoding.hf cannot honour params or seed with {what}")
    results = stock(prompts, *args, **kwargs)
    for prompt in prompts if prompts is not inputs else ():
        if prompt.refusal:  # which transformers has only logged
            raise prompt.refusal
    return results
