"""A layer, as its slots and their back end see it."""

import re
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from decoding.kernels.protocol import LayerSpec, Plan, Scored
from decoding.layers.core import user_checks, user_cuda
from decoding.params import SamplingParams
from decoding.result import DecodeResult

if TYPE_CHECKING:
    from decoding.layers.base import BaseSamplingLayer, Values


class Member:
    """A built-in layer's description and its rules. Implements `TorchRules`.

    Layers own their slots, so this refers to its layer weakly: with no cycle, a decoder's memory
    returns as soon as the decoder is dropped.
    """

    def __init__(self, layer: "BaseSamplingLayer", bit: int) -> None:
        self.layer: BaseSamplingLayer = weakref.proxy(layer)
        self.spec = self._describe(layer, bit)
        self.fields: Mapping[str, torch.dtype] = layer.fields

    @property
    def edits_in_torch_only(self) -> bool:
        """Whether a step that uses the layer cannot be fused."""
        return not self.spec.struct and any(map(self.layer._defines, ("edit", "forward")))

    def _describe(self, layer: "BaseSamplingLayer", bit: int) -> LayerSpec:
        struct = type(layer).__name__
        words = re.sub("(Sampling)?Layer$", "", struct)
        return LayerSpec(
            name=re.sub("(?<=.)(?=[A-Z])", "_", words).lower(),
            bit=bit,
            stage=layer.stage,
            struct=struct,
            header=f'#include "layers/{layer._device_header}"\n',
            built_in=True,
            needs_history=layer._needs_history,
            shardable=layer._shardable,
            step_input=layer._step_input,
            route=layer._route,
            steps_apart=layer._steps_apart,
            rescues=layer._defines("_rescue"),
            ignores_spare=layer._ignores_spare,
        )

    def pack(self, params: SamplingParams) -> "Values":
        return self.layer.pack(params)

    def needs_history(self, params: SamplingParams) -> bool:
        return not self.spec.built_in or self.layer._reads_history(params)

    def edit(self, logits: Tensor, slots: Tensor, *step_input: Tensor) -> None:
        self.layer.edit(logits, slots, *step_input)

    def configure(self, plan: Plan, slots: Tensor) -> None:
        self.layer._configure(plan, slots)

    def finish(self, slots: Tensor, lengths: Tensor) -> Tensor | None:
        return self.layer._finish(slots, lengths)

    def rescue(self, slots: Tensor) -> Tensor | None:
        return self.layer._rescue(slots)

    def report(self, scored: Scored, result: DecodeResult) -> None:
        self.layer._report(scored, result)


class UserMember(Member):
    """A user's layer. It is described in the safe way, and what it returns is checked."""

    def __init__(self, layer: "BaseSamplingLayer", bit: int) -> None:
        user_checks.check_class(layer)
        super().__init__(layer, bit)
        if layer.cuda_file:
            self.fields = {**user_cuda.HIDDEN_FIELDS, **layer.fields}

    def _describe(self, layer: "BaseSamplingLayer", bit: int) -> LayerSpec:
        # Whatever the class is called, this is an identifier of C++ that the kernels do not use.
        name = "user_" + re.sub("[^A-Za-z0-9]", lambda m: f"_{ord(m[0]):x}_", type(layer).__name__)
        if not layer.cuda_file:
            return LayerSpec(name, bit, layer.stage)
        return LayerSpec(
            name, bit, layer.stage, f"{name}::Fused", user_cuda.device_code(layer, name)
        )

    def pack(self, params: SamplingParams) -> "Values":
        return user_checks.check_values(self.layer, self.layer.pack(params))

    def edit(self, logits: Tensor, slots: Tensor, *step_input: Tensor) -> None:
        user_checks.edit_in_place(self.layer.edit, logits, slots)

    def configure(self, plan: Plan, slots: Tensor) -> None:
        """A user's layer has no part in the plan."""
