"""Faults that other samplers have shipped, each with an input that would expose it."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams
from tests.support.backends import everywhere, gpu_only, not_emulated, on
from tests.support.checked import (
    Allocations,
    Checked,
    assert_follows,
    check_step,
    draw_many,
    fields,
    label,
    seeded,
)
from tests.support.gpu import BUSY_REQUESTS, capture, free_gpu_memory, require_gpu_memory
from tests.support.rows import LARGE, LARGE_PADDED, LONG, SMALL, favouring, make_rows

BF16, ERROR = torch.bfloat16, FinishReason.ERROR


def run(backend, logits, params, steps=1, vocab=None):
    """The fields of each step's result, from a fresh decoder."""
    slots = list(range(len(params)))
    decoder = backend.decoder(len(slots), vocab or logits.shape[1])
    decoder.setup(slots, params)
    return [fields(decoder.forward(backend.tensor(logits), slots)) for _ in range(steps)]


@everywhere
def test_a_nan_row_fails_alone_and_stays_failed(backend):
    logits, slots = make_rows("zipf", 3, SMALL), [0, 1, 2]
    params = seeded([{"top_k": 50, "top_p": 0.9}] * 3)
    healthy = run(backend, logits, params)[0]["token_ids"]
    checked = Checked(backend, 3, SMALL).setup(slots, params)
    result = checked.step(logits.index_fill(0, torch.tensor([1]), math.nan), slots)
    assert result.token_ids[::2].tolist() == healthy[::2]
    assert checked.step(logits, slots).finish_reasons.tolist() == [0, ERROR, 0]


@everywhere
def test_nothing_left_to_draw_is_an_error(backend):
    result = check_step(backend, favouring([3], 9), [{"end_ids": [3], "min_tokens": 5}])
    assert result.finish_reasons.item() == ERROR


def test_k_may_exceed_the_number_of_finite_logits(backend):
    logits = torch.full((1, LARGE), -math.inf, dtype=BF16)
    logits[0, [5, 70000, LARGE - 1]] = 1
    result = check_step(backend, logits, [{"top_k": 50}, {"top_k": 5000, "top_p": 0.9}])
    assert result.probs.count_nonzero(dim=1).tolist() == [3, 3]


def test_a_tiny_temperature_does_not_overflow_fp16(backend):
    logits = torch.tensor([[3, 11]], dtype=torch.float16)
    result = check_step(backend, logits, [{"temperature": 1e-5}])
    assert (result.token_ids.item(), result.probs.tolist()) == (1, [[0, 1]])


def test_top_p_at_the_ends_of_its_range(backend):
    logits = make_rows("zipf", 1, 32000, BF16)
    result = check_step(backend, logits, [{"top_p": 0.9999999}, {"top_p": 1e-8}])
    assert result.token_ids[1] == logits.argmax()


def test_top_k_has_no_hidden_cap(backend):
    result = check_step(
        backend, make_rows("flat", 1, SMALL), [{"top_k": k} for k in (1025, SMALL, SMALL + 1)]
    )
    assert result.probs.count_nonzero(dim=1).tolist() == [1025, SMALL, SMALL]


@everywhere
def test_a_tie_for_the_best_goes_to_the_lower_id(backend):
    tokens = draw_many(backend, torch.tensor([1.0, 5, 5]), SamplingParams(top_k=1, seed=0), 16)
    assert set(tokens) == {1}


def test_padding_is_never_chosen_or_summed(backend):
    logits = make_rows("zipf", 1, LARGE_PADDED, BF16)
    logits[:, LARGE:] = 100
    settings = [{"temperature": 0, "logprobs": 5}, {"top_k": 50}, {"top_p": 0.9}]
    check_step(backend, logits, settings, vocab_size=LARGE, vocab_size_padded=LARGE_PADDED)


def test_a_slice_reads_like_its_contiguous_copy(backend):
    sliced = backend.tensor(make_rows("zipf", 4, 1024, BF16))[:, :1001]
    params = seeded(BUSY_REQUESTS[1:5])
    assert run(backend, sliced, params, 2) == run(backend, sliced.contiguous(), params, 2)


def test_a_row_stride_may_pass_32_bits(backend):
    stride = 2**30 + 8
    storage = torch.empty(2 * stride + 9, dtype=BF16, device=backend.device)
    logits = storage.as_strided((3, 9), (stride, 1)).copy_(favouring([3, 5, 7], 9))
    assert check_step(backend, logits, [{}] * 3).token_ids.tolist() == [3, 5, 7]


@gpu_only
def test_the_last_of_15408_rows_is_right(backend):
    require_gpu_memory(28)
    rows = 15408
    decoder = backend.decoder(1, LARGE_PADDED, max_rows=rows)
    decoder.setup([0], SamplingParams(top_k=2))
    logits = torch.zeros(rows, LARGE_PADDED, dtype=BF16, device=backend.device)
    logits[-1, 151000] = 200
    result = decoder.forward(logits, [-1] * (rows - 1) + [0], return_probs=True)
    assert result.token_ids[-1] == 151000
    assert result.probs[-1, 151000].item() == pytest.approx(1)
    assert result.probs.sum(1).count_nonzero() == 1
    del decoder, logits, result
    free_gpu_memory()


