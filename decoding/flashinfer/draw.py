"""The one draw behind all of FlashInfer's sampling functions."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decoding import ops
from decoding.flashinfer import common
from decoding.flashinfer.common import Key

_ORDERS = "top_k_first", "joint"
_TINY = torch.finfo(torch.float32).tiny


@dataclass
class Draw:
    """The arguments that all those functions have."""

    indices: Tensor | None
    generator: torch.Generator | None
    check_nan: bool
    seed: Key
    offset: Key
    batch_invariant: bool
    out: Tensor | None

    def from_probs(
        self, probs: Tensor, return_valid: bool, **filters: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        samples = ops.sample(**self._arguments(probs, "probs", filters), from_probs=True)
        tokens = self._tokens(samples)
        return (tokens, samples.valid) if return_valid else tokens

    def from_logits(
        self,
        logits: Tensor,
        temperature: Tensor | float | None,
        reports: dict[str, Tensor | None],
        **filters: Any,
    ) -> Tensor | tuple[Tensor, ...]:
        """`reports` has the `logprobs_mode` of each log-prob to return, and its buffer."""
        arguments = self._arguments(logits, "logits", filters)
        if temperature is not None:
            arguments["temperature"] = temperature
        if not reports:
            return self._tokens(ops.sample(**arguments))
        log_probs = []
        for mode, out in reports.items():  # each call has the same seed, so the same token
            samples = ops.sample(**arguments, logprobs=0, logprobs_mode=mode)  # type: ignore[arg-type]
            assert samples.log_probs is not None
            values = torch.where(samples.valid, samples.log_probs, math.nan)
            log_probs.append(common.deliver(values, torch.float32, out, "a buffer for log-probs"))
        return self._tokens(samples), *log_probs

    def _arguments(self, x: Tensor, name: str, filters: dict[str, Any]) -> dict[str, Any]:
        x = common.rows_of(x, name)
        if self.check_nan and x.isnan().any():
            raise ValueError(f"Input {name} contains NaN.")
        if self.indices is not None:
            x, filters = _selected(x, filters, self.indices)
        rows = len(x)
        seed, offset = common.seed_and_offset(
            self.seed, self.offset, self.generator, rows, x.device
        )
        # An operator tells rows apart when they share one seed, and does not when each has its own.
        if self.batch_invariant:
            if _is_per_row(offset):
                seed = common.as_tensor(seed, x.device).expand(rows)
        elif isinstance(seed, Tensor) and _is_per_row(seed):
            seed = common.stream_seeds(seed, torch.arange(rows, device=x.device))
        return {"logits": x, "seed": seed, "position": offset, **filters}

    def _tokens(self, samples: ops.Samples) -> Tensor:
        tokens = samples.token_ids
        if self.batch_invariant:
            tokens = torch.where(samples.valid, tokens, -1)
        dtype = torch.int32 if self.indices is None else self.indices.dtype
        return common.deliver(tokens, dtype, self.out, "out")


def both_filters(top_k: Tensor | int, top_p: Tensor | float, order: str) -> dict[str, Any]:
    if order not in _ORDERS:
        raise ValueError(f"filter_apply_order must be one of {_ORDERS}, not {order!r}")
    # FlashInfer's p = 0 keeps the best token alone. Ours, beside a k, would mean "not set".
    if isinstance(top_p, Tensor):
        top_p = top_p.float().clamp(min=_TINY)
    elif top_p == 0:
        top_p = _TINY
    return {"top_k": top_k, "top_p": top_p, "top_p_joint": order == "joint"}


def _is_per_row(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() != 1


def _selected(x: Tensor, filters: dict[str, Any], indices: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """A row for each output. A filter's tensor has a value for each row of `x`, so it follows."""
    common.require_integers(indices, "indices")
    common.require(indices, "indices", (indices.numel(),), x.device)
    selected = dict(filters)
    for name, values in filters.items():
        if _is_per_row(values):
            common.require(values, name, (len(x),), x.device)
            selected[name] = values.index_select(0, indices)
    return x.expand(len(indices), -1) if len(x) == 1 else x.index_select(0, indices), selected
