"""Long words, many words and long n-grams: they are right, and their cost is a sum of sizes."""

import random

import pytest
import torch

from decoding import SamplingParams
from tests.emulator import EMULATOR
from tests.support.backends import on
from tests.support.checked import Allocations, Checked, seeded
from tests.support.rows import SMALL, make_rows


def nearly_periodic(rng, length):
    period = rng.choices((0, 1), k=rng.choice((1, 2, 5)))
    return [2 if rng.random() < 0.01 else period[i % len(period)] for i in range(length)]


@pytest.mark.parametrize("seed", range(3))
def test_long_words_in_texts_that_repeat(backend, seed):
    rng = random.Random(seed)
    text = nearly_periodic(rng, 420)

    def word(length, end=None):
        end = end or rng.randint(length, len(text))
        return text[end - length : end]

    def words():
        cuts = [word(n, end) for n in (2, 31, 33, 64, 100) for end in (300, 301, 302, 303)]
        return [[*w[:-1], rng.choice((w[-1], 3, 4))] for w in cuts if rng.random() < 0.6]

    budget = {"thinking_budget": 3, "thinking_end": word(45), "thinking_message": word(40, 310)}
    settings = [
        {"bad_words": words()},
        {"sequence_bias": [(each, rng.randint(-8, 8) / 4) for each in words()]},
        {"stop_words": [word(n) for n in (40, 97, 130)], "min_tokens": 20},
        {"stop_words": [[3, *word(70)], word(120, 301)]},
        {"dry_multiplier": 0.1, "dry_base": 1.01, "dry_breakers": [word(n) for n in (90, 65, 140)]},
        budget | {"thinking_start": word(35)},
        budget | {"thinking_start": [text[0]], "thinking_end": [3]},
        *({"no_repeat_ngram_size": n} for n in (6, 17, 18, 40, 97)),
    ]
    slots = list(range(len(settings)))
    logits = make_rows("flat", len(slots), SMALL)
    checked = Checked(backend, len(slots), SMALL, max_bias_entries=1024)
    checked.setup(slots, seeded(settings), [text[:150]] * len(slots), [text[150:170]] * len(slots))
    done = 170
    for end in (299, 300, 301, 306, 420):
        checked.append(slots, [text[done:end]] * len(slots))
        added = checked.step(logits, slots).num_tokens
        checked.rewind([slot for slot in slots if added[slot]], 1)
        done = end


