"""Timeouts for what an operation must do before it begins: connecting, and opening its queue.

Those steps take no timeout of their own, so the extension asks here how long it may still wait.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from ._errors import from_code
from ._native import GRACE

T = TypeVar("T")

# When to give up, and with the error of which code.
_limit: ContextVar[tuple[float, str] | None] = ContextVar("brokerd_limit", default=None)


def within(timeout: float | None, code: str, prepare: Callable[[], T]) -> tuple[T, float | None]:
    """The result of `prepare`, and what is left of `timeout` after it."""
    # What is no number of seconds is for the operation itself to refuse.
    if timeout is None or math.isnan(timeout):
        return prepare(), timeout
    end = time.monotonic() + max(timeout, 0)
    token = _limit.set((end + GRACE, code))
    try:
        return prepare(), max(end - time.monotonic(), 0)
    finally:
        _limit.reset(token)


def time_left() -> float | None:
    """How long the daemon still has to answer. After that, this raises."""
    if (limit := _limit.get()) is None:
        return None
    due, code = limit
    if (left := due - time.monotonic()) > 0:
        return left
    raise from_code(
        code,
        f"the daemon has not answered within {GRACE}s of the timeout; see whether it is stopped or "
        "overloaded",
    )


@contextlib.contextmanager
def holding(lock: Any) -> Iterator[None]:
    """`with lock`, for one that another thread may keep while it waits for the daemon."""
    while not lock.acquire(timeout=min(time_left() or 1, 1)):
        pass
    try:
        yield
    finally:
        lock.release()
