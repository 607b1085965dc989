"""What a plugin tells the operator."""

import logging


class Log:
    """Writes to the logger `name`, which must be one that the engine's own handlers show."""

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)
        self._said: set[str] = set()

    def info(self, message: str) -> None:
        self._logger.info("decoding-layers: %s", message)

    def once(self, message: str, detail: object = None) -> None:
        """Warn the first time. What differs between requests belongs in `detail`."""
        if message not in self._said:
            self._said.add(message)
            suffix = "" if detail is None else f" ({detail})"
            self._logger.warning("decoding-layers: %s%s", message, suffix)
