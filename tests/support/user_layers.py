"""Layers as users write them."""

import hashlib
import importlib
import math
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from decoding import DynamicDecodeLayer
from decoding.kernels.cuda.backend import REWRITE
from decoding.kernels.jit import compiler
from decoding.layers import BaseSamplingLayer, Stage
from tests.emulator import Emulator, emulated

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
watermark = importlib.import_module("custom_layer")
sys.path.pop(0)


class Params(watermark.WatermarkParams):
    echo: float = 0
    fatigue: float = 0
    shift: float = 0
    keep_within: float = 0


class EchoLayer(BaseSamplingLayer):
    """Uses all that a CUDA function can see, and would revive the padding if it saw that."""

    fields = {"echo": torch.float32}
    cuda_file = "echo_layer.cuh"

    def tables(self):
        return {"ramp": (torch.float32, 4)}

    def pack(self, params):
        echo = getattr(params, "echo", 0)
        return {"echo": echo, "ramp": torch.arange(4) / 2} if echo else None

    def edit(self, logits, slots):
        tokens = torch.arange(logits.shape[1], device=self.device)
        places = (tokens + self.position(slots)[:, None]) % 4
        logits.clamp_(min=-1)
        logits += self.state.ramp[slots[:, None], places]
        logits += (tokens == self.last_tokens(slots, 2)[:, :1]) * self.state.echo[slots, None]


class FatigueLayer(BaseSamplingLayer):
    """A frequency penalty that counts the prompt too, kept up to date by the hook."""

    fields = {"fatigue": torch.float32}

    def tables(self):
        return {"counts": (torch.int32, self.capacity.vocab_size)}

    def pack(self, params):
        return {"fatigue": params.fatigue} if getattr(params, "fatigue", 0) else None

    def reset(self, slots):
        self.state.counts.index_fill_(0, slots, 0)

    def observe(self, change):
        added = (change.tokens >= 0).int() * (-1 if change.taken_back else 1)
        counts = self.state.counts[change.slots]
        self.state.counts[change.slots] = counts.scatter_add(1, change.tokens.clamp(min=0), added)

    def edit(self, logits, slots):
        logits -= self.state.counts[slots] * self.state.fatigue[slots, None]


class NewLayer(BaseSamplingLayer):
    """Overrides only `forward`, which treats all rows alike. Its name is a keyword of C++."""

    def pack(self, params):
        return {} if getattr(params, "shift", 0) else None

    def forward(self, logits, batch_slots):
        logits[:, 5] += 3
        return logits


class WithinLayer(BaseSamplingLayer):
    stage = Stage.EARLY_FILTER
    fields = {"distance": torch.float32}

    def pack(self, params):
        return {"distance": params.keep_within} if getattr(params, "keep_within", 0) else None

    def edit(self, logits, slots):
        floor = logits.amax(1, keepdim=True) - self.state.distance[slots, None]
        logits.masked_fill_(logits < floor, -math.inf)


LAYERS = [EchoLayer, watermark.GreenListLayer, FatigueLayer, NewLayer, WithinLayer]


class CountingLayer(BaseSamplingLayer):
    """A frequency penalty of 0.8, kept in torch."""

    def tables(self):
        return {"counts": (torch.float32, self.capacity.vocab_size)}

    def reset(self, slots):
        self.state.counts.index_fill_(0, slots, 0)

    def observe(self, change):
        if not change.prompt:
            amounts = (change.tokens >= 0) * (-1.0 if change.taken_back else 1.0)
            counts = self.state.counts[change.slots]
            self.state.counts[change.slots] = counts.scatter_add(
                1, change.tokens.clamp(min=0), amounts
            )

    def edit(self, logits, slots):
        logits -= 0.8 * self.state.counts[slots]


def layer(name="Mine", base=BaseSamplingLayer, **members):
    return type(name, (base,), members)


def decoder_with(*layers, **options):
    return DynamicDecodeLayer(2, 9, device="cpu", layers=layers, **options)


def nothing(self, *args):
    pass


def nvrtc(layers, capability=(9, 0), file=REWRITE):
    """Compile a kernel that calls these layers, without a GPU."""
    with emulated(), mock.patch.object(Emulator, "launcher"):
        backend = decoder_with(*layers)._slots.backend
    program = backend.kernels.program(file, torch.float16)
    return compiler.compile_cached(program.source, capability, program.options)


def cuda_layer(text, **members):
    """Its file's path follows from the text, because the kernel cache goes by both."""
    data = text if isinstance(text, bytes) else text.encode()
    path = compiler.cache_folder() / "layers" / hashlib.sha256(data).hexdigest() / "my layer.cuh"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(str(os.getpid()))
        draft.write_bytes(data)
        draft.replace(path)
    return layer(cuda_file=path, edit=nothing, **members)
