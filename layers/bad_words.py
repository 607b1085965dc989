"""Words that must not appear."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ban_
from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.core.words import Words, pack_words
from decoding.params import SamplingParams


class BadWordsLayer(BaseSamplingLayer):
    """Masks the last token of each of the `bad_words` whose other tokens end the sequence."""

    stage = Stage.MASK
    fields = {
        "count": torch.int32,
        "has_phrases": torch.bool,
        "in_output": torch.bool,
        "marks": torch.int32,
    }
    _device_header = "bad_words.cuh"
    _ignores_spare = True
    _shardable = True

    def tables(self) -> Tables:
        return {
            "words": (torch.int32, self.capacity.max_word_tokens),
            "bits": (torch.int32, self.capacity.table_width // 32),
        }

    def pack(self, params: SamplingParams) -> Values:
        if not (words := params.bad_words):
            return None
        return {
            "has_phrases": max(map(len, words)) > 1,
            "in_output": params.bad_words_scope == "output",
            **pack_words(words, "bad_words", self.capacity),
        }

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        storage = self._slots.storage
        words = Words.of(storage, self.state, slots)
        first = storage.core.prompt_length[slots, None] * self.state.in_output[slots, None]
        ban_(logits, words.last, words.led_up_to(first))
