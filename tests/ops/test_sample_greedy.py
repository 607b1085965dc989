"""rtp-llm's step."""

import math

import pytest
import torch

from decoding import SamplingParams, ops
from tests.support import ops as helpers_ops
from tests.support.backends import alone
from tests.support.checked import kept, seeded
from tests.support.rows import MEDIUM, SMALL, TENTHS, make_rows

on_device = helpers_ops.on_device


@alone
def test_the_worked_cases(on_device):
    logits = on_device([[0.01, 0.8, 0.98, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]] * 3)
    logits[2, 1], logits[2, 2] = 0.88, 0.92
    tokens = on_device([[2, 2, 2, 1, 1, 0]] * 3, torch.int32)
    probs, sums, log_probs = torch.ones_like(logits), on_device([-1.0] * 3), on_device([[9.0]] * 3)
    valid = ops.sample_greedy(
        *(logits, tokens, 5, on_device([2, 2, 0]), 1.0, on_device([1.0, 2, 1])),
        repetition_penalty=on_device([1, 1, 2.4]),
        cum_log_probs=sums,
        output_log_probs=log_probs,
        output_all_probs=probs,
    )
    assert valid.all()
    expected = [[0, 0.455121, 0.544879], [0, 0.477515, 0.522485], [0.069310, 0.099013, 0.100677]]
    torch.testing.assert_close(probs[:, :3], on_device(expected))
    assert tokens[:, :5].tolist() == [[2, 2, 2, 1, 1]] * 3
    torch.testing.assert_close(log_probs, probs.gather(1, tokens[:, 5:].long()).log())
    torch.testing.assert_close(sums, log_probs[:, 0] - 1)


@alone
def test_k_and_p_route_each_row_and_padding_is_ignored(on_device):
    logits = on_device(torch.cat((TENTHS, torch.tensor([[99, math.nan]])), 1)).expand(4, -1)
    tokens, probs = on_device([[0]] * 4), on_device(torch.ones(4, 6))
    k, p = on_device([3, 0, 2, 0]), on_device([0, 0.5, 0.5, 0])
    ops.sample_greedy(logits, tokens, 0, k, p, 1.0, output_all_probs=probs, vocab_size=4)
    assert [kept(row) for row in probs] == [[0, 1, 2], [0, 1], [0], [0]]
    ops.sample_greedy(
        logits, tokens, 0, k, p, 1.0, output_all_probs=probs, vocab_size=4, top_p_mode="clipped"
    )
    assert probs[1].tolist() == pytest.approx([0.8, 0.2, 0, 0, 0, 0], abs=1e-5)


@alone
@pytest.mark.parametrize(("vocab", "dtype"), [(SMALL, torch.float32), (MEDIUM, torch.bfloat16)])
def test_a_batch_of_decoding_and_first_token_rows_is_the_decoders(backend, on_device, vocab, dtype):
    logits = on_device(make_rows("sorted", 4, vocab, dtype))
    prompts, outputs = [[8, 3], [1], [2, 4, 5], [6]], [[1, 1, 2], [7, 2], [], []]
    settings = [
        {"top_k": 20, "repetition_penalty": 1.5, "min_tokens": 3},
        {"top_p": 0.9, "repetition_penalty": 3.0, "min_tokens": 3},
        {"temperature": 2.0, "repetition_penalty": 0.7, "min_tokens": 1},
        {"top_k": 5, "top_p": 0.95},
    ]
    params = seeded(settings, end_ids=[0], logprobs=0, logprobs_mode="sampled")
    decoder = backend.decoder(4, vocab)
    decoder.setup([0, 1, 2, 3], params, prompts, outputs)
    expected = decoder.forward(logits, [0, 1, 2, 3], return_probs=True)

    def column(name):
        return on_device([getattr(p, name) for p in params])

    stale = 3  # what lies beyond a row's length is no part of its history
    tokens = on_device([(p + o + [stale] * 6)[:6] for p, o in zip(prompts, outputs, strict=True)])
    probs, sums = torch.empty_like(expected.probs), on_device([0.0] * 4)
    ops.sample_greedy(
        *(logits, tokens, 5, column("top_k"), column("top_p"), column("temperature")),
        random_seed=column("seed"),
        repetition_penalty=column("repetition_penalty"),
        min_lengths=column("min_tokens"),
        eos_ids=on_device([0] * 4),
        input_lengths=on_device([2, 1, 3, 1], torch.int32),
        sequence_lengths=on_device([5, 3], torch.int32),
        cum_log_probs=sums,
        output_all_probs=probs,
    )
    assert torch.equal(tokens[:, 5], expected.token_ids)
    assert (probs[:, 0] > 0).tolist() == [True, False, False, True]
    torch.testing.assert_close(sums, expected.log_probs)
    histories = zip(params, prompts, outputs, strict=True)
    helpers_ops.check_requests(probs, logits, histories)


