"""Memory layouts, declared once in Python and rendered as CUDA structs."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import torch

from decoding.kernels.protocol import PackedRequest
from decoding.result import Fault

STATE_UNIT, MAX_STATE_BYTES = 512, 1024
"""One warp loads a unit of a slot's state with one instruction. Most decoders need only one."""

_C_TYPES = {
    "P": "void*",
    "q": "long long",
    "Q": "unsigned long long",
    "i": "int",
    "I": "unsigned",
    "H": "unsigned short",
    "B": "unsigned char",
    "f": "float",
    "d": "double",
}
_CTYPES: dict[str, Any] = {
    "P": ctypes.c_void_p,
    "q": ctypes.c_int64,
    "Q": ctypes.c_uint64,
    "i": ctypes.c_int32,
    "I": ctypes.c_uint32,
    "B": ctypes.c_uint8,
    "f": ctypes.c_float,
}
CODES = {
    torch.int64: "q",
    torch.int32: "i",
    torch.int16: "H",
    torch.uint8: "B",
    torch.bool: "B",
    torch.float32: "f",
    torch.float64: "d",
}


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _code(dtype: torch.dtype, owner: str) -> str:
    if dtype not in CODES:
        raise TypeError(f"{owner} has the dtype {dtype}; use one of {list(CODES)}")
    return CODES[dtype]


class Struct:
    """A struct that the host fills in for a kernel, or that kernels send each other.

    A field is another `Struct`, or has a code of the `struct` module, such as "i" or "8q".
    """

    def __init__(
        self, name: str, base: "Struct | None" = None, /, **fields: "str | Struct"
    ) -> None:
        self.name = name
        inner = [kind for kind in (base, *fields.values()) if isinstance(kind, Struct)]
        self.needs: list[Struct] = [*(each for kind in inner for each in kind.needs), self]
        """The structs that a program must define for this one, in order."""
        self.bind = self._type(base, fields)
        """Returns an instance with these fields by name, and 0 in the others. They can be set."""
        last = getattr(self.bind, list(fields)[-1])
        # C++ would put a derived struct's first fields into padding that is not spelt out.
        if padding := -(last.offset + last.size) % 8:
            fields[f"{name}_padding"] = f"{padding}B"
            self.bind = self._type(base, fields)
        self.size = ctypes.sizeof(self.bind)
        members = " ".join(_declaration(field, kind) for field, kind in fields.items())
        self.source = (
            f"struct {name}{f' : {base.name}' if base else ''} {{ {members} }};\n"
            f"static_assert(sizeof({name}) == {self.size});\n"
        )

    def _type(self, base: "Struct | None", fields: Mapping[str, "str | Struct"]) -> Any:
        members = [(field, _ctype(kind)) for field, kind in fields.items()]
        # With no instance dictionary, a misspelt field is an error.
        attributes = {"_fields_": members, "__slots__": ()}
        return type(self.name, (base.bind if base else ctypes.Structure,), attributes)


def _ctype(kind: str | Struct) -> Any:
    if isinstance(kind, Struct):
        return kind.bind
    return _CTYPES[kind[-1]] * int(kind[:-1]) if kind[:-1] else _CTYPES[kind]


def _declaration(field: str, kind: str | Struct) -> str:
    if isinstance(kind, Struct):
        return f"{kind.name} {field};"
    return f"{_C_TYPES[kind[-1]]} {field}{f'[{kind[:-1]}]' if kind[:-1] else ''};"


