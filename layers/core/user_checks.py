"""Refuses the mistakes in a user's layer that would otherwise be silent or cryptic."""

import inspect
import operator
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from decoding.kernels.protocol import Stage
from decoding.params import FLOAT32_MAX

if TYPE_CHECKING:
    from decoding.layers.base import BaseSamplingLayer, Values

_KEYWORDS = re.compile(
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|char16_t|char32_t"
    "|class|compl|const|const_cast|constexpr|continue|decltype|default|delete|do|double"
    "|dynamic_cast|else|enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int|long"
    "|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|protected|public"
    "|register|reinterpret_cast|return|short|signed|sizeof|static|static_assert|static_cast|struct"
    "|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|union|unsigned|using"
    "|virtual|void|volatile|wchar_t|while|xor|xor_eq"
)
_RANGES = {
    torch.bool: (0, 1),
    torch.uint8: (0, 255),
    torch.int32: (-(2**31), 2**31 - 1),
    torch.int64: (-(2**63), 2**63 - 1),
}
_DTYPES = (*_RANGES, torch.float32, torch.float64)
_INSTEAD = {
    "setup": "pack and reset",
    "append": "observe",
    "rewind": "observe",
    "release": "reset, which runs when the slot is used again",
}
_INIT = "a layer's __init__ must take *args and **kwargs, and pass both to super().__init__"


def _check_declarations(layer: "BaseSamplingLayer") -> None:
    name, tables = type(layer).__name__, layer.tables() if callable(layer.tables) else None
    if not isinstance(tables, Mapping):
        raise TypeError(f"{name}.tables must be a method that returns {{name: (dtype, length)}}")
    if not isinstance(layer.fields, Mapping):
        raise TypeError(f"{name}.fields must be a dict {{name: dtype}}")
    dtypes = dict(layer.fields)
    for table, shape in tables.items():
        if table in dtypes:
            raise ValueError(f"{name} has both a field and a table named {table!r}")
        match shape:
            case (dtype, int(length)) if length > 0:
                dtypes[table] = dtype
            case _:
                raise ValueError(f"{name}'s table {table!r} must be (dtype, length > 0): {shape}")
    for member, dtype in dtypes.items():
        if not re.fullmatch("[a-z][A-Za-z0-9_]*", str(member)) or _KEYWORDS.fullmatch(member):
            raise ValueError(
                f"{name} has a field or table {member!r}; each needs a C identifier that starts "
                "with a lower-case letter and is no C++ keyword"
            )
        if dtype not in _DTYPES:
            raise TypeError(f"{name}.{member} has the dtype {dtype}; use one of {_DTYPES}")


def refuse_derived(cls: type["BaseSamplingLayer"]) -> None:
    """Refuse a user's subclass of a built-in layer."""
    built_in = next((base for base in cls.__mro__ if vars(base).get("_device_header")), cls)
    if built_in is not cls:
        raise TypeError(
            f"{cls.__name__} derives from the built-in {built_in.__name__}, whose kernels would "
            "ignore its methods; derive it from BaseSamplingLayer"
        )


def check_class(layer: "BaseSamplingLayer") -> None:
    """Check a user's layer that is about to take its place in the slots."""
    cls, name = type(layer), type(layer).__name__
    if cls.stage is not Stage.EDIT and (cls.cuda_file or cls.stage is not Stage.EARLY_FILTER):
        raise ValueError(
            f"{name}.stage is {cls.stage!r}; it must be Stage.EDIT, or Stage.EARLY_FILTER for a "
            "layer without a cuda_file"
        )
    if cls.cuda_file and not layer._defines("edit"):
        raise TypeError(f"{name} has a cuda_file, and also needs `edit` in torch for other devices")
    if not layer._alone:
        for method, instead in _INSTEAD.items():
            if layer._defines(method):
                raise TypeError(
                    f"{name} overrides {method}, which a decoder never calls on its layers; "
                    f"define {instead}"
                )
        if cls.cuda_file and layer._defines("forward"):
            raise TypeError(f"{name} overrides forward, which a fused step never calls")
    _check_declarations(layer)


def check_factory(factory: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Refuse an entry of a decoder's `layers` that it cannot call with these arguments."""
    if not callable(factory):
        raise TypeError(
            f"layers must hold classes, not an instance of {type(factory).__name__}; to give a "
            "layer arguments, use functools.partial"
        )
    cls = getattr(factory, "func", factory)
    if isinstance(cls, type) and not hasattr(cls, "_lineup"):
        raise TypeError(f"the layer {cls.__name__} must derive from BaseSamplingLayer")
    try:
        inspect.signature(factory).bind(*arguments, _slots=None)
    except TypeError as error:
        raise TypeError(
            f"{_name_of(factory)} cannot be built by a decoder ({error}): {_INIT}"
        ) from None


def not_joined(factory: Callable[..., Any]) -> TypeError:
    return TypeError(f"{_name_of(factory)} has not joined the decoder: {_INIT}")


def _name_of(factory: Callable[..., Any]) -> str:
    cls = getattr(factory, "func", factory)
    return getattr(cls, "__name__", repr(cls))


def _check_field(owner: str, value: Any, dtype: torch.dtype) -> None:
    if dtype in _RANGES:
        low, high = _RANGES[dtype]
        if not (hasattr(value, "__index__") and low <= operator.index(value) <= high):
            raise ValueError(f"{owner} needs an integer from {low} to {high}, not {value!r}")
    elif not hasattr(value, "__float__") or (
        dtype is torch.float32 and FLOAT32_MAX < abs(value) < torch.inf
    ):
        raise ValueError(f"{owner} needs a number that fits {dtype}, not {value!r}")


def check_values(layer: "BaseSamplingLayer", values: Any) -> "Values":
    """What the layer's `pack` has returned, or an error that names the field which does not fit."""
    name, fields = layer.__class__.__name__, layer.fields
    if values is None:
        return None
    if not isinstance(values, Mapping):
        raise TypeError(f"{name}.pack must return a dict or None, not {type(values).__name__}")
    plain = {key: x.tolist() if hasattr(x, "tolist") else x for key, x in values.items()}
    for field in plain.keys() & fields.keys():
        _check_field(f"{name}.{field}", plain[field], fields[field])
    return plain


def edit_in_place(method: Callable[[Tensor, Tensor], Any], logits: Tensor, slots: Tensor) -> None:
    """Call a layer's method, and refuse new logits as its result, which nobody would read."""
    result = method(logits, slots)
    memory = logits.untyped_storage().data_ptr()
    if isinstance(result, Tensor) and result.untyped_storage().data_ptr() != memory:
        name = getattr(method, "__qualname__", method)
        raise TypeError(f"{name} returned new logits; change them in place")
