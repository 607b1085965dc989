"""Where the plugin enters vLLM: the front end's check of a request, and a worker's start."""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.worker_base import WorkerWrapperBase

from decoding.engines.extras import read_extras
from decoding.engines.vllm import log, support
from decoding.engines.vllm.requests import ExtrasCheck


def install() -> None:
    """vLLM's `custom_sampler` hook belongs to models, so the plugin wraps two methods instead."""
    if not hasattr(WorkerWrapperBase.init_device, "decoding_layers"):
        _wrap_validate_params()
        _wrap_init_device()


def _unserved(config: Any) -> str | None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        return f"the platform {current_platform.device_name}"
    return support.unserved_setting(config)


def _wrap_validate_params() -> None:
    """An error in a worker stops the engine, so bad extras are refused before they get there."""
    stock = InputProcessor._validate_params

    @functools.wraps(stock)
    def validate_params(self: Any, params: Any, supported_tasks: Any) -> Any:
        result = stock(self, params, supported_tasks)
        try:
            if extras := read_extras(getattr(params, "extra_args", None)):
                _check_extras(self, extras)
        except ValueError as error:
            raise VLLMValidationError(str(error), parameter="extra_args") from None
        return result

    InputProcessor._validate_params = validate_params


def _check_extras(processor: Any, extras: dict[str, Any]) -> None:
    if setting := _unserved(processor.vllm_config):
        raise ValueError(f"{', '.join(extras)} cannot be used on a server with {setting}")
    if not hasattr(processor, "check_decoding_extras"):
        processor.check_decoding_extras = ExtrasCheck(processor.vllm_config)
    processor.check_decoding_extras(extras)


def _wrap_init_device() -> None:
    """Wait for the worker, as importing the model runner before it would undo a platform's patches.

    The decoder is built after the worker's `load_model`, not in it: sleep mode discards what is
    allocated in there. vLLM measures the free memory later still.
    """
    stock = WorkerWrapperBase.init_device

    @functools.wraps(stock)
    def init_device(self: Any) -> None:
        stock(self)
        worker, load = self.worker, self.worker.load_model

        def load_model(*args: Any, **kwargs: Any) -> None:
            load(*args, **kwargs)
            take_over(worker.model_runner)

        worker.load_model = load_model

    vars(init_device)["decoding_layers"] = True
    WorkerWrapperBase.init_device = init_device


def take_over(runner: Any) -> None:
    """Replace a model runner's samplers, or say why not."""
    stock, config = getattr(runner, "sampler", None), runner.vllm_config
    if stock is None:  # a pooling model, or an early stage of a pipeline
        return
    if difference := support.worker_difference():
        log.once(f"keeping vLLM's own sampler, as {difference}")
        return
    from vllm.v1.worker.gpu.sample.sampler import Sampler as StockSampler

    from decoding.engines.vllm.sampler import Sampler
    from decoding.engines.vllm.verifier import Verifier

    setting = _unserved(config)
    if not setting and type(stock) is not StockSampler:
        setting = f"this model runner's {type(stock).__name__}"
    if setting:
        log.once(f"keeping vLLM's own sampler, which is needed for {setting}")
        return
    runner.sampler = Sampler(stock, config)
    taken = "sampling"
    if runner.rejection_sampler is not None:
        runner.rejection_sampler = Verifier(runner.sampler, config.speculative_config)
        taken = "sampling and the verification of drafts"
    decoder = runner.sampler.decoder
    size = (decoder.allocated_size + decoder.workspace_size) / 2**20
    log.info(f"took over {taken} on {decoder.device} ({decoder.backend} back end, {size:.0f} MiB)")