class Section:
    """One layer's part of a slot: scalars in the slot's state, and arrays in its tables."""

    def __init__(
        self,
        name: str,
        fields: Mapping[str, torch.dtype],
        tables: Mapping[str, tuple[torch.dtype, int]],
        state_start: int,
        table_start: int,
    ) -> None:
        self.name = name
        self.fields: dict[str, tuple[torch.dtype, int]] = {}  # dtype and offset
        self.tables: dict[str, tuple[torch.dtype, int, int]] = {}  # dtype, offset and length
        self.alignment = max((dtype.itemsize for dtype in fields.values()), default=1)
        offset = self._start = _round_up(state_start, self.alignment)
        for field, dtype in fields.items():
            offset = _round_up(offset, dtype.itemsize)
            self.fields[field] = dtype, offset
            offset += dtype.itemsize
        self.state_end = _round_up(offset, self.alignment)
        codes = "".join(_code(dtype, f"{name}.{field}") for field, dtype in fields.items())
        self._packer = struct.Struct(codes)
        self.table_end = table_start
        for table, (dtype, length) in tables.items():
            _code(dtype, f"{name}.{table}")
            self.tables[table] = dtype, self.table_end, length
            self.table_end += _round_up(length * dtype.itemsize, 16)
        self.size = self.state_end - state_start + self.table_end - table_start

    def setter(self, field: str) -> Callable[[bytearray, float], None]:
        """What changes one field of a packed state."""
        dtype, offset = self.fields[field]
        pack_into = struct.Struct(CODES[dtype]).pack_into
        return lambda state, value: pack_into(state, offset, value)

    def pack(self, values: Mapping[str, Any], request: PackedRequest) -> None:
        """Add values to a request. Fields left out are 0; a table is filled from its start."""
        self._packer.pack_into(request.state, self._start, *[values.get(f, 0) for f in self.fields])
        for name in values:
            if name in self.fields:
                continue
            if name not in self.tables:
                raise ValueError(f"{self.name} has no field or table {name!r}")
            dtype, offset, length = self.tables[name]
            try:
                items = array(CODES[dtype], values[name])
            except (OverflowError, TypeError) as error:
                raise ValueError(f"{self.name}.{name} must hold {dtype} values: {error}") from None
            if len(items) > length:
                raise ValueError(f"{self.name}.{name} holds {length} values, not {len(items)}")
            items.frombytes(bytes(-len(items) * dtype.itemsize % 4))
            if items:
                request.tables.append((offset, items))


class Layout:
    """The sections of all the layers that share some slots."""

    def __init__(self) -> None:
        self.sections: dict[str, Section] = {}
        self._state_end = self.table_bytes = 0

    @property
    def state_bytes(self) -> int:
        return _round_up(self._state_end, 16)

    @property
    def state_stride(self) -> int:
        """The distance between the states of two slots."""
        return _round_up(self._state_end, STATE_UNIT)

    @property
    def table_starts(self) -> list[int]:
        """The byte at which the tables of each layer start, by its bit, and then where all end."""
        return [section.table_end for section in self.sections.values()]  # the core comes first

    def add(
        self,
        name: str,
        fields: Mapping[str, torch.dtype],
        tables: Mapping[str, tuple[torch.dtype, int]],
    ) -> Section:
        if name in self.sections:
            raise ValueError(f"two layers are named {name!r}; give their classes different names")
        section = Section(name, fields, tables, self._state_end, self.table_bytes)
        if section.state_end > MAX_STATE_BYTES:
            raise ValueError(
                f"the fields of {name!r} bring a slot's state to {section.state_end} bytes, and "
                f"{MAX_STATE_BYTES} fit; declare some of them as tables"
            )
        self.sections[name] = section
        self._state_end, self.table_bytes = section.state_end, section.table_end
        return section

    def source(self) -> str:
        """The structs `State` and `Tables`, with a member for each section that has any."""
        state, tables = [], []
        for name, section in self.sections.items():
            fields = [f"{_C_TYPES[CODES[t]]} {f};" for f, (t, _) in section.fields.items()]
            arrays = [
                f"alignas(16) {_C_TYPES[CODES[t]]} {table}[{length}];"
                for table, (t, _, length) in section.tables.items()
            ]
            if fields:
                state.append(f"  struct {{ {' '.join(fields)} }} {name};\n")
            if arrays:
                tables.append(f"  struct {{ {' '.join(arrays)} }} {name};\n")
        faults = (f"k{each.name.title().replace('_', '')} = {each.value}" for each in Fault)
        return (
            f"enum Fault {{ {', '.join(faults)} }};\n"
            f"struct alignas(16) State {{\n{''.join(state)}}};\n"
            f"struct Tables {{\n{''.join(tables)}}};\n"
            f"static_assert(sizeof(State) == {self.state_bytes});\n"
            f"static_assert(sizeof(Tables) == {self.table_bytes});\n"
        )
