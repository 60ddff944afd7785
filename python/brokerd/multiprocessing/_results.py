"""What a pool's methods return. Each is a subclass of the standard one, and shares no code."""

import queue
from collections.abc import Callable
from multiprocessing import TimeoutError
from multiprocessing import pool as standard
from typing import Any, Self

from .. import _slices
from .._tasks.callbacks import Callbacks
from .._tasks.dispatcher import Call, Terminated

Callback = Callable[[Any], object] | None


class ApplyResult(standard.ApplyResult[Any], Call):
    """Until it is ready it keeps `pool`, which would be terminated if nobody did."""

    def __init__(
        self, pool: object, callbacks: Callbacks, callback: Callback, error_callback: Callback
    ) -> None:
        self._pool, self._callbacks = pool, callbacks
        self._on_success, self._on_error = callback, error_callback
        self._outcome: tuple[bool, Any] | None = None
        self._gate = _slices.Gate()

    def ready(self) -> bool:
        return self._outcome is not None

    def successful(self) -> bool:
        if self._outcome is None:
            raise ValueError(f"{self!r} not ready")
        return self._outcome[0]

    def wait(self, timeout: float | None = None) -> None:
        if self._outcome is None:
            _slices.wait(self._gate.wait, timeout)

    def get(self, timeout: float | None = None) -> Any:
        self.wait(timeout)
        if self._outcome is None:
            raise TimeoutError
        if self._outcome[0]:
            return self._outcome[1]
        raise self._outcome[1]

    def settle(self, is_success: bool, value: Any) -> None:
        callback = self._on_success if is_success else self._on_error
        # A terminated standard pool calls nobody either.
        if callback is None or (not is_success and isinstance(value, Terminated)):
            self._finish(None, is_success, value)
        else:
            self._callbacks.defer(self._finish, callback, is_success, value)

    def _finish(self, callback: Callback, is_success: bool, value: Any) -> None:
        try:
            if callback is not None and self._callbacks.refusal is not None:
                is_success, value = False, self._callbacks.refusal
            elif callback is not None:
                callback(value)
        finally:
            self._outcome = is_success, value
            self._gate.open()
            self._pool = self._on_success = self._on_error = None


class Gatherer:
    """Takes the outcomes of a job's calls, one at a time, and then hears of the job's end."""

    def add(self, position: int, is_success: bool, value: Any) -> None:
        raise NotImplementedError

    def end(self) -> None:
        raise NotImplementedError


class MapResult(ApplyResult, standard.MapResult[Any], Gatherer):
    """It is ready once every chunk is, and has the first exception if any has failed."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._chunks: dict[int, list[Any]] = {}
        self._error: BaseException | None = None

    def add(self, position: int, is_success: bool, value: Any) -> None:
        if self._error is not None:
            return
        if is_success:
            self._chunks[position] = value
        else:
            self._error = value
            self._chunks.clear()

    def end(self) -> None:
        values = [it for position in sorted(self._chunks) for it in self._chunks.pop(position)]
        self.settle(self._error is None, values if self._error is None else self._error)


class IMapIterator(standard.IMapIterator, Gatherer):  # type: ignore[type-arg]
    """Gives the results in the order of their arguments."""

    def __init__(self, pool: object) -> None:
        self._pool = pool
        # `None` is the end.
        self._ready: queue.SimpleQueue[tuple[bool, Any] | None] = queue.SimpleQueue()
        self._early: dict[int, tuple[bool, Any]] = {}
        self._due = 0

    def __iter__(self) -> Self:
        return self

    def next(self, timeout: float | None = None) -> Any:
        try:
            outcome = _slices.get(self._ready, timeout)
        except queue.Empty:
            raise TimeoutError from None
        if outcome is None:
            self._ready.put(None)
            raise StopIteration
        if outcome[0]:
            return outcome[1]
        raise outcome[1]

    __next__ = next

    def add(self, position: int, is_success: bool, value: Any) -> None:
        self._early[position] = is_success, value
        while (outcome := self._early.pop(self._due, None)) is not None:
            self._ready.put(outcome)
            self._due += 1

    def end(self) -> None:
        for position in sorted(self._early):
            self._ready.put(self._early.pop(position))
        self._ready.put(None)
        self._pool = None


class IMapUnorderedIterator(IMapIterator, standard.IMapUnorderedIterator):  # type: ignore[type-arg]
    """Gives the results as they come."""

    def add(self, position: int, is_success: bool, value: Any) -> None:
        self._ready.put((is_success, value))
