"""Records a real model's logits, each row with the text that came before it."""

from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXTS, _ROWS, _HISTORY = 8, 8, 1000


class Recording(NamedTuple):
    """A penalty's cost depends on this pairing: in real text, likely tokens have come before."""

    logits: Tensor  # [rows, vocabulary]
    history: Tensor | None = None  # [rows, tokens]


def record(name: str) -> Recording:
    """The last positions of some passages from Python's documentation."""
    try:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (ImportError, OSError) as error:
        raise ValueError(f"cannot record logits of {name!r}, so pass --logits: {error}") from None
    logits, histories = [], []
    for passage in sorted(topics.values(), key=len, reverse=True)[:_TEXTS]:
        words = " ".join(passage.split()[: 2 * _HISTORY])
        ids = torch.tensor(tokenizer.encode(words)[: _HISTORY + _ROWS - 1])
        with torch.no_grad():
            logits.append(model(ids[None], logits_to_keep=_ROWS).logits[0].bfloat16())
        histories.append(ids.unfold(0, _HISTORY, 1))
    return Recording(torch.cat(logits), torch.cat(histories))
