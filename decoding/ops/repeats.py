"""Eager calls that are laid out like an earlier one, and so need no checks and little set-up."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from decoding.kernels.backends import operators_for
from decoding.kernels.operators import Column, Columns, Repeat
from decoding.ops.inputs import INT64_MAX
from decoding.ops.registry import is_plain

_MAX_KNOWN = 1024
_CONSTANTS = {bool, float, int, str, type(None)}
_COUNTERS = Column.SEED, Column.POSITION  # these change from call to call, even as numbers

_known: dict[object, tuple[Repeat, list[Any]]] = {}
"""With the shape and dtype of each result; or the result itself, if it is empty."""


class Call:
    """One call of an operator, with its per-row parameters as they were given, and its options."""

    __slots__ = "_cells", "_key", "_logits", "_unseeded"

    def __init__(
        self,
        logits: Tensor,
        columns: Sequence[Column],
        given: Sequence[Any],
        options: Sequence[Any],
    ) -> None:
        self._logits, self._unseeded = logits, False
        self._key: object = None
        self._cells: list[tuple[int, int]] = []
        if not (is_plain(logits) and _CONSTANTS.issuperset(kinds := tuple(map(type, options)))):
            return
        device = logits.device
        key: list[object] = [
            operators_for(device),
            logits.shape,
            logits.stride(),
            logits.dtype,
            kinds,
            options,
        ]
        for column, value in zip(columns, given, strict=True):
            if (kind := type(value)) is Tensor and not value.requires_grad:
                key += value.shape, value.stride(), value.dtype, value.device == device
                self._cells.append((column, value.data_ptr()))
            elif kind is int and column in _COUNTERS and 0 <= value <= INT64_MAX:
                key.append(None)
                self._cells.append((column, value))
            elif kind in _CONSTANTS:
                key += kind, value
                self._unseeded |= value is None
            else:
                return
        self._key = tuple(key)

    def repeat(self) -> list[Tensor] | None:
        """The call's results, if one like it has been made."""
        if self._key is None or not (known := _known.get(self._key)):
            return None
        logits = self._logits
        out = [logits.new_empty(x[0], dtype=x[1]) if type(x) is tuple else x for x in known[1]]
        known[0](logits, self._cells, out, self._unseeded)
        return out

    def remember(self, repeat: Repeat | None, columns: Columns, out: Sequence[Tensor]) -> None:
        """Note a call that has been made, unless its checks had to convert a tensor."""
        if not (repeat and self._key and self._logits.stride(1) == 1):
            return
        used = [(columns[Column(column)], cell) for column, cell in self._cells]
        if all(x.data_ptr() == cell for x, cell in used if isinstance(x, Tensor)):
            if len(_known) == _MAX_KNOWN:
                _known.clear()
            _known[self._key] = repeat, [(tuple(x.shape), x.dtype) if x.numel() else x for x in out]
