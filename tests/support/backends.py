"""The back ends that the `backend` fixture runs a test on."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

from decoding import DynamicDecodeLayer


@dataclass(frozen=True)
class Backend:
    """`name` is "cpu", "emulated" or "gpu". The last two add "_unfused" for `fuse=False`."""

    name: str

    @property
    def kind(self):
        return self.name.removesuffix("_unfused")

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
        assert layer.backend == ("torch" if self.kind == "cpu" else "cuda")
        return layer

    def decoder(self, *args, **kwargs):
        return self.layer(DynamicDecodeLayer, *args, fuse=self.name == self.kind, **kwargs)

    def tensor(self, data, dtype=None):
        return torch.as_tensor(data, dtype=dtype).to(self.device)

    def pick(self, *, emulated, cpu, gpu):
        """The size that suits this back end's speed."""
        return {"emulated": emulated, "cpu": cpu, "gpu": gpu}[self.kind]

    def draws(self, vocab):
        """How many draws over `vocab` tokens one test can afford."""
        return self.pick(emulated=256, cpu=min(4096, max(64, 4_000_000 // vocab)), gpu=65536)


def backend_params(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("gpu")) for name in names]


def on(*names):
    """Run a test on these back ends in place of the usual ones."""
    return pytest.mark.parametrize("backend", backend_params(*names), indirect=True)


USUAL = ("cpu", "emulated", "gpu", "gpu_unfused")

everywhere = on(*USUAL, "emulated_unfused")
not_emulated = on("cpu", "gpu", "gpu_unfused")
gpu_only = on("gpu", "gpu_unfused")
alone = on("cpu", "emulated", "gpu")  # a layer alone has nothing to fuse
