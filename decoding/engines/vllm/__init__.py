"""The plugin for vLLM, which calls `register` in each of its processes.

support.py    which versions and settings are served
hooks.py      where the plugin enters the front end and the workers
requests.py   vLLM's parameters as ours
sampler.py    admission, and the plain step
verifier.py   the speculative step
logprobs.py   our reports in vLLM's layout
"""

from decoding.engines import switch
from decoding.engines.log import Log

# vLLM shows only the loggers below its own.
log = Log("vllm.decoding_layers")


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    if not switch.is_on():
        return
    from decoding.engines.vllm import support

    if difference := support.front_end_difference():
        log.once(f"keeping vLLM's own sampler, as {difference}")
        return
    from decoding.engines.vllm import hooks

    hooks.install()
