"""Each field of vLLM's `SamplingParams`, in an engine with the default log-probs."""

import math
from itertools import pairwise

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.engines.vllm.engine import CAPITAL, COUNT, END, LONG, greedy, start

PENALTIES = {"repetition_penalty": 1.6, "presence_penalty": 0.7, "frequency_penalty": 0.9}


@pytest.fixture(scope="module")
def engine():
    # Four blocks to use: three requests that pass 32 tokens do not fit together.
    with start(num_gpu_blocks_override=5) as engine:
        yield engine


def test_one_line_says_what_was_taken_over(engine):
    assert engine.said("took over sampling on cpu") == len(engine.log) == 1


def test_the_warm_up_of_a_gpu_says_nothing_and_leaves_no_trace(engine):
    requests = [(CAPITAL, greedy(max_tokens=2, logit_bias={0: 50}))]  # the warm-up bans id 0
    engine.call("warm_up_as_on_a_gpu")
    assert engine.call("take_seen")[0]["drawn"]
    assert engine.tokens(requests) == [[0, 0]]
    assert len(engine.log) == 1


def test_penalties_and_bias_give_the_stock_tokens(engine):
    (lyon,) = engine.ids(" Lyon")
    requests = [
        (COUNT, greedy()),
        (COUNT, greedy(repetition_penalty=1.6, logprobs=0)),
        (COUNT, greedy(presence_penalty=2, frequency_penalty=2, logprobs=None)),
        (CAPITAL, greedy(logit_bias={lyon: 12}, **PENALTIES)),
    ]
    plain, repetition, presence, biased = engine.check_against_stock(requests)
    assert plain.token_ids not in (repetition.token_ids, presence.token_ids)
    assert biased.token_ids[0] == lyon


def test_masks_give_the_stock_tokens(engine):
    allowed = engine.ids(" one two three")
    requests = [
        (CAPITAL, greedy(allowed_token_ids=allowed, max_tokens=3)),
        (CAPITAL, greedy(bad_words=["Paris"], max_tokens=2)),
        (CAPITAL, greedy(bad_words=["is Paris", "Paris."], max_tokens=2)),
    ]
    only, banned, across = engine.check_against_stock(requests)
    assert set(only.token_ids) <= set(allowed)
    assert "Paris" not in banned.text
    # The first word starts in the prompt, so it does not count.
    assert across.text.startswith(" Paris") and across.text != " Paris."


def test_min_tokens_masks_end_ids_that_end_nothing(engine):
    (stop,) = engine.ids(" Paris")
    requests = [
        (CAPITAL, greedy(min_tokens=2, ignore_eos=True, logit_bias={END: 22}, **PENALTIES)),
        (CAPITAL, greedy(min_tokens=2, stop_token_ids=[stop], logit_bias={stop: 50})),
    ]
    ignored, stopped = engine.check_against_stock(requests)
    assert ignored.token_ids.index(END) == 2
    assert set(ignored.token_ids[3:]) != {END}
    assert stopped.token_ids.index(stop) == 2 == len(stopped.token_ids) - 1


def test_given_ids_are_reported_beside_a_request_for_the_best(engine):
    ids = engine.ids(" Lyon Rome")
    requests = [
        (CAPITAL, greedy(logprobs=None, logprob_token_ids=ids, max_tokens=2)),
        (COUNT, greedy(logprobs=20, max_tokens=2)),
    ]
    given, _ = engine.check_against_stock(requests)
    assert set(given.logprobs[0]) == {given.token_ids[0], *ids}
    assert not engine.said("reports more than")


def test_a_report_that_is_too_wide_is_left_to_vllm(engine):
    wide = greedy(logprobs=None, logprob_token_ids=list(range(100, 130)), max_tokens=2)
    engine.check_against_stock([(CAPITAL, wide), (COUNT, greedy(max_tokens=3))])
    assert engine.said("reports more than 20 ids") == 1


def test_a_prompt_in_chunks_gives_the_stock_tokens_and_prompt_logprobs(engine):
    requests = [
        (CAPITAL, greedy(max_tokens=3, prompt_logprobs=1)),
        (LONG, greedy(max_tokens=3, **PENALTIES)),
    ]
    engine.check_against_stock(requests)
    assert engine.seen["skipped"]


def test_structured_output_gives_the_stock_tokens_and_as_many_logprobs(engine):
    grammar = StructuredOutputsParams(regex="[ab]!")  # fewer tokens than the log-probs asked for
    (output,) = engine.check_against_stock(
        [(CAPITAL, greedy(structured_outputs=grammar, logprobs=5))]
    )
    assert output.text in ("a!", "b!")
    assert [len(position) for position in output.logprobs] == [5, 5, 5]


def test_a_grammar_that_ends_before_min_tokens_ends_as_with_stock(engine):
    short = greedy(structured_outputs=StructuredOutputsParams(regex="[ab]"), min_tokens=4)
    requests = [(CAPITAL, short), (COUNT, greedy(max_tokens=3, **PENALTIES))]
    ended, _ = engine.check_against_stock(requests)
    assert (len(ended.token_ids), ended.finish_reason) == (2, "stop")
    assert engine.said("min_tokens and structured output") == 1


