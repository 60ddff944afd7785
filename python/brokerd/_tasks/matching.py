"""Whether a value has the type that an annotation names.

typeguard is the judge, but takes a microsecond for each item of a collection. So the usual
annotations are first tried here, on all the items at once.
"""

import collections
import functools
import itertools
import numbers
import operator
import sys
import typing
from collections import abc
from contextvars import ContextVar
from types import NoneType, UnionType
from typing import Any

_NUMBERS: dict[type, type] = {int: numbers.Integral, float: numbers.Real, complex: numbers.Complex}

_ROWS = (list, tuple, set, frozenset, collections.deque)
_ANY_ROW = (*_ROWS, abc.Collection, abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet)
_TABLES = (dict, collections.OrderedDict, collections.defaultdict)
_ANY_TABLE = (*_TABLES, abc.Mapping, abc.MutableMapping)

# typeguard's plugins are global, and ours must not change the program's own use of it.
_is_ours = ContextVar("brokerd_is_checking", default=False)


def flaw(value: object, hint: object) -> str | None:
    """What is wrong with `value`, as the end of a sentence."""
    if hint is Any or type(value) is hint or _surely_match([value], hint):
        return None
    typeguard, token = _typeguard(), _is_ours.set(True)
    every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
    try:
        typeguard.check_type(value, hint, collection_check_strategy=every_item)
    except typeguard.TypeCheckError as error:
        detail = f": {error}" if isinstance(value, list | tuple | dict | set | frozenset) else ""
        return f"must be {_name_of(hint)}, not {_type_of(value)}{detail}"
    finally:
        _is_ours.reset(token)
    return None


def _passes_for(kind: type, wanted: type) -> bool:
    """Whether `kind` will do although it is no subclass of `wanted`."""
    if wanted in (int, float, complex, bool):
        is_numpys_bool = kind is getattr(sys.modules.get("numpy"), "bool_", None)
        return is_numpys_bool or (wanted is not bool and issubclass(kind, _NUMBERS[wanted]))
    # A notebook's cell that runs again defines its classes again.
    name = wanted.__module__, wanted.__qualname__
    return any(it is not wanted and (it.__module__, it.__qualname__) == name for it in kind.__mro__)


def _surely_match(values: abc.Collection[Any], hint: object) -> bool:
    """False if some do not, or if it takes typeguard to tell."""
    if hint is Any:
        return True
    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    kinds = set(map(type, values))
    for kind in kinds:
        if not any(_is_instance_enough(kind, option) for option in options):
            group = values if len(kinds) == 1 else [it for it in values if type(it) is kind]
            forms = ((typing.get_origin(it), typing.get_args(it)) for it in options)
            if not any(_items_surely_match(group, kind, *form) for form in forms):
                return False
    return True


def _is_instance_enough(kind: type, hint: object) -> bool:
    # A named tuple's fields have types too.
    if not isinstance(hint, type) or (hint is not tuple and issubclass(hint, tuple)):
        return False
    return hint in kind.__mro__ or _passes_for(kind, hint)


def _items_surely_match(
    containers: abc.Collection[Any], kind: type, origin: Any, args: tuple[Any, ...]
) -> bool:
    if kind is origin is tuple and args[1:] != (...,):
        return set(map(len, containers)) == {len(args)} and all(
            _surely_match(list(map(operator.itemgetter(column), containers)), hint)
            for column, hint in enumerate(args)
        )
    if kind in _ROWS and origin in _ANY_ROW and issubclass(kind, origin) and args:
        return _surely_match(_joined(containers), args[0])
    if kind in _TABLES and origin in _ANY_TABLE and issubclass(kind, origin) and len(args) == 2:
        values = _joined(list(map(dict.values, containers)))
        return _surely_match(_joined(containers), args[0]) and _surely_match(values, args[1])
    return False


def _joined(containers: abc.Collection[abc.Collection[Any]]) -> abc.Collection[Any]:
    if len(containers) == 1:
        return next(iter(containers))
    return list(itertools.chain.from_iterable(containers))


@functools.cache
def _typeguard() -> Any:
    """It is slow to import, and most programs never need it."""
    import typeguard

    def find_checker(origin: Any, args: tuple[Any, ...], extras: tuple[Any, ...]) -> Any:
        if not _is_ours.get() or not isinstance(origin, type):
            return None
        return functools.partial(check, extras)

    def check(extras: tuple[Any, ...], value: Any, origin: type, args: Any, memo: Any) -> None:
        kind = type(value)
        if origin is type and args and isinstance(value, type) and isinstance(args[0], type):
            if _passes_for(value, args[0]):
                return
        elif _passes_for(kind, origin) or _items_surely_match([value], kind, origin, args):
            return
        token = _is_ours.set(False)
        try:
            found = (find(origin, args, extras) for find in typeguard.checker_lookup_functions)
            usual = next(filter(None, found), None)
        finally:
            _is_ours.reset(token)
        if usual is not None:
            usual(value, origin, args, memo)
        elif origin is not Any and not isinstance(value, origin):
            raise typeguard.TypeCheckError(f"is not an instance of {_name_of(origin)}")

    typeguard.checker_lookup_functions.insert(0, find_checker)
    return typeguard


def _name_of(hint: object) -> str:
    if hint is None or hint is NoneType:
        return "None"
    return hint.__qualname__ if isinstance(hint, type) else repr(hint).replace("typing.", "")


def _type_of(value: object) -> str:
    def union(items: Any) -> str:
        return " | ".join(sorted({_name_of(type(item)) for item in items})[:4])

    name = _name_of(type(value))
    if isinstance(value, dict) and value:
        return f"{name}[{union(value)}, {union(value.values())}]"
    if isinstance(value, list | set | frozenset) and value:
        return f"{name}[{union(value)}]"
    return name
