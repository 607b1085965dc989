"""Diverts methods of marked models, and leaves the other instances of their classes as they were.

transformers looks its loops up on the model's class, so an attribute of the instance cannot
replace them. A model holds nothing but a `Mark`, which keeps it as easy to copy and pickle as it
was, and in no reference cycle.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

Handler = Callable[..., Any]
"""Takes the model, the method that it stands in for, and that method's arguments."""

_MARK = "_decoding_mark"
_marks: "weakref.WeakSet[Mark]" = weakref.WeakSet()
# Each wrapper, and what its class had under that name: None for a method that it inherited.
_replaced: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _wrap(cls: type, name: str) -> None:
    own = vars(cls).get(name)

    @functools.wraps(getattr(cls, name))
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Other libraries borrow methods for objects of their own classes.
        start = type(self) if isinstance(self, cls) else cls
        stock = (own or getattr(super(cls, start), name)).__get__(self)
        if getattr(mark_of(self), "cls", None) is not cls:
            return stock(*args, **kwargs)
        return _dispatch(self, name, stock, *args, **kwargs)

    _replaced[wrapper] = own
    setattr(cls, name, wrapper)


class Mark:
    """Sends a model's methods to `handlers`. Making one, also by unpickling, prepares the class."""

    handlers: Mapping[str, Handler]

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.said: set[str] = set()
        """What the log has been told about this model."""
        for name in self.handlers:
            if hasattr(cls, name) and vars(cls).get(name) not in _replaced:
                _wrap(cls, name)
        _marks.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cls,)


def mark_of(model: Any) -> Mark | None:
    mark: Mark | None = vars(model).get(_MARK)
    return mark


def _dispatch(model: Any, name: str, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    # No variable holds the mark, or a traceback would keep it alive, and so the class wrapped.
    if mark_of(model) is None:
        return stock(*args, **kwargs)
    return vars(model)[_MARK].handlers[name](model, stock, *args, **kwargs)


def add_mark(model: Any, mark: Mark) -> None:
    attributes = vars(model)
    attributes[_MARK] = mark
    # An attribute, such as FSDP or a model's repository sets, hides the class's method.
    for name in mark.handlers.keys() & attributes.keys():
        attributes[name] = functools.partial(_dispatch, model, name, attributes[name])


def remove_mark(model: Any) -> None:
    """Undo `add_mark`. A class is restored with its last mark, but for what others have wrapped."""
    attributes = vars(model)
    mark = attributes.pop(_MARK)
    cls, names = mark.cls, list(mark.handlers)
    del mark  # a shallow copy of the model may still hold it
    for name in names:
        if getattr(attributes.get(name), "func", None) is _dispatch:
            attributes[name] = attributes[name].args[2]
    if any(other.cls is cls for other in _marks):
        return
    for name in names:
        if (wrapper := vars(cls).get(name)) in _replaced:
            if _replaced[wrapper] is None:
                delattr(cls, name)
            else:
                setattr(cls, name, _replaced[wrapper])


def defining_class(cls: type, name: str) -> type:
    """The class whose code runs as `cls.name`, if our wrappers are left aside."""
    for base in cls.__mro__:
        attribute = vars(base).get(name)
        if attribute in _replaced:
            attribute = _replaced[attribute]
        if attribute is not None:
            return base
    raise AttributeError(f"{cls.__name__} has no {name}")
