"""Calls for asyncio."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, Unpack, cast

from .. import _native
from .._calls import signals
from .._calls.caller import CallOptions, Service, find
from .._calls.channel import BaseChannel, Callback
from .._calls.server import ServeOptions, Server, drain_all, wait_for_all
from .._calls.threads import Threads
from .._driver import LATER, driver_for, finish
from .._errors import Cancelled

T = TypeVar("T")


async def call(name: str | Service, request: object, **options: Unpack[CallOptions]) -> Any:
    """`brokerd.call` as a coroutine. Cancelling its task cancels the call."""
    return await finish(find(name, **options).call(request, LATER))


def stream(name: str | Service, request: object, **options: Unpack[CallOptions]) -> Stream[Any]:
    """`brokerd.stream` for `async for`. The request is sent at once, or as soon as it has room."""
    return Stream(cast(_native.Pending, find(name, **options).stream(request, LATER)))


class Stream(Generic[T]):
    """The responses of a call.

    Dropping it, leaving its `async with` block, or cancelling the task that reads it cancels. So
    does the end of a task that both made it and looped over it.
    """

    _reader: Callable[[], object] = staticmethod(lambda: None)

    def __init__(self, sending: _native.Pending) -> None:
        sent = sending.poll(driver_for(sending.client).notifier)
        self._stream: _native.Stream[T] | None = sent and sent[0]
        self._sending = None if sent else asyncio.ensure_future(finish(sending))
        self._note_reader()
        self._maker, self._is_looped = self._reader, False

    def __aiter__(self) -> AsyncIterator[T]:
        self._is_looped = True
        return _Iteration(self)

    def __anext__(self) -> Coroutine[Any, Any, T]:
        # This runs in the task that reads, even if `wait_for` then makes another for the one read.
        self._note_reader()
        return self._next()

    def _note_reader(self) -> None:
        loop = asyncio._get_running_loop()
        task = asyncio.current_task(loop) if loop else None
        if task is not None and task is not self._reader():
            self._reader = weakref.ref(task)
            if task not in _read_by:
                _read_by[task] = weakref.WeakSet()
                task.add_done_callback(_cancel_streams)
            _read_by[task].add(self)

    async def _next(self) -> T:
        if self._sending is not None:
            await asyncio.wait([self._sending])
            sending, self._sending = self._sending, None
            if sending.cancelled():
                raise Cancelled("the call was cancelled")
            self._stream = cast("_native.Stream[T]", sending.result())
        if self._stream is None:
            raise StopAsyncIteration
        return await finish(self._stream._next_later())

    def cancel(self) -> None:
        """Stop the work and free the unread responses. The next read raises `Cancelled`."""
        sending = self._sending
        if self._stream is not None:
            self._stream.cancel()
        elif sending and not sending.cancel() and not (sending.cancelled() or sending.exception()):
            cast("_native.Stream[T]", sending.result()).cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if (sending := getattr(self, "_sending", None)) and not sending.get_loop().is_closed():
            sending.get_loop().call_soon_threadsafe(sending.cancel)


class _Iteration(Generic[T]):
    """An `async for` over a stream. Like an async generator, it ends when a read is cancelled."""

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await anext(self._stream)
        except asyncio.CancelledError:
            self._stream.cancel()
            raise


_read_by: weakref.WeakKeyDictionary[asyncio.Task[Any], weakref.WeakSet[Stream[Any]]] = (
    weakref.WeakKeyDictionary()
)


def _cancel_streams(task: asyncio.Task[Any]) -> None:
    """A traceback, even that of a handled exception, can keep a stream from being dropped."""
    for stream in _read_by.pop(task):
        is_its_own = stream._is_looped and stream._maker() is task
        if stream._reader() is task and (task.cancelled() or is_its_own):
            stream.cancel()


class Channel(BaseChannel):
    """`brokerd.Channel` for `async with`. Its callback runs in a task, and may be `async`."""

    def __init__(self, callback: Callback, *, ends: bool = False) -> None:
        super().__init__(callback, ends=ends)
        self._reader = asyncio.get_running_loop().create_task(self._read())

    async def send(
        self, service: str | Service, request: object, **options: Unpack[CallOptions]
    ) -> None:
        from_callback = asyncio.current_task() is self._reader
        await finish(self._send(service, request, options, LATER, from_callback))

    async def close(self, *, cancel: bool = False) -> None:
        self._channel.close()
        if cancel:
            self.cancel()
        if asyncio.current_task() is not self._reader:
            try:
                await self._reader
            finally:
                self.cancel()
            self._raise_failure()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self.close(cancel=error is not None)

    async def _read(self) -> None:
        while (answer := await finish(self._channel.get(LATER))) is not None:
            try:
                if inspect.isawaitable(outcome := self._deliver(answer)):
                    await outcome
            except Exception as failure:
                self._failure = self._failure or failure
            # The wait must not keep a payload.
            answer = outcome = None


async def serve(
    name: str | Service, handler: Callable[[Any], object], **options: Unpack[ServeOptions]
) -> None:
    """`brokerd.serve` until its task is cancelled. A handler that is not `async` gets threads.

    Once SIGTERM has drained the process's servers, the event loop ends with `SystemExit`.
    """
    server = Server(name, handler, **options)
    if isinstance(server._jobs, Threads):
        with signals.caught(signals.unclaimed(), drain_all):
            await _run_in_a_thread(server)
    else:
        with server._running():
            await server._jobs.run(server._concurrency)
    if signals.has_come():
        await asyncio.to_thread(wait_for_all)
        _exit_from(asyncio.get_running_loop())
        # `asyncio.run` cancels this with the other tasks.
        await asyncio.Event().wait()


@functools.cache
def _exit_from(loop: asyncio.AbstractEventLoop) -> None:
    """Once for all of a loop's servers, and outside any task, which would log the exception."""
    loop.call_soon(sys.exit)


async def _run_in_a_thread(server: Server) -> None:
    from concurrent.futures import Future

    served: Future[None] = Future()
    served.set_running_or_notify_cancel()

    def run() -> None:
        try:
            server.run()
            served.set_result(None)
        except BaseException as error:
            served.set_exception(error)

    threading.Thread(target=run, name="brokerd handler", daemon=True).start()
    try:
        await asyncio.wrap_future(served)
    finally:
        server.stop()
