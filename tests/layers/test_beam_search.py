"""Beam search against an oracle, on a toy model whose logits depend on the whole sequence."""

import math
import zlib

import numpy as np
import pytest
import torch

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams
from decoding.kernels.cuda.beams import BEAMS
from decoding.kernels.jit.compiler import compile_cached
from decoding.layers import BeamSearchLayer
from tests import oracle
from tests.oracle import beams as oracle_beams
from tests.support.backends import alone, everywhere, gpu_only, on
from tests.support.checked import fields, label
from tests.support.gpu import capture
from tests.support.rows import SMALL, make_rows, pack_bitmask
from tests.support.user_layers import CountingLayer

VOCAB, PROMPT = 12, [3, 5, 3]
FOUR = [0, 1, 2, 3]


def toy(sequence, vocab=VOCAB):
    seed = zlib.crc32(np.array(sequence, dtype=np.int64).tobytes())
    return np.random.default_rng(seed).normal(1, 1.5, vocab).astype(np.float32)


def beam_decoder(backend, slots=4, vocab=VOCAB, **options):
    return backend.decoder(slots, vocab, **{"max_beam_width": 16, **options})


def run(backend, decoder, slots, prompts, model=toy):
    """Step to the end as an engine does, knowing only tokens and parents. Returns the steps."""
    sequences = [list(prompt) for prompt in prompts]
    for step in range(1, 100):
        logits = backend.tensor(np.stack([model(sequence) for sequence in sequences]))
        out = decoder.forward(logits, slots)
        parents = out.parents.tolist()
        assert [parents[parent] for parent in parents] == parents
        moves = zip(parents, out.token_ids.tolist(), out.num_tokens.tolist(), strict=True)
        sequences = [sequences[parent] + [token] * added for parent, token, added in moves]
        if out.finish_reasons.all():
            return step
        for row in (out.finish_reasons == 0).nonzero()[:, 0].tolist():
            assert prompts[row] + decoder.output_ids(slots[row]) == sequences[row]
    pytest.fail("the search does not end")


def assert_beams(beams, expected):
    assert [(beam.token_ids, beam.finish_reason) for beam in beams] == [e[::3] for e in expected]
    numbers = [(beam.score, beam.cum_log_prob) for beam in beams]
    np.testing.assert_allclose(numbers, [e[1:3] for e in expected], rtol=1e-5, atol=1e-5)


def check_search(backend, decoder, params, model=toy, reference=None):
    width = params.beam_width
    slots = list(reversed(range(width)))
    decoder.setup(slots, params, [PROMPT] * width)
    steps = run(backend, decoder, slots, [PROMPT] * width, model)
    limit = decoder.capacity.max_seq_len
    expected, expected_steps = oracle_beams.search(reference or params, PROMPT, model, limit)
    assert_beams(decoder.beams(slots[-1]), expected[: params.n_best])
    assert steps == expected_steps
    outputs = [decoder.output_ids(slot) for slot in slots]
    assert outputs == [e[0] for e in expected] + [[]] * (width - len(expected))


def searching(width=4, **settings):
    usual = {"n_best": width, "end_ids": [0, 7], "max_tokens": 9}
    return SamplingParams(beam_width=width, **{**usual, **settings})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"width": 2, "n_best": 1, "length_penalty": 0},
        {"early_stopping": True},
        {"early_stopping": "never", "length_penalty": 0.6},
        {"early_stopping": "never", "length_penalty": -0.5},
        {"length_penalty": 2, "max_tokens": None},
        {"beam_diversity_rate": 0.7},
        {"beam_diversity_rate": -0.7},
        {"end_ids": [], "max_tokens": 1},
        {"min_tokens": 4, "logit_bias": {7: 2.0, 1: -math.inf}},
        {"frequency_penalty": 0.8, "presence_penalty": -0.3, "end_ids": []},
        {"logit_bias": dict.fromkeys(range(2, VOCAB), -math.inf)},
        {"no_repeat_ngram_size": 1, "bad_words": [[1, 2], [4]], "end_ids": []},
        {"stop_words": [[t, t + 1] for t in range(11)], "min_tokens": 2, "end_ids": []},
        {"dry_multiplier": 2, "dry_allowed_length": 1, "allowed_ids": [1, 2, 3], "end_ids": []},
        {"thinking_budget": 2, "thinking_start": [3], "thinking_end": [9, 8]},
        {"forced_bos_token_id": 1, "forced_eos_token_id": 7, "begin_suppress_tokens": [2, 5]},
        {"sequence_bias": {(3, 1): 2, (3, 1, 4): 3, (4,): -1}, "max_tokens": 4},
        {"presence_penalty": 2, "penalty_window": 2, "penalize_prompt": True, "end_ids": []},
        {"width": 16, "max_tokens": 3},
        {"temperature": 0.3, "top_k": 1, "min_p": 0.9, "logprobs": 0},
    ],
    ids=label,
)
def test_search_equals_the_oracle(backend, settings):
    check_search(backend, beam_decoder(backend, 16, max_seq_len=14), searching(**settings))


