"""Waits on Python's own locks that a signal is sure to end.

Such a wait misses a signal that comes just before it sleeps, or that goes to another thread. The
handler runs only once the main thread wakes, so these wake every second.
"""

import math
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SLICE = 1.0


def wait(attempt: Callable[[float], bool], timeout: float | None = None) -> bool:
    """Call `attempt` with a timeout until it succeeds, as `Event.wait` may. False if time is up."""
    left = math.inf if timeout is None else timeout
    while left > _SLICE:
        if attempt(_SLICE):
            return True
        left -= _SLICE
    return attempt(max(0, left))


def join(thread: threading.Thread, timeout: float | None = None) -> bool:
    def has_ended(seconds: float) -> bool:
        thread.join(seconds)
        return not thread.is_alive()

    return wait(has_ended, timeout)


def get(items: queue.SimpleQueue[T], timeout: float | None = None) -> T:
    left = math.inf if timeout is None else timeout
    while left > _SLICE:
        try:
            return items.get(True, _SLICE)
        except queue.Empty:
            left -= _SLICE
    return items.get(True, max(0, left))


class Gate:
    """An event that is set once, and costs far less than a `threading.Event`."""

    __slots__ = ("_is_open", "_lock")

    def __init__(self) -> None:
        self._is_open, self._lock = False, threading.Lock()
        self._lock.acquire()

    def open(self) -> None:
        self._is_open = True
        self._lock.release()

    def wait(self, timeout: float) -> bool:
        if not self._is_open and self._lock.acquire(True, timeout):
            self._lock.release()
        return self._is_open
