"""Waits on Python's own locks that a signal is sure to end.

Such a wait misses a signal that comes just before it sleeps, or that goes to another thread. The
handler runs only once the main thread wakes, so these wake every second.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SLICE = 1.0


def wait(attempt: Callable[[float], bool], timeout: float | None = None) -> bool:
    """Call `attempt` with a timeout until it succeeds, as `Event.wait` may. False if time is up."""
    if timeout is None:
        while not attempt(_SLICE):
            pass
        return True
    deadline = time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > _SLICE:
        if attempt(_SLICE):
            return True
    return attempt(max(left, 0))


def join(thread: threading.Thread, timeout: float | None = None) -> bool:
    def has_ended(seconds: float) -> bool:
        thread.join(seconds)
        return not thread.is_alive()

    return wait(has_ended, timeout)


def get(items: queue.SimpleQueue[T], timeout: float | None = None) -> T:
    deadline = None if timeout is None else time.monotonic() + timeout
    while deadline is None or deadline - time.monotonic() > _SLICE:
        try:
            return items.get(True, _SLICE)
        except queue.Empty:
            pass
    return items.get(True, max(deadline - time.monotonic(), 0))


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
