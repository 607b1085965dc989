"""The ban on repeated n-grams."""

import pytest

from decoding import SamplingParams
from decoding.layers import NoRepeatNgramLayer
from tests.support.backends import alone, everywhere
from tests.support.checked import Checked
from tests.support.rows import MEDIUM, make_rows
from tests.support.samplers import allowed_after, check_histories, check_like_transformers


@pytest.mark.parametrize(
    ("size", "banned"),
    [(1, {1, 2, 3, 4, 5}), (2, {3, 5}), (3, {3}), (4, set()), (2**31 - 1, set())],
)
def test_the_prompt_and_the_output_count(backend, size, banned):
    allowed = allowed_after(backend, {"no_repeat_ngram_size": size}, [1, 2, 3, 4, 2], [5, 1, 2])
    assert set(range(10)) - set(allowed) == banned


@everywhere
def test_bans_follow_the_history(backend):
    check_histories(backend, [{"no_repeat_ngram_size": n} for n in (1, 2, 3, 4)], prompt_length=40)


def test_bans_all_over_a_wide_vocabulary_come_and_go(backend):
    spread = list(range(7, MEDIUM, 61))
    logits, checked = make_rows("flat", 1, MEDIUM).bfloat16(), Checked(backend, 1, MEDIUM)
    checked.setup([0], SamplingParams(no_repeat_ngram_size=1), [[]], [spread])
    assert checked.step(logits, [0]).probs.count_nonzero() == MEDIUM - len(spread)
    checked.rewind([0], 701)
    assert checked.step(logits, [0]).probs.count_nonzero() == MEDIUM - len(spread) + 700
    checked.setup([0], SamplingParams(no_repeat_ngram_size=1), [[8]])
    assert checked.step(logits, [0]).probs.count_nonzero() == MEDIUM - 1


@alone
def test_layer_alone_equals_transformers(backend):
    prompt = [5, 6, 2002, 5, 6, 7, 300, 6, 8, 5, 6]
    field, processor = "no_repeat_ngram_size", "NoRepeatNGramLogitsProcessor"
    check_like_transformers(backend, NoRepeatNgramLayer, field, processor, [1, 2, 3], [prompt] * 3)
