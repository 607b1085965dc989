"""A real vLLM with the switch on, in this process."""

import contextlib
import gc
import logging
import os
from unittest import mock

import pytest
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 2  # that model's end id
SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "worker_cls": "tests.engines.vllm.worker.Worker",
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "max_model_len": 96,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 24,  # so that LONG is prefilled in chunks
    "enable_prefix_caching": False,
    "block_size": 32,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
}
PROCESSOR = "tests.engines.vllm.processor:Favourite"

CAPITAL = "The capital of France is"
COUNT = "1, 2, 3, 1, 2, 3, 1, 2,"
LONG = (
    "Once upon a time, in a small village by the sea, there lived an old man who mended nets and "
    "told long stories to the children of the village, and"
)


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 6, "logprobs": 3} | fields)


class Engine:
    def __init__(self, llm, log):
        self.llm, self.log = llm, log
        self.call("watch")

    def call(self, method, *args):
        return self.llm.collective_rpc(method, args=args)

    def ids(self, text):
        return self.llm.get_tokenizer().encode(text)

    def run(self, requests, sampler="ours"):
        """Serve pairs of a prompt and parameters together. `seen` has what our decoder did."""
        self.call("use_sampler", sampler)
        prompts, params = zip(*requests, strict=True)
        results = self.llm.generate(list(prompts), list(params), use_tqdm=False)
        self.seen_by_rank = self.call("take_seen")
        self.seen = self.seen_by_rank[0]
        return results

    def tokens(self, requests, sampler="ours"):
        return [list(result.outputs[0].token_ids) for result in self.run(requests, sampler)]

    def check_against_stock(self, requests):
        """Assert that both samplers give the same, and return our outputs."""
        expected = self.run(requests, "stock")
        assert not self.seen.get("drawn")
        results = self.run(requests)
        outputs = [result.outputs[0] for result in results]
        assert len(self.seen["drawn"]) >= sum(len(output.token_ids) for output in outputs)
        for result, stock in zip(results, expected, strict=True):
            ours, theirs = result.outputs[0], stock.outputs[0]
            assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
            check_logprobs(ours.logprobs, theirs.logprobs)
            check_logprobs(result.prompt_logprobs, stock.prompt_logprobs)
        return outputs

    def said(self, words):
        """How many of the plugin's log lines have these words."""
        return sum(words in line for line in self.log)


def check_logprobs(positions, expected):
    assert (positions is None) == (expected is None)
    for ours, stock in zip(positions or (), expected or (), strict=True):
        assert len(ours or ()) == len(stock or ())
        ours, stock = possible(ours), possible(stock)
        assert ours.keys() == stock.keys()
        for token, entry in stock.items():
            assert ours[token].rank == entry.rank
            assert ours[token].logprob == pytest.approx(entry.logprob, abs=1e-4)


def possible(position):
    """Tokens of probability 0 all tie, so either sampler may list any of them."""
    return {token: x for token, x in (position or {}).items() if x.logprob > -float("inf")}


@contextlib.contextmanager
def start(model=MODEL, **settings):
    lines, logger = [], logging.getLogger("vllm.decoding_layers")

    def note(record):
        lines.append(record.getMessage())
        return True

    logger.addFilter(note)  # a process's first engine configures logging, which drops handlers
    with mock.patch.dict(os.environ, DECODING_SAMPLER="1"):
        engine = Engine(LLM(model, **SETTINGS | settings), lines)
    try:
        yield engine
    finally:
        logger.removeFilter(note)
        engine.llm.llm_engine.engine_core.shutdown()
        del engine.llm
        gc.collect()
        cleanup_dist_env_and_memory()
