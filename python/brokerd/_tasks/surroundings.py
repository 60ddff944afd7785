"""The module path, the working directory and the environment, which workers take from a task."""

import contextlib
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._native import Watch

Environment = dict[bytes, bytes]


class Surroundings(NamedTuple):
    path: list[str]
    # With its inode, since it may have been made again. `None` if it has been removed.
    directory: tuple[str, int] | None
    # Only those that differ from what the pool's workers start with, and `None` for one that has
    # been removed. The others may be secrets, which the whole namespace could read here.
    variables: dict[bytes, bytes | None]

    def __reduce__(self) -> tuple[Any, ...]:
        """They are entered as they arrive, since the function that follows them needs the path."""
        return _arrive, tuple(self)


def watch() -> Watch:
    return Watch(
        entries=[(vars(sys), "path")],
        attributes=[],
        contents=[sys.path, vars(os.environb)["_data"]],
        lengths=[],
        buffers=[],
        directory=True,
    )


def environment() -> Environment:
    copy: Environment = vars(os.environb)["_data"].copy()
    return copy


def current(initial: Environment) -> Surroundings:
    directory = None
    with contextlib.suppress(FileNotFoundError, PermissionError):
        directory = os.getcwd(), os.stat(".").st_ino
    path = [entry for entry in sys.path if isinstance(entry, str)]
    now = environment()
    return Surroundings(
        path, directory, {it: now.get(it) for it, _ in now.items() ^ initial.items()}
    )


_lock = threading.Lock()
# In a pool's worker: those of its latest task, or those that it was started in.
entered = Surroundings([], None, {})
_initial: Environment = {}
_fixed: set[bytes] = set()


def begin(fixed: Iterable[bytes] = ()) -> Environment:
    """Called by a worker as it starts. Returns its environment, whose `fixed` variables stay."""
    global entered, _initial
    _initial = environment()
    _fixed.update(fixed)
    entered = current(_initial)
    return _initial


def enter(new: Surroundings) -> Surroundings:
    """Change only what differs from the last, so that what tasks have set up themselves stays."""
    global entered
    with _lock:
        old = entered
        if new == old:
            return old
        if new.directory != old.directory:
            _change_directory(new.directory)
        if new.path != old.path:
            own = [it for it in sys.path if it not in old.path and it not in new.path]
            sys.path[:] = new.path + own
        if new[:2] != old[:2]:
            importlib.invalidate_caches()
        for name in dict(old.variables.items() ^ new.variables.items()).keys() - _fixed:
            if (value := new.variables.get(name, _initial.get(name))) is None:
                os.environb.pop(name, None)
            else:
                os.environb[name] = value
        return (entered := new)


def _change_directory(directory: tuple[str, int] | None) -> None:
    if directory is not None:
        with contextlib.suppress(FileNotFoundError):
            return os.chdir(directory[0])
    # As in the program itself, the task runs, and its relative paths lead nowhere.
    with tempfile.TemporaryDirectory() as doomed:
        os.chdir(doomed)


def _arrive(*fields: Any) -> Surroundings:
    return enter(Surroundings(*fields))
