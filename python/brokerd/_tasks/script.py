"""What the workers of a process pool have of the main script, and how the rest reaches them.

A function or a class goes by its name if the workers have that very definition, as in the standard
library. It then sees their globals, with all that a fork or an initializer has put there. One that
is newer than the workers goes by value, and so does one that uses such a one.
"""

import ast
import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .. import _by_value, _codec, _packing
from .._native import Memory, Watch
from . import changes, imported

_DEFINITIONS = (FunctionType, BuiltinFunctionType, type, ModuleType, _by_value.CACHED)
_MAIN_NAMES = ("__main__", "__mp_main__")

# In a worker: the globals that its initializer has assigned.
_initialized: dict[str, object] = {}


class Script:
    """For workers that start now, by `start_method`. `None` is for those that have none of it."""

    def __init__(self, start_method: str | None) -> None:
        _by_value.include_main_script()
        main = sys.modules["__main__"]
        self._scope, self._initial_path = vars(main), list(sys.path)
        self._initial = {} if start_method is None else self._definitions()
        if start_method not in (None, "fork"):
            self._initial = _imported_again(main, self._initial)
        self.update()

    def _definitions(self) -> dict[str, Any]:
        members = self._scope.copy().items()
        return {name: it for name, it in members if issubclass(type(it), _DEFINITIONS)}

    def update(self) -> None:
        """To be called when `watch` has seen a change."""
        now = self._definitions()
        self.watch = Watch(
            entries=[(self._scope, name) for name in now],
            attributes=[],
            contents=[sys.path],
            lengths=[self._scope],
            buffers=[],
            directory=False,
        )
        own = {name: it for name, it in now.items() if _is_named_in_main(it)}
        current = {name: it for name, it in own.items() if self._initial.get(name) is it}
        changed = {name for name, it in now.items() if self._initial.get(name) is not it}
        uses = {name: self._globals_of(it) for name, it in current.items()} if changed else {}
        while changed:
            changed = {name for name in current if not changed.isdisjoint(uses[name])}
            current = {name: it for name, it in current.items() if name not in changed}
        self._current = current
        self.path = None if sys.path == self._initial_path else list(sys.path)
        # Whether a plain pickle could name something that the workers lack, or have an older one
        # of.
        self.is_ahead = self.path is not None or not all(map(self.has, own.values()))

    def has(self, definition: Any) -> bool:
        """Whether the workers find this function or class under its name."""
        if getattr(definition, "__module__", None) not in _MAIN_NAMES:
            return _by_value.is_importable(definition)
        first, *rest = definition.__qualname__.split(".")
        found = self._current.get(first)
        for name in rest:
            found = getattr(found, name, None)
        return found is definition

    def _globals_of(self, definition: object) -> set[str]:
        names: set[str] = set()
        due: list[Any] = [definition]
        seen: dict[int, object] = {}
        while due:
            if id(value := due.pop()) in seen:
                continue
            seen[id(value)] = value
            if type(value) is FunctionType:
                if value.__globals__.get("__name__") in _MAIN_NAMES:
                    names |= changes.global_names(value.__code__)
                due += imported.enclosed_by(value)
            elif type(value) is _by_value.CACHED:
                due.append(value.__wrapped__)  # type: ignore[attr-defined]
            else:
                due += imported.code_behind(value)
        return names


def _is_named_in_main(definition: Any) -> bool:
    if isinstance(definition, ModuleType):
        return False
    home = getattr(definition, "__module__", None)
    return home in _MAIN_NAMES and "<" not in getattr(definition, "__qualname__", "<")


def _imported_again(main: ModuleType, definitions: dict[str, Any]) -> dict[str, Any]:
    """Those that a spawned worker gets by importing the script. A notebook has none to import."""
    file, name = vars(main).get("__file__"), getattr(main.__spec__, "name", "")
    # multiprocessing leaves these alone, since they have no `__main__` guard.
    if file is None or name.rpartition(".")[2] == "__main__" or Path(file).stem == "ipython":
        return {}
    return {name: it for name, it in definitions.items() if name not in _guarded_names(file)}


