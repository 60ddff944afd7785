"""The initializer of a `Workers` pool."""

import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

from .. import _by_value
from . import changes

# In a worker: the globals that an initializer which came by value has set or changed.
_assigned: dict[str, object] = {}

# In a worker: its initializer, and the modules that had been imported when that returned.
_ran: tuple[bytes, frozenset[str]] | None = None


def pack(initializer: Callable[..., object] | None, args: tuple[Any, ...]) -> bytes | None:
    if initializer is not None and not callable(initializer):
        raise TypeError(f"initializer must be callable, not {initializer!r}")
    _by_value.include_main_script()
    return initializer and _by_value.dumps((initializer, tuple(args)))


def run(packed: bytes) -> None:
    global _ran
    initializer, args = pickle.loads(packed)
    scope = {} if _by_value.is_importable(initializer) else getattr(initializer, "__globals__", {})
    before = {
        name: (value, changes.watch(value)) for name, value in scope.items() if name[:2] != "__"
    }
    initializer(*args)
    for name, value in scope.items():
        is_old = name in before and before[name][0] is value and before[name][1].is_unchanged()
        if name == "__name__" or not (is_old or name.startswith("__")):
            _assigned[name] = value
    _ran = packed, frozenset(sys.modules)


def repeat_if_it_used(reloaded: Iterable[str]) -> None:
    """A reload resets the globals that the initializer may have set in a module."""
    if _ran is not None and not _ran[1].isdisjoint(reloaded):
        run(_ran[0])


def share_globals_with(function: object) -> None:
    """Each function that comes by value has its own copy of its module's globals."""
    scope = getattr(function, "__globals__", {})
    if _assigned and scope.get("__name__") == _assigned["__name__"]:
        scope.update(_assigned)
