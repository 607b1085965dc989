"""The kernels' quick ways, at the edges where each has to give way to the general one."""

import math

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import alone, on
from tests.support.checked import Checked, check_step, fields, kept, seeded
from tests.support.rows import LARGE, MEDIUM, SMALL, make_rows, pack_bitmask

BF16 = torch.bfloat16


def check_plain_step(backend, logits, settings, outputs=None, bitmask=None):
    """Without `return_probs`, a step gives the very bits that pass the oracle with it."""
    count = len(settings)
    expected = check_step(backend, logits, settings, None, outputs, bitmask)
    decoder, slots = backend.decoder(count, logits.shape[1]), list(range(count))
    decoder.setup(slots, seeded(settings), outputs=outputs)
    mask = None if bitmask is None else backend.tensor(bitmask)
    result = decoder.forward(backend.tensor(logits).expand(count, -1), slots, mask)
    assert fields(result) == fields(expected)


@pytest.mark.parametrize(
    ("kind", "vocab", "dtype"),
    [
        ("zipf", LARGE, BF16),
        ("sorted", LARGE, BF16),
        ("tied", SMALL, torch.float16),
        ("equal", SMALL, torch.float32),
    ],
)
def test_raw_log_probs_beside_top_k_ignore_every_edit(backend, kind, vocab, dtype):
    logits = make_rows(kind, 1, vocab, dtype)
    order = logits[0].argsort(descending=True, stable=True).tolist()
    edits = [
        ({}, []),
        ({"top_p": 0.9, "repetition_penalty": 1.3}, order[1:9:2]),
        ({"top_p": 0.01, "presence_penalty": 30.0}, order[:12]),
        ({"presence_penalty": 30.0}, order[:700]),  # the raw best lie far above all that is drawn
        ({"logit_bias": dict.fromkeys(order[-8:], 40.0)}, []),  # and here far below
        ({"top_k": 2}, []),
        ({"top_k": 200, "top_p": 0.99, "logprobs": 20}, []),
        ({"logprobs": 0, "frequency_penalty": 1.0}, order[:1]),
    ]
    settings = [{"top_k": 50, "temperature": 0.7, "logprobs": 5, **edit} for edit, _ in edits]
    check_plain_step(backend, logits, settings, [output for _, output in edits])


def test_raw_log_probs_beside_top_k_see_a_masked_infinity(backend):
    logits = make_rows("zipf", 1, SMALL)
    logits[0, 300] = math.inf
    mask = pack_bitmask(torch.arange(SMALL).expand(2, -1) != 300)
    check_plain_step(backend, logits, [{"top_k": 9, "logprobs": n} for n in (0, 1)], bitmask=mask)


@pytest.mark.parametrize("temperature", [1, 0.9])
def test_raw_log_probs_of_an_unfiltered_row_have_no_temperature(backend, temperature):
    settings = [{"temperature": temperature, "logprobs": 3, "top_k": k} for k in (0, 1, 5)]
    check_plain_step(backend, make_rows("zipf", 1, SMALL), settings)


@pytest.mark.parametrize("shift", [-40, 0])
@pytest.mark.parametrize("share", [0.02, 0.9, 1])
def test_top_k_after_a_penalty_on_any_share_of_the_spans(backend, share, shift):
    """The larger shares are more than one block can list. Maxima of either sign are recorded."""
    logits = (make_rows("sorted", 1, LARGE) + shift).to(BF16)
    best_of_span = logits[0, : LARGE // 8 * 8].view(-1, 8).argmax(1) + torch.arange(LARGE // 8) * 8
    chosen = torch.rand(len(best_of_span), generator=torch.Generator().manual_seed(0)) < share
    chosen[:40] = True
    rows = backend.pick(emulated=4, cpu=1, gpu=256)  # so many that each gets just one block
    decoder, slots = backend.decoder(rows, LARGE, max_seq_len=1 << 15), list(range(rows))
    settings, outputs = {"top_k": 40, "presence_penalty": 2.5}, [best_of_span[chosen].tolist()]
    expected = check_step(backend, logits, [settings], None, outputs, max_seq_len=1 << 15)
    decoder.setup(slots, seeded([settings])[0], outputs=outputs * rows)
    probs = decoder.forward(backend.tensor(logits).expand(rows, -1), slots, return_probs=True).probs
    assert torch.equal(probs.cpu(), expected.probs.expand(rows, -1))


@pytest.mark.parametrize("seen", [900, 1000])
def test_a_nan_fails_top_k_whether_or_not_its_span_is_penalised(backend, seen):
    logits = make_rows("flat", 1, SMALL) - 5
    logits[0, 1001] = math.nan
    settings = [{"top_k": 5, "repetition_penalty": 1.5}]
    assert check_step(backend, logits, settings, None, [[seen]]).num_tokens == 0


@alone
def test_a_drawn_token_is_counted_past_fifteen_bits(backend):
    checked = Checked(backend, 1, 2, max_seq_len=1 << 17)
    checked.setup([0], SamplingParams(seed=0, frequency_penalty=2.0**-14), outputs=[[1] * 32766])
    for _ in range(3):
        checked.step(torch.tensor([[-math.inf, 0]]), [0])
    checked.step(torch.zeros(1, 2), [0])


@on("emulated", "gpu")
@pytest.mark.parametrize(("count", "step"), [(1, 1), (64, 5), (65, 700), (512, 3), (513, 3)])
def test_min_p_draws_what_torch_does_however_many_tokens_are_left(backend, count, step):
    logits = make_rows("flat", 1, MEDIUM, BF16).clamp(-1, 1)
    logits[0, torch.arange(count) * step] += 20
    settings = [{"min_p": 0.01}] * 6
    result = check_step(backend, logits, settings)
    assert len(kept(result.probs[0])) == count
    on_torch = check_step(type(backend)("cpu"), logits, settings)
    assert result.token_ids.tolist() == on_torch.token_ids.tolist()


@on("emulated", "gpu")
@pytest.mark.parametrize("top_p", [1, 0.6])
def test_top_k_draws_what_torch_does_at_every_length_of_the_list(backend, top_p):
    lengths = (2, 31, 32, 33, 63, 64, 65, 127, 129, 511, 512)
    settings = [{"top_k": k, "top_p": top_p, "top_p_mode": "clipped"} for k in lengths] * 2
    logits = make_rows("flat", 1, SMALL)
    on_torch = check_step(type(backend)("cpu"), logits, settings)
    assert check_step(backend, logits, settings).token_ids.tolist() == on_torch.token_ids.tolist()
