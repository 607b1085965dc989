"""Stop strings across token boundaries, and what is held back while streaming."""

import copy
import itertools
import os
import pickle
import random

import pytest
import torch

from decoding.stop_strings import StopStrings
from tests.support.tokenizers import Pieces


def stream(pieces, stop, **options):
    """Push the pieces one by one; return the helper and what each push gave."""
    helper = StopStrings(Pieces(pieces), stop, **options)
    return helper, [helper.push(token) for token in range(len(pieces))]


def test_match_may_start_and_end_inside_tokens():
    helper, chunks = stream(["Hi", " there\nUs", "e", "r: more", "ignored"], "\nUser:")
    assert chunks == ["Hi", " there", "", "", ""]
    assert (helper.text, helper.matched, helper.flush()) == ("Hi there", "\nUser:", "")


def test_partial_match_is_released_once_it_fails():
    helper, chunks = stream(["a EN", "E", "MY E"], ["END"])
    assert chunks == ["a ", "EN", "EMY "]
    assert (helper.flush(), helper.flush(), helper.matched) == ("E", "", None)


def test_include_stop_keeps_the_match_and_nothing_after_it():
    helper, _ = stream(["x</", "a> y"], "</a>", include_stop=True)
    assert helper.text == "x</a>"


def test_character_split_over_tokens_is_shown_whole():
    snake = "🐍".encode()
    helper, chunks = stream([b"a" + snake[:1], snake[1:3], snake[3:] + b"b", snake[:2]], None)
    assert chunks == ["a", "", "🐍b", ""]
    assert helper.flush() == "\N{REPLACEMENT CHARACTER}"


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    tokenizer = Pieces(["Say", " one", "<s>", " two"], strip=True)
    helper = StopStrings(tokenizer, "Say one", prompt=torch.tensor([0]))
    assert helper.push(torch.tensor([1, 2, 3])) == " one two"
    assert helper.matched is None  # a match must lie wholly in the output


@pytest.mark.parametrize(
    ("stop", "options", "text", "matched"),
    [
        ("<s>", {}, "a\n", "<s>"),
        ("<s>", {"skip_special_tokens": False}, "a\n", "<s>"),
        ("<s>", {"include_stop": True}, "a\n<s>", "<s>"),
        ("\n<s>", {}, "a", "\n<s>"),
        ("<s>b", {}, "a\n", "<s>b"),
        ("<s>x", {}, "a\nb", None),
        (["<", "<s>"], {}, "a\n", "<s>"),
        ("s", {}, "a\nb", None),  # only a part of its name
        ("\nb", {}, "a", "\nb"),  # the text that the reader sees
    ],
)
def test_a_special_token_matches_where_a_stop_spells_it_out(stop, options, text, matched):
    helper, chunks = stream(["a\n", "<s>", "b"], stop, **options)
    assert ("".join(chunks) + helper.flush(), helper.text, helper.matched) == (text, text, matched)


@pytest.mark.parametrize(("least", "text"), [(0, "a"), (1, "a"), (2, "a.b"), (4, "a.b.c")])
def test_no_stop_ends_an_output_that_is_not_longer_than_min_tokens(least, text):
    helper, chunks = stream(["a", ".", "b", ".", "c", "."], ".", min_tokens=least)
    assert ("".join(chunks), helper.matched) == (text, ".")


def test_a_match_may_begin_before_min_tokens():
    assert stream(["aE", "N", "D"], "END", min_tokens=2)[0].text == "a"


THOUGHT = Pieces(["<t>", "</", "t>", "Q", ":", "x", "<s>"])


@pytest.mark.parametrize(
    ("prompt", "output", "text"),
    [
        ([5], [0, 3, 4, 1, 2, 5, 3, 4], "<t>Q:</t>x"),
        ([0, 5, 5, 5, 5, 5, 5], [3, 4, 1, 2, 3, 4], "Q:</t>"),  # the prompt opens the block
        ([0, 1], [2, 3, 4], "t>"),
        ([0, 1, 2], [5, 3, 4], "x"),  # and closes it
        ([], [3, 0, 1, 2, 4, 0, 3, 4, 1, 2, 3, 4], "Q<t></t>:<t>Q:</t>"),
        ([0], [1, 2, 4, 3, 4], "</t>:"),  # ">:" begins in the marker
    ],
)
def test_no_stop_counts_inside_a_block_of_thinking(prompt, output, text):
    helper = StopStrings(THOUGHT, ["Q:", ">:"], prompt, thinking_start=0, thinking_end=[1, 2])
    assert (helper.push(output), helper.matched) == (text, "Q:")


@pytest.mark.parametrize(
    ("prompt", "output", "text", "matched"),
    [
        ([], [3, 4, 5, 1, 2, 5], "Q:x</t>x", None),
        ([], [5, 3, 3, 4], "x", "Q"),  # the first is no start after all
        ([], [5, 3], "x", "Q"),  # nor is the last
        ([3], [4, 3], ":Q", None),
    ],
)
def test_no_stop_counts_in_a_start_of_several_tokens(prompt, output, text, matched):
    first = StopStrings(THOUGHT, "Q", prompt, thinking_start=[3, 4], thinking_end=[1, 2])
    shown = first.push(output[:2])
    for helper in copy.copy(first), first:
        assert (shown + helper.push(output[2:]) + helper.flush(), helper.matched) == (text, matched)


