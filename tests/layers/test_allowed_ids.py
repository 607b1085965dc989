"""A fixed set of tokens to choose from."""

import pytest
import torch

from decoding import FinishReason, SamplingParams
from decoding.layers import AllowedIdsLayer, TokenBitmaskLayer
from tests.support.backends import alone, everywhere, on
from tests.support.checked import Checked, check_step, kept
from tests.support.rows import SMALL, make_rows, pack_bitmask
from tests.support.samplers import check_edits_alone, check_odd_rows, check_refused, edited_alone

SETS = [[0], [31, 32, 31], [SMALL - 1, 7], list(range(1, SMALL, 2))]


@everywhere
def test_sets_of_any_size(backend):
    sets = [*SETS, list(range(SMALL))]
    result = check_step(backend, make_rows("flat", 1, SMALL), [{"allowed_ids": s} for s in sets])
    assert [kept(row) for row in result.probs] == [sorted(set(ids)) for ids in sets]


def test_every_mask_applies(backend):
    settings = {"allowed_ids": [1, 2, 3], "bad_words": [[2]], "logit_bias": {0: 50}}
    bitmask = pack_bitmask(torch.arange(9)[None] != 3)
    result = check_step(backend, make_rows("flat", 1, 9), [settings], bitmask=bitmask)
    assert kept(result.probs[0]) == [1]


def test_only_the_end_id_allowed_too_early_is_an_error(backend):
    settings = {"allowed_ids": [4], "end_ids": [4], "min_tokens": 5}
    result = check_step(backend, make_rows("flat", 1, 9), [settings])
    assert result.finish_reasons.tolist() == [FinishReason.ERROR]


def test_a_slot_forgets_the_set_of_its_last_request(backend):
    checked, logits = Checked(backend, 1, SMALL), make_rows("flat", 1, SMALL)
    for ids, count in [(range(SMALL), SMALL), ([13], 1), ([2000], 1), (None, SMALL)]:
        checked.setup([0], SamplingParams(allowed_ids=ids))
        assert checked.step(logits, [0]).probs.count_nonzero() == count


def test_odd_rows(backend):
    check_odd_rows(backend, {"allowed_ids": [9, 10, 1234]})


@alone
def test_layer_alone(backend):
    empty = [[]] * len(SETS)
    check_edits_alone(backend, AllowedIdsLayer, [{"allowed_ids": s} for s in SETS], empty, empty)


@alone
def test_a_set_and_its_bitmask_each_equal_transformers(backend):
    processor = pytest.importorskip("transformers").PrefixConstrainedLogitsProcessor
    rows, logits = len(SETS), make_rows("zipf", len(SETS), SMALL)
    expected = processor(lambda row, _: SETS[row], 1)(torch.zeros(rows, 1).long(), logits.clone())
    settings = [{"allowed_ids": ids} for ids in SETS]
    assert torch.equal(edited_alone(backend, AllowedIdsLayer, settings, logits), expected)

    layer, slots = backend.layer(TokenBitmaskLayer, rows, SMALL), list(range(rows))
    layer.setup(slots, SamplingParams())
    allowed = torch.stack([torch.isin(torch.arange(SMALL), torch.tensor(ids)) for ids in SETS])
    bitmask = backend.tensor(pack_bitmask(allowed))
    assert torch.equal(
        layer.forward(backend.tensor(logits).clone(), slots, bitmask).cpu(), expected
    )


@on("cpu")
def test_an_id_outside_the_vocabulary_is_refused(backend):
    check_refused(backend, {"allowed_ids": [1, SMALL]}, f"allowed_ids holds .* {SMALL}")
