"""On a GPU a step neither waits nor allocates, follows the current stream, and can be captured."""

import contextlib

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import gpu_only, on
from tests.support.checked import fields, seeded
from tests.support.gpu import BUSY_REQUESTS, capture
from tests.support.rows import LARGE, SMALL, favouring, make_rows

SLOTS = list(range(len(BUSY_REQUESTS)))


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def started(backend, vocab=SMALL):
    decoder = backend.decoder(len(SLOTS), vocab)
    decoder.warmup(torch.bfloat16)
    decoder.setup(SLOTS, seeded(BUSY_REQUESTS), [[1, 2]] * len(SLOTS))
    return decoder, backend.tensor(make_rows("sorted", len(SLOTS), vocab, torch.bfloat16))


@gpu_only
def test_no_call_synchronises(backend):
    decoder, logits = started(backend)
    slots, ones = backend.tensor(SLOTS), backend.tensor([1] * len(SLOTS))
    bitmask = backend.tensor(torch.full((len(SLOTS), 63), -1), torch.int32)
    with no_synchronising():
        decoder.setup(SLOTS, SamplingParams(), ones[:, None])
        decoder.setup(SLOTS, seeded(BUSY_REQUESTS), [[1, 2]] * len(SLOTS), [[3]] * len(SLOTS))
        decoder.forward(logits, SLOTS)
        decoder.forward(logits, torch.tensor(SLOTS))
        decoder.forward(logits, slots, bitmask, return_probs=True)
        decoder.append(SLOTS, [[4, 5]] * len(SLOTS))
        decoder.append(slots, ones)
        decoder.rewind(SLOTS, 1)
        decoder.rewind(slots, ones)
        decoder.release([0])
    assert len(decoder.output_ids(1)) == 5


@gpu_only
def test_calls_return_while_the_gpu_is_still_busy(backend):
    """This sees a wait inside the driver too, which torch's debug mode does not."""
    decoder, logits = started(backend)

    def calls():
        decoder.setup(SLOTS, seeded(BUSY_REQUESTS), [[1, 2]] * len(SLOTS))
        decoder.forward(logits, SLOTS[::-1])
        decoder.append([1], [[4, 5]])
        decoder.rewind([1], 1)
        decoder.release([0])

    # The first round may allocate pinned memory and load kernels, either of which can wait.
    for _ in range(2):
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        woken = torch.cuda.Event()
        woken.record()
        calls()
        still_busy = not woken.query()
    assert still_busy


@on("gpu")
def test_a_fused_step_allocates_nothing_but_its_result(backend):
    decoder, logits = started(backend)
    slots = backend.tensor(SLOTS)
    result = decoder.forward(logits, slots, return_probs=True)

    def allocations(*args, **kwargs):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        decoder.forward(logits, *args, **kwargs)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    assert allocations(slots, return_probs=True, out=result) == 0
    assert allocations(slots) == 1
    assert allocations(SLOTS[::-1]) == 1


@gpu_only
def test_the_reported_sizes_cover_what_is_allocated(backend):
    before = torch.cuda.memory_stats().get("requested_bytes.all.allocated", 0)
    decoder = backend.decoder(64, LARGE)
    used = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    assert 0 < decoder.allocated_size <= used
    assert used <= decoder.allocated_size + decoder.workspace_size + 65536


@gpu_only
def test_replay_gives_the_results_of_eager_steps(backend):
    (eager, logits), (graphed, _) = started(backend, LARGE), started(backend, LARGE)
    slots = backend.tensor(SLOTS)
    bitmask = backend.tensor(torch.full((len(SLOTS), -(-LARGE // 32)), -1), torch.int32)
    graph, result = capture(lambda: graphed.forward(logits, slots, bitmask, return_probs=True))
    assert graphed.output_ids(0) == []
    for step in range(8):
        logits.copy_(logits.roll(1, 0))
        slots.copy_(slots.roll(3))
        bitmask[:, 0] = ~(1 << step)
        graph.replay()
        expected = eager.forward(logits, slots, bitmask, return_probs=True)
        assert fields(result) == fields(expected)
        assert torch.equal(result.probs, expected.probs)


@gpu_only
def test_append_and_rewind_can_be_captured(backend):
    decoder, _ = started(backend)
    slots, tokens, n = backend.tensor([2]), backend.tensor([[5, 6, 7]]), backend.tensor([1])
    graph, _ = capture(lambda: (decoder.append(slots, tokens), decoder.rewind(slots, n)))
    graph.replay()
    tokens += 3
    graph.replay()
    assert decoder.output_ids(2) == [5, 6, 8, 9]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@gpu_only
def test_a_list_of_slots_is_refused_under_capture(backend):
    decoder, logits = started(backend)
    decoder.forward(logits, SLOTS)
    with pytest.raises((ValueError, TypeError), match="tensor"):
        capture(lambda: decoder.forward(logits, SLOTS))


@gpu_only
def test_work_is_queued_on_the_current_stream(backend):
    decoder = backend.decoder(1, 9)
    decoder.warmup(torch.float32)
    logits, later = backend.tensor(favouring([1], 9)), backend.tensor(favouring([2], 9))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        decoder.setup([0], SamplingParams())
        torch.cuda._sleep(40_000_000)
        logits.copy_(later)
        decoder.forward(logits, [0])
        assert decoder.output_ids(0) == [2]
