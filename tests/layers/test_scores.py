"""The drawn token's rank, and the log-probs of given ids."""

import math

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import everywhere
from tests.support.checked import check_step
from tests.support.drafts import check_against_forward
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import check_refused

DRAWS = [
    {"temperature": 0},
    {"temperature": 2},
    {"temperature": 2, "top_k": 40, "presence_penalty": 0.5},
    {"temperature": 2, "top_k": 900, "min_p": 1e-3},
    {"temperature": 2, "top_p": 0.9, "logit_bias": {3: -math.inf}},
    {"temperature": 2, "top_k": 6, "top_p": 0.7, "top_p_mode": "clipped"},
    {"xtc_probability": 1, "xtc_threshold": 0.02},
]


def requests(**reports):
    modes = "raw", "processed", "sampled"
    return [draw | reports | {"logprobs_mode": mode} for draw in DRAWS for mode in modes]


@everywhere
@pytest.mark.parametrize("kind", ["zipf", "tied"])
def test_ranks_and_given_ids_in_every_mode(backend, kind):
    settings = requests(logprobs=2, return_rank=True, logprob_ids=[SMALL - 1, 3, 0, 3])
    logits = make_rows(kind, len(settings), SMALL, torch.bfloat16).float()
    result = check_step(backend, logits, settings, outputs=[[0, 1]] * len(settings))
    assert result.ranks.max() > 5


def test_a_rank_counts_ties_and_rows_that_do_not_ask_get_0(backend):
    logits = torch.tensor([[1.0, 5, 5, 2, 7, 0, 0, 0, 0]])
    asks = {"temperature": 0, "logprobs": 0, "return_rank": True}
    settings = [asks, asks | {"allowed_ids": [1]}, asks | {"allowed_ids": [8]}]
    settings += [{"logprobs": 0, "logprob_ids": [4]}, {}]
    assert check_step(backend, logits, settings).ranks.tolist() == [1, 3, 9, 0, 0]


def test_rows_with_infinite_logits_and_with_few_tokens(backend):
    settings = requests(logprobs=4, return_rank=True, logprob_ids=[700, 9, 1])[:9]
    logits = torch.full((2, SMALL), -math.inf)
    logits[0, [9, 700, 5]], logits[1, [9, 700]] = torch.tensor([math.inf, math.inf, 1]), 1
    for row in logits:
        check_step(backend, row[None], settings)


def test_verification_reports_them_at_each_position(backend):
    settings = requests(logprobs=1, return_rank=True, logprob_ids=[2])[3:9]
    check_against_forward(backend, settings, make_rows("sorted", 48, SMALL).view(6, 8, SMALL))


def test_what_cannot_be_reported_is_refused(backend):
    check_refused(backend, {"logprobs": 19, "logprob_ids": [1, 2]}, "needs max_logprobs=21")
    check_refused(backend, {"logprobs": 0, "logprob_ids": [SMALL]}, "logprob_ids holds")
    with pytest.raises(ValueError, match="need logprobs"):
        SamplingParams(return_rank=True)
