"""Runs a handler's code for the calls that it has taken, and sends what comes of it.

Each job is a coroutine, which is suspended while its caller does not read. So the same code serves
threads, which step the coroutines themselves, and asyncio.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from contextvars import ContextVar
from typing import Any, SupportsIndex, TypeVar

from .._errors import BrokerError
from .._native import Call, Handler
from .failures import fail
from .models import ANNOUNCE_STREAM, StreamBegins
from .places import Idle, Places, current_places

T = TypeVar("T")
Job = Coroutine[Any, None, None]
Responses = Iterator[Any] | AsyncIterator[Any]

_current: ContextVar[list[Call]] = ContextVar("brokerd_calls")


def current_calls() -> list[Call]:
    """In a handler of batches: the `Call` of each request, by its index."""
    try:
        return list(_current.get())
    except LookupError:
        raise RuntimeError("no call is being served here; ask from inside a handler") from None


def current_call() -> Call:
    """In a handler: the `Call` that it serves, with the request's id, sequence and headers."""
    calls = current_calls()
    if len(calls) > 1:
        raise RuntimeError(f"this is a batch of {len(calls)} calls; use current_calls()")
    return calls[0]


class Jobs(abc.ABC):
    """A subclass says how to wait."""

    # What the extension's operations get as `block`.
    block: Any = True
    is_async = False

    def __init__(self, handler: Callable[[Any], object], batch_size: int | None, native: Handler):
        self._handler, self._batch_size, self.native = handler, batch_size, native
        self.is_draining = self.is_stopping = False

    def drain(self, grace: float) -> None:
        self.native.drain(grace)
        self.is_draining = True

    def stop(self) -> None:
        self.is_stopping = True
        self.native.retire()

    @abc.abstractmethod
    def wait(self, operation: T) -> Awaitable[T]:
        """The result of one of the extension's operations."""

    @abc.abstractmethod
    def pause(self, calls: list[Call]) -> Awaitable[None]:
        """Free the handler until one of `calls` can go on."""

    @abc.abstractmethod
    def fork(self, call: Call, job: Job) -> None:
        """Make `job` the paused job of a call."""

    @abc.abstractmethod
    def runner(self) -> object:
        """The thread or task that is running now."""

    def join(self, calls: list[Call], call: Call) -> None:
        """Add to the calls of the job that is running now."""
        calls.append(call)

    def leave(self, calls: list[Call], call: Call) -> None:
        calls.remove(call)

    async def serve(self, calls: list[Call]) -> None:
        """The job of new calls. The list always has those that it is responsible for."""
        try:
            if self._batch_size is not None:
                await self._serve_batch(calls, self._batch_size)
            else:
                await self._serve_one(calls[0])
        finally:
            for call in calls:
                call._close()

    async def _serve_one(self, call: Call) -> None:
        _current.set([call])
        try:
            result = self._handler(call._take_request())
            if isinstance(result, Awaitable):
                result = await self._check_async(result)
            if isinstance(result, (Iterator, AsyncIterator)):
                await self._stream(call, result)
            elif await self.wait(call._send(result, True, self.block)):
                return
            del result
        except Exception as error:
            fail(call, error)
        await self._finish(call)

    async def _stream(self, call: Call, responses: Responses) -> None:
        send, wait, block = call._send, self.wait, self.block
        try:
            if ANNOUNCE_STREAM in call.headers and not await wait(send(StreamBegins, False, block)):
                await self._drain(call)
            if isinstance(responses, Iterator):
                for response in responses:
                    if not await wait(send(response, False, block)):
                        await self._drain(call)
                    if self.is_stopping:
                        return call._close()
            else:
                async for response in self._check_async(responses):
                    if not await wait(send(response, False, block)):
                        await self._drain(call)
            call.end()
        finally:
            await _close(responses)

    async def _drain(self, call: Call) -> None:
        await self.pause([call])
        while not await self.wait(call._flush(self.block)):
            await self.pause([call])

    async def _finish(self, call: Call) -> None:
        """Send all that is left of a call, up to its end."""
        while not await self._flush(call):
            await self.pause([call])

    async def _flush(self, call: Call) -> bool:
        """Send what there is room for. If that fails, the failure ends the call."""
        try:
            return await self.wait(call._flush(self.block))
        except BrokerError as error:
            fail(call, error)
            with contextlib.suppress(BrokerError):
                await self.wait(call._flush(self.block))
            return True

    async def _serve_batch(self, calls: list[Call], size: int) -> None:
        places = Places(self, calls, size)
        requests = list(places.place(calls.copy()).values())
        if not requests:
            return
        _current.set(places.calls)
        streams: dict[Call, Responses] = {}
        try:
            results = self._handler(requests)
            del requests
            if isinstance(results, Awaitable):
                results = await self._check_async(results)
            if isinstance(results, Generator | AsyncGenerator):
                await self._stream_batch(places, results)
            else:
                for call, result in zip(calls, _one_each(results, calls), strict=True):
                    if isinstance(result, (Iterator, AsyncIterator)):
                        streams[call] = result
                    else:
                        await self._answer(call, result, True)
        except Exception as error:
            for call in calls:
                fail(call, error)
        for call in calls.copy():
            if call in streams or not await self._flush(call):
                self.hand_on(calls, call, streams.get(call))

    def hand_on(self, calls: list[Call], call: Call, responses: Responses | None = None) -> None:
        """Give one of a batch's calls a job of its own, for what is left to send."""
        self.leave(calls, call)
        self.fork(call, self._go_on(call, responses))

    async def _go_on(self, call: Call, responses: Responses | None) -> None:
        """The job of a call that has left its batch."""
        _current.set([call])
        try:
            try:
                if responses is not None and call.cancelled:
                    await _close(responses)
                    call.end()
                elif responses is not None:
                    await self._stream(call, responses)
            except Exception as error:
                fail(call, error)
            await self._finish(call)
        finally:
            call._close()

    async def _answer(self, call: Call, result: object, is_last: bool) -> bool:
        """Answer one call of a batch, whose troubles are its own. False if it has to wait."""
        try:
            if not isinstance(result, Exception):
                return await self.wait(call._send(result, is_last, self.block))
            fail(call, result)
        except Exception as error:
            fail(call, error)
        return await self._flush(call)

    async def _stream_batch(self, places: Places, pairs: Responses) -> None:
        """Send what a generator yields for several calls."""
        current_places.set(places)
        try:
            for call in places.held:
                places.announce(call)
            places.runner = self.runner()
            with contextlib.suppress(Idle):
                if isinstance(pairs, Iterator):
                    for pair in pairs:
                        if not await self._answer_pair(places, pair):
                            return
                else:
                    async for pair in self._check_async(pairs):
                        if not await self._answer_pair(places, pair):
                            return
            for call in places.held:
                call.end()
        finally:
            places.runner = None
            await _close(pairs)

    async def _answer_pair(self, places: Places, pair: Any) -> bool:
        """Pause only while every open call is behind, and say whether to go on."""
        index, calls = _index_of(pair, len(places.calls)), places.held
        call = places.calls[index]
        if index in places.vacant or call._has_ended:
            # The others hear of their own cancellation only when they are sent something.
            for other in calls:
                if not other._has_ended and other.cancelled:
                    other.end()
        elif not await self._answer(call, pair[1], False) and not call._is_behind:
            # It has room, but its turn is over.
            await self.pause([call])
        while not self.is_stopping:
            places.behind = [it for it in calls if it._is_behind and not await self._flush(it)]
            still_open = [it for it in calls if not it._has_ended]
            if not still_open or not set(still_open) <= set(places.behind):
                # Another thread may have resumed the job.
                places.runner = self.runner()
                return bool(still_open)
            await self.pause(places.behind)
        return False

    def _check_async(self, result: T) -> T:
        if not self.is_async:
            if isinstance(result, Coroutine):
                result.close()
            raise TypeError(f"a plain handler returned {result!r}; declare it with `async def`")
        return result


async def _close(responses: Responses) -> None:
    if isinstance(responses, Generator):
        responses.close()
    elif isinstance(responses, AsyncGenerator):
        await responses.aclose()


def _one_each(results: object, calls: list[Call]) -> list[object]:
    if not isinstance(results, Iterable) or isinstance(results, str | bytes | dict):
        raise TypeError(f"a handler of batches must return a list, not {type(results).__name__}")
    listed = list(results)
    if len(listed) != len(calls):
        raise ValueError(f"the handler gave {len(listed)} results for {len(calls)} requests")
    return listed


def _index_of(pair: object, count: int) -> int:
    match pair:
        case tuple((index, _)) if isinstance(index, SupportsIndex) and index in range(count):
            return index.__index__()
    raise TypeError(
        f"a generator of batches must yield (index, response), with an index below {count}"
    )
