"""`verify` on flat logits with a different number of drafts in each row, and on draft logits."""

import math

import pytest
import torch

from decoding import FinishReason, SamplingParams
from decoding.kernels.cuda import verify as cuda_verify
from decoding.result import VERIFY_FIELDS
from tests.support.backends import alone, everywhere
from tests.support.checked import seeded
from tests.support.rows import SMALL, favouring, make_rows, pack_bitmask

COUNTS = [3, 0, 2, 3, 1]  # of drafts
STARTS = [0, 4, 5, 8, 12, 14]
SETTINGS = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"temperature": 0.3, "presence_penalty": 0.1},
    {"top_k": 2},
    {},
]


def outcome(backend, *arguments, **options):
    decoder = backend.decoder(5, SMALL)
    decoder.setup(range(5), seeded(SETTINGS, logprobs=1))
    options = {name: backend.tensor(x) for name, x in options.items()}
    logits, drafts = map(backend.tensor, arguments)
    result = decoder.verify(logits, list(range(5)), drafts, **options)
    return {name: getattr(result, name).tolist() for name in VERIFY_FIELDS}


@everywhere
@pytest.mark.parametrize("way", ["ahead", "by depth", "probs"])
def test_flat_logits_give_what_padded_ones_do(backend, way, monkeypatch):
    if way == "by depth":
        monkeypatch.setattr(cuda_verify, "MAX_AHEAD", 1)
    logits = 3 * make_rows("zipf", 20, SMALL).view(5, 4, SMALL)
    present = torch.arange(4) <= torch.tensor(COUNTS)[:, None]
    masks = pack_bitmask(logits.view(20, -1) > logits.median()).view(5, 4, -1)
    drafts = logits[:, :3].argmax(2)  # also where a row has none, and they must be ignored
    probs = {"draft_probs": logits[:, :3].softmax(2)} if way == "probs" else {}
    padded = outcome(
        backend, logits, drafts.masked_fill(~present[:, 1:], -1), token_bitmask=masks, **probs
    )
    starts = torch.tensor(STARTS, dtype=torch.int32 if probs else torch.int64)
    flat = outcome(
        backend,
        logits[present],
        drafts,
        token_bitmask=masks[present],
        cu_num_logits=starts,
        **probs,
    )
    assert flat == padded
    assert padded["num_tokens"][:2] == [4, 1]


@everywhere
def test_a_row_whose_bounds_make_no_sense_fails_alone(backend):
    starts = torch.tensor([-1, 0, 2, 2, 3, 9])
    result = outcome(
        backend, favouring([4, 5, 6], SMALL), torch.full((5, 1), 4), cu_num_logits=starts
    )
    assert result["token_ids"] == [[-1, -1], [4, 5], [-1, -1], [6, -1], [-1, -1]]
    assert [reason == FinishReason.ERROR for reason in result["finish_reasons"]] == [1, 0, 1, 0, 1]


@alone
def test_draft_logits_stand_for_their_softmax_and_missing_columns_for_0(backend):
    logits, narrow = (
        make_rows("zipf", 15, SMALL).view(5, 3, SMALL),
        make_rows("flat", 10, 700).view(5, 2, 700),
    )
    drafts, probs = narrow.argmax(2), backend.tensor(narrow).softmax(2)
    whole = outcome(
        backend, logits, drafts, draft_probs=torch.nn.functional.pad(probs, (0, SMALL - 700))
    )
    assert outcome(backend, logits, drafts, draft_probs=probs) == whole
    assert outcome(backend, logits, drafts, draft_logits=narrow) == whole


@everywhere
def test_a_draft_whose_probability_is_a_nan_fails_its_row(backend):
    probs = torch.full((5, 1, SMALL), 1 / SMALL)
    probs[[1, 3], 0, 8], probs[4, 0, 9] = math.nan, math.nan
    result = outcome(backend, torch.zeros(5, 2, SMALL), torch.full((5, 1), 8), draft_probs=probs)
    assert [reason == FinishReason.ERROR for reason in result["finish_reasons"]] == [0, 1, 0, 1, 0]


@alone
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_num_logits": [0, 1, 2]}, "has 3 entries, but 1 rows need 2"),
        ({"cu_num_logits": [0.0, 2.0]}, "cu_num_logits must hold integers"),
        ({"token_bitmask": torch.ones(1, 1, dtype=torch.int32)}, "must start with .2."),
        ({"draft_logits": torch.ones(1, 1, 9), "draft_probs": torch.ones(1, 1, 9)}, "not both"),
    ],
)
def test_bad_arguments_are_refused(backend, options, message):
    decoder = backend.decoder(1, 9)
    decoder.setup([0], SamplingParams())
    options = {name: backend.tensor(x) for name, x in ({"cu_num_logits": [0, 2]} | options).items()}
    with pytest.raises((ValueError, TypeError), match=message):
        decoder.verify(backend.tensor(torch.zeros(2, 9)), [0], [[1]], **options)