@alone
def test_the_distribution_may_replace_the_logits(on_device):
    logits = on_device(TENTHS.clone())
    ops.sample_greedy(logits, on_device([[0]]), 0, 2, 1.0, 1.0, output_all_probs=logits)
    assert logits[0].tolist() == pytest.approx([4 / 7, 3 / 7, 0, 0], abs=1e-5)


@alone
def test_one_seed_gives_fresh_draws_at_each_step(on_device):
    logits, tokens = on_device(make_rows("equal", 2, SMALL)), on_device([[0] * 4] * 2)
    for step in range(4):
        ops.sample_greedy(logits, tokens, step, 0, 1.0, 1.0, random_seed=on_device([9]))
    assert len(tokens.unique()) == 8
    stream = SamplingParams(seed=9).split(2)[1].seed
    assert tokens[1, 3] == ops.sample(logits[1:], seed=stream, position=3).token_ids


@alone
def test_min_lengths_as_numbers_and_ids_outside_the_vocabulary(on_device):
    logits, tokens = on_device(TENTHS), on_device([[-1, 99, 1, 0]])
    for min_lengths, token in ((3, 0), (4, 2)):
        settings = {"min_lengths": min_lengths, "eos_ids": 0, "repetition_penalty": 9.0}
        assert ops.sample_greedy(logits, tokens, 3, 1, 0.0, 1.0, **settings).all()
        assert tokens[0, 3] == token


@alone
def test_impossible_lengths_and_penalties_spoil_their_own_row_only(on_device):
    tokens, sums = on_device([[3, 3, 9]] * 5), on_device([-1.0] * 5)
    valid = ops.sample_greedy(
        *(on_device(TENTHS.flip(1)).expand(5, -1), tokens, 2, 1, 0.0, 1.0),
        repetition_penalty=on_device([2.0, 2, 2, 0, 2]),
        input_lengths=on_device([1, 2, -5, 1, 1]),
        sequence_lengths=on_device([2**40, 1, -4, 2]),
        cum_log_probs=sums,
    )
    assert valid.tolist() == [False] * 4 + [True]
    assert (tokens[:, 2].tolist(), sums.tolist()) == ([0, 0, 0, 0, 2], [-1] * 5)


THREE = torch.ones(3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": 3}, r"token_ids has the shape \[2, 3\], but step=3 needs the shape \[2, 4\]"),
        ({"token_ids": THREE.expand(3, 3)}, r"token_ids has the shape \[3, 3\].*logits.*\[2, 9\]"),
        ({"top_k": THREE}, r"top_k has the shape \[3\].*logits.*\[2, 9\]"),
        ({"random_seed": THREE}, r"random_seed has the shape \[3\].*\[2, 9\]"),
        ({"sequence_lengths": THREE}, r"sequence_lengths has the shape \[3\].*\[2, 9\]"),
        ({"sequence_lengths": THREE[:1]}, "unless input_lengths is given"),
        ({"input_lengths": THREE[:1]}, r"input_lengths has the shape \[1\].*\[2, 9\]"),
        ({"cum_log_probs": torch.ones(1)}, r"cum_log_probs has the shape \[1\].*\[2, 9\]"),
        ({"output_all_probs": torch.ones(2, 8)}, r"output_all_probs.*\[2, 8\].*\[2, 9\]"),
        ({"min_lengths": 1}, "min_lengths needs eos_ids"),
        ({"min_lengths": 1, "eos_ids": 9}, "eos_ids must be from 0 to 8"),
        ({"vocab_size": 10}, "vocab_size must be from 1 to 9"),
    ],
)
def test_a_refused_call_names_the_cause_and_writes_nothing(arguments, message):
    tokens = torch.full((2, 3), 7)
    usual = {"token_ids": tokens, "step": 2, "top_k": 1, "top_p": 1.0, "temperature": 1.0}
    with pytest.raises(ValueError, match=message):
        ops.sample_greedy(torch.zeros(2, 9), **usual | arguments)
    assert (tokens == 7).all()
