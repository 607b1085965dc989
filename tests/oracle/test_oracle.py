"""The oracle gives the worked figures, and the checks that use it notice wrong answers."""

import numpy as np
import pytest

from decoding import SamplingParams
from tests import oracle
from tests.support.checked import assert_follows, assert_probs, label
from tests.support.rows import TENTHS, four_steps, make_rows


@pytest.mark.parametrize(
    ("settings", "output", "reason"),
    [
        ({}, [4, 0, 2, 0], oracle.NONE),
        ({"presence_penalty": 1e9}, [4, 0, 2, 1], oracle.NONE),
        ({"end_ids": [0], "min_tokens": 3}, [4, 1, 2, 0], oracle.END_ID),
        ({"bad_words": [[4, 0], [2]]}, [4, 1, 3, 0], oracle.NONE),
        ({"bad_words": [[4], [5]]}, [6, 0, 2, 0], oracle.NONE),
        ({"stop_words": [[0, 2]]}, [4, 0, 2], oracle.STOP_WORD),
        ({"stop_words": [[0]], "min_tokens": 2}, [4, 0, 2, 0], oracle.STOP_WORD),
        ({"no_repeat_ngram_size": 1}, [4, 0, 2, 1], oracle.NONE),
        ({"allowed_ids": [3, 7], "max_tokens": 3}, [7, 3, 3], oracle.LENGTH),
    ],
    ids=label,
)
def test_greedy_over_four_steps(settings, output, reason):
    request = oracle.Request(SamplingParams(temperature=0, **settings))
    for logits in four_steps():
        request.append([request.distribution(logits[0].numpy()).argmax()])
    assert (request.output, request.reason) == (output, reason)


@pytest.mark.parametrize(
    "wrong", [{"top_k": 49}, {"top_k": 51}, {"temperature": 1.001}, {"top_p": 0.99}], ids=label
)
def test_a_slightly_wrong_distribution_is_noticed(wrong):
    logits = make_rows("zipf", 1, 500)[0].numpy()
    request = oracle.Request(SamplingParams(top_k=50))
    assert_probs(request.distribution(logits), request, logits)
    other = oracle.Request(SamplingParams(**{"top_k": 50, **wrong}))
    with pytest.raises(AssertionError):
        assert_probs(other.distribution(logits), request, logits)


def test_chi_square_notices_a_thin_tail():
    probs = np.array([0.98] + [0.02 / 10000] * 10000)
    thin = np.array([0.99] + [0.01 / 10000] * 10000)
    generator = np.random.default_rng(0)
    assert_follows(generator.choice(len(probs), 8192, p=probs), probs)
    with pytest.raises(AssertionError):
        assert_follows(generator.choice(len(probs), 8192, p=thin), probs)


def test_clipped_top_p():
    request = oracle.Request(SamplingParams(top_p=0.5, top_p_mode="clipped"))
    assert request.distribution(TENTHS[0].numpy()) == pytest.approx([0.8, 0.2, 0, 0])
