"""Requests whose layers keep state, for the tests of `fork`, `update` and `restore`."""

import numpy as np
import torch

from decoding import SamplingParams
from tests import oracle
from tests.support.checked import fields
from tests.support.rows import SMALL, make_rows
from tests.support.user_layers import FatigueLayer

PROMPT = [1, 2, 3, 1, 2]

# Each of these decides a token by what came before, among the ids below 5 that `run` favours.
STATEFUL = [
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5},
    {"presence_penalty": 2, "penalize_prompt": True, "logit_bias": {1: 1.0, 700: 2.0}},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_breakers": [[4]]},
    {"bad_words": [[2, 3], [0], [1, 1], [3, 3], [4, 4]], "allowed_ids": range(5)},
    {"no_repeat_ngram_size": 2, "stop_words": [[9, 9]], "sequence_bias": {(1, 2): 2, (2, 4): 1}},
    {"thinking_budget": 6, "thinking_start": [3], "thinking_end": [7, 8]},
    {
        "top_p": 0.99,
        "top_p_decay": 0.7,
        "top_p_reset_id": 1,
        "repetition_penalty": 2,
        "penalty_window": 4,
    },
]


class PaddedFatigueLayer(FatigueLayer):
    """With a table whose size, and so whose kernels, all small vocabularies share."""

    def tables(self):
        return {"counts": (torch.int32, self.capacity.table_width)}

    def edit(self, logits, slots):
        logits -= self.state.counts[slots, : logits.shape[1]] * self.state.fatigue[slots, None]


def tire(z, request):
    counts = np.bincount([t for t in request.sequence if t >= 0], minlength=len(z))
    return z - counts.astype(np.float32) * np.float32(request.params.fatigue)


class TiringRequest(oracle.Request):
    """The oracle of a decoder with that layer."""

    users_edits = (tire,)


def run(backend, decoder, slots, steps, seed=0):
    """Take steps on logits that depend on the seed and the row; return each step's fields."""
    results = []
    for step in range(steps):
        logits = make_rows("flat", len(slots), SMALL, seed=100 * seed + step)
        logits[:, :5] += 9
        results.append(fields(decoder.forward(backend.tensor(logits), slots)))
    return results


def busy_decoder(backend, size, **options):
    """A decoder whose first slots are three steps into the unseeded requests of `STATEFUL`."""
    decoder, slots = backend.decoder(size, SMALL, **options), list(range(len(STATEFUL)))
    params = [SamplingParams(**s, logprobs=3, logprobs_mode="sampled") for s in STATEFUL]
    decoder.setup(slots, params, [PROMPT] * len(slots))
    run(backend, decoder, slots, 3)
    return decoder, slots


def steps_of(backend, decoder, slots):
    """What these requests do in two steps, and in one after a rewind to before those."""
    results = run(backend, decoder, slots, 2, seed=1)
    decoder.rewind(slots, 4)
    return results + run(backend, decoder, slots, 1, seed=2)