@functools.cache
def _guarded_names(file: str) -> frozenset[str]:
    """The functions and classes that are defined under `if __name__ == "__main__"`."""
    try:
        statements = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    guards = [it for it in statements if isinstance(it, ast.If) and _is_guard(it.test)]
    return frozenset(name for guard in guards for it in guard.body for name in _defined_by(it))


def _is_guard(test: ast.expr) -> bool:
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _defined_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    else:
        for child in ast.iter_child_nodes(node):
            yield from _defined_by(child)


class Pickler(_by_value.Pickler):
    """Sends by value only what the other side does not have."""

    def __init__(self, script: Script, *args: Any) -> None:
        self._script = script
        super().__init__(*args)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is not FunctionType and kind is not _by_value.CACHED and not issubclass(kind, type):
            return NotImplemented
        if getattr(value, "__module__", None) in _MAIN_NAMES and self._script.has(value):
            return value.__qualname__ if kind is _by_value.CACHED else NotImplemented
        reduced = super().reducer_override(value)
        is_copied = kind is FunctionType and reduced is not NotImplemented
        if is_copied and value.__globals__.get("__name__") in _MAIN_NAMES:
            make, args, state, _, _, fill = reduced
            return make, args, (fill, state), None, None, _fill_function
        return reduced


def _fill_function(function: FunctionType, filling: tuple[Any, Any]) -> None:
    fill, state = filling
    fill(function, state)
    function.__globals__.update(_initialized)


def initialize(initializer: Callable[..., object], args: tuple[Any, ...]) -> None:
    """In a worker. What it assigns to globals is seen by all of the script's functions.

    They may have three sets of globals: the module's, those of its import in a spawned process, and
    the copy that came with an initializer which was sent by value.
    """
    main = vars(sys.modules["__main__"])
    members = [*main.values(), initializer, *imported.code_behind(initializer), *args]
    homes = [it.__globals__ for it in members if type(it) is FunctionType]
    scopes = {id(it): it for it in [main, *homes] if it.get("__name__") in _MAIN_NAMES}.values()
    copies = [scope.copy() for scope in scopes]
    initializer(*args)
    for scope, old in zip(scopes, copies, strict=True):
        new = {name: it for name, it in scope.items() if name not in old or old[name] is not it}
        _initialized.update(new)
    for scope in scopes:
        scope.update(_initialized)


class Completed:
    """Among a new process's arguments, this arrives as `value`, with the code that it needs."""

    def __init__(self, value: object, script: Script) -> None:
        self._value, self._script = value, script

    def __reduce__(self) -> tuple[Any, ...]:
        with io.BytesIO() as file:
            _StartPickler(file, self._script).dump(self._value)
            return pickle.loads, (file.getvalue(),)


class _StartPickler(ForkingPickler):
    """Locks, shared values and the like need the standard one."""

    def __init__(self, file: io.BytesIO, script: Script) -> None:
        super().__init__(file)
        self._script = script

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_own_class = issubclass(kind, type) and value.__module__ in _MAIN_NAMES
        if (kind is FunctionType or is_own_class) and not self._script.has(value):
            return pickle.loads, (_by_value.dumps(value),)
        return NotImplemented


class ByValue:
    """Inside an item, this arrives as `value`, which `pickler` takes apart without copying it."""

    def __init__(
        self,
        value: object,
        script: Script,
        pickler: Callable[..., Pickler] = Pickler,
        shares: bool = True,
    ) -> None:
        self._value, self._script, self._pickler, self._shares = value, script, pickler, shares

    def __reduce__(self) -> tuple[Any, ...]:
        pickler = functools.partial(self._pickler, self._script)
        parts: Any = _codec.split_pickle(self._value, True, self._shares, pickler)
        chunks, buffers, contained = parts
        for held in contained:
            _packing.contain(held)
        return _load, (list(map(_packing.out_of_band, [chunks, *buffers])), self._script.path)


def _load(parts: list[Memory], path: list[str] | None) -> object:
    if path is not None and path != sys.path[: len(path)]:
        sys.path[:] = path + [entry for entry in sys.path if entry not in path]
    return pickle.loads(parts[0], buffers=[part.as_writable() for part in parts[1:]])
