"""The references that a generator yields, on their way from its worker to its caller.

They travel on a queue, which the daemon shuts down when the task ends. A task that is tried
again begins anew. So each has its position, and checksums that show whether it follows on from what
the reader has had.
"""

import contextlib
import os
import queue
import threading
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Generic, Self, TypeVar, cast

from .. import _native, _objects
from .._errors import BrokerError, ShutDown, WorkerLost
from .._native import Client, Ref
from .._queue import Queue

T = TypeVar("T")

# A position, the checksums of all values before it and up to it, and its reference or, at the end,
# nothing.
Channel = Queue[tuple[int, int, int, Ref[Any] | None]]

# After so many, a generator waits until its reader has them all.
_WINDOW = 16

# While it waits, it looks this often whether it is in the way of other work, in seconds.
_PATIENCE = 0.5

# About what a reference on its way counts against the budget.
_LEAST_COST = 2048

# Those of this process.
_open: weakref.WeakSet["RefStream[Any]"] = weakref.WeakSet()


def new_channel(client: Client) -> Channel:
    return Queue._around(client.queue(None, {}), None)


class RefStream(Generic[T]):
    """The `Ref`s that a remote generator yields, for `for` or `async for`.

    If it fails, the last has its error. Closing or dropping this stops the generator.
    """

    def __init__(self, channel: Channel, completed: Ref[None]) -> None:
        self._channel, self._completed = channel, completed
        self._arrived: dict[int, tuple[int, int, Ref[T]]] = {}
        self._position, self._checksum, self._is_over = 0, 0, False
        # The checksums of the attempts that have yielded all.
        self._ends: set[int] = set()
        # Whether the generator has ended, and the reader is yet to learn how.
        self._owes_end = False
        # Held while a reference is between the queue and `_arrived` in another thread.
        self._draining = threading.Lock()
        self._stop = weakref.finalize(self, _stop, channel, os.getpid())
        self._stop.atexit = False
        _open.add(self)

    def completed(self) -> Ref[None]:
        """A reference that is ready once the generator has ended, and has its error if it fails."""
        return self._completed

    def close(self) -> None:
        """Stop the generator at its next `yield`."""
        self._is_over, self._owes_end = True, False
        self._arrived.clear()
        self._stop()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Ref[T]:
        while self._position not in self._arrived and not self._is_over:
            with self._receiving():
                self._receive()
        return self._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Ref[T]:
        while self._position not in self._arrived and not self._is_over:
            with self._receiving():
                await self._receive_async()
        return self._take(StopAsyncIteration)

    def _receive(self) -> None:
        if _objects.while_waiting is None:
            return self._keep(*self._channel.get())
        import asyncio

        is_in_loop = asyncio._get_running_loop() is not None
        with _objects.while_waiting(), contextlib.suppress(queue.Empty):
            return self._keep(*self._channel.get(timeout=None if is_in_loop else _PATIENCE))
        asyncio.run(self._receive_or_fail())

    async def _receive_async(self) -> None:
        from ..aio import Queue

        if _objects.while_waiting is None:
            return self._keep(*await Queue.wrap(self._channel).get())
        with _objects.while_waiting(), contextlib.suppress(queue.Empty):
            return self._keep(*await Queue.wrap(self._channel).get(timeout=_PATIENCE))
        await self._receive_or_fail()

    async def _receive_or_fail(self) -> None:
        """A task also waits for the generator's end, so that the daemon can tell it of a cycle."""
        import asyncio

        from .. import aio

        async def receive() -> None:
            self._keep(*await aio.Queue.wrap(self._channel).get())

        item, end = map(asyncio.ensure_future, [receive(), aio.wait([self._completed])])
        try:
            await asyncio.wait([item, end], return_when=asyncio.FIRST_COMPLETED)
            if not item.done():
                end.result()
            await item
        finally:
            item.cancel()
            end.cancel()

    def __reduce__(self) -> Any:
        raise TypeError("a stream stays in the process that has asked for it; send its references")

    @contextlib.contextmanager
    def _receiving(self) -> Iterator[None]:
        try:
            yield
        except ShutDown:
            with self._draining:
                self._is_over, self._owes_end = True, not self._is_over
            self._stop.detach()

    def _keep(self, position: int, before: int, after: int, ref: Ref[Any] | None) -> None:
        if ref is None:
            self._ends.add(before)
        elif position >= self._position:
            self._arrived[position] = before, after, ref

    def _take(self, end: type[Exception]) -> Ref[T]:
        if arrived := self._arrived.pop(self._position, None):
            before, after, ref = arrived
            if before != self._checksum:
                return self._break_off()
            self._position, self._checksum = self._position + 1, after
            return ref
        if self._owes_end:
            self._owes_end = False
            if self._completed.info()["state"] == "failed":
                return cast(Ref[T], self._completed)
            if self._checksum not in self._ends:
                return self._break_off()
        raise end

    def _break_off(self) -> Ref[T]:
        """The last reference, where going on would join two attempts that differ."""
        self.close()
        promise: _native.Promise[T] = _native.Promise()
        promise.fail(
            WorkerLost(
                f"the generator was tried again, and did not begin with the {self._position} "
                "values that had been read; call it again, or have it yield the same each time"
            )
        )
        return promise.ref

    def _drain(self) -> None:
        with self._draining, contextlib.suppress(queue.Empty, BrokerError):
            for item in self._channel.get_many(_WINDOW, timeout=0):
                self._keep(*item)


