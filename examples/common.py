"""Choosing and loading a model by flag, for the examples that need one."""

import argparse
import inspect
from typing import Any

import torch

try:
    import transformers
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}. The examples need: pip install ".[examples]"') from None

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_flags(parser: argparse.ArgumentParser, default: str = DEFAULT_MODEL) -> None:
    """Add --model, --device and --dtype."""
    parser.add_argument("--model", default=default, help="a Hugging Face name or a local folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="default: bfloat16 on a GPU, float32 on the CPU",
    )


def load_model(name: str, device: str, dtype: str | None = None) -> tuple[Any, Any]:
    """Return a causal language model, ready for inference, and its tokenizer."""
    dtype = dtype or ("float32" if device == "cpu" else "bfloat16")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise SystemExit(f"Cannot use the device {device!r}: {error}") from None
    transformers.logging.disable_progress_bar()
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load the model {name!r}: {error}") from None
    return model.to(device).eval(), tokenizer


def cache_keyword(model: Any) -> str:
    """The name of the model's KV cache argument, which depends on the version of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """Tokenise a prompt: as a user's turn for a chat model, otherwise as text to continue."""
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    turn = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def end_ids(model: Any, tokenizer: Any) -> tuple[int, ...]:
    """The tokens with which the model ends its answer."""
    ids = model.generation_config.eos_token_id
    ids = tokenizer.eos_token_id if ids is None else ids
    return (ids,) if isinstance(ids, int) else tuple(ids or ())
