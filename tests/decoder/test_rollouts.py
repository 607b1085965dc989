"""What RL asks of a rollout: the entropy, the kept set, and the replay of a trajectory."""

import math

import pytest
import torch

from decoding import FinishReason, SamplingParams
from decoding.layers import TopPSamplingLayer
from tests.support.backends import alone, everywhere, gpu_only
from tests.support.checked import Checked, check_step, fields, seeded
from tests.support.drafts import check_against_forward
from tests.support.gpu import capture
from tests.support.rows import MEDIUM, SMALL, make_rows

REPORTS = {"return_entropy": True, "return_kept": True}
DRAWS = [
    {"temperature": 0},
    {"temperature": 1.5},
    {"temperature": 1.5, "top_k": 40, "presence_penalty": 0.5},
    {"temperature": 1.5, "top_k": 900, "min_p": 1e-3},
    {"top_p": 0.9, "logit_bias": {3: -math.inf}},
    {"min_p": 0.02, "no_repeat_ngram_size": 2},
    {"temperature": 1.5, "top_k": 6, "top_p": 0.7, "top_p_mode": "clipped"},
    {"allowed_ids": range(0, 600, 7), "typical_p": 0.6},
    {"xtc_probability": 1, "xtc_threshold": 0.02, "temperature": 0.8, "temperature_last": True},
]


def requests(**reports):
    modes = "raw", "processed", "sampled"
    return [draw | reports | {"logprobs_mode": mode} for draw in DRAWS for mode in modes]


@everywhere
@pytest.mark.parametrize("logprobs", [None, 2])
def test_the_entropy_and_the_set_in_every_mode_change_no_token(backend, logprobs):
    logits, outputs = make_rows("zipf", 1, SMALL), [[0, 1, 0]] * len(requests())
    plain = check_step(backend, logits, requests(logprobs=logprobs), outputs=outputs, max_kept=300)
    assert not plain.entropy.any()
    for reports in ({"return_entropy": True}, {"return_kept": True}, REPORTS):
        settings = requests(logprobs=logprobs, **reports)
        got = check_step(backend, logits, settings, outputs=outputs, max_kept=300)
        for name in ("token_ids", "log_probs", "top_log_probs"):
            assert torch.equal(getattr(got, name), getattr(plain, name))
    assert got.num_kept.min() == 1 and got.num_kept.max() == SMALL


@pytest.mark.parametrize("max_kept", [0, 49, 50])
def test_a_set_that_does_not_fit_is_counted_and_not_listed(backend, max_kept):
    settings = [{"top_k": 50, **REPORTS}, {"temperature": 0, **REPORTS}, {}]
    result = check_step(backend, make_rows("tied", 1, SMALL), settings, max_kept=max_kept)
    assert result.num_kept.tolist() == [50, 1, 0] and result.kept_ids.shape == (3, max_kept)
    assert (result.kept_ids >= 0).sum(1).tolist() == [50 * (max_kept == 50), int(max_kept > 0), 0]


@alone
def test_wide_rows_and_infinite_logits(backend):
    sampled = {"logprobs_mode": "sampled", **REPORTS}
    settings = [{"top_p": 0.9, **sampled}, {"top_k": 9000, **sampled}, REPORTS]
    logits = make_rows("sorted", 1, MEDIUM, torch.bfloat16)
    check_step(backend, logits, settings, max_kept=9000)
    logits[0, [70, 9]] = math.inf
    assert check_step(backend, logits, settings, max_kept=4).kept_ids[:, 0].tolist() == [9] * 3


def test_verification_reports_them_at_each_position(backend):
    settings = requests(**REPORTS)[4:20:3]
    logits = make_rows("sorted", 48, SMALL).view(6, 8, SMALL)
    check_against_forward(backend, settings, logits, max_kept=64)


@everywhere
def test_forced_tokens_inside_and_outside_the_set(backend):
    settings = requests(logprobs=1, return_rank=True, **REPORTS)
    slots, logits = (
        list(range(len(settings))),
        make_rows("sorted", 1, SMALL).expand(len(settings), -1),
    )
    checked = Checked(backend, len(slots), SMALL, max_kept=50).setup(slots, seeded(settings))
    for token in (0, 3, 1500, -7):
        result = checked.step(logits, slots, forced=[token] * len(slots))
    assert result.cum_log_probs[[0, 2, 5]].isfinite().tolist() == [True, False, True]


