"""What `forward` hands back, and the torch modes that it may be called in."""

import itertools

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import everywhere
from tests.support.checked import fields, seeded
from tests.support.rows import favouring, make_rows


@everywhere
def test_dtypes_shapes_and_device(backend):
    decoder = backend.decoder(4, 9, vocab_size_padded=16)
    decoder.setup([0, 1], SamplingParams())
    logits = backend.tensor(torch.zeros(2, 16))
    assert decoder.forward(logits, [0, 1]).probs is None
    result = decoder.forward(logits, [0, 1], return_probs=True)
    for name, dtype, shape in [
        ("token_ids", torch.int64, (2,)),
        ("num_tokens", torch.int32, (2,)),
        ("finish_reasons", torch.int32, (2,)),
        ("log_probs", torch.float32, (2,)),
        ("cum_log_probs", torch.float32, (2,)),
        ("top_ids", torch.int64, (2, 20)),
        ("top_log_probs", torch.float32, (2, 20)),
        ("probs", torch.float32, (2, 9)),
    ]:
        tensor = getattr(result, name)
        assert (tensor.dtype, tensor.shape, tensor.device) == (dtype, shape, backend.device), name


@everywhere
def test_a_later_step_never_overwrites_a_result(backend):
    decoder = backend.decoder(1, 4)
    decoder.setup([0], SamplingParams())
    rows = backend.tensor(favouring([1, 2, 3], 4))
    results = [decoder.forward(row[None], [0], return_probs=True) for row in rows]
    assert [result.token_ids.item() for result in results] == [1, 2, 3]
    assert [result.probs.argmax().item() for result in results] == [1, 2, 3]


@everywhere
def test_a_result_passed_back_is_wholly_rewritten(backend):
    decoder, logits = backend.decoder(2, 9), backend.tensor(make_rows("flat", 2, 9))
    decoder.setup([0, 1], seeded([{"logprobs": 5, "max_tokens": 1}] * 2))
    old = decoder.forward(logits, [0, 1], return_probs=True)
    tokens = old.token_ids
    decoder.setup([0, 1], SamplingParams(seed=7, top_k=2))
    fresh = decoder.forward(logits, [-1, 0], return_probs=True)
    assert decoder.forward(logits, [-1, 1], return_probs=True, out=old) is old
    assert fields(old) == fields(fresh)
    assert torch.equal(old.probs, fresh.probs)
    assert torch.equal(tokens, fresh.token_ids)


@everywhere
def test_autograd_and_inference_mode_make_no_difference(backend):
    outputs = []
    for build, first, second in itertools.product(
        [torch.enable_grad, torch.inference_mode], repeat=3
    ):
        logits = backend.tensor(make_rows("flat", 1, 99)).requires_grad_()
        with build():
            decoder = backend.decoder(1, 99)
        with first():
            decoder.setup([0], SamplingParams(seed=1, logprobs=1, presence_penalty=1), [[1]])
            result = decoder.forward(logits * 2, [0], return_probs=True)
        with second():
            decoder.append([0], [[3, 4]])
            decoder.rewind([0], 1)
            result = decoder.forward(logits * 2, [0], return_probs=True, out=result)
            outputs.append((decoder.output_ids(0), fields(result)))
            decoder.release([0])
        assert not result.log_probs.requires_grad
        assert not result.probs.requires_grad
    assert outputs == outputs[:1] * 8


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype_makes_no_difference(backend, dtype):
    logits, results = backend.tensor(make_rows("zipf", 1, 99)), []
    params = SamplingParams(seed=1, logprobs=2, temperature=0.7, top_p=0.9, logit_bias={1: 0.123})
    for default in (torch.float32, dtype):
        torch.set_default_dtype(default)
        try:
            decoder = backend.decoder(1, 99)
            decoder.setup([0], params)
            result = decoder.forward(logits, [0], return_probs=True)
            results.append((fields(result), result.probs.tolist()))
        finally:
            torch.set_default_dtype(torch.float32)
    assert results[0] == results[1]
