"""The kernels' quick ways, at the edges where each has to give way to the general one."""

import math

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import alone, on
from tests.support.checked import Checked, check_step, fields, kept, seeded
from tests.support.rows import LARGE, MEDIUM, SMALL, make_rows, pack_bitmask

BF16 = torch.bfloat16


def check_plain_step(backend, logits, settings, outputs=None, bitmask=None):
    """Without `return_probs`, a step gives the very bits that pass the oracle with it."""
    count = len(settings)
    expected = check_step(backend, logits, settings, None, outputs, bitmask)
    decoder, slots = backend.decoder(count, logits.shape[1]), list(range(count))
    decoder.setup(slots, seeded(settings), outputs=outputs)
    mask = None if bitmask is None else backend.tensor(bitmask)
    result = decoder.forward(backend.tensor(logits).expand(count, -1), slots, mask)
    assert fields(result) == fields(expected)


@pytest.mark.parametrize(
    ("kind", "vocab", "dtype"),
    [
        ("zipf", LARGE, BF16),
        ("sorted", LARGE, BF16),
        ("tied", SMALL, torch.float16),
        ("equal", SMALL, torch.float32),
    ],
)
def test_raw_log_probs_beside_top_k_ignore_every_edit(backend, kind, vocab, dtype):
    logits = make_rows(kind, 1, vocab, dtype)
    order = logits[0].argsort(descending=True, stable=True).tolist()
    edits = [
        ({}, []),
        ({"top_p": 0.9, "repetition_penalty": 1.3}, order[1:9:2]),
        ({"top_p": 0.01, "presence_penalty": 30.0}, order[:12]),
        ({"presence_penalty": 30.0}, order[:700]),  # the raw best lie far above all that is drawn
        ({"logit_bias": dict.fromkeys(order[-8:], 40.0)}, []),  # and here far below
        ({"top_k": 2}, []),
        ({"top_k": 200, "top_p": 0.99, "logprobs": 20}, []),
        ({"logprobs": 0, "frequency_penalty": 1.0}, order[:1]),
    ]
    settings = [{"top_k": 50, "temperature": 0.7, "logprobs": 5, **edit} for edit, _ in edits]
    check_plain_step(backend, logits, settings, [output for _, output in edits])


def test_raw_log_probs_beside_top_k_see_a_masked_infinity(backend):
    logits = make_rows("zipf", 1, SMALL)
    logits[0, 300] = math.inf
    mask = pack_bitmask(torch.arange(SMALL).expand(2, -1) != 300)
    check_plain_step(backend, logits, [{"top_k": 9, "logprobs": n} for n in (0, 1)], bitmask=mask)


@pytest.mark.parametrize("temperature", [1, 0.9])
def test_raw_log_probs_of_an_unfiltered_row_have_no_temperature(backend, temperature):
    settings = [{"temperature": temperature, "logprobs": 3, "top_k": k} for k in (0, 1, 5)]
    check_plain_step(backend, make_rows("zipf", 1, SMALL), settings)