@pytest.mark.parametrize("bad", [{"logit_bias": {9: 1.0}}, {"logprobs": 21}], ids=label)
def test_one_bad_request_does_not_stop_the_engine(backend, bad):
    checked = Checked(backend, 2, 9).setup([0, 1], seeded([{"top_k": 2}] * 2), None, [[1], [2]])
    params = [SamplingParams(), SamplingParams(**bad)]  # only `setup` can tell that it is bad
    with pytest.raises(ValueError, match=next(iter(bad))):
        checked.decoder.setup([0, 1], params)
    checked.step(make_rows("flat", 2, 9), [0, 1])


def test_no_random_number_reaches_a_masked_token(backend):
    row, count = (
        favouring([123456], 248000)[0].to(BF16),
        backend.pick(emulated=4, cpu=32, gpu=10**6),
    )
    assert set(draw_many(backend, row, SamplingParams(seed=0), count)) == {123456}


@gpu_only
def test_a_long_tail_gets_its_share_evenly(backend):
    row = torch.full((129280,), -18.0, dtype=BF16)
    row[0] = 0
    tokens = draw_many(backend, row, SamplingParams(seed=0), 10**6)
    tail = tokens[tokens > 0]
    assert abs(len(tail) - 1965e-6 * len(tokens)) < 4.5 * 44
    assert len(set(tail)) > 0.98 * len(tail)
    assert_follows(tail - 1, np.full(129279, 1 / 129279))


@on("cpu")
def test_a_short_tail_gets_its_share_evenly(backend):
    row = torch.full((1001,), -10.0)
    row[0] = 0
    tokens = draw_many(backend, row, SamplingParams(seed=0), 16384)
    assert_follows(tokens, row.double().softmax(0).numpy())


def test_a_seed_is_not_tied_to_the_batch(backend):
    logits, params = make_rows("flat", 3, SMALL), seeded([{}, {"top_p": 0.9}, {"top_k": 50}])

    def tokens(rows):
        return run(backend, logits[rows], [params[row] for row in rows])[0]["token_ids"]

    together = tokens([0, 1, 2])
    assert tokens([2, 1, 0]) == together[::-1]
    assert tokens([0]) + tokens([1]) + tokens([2]) == together


def test_steps_of_one_seed_are_independent_flips(backend):
    steps = backend.pick(emulated=80, cpu=1000, gpu=1000)
    results = run(backend, torch.zeros(1, 2), [SamplingParams(seed=0)], steps)
    flips = np.array([result["token_ids"][0] for result in results])
    assert_follows(2 * flips[::2] + flips[1::2], np.full(4, 0.25))


@gpu_only
def test_a_graph_serves_requests_admitted_after_its_capture(backend):
    eager, graphed = backend.decoder(4, SMALL), backend.decoder(4, SMALL)
    logits, slots = backend.tensor(make_rows("sorted", 4, SMALL)), backend.tensor([-1] * 4)
    graphed.warmup(torch.float32)
    graph, result = capture(lambda: graphed.forward(logits, slots))
    for step in range(100):
        if step % 3 == 0:
            slot, params = step % 4, SamplingParams(seed=step, **BUSY_REQUESTS[step % 7])
            eager.setup([slot], params, [[step, 1]])
            graphed.setup([slot], params, [[step, 1]])
            slots[3 - slot] = slot
        graph.replay()
        assert fields(result) == fields(eager.forward(logits, slots))


def repeat_step(decoder, logits, times):
    """Results of the same step, taken back each time, that are left on the device."""
    slots, results = list(range(len(logits))), []
    for _ in range(times):
        results.append(decoder.forward(logits, slots))
        decoder.rewind(slots, 1)
    return results


@not_emulated
def test_the_same_input_gives_the_same_bits(backend):
    copies, vocab, times = backend.pick(emulated=None, cpu=(1, SMALL, 5), gpu=(32, 128256, 100))
    logits = backend.tensor(make_rows("flat", 8, vocab, BF16)).repeat(copies, 1)
    decoder = backend.decoder(len(logits), vocab)
    decoder.setup(list(range(len(logits))), seeded(BUSY_REQUESTS * copies))
    first, *others = map(fields, repeat_step(decoder, logits, times))
    assert all(other == first for other in others)


