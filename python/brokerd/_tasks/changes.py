"""Finds what travels with a function that is sent by value, so that a change to it is noticed.

The watch is consulted before every task. It covers every variable that the code reads, and all the
data behind those that can change.
"""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import logging
import pickle
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from types import SimpleNamespace as Namespace
from typing import Any

from .._by_value import CACHED, is_importable
from .._native import Watch, checksum

# Comparing so many bytes takes about a millisecond. An item of a container counts as some.
_MUCH = 16 << 20
_ITEM_BYTES = 64

# The types whose values never change, and lead to no other object.
ATOMS = frozenset([NoneType, bool, int, float, complex, str, bytes])

_FROZEN, _MUTABLE = (tuple, frozenset), (dict, list, set, collections.deque)


class Carrier:
    """An object that pickles itself, and takes a function along."""

    def _carried(self) -> object:
        raise NotImplementedError


_CODE = (FunctionType, type, ModuleType)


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


class _Summer(pickle.Pickler):
    """Takes the checksum of a pickle. What must not be pickled for that is only `left_out`."""

    def __init__(self, value: object) -> None:
        self.sum = self.size = 0
        self.left_out: list[object] = []
        super().__init__(Namespace(write=self._add), 5, buffer_callback=self._add)
        self.dump(value)

    def _add(self, data: Any) -> None:
        self.sum, self.size = checksum(data, self.sum), self.size + memoryview(data).nbytes

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if not (_is_ours(kind) or (issubclass(kind, _CODE) and not is_importable(value))):
            return NotImplemented
        self.left_out.append(value)
        return int, (id(value),)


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
        if issubclass(kind, _CODE):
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
        # A class lends only a proxy of its dictionary.
        [members] = gc.get_referents(vars(value)) if isinstance(value, type) else [vars(value)]
        self._contents.append(members)
        self._follow(it for name, it in members.copy().items() if name not in _DESCRIPTIONS)
        if isinstance(value, type):
            self._follow([type(value), *value.__bases__])

    def _visit_array(self, value: Any) -> None:
        array = value
        if isinstance(value, self._tensor):
            try:
                array = value.detach().numpy()
            except Exception:
                return self._visit_opaque([value])
            # Assigning to its `data` gives it other memory.
            self._watch_result(value.data_ptr)
        if isinstance(array, self._ndarray):
            if array.dtype.hasobject or getattr(array, "__dict__", None):
                return self._visit_opaque([value])
            if _is_read_only(array):
                return self._watch_result(lambda: _is_read_only(array))
        self._buffers.append(array)
        self.size += getattr(array, "nbytes", None) or len(array)

    def _visit_data(self, kind: type, values: list[Any]) -> None:
        if issubclass(kind, _MUTABLE):
            self._contents += values
            self.size += _ITEM_BYTES * (len(values) + sum(map(len, values)))
        if issubclass(kind, _MUTABLE + _FROZEN):
            self._follow(gc.get_referents(*values))
        elif kind is not Namespace and _pickles_itself(kind):
            # What has a hash of its own, as a date or a path has, does not change.
            if kind.__hash__ in (None, object.__hash__) and not _is_ours(kind):
                self._visit_opaque([it for it in values if not _goes_by_name(it)])
            return
        elif kind.__getstate__ is not object.__getstate__ and not _is_ours(kind):
            self._visit_opaque([it for it in values if not _is_its_attributes(it)])
            values = list(filter(_is_its_attributes, values))
        if kind.__dictoffset__:
            self._follow(object.__getattribute__(it, "__dict__") for it in values)
        for name, value in itertools.product(_slots_of(kind), values):
            self.size += _ITEM_BYTES
            self._watch_attribute(value, name)

    def _visit_opaque(self, values: list[Any]) -> None:
        """These show a change only in their pickles. One that has none does not travel."""
        for value in values:
            with contextlib.suppress(Exception):
                first = _Summer(value)
                self._follow(first.left_out)
                self._watch_result(functools.partial(_sum_of, value))
                self.size += first.size + 64 * _ITEM_BYTES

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


def _pickles_itself(kind: Any) -> bool:
    return (
        kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    )


def _sum_of(value: object) -> int:
    return _Summer(value).sum


def _is_ours(kind: type) -> bool:
    """A queue, a reference and the like are the same thing for as long as they live."""
    return str(kind.__module__).partition(".")[0] == "brokerd"


def _goes_by_name(value: object) -> bool:
    return issubclass(type(value), logging.Logger) or is_importable(value)


def _is_its_attributes(value: Any) -> bool:
    """Whether the state that it gives to pickle has nothing else that could change."""
    try:
        state, attributes = value.__getstate__(), vars(value)
    except Exception:
        return False
    return type(state) is dict and all(
        it is attributes.get(name) or it is None or (name not in attributes and type(it) is str)
        for name, it in state.items()
    )


def _is_read_only(array: Any) -> bool:
    """Whether neither it nor what it is a view of can be written to."""
    while hasattr(array, "flags"):
        if array.flags.writeable:
            return False
        array = array.base
    try:
        return array is None or memoryview(array).readonly
    except TypeError:
        return False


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