@pytest.mark.parametrize("shift", [-40, 0])
@pytest.mark.parametrize("share", [0.02, 0.9, 1])
def test_top_k_after_a_penalty_on_any_share_of_the_spans(backend, share, shift):
    """The larger shares are more than one block can list. Maxima of either sign are recorded."""
    logits = (make_rows("sorted", 1, LARGE) + shift).to(BF16)
    best_of_span = logits[0, : LARGE // 8 * 8].view(-1, 8).argmax(1) + torch.arange(LARGE // 8) * 8
    chosen = torch.rand(len(best_of_span), generator=torch.Generator().manual_seed(0)) < share
    chosen[:40] = True
    rows = backend.pick(emulated=4, cpu=1, gpu=256)  # so many that each gets just one block
    decoder, slots = backend.decoder(rows, LARGE, max_seq_len=1 << 15), list(range(rows))
    settings, outputs = {"top_k": 40, "presence_penalty": 2.5}, [best_of_span[chosen].tolist()]
    expected = check_step(backend, logits, [settings], None, outputs, max_seq_len=1 << 15)
    decoder.setup(slots, seeded([settings])[0], outputs=outputs * rows)
    probs = decoder.forward(backend.tensor(logits).expand(rows, -1), slots, return_probs=True).probs
    assert torch.equal(probs.cpu(), expected.probs.expand(rows, -1))


@pytest.mark.parametrize("seen", [900, 1000])
def test_a_nan_fails_top_k_whether_or_not_its_span_is_penalised(backend, seen):
    logits = make_rows("flat", 1, SMALL) - 5
    logits[0, 1001] = math.nan
    settings = [{"top_k": 5, "repetition_penalty": 1.5}]
    assert check_step(backend, logits, settings, None, [[seen]]).num_tokens == 0


@alone
def test_a_drawn_token_is_counted_past_fifteen_bits(backend):
    checked = Checked(backend, 1, 2, max_seq_len=1 << 17)
    checked.setup([0], SamplingParams(seed=0, frequency_penalty=2.0**-14), outputs=[[1] * 32766])
    for _ in range(3):
        checked.step(torch.tensor([[-math.inf, 0]]), [0])
    checked.step(torch.zeros(1, 2), [0])


@on("emulated", "gpu")
@pytest.mark.parametrize(("count", "step"), [(1, 1), (64, 5), (65, 700), (512, 3), (513, 3)])
def test_min_p_draws_what_torch_does_however_many_tokens_are_left(backend, count, step):
    logits = make_rows("flat", 1, MEDIUM, BF16).clamp(-1, 1)
    logits[0, torch.arange(count) * step] += 20
    settings = [{"min_p": 0.01}] * 6
    result = check_step(backend, logits, settings)
    assert len(kept(result.probs[0])) == count
    on_torch = check_step(type(backend)("cpu"), logits, settings)
    assert result.token_ids.tolist() == on_torch.token_ids.tolist()


@on("emulated", "gpu")
@pytest.mark.parametrize("top_p", [1, 0.6])
def test_top_k_draws_what_torch_does_at_every_length_of_the_list(backend, top_p):
    lengths = (2, 31, 32, 33, 63, 64, 65, 127, 129, 511, 512)
    settings = [{"top_k": k, "top_p": top_p, "top_p_mode": "clipped"} for k in lengths] * 2
    logits = make_rows("flat", 1, SMALL)
    on_torch = check_step(type(backend)("cpu"), logits, settings)
    assert check_step(backend, logits, settings).token_ids.tolist() == on_torch.token_ids.tolist()


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_sum_after_a_penalty_on_as_many_spans_as_are_set_aside_and_more(backend, dtype):
    logits = make_rows("flat", 1, SMALL, dtype)
    counts = 1, 3, 4, 5, 32, 0, 4, 2  # of each tile; the last is cut short
    seen = [256 * tile + 8 * (span * 7 % 32) for tile, n in enumerate(counts) for span in range(n)]
    seen += [SMALL - 1]
    logits[0, seen] += 4
    penalty = {"presence_penalty": 2.0, "logprobs": 3, "logprobs_mode": "processed"}
    settings = [penalty, penalty | {"top_p": 0.7}, penalty | {"logit_bias": {1: 1.0, 600: -1.0}}]
    mask = pack_bitmask((torch.arange(SMALL) % 3 > 0).expand(3, -1))
    for bitmask in (None, mask):
        check_plain_step(backend, logits, settings, [seen] * 3, bitmask)
    for value in (math.nan, math.inf):
        logits[0, seen[1] + 1] = value
        check_step(backend, logits, settings[:1], None, [seen])


@on("emulated", "gpu")
@pytest.mark.parametrize("tiles", [16, 17, 64, 65, 129])
def test_top_p_after_edits_accepts_what_torch_does_from_any_number_of_tiles(backend, tiles):
    """Each tile has a few likely tokens. The edits lower, raise and ban some of those."""
    logits, likely = make_rows("flat", 1, MEDIUM, BF16) - 30, torch.arange(0, 256 * tiles, 50)
    logits[0, likely] += 30
    edits = [
        {"presence_penalty": 1.0},
        {"presence_penalty": -1.0, "logit_bias": {1: 31.0}},
        {"repetition_penalty": 2.0, "allowed_ids": likely[likely % 3 > 0].tolist()},
    ]
    settings = [{"top_p": 0.55} | edit for edit in edits] * 4
    arguments = logits, settings, None, [likely[::2].tolist()] * len(settings)
    on_torch = check_step(type(backend)("cpu"), *arguments)
    assert check_step(backend, *arguments).token_ids.tolist() == on_torch.token_ids.tolist()


@on("emulated", "gpu")
@pytest.mark.parametrize("mode", ["whole", "clipped"])
@pytest.mark.parametrize("top_p", [0.5, 0.500001, 0.51, 0.549999])
def test_a_known_cut_accepts_the_attempts_that_sums_do(backend, top_p, mode):
    """Twenty tokens tie, so p lies at, just beside or well between their bounds."""
    logits = torch.full((1, MEDIUM), -math.inf, dtype=BF16)
    logits[0, torch.arange(20) * 700] = 1
    rows, tokens = backend.pick(emulated=24, cpu=1, gpu=256), []
    decoder, slots = backend.decoder(rows, MEDIUM), range(rows)
    for reports in ({}, {"logprobs": 0, "logprobs_mode": "sampled"}):
        decoder.setup(slots, SamplingParams(top_p=top_p, top_p_mode=mode, **reports), seeds=slots)
        result = decoder.forward(backend.tensor(logits).expand(rows, -1), slots)
        tokens.append(result.token_ids.tolist())
    assert tokens[0] == tokens[1]
    assert max(tokens[1]) < 700 * math.ceil(20 * top_p)


@pytest.mark.parametrize("window", [None, 3])
def test_tokens_that_a_penalty_has_forgotten_leave_no_trace_in_its_sums(backend, window):
    logits = backend.tensor(make_rows("flat", 8, SMALL))
    params = SamplingParams(
        seed=1, frequency_penalty=0.3, penalty_window=window, logprobs=0, logprobs_mode="processed"
    )
    decoder, kept_tokens, others = (
        backend.decoder(2, SMALL),
        [5, 700, 1500],
        list(range(9, SMALL, 90)),
    )
    for row in logits:
        decoder.setup(
            [0, 1],
            params,
            outputs=[kept_tokens, [*others, *kept_tokens] if window else [*kept_tokens, *others]],
        )
        decoder.rewind([1], 0 if window else len(others))
        result = decoder.forward(row.expand(2, -1), [0, 1], forced_ids=[4, 4])
        assert result.log_probs[0] == result.log_probs[1]


@pytest.mark.parametrize("live", [0, 5, 255, 300])
def test_top_k_where_all_other_tokens_tie(backend, live):
    """The first tile holds enough of the ties, or too few."""
    logits = torch.full((1, MEDIUM), -30.0, dtype=BF16)
    logits[0, :live] = make_rows("flat", 1, 300)[0, :live] - 29
    logits[0, 9000:9003] = -28
    settings = [{"top_k": k, "logprobs": 20} for k in (7, 128)]
    check_plain_step(backend, logits, settings)
    logits[0, live:240] = -31
    check_plain_step(backend, logits, settings)


@pytest.mark.parametrize("lowest", [torch.finfo(BF16).min, -1e4])
def test_rows_that_other_code_has_masked_with_a_finite_logit(backend, lowest):
    logits = torch.full((1, MEDIUM), lowest, dtype=BF16)
    logits[0, [3, 800, 30000, 30001, MEDIUM - 1]] = torch.tensor([1, 2, 0, 2, -1], dtype=BF16)
    reports = {
        "logprobs": 0,
        "logprobs_mode": "sampled",
        "return_kept": True,
        "return_entropy": True,
    }
    settings = [{"top_k": k, **reports} for k in (0, 3, 20, 1000)] + [{"logprobs": 9}]
    result = check_step(backend, logits, settings, max_kept=8)
    assert result.num_kept.tolist() == [5, 3, 5, 5, 0]
    assert result.top_log_probs[4, :9].isfinite().all()


@on("emulated", "gpu")
@pytest.mark.parametrize("count", [1, 2, 128, 129, 513])
def test_a_late_filter_draws_what_torch_does_from_any_number_of_tokens(backend, count):
    logits = make_rows("flat", 1, SMALL).clamp(-1, 1)
    logits[0, torch.arange(count) * 3] += 20
    late = [
        {"epsilon_cutoff": 0.9 / count},
        {"xtc_probability": 1, "xtc_threshold": 1.1 / max(count, 2)},
    ]
    settings = [{"min_p": 0.01} | each for each in late] * 2
    on_torch = check_step(type(backend)("cpu"), logits, settings)
    assert check_step(backend, logits, settings).token_ids.tolist() == on_torch.token_ids.tolist()


def test_biases_on_a_range_of_ids_with_and_without_gaps(backend):
    ranges = range(256, 512), range(250, 1030), range(3, 900, 2), [*range(700, 768), SMALL - 1]
    settings = [{"logit_bias": {i: i % 7 - 3.0 for i in ids}} for ids in ranges]
    check_step(backend, make_rows("flat", 1, SMALL), settings)


@on("emulated", "gpu")
def test_a_wide_top_k_reports_the_weightless_tokens_that_it_keeps(backend):
    logits = backend.tensor(make_rows("sorted", 1, SMALL).expand(2, -1))
    order = logits[0].argsort(descending=True).tolist()
    params = SamplingParams(temperature=1e-5, top_k=300, logprobs=4, logprobs_mode="sampled")
    decoder = backend.decoder(2, SMALL)
    decoder.setup([0, 1], params)
    result = decoder.forward(logits, [0, 1], forced_ids=order[299:301])
    assert result.top_ids[:, :4].tolist() == [order[:4]] * 2
    assert result.log_probs.isfinite().tolist() == [True, False]


@pytest.mark.parametrize("count", [63, 64])
@on("emulated", "gpu")
def test_as_many_drafts_as_a_penalty_can_assume_and_one_more(backend, count):
    logits = backend.tensor(make_rows("flat", 1, 9).expand(count + 1, -1))
    decoder = backend.decoder(2, 9, max_draft_tokens=count)
    decoder.setup([0, 1], SamplingParams(seed=1, frequency_penalty=0.7, repetition_penalty=1.2))
    tokens = torch.cat([decoder.forward(row[None], [0]).token_ids for row in logits])
    assert decoder.verify(logits[None], [1], tokens[None, :-1]).token_ids[0].equal(tokens)
