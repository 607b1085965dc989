"""Shards against whole rows, with the ranks as threads of this process."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.bench.local_ranks import run_ranks
from decoding.kernels.cuda.exchanges import MAX_SHARD_CANDIDATES
from decoding.kernels.jit.compiler import compile_cached
from decoding.layers import BaseSamplingLayer
from decoding.philox import Purpose, uniforms
from tests.support.backends import Backend, alone, on
from tests.support.rows import DTYPES, KINDS, LARGE, LARGE_PADDED, MEDIUM, TENTHS, make_rows
from tests.support.shards import (
    CASES,
    PADDED,
    VOCAB,
    Run,
    assert_identical,
    assert_same,
    case_rows,
    in_threads,
    start_cases,
)


def compare(backend, size, scenario, *sizes, **kwargs):
    """Run `scenario(run)` on shards and alone. Returns the sizes of what rank 0 has sent."""

    def work(ranks):
        run = Run(backend, ranks, *sizes, **kwargs)
        if ranks:
            ranks.forget()
        scenario(run)
        return run.steps, ranks and ranks.sent

    steps, sent = zip(*in_threads(backend, size, work), strict=True)
    assert_identical(steps)
    assert_same(steps[0], work(None)[0])
    return sent[0]


def compare_cases(backend, size, cases, vocab=VOCAB, padded=PADDED, dtype=torch.bfloat16, **kwargs):
    logits = case_rows(cases, 0, vocab, padded, dtype)

    def scenario(run):
        run.step(logits, start_cases(run, cases))

    return compare(backend, size, scenario, len(cases), vocab, padded, **kwargs)


def random_case(chance):
    options = [
        {"temperature": [0, 1e-5, 0.7, 1.5, 3]},
        {"top_k": [2, 7, MAX_SHARD_CANDIDATES, MAX_SHARD_CANDIDATES + 1, 700, 2000]},
        {"top_p": [0.01, 0.3, 0.5, 0.9, 0.99], "top_p_mode": ["whole", "clipped"]},
        {"min_p": [1e-4, 0.05, 0.8], "min_p_last": [False, True]},
        {"logprobs": [0, 3, 20], "logprobs_mode": ["raw", "processed", "sampled"]},
        {"presence_penalty": [0, 0.37]},
    ]
    chosen = [group for group in options if chance.random() < 0.5]
    settings = {name: chance.choice(values) for group in chosen for name, values in group.items()}
    return chance.choice(KINDS), settings


@alone
@pytest.mark.parametrize(
    ("size", "dtype", "padded"), [(3, "bf16", 2007), (2, "fp16", 2032), (5, "fp32", 2030)]
)
def test_random_requests_on_shards_of_any_alignment(backend, size, dtype, padded):
    chance = random.Random(size)
    cases = [random_case(chance) for _ in range(backend.pick(emulated=10, cpu=200, gpu=200))]
    compare_cases(backend, size, cases, padded=padded, dtype=DTYPES[dtype])


@alone
def test_cuts_tell_neighbouring_floats_apart_around_zero_and_across_shards(backend):
    steps = torch.randint(-40, 40, (1, PADDED), generator=torch.Generator().manual_seed(0))
    logits = torch.cat((steps * 2.0**-149, steps * 2.0**-23 - 1.5))
    reports = {"logprobs": 1, "logprobs_mode": "sampled"}
    cases = [("", {"top_k": 1000, **reports}), ("", {"top_p": 0.45, **reports})]

    def scenario(run):
        for order in ([0, 1], [1, 0]):
            run.step(logits[order], start_cases(run, cases))

    compare(backend, 3, scenario, 2, VOCAB, PADDED)


@alone
@pytest.mark.parametrize("k", [3, 671, 672, 673, 1344])
def test_ties_go_to_the_lowest_ids_whichever_shard_holds_the_last(backend, k):
    def work(ranks):
        run = Run(backend, ranks, 1, VOCAB, PADDED)
        run.decoder.setup([0], SamplingParams(top_k=k, logprobs=2, logprobs_mode="sampled"))
        return run.step(make_rows("equal", 1, PADDED, torch.bfloat16), [0])[0]

    for step in in_threads(backend, 3, work):
        assert step["token_ids"] < k
        assert step["top_ids"][0, :3].tolist() == [0, 1, -1]
        assert step["log_probs"].item() == pytest.approx(-math.log(k), abs=1e-5)


@alone
def test_a_clipped_token_is_drawn_and_filtered_by_the_share_that_it_keeps(backend):
    clipped = {"top_p": 0.5, "top_p_mode": "clipped"}
    late = {"min_p": 0.6, "min_p_last": True}
    requests = [clipped] * 8 + [clipped | late, clipped | late | {"top_k": 3}] * 6
    requests += [{"top_p": 0.8, **late}] * 4
    logits = torch.full((len(requests), PADDED), -math.inf, dtype=torch.bfloat16)
    logits[:, [1500, 3, 1007, 1008]] = TENTHS.bfloat16()
    logits[-4:, 1008] = logits[-4:, 1007]

    def scenario(run):
        slots = start_cases(run, [("", settings) for settings in requests])
        for _ in range(3):
            run.step(logits, slots)

    compare(backend, 2, scenario, len(requests), VOCAB, PADDED)


@alone
def test_the_last_draw_after_every_rejection_attempt_has_failed(backend):
    """One request in 256 gets that far; these seeds are the first that do."""
    seeds = itertools.islice(filter(fails_every_attempt, itertools.count()), 3)
    params = [SamplingParams(top_p=0.5, seed=seed) for seed in seeds]

    def scenario(run):
        run.decoder.setup([0, 1, 2], params)
        run.step(make_rows("equal", 3, PADDED, torch.bfloat16), [0, 1, 2])

    compare(backend, 4, scenario, 3, VOCAB, PADDED)


def fails_every_attempt(seed):
    return all(uniforms(seed, 0, Purpose.TOP_P_ATTEMPT, n)[0] > 0.51 for n in range(8))


@on("emulated", "gpu")
def test_one_rank_alone_has_a_forced_token(backend):
    last = {"forced_eos_token_id": [671, 672, VOCAB - 1], "max_tokens": 2, "logprobs": 3}
    requests = [
        {"forced_bos_token_id": 672, "logprobs_mode": "sampled", **last, **each}
        for each in ({}, {"top_p": 0.5}, {"top_k": 2}, {"top_k": 900})
    ]

    def scenario(run):
        run.decoder.setup([0, 1, 2, 3], [SamplingParams(seed=1, **each) for each in requests])
        for _ in range(2):
            run.step(make_rows("flat", 4, PADDED, torch.bfloat16), [0, 1, 2, 3])

    compare(backend, 3, scenario, 4, VOCAB, PADDED)


@on("emulated", "gpu")
def test_history_bans_and_stops_act_on_shards_without_a_gather(backend):
    loop = [700, 1400, 5, 700, 1400]
    requests = [
        {"no_repeat_ngram_size": 2},
        {"bad_words": [[1400, 5]], "stop_words": [[700, 700]]},
        {"allowed_ids": [671, 672, 2002]},
        {"dry_multiplier": 3.0, "sequence_bias": {(700, 1400, 9): 20}},
        {"thinking_budget": 1, "thinking_start": [700], "thinking_end": [1500, 3]},
    ]
    logits = make_rows("flat", 5, PADDED, torch.bfloat16)
    logits[:, [5, 700, 1400]] = torch.tensor([5.0, 4, 3], dtype=logits.dtype)
    slots = list(range(5))

    def scenario(run):
        params = [SamplingParams(temperature=0, **settings) for settings in requests]
        run.decoder.setup(slots, params, [loop] * 5)
        for _ in range(2):
            run.step(logits, slots)
        run.decoder.rewind(slots, 1)
        run.decoder.append(slots, [1400] * 5)
        run.step(logits, slots)

    assert len(compare(backend, 3, scenario, 5, VOCAB, PADDED)) == 3


@on("emulated", "gpu")
@pytest.mark.parametrize(
    ("settings", "collectives"),
    [
        ({"temperature": 0}, 1),
        (
            {"top_k": MAX_SHARD_CANDIDATES, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1},
            1,
        ),
        ({"top_k": 50, "logprobs": 5}, 2),
        ({"temperature": 0.8}, 2),
        ({"min_p": 0.1}, 3),
        ({"top_k": 500}, 4),
        ({"top_p": 0.9}, 5),
        ({"top_p": 0.9, "presence_penalty": 0.5}, 7),
        ({"top_k": 500, "top_p": 0.9, "presence_penalty": 0.5}, 10),
    ],
)
def test_a_step_makes_only_the_collectives_that_its_requests_need(backend, settings, collectives):
    assert len(compare_cases(backend, 2, [("flat", settings)])) == collectives


@on("emulated", "gpu")
def test_a_rank_sends_at_most_a_twentieth_of_the_logits(backend):
    most = {"top_k": 5000, "top_p": 0.9, "presence_penalty": 0.5, "logprobs": 20}
    cases = [
        ("zipf", most),
        ("sorted", most | {"top_k": MAX_SHARD_CANDIDATES}),
        ("zipf", {"top_p": 0.9}),
    ]
    sent = compare_cases(backend, 8, cases, LARGE, LARGE_PADDED)
    assert len(sent) == 10
    assert sum(sent) <= 0.05 * len(cases) * LARGE_PADDED * 2


@alone
def test_the_best_tokens_of_shards_in_which_the_maxima_of_many_tiles_tie(backend):
    logits = make_rows("flat", 2, MEDIUM, torch.bfloat16).clamp(max=0.6)
    logits[:, [20000, 40000]] = 1
    cases = [("", {"top_k": 40, "logprobs": 20}), ("", {"top_p": 5e-4, "presence_penalty": 0.1})]

    def scenario(run):
        run.step(logits, start_cases(run, cases))

    compare(backend, 2, scenario, 2, MEDIUM)


@on("emulated")
def test_a_dense_bias_spans_the_vocabulary(backend):
    settings = {"embedding_bias": torch.linspace(0, 9, VOCAB), "logprobs": 3}
    cases = [("flat", settings | {"logprobs_mode": "processed"})]
    assert len(compare_cases(backend, 3, cases, dense_bias=True)) == 2


@on("cpu")
def test_the_torch_back_end_sends_whole_rows(backend):
    assert compare_cases(backend, 2, [("flat", {"temperature": 0})]) == [PADDED]


class Mirror(BaseSamplingLayer):
    """Moves logits between shards."""

    def pack(self, params):
        return {} if params.max_tokens == 77 else None

    def edit(self, logits, slots):
        logits.copy_(logits.flip(1))


@on("emulated", "gpu")
@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.5},
        {"top_n_sigma": 1.0},
        {"epsilon_cutoff": 0.01, "eta_cutoff": 0.01},
        {"xtc_probability": 1.0, "xtc_threshold": 0.02},
    ],
)
def test_other_samplers_gather_for_as_long_as_a_request_uses_them(backend, settings):
    check_gathers_until_released(backend, settings)


@on("emulated")
def test_a_users_layer_gathers_and_so_sees_whole_rows(backend):
    check_gathers_until_released(backend, {"max_tokens": 77}, layers=[Mirror])


def check_gathers_until_released(backend, settings, **arguments):
    cases = [("zipf", settings), ("zipf", {"temperature": 0})]
    logits = case_rows(cases, 0)

    def scenario(run):
        run.step(logits, start_cases(run, cases))
        run.decoder.release([0])
        run.step(logits, [-1, 1])

    gather, summary = compare(backend, 2, scenario, 2, VOCAB, PADDED, **arguments)
    assert gather == logits.nbytes // 2
    assert summary < gather / 10


@on("emulated", "gpu")
def test_beams_gather_and_other_rows_of_their_decoder_do_not(backend):
    logits = make_rows("zipf", 3, PADDED, torch.bfloat16)

    def scenario(run):
        run.decoder.setup([2], SamplingParams(temperature=0))
        run.step(logits[2:], [2])
        run.decoder.setup([0, 1], SamplingParams(beam_width=2))
        for _ in range(2):
            run.step(logits, [0, 1, 2])

    summary, *gathers = compare(backend, 2, scenario, 3, VOCAB, PADDED, max_beam_width=2)
    assert summary < 100
    assert gathers == [logits.nbytes // 2] * 2


def as_if_captured(run, logits, slots):
    with mock.patch.object(run.decoder._shards, "serves_later_requests", return_value=True):
        run.step(logits, run.backend.tensor(slots))


@on("emulated")
def test_a_captured_step_is_ready_for_any_request_and_gives_the_same_bits(backend):
    cases, logits = CASES[:5], case_rows(CASES[:5], 0)

    def work(ranks):
        run = Run(backend, ranks, len(cases), VOCAB, PADDED)
        run.step(logits, start_cases(run, cases))
        ranks.forget()
        as_if_captured(run, logits, start_cases(run, cases))
        with pytest.raises(ValueError, match=r"TypicalLayer.*gather_in_graphs=True"):
            run.decoder.setup([0], SamplingParams(typical_p=0.5))
        assert len(run.decoder.output_ids(0)) == 1
        return run.steps, ranks.sent

    for steps, sent in in_threads(backend, 2, work):
        assert_identical(steps)
        assert len(sent) == 10
        assert sum(sent) / len(cases) <= 0.05 * LARGE_PADDED * 2


@on("emulated")
@pytest.mark.parametrize(("asked", "settings"), [(True, {}), (False, {"typical_p": 0.9})])
def test_a_captured_step_that_gathers_admits_every_sampler(backend, asked, settings):
    logits = case_rows(CASES[:1], 0)

    def work(ranks):
        run = Run(backend, ranks, 1, VOCAB, PADDED, gather_in_graphs=asked)
        ranks.forget()
        as_if_captured(run, logits, start_cases(run, [("", settings)]))
        run.decoder.setup([0], SamplingParams(typical_p=0.5))
        return ranks.sent

    assert in_threads(backend, 2, work) == [[logits.nbytes // 2]] * 2


@alone
def test_bad_input_is_refused_before_any_collective(backend):
    def work(ranks):
        decoder = Run(backend, ranks, 2, VOCAB, PADDED).decoder
        decoder.setup([0], SamplingParams())
        logits = backend.tensor(torch.zeros(1, PADDED))
        ranks.forget()
        with pytest.raises(ValueError, match="each of 2 ranks passes 1008 of"):
            decoder.forward(logits, [0])
        for return_probs in (False, True):
            with pytest.raises(ValueError, match="slot 1, which is free"):
                decoder.forward(logits[:, :1008], [1], return_probs=return_probs)
            assert not len(decoder.forward(logits[:0, :1008], [], None, return_probs).token_ids)
        return ranks.sent

    assert in_threads(backend, 2, work) == [[], []]


def test_a_process_group_must_be_one():
    with pytest.raises(TypeError, match="process_group must be"):
        DynamicDecodeLayer(1, 8, device="cpu", process_group=-100)


def test_a_vocabulary_that_the_ranks_do_not_divide_is_refused():
    with pytest.raises(ValueError, match="multiple of the 5 ranks of process_group, such as 2020"):
        run_ranks(5, lambda ranks: Run(Backend("cpu"), ranks, 1, VOCAB, PADDED))


@on("emulated")
@pytest.mark.parametrize(("major", "dtype"), [(8, "fp16"), (9, "bf16"), (10, "fp32")])
def test_nvrtc_compiles_the_kernel(backend, major, dtype):
    (run,) = in_threads(backend, 1, lambda ranks: Run(backend, ranks, 1, VOCAB, PADDED))
    assert compile_cached(run.decoder._shards._shard.program(DTYPES[dtype]).source, (major, 0))


@alone
def test_verification_gathers_and_steps_on_shards_go_on_from_it(backend):
    logits = make_rows("zipf", 6, PADDED, torch.bfloat16).view(2, 3, PADDED)
    drafts = logits[:, :2, :VOCAB].argmax(2).tolist()

    def scenario(run):
        slots = start_cases(run, [CASES[0], CASES[6]])
        result = run.decoder.verify(run.columns(logits), slots, drafts)
        run.steps.append({"ids": result.token_ids.cpu(), "count": result.num_tokens.cpu()})
        assert len(run.decoder.output_ids(0)) == 3
        run.step(logits[:, 0], slots)

    assert compare(backend, 2, scenario, 2, VOCAB, PADDED)[0] == logits.nbytes // 2
