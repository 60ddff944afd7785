"""Finds what travels with a function that is sent by value, so that a change to it is noticed.

The watch is consulted before every task. It covers every variable that the code reads, and all the
data behind those that can change.
"""

import collections
import contextlib
import copyreg
import dis
import functools
import gc
import itertools
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    NoneType,
)
from types import SimpleNamespace as Namespace
from typing import Any

from .._by_value import CACHED, dumps, is_importable
from .._native import Watch
from . import pickling

# Comparing so many bytes takes about a millisecond. An item of a container counts as some.
_MUCH = 16 << 20
_ITEM_BYTES = 64

# The types whose values never change, and lead to no other object.
ATOMS = frozenset([NoneType, bool, int, float, complex, str, bytes])

_MUTABLE = (dict, list, set, collections.deque)
_FROZEN: tuple[type, ...] = (
    tuple,
    frozenset,
    MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)


class Carrier:
    """An object that pickles itself, and takes a function along."""

    def _carried(self) -> object:
        raise NotImplementedError


class _Fingerprint:
    """Its `value` stays the same object until `take` gives something else."""

    def __init__(self, take: Callable[[], object]) -> None:
        self._take, self._value = take, take()

    @property
    def value(self) -> object:
        with contextlib.suppress(Exception):
            if self._take() == self._value:
                return self._value
        return object()


def blame(function: object, error: Exception) -> None:
    """Note on the error of pickling a function which of its globals cannot be pickled."""
    if isinstance(function, FunctionType) and not is_importable(function):
        for name in sorted(global_names(function.__code__) & function.__globals__.keys()):
            try:
                dumps(function.__globals__[name])
            except Exception as own:
                if str(own) == str(error):
                    error.add_note(
                        f"{function.__qualname__} takes the global {name} along. Make that inside "
                        "the task or in the pool's initializer, or move it to a module."
                    )


def watch(function: object, name: str | None = None) -> Watch:
    """Given the function's `name`, it warns if the watch is costly."""
    search = _Search(function)
    if name is not None and search.size > _MUCH:
        warnings.warn(
            f"{name} takes along much data from its globals or its closure, which every `.remote` "
            "looks through for changes; store that once with `brokerd.put`, and pass the reference",
            RuntimeWarning,
            stacklevel=1,
        )
    return search.watch()


