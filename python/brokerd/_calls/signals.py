"""Ending a serving process gently: the first signal drains it, and a second one kills it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# How long after its grace period a process may take to unwind and exit.
_EXIT_SECONDS = 2.0

# What each signal did before it was caught here.
_displaced: dict[int, Any] = {}
_has_come = False


def has_come() -> bool:
    """Whether a signal has told this process to end."""
    return _has_come


@contextlib.contextmanager
def caught(numbers: list[int], drain: Callable[[], float]) -> Iterator[None]:
    """Within the block, these signals call `drain`, which returns its grace period."""

    def begin(number: int, _frame: object) -> None:
        global _has_come
        _has_come = True
        for each in numbers:
            signal.signal(each, signal.SIG_DFL)
        # A plain function cannot be interrupted, and other threads may keep the process alive.
        later(drain() + _EXIT_SECONDS, lambda: os._exit(128 + number))

    for number in numbers:
        _displaced[number] = signal.signal(number, begin)
    try:
        yield
    finally:
        for number in numbers:
            displaced = _displaced.pop(number, None)
            if signal.getsignal(number) is begin:
                signal.signal(number, displaced or signal.SIG_DFL)


def unclaimed() -> list[int]:
    """SIGTERM, if this thread can catch it and the program has no use of its own for it."""
    is_main = threading.current_thread() is threading.main_thread()
    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return [signal.SIGTERM] if is_main and is_default and not _has_come else []


def later(seconds: float, action: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), action)
    timer.name, timer.daemon = "brokerd grace", True
    timer.start()
    return timer


def _restore_in_child() -> None:
    """A handler's own children, such as a pool's workers, must still die of SIGTERM."""
    global _has_come
    _has_come = False
    while _displaced:
        number, displaced = _displaced.popitem()
        signal.signal(number, displaced or signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_in_child)