@everywhere
def test_penalties_act_on_each_beams_own_log_probs(backend):
    check_search(backend, beam_decoder(backend), searching(repetition_penalty=1.7, min_tokens=7))


@everywhere
def test_renormalising_follows_the_edits(backend):
    params = searching(renormalize_logits=True, repetition_penalty=1.7, bad_words=[[1], [2, 4]])
    check_search(backend, beam_decoder(backend), params)


@alone
def test_the_layer_works_alone(backend):
    layer = backend.layer(BeamSearchLayer, 4, VOCAB, max_beam_width=4)
    layer.warmup(torch.float32)
    check_search(backend, layer, searching(repetition_penalty=1.7))
    with pytest.raises(ValueError, match="beam_width of at least 2"):
        layer.setup([0], SamplingParams())


@pytest.mark.parametrize("width", [128, 256])
@on("cpu", "gpu")
def test_wide_searches(backend, width):
    decoder = beam_decoder(backend, width, 300, max_beam_width=256)
    params = searching(width, max_tokens=3, end_ids=range(20))
    check_search(backend, decoder, params, lambda sequence: toy(sequence, 300))


@on("emulated")
def test_a_search_wider_than_a_warp(backend):
    decoder = beam_decoder(backend, 40, max_beam_width=256)
    check_search(backend, decoder, searching(40, max_tokens=3))


def test_many_end_ids_at_the_top_do_not_starve_the_beams(backend):
    def model(sequence):
        return toy(sequence, 16) + np.float32(20) * (np.arange(16) < 10)

    params = searching(3, end_ids=range(10), early_stopping="never", length_penalty=9, max_tokens=3)
    decoder = beam_decoder(backend, vocab=16)
    check_search(backend, decoder, params, model)
    assert [len(beam.token_ids) for beam in decoder.beams(0)] == [3, 3, 3]


def test_ties_go_to_the_better_parent_and_then_the_lower_id(backend):
    params = searching(3, end_ids=[], max_tokens=2)
    decoder = beam_decoder(backend)
    check_search(backend, decoder, params, lambda sequence: np.zeros(VOCAB, np.float32))
    assert [beam.token_ids for beam in decoder.beams(0)] == [[0, 0], [0, 1], [0, 2]]


@alone
def test_a_users_layer_follows_each_beam(backend):
    decoder = beam_decoder(backend, layers=[CountingLayer])
    reference = searching(end_ids=[], frequency_penalty=0.8)
    check_search(backend, decoder, searching(end_ids=[]), reference=reference)


