"""Streamed text is the tokenizer's own decoding of the whole sequence, less the prompt."""

import codecs
import itertools
import random

import pytest

from decoding import StopStrings
from tests.support.tokenizers import Pieces, byte_fallback, byte_level

MARK = "\N{REPLACEMENT CHARACTER}"
CHARACTERS = ["a", " ", "\n", "é", "東", "🦊", MARK]
STRAYS = [b"\x80", b"\xbd", b"\xff", b"\xc3", b"\xef\xbf", b"\xf0\x9f", b"\xf0\x9f\xa6"]


class Kind:
    """A tokenizer, and the bytes of each of its tokens."""

    def __init__(self, tokenizer, pieces):
        self.tokenizer = tokenizer
        self.bytes = [bytes([byte]) for byte in range(256)] + pieces + [b""]
        self.special = len(self.bytes) - 1
        self.ids = {piece: token for token, piece in enumerate(self.bytes)}

    def encode(self, data, rng):
        """One of the many ways to write `data`, with special tokens anywhere."""
        tokens = []
        while data:
            fits = [size for size in range(1, 9) if data[:size] in self.ids]
            size = rng.choice(fits)
            tokens += [self.ids[data[:size]]] + [self.special] * rng.choice([0] * 9 + [1, 7])
            data = data[size:]
        return tokens


def kinds():
    pairs = ["".join(pair) for pair in itertools.product(CHARACTERS, repeat=2)]
    words = [*CHARACTERS[1:], *pairs]
    fallback = Kind(byte_fallback(words), [word.encode() for word in words])
    # Every slice of two characters, so that tokens begin and end inside characters.
    slices = {
        pair.encode()[start:end]
        for pair in pairs
        for start, end in itertools.combinations(range(9), 2)
    }
    pieces = sorted(piece for piece in slices if len(piece) > 1)
    bytewise = Kind(byte_fallback([]), [])
    return {"fallback": fallback, "bytes": bytewise, "level": Kind(byte_level(pieces), pieces)}


@pytest.fixture(scope="module", params=["fallback", "bytes", "level"])
def kind(request):
    return kinds()[request.param]


def push_in_pieces(stream, tokens, rng):
    cuts = sorted([0, len(tokens), *rng.choices(range(len(tokens) + 1), k=rng.randint(0, 9))])
    text = "".join(stream.push(tokens[a:b]) for a, b in itertools.pairwise(cuts)) + stream.flush()
    assert text == stream.text
    return text


def whole_characters(data):
    return codecs.getincrementaldecoder("utf-8")().decode(data)


@pytest.mark.parametrize("skip", [True, False])
def test_valid_text_is_decoded_as_a_whole_wherever_the_prompt_ends(kind, skip, runs=400):
    rng = random.Random(0)
    for _ in range(runs):
        words = ["".join(rng.choices(CHARACTERS, k=rng.randint(1, 6))) for _ in range(2)]
        tokens = [t for word in words for t in [*kind.encode(word.encode(), rng), kind.special]]
        if not skip:  # one that is shown cannot stand inside a character
            tokens = [t for t in tokens if t != kind.special]
            tokens = [kind.special, *tokens, kind.special]
        cut = rng.randint(0, len(tokens))
        whole = kind.tokenizer.decode(tokens, skip_special_tokens=skip)

        written = b"".join(kind.bytes[t] or b"<s>" * (not skip) for t in tokens)
        in_prompt = b"".join(kind.bytes[t] or b"<s>" * (not skip) for t in tokens[:cut])
        rest = written.decode()[len(whole_characters(in_prompt)) :]
        expected = whole[max(0, len(whole) - len(rest)) :]  # the first space may be stripped
        if expected.startswith(MARK) and whole_characters(in_prompt).encode() != in_prompt:
            expected = expected[1:]  # the prompt's own decoding ends in that mark already

        stream = StopStrings(kind.tokenizer, None, tokens[:cut], skip_special_tokens=skip)
        assert push_in_pieces(stream, tokens[cut:], rng) == expected, (tokens, cut)
        assert stream.num_tokens == len(tokens) - cut


