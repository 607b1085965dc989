"""A model with a KV cache whose rows come and go, for the examples that need one."""

from typing import Any

import torch
from common import cache_keyword
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache


class RunningBatch:
    """The model with the KV cache of the running requests: one row each, padded on the left."""

    def __init__(self, model: Any) -> None:
        self.model, self.cache_keyword = model, cache_keyword(model)
        self.cache = DynamicCache()
        self.mask = torch.zeros(0, 0, dtype=torch.long, device=model.device)  # 0 is padding

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        """Add a row for each prompt, after the others, and return the new rows' logits."""
        rows = [torch.tensor([prompt], device=self.model.device) for prompt in prompts]
        tokens, mask = _stack(rows, 1), _stack([torch.ones_like(row) for row in rows], 1)
        cache = DynamicCache()
        logits = self._forward(tokens, mask, cache)
        if len(self.mask):
            for old, new in zip(self.cache.layers, cache.layers, strict=True):
                new.keys = _stack([old.keys, new.keys], 2)
                new.values = _stack([old.values, new.values], 2)
            mask = _stack([self.mask, mask], 1)
        self.cache, self.mask = cache, mask
        return logits

    def decode(self, tokens: Tensor) -> Tensor:
        """Feed one token to every row, and return the logits of the next."""
        self.mask = pad(self.mask, (0, 1), value=1)
        return self._forward(tokens[:, None], self.mask, self.cache)

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows, and the columns that only they used. A row may be repeated."""
        mask = self.mask[rows]
        first = int((mask.sum(0) == 0).sum())
        self.mask = mask[:, first:]
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[rows, :, first:], layer.values[rows, :, first:]

    def _forward(self, tokens: Tensor, mask: Tensor, cache: Any) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self.model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self.cache_keyword: cache},
        )
        logits: Tensor = output.logits[:, -1]
        return logits


def _stack(parts: list[Tensor], dim: int) -> Tensor:
    """Join batches, after padding the start of dimension `dim` with zeros to one length."""
    length = max(part.shape[dim] for part in parts)
    later = (0, 0) * (parts[0].dim() - 1 - dim)
    return torch.cat([pad(part, (*later, length - part.shape[dim], 0)) for part in parts])