def test_searches_and_sampling_share_a_batch(backend):
    sampled = SamplingParams(seed=4, top_k=5, max_tokens=6, repetition_penalty=1.2)
    first, second = searching(2, repetition_penalty=1.5), searching(3)
    slots, prompts = [5, 0, 6, 2, 1, 4], [[1], [1], [2], *[PROMPT] * 3]
    decoder, plain = beam_decoder(backend, 7), beam_decoder(backend, 7)
    decoder.setup(slots, [first, first, sampled, second, second, second], prompts)
    plain.setup([6], sampled, [[2]])
    run(backend, decoder, slots, prompts)
    run(backend, plain, [6], [[2]])
    assert decoder.output_ids(6) == plain.output_ids(6)
    assert_beams(decoder.beams(5), oracle_beams.search(first, [1], toy)[0])
    assert_beams(decoder.beams(2), oracle_beams.search(second, PROMPT, toy)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_step_over_many_tiles_with_a_grammar(backend, dtype):
    logits, allowed = make_rows("zipf", 1, SMALL + 5, dtype), torch.arange(SMALL) % 3 == 0
    logits[:, SMALL:] = math.nan
    masks = backend.tensor(pack_bitmask(allowed[None]).expand(5, -1))
    decoder = beam_decoder(backend, vocab=SMALL, max_rows=5)
    decoder.setup(FOUR, searching(end_ids=[]))
    out = decoder.forward(backend.tensor(logits).expand(5, -1), [-1, *FOUR], masks)
    log_probs = np.where(allowed, oracle.log_softmax(logits[0, :SMALL].float()), -np.inf)
    best = oracle.rank(log_probs)[:4]
    assert out.token_ids.tolist() == [0, *best]
    assert (out.parents.tolist(), out.num_tokens.tolist()) == ([0, 1, 1, 1, 1], [0, 1, 1, 1, 1])
    for reported in (out.log_probs, out.cum_log_probs):
        np.testing.assert_allclose(reported.cpu(), [0, *log_probs[best]], atol=1e-5)
    running = [([t], log_probs[t], log_probs[t], oracle.NONE) for t in best]
    assert_beams(decoder.beams(0), running)


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.1}], ids=label)
def test_rows_that_are_not_finite(backend, settings):
    decoder, slots = beam_decoder(backend, 8), list(range(8))
    decoder.setup(slots, searching(2, end_ids=[], **settings))
    logits = make_rows("flat", 8, VOCAB)
    first = logits.clone()
    first[1] = math.nan  # an idle beam is not read
    first[2, [4, 9]] = math.inf
    first[4] = -math.inf
    out = decoder.forward(backend.tensor(first), slots)
    assert out.finish_reasons.tolist() == [0, 0, 0, 0, oracle.ERROR, oracle.ERROR, 0, 0]
    assert (out.token_ids[2:4].tolist(), out.cum_log_probs[2:4].tolist()) == (
        [4, 4],
        [0, -math.inf],
    )
    logits[1, 5] = math.nan
    logits[6] = -math.inf
    out = decoder.forward(backend.tensor(logits), slots)
    assert out.finish_reasons.tolist() == [oracle.ERROR] * 2 + [0, 0] + [oracle.ERROR] * 2 + [0, 0]
    assert out.parents.tolist() == [0, 1, 2, 2, 4, 5, 7, 7]
    assert decoder.beams(0) == []


def test_a_finished_search_is_frozen_and_its_slots_start_afresh(backend):
    decoder = beam_decoder(backend)
    check_search(backend, decoder, searching(repetition_penalty=1.3))
    beams, logits = decoder.beams(0), backend.tensor(make_rows("flat", 4, VOCAB))
    out = decoder.forward(logits, FOUR[::-1])
    assert (out.num_tokens.tolist(), out.parents.tolist()) == ([0] * 4, FOUR)
    assert out.finish_reasons.tolist() == [beams[0].finish_reason] * 4
    assert decoder.beams(0) == beams
    check_search(backend, decoder, searching(3, length_penalty=0))
    decoder.setup(FOUR, SamplingParams(temperature=0))
    out.parents.fill_(9)
    decoder.forward(logits, FOUR, out=out)
    assert (out.token_ids.tolist(), out.parents.tolist()) == (logits.argmax(1).tolist(), FOUR)


@pytest.mark.parametrize("broken", [[1, 0], [0, -1], [0, 99], [-1, 1], [0, 5], [0, 0]], ids=str)
def test_a_search_split_on_the_device_fails_alone(backend, broken):
    decoder = beam_decoder(backend, 6)
    decoder.setup(list(range(6)), searching(2, end_ids=[]))
    slots = [2, 3, *broken]
    out = decoder.forward(backend.tensor(make_rows("flat", 4, VOCAB)), backend.tensor(slots))
    failed = [oracle.NONE if slot == -1 else oracle.ERROR for slot in broken]
    assert out.finish_reasons.tolist() == [0, 0, *failed]
    assert out.num_tokens.tolist() == [1, 1, 0, 0]


