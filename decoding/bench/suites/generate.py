"""The `generate` suite: tokens per second of `decoding.hf.generate`, against stock `generate`."""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from decoding import hf
from decoding.bench.cases import Bench, Case
from decoding.bench.report import Figure
from decoding.bench.timing import synchronize

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 32, 7
SETTINGS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


def _model(bench: Bench, name: str | None) -> Any:
    """A named model, or a random Llama of four layers with the run's vocabulary."""
    import transformers

    cls = transformers.AutoModelForCausalLM
    if name:
        return cls.from_pretrained(name, dtype=bench.dtype).to(bench.device)
    config = transformers.LlamaConfig(
        vocab_size=bench.vocab,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    with bench.device:
        return cls.from_config(config, dtype=bench.dtype).eval()


def _compare(model: Any, batch: int) -> Figure:
    """Whole calls, prefill included. The two take turns, so that drift hits both alike."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, model.config.vocab_size, (batch, PROMPT_TOKENS), generator=generator)
    ids = ids.to(model.device)
    call = functools.partial(
        model.generate,
        ids,
        attention_mask=torch.ones_like(ids),
        pad_token_id=0,
        do_sample=True,
        max_new_tokens=NEW_TOKENS,
        **SETTINGS,
    )

    def speed(custom: Any) -> float:
        synchronize(model.device)
        start = time.perf_counter()
        steps: int = call(custom_generate=custom).shape[1] - PROMPT_TOKENS
        synchronize(model.device)
        return batch * steps / (time.perf_counter() - start)

    rounds = [(speed(hf.generate), speed(None)) for _ in range(1 + ROUNDS)][1:]
    ours, stock = (statistics.median(column) for column in zip(*rounds, strict=True))
    return Figure(value=ours, unit="tokens/s", reference=stock, against="stock generate")


def generate(bench: Bench, name: str | None = None) -> Iterator[Case]:
    """Top-k, top-p and a repetition penalty at B=1 and 64, with a named or a random model."""
    model = functools.cache(functools.partial(_model, bench, name))

    def measure(batch: int) -> Figure:
        return _compare(model(), batch)

    for batch in sorted({1, min(64, max(bench.batches))}):
        yield Case(f"generate: {name or 'random Llama'}", functools.partial(measure, batch), batch)
