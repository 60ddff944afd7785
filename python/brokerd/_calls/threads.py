"""Serving with plain functions and generators, on one thread or several."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Generator
from contextvars import Context, copy_context
from typing import Any, NamedTuple, TypeVar

from .. import _slices
from .._native import Call, Handler
from .jobs import Job, Jobs

T = TypeVar("T")


class _Paused(NamedTuple):
    job: Job
    context: Context
    calls: list[Call]


class Threads(Jobs):
    """Any free thread goes on with a paused job."""

    def __init__(self, handler: Callable[[Any], object], batch_size: int | None, native: Handler):
        super().__init__(handler, batch_size, native)
        self._lock = threading.Lock()
        self._paused: dict[int, _Paused] = {}
        self._failure: BaseException | None = None

    async def wait(self, operation: T) -> T:
        return operation

    @types.coroutine
    def pause(self, calls: list[Call]) -> Generator[list[Call], None, None]:
        yield calls

    def fork(self, call: Call, job: Job) -> None:
        self._set_aside(_Paused(job, copy_context(), [call]))

    def runner(self) -> object:
        return threading.get_ident()

    def run(self, concurrency: int) -> None:
        """Serve on this thread and `concurrency - 1` others, until stopped or drained."""
        others: list[threading.Thread] = []
        try:
            for _ in range(concurrency - 1):
                thread = threading.Thread(target=self._help, name="brokerd handler", daemon=True)
                thread.start()
                others.append(thread)
            self._work()
        finally:
            self.stop()
            for thread in others:
                _slices.join(thread)
            while self._paused:
                _, (job, context, calls) = self._paused.popitem()
                context.run(job.close)
                for call in calls:
                    call._close()
        if self._failure is not None:
            raise self._failure

    def _help(self) -> None:
        try:
            self._work()
        except BaseException as failure:
            self._failure = failure
            self.stop()

    def _work(self) -> None:
        while not self.is_stopping and (work := self.native.work(True)) is not None:
            if isinstance(work, int):
                self._resume(work)
            elif work:
                self._step(self.serve(work), copy_context())
            del work

    def _resume(self, number: int) -> None:
        with self._lock:
            # Another call of its batch may have resumed it.
            if (paused := self._paused.get(number)) is None:
                return
            for call in paused.calls:
                del self._paused[call._number]
        self._step(paused.job, paused.context)

    def _step(self, job: Job, context: Context) -> None:
        try:
            calls = context.run(job.send, None)
        except StopIteration:
            return
        self._set_aside(_Paused(job, context, calls))

    def _set_aside(self, paused: _Paused) -> None:
        with self._lock:
            for call in paused.calls:
                self._paused[call._number] = paused
                call._pause()
