"""Many requests in flight, whose responses go to one callback."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, Self, Unpack

from .. import _connection, _native, _slices
from .caller import CallOptions, Service, find


class Response(NamedTuple):
    """What a channel's callback gets as its `result`."""

    request_id: Any
    value: Any
    # Only with `ends=True`: there is no value, and the request has ended well.
    is_end: bool = False


Callback = Callable[[Response | None, Exception | None], object]


class BaseChannel:
    """What the blocking and the asyncio form share."""

    def __init__(self, callback: Callback, *, ends: bool = False) -> None:
        if not callable(callback):
            raise TypeError(f"the callback must be callable, unlike {callback!r}")
        self._callback, self._ends = callback, ends
        self._channel = _native.Channel(_connection.client())
        self._failure: BaseException | None = None

    def cancel(self, request_id: object = None) -> None:
        """Cancel the requests with this id, or all. The callback gets `Cancelled` for each."""
        self._channel.cancel(request_id)

    def _send(
        self,
        service: str | Service,
        request: object,
        options: CallOptions,
        block: bool,
        from_callback: bool,
    ) -> object:
        if from_callback and options.get("timeout") is None:
            # At the limit of calls it would wait for itself. One with a deadline fails instead.
            options["timeout"] = sys.float_info.max
        found = find(service, **options)
        return self._channel.send(found, request, options.get("request_id"), block)

    def _deliver(self, answer: tuple[Any, ...]) -> object:
        match answer:
            case (request_id, False, value):
                return self._callback(Response(request_id, value), None)
            case (request_id, True, None):
                return self._ends and self._callback(Response(request_id, None, True), None)
            case (request_id, True, error):
                vars(error)["request_id"] = request_id
                return self._callback(None, error)
        return None

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure


class Channel(BaseChannel):
    """Sends requests without waiting, and calls `callback(result, error)` from its own thread.

    One of the two is `None`. A `result` has the `request_id` and the `value` of one response, and
    an `error` has the `request_id` of the request that it ends. With `ends`, a request that ends
    well gives one more result, whose `is_end` is true.

    Leaving the `with` block waits for every request, or cancels them if the block raises.
    """

    def __init__(self, callback: Callback, *, ends: bool = False) -> None:
        if inspect.iscoroutinefunction(callback):
            raise TypeError(f"the callback {callback!r} is async; use brokerd.aio.Channel")
        super().__init__(callback, ends=ends)
        self._reader = threading.Thread(target=self._read, name="brokerd channel", daemon=True)
        self._reader.start()

    def send(self, service: str | Service, request: object, **options: Unpack[CallOptions]) -> None:
        """Send a request, with the options of `stream`. Its `request_id` need not be unique.

        This waits only while earlier requests fill the arena or this process's limit of calls.
        """
        self._send(service, request, options, True, threading.current_thread() is self._reader)

    def close(self, *, cancel: bool = False) -> None:
        """Take no more requests, and wait until the callback has heard the last of the others.

        If the callback has raised, the first such exception is raised here.
        """
        self._channel.close()
        if cancel:
            self.cancel()
        if threading.current_thread() is not self._reader:
            try:
                _slices.join(self._reader)
            finally:
                # Only an interrupted wait leaves any.
                self.cancel()
            self._raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(cancel=error is not None)

    def _read(self) -> None:
        while (answer := self._channel.get(True)) is not None:
            try:
                self._deliver(answer)
            except BaseException as failure:
                self._failure = self._failure or failure
            # The wait must not keep a payload.
            del answer
