"""Tiny random models, and comparisons of `decoding.hf.generate` with stock `generate`."""

import contextlib
import functools
import os
import string
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer, hf

transformers = pytest.importorskip("transformers")

VOCAB, PAD, END = 61, 0, 1
PROMPTS = [[5, 9, 33, 7, 21], [PAD, PAD, 40, 2, 17], [PAD, PAD, PAD, PAD, 12]]
TEXTS = ["The capital of France is", "Once upon a time, in a small village by the sea,", "1, 2,"]
REAL_MODELS = ["distilbert/distilgpt2", "EleutherAI/pythia-14m"]
if os.environ.get("DECODING_TEST_MODEL"):
    REAL_MODELS = [os.environ["DECODING_TEST_MODEL"]]


def new_model(family, backend):
    ids = {"vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2}
    cls = transformers.AutoModelForCausalLM
    if family == "gpt2":
        config = transformers.GPT2Config(
            n_embd=16, n_layer=1, n_head=2, initializer_range=0.4, **ids
        )
    elif family == "llama":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            num_hidden_layers=1, initializer_range=0.4, **sizes, **ids
        )
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{side}_{k}": n for k, n in sizes.items() for side in ("encoder", "decoder")}
        config = transformers.BartConfig(
            d_model=16, init_std=0.4, forced_eos_token_id=None, **sizes, **ids
        )
        cls = transformers.AutoModelForSeq2SeqLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return cls.from_config(config).eval().to(backend.device)


tiny_model = functools.cache(new_model)  # one per back end, because a model keeps its decoder


@contextlib.contextmanager
def installed(model):
    hf.install(model)
    try:
        yield model
    finally:
        hf.uninstall(model)


@contextlib.contextmanager
def steps():
    """A list that gains an entry with each step of any decoder."""
    taken, forward = [], DynamicDecodeLayer.forward

    def counted(self, *args, **kwargs):
        taken.append(self)
        return forward(self, *args, **kwargs)

    with mock.patch.object(DynamicDecodeLayer, "forward", counted):
        yield taken


def said(caplog):
    """The warnings of the integration's logger."""
    return [r.message for r in caplog.records if r.name == "decoding.hf" and r.levelname != "INFO"]


@functools.cache
def tiny_tokenizer():
    """A character for each of the tiny models' ids."""
    import tokenizers

    pieces = ["<pad>", "<end>", "<start>", *string.ascii_letters, *" .,:!?"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "bos_token": "<start>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


@functools.cache
def real_model(name, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(device), tokenizer


class Generator:
    """A model and a batch; `stock` and `ours` take the arguments of `generate`."""

    def __init__(self, backend, family="llama", prompts=PROMPTS):
        self.backend, self.model = backend, tiny_model(family, backend)
        ids = backend.tensor(prompts)
        self.defaults = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
        self.defaults["max_new_tokens"] = 10
        self.width = ids.shape[1]

    @classmethod
    def real(cls, backend, name):
        self = cls(backend)
        self.model, self.tokenizer = real_model(name, backend.device)
        self.defaults |= self.tokenizer(TEXTS, return_tensors="pt", padding=True).to(backend.device)
        self.defaults["pad_token_id"] = self.tokenizer.pad_token_id
        return self

    def stock(self, **arguments):
        given = self.defaults | arguments
        return self.model.generate(**{name: x for name, x in given.items() if x is not None})

    def ours(self, **arguments):
        context = contextlib.nullcontext()
        if self.backend.kind == "emulated":
            from tests.emulator import emulated

            context = emulated()
        with context:
            return self.stock(custom_generate=hf.generate, **arguments)

    def installed(self, **arguments):
        with installed(self.model):
            return self.stock(**arguments)

    def new(self, **arguments):
        """Our generated tokens, as lists."""
        return self.ours(**arguments)[:, self.width :].tolist()

    def assert_same(self, **arguments):
        expected = self.stock(**arguments)
        assert self.ours(**arguments).tolist() == expected.tolist()
        return expected
