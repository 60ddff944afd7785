"""A pickler that sends by value the functions and classes that a worker could not import."""

import functools
import io
import marshal
import math
import sys
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ._packing import Packing

_IMMUTABLE_TYPE = 1 << 8

# For each class that has arrived by value: when its members left the process that defined it.
# For one that was defined here that is infinite, so that no copy of it ever overwrites it.
_dates: weakref.WeakKeyDictionary[type, float] = weakref.WeakKeyDictionary()

# While a worker loads a task's code: the classes that this has set back to an older state.
rewound: ContextVar[list[type]] = ContextVar("brokerd_rewound")

CACHED: type = type(functools.cache(int))


def include_main_script() -> None:
    """In a spawned child the main script has a name that a worker cannot import either."""
    if getattr(main := sys.modules.get("__mp_main__"), "__name__", None) == "__mp_main__":
        cloudpickle.register_pickle_by_value(main)


def is_importable(value: Any) -> bool:
    """Whether a function, a class or a module is sent by its name."""
    is_module = isinstance(value, ModuleType)
    home = value.__name__ if is_module else getattr(value, "__module__", None)
    if not isinstance(home, str) or home not in sys.modules:
        return False
    if any(f"{home}.".startswith(f"{it}.") for it in cloudpickle.list_registry_pickle_by_value()):
        return False
    # Classes that are written in C never go by value.
    if is_module or (isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE):
        return True
    found: object = sys.modules[home]
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value and home != "__main__"


def _reduce_code(code: CodeType) -> Any:
    """cloudpickle may leave out the file's name, without which a traceback shows no source."""
    try:
        return marshal.loads, (marshal.dumps(code),)
    except ValueError:
        return cloudpickle.Pickler.dispatch_table[CodeType](code)


def _reduce_cached(function: Any) -> Any:
    if is_importable(function):
        return function.__qualname__
    return _cache, (function.__wrapped__, function.cache_parameters())


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(member: Any) -> Any:
    """Before Python 3.12 it holds a lock."""
    return functools.cached_property, (member.func,), {"attrname": member.attrname}


_REDUCERS = {
    **cloudpickle.Pickler.dispatch_table,
    CodeType: _reduce_code,
    CACHED: _reduce_cached,
    functools.cached_property: _reduce_cached_property,
}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._reduce_function(value)
        if not issubclass(kind, type):
            return NotImplemented
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, args, state, _, _, fill = reduced
        date = min(_dates.setdefault(value, math.inf), time.monotonic())
        return make, args, (date, fill, state), None, None, _fill_class

    def _reduce_function(self, function: FunctionType) -> Any:
        try:
            return super().reducer_override(function)
        except Exception:
            if sys.version_info < (3, 14):
                raise
        return super().reducer_override(_with_annotations_as_text(function))


class Pickler(_Pickler):
    def __init__(self, packing: Packing, reducers: dict[type, Callable[[Any], Any]]) -> None:
        # The base class reads this once, as it is set up.
        self.dispatch_table = _REDUCERS | reducers
        super().__init__(packing, 5, buffer_callback=packing.add_pickle_buffer)


def dumps(value: object) -> bytes:
    """A pickle that has no buffers beside it."""
    with io.BytesIO() as file:
        _Pickler(file, 5).dump(value)
        return file.getvalue()


def _fill_class(kind: type, dated: tuple[float, Callable[[type, Any], object], Any]) -> None:
    """A process has one copy of a class. Older methods bring back their older globals, which
    only the task that they were sent with may see."""
    (date, fill, state), present = dated, _dates.get(kind, -math.inf)
    if date < present < math.inf and (classes := rewound.get(None)) is not None:
        classes.append(kind)
    elif date <= present:
        return
    fill(kind, state)
    _dates[kind] = date


def _with_annotations_as_text(function: FunctionType) -> FunctionType:
    """Since Python 3.14 they are evaluated when read, and may name what only type checkers know."""
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ["name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"]:
        setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        copy.__annotations__ = get_annotations(function, format=Format.STRING)
    return copy
