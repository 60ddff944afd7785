"""Calls for asyncio."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, Unpack, cast

from .. import _native
from .._calls.caller import CallOptions, Service, find
from .._calls.channel import BaseChannel, Callback
from .._calls.server import ServeOptions, Server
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
    """The responses of a call. Dropping it, or leaving its `async with` block, cancels."""

    def __init__(self, sending: _native.Pending) -> None:
        sent = sending.poll(driver_for(sending.client).bell)
        self._stream: _native.Stream[T] | None = sent and sent[0]
        self._sending = None if sent else asyncio.ensure_future(finish(sending))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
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
    """`brokerd.serve` until its task is cancelled. A handler that is not `async` gets threads."""
    server = Server(name, handler, **options)
    if not isinstance(server._jobs, Threads):
        return await server._jobs.run(server._concurrency)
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
