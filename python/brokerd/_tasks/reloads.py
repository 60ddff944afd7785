"""Notices `importlib.reload`, so that a pool's workers repeat it before the next task."""

import functools
import importlib
import sys
import threading
import time
from types import ModuleType
from typing import Any

from .._native import Watch
from . import initializer

# When the program last reloaded each module, by a clock that all processes share.
_dates: dict[str, float] = {}

# A worker has imported the current source of whatever was reloaded before it started.
_STARTED = time.monotonic()

_lock = threading.RLock()


class _Observer:
    """A finder that finds nothing. Only a reload gives finders a `target`."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: ModuleType | None = None) -> None:
        if target is not None:
            _dates[name] = time.monotonic()


@functools.cache
def observe() -> None:
    sys.meta_path.insert(0, _Observer())


def watch() -> Watch:
    return Watch(
        entries=[], attributes=[], contents=[_dates], lengths=[], buffers=[], directory=False
    )


class SoFar:
    """Unpickling it repeats the reloads so far, so it goes before the code that needs them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _repeat, (_dates.copy(),)


def _repeat(dates: dict[str, float]) -> None:
    """If one fails, so does the task, and the next task tries again."""
    with _lock:
        new = {name: date for name, date in dates.items() if date > _dates.get(name, 0)}
        in_order = sorted(new, key=new.__getitem__)
        stale = [name for name in in_order if new[name] > _STARTED and name in sys.modules]
        before = _dates.copy()
        try:
            for name in stale:
                importlib.reload(sys.modules[name])
            initializer.repeat_if_it_used(stale)
        except BaseException:
            _dates.clear()
            _dates.update(before)
            raise
        _dates.update(new)