def test_a_replay_gives_the_rollout_again(backend):
    settings = requests(logprobs=2, max_tokens=3, return_entropy=True)
    settings[5] |= {"end_ids": range(40)}
    slots = list(range(len(settings)))
    first, second = (backend.decoder(len(slots), SMALL) for _ in range(2))
    first.setup(slots, seeded(settings))
    # XTC's chance is 1 here, so no result follows the seed.
    second.setup(slots, seeded(settings), seeds=[99] * len(slots))
    for step in range(4):
        logits = backend.tensor(make_rows("sorted", len(slots), SMALL, seed=step))
        drawn = first.forward(logits, slots)
        forced = drawn.token_ids.repeat_interleave(2)[::2] if step % 2 else drawn.token_ids.int()
        assert fields(second.forward(logits, slots, forced_ids=forced)) == fields(drawn)


def test_a_bad_forced_id_fails_its_row_alone_or_the_call(backend):
    logits, decoder = backend.tensor(make_rows("flat", 4, SMALL)), backend.decoder(4, SMALL)
    logits[2, 8] = math.nan
    decoder.setup(range(4), seeded([{"fallback_id": 1}, {}, {}, {}]))
    for ids, error, cause in (
        ([SMALL, 0, 0, 0], ValueError, f"forced_ids holds the token id {SMALL}"),
        ([0], ValueError, "forced_ids has 1 rows"),
        (logits[:, 0], TypeError, "forced_ids must hold integers"),
    ):
        with pytest.raises(error, match=cause):
            decoder.forward(logits, range(4), forced_ids=ids)
    result = decoder.forward(logits, range(4), forced_ids=backend.tensor([2**40, 7, 7, -1]))
    failed = result.finish_reasons == FinishReason.ERROR
    assert failed.tolist() == [True, False, True, False] and decoder.outputs([0, 1]) == [[], [7]]
    assert "outside the vocabulary" in decoder.error(0) and "NaN" in decoder.error(2)


@alone
def test_a_drawing_layer_alone_takes_forced_ids(backend):
    layer = backend.layer(TopPSamplingLayer, 1, SMALL, max_kept=2)
    layer.setup([0], SamplingParams(top_p=1e-3, **REPORTS))
    result = layer.forward(backend.tensor(make_rows("sorted", 1, SMALL)), [0], forced_ids=[9])
    assert (result.token_ids.tolist(), result.num_kept.tolist()) == ([9], [1])


def test_beams_refuse_them(backend):
    decoder = backend.decoder(2, SMALL, max_beam_width=16)
    with pytest.raises(ValueError, match="return_kept cannot go with beam_width"):
        decoder.setup([0, 1], SamplingParams(beam_width=2, return_kept=True))
    decoder.setup([0, 1], SamplingParams(beam_width=2))
    with pytest.raises(ValueError, match="forced_ids cannot take slot 0"):
        decoder.forward(backend.tensor(torch.zeros(2, SMALL)), [0, 1], forced_ids=[1, 1])


@gpu_only
def test_a_graph_serves_later_rollouts_and_forced_ids(backend):
    logits, slots = backend.tensor(make_rows("zipf", 3, SMALL)), backend.tensor([0, 1, 2])
    decoder, forced = backend.decoder(3, SMALL, max_kept=9), backend.tensor([-1, -1, -1])
    decoder.warmup(logits.dtype)
    graph, result = capture(lambda: decoder.forward(logits, slots, forced_ids=forced))
    params = seeded([{"top_k": 9, **REPORTS}, {"logprobs": 0}, {}])
    forced[1] = 5
    decoder.setup([0, 1, 2], params)
    graph.replay()
    decoder.setup([0, 1, 2], params)
    eager = decoder.forward(logits, slots, forced_ids=[-1, 5, -1])
    assert fields(result) == fields(eager) and result.num_kept[0] == 9 and result.token_ids[1] == 5
