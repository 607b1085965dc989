"""What the host knows of the slots without reading the device."""

import itertools
from collections.abc import Callable
from typing import Any

from decoding.kernels.layout import CODES, Layout


class Seen:
    """The fields of the requests in use, as they were packed. Only parameters stay true here.

    The torch back end keeps it, to leave out work that no request needs. Where nothing is known,
    the answers allow for any request: on other back ends, and for a graph, which serves later ones.
    """

    def __init__(self, layout: Layout, slots: int) -> None:
        self.knows: Callable[[], bool] = lambda: False
        self._sections, self._stride = layout.sections, layout.state_stride
        self._states, self._live = bytearray(slots * self._stride), bytearray(slots)
        self._values: dict[tuple[str, str], set[Any]] = {}

    def state(self, slot: int) -> bytearray:
        return self._states[slot * self._stride : (slot + 1) * self._stride]

    def note(self, slot: int, state: bytearray | None) -> None:
        """A slot gets a request with this state, or none."""
        self._values.clear()
        self._live[slot] = state is not None
        if state is not None:
            self._states[slot * self._stride : slot * self._stride + len(state)] = state

    def values(self, section: str, field: str) -> set[Any] | None:
        """A field's distinct values, or None if it may have any. It is 0 without its layer."""
        if not self.knows():
            return None
        if (found := self._values.get((section, field))) is None:
            dtype, offset = self._sections[section].fields[field]
            cells = memoryview(self._states).cast(CODES[dtype])  # type: ignore[call-overload]
            column = cells[offset // dtype.itemsize :: self._stride // dtype.itemsize]
            found = self._values[section, field] = set(itertools.compress(column, self._live))
        return found

    def any(self, section: str, field: str, test: Callable[[Any], bool] = bool) -> bool:
        """Whether some request's field may pass the test."""
        values = self.values(section, field)
        return values is None or any(map(test, values))

    def most(self, section: str, field: str, limit: int) -> int:
        """A bound on a field that is never above `limit`."""
        values = self.values(section, field)
        return limit if values is None else max(values, default=0)
