"""Finds what travels with a function that is sent by value, so that a change to it is noticed.

The watch is consulted before every task, so its cost must be bounded. It
covers every variable that the code reads, and as much of the data behind those as a budget allows.
"""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import math
import pickle
import sys
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from types import SimpleNamespace as Namespace
from typing import Any

from .._by_value import CACHED, is_importable
from .._native import Watch

# How many items of containers and attributes of objects are watched, the nearest first.
_MAX_ITEMS = 16_384
_MAX_ARRAYS = 1024

# How many bytes of arrays, frames and generators are compared whole.
_MAX_BYTES = 2 << 20

# How many items are searched for code and arrays: in all, and in one container.
_MAX_VISITS = 4096
_MAX_VISITS_EACH = 256

# The packages with objects that change in place, and show it only in their pickles.
_OPAQUE = {
    "numpy": ["Generator", "RandomState"],
    "pandas": ["DataFrame", "Series"],
    "polars": ["DataFrame", "Series"],
    "random": ["Random"],
}

# The types whose values never change, and lead to no other object.
ATOMS = frozenset([NoneType, bool, int, float, complex, str, bytes])


class Carrier:
    """An object that pickles itself, and takes a function along."""

    def _carried(self) -> object:
        raise NotImplementedError


_CODE = (FunctionType, type, MethodType, functools.partial, Carrier)


class _Fingerprint:
    """Its `value` stays the same object until `take` gives something else."""

    def __init__(self, take: Callable[[], object]) -> None:
        self._take, self._value = take, take()

    @property
    def value(self) -> object:
        now = self._take()
        return self._value if now == self._value else now


def watch(function: object) -> Watch:
    return _Search(function).watch()


