"""Bad words."""

import pytest

from decoding import FinishReason, SamplingParams
from decoding.layers import BadWordsLayer
from tests.support.backends import alone, everywhere, on
from tests.support.checked import Checked, check_step, run_four_steps
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import (
    allowed_after,
    check_histories,
    check_like_transformers,
    check_odd_rows,
    check_refused,
)


@pytest.mark.parametrize(
    ("words", "output"), [([[4, 0], [2]], [4, 1, 3, 0]), ([[4], [5]], [6, 0, 2, 0])]
)
def test_four_greedy_steps(backend, words, output):
    assert run_four_steps(backend, temperature=0, bad_words=words)[0] == output


def test_a_word_may_start_in_the_prompt_but_not_before_it(backend):
    settings = {"bad_words": [[7, 8, 9], [8, 1], [0, 7, 8, 2], [6, 8, 3]]}
    assert allowed_after(backend, settings, [7], [8]) == [0, 2, 3, 4, 5, 6, 7, 8]
    assert allowed_after(backend, {"bad_words": [[0, 1], [2]]}) == [0, 1, *range(3, 10)]


@everywhere
def test_bans_follow_the_history(backend):
    lists = [[[0, 1], [1, 1, 31], [300]], [[31, 0], [0], [1, 1], [300, 1], [1, 1]], [[1], [2002]]]
    check_histories(backend, [{"bad_words": words} for words in lists])


def test_a_full_table_of_words(backend):
    words = [[token % 3, token] for token in range(1024)]
    result = check_step(backend, make_rows("flat", 1, SMALL), [{"bad_words": words}], [[2]])
    assert result.probs.count_nonzero() == SMALL - 341


def test_a_slot_forgets_the_words_of_its_last_request(backend):
    checked = Checked(backend, 1, 10)
    for word in (3, 4):
        checked.setup([0], SamplingParams(bad_words=[[word]]))
        assert checked.step(make_rows("flat", 1, 10), [0]).probs.count_nonzero() == 9


def test_banning_every_token_is_an_error(backend):
    result = check_step(backend, make_rows("flat", 1, 2), [{"bad_words": [[0], [1]]}])
    assert result.finish_reasons.tolist() == [FinishReason.ERROR]


def test_odd_rows(backend):
    check_odd_rows(backend, {"bad_words": [[1000], [700]]})


@alone
def test_layer_alone_equals_transformers(backend):
    lists = [[[5], [1, 2, 2002], [2, 700], [3, 2, 8]], [[9, 9]]]
    processor, prompts = "NoBadWordsLogitsProcessor", [[0, 1, 2], [4, 9]]
    check_like_transformers(backend, BadWordsLayer, "bad_words", processor, lists, prompts)


@on("cpu")
def test_limits(backend):
    check_refused(backend, {"bad_words": [[1], [SMALL, 2]]}, f"bad_words holds .* {SMALL}")
    long = {"bad_words": [[1] * 2049]}
    check_refused(backend, long, "bad_words .* needs max_word_tokens=2049")
    check_step(backend, make_rows("flat", 1, 9), [long], [[1] * 2048], max_word_tokens=2049)
