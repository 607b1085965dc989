"""`verify` with draft probabilities follows the distribution of plain decoding."""

import math

import numpy as np
import pytest
import torch

from decoding import SamplingParams
from tests import oracle
from tests.support.backends import Backend, not_emulated, on
from tests.support.checked import RTOL, assert_follows, label, seeded
from tests.support.drafts import draw_from
from tests.support.rows import SMALL, make_rows

VOCAB, PROMPT = 6, [1, 4]
ROWS = 2048


@not_emulated
@pytest.mark.parametrize("with_probs", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8},
        {"top_k": 4, "repetition_penalty": 1.6, "frequency_penalty": 1.0},
        {"top_p": 0.9, "top_p_decay": 0.6, "top_p_mode": "clipped", "presence_penalty": -0.5},
        {"min_p": 0.2, "logit_bias": {2: 1.0}, "end_ids": [3], "min_tokens": 1},
        {"typical_p": 0.9, "bad_words": [[4, 2, 0], [0, 2]], "no_repeat_ngram_size": 2},
    ],
    ids=label,
)
def test_two_token_continuations_follow_plain_decoding(backend, settings, with_probs):
    """Logits depend on the last token. A row that adds only one then takes a plain step."""
    target = 4 * make_rows("flat", VOCAB, VOCAB, seed=1)
    drafter = (target + 4 * make_rows("flat", VOCAB, VOCAB, seed=2)).softmax(1)
    rows = backend.pick(emulated=0, cpu=ROWS, gpu=8 * ROWS)
    params, slots = SamplingParams(seed=0, max_tokens=2, **settings), list(range(rows))
    chain = [torch.full((rows,), PROMPT[-1])]
    for seed in range(2):
        chain.append(draw_from(drafter[chain[-1]], seed))
    chain = torch.stack(chain, 1)
    decoder = backend.decoder(rows, VOCAB, max_seq_len=8)
    decoder.setup(slots, params.split(rows), [PROMPT] * rows)
    probs = backend.tensor(drafter[chain[:, :2]]) if with_probs else None
    out = decoder.verify(backend.tensor(target[chain]), slots, backend.tensor(chain[:, 1:]), probs)
    assert out.num_tokens.bincount()[1:].min() > rows / 20  # both accepted and rejected drafts
    first = out.token_ids[:, 0]
    second = decoder.forward(backend.tensor(target)[first], slots).token_ids

    expected, target = np.zeros((VOCAB, VOCAB)), target.numpy()
    for token, p in enumerate(oracle.Request(params, PROMPT).distribution(target[PROMPT[-1]])):
        expected[token] = p * oracle.Request(params, PROMPT, [token]).distribution(target[token])
    pairs = (first * VOCAB + second).cpu().numpy()
    assert expected.flatten()[pairs].all()
    assert_follows(pairs, expected.flatten())


@not_emulated
def test_a_drafter_with_the_same_seed_shares_no_noise(backend):
    p, q = torch.tensor([0.1, 0.6, 0.3]), torch.tensor([0.6, 0.3, 0.1])
    slots, streams = list(range(ROWS)), SamplingParams(seed=7).split(ROWS)
    drafter, decoder = (backend.decoder(ROWS, 3, max_seq_len=8) for _ in range(2))
    drafter.setup(slots, streams)
    decoder.setup(slots, streams)
    drafts = drafter.forward(backend.tensor(q.log()).expand(ROWS, -1), slots, return_probs=True)
    logits = backend.tensor(p.log()).expand(ROWS, 2, -1)
    out = decoder.verify(logits, slots, drafts.token_ids[:, None], drafts.probs[:, None])
    assert_follows(out.token_ids[:, 0].cpu().numpy(), p.double().numpy())
    accepted = (out.path[:, 0] == 0).long().cpu().numpy()
    assert_follows(accepted, np.array([0.5, 0.5]))  # the sum of min(p, q)


def rejected_drafts(backend, p, q, draft, rows):
    """The tokens that replace a draft, which p rules out."""
    decoder, slots = backend.decoder(rows, len(p)), list(range(rows))
    decoder.setup(slots, SamplingParams(seed=3).split(rows))
    logits, probs = backend.tensor(p.log()).expand(rows, 2, -1), backend.tensor(q)
    out = decoder.verify(logits, slots, [[draft]] * rows, probs.expand(rows, 1, -1))
    assert out.num_tokens.tolist() == [1] * rows
    return out.token_ids[:, 0].cpu().numpy()


