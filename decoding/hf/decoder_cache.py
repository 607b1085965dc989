"""Keeps a decoder beside each model between calls, since building one takes many steps' time."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from decoding.capacity import Capacity
from decoding.decoder import DynamicDecodeLayer
from decoding.layers.base import LayerFactory
from decoding.params import SamplingParams

_LONGEST = 1 << 24  # the limit of `max_seq_len`
_idle: "weakref.WeakKeyDictionary[Any, DynamicDecodeLayer]" = weakref.WeakKeyDictionary()


def _needs(params: Sequence[SamplingParams]) -> dict[str, int]:
    """The capacity that these requests need, where it is more than the default."""
    each = [
        {
            "max_bias_entries": len(p.logit_bias or ()),
            "max_end_ids": len(p.end_ids),
            "max_word_tokens": sum(map(len, (*p.bad_words, *p.stop_words, *p.dry_breakers))),
            "max_dry_window": min(p.dry_window or 0, 1 << 20) if p.dry_multiplier else 0,
            "max_beam_width": p.beam_width,
            "dense_bias": p.embedding_bias is not None,
        }
        for p in {id(p): p for p in params}.values()
    ]
    needs = {name: max(row[name] for row in each) for name in each[0]}
    return {name: n for name, n in needs.items() if n > Capacity.model_fields[name].default}


def take(
    model: Any,
    logits: Tensor,
    params: Sequence[SamplingParams],
    length: int,
    layers: Sequence[LayerFactory],
) -> DynamicDecodeLayer:
    """A decoder for these requests, of up to `length` tokens. No other call has it meanwhile."""
    if length >= _LONGEST:
        raise ValueError(
            f"max_new_tokens or max_length allows {length} tokens; a decoder holds fewer than "
            f"{_LONGEST}"
        )
    rows, vocab = logits.shape
    needs = {"max_batch_size": rows, "max_seq_len": length + 1, **_needs(params)}
    kept = _idle.pop(model, None)
    if (
        kept is not None
        and (kept.device, kept.capacity.vocab_size, kept._added)
        == (logits.device, vocab, (*layers,))
        and (kept.capacity.max_beam_width > 1) == ("max_beam_width" in needs)
        and all(getattr(kept.capacity, name) >= n for name, n in needs.items())
    ):
        return kept
    # Powers of two, so that calls of growing size seldom build and compile again.
    sizes: dict[str, Any] = {name: 1 << (n - 1).bit_length() for name, n in needs.items()}
    return DynamicDecodeLayer(
        vocab_size=vocab, device=logits.device, layers=layers, max_logprobs=0, **sizes
    )


def give_back(model: Any, decoder: DynamicDecodeLayer) -> None:
    """Keep a decoder whose work has ended, for as long as the model lives."""
    _idle[model] = decoder
