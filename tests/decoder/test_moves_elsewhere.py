"""`fork`, `update`, `export` and `restore` beside beams, on shards, and around graphs."""

import warnings

import pytest
import torch

from decoding import SamplingParams
from tests.decoder.test_graphs import no_synchronising
from tests.support.backends import gpu_only
from tests.support.checked import fields
from tests.support.gpu import capture
from tests.support.moves import STATEFUL, busy_decoder
from tests.support.rows import SMALL, make_rows
from tests.support.shards import PADDED, VOCAB, Run, case_rows, in_threads
from tests.support.user_layers import CountingLayer

SEARCH = SamplingParams(beam_width=2, max_tokens=2)


def test_a_beam_search_refuses_each_call_by_name(backend):
    decoder = backend.decoder(4, SMALL, max_beam_width=16)
    decoder.setup([0, 1, 2], [SEARCH, SEARCH, SamplingParams()])
    (state,) = decoder.export([2])
    searching = state.model_copy(update={"params": SEARCH})
    for call, message in [
        (lambda: decoder.fork([1], [3]), "fork cannot take slot 1, which is in a beam search"),
        (lambda: decoder.fork(backend.tensor([1]), [3]), "fork cannot take slot 1"),
        (lambda: decoder.update([2, 0], state.params), "update cannot take slot 0"),
        (lambda: decoder.export([0, 1]), "export cannot take slot 0"),
        (lambda: decoder.update([2], SEARCH), "update cannot start a beam search"),
        (lambda: decoder.restore([2, 3], [searching] * 2), "restore cannot start a beam search"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for step in range(2):
        decoder.forward(backend.tensor(make_rows("zipf", 3, SMALL, seed=step)), [0, 1, 2])
    assert decoder.outputs([0, 1, 2]) == [decoder.output_ids(slot) for slot in range(3)]

    decoder.fork([2], [0])  # as with `setup`, the search loses these slots
    decoder.restore([1], decoder.export([2]))
    logits = backend.tensor(make_rows("zipf", 1, SMALL)).expand(3, -1)
    result = decoder.forward(logits, [1, 2, 0])
    assert result.num_tokens.all() and len(result.token_ids.unique()) == 1


def test_shards_follow_requests_that_change_what_a_step_exchanges(backend):
    def scenario(group):
        run = Run(backend, group, 3, VOCAB, PADDED)
        decoder = run.decoder

        def step(slots):
            return run.step(case_rows([("zipf", {})] * len(slots), len(run.steps)), slots)

        decoder.setup([0], SamplingParams(temperature=0, seed=3))
        step([0])
        decoder.update([0], SamplingParams(top_p=0.8, frequency_penalty=1, logprobs=2))
        step([0])
        states = decoder.export([0])
        decoder.fork([0], [1], seeds=[4])
        decoder.release([0])
        step([1])
        decoder.update([1], SamplingParams(typical_p=0.5))  # which needs a gather
        step([1])
        decoder.release([1])
        decoder.restore([2], states)
        return [(x["token_ids"].tolist(), x["top_ids"].tolist()) for x in step([2])]

    assert in_threads(backend, 2, scenario) == [scenario(None)] * 2


def move_around(decoder, slots, states):
    forks = [slot + len(slots) for slot in slots]
    decoder.fork(slots, forks)
    decoder.fork(slots[:2], forks[:2], seeds=[1, 2])
    decoder.update(slots, [SamplingParams(**settings) for settings in STATEFUL[::-1]])
    decoder.restore(slots[:3], states[-3:])


@gpu_only
@pytest.mark.parametrize("layers", [(), [CountingLayer]], ids=["built-in", "user"])
def test_only_reading_waits_and_only_once(backend, layers):
    decoder, slots = busy_decoder(backend, 14, layers=layers)
    states = decoder.export(slots)
    with no_synchronising():
        move_around(decoder, slots, states)
    for read in (decoder.export, decoder.outputs):
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                read(slots)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1


@gpu_only
@pytest.mark.parametrize("layers", [(), [CountingLayer]], ids=["built-in", "user"])
def test_a_graph_that_was_captured_before_stays_right(backend, layers):
    (eager, slots), graphed = (
        busy_decoder(backend, 14, layers=layers),
        backend.decoder(14, SMALL, layers=layers),
    )
    logits, everyone = backend.tensor(make_rows("flat", 14, SMALL)), backend.tensor(range(14))
    logits[:, :5] += 9
    graphed.warmup(logits.dtype)
    graph, result = capture(lambda: graphed.forward(logits, everyone))
    states = eager.export(slots)
    graphed.restore(slots, states)
    for decoder in (eager, graphed):
        move_around(decoder, slots, states)
    for _ in range(3):
        graph.replay()
        assert fields(result) == fields(eager.forward(logits, everyone))
        assert result.num_tokens.all()
