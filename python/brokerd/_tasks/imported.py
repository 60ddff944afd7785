"""The globals of the program's own modules, which a worker imports and the program may rebind."""

import contextlib
import dis
import functools
import importlib
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .. import _by_value
from .._libraries import is_library
from .._native import Watch
from . import changes

# A module's name, and that of one of its globals.
Variable = tuple[str, str]

# The first value that each was seen to have. `_REBOUND` once it has had another.
_first: dict[Variable, object] = {}
_REBOUND = object()


def rebound(function: object) -> tuple[dict[Variable, object], Watch]:
    """The new values of those that `function` reads, and a watch for further changes."""
    scopes = {it: vars(sys.modules[it[0]]) for it in _read_by(function)}
    entries = [(scope, name) for (_, name), scope in scopes.items()]
    watch = Watch(
        entries=entries, attributes=[], contents=[], lengths=[], buffers=[], directory=False
    )
    values = {}
    for variable, scope in scopes.items():
        value = scope.get(variable[1])
        if _first.setdefault(variable, value) is not value:
            _first[variable] = _REBOUND
            # For such as a lock or a connection, the worker keeps its own.
            with contextlib.suppress(Exception):
                _by_value.dumps(value)
                values[variable] = value
    return values, watch.joined(changes.watch(tuple(values.values()))) if values else watch


def note_values(function: object) -> None:
    for module, name in _read_by(function):
        _first.setdefault((module, name), vars(sys.modules[module]).get(name))


def assign(values: dict[Variable, object]) -> None:
    """In a worker. The tasks that it submits in turn take these along."""
    for (module, name), value in values.items():
        vars(importlib.import_module(module))[name] = value
        _first[module, name] = _REBOUND


def _read_by(root: object) -> set[Variable]:
    """Not those that the code also assigns: they are caches, which each process fills itself."""
    read: set[Variable] = set()
    assigned: set[Variable] = set()
    due: list[tuple[Any, frozenset[str]]] = [(root, frozenset())]
    seen: dict[object, object] = {}
    while due:
        # With the attributes that the function which led here names.
        value, attributes = due.pop()
        kind = type(value)
        key = (id(value), attributes) if kind is ModuleType else id(value)
        if key in seen:
            continue
        seen[key], found = value, []
        if kind is ModuleType and _is_own(value.__name__):
            names = attributes & vars(value).keys()
            read.update((value.__name__, name) for name in names)
            found = [vars(value).get(name) for name in names]
        elif kind is FunctionType:
            scope, home = value.__globals__, value.__globals__.get("__name__")
            is_own = _is_own(home) and vars(sys.modules[home]) is scope
            if is_own or not _by_value.is_importable(value):
                loads, stores, attributes = _names_in(value.__code__)
                if is_own:
                    read.update((home, name) for name in loads & scope.keys())
                    assigned.update((home, name) for name in stores)
                found = [*map(scope.get, loads), *enclosed_by(value)]
        else:
            found = code_behind(value)
        due += [(it, attributes) for it in found]
    return read - assigned


def enclosed_by(function: FunctionType) -> list[object]:
    """The values in its closure. A cell that is still empty has none."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def code_behind(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, changes.Carrier):
        return [vars(value).get("_function")]
    if issubclass(kind, (MethodType, staticmethod, classmethod)):
        return [value.__func__, getattr(value, "__self__", None)]
    if kind is property:
        return [value.fget]
    if kind is functools.partial:
        return [value.func]
    if not issubclass(kind, type):
        return [kind]
    is_searched = _is_own(value.__module__) or not _by_value.is_importable(value)
    return [*vars(value).values(), *value.__bases__] if is_searched else []


def _is_own(name: Any) -> bool:
    """Whether a module that workers import is the program's, and no installed library."""
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and not is_library(file)


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], ...]:
    """The globals that it reads, those that it assigns, and all the names that it has."""
    instructions = list(dis.get_instructions(code))
    loads, stores = (
        {it.argval for it in instructions if it.opname == name}
        for name in ["LOAD_GLOBAL", "STORE_GLOBAL"]
    )
    inner = [_names_in(it) for it in code.co_consts if isinstance(it, CodeType)]
    return tuple(
        frozenset().union(*it) for it in zip((loads, stores, code.co_names), *inner, strict=True)
    )