def test_a_value_that_we_refuse_is_left_to_vllm_and_its_slot_forgets_it(engine):
    (lyon,) = engine.ids(" Lyon")
    forced = greedy(logit_bias={lyon: math.inf}, max_tokens=2, logprobs=None)
    (output,) = engine.check_against_stock([(CAPITAL, forced)])
    assert output.token_ids == [lyon, lyon]
    assert engine.said("a value past our limits (logit_bias") == 1
    # The first request gets the slot that has just been freed, beside one that vLLM edits.
    plain, _ = engine.tokens([(CAPITAL, greedy(max_tokens=1)), (COUNT, forced)])
    assert plain == engine.ids(" Paris")


def test_sampled_requests_have_the_distribution_of_the_stock_code(engine):
    (lyon,) = engine.ids(" Lyon")
    cases = [
        {},
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 7},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.6},
        {"temperature": 1.8, "min_p": 0.05, "top_p": 0.9},
        {"temperature": 0.9, "top_k": 30, "logit_bias": {lyon: 6}} | PENALTIES,
        {"bad_words": ["Paris", "the capital"], "min_tokens": 3, "logit_bias": {END: 15}},
        {"allowed_token_ids": list(range(250, 300)), "top_p": 0.7, "frequency_penalty": -1},
    ]
    requests = [(CAPITAL, SamplingParams(max_tokens=5, seed=1, **case)) for case in cases]
    tokens = engine.tokens(requests, "compared")
    assert len(engine.seen["distances"]) == sum(map(len, tokens)) > 30
    assert max(engine.seen["distances"]) < 1e-4


def test_seeds_repeat_and_n_gives_different_samples(engine):
    def samples(seed):
        params = SamplingParams(n=3, temperature=1.5, seed=seed, max_tokens=4)
        (result,) = engine.run([(CAPITAL, params)])
        return [tuple(output.token_ids) for output in result.outputs]

    first = samples(7)
    assert first == samples(7)
    assert len({*first, *samples(-7), *samples(None), *samples(None)}) == 12


def test_a_seeded_request_survives_preemption(engine):
    def request(seed):
        fields = {"max_tokens": 20, "min_tokens": 20, "top_p": 0.95, "seed": seed}
        return COUNT, SamplingParams(temperature=1.2, **fields, **PENALTIES)

    together = engine.tokens([request(seed) for seed in range(3)])
    assert engine.seen["resumed"]
    assert together == [engine.tokens([request(seed)])[0] for seed in range(3)]


def test_a_request_runs_to_the_length_of_the_model(engine):
    prompt = {"prompt_token_ids": (engine.ids(COUNT) * 5)[:93]}
    (output,) = engine.check_against_stock([(prompt, greedy(max_tokens=None, logprobs=None))])
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_further_samplers_are_reached_through_extra_args(engine):
    def request(**extras):
        return COUNT, greedy(extra_args=extras | {"not_ours": "[["})

    every_token = str([[token] for token in set(engine.ids(COUNT))])
    plain, ngram, dry, broken = engine.tokens(
        [
            request(),
            request(no_repeat_ngram_size=2),
            request(dry_multiplier=50),
            request(dry_multiplier=50, dry_breakers=every_token),
        ]
    )
    prompt = engine.ids(COUNT)
    sequence = prompt + ngram
    for end in range(len(prompt), len(sequence)):
        assert tuple(sequence[end - 1 : end + 1]) not in pairwise(sequence[:end])
    assert ngram != plain == broken != dry


def test_xtc_removes_the_best_token(engine):
    extras = {"xtc_probability": 1, "xtc_threshold": 0.01}
    params = SamplingParams(n=8, max_tokens=1, extra_args=extras)
    (result,) = engine.run([(CAPITAL, params)])
    assert " Paris" not in [output.text for output in result.outputs]


@pytest.mark.parametrize(
    ("extras", "words"),
    [
        ({"xtc_probability": 2}, "xtc_probability"),
        ({"dry_breakers": "[[1"}, "dry_breakers"),
        ({"dry_multiplier": 1, "dry_breakers": [[49152]]}, "token id 49152"),
        ({"dry_multiplier": 1, "dry_breakers": [list(range(3000))]}, "max_word_tokens"),
    ],
)
def test_a_bad_extra_fails_its_request_alone(engine, extras, words):
    with pytest.raises(VLLMValidationError, match=words):
        engine.run([(CAPITAL, greedy(extra_args=extras))])
    assert engine.tokens([(CAPITAL, greedy(max_tokens=1))]) == [engine.ids(" Paris")]


def test_a_row_of_nans_goes_on_and_spares_its_neighbour(engine):
    """Triton's interpreter cannot run the stock sampler on such a row."""
    requests = [(CAPITAL, greedy(max_tokens=3, logprobs=None))] * 2
    clean, _ = engine.tokens(requests)
    engine.call("spoil_first_row", True)
    try:
        spoilt, spared = engine.tokens(requests)
    finally:
        engine.call("spoil_first_row", False)
    assert (spoilt, spared) == ([0, 0, 0], clean)