def _stop(channel: Channel, owner: int) -> None:
    with contextlib.suppress(BrokerError):
        if os.getpid() == owner:
            channel.shutdown(immediate=True)


def drain_all() -> None:
    """Let the generators go on whose readers are not reading."""
    for stream in _open.copy():
        stream._drain()


def close_all() -> None:
    for stream in _open.copy():
        stream.close()


class Outlet:
    """A worker's end. `is_in_the_way` says whether its waiting holds up other work."""

    def __init__(
        self, channel: Channel, check: Callable[[object], None], is_in_the_way: Callable[[], bool]
    ) -> None:
        self._channel, self._check, self._is_in_the_way = channel, check, is_in_the_way
        self._count, self._checksum = 0, 0
        # How many more bytes it may yield without waiting, and whether it may be allowed that.
        self._leeway, self._may_run_ahead = 0, True

    def pour(self, values: Any) -> None:
        with contextlib.closing(values):
            for value in values:
                if not self._put(value):
                    return
                del value
                while self._is_ahead():
                    with self._waiting():
                        self._channel.join(_PATIENCE)
                        break
        self._send(None, self._checksum)

    async def pour_async(self, values: Any) -> None:
        from ..aio import Queue

        async with contextlib.aclosing(values):
            async for value in values:
                if not self._put(value):
                    return
                del value
                while self._is_ahead():
                    with self._waiting():
                        await Queue.wrap(self._channel).join(_PATIENCE)
                        break
        self._send(None, self._checksum)

    def _put(self, value: object) -> bool:
        """False if nobody reads any more."""
        if isinstance(value, Ref):
            ref, checksum = value, _native.checksum(value.handle.to_bytes(8), self._checksum)
        else:
            self._check(value)
            client = self._channel._handle().client
            ref, checksum = _native.store_and_sum(client, value, self._checksum)
        if self._leeway > 0:
            self._leeway -= max(ref.info()["bytes"], _LEAST_COST)
        return self._send(ref, checksum)

    def _send(self, ref: Ref[Any] | None, checksum: int) -> bool:
        try:
            self._channel.put((self._count, self._checksum, checksum, ref))
        except ShutDown:
            return False
        self._count, self._checksum = self._count + 1, checksum
        return True

    def _is_ahead(self) -> bool:
        return self._leeway <= 0 and self._count % _WINDOW == 0

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            with (_objects.while_waiting or contextlib.nullcontext)():
                yield
            self._may_run_ahead = True
        except TimeoutError:
            if self._channel.is_shutdown:
                self._leeway = 1
            elif self._is_in_the_way():
                self._run_ahead()

    def _run_ahead(self) -> None:
        """The reader may wait for that other work before it reads on. An endless one must stop."""
        if self._may_run_ahead:
            budget = self._channel._handle().client.status()["arena"]["budget_bytes"]
            self._leeway, self._may_run_ahead = budget // 4, False
        else:
            warnings.warn(
                "a generator keeps other work waiting, and waits for its reader; read its stream "
                "or close it, or give its actor a larger max_concurrency",
                RuntimeWarning,
                stacklevel=1,
            )


async def as_async(values: Any) -> AsyncIterator[object]:
    with contextlib.closing(values):
        for value in values:
            yield value


os.register_at_fork(after_in_child=_open.clear)
