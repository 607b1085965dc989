"""What the tests of CUDA graphs and streams share."""

import gc

import pytest
import torch

# Between them, these requests use every layer.
BUSY_REQUESTS = [
    {"temperature": 0},
    {"temperature": 1.3, "logprobs": 0},
    {"top_k": 50, "repetition_penalty": 1.2, "logprobs": 5},
    {"top_k": 2000, "top_p": 0.9, "logprobs": 5, "logprobs_mode": "sampled"},
    {"top_p": 0.9, "top_p_decay": 0.95, "frequency_penalty": 0.3},
    {"top_p": 0.3, "top_p_mode": "clipped", "logprobs": 2, "logprobs_mode": "processed"},
    {"min_p": 0.05, "logit_bias": {7: 3.0}},
    {"end_ids": [0], "min_tokens": 6, "max_tokens": 9},
]


def capture(step):
    """Record `step()` in a CUDA graph, and return the graph and what `step` returned."""
    gc.collect()  # destroying an earlier test's graph would break the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


def free_gpu_memory():
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


def require_gpu_memory(gibibytes):
    free_gpu_memory()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")
