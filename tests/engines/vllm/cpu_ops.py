"""Torch in place of the compiled CPU operators, which vLLM's CUDA wheel does not have.

The scheduler, the model runner and the stock sampler stay vLLM's own: Triton's interpreter runs
their kernels.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.v1.sample.ops import topk_topp_sampler


def write_cache(keys, values, key_cache, value_cache, slot_mapping, *args, **kwargs):
    """A cache is `[blocks, heads, block_size, head_size]`; a slot of -1 is padding."""
    block_size = key_cache.shape[2]
    (tokens,) = torch.where(slot_mapping >= 0)
    slots = slot_mapping[tokens]
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[slots // block_size, :, slots % block_size] = new[tokens]


def read_cache(cache, blocks, length):
    positions = torch.arange(length)
    block_size = cache.shape[2]
    return cache[blocks[positions // block_size].long(), :, positions % block_size].transpose(0, 1)


def attention(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **kwargs
):
    bounds = query_start_loc.tolist()
    for start, end, length, blocks in zip(
        bounds, bounds[1:], seq_lens.tolist(), block_table, strict=False
    ):
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        output[start:end] = scaled_dot_product_attention(
            query[start:end].transpose(0, 1),
            read_cache(key_cache, blocks, length),
            read_cache(value_cache, blocks, length),
            visible,
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **kwargs: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attention
    # The interpreter cannot run that kernel, and vLLM has the same filters in torch.
    topk_topp_sampler.HAS_TRITON = False
