"""Makes all that this package does not replace available under its name too."""

import functools
import importlib
import multiprocessing
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PREFIX = "brokerd.multiprocessing."
_REPLACED = {"connection", "context", "managers", "pool", "queues"}


def names_of(standard: ModuleType) -> Callable[[str], Any]:
    """A module's `__getattr__`, which gives the names of the standard module that it replaces."""

    def lookup(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module 'brokerd.{standard.__name__}' has no attribute {name!r}")
        return getattr(standard, name)

    return lookup


@functools.cache
def submodules() -> frozenset[str]:
    """The names of the standard package's submodules."""
    import pkgutil

    return frozenset(module.name for module in pkgutil.iter_modules(multiprocessing.__path__))


class _Aliases:
    """An importer for which `brokerd.multiprocessing.util`, say, is `multiprocessing.util` itself.

    A copy would not do, since these modules have state.
    """

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        submodule = name.removeprefix(_PREFIX).partition(".")[0]
        if submodule in _REPLACED or submodule not in submodules():
            return None
        loader: Any = self
        return ModuleSpec(name, loader)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(name.removeprefix("brokerd."))


def alias_other_submodules() -> None:
    # It goes first, or the usual importer would load a second copy of `dummy.connection`.
    sys.meta_path.insert(0, _Aliases())