def test_thinking_streams_at_once_and_its_markers_may_be_special():
    helper = StopStrings(THOUGHT, "Q:", thinking_start=6, thinking_end=6)
    assert [helper.push(token) for token in (6, 3, 4, 6, 3, 4)] == ["", "Q", ":", "", "", ""]
    assert helper.matched == "Q:"


def counts(pieces, stop, **options):
    helper = StopStrings(Pieces(pieces), stop, **options)
    after = [(helper.push(token), helper.num_tokens)[1] for token in range(len(pieces))]
    helper.flush()
    return [*after, helper.num_tokens]


def test_num_tokens_counts_the_tokens_whose_text_is_out():
    snake = "🐍".encode()
    assert counts(["a", "<s>", "b"], None) == [1, 2, 3, 3]
    assert counts(["a", " E", "N", "x", "E"], "END") == [1, 1, 1, 4, 4, 5]
    assert counts([b"a" + snake[:1], "<s>", snake[1:] + snake[:2], snake[2:]], None) == [
        *(0, 0, 2, 4, 4)
    ]


def test_after_a_match_num_tokens_ends_with_the_last_that_gave_text():
    snake = "🐍".encode()
    assert counts(["a", "E", "ND", "b"], "END")[-1] == 1
    assert counts(["a", "bE", "ND", "b"], "END")[-1] == 2
    assert counts(["a", "E", "ND", "b"], "END", include_stop=True)[-1] == 3
    assert counts([b"a" + snake[:1], snake[1:3], snake[3:]], "🐍")[-1] == 1
    assert counts(["END"], "END")[-1] == 0


@pytest.mark.parametrize(
    "fork", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_is_an_independent_stream(fork):
    tokenizer = Pieces(["a E", b"\xc3", b"\xa9", b"\xa8", "<t>", "</t>"])
    first = StopStrings(tokenizer, ["Eé", "a Eè<"], thinking_start=4, thinking_end=5)
    first.push([0, 1])
    second = fork(first)
    second.push([3, 4, 0, 1, 2])
    first.push(2)
    assert (first.text, first.matched, first.num_tokens) == ("a ", "Eé", 1)
    assert (second.text, second.matched, second.num_tokens) == ("a Eè<t>a Eé", None, 7)


def test_a_deep_copy_shares_the_tokenizer():
    tokenizer = Pieces(["a"])
    copy.deepcopy([StopStrings(tokenizer)])[0].push(0)
    assert tokenizer.decoded > 0


def test_a_long_stop_is_held_back_whole_among_thousands():
    stops = ["a" * 50_000 + "b", *(f"a{number}" for number in range(5000))]
    helper = StopStrings(Pieces(["a" * 100, "b"]), stops)
    assert helper.push([0] * 600) == "a" * 10_000
    assert (helper.push(1), helper.matched) == ("", stops[0])


def test_result_does_not_depend_on_the_tokenisation():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("ab é🐍", k=rng.randint(1, 30)))
        stops = ["".join(rng.choices("ab é🐍", k=rng.randint(1, 4))) for _ in range(2)]
        expected = text
        for end in range(len(text) + 1):
            if ending := [stop for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(map(len, ending))]
                break
        data = text.encode()
        cuts = sorted({0, len(data), *rng.choices(range(len(data)), k=len(data) // 2)})
        helper, chunks = stream([data[a:b] for a, b in itertools.pairwise(cuts)], stops)
        assert "".join(chunks) + helper.flush() == helper.text == expected


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"stop": ""}, ValueError, "stop holds an empty string"),
        ({"stop": ["a", 7]}, TypeError, "stop must hold strings"),
        ({"stop": itertools.repeat("ab")}, ValueError, "more than 100,000 characters"),
        ({"min_tokens": -1}, ValueError, "min_tokens"),
        ({"thinking_end": [1]}, ValueError, "thinking_start"),
    ],
)
def test_a_bad_argument_is_refused(arguments, error, cause):
    with pytest.raises(error, match=cause):
        StopStrings(Pieces([]), **arguments)


def test_padding_is_refused_and_changes_nothing():
    helper = StopStrings(Pieces(["a", "b"]))
    with pytest.raises(ValueError, match="not -1"):
        helper.push([0, -1])
    assert (helper.push(1), helper.num_tokens) == ("b", 1)


@pytest.mark.model
def test_with_a_real_tokenizer():
    from transformers import AutoTokenizer

    name = os.environ.get("DECODING_TEST_MODEL", "distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode(
        " Naïve 東京 🐍, isn't it?\nObservation: no", add_special_tokens=False
    )
    helper = StopStrings(tokenizer, "\nObserv", prompt=tokenizer.encode("Well:"))
    assert "".join(map(helper.push, tokens)) == " Naïve 東京 🐍, isn't it?"
