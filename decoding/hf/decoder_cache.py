"""Keeps a decoder beside each model between calls, since building one takes many steps' time."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from decoding.capacity import Capacity
from decoding.decoder import DynamicDecodeLayer
from decoding.layers.base import LayerFactory
from decoding.params import SamplingParams

LONGEST = 1 << 24  # the limit of `max_seq_len`
_Kept = tuple[DynamicDecodeLayer, tuple[LayerFactory, ...]]
_idle: "weakref.WeakKeyDictionary[Any, _Kept]" = weakref.WeakKeyDictionary()


def _word_tokens(p: SamplingParams) -> int:
    words = (*p.bad_words, *p.stop_words, *p.dry_breakers, p.thinking_start, p.thinking_end)
    return sum(map(len, words)) + len(p.thinking_message)


def needs_of(params: Sequence[SamplingParams]) -> dict[str, int]:
    """The capacity that these requests need, where it is more than the default."""
    each = [
        {
            "max_bias_entries": len(p.logit_bias or ())
            + sum(len(w) + 2 for w, _ in p.sequence_bias),
            "max_end_ids": max(
                len(p.end_ids) + len(p.min_tokens_ids),
                len(p.begin_suppress_tokens),
                len(p.forced_eos_token_id),
            ),
            "max_word_tokens": _word_tokens(p),
            "max_dry_window": min(p.dry_window or 0, 1 << 20) if p.dry_multiplier else 0,
            "max_beam_width": p.beam_width,
            "dense_bias": p.embedding_bias is not None,
        }
        for p in {id(p): p for p in params}.values()
    ]
    needs = {name: max(row[name] for row in each) for name in each[0]}
    return {name: n for name, n in needs.items() if n > Capacity.model_fields[name].default}


def is_enough(decoder: DynamicDecodeLayer, needs: Mapping[str, int]) -> bool:
    return all(getattr(decoder.capacity, name) >= n for name, n in needs.items())


def build(
    vocab: int, device: torch.device, needs: Mapping[str, int], layers: Sequence[LayerFactory] = ()
) -> DynamicDecodeLayer:
    # Powers of two, so that calls of growing size seldom build and compile again.
    sizes: dict[str, Any] = {name: 1 << (n - 1).bit_length() for name, n in needs.items()}
    sizes.setdefault("max_logprobs", 0)
    with torch.inference_mode(False):  # a later call may run outside that mode
        return DynamicDecodeLayer(
            vocab_size=vocab,
            device=device,
            layers=layers,
            max_draft_tokens=0,
            prompt_placeholders=True,
            **sizes,
        )


def take(
    model: Any,
    shape: tuple[int, int],
    device: torch.device,
    params: Sequence[SamplingParams],
    length: int,
    layers: Sequence[LayerFactory],
    more: Mapping[str, int] | None = None,
) -> DynamicDecodeLayer:
    """A decoder for these requests, of up to `length` tokens. No other call has it meanwhile."""
    rows, vocab = shape
    needs = {"max_batch_size": rows, "max_seq_len": length + 1, **needs_of(params), **(more or {})}
    kept, its_layers = _idle.pop(model, (None, ()))
    if (
        kept is not None
        and (kept.device, kept.capacity.vocab_size, its_layers) == (device, vocab, (*layers,))
        and (kept.capacity.max_beam_width > 1) == ("max_beam_width" in needs)
        and is_enough(kept, needs)
    ):
        return kept
    return build(vocab, device, needs, layers)


def give_back(model: Any, decoder: DynamicDecodeLayer, layers: Sequence[LayerFactory]) -> None:
    """Keep a decoder whose work has ended, for as long as the model lives."""
    _idle[model] = decoder, tuple(layers)


def forget(model: Any) -> None:
    _idle.pop(model, None)
