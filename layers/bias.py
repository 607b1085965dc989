"""Biases that are added to the logits."""

import math

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.protocol import TILE, Stage
from decoding.kernels.storage import Views
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Tables, Values
from decoding.params import SamplingParams


def _add_bias(z: Tensor, bias: Tensor) -> Tensor:
    """A bias of -inf is a mask: it removes even a logit of +inf."""
    return torch.where(bias == -math.inf, z.clamp(max=-math.inf), z + bias)


def _add_entries(logits: Tensor, slots: Tensor, state: Views, counts: Tensor) -> None:
    used = torch.arange(int(counts.max()), device=logits.device) < counts[:, None]
    rows, places = used.nonzero(as_tuple=True)
    ids, values = state.ids[slots[rows], places], state.values[slots[rows], places]
    logits[rows, ids] = _add_bias(logits[rows, ids], values)


def _is_late(params: SamplingParams) -> bool:
    """The other penalties are sums like the bias, so only beside this one does the order matter."""
    return params.reverse_penalties and params.repetition_penalty != 1 and bool(params.logit_bias)


class LogitBiasLayer(BaseSamplingLayer):
    """Adds `logit_bias`, or keeps it for `LateLogitBiasLayer`."""

    stage = Stage.PENALTY
    fields = {"count": torch.int32, "late": torch.bool}
    _device_header = "bias.cuh"
    _needs_history = False
    _shardable = True

    def tables(self) -> Tables:
        entries = self.capacity.max_bias_entries
        return {
            "ids": (torch.int32, entries),
            "values": (torch.float32, entries),
            "first": (torch.int32, self.capacity.table_width // TILE + 1),
        }

    def pack(self, params: SamplingParams) -> Values:
        if params.embedding_bias is not None and not self.capacity.dense_bias:
            raise ValueError("embedding_bias needs the constructor argument dense_bias=True")
        if not (bias := params.logit_bias):
            return None
        self.capacity.require("max_bias_entries", len(bias), "this logit_bias")
        ids = sorted(bias)
        self.capacity.require_id(ids[-1], "logit_bias")
        values = [bias[token] for token in ids]
        return {"count": len(ids), "late": _is_late(params), "ids": ids, "values": values}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        _add_entries(logits, slots, self.state, self.state.count[slots] * ~self.state.late[slots])


class LateLogitBiasLayer(BaseSamplingLayer):
    """Adds `logit_bias` after the penalties, for `reverse_penalties`. It keeps no state."""

    stage = Stage.PENALTY
    _device_header = "late_bias.cuh"
    _needs_history = False
    _shardable = True

    def pack(self, params: SamplingParams) -> Values:
        return {} if _is_late(params) else None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        storage = self._slots.storage
        state = Views(storage, storage.layout.sections["logit_bias"])
        _add_entries(logits, slots, state, state.count[slots])


class DenseBiasLayer(BaseSamplingLayer):
    """Adds `embedding_bias`. It is present only with `dense_bias=True`."""

    stage = Stage.PENALTY
    _device_header = "dense_bias.cuh"
    _needs_history = False
    _shardable = True

    def tables(self) -> Tables:
        return {"values": (torch.float32, self.capacity.table_width)}

    def pack(self, params: SamplingParams) -> Values:
        if (bias := params.embedding_bias) is None:
            return None
        vocab, padded = self.capacity.vocab_size, self.capacity.vocab_size_padded
        if len(bias) not in (vocab, padded):
            raise ValueError(
                f"embedding_bias has {len(bias)} values, but needs vocab_size={vocab} or "
                f"vocab_size_padded={padded}"
            )
        return {"values": bias[:vocab]}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        logits.copy_(_add_bias(logits, self.state.values[slots, : logits.shape[1]]))


def bias_layers(capacity: Capacity) -> list[LayerFactory]:
    return [LogitBiasLayer, DenseBiasLayer] if capacity.dense_bias else [LogitBiasLayer]
