"""Sizes past the limits cost nothing, and sizes within them cost no more than in proportion."""

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams, ops
from decoding.capacity import Capacity
from decoding.layers import BeamSearchLayer, PenaltyLayer, SpeculativeLayer, TopKSamplingLayer
from tests.support.backends import alone, on
from tests.support.checked import Allocations, seeded
from tests.support.gpu import BUSY_REQUESTS
from tests.support.rows import make_rows

LIMITS = {
    name: bound.le
    for name, field in Capacity.model_fields.items()
    for bound in field.metadata
    if hasattr(bound, "le")
}
CLASSES = DynamicDecodeLayer, PenaltyLayer, TopKSamplingLayer, SpeculativeLayer, BeamSearchLayer


def test_every_size_has_a_limit():
    assert set(Capacity.model_fields) - set(LIMITS) == {
        "vocab_size_padded",
        "dense_bias",
        "prompt_placeholders",
    }


@alone
@pytest.mark.parametrize("name", LIMITS)
def test_a_size_past_its_limit_is_refused_before_anything_is_allocated(backend, name):
    sizes = {"max_batch_size": 2, "vocab_size": 9, name: LIMITS[name] + 1}
    for cls in CLASSES:
        with Allocations() as made, pytest.raises(ValueError, match=f"(?s){name}.*{LIMITS[name]}"):
            backend.layer(cls, **sizes)
        assert made.nbytes == 0


def huge(decoder, *shape, dtype=torch.float32):
    """A tensor of any shape in the memory of one element."""
    return torch.zeros((), dtype=dtype, device=decoder.device).expand(shape)


N, IDS = 10**7, {"dtype": torch.int32}
TOO_LARGE = {
    "max_rows": lambda d: d.forward(huge(d, N, 9), huge(d, N, **IDS), return_probs=True),
    "max_draft_tokens": lambda d: d.verify(huge(d, 1, N + 1, 9), [0], huge(d, 1, N, **IDS)),
    "columns": lambda d: ops.sample(huge(d, 1, N), return_probs=True),
    "top_n": lambda d: ops.score(huge(d, 1, 9), huge(d, 1, **IDS), top_n=N),
    "logprobs": lambda d: ops.sample(huge(d, 1, 9), logprobs=N),
}


@alone
@pytest.mark.parametrize("cause", TOO_LARGE)
def test_a_call_past_a_limit_is_refused_before_anything_is_copied(backend, cause):
    decoder = backend.decoder(1, 9)
    decoder.setup([0], SamplingParams())
    with Allocations() as made, pytest.raises(ValueError, match=cause):
        TOO_LARGE[cause](decoder)
    assert made.nbytes < 100


def bytes_to_serve(backend, batch, vocab, history):
    """The bytes of all the tensors made by the constructor, by `setup` and by a step."""
    requests = [*BUSY_REQUESTS, {"no_repeat_ngram_size": 3}, {"dry_multiplier": 1}] * (batch // 10)
    slots, logits = list(range(batch)), backend.tensor(make_rows("zipf", batch, vocab))
    outputs = [[1 + i * i % 97 for i in range(history)]] * batch
    with Allocations() as built:
        decoder = backend.decoder(batch, vocab, max_seq_len=2 * history)
    with Allocations() as admitted:
        decoder.setup(slots, seeded(requests), outputs=outputs)
    with Allocations() as stepped:
        decoder.forward(logits, slots)
    assert built.nbytes <= decoder.allocated_size + decoder.workspace_size + 4096
    return built.nbytes, admitted.nbytes, stepped.nbytes


@on("cpu", "emulated")
@pytest.mark.parametrize("size", ["batch", "vocab", "history"])
def test_ten_times_the_size_takes_at_most_ten_times_the_memory(backend, size):
    # The kernels are built for each 2048 tokens.
    usual = {"batch": 10, "vocab": backend.pick(emulated=200, cpu=4096, gpu=4096), "history": 300}
    small = bytes_to_serve(backend, **usual)
    large = bytes_to_serve(backend, **usual | {size: 10 * usual[size]})
    for before, after in zip(small, large, strict=True):
        assert 0 < after <= 10.5 * before, (small, large)
