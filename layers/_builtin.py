"""What the constraints and the further samplers share."""

from typing import ClassVar

from decoding.kernels.jit import program
from decoding.layers.base import BaseSamplingLayer

ROUNDING = 1 - 2.0**-20
"""Scales a threshold on probabilities, so that one equal to it but for rounding reaches it."""


class BuiltinLayer(BaseSamplingLayer):
    """A layer whose CUDA file builds on others, which have include guards."""

    _includes: ClassVar[tuple[str, ...]] = ()

    def _device_code(self) -> str:
        return "".join(map(program.read, self._includes)) + (super()._device_code() or "")
