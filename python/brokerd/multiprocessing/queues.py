"""`Queue`, `JoinableQueue` and `SimpleQueue`."""

from __future__ import annotations

import contextlib
import os
import threading
from multiprocessing import connection, queues
from queue import Empty
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._native import Encoded, Message
from .._queue import JoinableQueue, Queue
from . import _standard

__all__ = ["JoinableQueue", "Queue", "SimpleQueue"]

if not TYPE_CHECKING:
    __getattr__ = _standard.names_of(queues)

T = TypeVar("T")


class SimpleQueue(Generic[T]):
    """An unbounded queue with only `put`, `get`, `empty` and `close`.

    The standard pools, when they are given one of our contexts, wait on the descriptor of its
    `_reader`. So beside the queue is a pipe with one byte for each item. The byte is written before
    the item is put and read after it is taken, so no `get` ever has to wait for it.
    """

    def __init__(self, *, ctx: object = None) -> None:
        self.__setstate__((Queue(), *connection.Pipe(duplex=False)))
        os.set_blocking(self._count_out.fileno(), False)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._items, self._count_out, self._count_in

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._items: Queue[Any] = state[0]
        self._count_out, self._count_in = state[1:]
        self._rlock = threading.Lock()
        # What `_reader.poll` has taken, with the process that it is for.
        self._polled: list[tuple[int, Message[T]]] = []

    def put(self, obj: T) -> None:
        """Put an item. Arrays in it are copied before this returns."""
        count_in, item = self._count_in.fileno(), Encoded(obj)
        os.write(count_in, b"\0")
        try:
            self._items.put(item)
        except BaseException:
            _read_one(self._count_out.fileno())
            raise

    def get(self) -> T:
        """Remove and return the next item, waiting for one if need be."""
        count_out = self._count_out.fileno()
        message = self._polled.pop()[1] if self._has_polled() else self._items.get_message()
        _read_one(count_out)
        return message.item

    def empty(self) -> bool:
        """Whether no item waits."""
        if self._count_out.closed:
            raise OSError("handle is closed")
        return not self._has_polled() and self._items.empty()

    def close(self) -> None:
        """Let go of the queue in this process."""
        self._polled.clear()
        for part in (self._items, self._count_out, self._count_in):
            part.close()

    def _has_polled(self) -> bool:
        return bool(self._polled) and self._polled[-1][0] == os.getpid()

    def _poll(self, timeout: float | None = 0.0) -> bool:
        # No lock keeps other readers away between a poll and a get, so this takes the item already.
        if not self._has_polled():
            try:
                self._polled.append((os.getpid(), self._items.get_message(timeout=timeout)))
            except Empty:
                return False
        return True

    @property
    def _reader(self) -> _End[T]:
        return _End(self, self._count_out)

    @property
    def _writer(self) -> _End[T]:
        return _End(self, self._count_in)


def _read_one(descriptor: int) -> None:
    # A put that Ctrl-C has interrupted takes its byte back, though its item may have gone in.
    with contextlib.suppress(BlockingIOError):
        os.read(descriptor, 1)


class _End(Generic[T]):
    """What the standard pools use of the connections inside a standard `SimpleQueue`."""

    def __init__(self, queue: SimpleQueue[T], pipe: connection.Connection[Any, Any]) -> None:
        self.send, self.recv, self.poll = queue.put, queue.get, queue._poll
        self.fileno = pipe.fileno
        self._pipe = pipe

    @property
    def closed(self) -> bool:
        return self._pipe.closed

    def close(self) -> None:
        """Do nothing: `put` and `get` each need both ends of the pipe."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _End) and other._pipe is self._pipe

    def __hash__(self) -> int:
        return hash(self._pipe)
