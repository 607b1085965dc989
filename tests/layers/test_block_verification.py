"""`verify(block=True)` follows the distribution of plain decoding, and accepts more drafts."""

import math

import numpy as np
import pytest
import torch

from decoding import SamplingParams
from tests import oracle
from tests.support.backends import Backend, everywhere, not_emulated, on
from tests.support.checked import RTOL, assert_follows, label, seeded
from tests.support.drafts import draw_from
from tests.support.rows import SMALL, make_rows

VOCAB, PROMPT, LENGTH = 3, [1], 4


def chains_of(drafter, last, count, seed):
    """`[n, count + 1]`: each row's last token, and drafts that follow it."""
    chain = [last]
    for step in range(count):
        chain.append(draw_from(drafter[chain[-1]], 10 * seed + step))
    return torch.stack(chain, 1)


def probability(params, target, output):
    total = 1.0
    for n, token in enumerate(output):
        request = oracle.Request(params, PROMPT, output[:n])
        total *= request.distribution(target[request.sequence[-1]])[token]
    return total


@not_emulated
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8},
        {"top_p": 0.9, "top_p_decay": 0.9, "top_p_mode": "clipped", "logit_bias": {2: 0.5}},
        {"top_k": 2, "forced_eos_token_id": [0], "begin_suppress_tokens": [1]},
        {"frequency_penalty": 0.5},  # token by token
    ],
    ids=label,
)
def test_whole_outputs_of_several_calls_follow_plain_decoding(backend, settings):
    """Logits depend on the last token. Some rows have fewer drafts, by the drafts before."""
    target = 2 * make_rows("flat", VOCAB, VOCAB, seed=1)
    drafter = (target + 3 * make_rows("flat", VOCAB, VOCAB, seed=2)).softmax(1)
    rows = backend.pick(emulated=0, cpu=4096, gpu=65536)
    params, slots = SamplingParams(seed=0, max_tokens=LENGTH, **settings), list(range(rows))
    decoder, last = backend.decoder(rows, VOCAB, max_seq_len=8), torch.full((rows,), PROMPT[-1])
    decoder.setup(slots, params, [PROMPT] * rows, seeds=slots)
    for call in range(LENGTH):
        chain = chains_of(drafter, last, 3, call)
        ids = chain[:, 1:].clone()
        ids[chain[:, 2] == 2, 2] = -1
        logits, ids, probs = map(backend.tensor, (target[chain], ids, drafter[chain[:, :3]]))
        out = decoder.verify(logits, slots, ids, probs, block=True)
        assert call or out.num_tokens.bincount()[1:].min() > 0
        last = out.token_ids.gather(1, (out.num_tokens[:, None].long() - 1).clamp(min=0))
        last = last[:, 0].clamp(min=0).cpu()

    shape = (VOCAB,) * LENGTH
    expected = np.array([probability(params, target.numpy(), x) for x in np.ndindex(shape)])
    outputs = np.ravel_multi_index(np.array(decoder.outputs(slots)).T, shape)
    assert expected[outputs].all()
    assert_follows(outputs, expected)


@not_emulated
@pytest.mark.parametrize(("block", "shares"), [(False, [3, 2, 4]), (True, [3, 1, 5])])
def test_the_papers_example_accepts_11_ninths_of_a_draft_in_place_of_10(backend, block, shares):
    p, q, rows = torch.tensor([1 / 3, 2 / 3]), torch.tensor([2 / 3, 1 / 3]), 4096
    decoder, slots = backend.decoder(rows, 2, max_seq_len=8), list(range(rows))
    decoder.setup(slots, SamplingParams(), seeds=slots)
    ids, probs = draw_from(q.expand(rows, 2, 2), 0), backend.tensor(q).expand(rows, 2, 2)
    logits = backend.tensor(p.log()).expand(rows, 3, 2)
    out = decoder.verify(logits, slots, backend.tensor(ids), probs, block=block)
    assert_follows(out.num_tokens.cpu().numpy() - 1, np.array(shares) / 9)