@gpu_only
def test_top_k_ends_on_a_busy_gpu(backend):
    logits = backend.tensor(make_rows("zipf", 4, LARGE, BF16))
    decoder = backend.decoder(4, LARGE)
    decoder.setup([0, 1, 2, 3], seeded([{"top_k": k} for k in (1, 50, 1000, 100000)]))
    quiet = fields(repeat_step(decoder, logits, 1)[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        load = torch.ones(2**26, device=backend.device)
        for _ in range(500):
            load.sin_()
    assert all(fields(result) == quiet for result in repeat_step(decoder, logits, 200))
    torch.cuda.synchronize()


@everywhere
def test_nothing_of_a_request_is_left_in_its_slot(backend):
    everything = SamplingParams(
        logit_bias={token: -math.inf for token in range(40) if token != 13},
        repetition_penalty=3,
        frequency_penalty=2,
        temperature=0.3,
        min_p=0.5,
        top_k=3,
        top_p=0.5,
        top_p_decay=0.5,
        end_ids=[13, 14],
        min_tokens=1,
        max_tokens=2,
        logprobs=3,
    )
    logits = make_rows("flat", 1, 40)
    checked = Checked(backend, 1, 40)
    for successor in ({}, {"repetition_penalty": 2, "presence_penalty": 1, "logprobs": 0}):
        checked.setup([0], everything, [[1, 2, 3]], [[4]], [-5.0])
        assert checked.step(logits, [0]).token_ids == 13
        checked.setup([0], SamplingParams(seed=1, **successor))
        checked.append([0], [[13, 14, 5]])
        checked.step(logits, [0])


@gpu_only
def test_queued_calls_keep_their_own_arguments(backend):
    count = 200
    decoder, logits = backend.decoder(count, SMALL), backend.tensor(torch.zeros(1, SMALL))
    decoder.warmup(torch.float32)
    torch.cuda._sleep(200_000_000)
    for slot in range(count):
        params = SamplingParams(temperature=0, logit_bias={slot + 2: 1.0})
        decoder.setup([slot], params, outputs=[[slot]])
        decoder.append([slot], [slot + 1])
        decoder.forward(logits, [slot])
    outputs = [decoder.output_ids(slot) for slot in range(count)]
    assert outputs == [[slot, slot + 1, slot + 2] for slot in range(count)]


def test_penalties_are_right_over_100000_tokens(backend):
    history = np.random.default_rng(0).integers(1500, size=100_000).tolist()
    settings = [{"frequency_penalty": 2**-5, "repetition_penalty": 1.5}]
    logits = make_rows("flat", 1, SMALL)
    check_step(backend, logits, settings, [history[:999]], [history[999:]], max_seq_len=LONG)


@on("cpu")
def test_the_work_of_a_step_does_not_grow_with_history(backend):
    work = []
    for repeats in (1, 1000):
        decoder = backend.decoder(1, SMALL, max_seq_len=LONG)
        params = SamplingParams(seed=0, frequency_penalty=0.1, repetition_penalty=1.1)
        decoder.setup([0], params, outputs=[list(range(100)) * repeats])
        with Allocations() as made:
            decoder.forward(torch.zeros(1, SMALL), [0])
        work.append(made.nbytes)
    assert 0 < work[1] <= 1.1 * work[0]


@on("gpu")
def test_fused_log_probs_of_8192_rows_need_no_temporaries(backend):
    require_gpu_memory(10)
    rows, vocab = 8192, 152000
    decoder, slots = backend.decoder(rows, vocab), backend.tensor(range(rows))
    decoder.setup(list(range(rows)), SamplingParams(logprobs=20))
    row = make_rows("zipf", 1, vocab, BF16)[0]
    logits = backend.tensor(row).expand(rows, -1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = decoder.forward(logits, slots)
    assert torch.cuda.max_memory_allocated() - before < 4 * 2**20  # the result takes 2 MiB
    assert (result.top_ids[:, 0] == row.argmax().item()).all()
    del decoder
    free_gpu_memory()


def test_the_first_call_may_come_from_a_new_thread(backend):
    decoder, logits = backend.decoder(1, 9), backend.tensor(favouring([4], 9))
    for call in (
        lambda: decoder.setup([0], SamplingParams()),
        lambda: decoder.forward(logits, [0]),
    ):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call).result()
    assert decoder.output_ids(0) == [4]


@pytest.mark.gpu
def test_a_decoder_may_live_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    decoder = DynamicDecodeLayer(1, 9, device="cuda:1")
    decoder.setup([0], SamplingParams())
    assert decoder.forward(favouring([4], 9).to("cuda:1"), [0]).token_ids.item() == 4
    assert torch.cuda.current_device() == 0


@gpu_only
def test_replay_does_the_work_after_an_eager_warm_up(backend):
    decoder, slots = backend.decoder(1, 9), backend.tensor([0])
    logits = backend.tensor(favouring([4], 9))
    decoder.setup([0], SamplingParams())
    decoder.forward(logits, slots)
    graph, _ = capture(lambda: decoder.forward(logits, slots))
    logits.copy_(favouring([6], 9))
    graph.replay()
    graph.replay()
    assert decoder.output_ids(0) == [4, 6, 6]
