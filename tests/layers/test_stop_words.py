"""Stop words."""

import pytest

from decoding import FinishReason, SamplingParams
from decoding.layers import StopWordsLayer
from tests.support.backends import alone, everywhere, on
from tests.support.checked import run_four_steps, seeded
from tests.support.rows import SMALL
from tests.support.samplers import check_histories, check_refused

NONE, END_ID, STOP_WORD, LENGTH, _ = FinishReason


def test_four_greedy_steps(backend):
    assert run_four_steps(backend, temperature=0, stop_words=[[0, 2]])[0] == [4, 0, 2]


@everywhere
def test_stops_follow_the_history(backend):
    settings = [
        {"stop_words": [[0, 1], [31, 31, 1], [300, 0, 0]]},
        {"stop_words": [[1], [0, 31]], "min_tokens": 7},
        {"stop_words": [[2002, 0]], "end_ids": [300], "min_tokens": 3, "max_tokens": 12},
    ]
    check_histories(backend, settings)


@pytest.mark.parametrize(
    ("settings", "length", "reason"),
    [
        ({"stop_words": [[9, 1], [9, 1, 2]]}, 6, NONE),  # these start in the prompt
        ({"stop_words": [[3, 1], [1, 2]]}, 2, STOP_WORD),
        ({"stop_words": [[1, 2]], "min_tokens": 1}, 2, STOP_WORD),
        ({"stop_words": [[1, 2]], "min_tokens": 2}, 5, STOP_WORD),
        ({"stop_words": [[2]], "end_ids": [2]}, 2, END_ID),
        ({"stop_words": [[2]], "max_tokens": 2}, 2, STOP_WORD),
        ({"stop_words": [[3]], "max_tokens": 2}, 2, LENGTH),
        ({"stop_words": [[t, t] for t in range(1023)] + [[2, 4]]}, 6, STOP_WORD),
    ],
)
@alone
def test_layer_alone_cuts_appended_tokens(backend, settings, length, reason):
    layer, tokens = backend.layer(StopWordsLayer, 2, SMALL), [1, 2, 3, 1, 2, 4]
    layer.setup([1, 0], seeded([settings, {}]), [[9], [9]])
    layer.append([0, 1], [tokens, tokens])
    assert layer.output_ids(1) == tokens[:length]
    assert layer.forward(None, [1, 0]).tolist() == [reason, NONE]


def test_outputs_that_end_in_a_stop_word_start_finished(backend):
    decoder = backend.decoder(1, SMALL)
    decoder.setup([0], SamplingParams(stop_words=[[5, 6]]), outputs=[[5] * 700 + [6, 7]])
    result = decoder.forward(backend.tensor([[0.0] * SMALL]), [0])
    assert (result.token_ids.item(), result.finish_reasons.item()) == (6, STOP_WORD)
    assert len(decoder.output_ids(0)) == 701


@on("cpu")
def test_limits(backend):
    check_refused(backend, {"stop_words": [[SMALL]]}, f"stop_words holds .* {SMALL}")
    words = {"stop_words": [[1, 2], [3]]}
    check_refused(backend, words, "stop_words .* needs max_word_tokens=3", max_word_tokens=2)