class _Search:
    """It visits all objects of a type at once, so that a large container costs little."""

    def __init__(self, root: object) -> None:
        self.size = 0
        self._entries: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._attributes: list[tuple[object, str]] = []
        self._contents: list[Collection[Any]] = []
        self._buffers: list[object] = []
        self._seen: dict[int, object] = {}
        self._due: dict[type, list[Any]] = collections.defaultdict(list)
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        self._follow([root])
        while self._due:
            self._visit(*self._due.popitem())

    def watch(self) -> Watch:
        return Watch(
            entries=list(self._entries.values()),
            attributes=self._attributes,
            contents=self._contents,
            lengths=[],
            buffers=self._buffers,
            directory=False,
        )

    def _follow(self, values: Iterable[object]) -> None:
        for value in values:
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._due[type(value)].append(value)

    def _visit(self, kind: type, values: list[Any]) -> None:
        # Unlike `isinstance`, this runs none of a proxy's code.
        if issubclass(kind, pickling.CODE):
            for value in itertools.filterfalse(is_importable, values):
                self._visit_code(value)
        elif issubclass(kind, Carrier):
            self._follow(it._carried() for it in values)
        elif parts := next((it for base, it in _WRAPPERS if issubclass(kind, base)), None):
            self._follow(getattr(it, part) for it in values for part in parts)
        elif issubclass(kind, (self._ndarray, self._tensor, bytearray)):
            for value in values:
                self._visit_array(value)
        else:
            self._follow([kind])
            self._visit_data(kind, values)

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
        if isinstance(value, type):
            # The first pickle of an instance would add this note to the class.
            vars(copyreg)["_slotnames"](value)
        # A class lends only a proxy of its dictionary.
        [members] = gc.get_referents(vars(value)) if isinstance(value, type) else [vars(value)]
        self._contents.append(members)
        self._follow(it for name, it in members.copy().items() if name not in _DESCRIPTIONS)
        if isinstance(value, type):
            self._follow([type(value), *value.__bases__])

    def _visit_array(self, value: Any) -> None:
        array, form = value, pickling.form_of_array
        if isinstance(value, self._tensor):
            self._follow([vars(value)])
            try:
                array, form = value.detach().numpy(), pickling.form_of_tensor
            except Exception:
                self._visit_opaque([value])
                return
        if not isinstance(array, bytearray):
            if array.dtype.hasobject or getattr(array, "__dict__", None):
                self._visit_opaque([value])
                return
            self._watch_result(functools.partial(form, value))
            if pickling.is_constant(array):
                return
        self._buffers.append(array)
        self.size += getattr(array, "nbytes", None) or len(array)

    def _visit_data(self, kind: type, values: list[Any]) -> None:
        if issubclass(kind, _MUTABLE):
            self._visit_containers(kind, values)
        if issubclass(kind, _MUTABLE + _FROZEN):
            self._follow(gc.get_referents(*values))
        elif pickling.is_value_type(kind):
            return
        elif kind is not Namespace and pickling.pickles_itself(kind):
            # Its attributes need not be what it sends: a logger's lead to all other loggers.
            is_same_thing = pickling.is_ours(kind) or issubclass(kind, logging.Logger)
            values = [] if is_same_thing else self._visit_opaque(values)
        elif kind.__getstate__ is not object.__getstate__ and not pickling.is_ours(kind):
            values = [
                it for it in values if pickling.is_its_attributes(it) or self._visit_opaque([it])
            ]
        if kind.__dictoffset__:
            self._follow(object.__getattribute__(it, "__dict__") for it in values)
        for name, value in itertools.product(pickling.slots_of(kind), values):
            self.size += _ITEM_BYTES
            self._watch_attribute(value, name)

    def _visit_containers(self, kind: type, values: list[Any]) -> None:
        self._contents += values
        self.size += _ITEM_BYTES * (len(values) + sum(map(len, values)))
        if issubclass(kind, collections.defaultdict):
            self._attributes += ((it, "default_factory") for it in values)
        if issubclass(kind, collections.OrderedDict):
            # It keeps its order apart from its entries.
            for value in values:
                if len(value) > 1:
                    self._watch_result(functools.partial(list, value))

    def _visit_opaque(self, values: list[Any]) -> list[Any]:
        """These show a change only in their pickles. Returns those that have none."""
        rest = []
        for value in values:
            try:
                first = pickling.Summer(value)
                self._watch_result(functools.partial(pickling.sum_of, value))
            except Exception:
                rest.append(value)
            else:
                self._follow(first.left_out)
                self.size += first.size + 64 * _ITEM_BYTES
        return rest

    def _watch_result(self, take: Callable[[], object]) -> None:
        self._attributes.append((_Fingerprint(take), "value"))

    def _watch_attribute(self, owner: object, name: str) -> None:
        self._attributes.append((owner, name))
        # An empty cell raises the latter.
        with contextlib.suppress(AttributeError, ValueError):
            self._follow([getattr(owner, name)])


# The types that only wrap functions, and where they have those.
_WRAPPERS = [
    (MethodType, ["__func__", "__self__"]),
    (BuiltinMethodType, ["__self__"]),
    (staticmethod, ["__func__"]),
    (classmethod, ["__func__"]),
    (property, ["fget", "fset", "fdel"]),
    (functools.partial, ["func", "args", "keywords"]),
    (functools.cached_property, ["func"]),
    (CACHED, ["__wrapped__"]),
]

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


@functools.lru_cache(1024)
def global_names(code: CodeType) -> frozenset[str]:
    """Those that the code uses, or the functions and classes inside it."""
    instructions = dis.get_instructions(code)
    own = [it.argval for it in instructions if it.opname.endswith("_GLOBAL")]
    inner = [global_names(it) for it in code.co_consts if isinstance(it, CodeType)]
    return frozenset(own).union(*inner)
