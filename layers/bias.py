"""Biases that are added to the logits."""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.protocol import TILE, Stage
from decoding.kernels.rows import bound, may
from decoding.kernels.storage import Storage, Views
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Tables, Values
from decoding.layers.core.words import Words
from decoding.params import FLOAT32_MAX, SamplingParams


def _add_bias(z: Tensor, bias: Tensor) -> Tensor:
    """A bias of -inf is a mask: it removes even a logit of +inf."""
    return torch.where(bias == -math.inf, z.clamp(max=-math.inf), z + bias)


def _add_entries(logits: Tensor, slots: Tensor, storage: Storage, state: Views, on: Tensor) -> None:
    """Add the entries of the slots where `on` `[n, 1]`."""
    counts, owners, size = state.count[slots, None] * on, slots[:, None], state.ids.shape[1]
    # The places that a row does not use repeat its first.
    places = torch.arange(bound(counts, size), device=logits.device)
    places = places * (places < counts)
    ids, values = (state.ids[owners, places] * (counts > 0)).long(), state.values[owners, places]
    if may(lengths := state.words[slots, None] * on):
        steps = torch.arange(bound(lengths, size), device=logits.device)
        words = Words(storage, slots, state.ids[owners, (counts + steps) % size], lengths)
        heads = (counts + words.heads) * words.led_up_to(torch.zeros_like(counts))
        longest = places.scatter_reduce(1, words.last, heads, "amax")
        values = state.values[owners, longest.gather(1, places)]
    values = values.masked_fill(counts == 0, 0)
    logits.scatter_(1, ids, _add_bias(logits.gather(1, ids), values))


def _is_late(params: SamplingParams) -> bool:
    """The other penalties are sums like the bias, so only beside this one does the order matter."""
    biased = bool(params.logit_bias or params.sequence_bias)
    return params.reverse_penalties and params.repetition_penalty != 1 and biased


def _totals(params: SamplingParams) -> dict[tuple[int, ...], float]:
    """The words of `sequence_bias` and their last tokens, backwards and in order.

    Each has the sum of all the biases that apply where it is the longest that does.
    """
    given, single = dict(params.sequence_bias), params.logit_bias or {}
    own = {word[::-1]: bias for word, bias in given.items()}
    own |= {word[-1:]: single.get(word[-1], 0) + given.get(word[-1:], 0) for word in given}
    totals: dict[tuple[int, ...], float] = {}
    shorter: list[tuple[tuple[int, ...], float]] = [((), 0)]
    for word in sorted(own):
        while word[: len(shorter[-1][0])] != shorter[-1][0]:
            shorter.pop()
        totals[word] = min(shorter[-1][1] + own[word], FLOAT32_MAX)
        shorter.append((word, totals[word]))
    return totals


class LogitBiasLayer(BaseSamplingLayer):
    """Adds `logit_bias` and `sequence_bias`, or keeps them for `LateLogitBiasLayer`."""

    stage = Stage.PENALTY
    fields = {"count": torch.int32, "words": torch.int32, "late": torch.bool}  # see bias.cuh
    _device_header = "bias.cuh"
    _ignores_spare = True
    _shardable = True

    def tables(self) -> Tables:
        entries = self.capacity.max_bias_entries
        return {
            "ids": (torch.int32, entries),
            "values": (torch.float32, entries),
            "first": (torch.int32, self.capacity.table_width // TILE + 1),
        }

    def pack(self, params: SamplingParams) -> Values:
        capacity = self.capacity
        if params.embedding_bias is not None and not capacity.dense_bias:
            raise ValueError("embedding_bias needs the constructor argument dense_bias=True")
        bias, sequences = params.logit_bias or {}, params.sequence_bias
        if not (bias or sequences):
            return None
        needed = len(bias) + sum(len(word) + 2 for word, _ in sequences)
        what = "this sequence_bias" if sequences else "this logit_bias"
        capacity.require("max_bias_entries", needed, what)
        capacity.require_id(max(bias, default=0), "logit_bias")
        capacity.require_id(max((max(word) for word, _ in sequences), default=0), "sequence_bias")
        ids = sorted(bias.keys() | {word[-1] for word, _ in sequences})
        count, values = len(ids), [bias.get(token, 0) for token in ids]
        for word, total in _totals(params).items() if sequences else ():
            ids += ~bisect_left(ids, word[0], hi=count), *word[1:]
            values += [total] * len(word)
        fields = {"count": count, "words": len(ids) - count, "late": _is_late(params)}
        return fields | {"ids": ids, "values": values}

    def _reads_history(self, params: SamplingParams) -> bool:
        return bool(params.sequence_bias)

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        _add_entries(logits, slots, self._slots.storage, self.state, ~self.state.late[slots, None])


class LateLogitBiasLayer(BaseSamplingLayer):
    """Adds the biases after the penalties, for `reverse_penalties`. It keeps no state."""

    stage = Stage.PENALTY
    _device_header = "late_bias.cuh"
    _ignores_spare = True
    _needs_history = False
    _shardable = True

    def pack(self, params: SamplingParams) -> Values:
        return {} if _is_late(params) else None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        storage = self._slots.storage
        state = Views(storage, storage.layout.sections["logit_bias"])
        _add_entries(logits, slots, storage, state, state.late[slots, None])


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
