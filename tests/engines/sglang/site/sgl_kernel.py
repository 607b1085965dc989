"""SGLang imports its compiled CPU kernels even where it runs torch's. Its wheel has none."""

import sys

__path__ = []
sys.modules["sgl_kernel.speculative"] = sys.modules[__name__]


def copy_all_layer_kv_cache_cpu(pointers, strides, targets, sources):
    """Enough for a speculating server to start: its warm-up copies entries onto themselves."""
    assert targets.equal(sources)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"these tests have no sgl_kernel.{name}")

    return absent
