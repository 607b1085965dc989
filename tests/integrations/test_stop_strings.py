"""Stop strings across token boundaries, and what is held back while streaming."""

import itertools
import os
import random

import pytest
import torch

from decoding.stop_strings import StopStrings


class Pieces:
    """A byte-level tokenizer. `strip` drops the first space, as SentencePiece does."""

    def __init__(self, pieces, strip=False):
        self.pieces = [p.encode() if isinstance(p, str) else p for p in pieces]
        self.strip = strip

    def decode(self, ids, skip_special_tokens):
        pieces = [self.pieces[i] for i in ids]
        kept = [p for p in pieces if not (skip_special_tokens and p == b"<s>")]
        text = b"".join(kept).decode(errors="replace")
        return text.removeprefix(" ") if self.strip else text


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


def test_special_tokens_match_only_when_kept():
    assert stream(["a", "<s>", "b"], "<s>")[0].text == "ab"
    assert stream(["a", "<s>", "b"], "<s>", skip_special_tokens=False)[0].text == "a"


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


@pytest.mark.parametrize(("stop", "error"), [("", ValueError), (["a", 7], TypeError)])
def test_bad_stop_is_refused(stop, error):
    with pytest.raises(error, match="stop"):
        StopStrings(Pieces([]), stop)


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
