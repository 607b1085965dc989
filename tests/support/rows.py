"""Rows of logits to test with, all on the CPU.

Kernels are compiled once per dtype and per 2048 tokens of vocabulary, so tests share few sizes:
anything up to 2048, and the ones named here.
"""

import math
import os

import torch

SMALL, MEDIUM, LARGE, LARGE_PADDED, HUGE = 2003, 49152, 151669, 151936, 1 << 20
LONG = 1 << 17  # the max_seq_len of tests with long histories
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
KINDS = ("zipf", "sorted", "flat", "equal", "tied", "sparse")

TENTHS = torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log()
TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years. To reverse a "
    "list in Python, write `items[::-1]`. The capital of Australia is Canberra, and 3x + 5 = 20 "
    "gives x = 5. Whisk the flour, two eggs and a little milk until the batter is smooth."
)


def load_real_logits():
    """At least 64 bf16 rows: the tensor saved at DECODING_TEST_LOGITS, or fresh ones."""
    if path := os.environ.get("DECODING_TEST_LOGITS"):
        return torch.load(path)
    import transformers

    name = os.environ.get("DECODING_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(**inputs).logits[0].bfloat16()


def make_rows(kind, rows, vocab, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(rows, vocab, generator=generator)
    zipf = 12 - 1.3 * torch.arange(1, vocab + 1).log()
    match kind:
        case "zipf":
            logits = zipf[torch.randperm(vocab, generator=generator)] + noise / 2
        case "sorted":  # like a real tokenizer, with the likely tokens at the low ids
            logits = zipf + noise / 2
        case "flat":
            logits = noise / 4
        case "equal":
            logits = torch.full_like(noise, -3.5)
        case "tied":  # a handful of values, among them both 0.0 and -0.0
            logits = noise.round().clamp(max=2)
        case "sparse":
            logits = (2 * noise).masked_fill(
                torch.rand(vocab, generator=generator) > 0.1, -math.inf
            )
            logits[:, -1] = 1.0
    return logits.to(dtype)


def favouring(tokens, vocab):
    """One row per token, in which that token is the only one that can be drawn."""
    return torch.full((len(tokens), vocab), -math.inf).scatter(1, torch.tensor(tokens)[:, None], 0)


def four_steps():
    """`[4, 1, 9]`: at each step four consecutive ids have the probabilities .4, .3, .2 and .1."""
    logits = torch.full((4, 1, 9), -math.inf)
    for step, first in enumerate((4, 0, 2, 0)):
        logits[step, :, first : first + 4] = TENTHS
    return logits


def pack_bitmask(allowed):
    """The int32 `token_bitmask` of a bool `[B, V]` tensor."""
    bits = torch.nn.functional.pad(allowed.long(), (0, -allowed.shape[1] % 32))
    return (bits.view(len(allowed), -1, 32) << torch.arange(32)).sum(-1).to(torch.int32)
