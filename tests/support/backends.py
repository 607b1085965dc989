"""The back ends that the `backend` fixture runs a test on."""

import contextlib
import os
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer
from decoding.kernels import rows
from decoding.kernels.backends import preferring
from tests.support.unwaiting import NoWaiting, guarded, sync_errors


@dataclass(frozen=True)
class Backend:
    """`name` is "cpu", "emulated" or "gpu". The last two add "_unfused" for `fuse=False`.

    "cpu_masked" is the torch back end without its shortcuts, as accelerators run it, and
    "gpu_torch" is that on the GPU. Those two need `context`.
    """

    name: str

    @property
    def kind(self):
        return self.name.partition("_")[0]

    @property
    def in_torch(self):
        return self.kind == "cpu" or self.name == "gpu_torch"

    @property
    def device(self):
        return torch.device("cuda:0" if self.kind == "gpu" else "cpu")

    def layer(self, cls, *args, **kwargs):
        context = contextlib.nullcontext()
        if self.kind == "emulated":
            from tests.emulator import emulated

            context = emulated()
        with context:
            layer = cls(*args, device=self.device, **kwargs)
        assert layer.backend == ("torch" if self.in_torch else "cuda")
        return layer

    def decoder(self, *args, **kwargs):
        return self.layer(DynamicDecodeLayer, *args, fuse=self.name == self.kind, **kwargs)

    @contextlib.contextmanager
    def context(self):
        """What a test on this back end runs in."""
        with contextlib.ExitStack() as stack:
            if self.name == "cpu_masked":
                stack.enter_context(mock.patch.object(rows, "SHORTCUTS", False))
                stack.enter_context(guarded(lambda: NoWaiting("cpu")))
            elif self.name == "gpu_torch":
                stack.enter_context(preferring("torch"))
                stack.enter_context(guarded(sync_errors))
            yield

    def tensor(self, data, dtype=None):
        return torch.as_tensor(data, dtype=dtype).to(self.device)

    def pick(self, *, emulated, cpu, gpu):
        """The size that suits this back end's speed."""
        return {"emulated": emulated, "cpu": cpu, "gpu": gpu}[self.kind]

    def draws(self, vocab):
        """How many draws over `vocab` tokens one test can afford."""
        return self.pick(emulated=256, cpu=min(4096, max(64, 4_000_000 // vocab)), gpu=65536)


def backend_params(*names):
    """With DECODING_TEST_TORCH=1, the torch back end's other two ways join any test of several."""
    if "cpu" in names and len(names) > 1 and os.environ.get("DECODING_TEST_TORCH"):
        names = dict.fromkeys((*names, "cpu_masked", "gpu_torch"))
    return [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("gpu")) for name in names]


def on(*names):
    """Run a test on these back ends in place of the usual ones."""
    return pytest.mark.parametrize("backend", backend_params(*names), indirect=True)


USUAL = ("cpu", "emulated", "gpu", "gpu_unfused")

everywhere = on(*USUAL, "emulated_unfused")
not_emulated = on("cpu", "gpu", "gpu_unfused")
gpu_only = on("gpu", "gpu_unfused")
alone = on("cpu", "emulated", "gpu")  # a layer alone has nothing to fuse
