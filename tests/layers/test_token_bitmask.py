"""The per-step bitmask of a grammar."""

import pytest
import torch

from decoding import FinishReason
from tests.support.backends import everywhere
from tests.support.checked import Checked, check_step, kept, seeded
from tests.support.rows import LARGE, SMALL, make_rows, pack_bitmask


@everywhere
def test_bit_order_and_the_sign_bit(backend):
    bitmask = torch.tensor([[1, 0], [-(2**31), 2], [0, -1]], dtype=torch.int32)
    result = check_step(backend, torch.zeros(1, 35), [{}] * 3, bitmask=bitmask)
    assert [kept(row) for row in result.probs] == [[0], [31, 33], [32, 33, 34]]


@everywhere
def test_ids_beyond_the_mask_are_masked(backend):
    bitmask = torch.full((2, 2), -1, dtype=torch.int32)
    result = check_step(backend, torch.zeros(1, SMALL), [{}, {"top_k": 99}], bitmask=bitmask)
    assert [kept(row) for row in result.probs] == [list(range(64))] * 2


@pytest.mark.parametrize(("vocab", "dtype"), [(SMALL, torch.float32), (LARGE, torch.bfloat16)])
@pytest.mark.parametrize("share", [0.01, 0.6])
def test_with_filters_penalties_and_log_probs(backend, share, vocab, dtype):
    settings = [
        {"temperature": 0},
        {"top_k": 50, "logprobs": 5},
        {"top_k": 700, "logprobs": 5, "logprobs_mode": "processed"},
        {"top_p": 0.9, "repetition_penalty": 2.0},
        {"min_p": 0.1, "logit_bias": dict.fromkeys(range(20), 30.0)},
    ]
    allowed = torch.rand(5, vocab, generator=torch.Generator().manual_seed(0)) < share
    logits, prompts = make_rows("sorted", 1, vocab, dtype), [list(range(300))] * 5
    check_step(backend, logits, settings, prompts, bitmask=pack_bitmask(allowed))


def test_the_mask_belongs_to_the_row_and_to_one_step(backend):
    checked = Checked(backend, 2, 8).setup([0, 1], seeded([{}, {}]))
    wide = backend.tensor([[2, -1, -1], [4, -1, -1]], torch.int32)
    assert checked.step(torch.zeros(2, 8), [1, 0], wide[:, :1]).token_ids.tolist() == [1, 2]
    assert checked.step(torch.zeros(2, 8), [1, 0]).probs.all()


@everywhere
def test_an_empty_mask_fails_its_row_alone(backend):
    bitmask = torch.tensor([[0], [4], [256]], dtype=torch.int32)
    result = check_step(backend, torch.zeros(1, 8), [{}] * 3, bitmask=bitmask)
    assert result.finish_reasons.tolist() == [FinishReason.ERROR, 0, FinishReason.ERROR]