class _Search:
    def __init__(self, root: object) -> None:
        self._entries: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._attributes: list[tuple[object, str]] = []
        self._contents: list[Collection[Any]] = []
        self._lengths: list[Collection[Any]] = []
        self._buffers: list[tuple[object, bool]] = []
        self._items_left, self._arrays_left = _MAX_ITEMS, _MAX_ARRAYS
        self._visits_left, self._bytes_left = _MAX_VISITS, _MAX_BYTES
        self._due = collections.deque([root])
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", bytearray)
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", bytearray)

    def watch(self) -> Watch:
        seen: dict[int, object] = {}
        while self._due:
            if id(value := self._due.popleft()) not in seen:
                seen[id(value)] = value
                self._visit(value)
        return Watch(
            entries=list(self._entries.values()),
            attributes=self._attributes,
            contents=self._contents,
            lengths=self._lengths,
            buffers=self._buffers,
            directory=False,
        )

    def _follow(self, values: Iterable[object]) -> None:
        self._due.extend(it for it in values if type(it) not in ATOMS)

    def _follow_items(self, items: Iterable[object]) -> None:
        """Of many, only the first are searched. But their classes are, and the functions."""
        listed = list(items)
        kinds = set(map(type, listed)) - ATOMS
        count = min(len(listed), _MAX_VISITS_EACH, self._visits_left) if kinds else 0
        self._visits_left -= count
        self._follow([*kinds, *listed[:count]])
        if code := {kind for kind in kinds if issubclass(kind, _CODE)}:
            self._follow(it for it in listed[count:] if type(it) in code)

    def _visit(self, value: Any) -> None:
        # Unlike `isinstance`, this runs none of a proxy's code.
        kind = type(value)
        if issubclass(kind, (FunctionType, type, ModuleType)):
            if not is_importable(value):
                self._visit_code(value)
        elif issubclass(kind, Carrier):
            self._follow([value._carried()])
        elif issubclass(kind, MethodType):
            self._follow([value.__func__, value.__self__])
        elif issubclass(kind, staticmethod | classmethod):
            self._follow([value.__func__])
        elif issubclass(kind, property):
            self._follow([value.fget, value.fset, value.fdel])
        elif issubclass(kind, functools.partial):
            self._follow([value.func, value.args, value.keywords])
        elif kind is functools.cached_property:
            self._follow([value.func])
        elif kind is CACHED:
            self._follow([value.__wrapped__])
        elif kind.__name__ in _OPAQUE.get(str(kind.__module__).partition(".")[0], ()):
            self._visit_opaque(value)
        elif issubclass(kind, (self._ndarray, self._tensor, bytearray)):
            self._visit_array(value)
        else:
            self._visit_data(value)

    def _visit_code(self, value: FunctionType | type | ModuleType) -> None:
        if isinstance(value, FunctionType):
            scope = value.__globals__
            names = global_names(value.__code__)
            self._entries.update({(id(scope), name): (scope, name) for name in names})
            self._follow(map(scope.get, names))
            for cell in value.__closure__ or ():
                self._watch_attribute(cell, "cell_contents")
            for name in ["__code__", "__defaults__", "__kwdefaults__"]:
                self._watch_attribute(value, name)
            self._follow([vars(value)])
            return
        # A class lends only a proxy of its dictionary.
        [members] = gc.get_referents(vars(value)) if isinstance(value, type) else [vars(value)]
        self._contents.append(members)
        self._follow(it for name, it in members.copy().items() if name not in _DESCRIPTIONS)
        if isinstance(value, type):
            self._follow([type(value), *value.__bases__])

    def _visit_array(self, array: Any) -> None:
        if self._arrays_left == 0:
            return
        self._arrays_left -= 1
        if not isinstance(array, (self._ndarray, bytearray)):
            # torch counts the writes to a tensor, but for those through `data` or NumPy.
            self._attributes.append((array, "_version"))
            try:
                array = array.detach().numpy()
            except Exception:
                return
        self._buffers.append((array, self._affords(getattr(array, "nbytes", None) or len(array))))

    def _visit_opaque(self, value: Any) -> None:
        # A frame's cells take about a word each.
        if self._affords(8 * math.prod(getattr(value, "shape", ()))):
            with contextlib.suppress(Exception):
                self._attributes.append((_Fingerprint(lambda: pickle.dumps(value)), "value"))
        else:
            self._attributes.append((_Fingerprint(lambda: value.shape), "value"))

    def _affords(self, size: int) -> bool:
        if size > self._bytes_left:
            return False
        self._bytes_left -= size
        return True

    def _visit_data(self, value: Any) -> None:
        kind = type(value)
        self._follow([kind])
        if issubclass(kind, dict):
            self._watch_items(value)
            self._follow_items(dict.keys(value))
            self._follow_items(dict.values(value))
        elif kind in (list, set, collections.deque):
            self._watch_items(value)
            self._follow_items(value)
        elif issubclass(kind, tuple | frozenset | list | set):
            self._follow_items(value)
        elif kind is not Namespace and _pickles_itself(kind):
            # Its attributes need not be what it sends: a logger's lead to all other loggers.
            return
        if kind.__dictoffset__:
            self._follow([object.__getattribute__(value, "__dict__")])
        for name in _slots_of(kind):
            self._items_left -= 1
            self._watch_attribute(value, name, self._items_left >= 0)

    def _watch_items(self, container: Collection[Any]) -> None:
        if len(container) < self._items_left:
            self._items_left -= 1 + len(container)
            self._contents.append(container)
        elif self._items_left > 0:
            self._items_left -= 1
            self._lengths.append(container)

    def _watch_attribute(self, owner: object, name: str, is_affordable: bool = True) -> None:
        if is_affordable:
            self._attributes.append((owner, name))
        # An empty cell raises the latter.
        with contextlib.suppress(AttributeError, ValueError):
            self._follow([getattr(owner, name)])


# The members of a class or a module that only describe it.
_DESCRIPTIONS = {
    "__annotations__",
    "__annotate_func__",
    "__builtins__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__loader__",
    "__spec__",
}


def _pickles_itself(kind: Any) -> bool:
    return (
        kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    )


def _slots_of(kind: type) -> list[str]:
    if not hasattr(kind, "__slots__"):
        return []
    members = itertools.chain.from_iterable(vars(base).items() for base in kind.__mro__)
    return [name for name, member in members if type(member) is MemberDescriptorType]


@functools.lru_cache(1024)
def global_names(code: CodeType) -> frozenset[str]:
    """Those that the code uses, or the functions and classes inside it."""
    instructions = dis.get_instructions(code)
    own = [it.argval for it in instructions if it.opname.endswith("_GLOBAL")]
    inner = [global_names(it) for it in code.co_consts if isinstance(it, CodeType)]
    return frozenset(own).union(*inner)