@pytest.mark.parametrize("distance", [0.3, 0.01, 1e-4])
def test_the_residual_is_exact_however_close_the_distributions(backend, distance):
    p = make_rows("flat", 1, SMALL)[0].double().softmax(0)
    p[5] = 0
    p /= p.sum()
    spots, shares = [7, 300, 301, SMALL - 1], torch.tensor([0.1, 0.2, 0.3, 0.4]).double()
    p *= 0.2
    p[spots] += 0.8 * shares.flip(0)
    q = p * (1 + 1e-5)
    q[spots] = p[spots] - distance * shares / 2
    q[5] = distance / 2
    tokens = rejected_drafts(
        backend, p.float(), q.float(), 5, backend.pick(emulated=48, cpu=512, gpu=4096)
    )
    expected = np.zeros(SMALL)
    expected[spots] = shares
    assert expected[tokens].all()
    assert_follows(tokens, expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, -1.0, 0.0, 1.0])
def test_probabilities_that_are_none_still_give_a_possible_token(backend, value):
    p = torch.tensor([0.5, 0, 0.5])
    q = torch.tensor([value, 0.5 if math.isnan(value) else value, value])
    assert set(rejected_drafts(backend, p, q, 1, 16)) == {0, 2}


def test_rows_that_are_not_finite(backend):
    logits = torch.zeros(3, 2, 4)
    logits[0, 0, 2:], logits[1, 0, 1], logits[2, 0] = math.inf, math.nan, -math.inf
    decoder = backend.decoder(3, 4)
    decoder.setup([0, 1, 2], SamplingParams())
    probs = backend.tensor(torch.full((3, 1, 4), 0.25))
    out = decoder.verify(backend.tensor(logits), [0, 1, 2], [[3]] * 3, probs)
    assert out.token_ids.tolist() == [[2, -1], [-1, -1], [-1, -1]]
    assert out.finish_reasons.tolist() == [oracle.NONE, oracle.ERROR, oracle.ERROR]


FILTERED = [
    {},
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.7, "logprobs": 3, "logprobs_mode": "sampled"},
    {"top_k": 5, "logprobs": 3, "logprobs_mode": "sampled"},
    {"top_k": 900, "frequency_penalty": 0.5, "logprobs": 1},
    {"top_p": 0.8, "logprobs": 0, "logprobs_mode": "sampled"},
    {"top_p": 0.45, "top_p_mode": "clipped", "logprobs": 2, "logprobs_mode": "processed"},
    {"min_p": 0.02, "min_p_last": True, "top_p": 0.9, "logprobs": 2},
] * 4


def verify_filtered(backend):
    logits = make_rows("zipf", len(FILTERED) * 4, SMALL).view(-1, 4, SMALL)
    probs = (logits[:, :3] + make_rows("flat", 3, SMALL)).softmax(2)
    decoder, slots = backend.decoder(len(logits), SMALL), list(range(len(logits)))
    decoder.setup(slots, seeded(FILTERED))
    inputs = map(backend.tensor, (draw_from(probs, 0), probs))
    return logits.numpy(), decoder.verify(backend.tensor(logits), slots, *inputs)


@on("emulated", "emulated_unfused", "gpu", "gpu_unfused")
def test_the_kernels_make_the_draws_of_the_torch_back_end(backend):
    (_, out), (_, expected) = verify_filtered(backend), verify_filtered(Backend("cpu"))
    assert out.token_ids.tolist() == expected.token_ids.tolist()
    assert set(out.num_tokens.tolist()) == {1, 2, 3, 4}


def test_log_probs_are_the_targets(backend):
    logits, out = verify_filtered(backend)
    for row, params in enumerate(seeded(FILTERED)):
        request = oracle.Request(params)
        for depth in range(out.num_tokens[row] if params.logprobs is not None else 0):
            token, log_probs = int(out.token_ids[row, depth]), request.log_probs(logits[row, depth])
            best = oracle.rank(log_probs)[: params.logprobs]
            assert out.top_ids[row, depth, : params.logprobs].tolist() == best.tolist()
            assert float(out.log_probs[row, depth]) == pytest.approx(log_probs[token], abs=RTOL)
            request.append([token], log_probs[token])
        assert float(out.cum_log_probs[row]) == pytest.approx(request.sums[-1], abs=4 * RTOL)
