"""Real process groups: gloo on the loopback interface, and one NCCL rank in a graph."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import shards
from tests.support.backends import Backend
from tests.support.gpu import capture
from tests.support.shards import CASES, PADDED, VOCAB, Run, assert_identical, assert_same

ON_CPU = ["cpu", "emulated"] if shutil.which("g++") else ["cpu"]


def check_group(outcomes, name, size):
    """The last `size` processes agree with each other bit for bit, and with a single process."""
    ranks = outcomes[-size:]
    for scenario in shards.SCENARIOS:
        each = [rank[name, size, scenario.__name__] for rank in ranks]
        assert_identical(each)
        assert_same(each[0], alone(scenario, name))
    tokens, seeds = ranks[0][name, size, "unseeded"]
    assert all(rank[name, size, "unseeded"] == (tokens, seeds) for rank in ranks)
    assert len(set(seeds)) == 4
    assert len(set(tokens)) > 1


def check_refusals(outcomes):
    for rank in outcomes:
        assert "rank 0 has max_seq_len=8192 and rank 1 has max_seq_len=100" in rank["other size"]
        assert "vocab_size_padded=2017 must be a multiple of" in rank["bad size"]


@functools.cache
def alone(scenario, name):
    return scenario(Backend(name), None)


def test_two_three_and_four_gloo_processes_equal_one(tmp_path):
    """One test, since starting the processes is most of its cost."""
    if "emulated" in ON_CPU:  # builds the kernels once, and not in every process
        shards.warm_up(Backend("emulated"))
    outcomes = shards.launch(tmp_path, 4, ON_CPU)
    for name in ON_CPU:
        for size in (2, 3, 4):
            check_group(outcomes, name, size)
    check_refusals(outcomes)


@pytest.mark.gpu
def test_two_gloo_processes_that_share_a_gpu_equal_one(tmp_path):
    outcomes = shards.launch(tmp_path, 2, ["gpu"])
    check_group(outcomes, "gpu", 2)
    check_refusals(outcomes)


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("gather_in_graphs", [False, True])
def test_an_nccl_step_is_captured_and_serves_later_requests(nccl, gather_in_graphs):
    backend, sizes = Backend("gpu"), (len(CASES), VOCAB, PADDED)
    sharded = Run(backend, nccl, *sizes, gather_in_graphs=gather_in_graphs)
    single = Run(backend, None, *sizes)
    logits = backend.tensor(shards.case_rows(CASES, 0))
    slots = backend.tensor(shards.start_cases(sharded, CASES))
    sharded.decoder.warmup(logits.dtype)
    sharded.decoder.forward(logits, slots)
    torch.cuda.set_sync_debug_mode("error")
    try:
        shards.start_cases(sharded, CASES)
        sharded.decoder.forward(logits, slots)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    shards.start_cases(sharded, [("zipf", {"temperature": 0})] * len(CASES))
    graph, result = capture(lambda: sharded.decoder.forward(logits, slots))
    for run in (sharded, single):
        shards.start_cases(run, CASES)
    for seed in range(5):
        logits.copy_(shards.case_rows(CASES, seed))
        graph.replay()
        sharded.keep(result)
        single.step(logits, slots)
    del graph  # a group cannot be destroyed while a graph holds its collectives
    assert_same(sharded.steps, single.steps)


def test_the_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "examples/tensor_parallel.py", "--device=cpu"],
        cwd=(root := Path(__file__).parents[2]),
        env=os.environ | shards.LOOPBACK | {"PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("as in one process") == 4