TWO, LOGITS = searching(2), torch.zeros(2, VOCAB)
REFUSED = {
    "max_beam_width=17": lambda d: d.setup(FOUR, searching(17)),
    "takes 2 adjacent entries": lambda d: d.setup([0], TWO),
    "equal params": lambda d: d.setup([0, 1], [TWO, searching(2, n_best=1)]),
    "one prompt": lambda d: d.setup([0, 1], TWO, [[1], [2]]),
    "cannot resume": lambda d: d.setup([0, 1], TWO, outputs=[[1], [1]]),
    "logprobs=2": lambda d: d.setup([0, 1], searching(2, logprobs=2)),
    "side by side": lambda d: d.forward(LOGITS, [1, 0]),
    "append cannot": lambda d: d.append([1], [4]),
    "rewind cannot": lambda d: d.rewind([1], 1),
    "no beam search": lambda d: d.beams(2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_call_changes_nothing(message):
    decoder = DynamicDecodeLayer(4, VOCAB, device="cpu", max_beam_width=16)
    decoder.setup([0, 1, 2], [TWO, TWO, SamplingParams()])
    decoder.forward(LOGITS, [0, 1])
    beams = decoder.beams(0)
    with pytest.raises(ValueError, match=message):
        REFUSED[message](decoder)
    assert decoder.beams(1) == beams != []


def test_a_search_that_lost_a_slot_is_refused():
    decoder = DynamicDecodeLayer(4, VOCAB, device="cpu", max_beam_width=2)
    decoder.setup([0, 1], TWO)
    decoder.forward(LOGITS, [0, 1])
    decoder.setup([1], SamplingParams())
    with pytest.raises(ValueError, match="has lost slot 1"):
        decoder.forward(LOGITS, [0, 1])


def test_too_many_ways_to_finish_are_refused():
    decoder = DynamicDecodeLayer(2, 600, device="cpu", max_beam_width=2, max_end_ids=600)
    with pytest.raises(ValueError, match="at most 510 different tokens, not 511"):
        decoder.setup([0, 1], searching(2, end_ids=range(511)))


def test_a_decoder_without_beams_holds_nothing_for_them():
    decoder = DynamicDecodeLayer(2, VOCAB, device="cpu")
    assert not any("Beam" in type(layer).__name__ for layer in decoder.layers)
    with pytest.raises(ValueError, match="beam_width=2 needs max_beam_width=2"):
        decoder.setup([0, 1], TWO)


@gpu_only
@pytest.mark.parametrize("layers", [[], [CountingLayer]], ids=["built in", "user"])
def test_a_graph_serves_searches_admitted_later(backend, layers):
    graphed, eager = (beam_decoder(backend, 5, layers=layers) for _ in range(2))
    slots, logits = backend.tensor(range(5)), backend.tensor(torch.zeros(5, VOCAB))
    graphed.warmup(torch.float32)
    graph, replayed = capture(lambda: graphed.forward(logits, slots))
    for decoder in (graphed, eager):
        decoder.setup(range(5), [*[searching(repetition_penalty=1.3)] * 4, SamplingParams(seed=1)])
    for step in range(9):
        logits.copy_(8 * make_rows("flat", 5, VOCAB, seed=step))
        torch.cuda.set_sync_debug_mode("error")
        try:
            graph.replay()
            out = eager.forward(logits, slots)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert fields(replayed) == fields(out)
        assert torch.equal(replayed.parents, out.parents)
    assert graphed.beams(0) == eager.beams(0)
    assert eager.beams(0)[0].finish_reason != FinishReason.NONE


@on("emulated")
@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)], ids=str)
def test_the_kernels_compile(backend, capability):
    program = beam_decoder(backend)._slots.backend.kernels.program(BEAMS, torch.bfloat16)
    assert compile_cached(program.source, capability).startswith(b"\x7fELF")