REQUESTS = [
    {"logprobs": 1},
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.7, "logprobs": 3, "logprobs_mode": "sampled"},
    {"top_k": 50, "logprobs": 0, "logprobs_mode": "processed", "min_tokens": 2, "end_ids": [0]},
    {"top_p": 0.95, "top_p_decay": 0.99, "logprobs": 0, "logprobs_mode": "sampled"},
    {"dynatemp_range": 0.2, "forced_eos_token_id": [3, 4], "max_tokens": 4, "logprobs": 0},
    {"frequency_penalty": 0.5, "logprobs": 1},
    {"sequence_bias": {(1, 2): 1}, "logprobs": 1},
] * 4


def verify_requests(backend, block=True, flat=False):
    rows = len(REQUESTS)
    logits = make_rows("zipf", rows * 5, SMALL).view(rows, 5, SMALL)
    noise = make_rows("flat", rows * 4, SMALL).view(rows, 4, SMALL)
    probs = (logits[:, :4] + 2 * noise).softmax(2)
    ids = draw_from(probs, 0)
    ids[::5, 2] = -1
    decoder, slots = backend.decoder(rows, SMALL), list(range(rows))
    decoder.setup(slots, seeded(REQUESTS))
    given, more = logits, {}
    if flat:
        given, more = logits.flatten(0, 1), {"cu_num_logits": backend.tensor(range(0, 161, 5))}
    given, ids, probs = map(backend.tensor, (given, ids, probs))
    return logits.numpy(), decoder.verify(given, slots, ids, probs, block=block, **more)


@on("emulated", "emulated_unfused", "gpu", "gpu_unfused")
@pytest.mark.parametrize("flat", [False, True])
def test_the_kernels_make_the_draws_of_the_torch_back_end(backend, flat):
    (_, out), (_, expected) = verify_requests(backend, flat=flat), verify_requests(Backend("cpu"))
    assert out.token_ids.tolist() == expected.token_ids.tolist()
    assert set(out.num_tokens.tolist()) == {1, 2, 3, 4, 5}


def test_log_probs_are_the_targets_and_rows_that_read_their_history_go_token_by_token(backend):
    (logits, out), (_, by_token) = verify_requests(backend), verify_requests(backend, block=False)
    same = (out.token_ids == by_token.token_ids).all(1).view(4, 8).all(0).tolist()
    assert same[6:] == [True, True] and not all(same)
    for row, params in enumerate(seeded(REQUESTS)):
        request = oracle.Request(params)
        for depth, token in enumerate(out.token_ids[row, : out.num_tokens[row]].tolist()):
            log_prob = request.log_probs(logits[row, depth])[token]
            assert float(out.log_probs[row, depth]) == pytest.approx(log_prob, abs=RTOL)
            request.append([token], log_prob)
        assert out.finish_reasons[row] == request.reason


@everywhere
def test_a_position_that_fails_counts_only_where_the_drafts_before_it_are_accepted(backend):
    logits, probs = torch.zeros(5, 3, 4), torch.full((5, 2, 4), 0.25)
    logits[:2, 1, 0], logits[1, 0, 3], probs[2, 1, 3] = math.nan, -math.inf, math.nan
    logits[3, 1, 2] = math.inf
    decoder = backend.decoder(5, 4)
    decoder.setup([0, 1, 2, 3], SamplingParams(seed=0))
    logits, probs = backend.tensor(logits), backend.tensor(probs)
    out = decoder.verify(logits, [0, 1, 2, 3, -1], [[3, 3]] * 5, probs, block=True)
    assert out.num_tokens.tolist() == [1, 1, 1, 2, 0]
    assert out.finish_reasons.tolist() == [oracle.ERROR, 0, oracle.ERROR, 0, 0]
    assert out.token_ids[3].tolist() == [3, 2, -1]


@on("cpu")
def test_it_needs_probabilities(backend):
    decoder = backend.decoder(1, 4)
    decoder.setup([0], SamplingParams())
    with pytest.raises(ValueError, match="block=True needs draft_probs"):
        decoder.verify(torch.zeros(1, 2, 4), [0], [[1]], block=True)
    assert decoder.output_ids(0) == []
