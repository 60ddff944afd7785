"""The executor's futures, which are made and finished once for each call, and so kept light."""

import _thread
import collections
import contextlib
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from concurrent.futures._base import FINISHED, PENDING
from typing import Any, TypeVar

from .. import _opening, _slices
from .._errors import Disconnected
from .dispatcher import Call, Dispatcher

T = TypeVar("T")


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of `threading.Condition` as a future needs: it is notified once, of its end."""

    _gate: _slices.Gate | None = None

    def wait(self, timeout: float | None = None) -> None:
        if (gate := self._gate) is None:
            gate = self._gate = _slices.Gate()
        held = self._release_save()  # type: ignore[attr-defined]
        try:
            _slices.wait(gate.wait, timeout)
        finally:
            self._acquire_restore(held)  # type: ignore[attr-defined]

    def notify_all(self) -> None:
        if self._gate is not None:
            self._gate.open()


class CallFuture(Future[T], Call):
    """Only the daemon knows whether the call has begun."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        # What the base class sets, but for its much dearer condition.
        self._condition: Any = _Condition()
        self._state, self._result, self._exception = PENDING, None, None
        self._waiters, self._done_callbacks = [], []  # type: ignore[var-annotated]
        self._callbacks = dispatcher.callbacks
        # Only while it is pending, since a program may keep it for long after.
        self._dispatcher: Dispatcher | None = dispatcher

    def settle(self, is_success: bool, value: Any) -> None:
        self._dispatcher = None
        try:
            if is_success:
                self.set_result(value)
            else:
                self.set_exception(value)
        except InvalidStateError:
            # It was cancelled just as the pool failed.
            pass

    def result(self, timeout: float | None = None) -> T:
        if self._state is FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        try:
            return Future.result(self, timeout)
        finally:
            # The exception's traceback keeps this frame.
            del self

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        run = self._callbacks.run
        # By then it is done, so the base class calls at once, and logs a failure in its own way.
        super().add_done_callback(lambda done: run(Future.add_done_callback, done, fn))

    def cancel(self) -> bool:
        """If the daemon does not answer, this gives False, and takes effect when it does."""
        if (ref := self.ref) is not None:
            if _unanswered:
                _cancel_later(self)
                return False
            try:
                with contextlib.suppress(Disconnected):
                    if _opening.within(0, "timed_out", lambda: ref.cancel(running=False))[0]:
                        self._mark_cancelled()
            except TimeoutError:
                _cancel_later(self)
        return self.cancelled()

    def _mark_cancelled(self) -> None:
        with self._condition:
            dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is not None:
            if super().cancel():
                self.set_running_or_notify_cancel()
            dispatcher.forget(self)

    def running(self) -> bool:
        with contextlib.suppress(Disconnected):
            if (ref := self.ref) is not None and ref.info()["state"] != "queued":
                return not self.done()
        return False


# The futures to cancel once the daemon answers again. While there are any, a thread waits for that.
_unanswered: collections.deque[CallFuture[Any]] = collections.deque()
_lock = threading.Lock()
os.register_at_fork(after_in_child=_unanswered.clear)


def _cancel_later(future: CallFuture[Any]) -> None:
    with _lock:
        _unanswered.append(future)
        if len(_unanswered) == 1:
            # In a context of its own, which has no time limit.
            run = contextvars.Context().run
            threading.Thread(
                target=run, args=[_cancel_unanswered], name="brokerd-cancel", daemon=True
            ).start()


def _cancel_unanswered() -> None:
    while True:
        future = _unanswered[0]
        with contextlib.suppress(Disconnected):
            # The request that went unanswered may have cancelled it already.
            if (ref := future.ref) and (
                ref.cancel(running=False) or ref.info()["state"] == "failed"
            ):
                future._mark_cancelled()
        with _lock:
            _unanswered.popleft()
            if not _unanswered:
                return
