"""The plugin for SGLang; see docs/serving.md.

    hooks.py      where SGLang calls us
    engine.py     what we call of SGLang
    tested.py     whether this SGLang has the code that the plugin was tested with
    settings.py   SGLang's requests as `SamplingParams`
    slots.py      which request has which slot of the decoder
    pipeline.py   the step
    log_probs.py  its log-probs, in SGLang's forms

Only hooks.py imports SGLang.
"""

from decoding.engines import switch


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    if not switch.is_on():
        return
    from decoding.engines.sglang import tested

    if tested.check():
        from decoding.engines.sglang import hooks

        hooks.install()