def test_stray_bytes_void_no_character_and_give_at_most_a_mark_each(kind, runs=600):
    rng = random.Random(1)
    parts = [character.encode() for character in CHARACTERS] + STRAYS
    for _ in range(runs):
        prompt = b"".join(rng.choices(parts, k=rng.randint(0, 5))) + rng.choice(parts[:1] + STRAYS)
        output = rng.choice(parts[:6]) + b"".join(rng.choices(parts, k=rng.randint(0, 10)))
        stream = StopStrings(kind.tokenizer, None, kind.encode(prompt, rng))
        text = push_in_pieces(stream, kind.encode(output, rng), rng)

        exact = output.decode(errors="surrogateescape")  # one surrogate for each stray byte
        marked = "".join(MARK if "\udc80" <= c <= "\udcff" else c for c in exact)
        assert text.replace(MARK, "") == marked.replace(MARK, ""), (prompt, output)
        assert output.decode(errors="replace").count(MARK) <= text.count(MARK) <= marked.count(MARK)


def test_text_is_out_once_its_last_byte_is_and_num_tokens_never_runs_ahead(kind, runs=100):
    rng = random.Random(2)
    for _ in range(runs):
        tokens = kind.encode("".join(["a", *rng.choices(CHARACTERS[:-1], k=9)]).encode(), rng)
        stream, data = StopStrings(kind.tokenizer), b""
        for count, token in enumerate(tokens, 1):
            stream.push(token)
            data += kind.bytes[token]
            assert stream.text == whole_characters(data)
            ends = itertools.accumulate(len(kind.bytes[t]) for t in tokens[:count])
            assert stream.num_tokens == sum(end <= len(stream.text.encode()) for end in ends)


def test_a_stop_is_found_after_a_prompt_that_ends_in_emoji():
    stream = StopStrings(byte_fallback([]), "\n", list("Hi 🦊🦊".encode()))
    assert (stream.push(list(b"\nQ:")), stream.matched) == ("", "\n")


@pytest.mark.parametrize("ending", [[257] * 50, [-200] * 50, [257, -1] * 25])
def test_the_first_space_survives_a_prompt_that_ends_in_tokens_without_text(ending):
    assert StopStrings(byte_fallback([" Hi"]), None, [256, *ending]).push(256) == " Hi"


def test_spaces_survive_a_tokenizer_that_strips_both_ends():
    class Stripping(Pieces):
        def decode(self, ids, skip_special_tokens):
            return super().decode(ids, skip_special_tokens).strip()

    stream = StopStrings(Stripping(["a", " ", "<s>"]), None, [0, 1])
    assert stream.push([0, 1, 2, 1, 1, 1, 1, 0]) == " a     a"


@pytest.mark.parametrize(
    ("data", "streamed"),
    [(b"\x80", MARK), (b"\xf0", MARK), (MARK.encode(), MARK), (b"", ""), (b" ", " ")],
)
def test_a_long_run_of_odd_tokens_streams_with_bounded_work_for_each(kind, data, streamed):
    class Counting:
        decoded = 0

        def decode(self, ids, skip_special_tokens):
            self.decoded += len(ids)
            return kind.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    tokenizer, tokens = Counting(), (list(data) or [kind.special]) * 500
    stream = StopStrings(tokenizer, "zzz", [ord("a"), *tokens])
    text = stream.push(tokens)
    assert text.startswith(streamed * 497)
    assert text + stream.flush() == streamed * 500
    assert tokenizer.decoded < 50 * len(tokens)


def test_a_space_after_a_comma_survives_a_tokenizer_that_tidies_punctuation():
    class Tidying(Pieces):
        def decode(self, ids, skip_special_tokens):
            return super().decode(ids, skip_special_tokens).replace(" ,", ",")

    assert StopStrings(Tidying(["a", ",", " "], strip=True)).push([0, 1, 2, 0]) == "a, a"