def planted(rng, length, words):
    """Random tokens, with these words at their ends, and each once more before but for a token."""
    text = rng.choices(range(3), k=length)
    for word, end in words:
        near = list(word)
        near[len(word) // 2] = 3
        text[end - 2 * len(word) : end] = near + word
    return text


# A change of more than 512 tokens first goes through a sieve, in which each of 16 warps has a share
# of the places, and which has one bit for several of them beyond 32,704.
@pytest.mark.parametrize(
    ("prompt", "output", "end"),
    [
        *((700, output, output) for output in (512, 513, 544)),
        *((700, 1600, end) for end in (1, 39, 40, 41, 100, 101, 102, 1599)),
        (700, 32703, 32703),
        (300, 32704, 32704),
        (300, 33001, 32900),
    ],
)
def test_words_are_found_anywhere_in_a_long_change(backend, prompt, output, end):
    rng = random.Random(end)
    word, marker = rng.choices(range(3), k=40), rng.choices(range(3), k=35)
    others = [rng.choices(range(4, 9), k=n) for n in (1, 2, 2, 39, 40, 40, 41, 90)]
    text = planted(rng, prompt + output, [(marker, 200), (word, prompt + end)])
    settings = [
        {"stop_words": [*others, word]},
        {"dry_multiplier": 0.3, "dry_allowed_length": 1, "dry_breakers": [word, *others]},
        {"thinking_budget": 1, "thinking_start": marker, "thinking_end": word},
        {"thinking_budget": 0, "thinking_start": word, "thinking_end": marker},
    ]
    slots = list(range(len(settings)))
    checked = Checked(backend, len(slots), SMALL, max_seq_len=prompt + output + 2)
    checked.setup(slots, seeded(settings), [text[:prompt]] * 4, [text[prompt:]] * 4)
    assert len(checked.decoder.output_ids(0)) == (end if end >= len(word) else output)
    checked.step(make_rows("flat", len(slots), SMALL), slots)


def test_each_of_many_end_ids_is_found_among_appended_tokens(backend):
    ends, tokens = range(1, 600, 3), range(602)
    decoder, slots = backend.decoder(len(tokens), 602, max_end_ids=256), list(tokens)
    decoder.setup(slots, SamplingParams(end_ids=ends))
    decoder.append(slots, [[token, 0] for token in tokens])
    assert [len(x.output) for x in decoder.export(slots)] == [2 - (x in ends) for x in tokens]


def settings_of(kind, size):
    """One whose words have `size` tokens, and nearly match a history of zeros everywhere."""
    word = [0] * (size // 8) + [1] + [0] * (size - size // 8 - 1)
    many = [[token + 1, 0] for token in range(max(size // 2, 1))]
    return {
        "stop word": {"stop_words": [word]},
        "stop words": {"stop_words": many},
        "bad word": {"bad_words": [word]},
        "bad words": {"bad_words": many},
        "breaker": {"dry_multiplier": 1, "dry_breakers": [word]},
        "breakers": {"dry_multiplier": 1, "dry_breakers": many},
        "bias": {"sequence_bias": [(word, 1)]},
        "start": {"thinking_budget": 1, "thinking_start": word, "thinking_end": [2]},
        "end": {"thinking_budget": 10**6, "thinking_start": [0], "thinking_end": word},
        "end ids": {"end_ids": range(1, size + 1), "min_tokens": 10**6},
        "n-gram": {"no_repeat_ngram_size": size},
    }[kind]


def work(backend, kind, size, history):
    """The work of `setup` and that of a step: the bytes of torch's tensors, or a warp's rounds."""
    decoder = backend.decoder(1, 8192, max_bias_entries=2048, max_end_ids=2048)
    params, logits = SamplingParams(**settings_of(kind, size)), backend.tensor(torch.zeros(1, 8192))
    before = EMULATOR.rounds
    with Allocations() as admitted:
        decoder.setup([0], params, [[0] * (history // 2)], [[0] * (history // 2)])
    between = EMULATOR.rounds
    with Allocations() as stepped:
        assert decoder.forward(logits, [0]).num_tokens == 1
    if backend.in_torch:
        return admitted.nbytes, stepped.nbytes
    return between - before, EMULATOR.rounds - between


WORDS = "stop word", "stop words", "bad word", "bad words", "breaker", "breakers", "bias"
WORDS += "start", "end", "end ids"


@on("cpu", "emulated")
@pytest.mark.parametrize("kind", WORDS)
def test_2000_tokens_cost_a_step_a_few_times_what_one_does(backend, kind, request):
    if kind in ("start", "end") and backend.name in ("cpu_masked", "gpu_torch"):
        reason = "with no shortcut, every step sorts the markers: see docs/other-gpus.md"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert work(backend, kind, 2000, 8000)[1] < 5 * work(backend, kind, 1, 8000)[1]


@on("cpu", "emulated")
@pytest.mark.parametrize("kind", [*WORDS, "n-gram"])
def test_a_list_and_a_history_four_times_as_long_cost_far_less_than_16_times(backend, kind):
    small, large = work(backend, kind, 500, 1100), work(backend, kind, 2000, 4400)
    assert large[0] < 5.5 * small[0] and large[1] < 5.5 * small[1]


@on("emulated")
@pytest.mark.parametrize("kind", ["stop word", "n-gram"])
def test_a_thue_morse_pattern_costs_no_more_than_another(backend, kind):
    """Modulo a power of two, its hash is that of its mean under every base."""

    def rounds(pattern):
        word, run = pattern + [1] * 1000, [1] * 5000
        params = {"stop_words": [word]} if kind == "stop word" else {"no_repeat_ngram_size": 2025}
        decoder, before = backend.decoder(1, 8192), EMULATOR.rounds
        decoder.setup([0], SamplingParams(**params), [[1]], [run + word])
        return EMULATOR.rounds - before

    pattern = [2 * (place.bit_count() % 2) for place in range(1024)]
    assert rounds(pattern) < 1.2 * rounds([3, *pattern[1:]])


@on("cpu")
def test_short_requests_do_not_each_read_as_much_as_a_long_neighbour(backend):
    def step(*prompts):
        slots = list(range(len(prompts)))
        checked = Checked(backend, len(slots), 8)
        checked.setup(slots, seeded([{"no_repeat_ngram_size": 3}] * len(slots)), list(prompts))
        logits = make_rows("flat", len(slots), 8)
        checked.step(logits, slots)
        with Allocations() as made:
            checked.decoder.forward(logits, slots)
        return made.nbytes

    short, long = [[1, 2, 3, 1, 2]] * 16, [4, 5, 6] * 2000
    assert step(*short, long, *short) < 1.5 * (step(*short, *short) + step(long))
