"""The plugin runs only with the code that it was tested with."""

import pytest
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.sampling import sampling_pipeline

from decoding.engines import sglang as plugin
from decoding.engines.sglang import tested


def test_the_checksums_are_those_of_the_pinned_release():
    known = tested.REPLACED | tested.RELIED_ON
    assert {name: tested.checksum(name) for name in known} == known


@pytest.mark.parametrize("changed", [False, True])
def test_a_changed_stage_gets_a_message_and_no_hooks(monkeypatch, caplog, changed):
    hooks = []
    monkeypatch.setattr(HookRegistry, "register", lambda *hook: hooks.append(hook))
    monkeypatch.setenv("DECODING_SAMPLER", "1")
    if changed:
        monkeypatch.setattr(sampling_pipeline, "_adjust_after_watermark", lambda logits, _: logits)
    plugin.register()
    assert bool(hooks) != changed
    assert ("changed: sampling.sampling_pipeline._adjust_after_watermark" in caplog.text) == changed
