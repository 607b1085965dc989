"""`fork` copies a running request."""

import pytest
import torch

from decoding import SamplingParams, bench
from decoding.bench.report import read_report
from decoding.layers import MinPLayer, PenaltyLayer
from tests.support.backends import alone, everywhere, on
from tests.support.checked import Allocations, fields
from tests.support.moves import STATEFUL, busy_decoder, run, steps_of
from tests.support.rows import SMALL, make_rows


@everywhere
def test_a_fork_continues_as_its_source_and_apart_from_it(backend):
    count = len(STATEFUL)
    decoder, sources = busy_decoder(backend, 3 * count)
    targets, others = ([slot + n * count for slot in sources] for n in (1, 2))
    decoder.setup(targets, [SamplingParams(**s) for s in STATEFUL[::-1]], [[4, 3, 4, 3]] * count)
    decoder.fork(sources * 2, targets + others)
    decoder.append(others, [[0, 1, 0]] * count)
    decoder.release(others)
    assert steps_of(backend, decoder, targets) == steps_of(backend, decoder, sources)


def test_seeds_give_forks_the_streams_of_requests_with_those_seeds(backend):
    decoder, params = backend.decoder(5, SMALL), SamplingParams(seed=1, frequency_penalty=0.5)
    decoder.setup([0], params, [[1]], [[2, 2]])
    decoder.fork([0, 0], [1, 2], seeds=[2**64 - 1, 7])
    decoder.setup([3, 4], params, [[1]] * 2, [[2, 2]] * 2, seeds=[2**64 - 1, 7])
    logits = backend.tensor(make_rows("flat", 1, SMALL)).expand(5, -1)
    for _ in range(3):
        decoder.forward(logits, range(5))
    source, *forks = decoder.outputs(range(5))
    assert forks[:2] == forks[2:]
    assert len({tuple(ids) for ids in (source, *forks)}) == 3
    assert [decoder.seed(slot) for slot in range(3)] == [1, 2**64 - 1, 7]


@pytest.mark.parametrize("max_seq_len", [9000, 8999])
def test_long_sequences_arrive_whole_with_their_sums(backend, max_seq_len):
    """These take several blocks, several rounds of each, and a ring of sums that has wrapped."""
    decoder, tokens = backend.decoder(3, SMALL, max_seq_len=max_seq_len), torch.arange(8990) % 1999
    decoder.setup([1], SamplingParams(logprobs=0, frequency_penalty=0.01), [tokens[:7000]])
    run(backend, decoder, [1], 1)
    decoder.append([1], [tokens[7000:]])
    run(backend, decoder, [1], 2)
    decoder.fork([1, 1], [0, 2])
    first, source, second = decoder.export([0, 1, 2])
    assert first == source == second
    assert steps_of(backend, decoder, [2]) == steps_of(backend, decoder, [1])


def test_more_forks_than_one_launch_takes(backend):
    decoder, targets = backend.decoder(302, SMALL, max_seq_len=8), range(2, 302)
    decoder.setup([0, 1], SamplingParams(), outputs=[[5], [6, 7]])
    decoder.fork([0] * 260 + [1] * 40, targets, seeds=targets)
    assert decoder.outputs(targets) == [[5]] * 260 + [[6, 7]] * 40
    assert decoder._slots.storage.core.seed[2:302].tolist() == list(targets)


@on("emulated", "gpu")
def test_slots_beyond_sixteen_bits_fork(backend):
    layer = backend.layer(MinPLayer, 2**16 + 3, 4, max_seq_len=4)
    layer.setup([1, 2, 2**16 + 1], SamplingParams(), outputs=[[1], [2], [3]])
    layer.fork([2**16 + 1], [2**16 + 2])
    assert [state.output for state in layer.export([2, 2**16 + 2])] == [(2,), (3,)]


def test_a_fork_of_a_finished_request_is_finished(backend):
    decoder = backend.decoder(2, SMALL)
    decoder.setup([0], SamplingParams(end_ids=[3]), outputs=[[1, 3]])
    decoder.fork([0], [1])
    result = fields(decoder.forward(backend.tensor(torch.zeros(2, SMALL)), [0, 1]))
    assert (result["token_ids"], result["finish_reasons"]) == ([3, 3], [1, 1])


@on("emulated", "gpu")
def test_the_host_makes_no_tensor_for_a_fork(backend):
    decoder = backend.decoder(2, SMALL)
    decoder.setup([0], SamplingParams(presence_penalty=1), [[1] * 5000])
    with Allocations() as allocations:
        decoder.fork([0], [1])
    assert allocations.nbytes == 0


@pytest.mark.parametrize(
    ("sources", "targets", "seeds", "message"),
    [
        ([0, 1], [2, 0], None, "slot 0 is both a source and a target"),
        ([0, 0], [2, 2], None, "target_slots holds the slot 2 twice"),
        ([0, 2], [1, 3], None, "source_slots holds the slot 2, which is free"),
        ([0, -1], [1, 2], None, "source_slots holds the slot -1, which is out of range"),
        ([0, 0], [1, 4], None, "target_slots holds the slot 4, which is out of range"),
        ([0], [1, 2], None, "source_slots has 1 slots, but target_slots has 2"),
        ([0], [1], [1, 2], "seeds has 2 rows, but target_slots has 1"),
        ([0], [1], [2**64], "seeds must be from"),
    ],
)
@on("cpu")
def test_a_refused_fork_changes_nothing(backend, sources, targets, seeds, message):
    decoder = backend.decoder(4, SMALL)
    decoder.setup([0, 1], SamplingParams(), outputs=[[5], [6]])
    before = decoder.export([0, 1])
    with pytest.raises(ValueError, match=message):
        decoder.fork(sources, targets, seeds=seeds)
    assert decoder.export([0, 1]) == before
    with pytest.raises(ValueError, match="free"):
        decoder.seed(2)


@alone
def test_a_layer_alone_forks_updates_and_restores(backend):
    layer = backend.layer(PenaltyLayer, 3, 203)
    layer.setup([0], SamplingParams(frequency_penalty=1), outputs=[[1, 1]])
    layer.fork([0], [1])
    layer.update([0], SamplingParams(frequency_penalty=2, max_tokens=1))  # which it does not read
    layer.restore([2], layer.export([0]))
    logits = layer.forward(backend.tensor(torch.zeros(3, 203)), [0, 1, 2])
    assert logits[:, 1].tolist() == [-4, -2, -4]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_sets_each_fork_beside_a_copy(where, tmp_path, monkeypatch):
    monkeypatch.setattr("decoding.bench.timing.median", lambda measure, _: measure())
    path = tmp_path / "out.json"
    flags = f"--suite forks --device {where} --vocab {SMALL} --batch 3 --json"
    assert bench.main([*flags.split(), str(path)]) == 0
    figures = [record.figure for record in read_report(path).records if "host" not in record.name]
    assert len(figures) == 4 and all(figure.value > 0 < figure.reference for figure in figures)
