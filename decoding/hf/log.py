"""What an installed model tells its user."""

import logging
from typing import Any

from decoding.hf.patch import mark_of

_logger = logging.getLogger("decoding.hf")


def took_over(model: Any) -> None:
    _logger.info("decoding-layers: now the sampler of this %s", type(model).__name__)


def stock_path(model: Any, what: str) -> None:
    """Warn once for each model and cause."""
    mark = mark_of(model)
    if mark is not None and what not in mark.said:
        mark.said.add(what)
        _logger.warning(
            "decoding-layers: %s uses transformers' stock sampler, as ours cannot serve %s",
            type(model).__name__,
            what,
        )
