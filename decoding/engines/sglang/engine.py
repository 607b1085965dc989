"""What the plugin uses of SGLang."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from decoding.engines.log import Log

Req = Any
"""SGLang's `Req`: one request, which is the same object from its arrival to its end."""

LOGGER = "sglang.decoding"
log = Log(LOGGER)


@dataclass(frozen=True)
class Engine:
    """The functions and settings of one scheduler process."""

    vocab_size: int
    refusal: Callable[[], str | None]
    """Why no request of this server can be served, if that is so."""
    is_watermarked: Callable[[Req], bool]
    stop_token_ids: Callable[[Req], list[int]]
    """The ids that `min_new_tokens` masks."""
    grammar_mask: Callable[[list[Any]], Any]
    """The `GrammarMask` for a batch's grammars in their present state."""
    check_nan: Callable[[Tensor], None]
    """Asserts or heals in place, if SGLang's environment variables ask for that."""
    to_device: Callable[[list[int]], Tensor]
    """Makes an int64 tensor without waiting for the device."""
    original_logprobs: bool
    """Whether log-probs are to ignore the temperature."""
    sampling_ranks: int
    """How many ranks sample the same batch."""
    always_syncs: bool
    """Whether those agree on the tokens after every step, and not only under a grammar."""
