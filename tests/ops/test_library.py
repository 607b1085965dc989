"""The operators as custom ops: under opcheck, torch.compile, CUDA graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from decoding import ops
from decoding.bench.cases import Bench
from decoding.bench.suites.operators import operators
from decoding.bench.timing import WallClock
from decoding.bench.workloads import Inputs
from decoding.kernels.cuda.operator_kernels import Counters
from decoding.kernels.cuda.operator_programs import operator_program
from decoding.kernels.jit import compiler
from tests.support import ops as helpers_ops
from tests.support.backends import on
from tests.support.gpu import capture
from tests.support.rows import MEDIUM, SMALL, make_rows

on_device = helpers_ops.on_device


def rtp_step(logits, ids, p, seed):
    ids, sums, probs = ids.clone(), torch.zeros_like(p), torch.empty_like(logits)
    valid = ops.sample_greedy(
        *(logits, ids, 2, 50, p, 0.9),
        random_seed=seed,
        repetition_penalty=p + 1,
        min_lengths=1,
        eos_ids=3,
        input_lengths=torch.ones_like(ids[:, 0]),
        sequence_lengths=torch.full_like(ids[:1, 0], 2),
        cum_log_probs=sums,
        output_all_probs=probs,
    )
    return valid, ids, sums, probs


# Each takes logits, ids [B, 3], a p for each row, and a seed or None.
DRAWS = {
    "sample": lambda x, ids, p, seed: ops.sample(x, top_p=p, top_k=99, seed=seed, logprobs=2)[:5],
    "reject": lambda x, ids, p, seed: ops.top_p_sampling_reject(x.exp(), p, seed or -1),
    "paddle": lambda x, ids, p, seed: ops.top_p_sampling(
        x.exp(), p, p / 9, seed=seed or -1, k=2, return_top=True
    ),
    "rtp": rtp_step,
}
CALLS = DRAWS | {
    "filtered": lambda x, ids, p, seed: ops.filtered_probs(x, temperature=0.5, min_p=p),
    "penalty": lambda x, ids, p, seed: ops.token_penalty_once(ids, x, p),
    "score": lambda x, ids, p, seed: tuple(ops.score(x, ids[:, 1], top_n=2, temperature=p)),
}


def inputs(device, rows=4):
    logits, ids = make_rows("flat", rows, SMALL), torch.arange(3 * rows).view(rows, 3)
    return logits.to(device), ids.to(device), torch.linspace(0.3, 0.9, rows, device=device)


def listed(result):
    return [x.tolist() for x in (result if isinstance(result, tuple) else [result])]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "decoding":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@on("cpu", "gpu")
@pytest.mark.parametrize("name", CALLS)
def test_each_operator_is_one_custom_op_that_passes_opcheck(backend, name):
    with Recorder() as recorder:
        CALLS[name](*inputs(backend.device), 2**64 - 3)
    ((op, args),) = recorder.calls
    args[0].requires_grad_(name == "score")
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@on("cpu", "gpu")
@pytest.mark.parametrize("name", CALLS)
def test_compiled_calls_give_the_same_for_changing_sizes_and_seeds(backend, name):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")
    for rows, seed in ((4, 5), (3, 6), (5, 2**64 - 1)):
        arguments = *inputs(backend.device, rows), seed
        assert listed(compiled(*arguments)) == listed(CALLS[name](*arguments))
    if name in DRAWS:
        assert listed(compiled(*arguments[:3], None)) != listed(compiled(*arguments[:3], None))


def test_a_compiled_call_takes_changing_numbers():
    def step(logits, temperature, position):
        return ops.sample(logits, temperature=temperature, seed=1, position=position).token_ids

    compiled, logits = torch.compile(step, fullgraph=True, backend="aot_eager"), inputs("cpu")[0]
    for position in range(12):  # more than torch would compile one by one
        temperature = 0.1 + position % 3
        assert torch.equal(
            compiled(logits, temperature, position), step(logits, temperature, position)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_graph_replay_equals_eager_calls_and_nothing_synchronises(name):
    arguments = inputs("cuda")
    CALLS[name](*arguments, None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        CALLS[name](*arguments, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph, result = capture(lambda: CALLS[name](*arguments, None))
    arguments[0].neg_()
    torch.manual_seed(1)
    eager = [listed(CALLS[name](*arguments, None)) for _ in range(3)]
    torch.manual_seed(1)
    for expected in eager:
        graph.replay()
        assert listed(result) == expected
    assert (eager[0] != eager[1]) == (name in DRAWS)


@pytest.mark.gpu
def test_threads_streams_and_graphs_at_once():
    rows = make_rows("zipf", 8, MEDIUM, torch.bfloat16).cuda().split(2)

    def draws(logits):
        calls = [ops.sample(logits, top_p=0.9, seed=1, position=n) for n in range(50)]
        return torch.stack([call.token_ids for call in calls])

    expected = [draws(logits).tolist() for logits in rows]
    graphs = [capture(lambda logits=logits: draws(logits)) for logits in rows]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            graph, replayed = graphs[index]
            graph.replay()
            return draws(rows[index]).tolist(), replayed.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(tokens, tokens) for tokens in expected]


@on("emulated", "gpu")
def test_a_repeated_call_follows_its_new_arguments(on_device):
    def calls(turn):
        logits = on_device(make_rows("flat", 3, SMALL, seed=turn))
        p, ids = on_device([0.2, 0.5, 0.9]).roll(turn), on_device([[1, 7, 9]]).roll(turn).T
        torch.manual_seed(turn)
        yield ops.sample(logits, top_p=p, logprobs=1, return_probs=True)
        yield ops.sample(logits, top_p=p, logprobs=1, return_probs=True)
        yield ops.sample(logits, top_k=ids, seed=turn, position=turn)[:2]
        yield ops.sample(logits, top_p=p.double(), seed=-turn, temperature=1 + turn)[:2]
        yield ops.sample(logits.T.contiguous().T, seed=ids.short())[:2]
        yield ops.score(logits, ids, temperature=p, top_n=2)

    for turn in range(3):
        got = [listed(tuple(out)) for out in calls(turn)]
        with Recorder():  # under which every call takes the long way
            assert got == [listed(tuple(out)) for out in calls(turn)]
    with pytest.raises(ValueError, match="position must be"):
        ops.sample(
            on_device(torch.zeros(3, SMALL)), top_k=on_device([[1]] * 3), seed=1, position=-1
        )


def test_launches_that_may_overlap_get_counters_of_their_own():
    counters = Counters(20)
    assert [counters.lend(4, stream) for stream in (7, 8, 7, None, None)] == [0, 4, 0, 8, 12]
    assert counters.lend(5, 7) is None
    assert [counters.lend(3, 7), counters.lend(4, None), counters.lend(1, None)] == [0, 16, None]


@on("emulated", "gpu")
def test_a_call_works_when_no_counters_are_left(on_device, monkeypatch):
    logits = on_device(make_rows("zipf", 1, MEDIUM, torch.bfloat16))
    expected = ops.sample(logits, top_k=50, seed=3).token_ids
    monkeypatch.setattr(Counters, "lend", lambda *_: None)
    assert torch.equal(ops.sample(logits, top_k=50, seed=3).token_ids, expected)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [((8, 0), torch.float16), ((9, 0), torch.bfloat16), ((10, 0), torch.float32)],
    ids=str,
)
@pytest.mark.parametrize("kernel", ["sample", "score", "penalize_once"])
def test_nvrtc_compiles_the_kernels(kernel, capability, dtype):
    try:
        version = compiler.nvrtc_version()
    except compiler.CompileError:
        pytest.skip("needs NVRTC")
    if capability == (10, 0) and version < (12, 8):
        pytest.skip("needs NVRTC 12.8")
    program = operator_program(kernel, 2048, dtype, kernel == "sample" and dtype == torch.float32)
    assert kernel.encode() in compiler.compile_cached(program.source, capability)


def test_the_benchmark_suite_measures_every_target(monkeypatch):
    monkeypatch.setattr("decoding.bench.timing.median", lambda measure, seconds: measure())
    monkeypatch.setattr(WallClock, "copy_bytes", 1 << 16)
    cpu = torch.device("cpu")
    bench = Bench(WallClock(cpu), Inputs(cpu, None, None), 128, torch.bfloat16, [2], [], [])
    figures = {case.name: case.measure() for case in operators(bench)}
    assert {"sample, topp", "token_penalty_once", "top_p_sampling_reject", "score"} < set(figures)
    assert all(figure.value > 0 and figure.reference > 0 for figure in figures.values())
