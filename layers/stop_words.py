"""Words that finish a request."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.layers.base import LayerFactory, Tables, Values
from decoding.layers.core.words import Words, pack_words
from decoding.layers.stop_criteria import StopCriteriaLayer
from decoding.params import SamplingParams
from decoding.result import FinishReason


class StopWordsLayer(StopCriteriaLayer):
    """Finishes a request whose output, once longer than `min_tokens`, ends in one of `stop_words`.

    Alone, it also applies the other stop criteria, and learns of tokens through `append`.
    """

    fields = {"count": torch.int32, "min_tokens": torch.int32}
    _device_header = "stop_words.cuh"

    def _lineup(self) -> Sequence[LayerFactory]:
        return StopCriteriaLayer, type(self)

    def tables(self) -> Tables:
        return {"words": (torch.int32, self.capacity.max_word_tokens)}

    def pack(self, params: SamplingParams) -> Values:
        if not (words := params.stop_words):
            return None
        return {"min_tokens": params.min_tokens, **pack_words(words, "stop_words", self.capacity)}

    def _finish(self, slots: Tensor, lengths: Tensor) -> Tensor:
        storage = self._slots.storage
        prompt = storage.core.prompt_length[slots, None]
        stops = Words.of(storage, self.state, slots).end_at(lengths, prompt)
        stops &= lengths - prompt > self.state.min_tokens[slots, None]
        return stops * int(FinishReason.STOP_WORD)
