"""Queues. The calls that move items are inherited from the extension."""

from __future__ import annotations

import contextlib
import copyreg
from collections.abc import Iterable, Iterator
from queue import Full
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, Unpack

from . import _connection, _native, _opening, _packing, _private
from ._arrays import Shape, blank
from ._errors import BrokerError, Disconnected, EpochEnd, Invalid, NotFound, ShutDown
from ._loan import Loan, PutOptions
from ._native import Client, Handle, Producer

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

T = TypeVar("T")
Order = Literal["fifo", "priority", "shuffle"]
WhenFull = Literal["block", "refuse", "drop_oldest"]

# How to open something by name: a method of `Client`, and its arguments.
Recipe = tuple[Any, ...]


# Defaults of these types equal the plain values, but can be told from a value that was given.
class _UnsetStr(str):
    pass


class _UnsetInt(int):
    pass


_FIFO: Any = _UnsetStr("fifo")
_BLOCK: Any = _UnsetStr("block")
_FIVE: Any = _UnsetInt(5)


def read_settings(maxsize: int, **settings: object) -> dict[str, object]:
    """The settings that were given. The others stay as an existing queue has them."""
    given = {k: v for k, v in settings.items() if not isinstance(v, _UnsetStr | _UnsetInt)}
    return {"maxsize": maxsize if maxsize > 0 else None, **given}


class Queue(_native.Endpoint[T], Generic[T]):
    """A queue in shared memory, with the interface of `multiprocessing.Queue`.

    With a `name`, every program on the daemon can open it. It is created if need be, and a setting
    that differs from an existing queue's is a `ValueError`. A `durable` one is kept on the
    daemon's disk, and a put returns once it is synced.
    """

    _closed = False
    _held: Handle | None = None
    # What keeps it alive between its arrival in an item and its first use.
    _arrival: _native.Ref[Any] | None = None
    _origin: _connection.Origin
    _number: int
    _marks: int
    _recipe: Recipe | None

    def __init__(
        self,
        maxsize: int = 0,
        *,
        name: str | None = None,
        max_bytes: int | None = None,
        order: Order = _FIFO,
        max_attempts: int = _FIVE,
        durable: bool = False,
        when_full: WhenFull = _BLOCK,
        ttl: float | None = None,
        seed: int | None = None,
        min_after_dequeue: int | None = None,
        producers: int | None = None,
        ctx: object = None,
    ) -> None:
        client = _connection.client()
        if durable and _private.is_private(client):
            raise Invalid(
                "durable=True needs a daemon that outlives the program, and this one is private; "
                "run `brokerd --state-dir DIR`, or leave it out"
            )
        settings = read_settings(
            maxsize,
            max_bytes=max_bytes,
            order=order,
            max_attempts=max_attempts,
            when_full=when_full,
            ttl=ttl,
            seed=seed,
            min_after_dequeue=min_after_dequeue,
            producers=producers,
            durable=durable or None,
        )
        self._recipe = None if name is None else ("queue", name, settings)
        self._adopt(client.queue(name, settings))
        if name is not None:
            _private.warn_of_name(client, "queue", name)

    @classmethod
    def _around(cls, handle: Handle, recipe: Recipe | None) -> Self:
        self = cls.__new__(cls)
        self._recipe = recipe
        self._adopt(handle)
        return self

    def _adopt(self, handle: Handle) -> Handle:
        self._held, self._arrival = handle, None
        self._origin, self._number = handle.client.origin, handle.number
        self._bind(handle)
        return handle

    def _find(self) -> Handle:
        """This queue on the daemon that it came from."""
        client, held = _connection.client_at(self._origin), self._held
        if held is not None and held.client is client and client.is_connected():
            return held
        try:
            return client.queue_by_handle(self._number, held.marks_passed if held else self._marks)
        except NotFound:
            raise NotFound(
                f"{self!r} has gone: it was deleted, or nobody held it any more; keep it open in "
                "the sender until it has arrived, or send it through a brokerd queue"
            ) from None

    def _reopen(self) -> Handle:
        """Called by the extension after a fork or a `connect`, and when the queue is closed."""
        if self._closed:
            raise ValueError(f"Queue {self!r} is closed")
        try:
            return self._adopt(self._find())
        except (Disconnected, NotFound):
            if self._recipe is None or _connection.chosen() is None:
                raise
        return self._adopt(follow(_connection.client(), self._recipe))

    def _handle_even_if_closed(self) -> Handle | None:
        """`None` if it is closed, and has gone since nobody else held it."""
        if not self._closed:
            return self._handle()
        try:
            return self._find()
        except NotFound:
            return None

    def __getstate__(self) -> dict[str, Any]:
        # If it came in an item and has not been used, the next item can share the same hold.
        if self._arrival is not None and _packing.current.get(None) is not None:
            _packing.contain(self._arrival)
            return {**vars(self), "_arrival": None}
        handle = self._handle()
        state = {**vars(self), "_held": None, "_marks": handle.marks_passed}
        if _packing.contain(handle) and self._recipe is None:
            state["_carrier"] = _hold_for_child(handle)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The item has been taken, so it would be lost if a wait for the daemon were given up here.
        with contextlib.suppress(Disconnected):
            self._arrival = _native.arrived(_connection.client_at(self._origin), self._number)
        if self._arrival is not None:
            return
        handle = self._reopen()
        if (carrier := vars(self).pop("_carrier", None)) is not None:
            with contextlib.suppress(NotFound):
                handle.client.queue_by_handle(carrier, 0).purge()

    def __reduce__(self) -> tuple[Any, ...]:
        return vars(copyreg)["__newobj__"], (type(self),), self.__getstate__()

    def __repr__(self) -> str:
        label = "anonymous" if self.name is None else repr(self.name)
        return f"<{type(self).__name__} {label} at {id(self):#x}>"

    @property
    def name(self) -> str | None:
        """Its name, unless it is anonymous."""
        recipe = getattr(self, "_recipe", None)
        return recipe[1] if recipe and recipe[0] == "queue" else None

    @property
    def maxsize(self) -> int:
        """Its bound in items, or 0."""
        return self.info()["max_items"] or 0

    @property
    def is_shutdown(self) -> bool:
        """Whether it has been shut down, by any process."""
        return bool(self.info()["shut_down"])

    @property
    def unfinished_tasks(self) -> int:
        """How many items `join` is waiting for."""
        info = self.info()
        if isinstance(self, JoinableQueue):
            return int(info["unfinished_tasks"])
        return int(info["ready"] + info["delayed"] + info["in_flight"])

    def info(self) -> dict[str, Any]:
        """Its settings, backlog and totals, as `brokerctl queue show --json` prints them."""
        return self._handle().info()

    def qsize(self) -> int:
        """Exactly how many items wait, delayed ones included and claimed ones not."""
        handle = self._handle_even_if_closed()
        return handle.size() if handle else 0

    def empty(self) -> bool:
        """Whether `qsize()` is 0."""
        if self._closed and self._has_put():
            raise OSError("handle is closed")
        handle = self._handle_even_if_closed()
        return handle is None or handle.is_empty()

    def full(self) -> bool:
        """Whether it has reached `maxsize` or `max_bytes`."""
        handle = self._handle_even_if_closed()
        return handle is not None and handle.is_full()

    def put_nowait(self, obj: T) -> None:
        """`put(obj, False)`."""
        self.put(obj, False)

    def get_nowait(self) -> T:
        """`get(False)`."""
        return self.get(False)

    def loan(
        self,
        shape: Shape,
        dtype: DTypeLike = "float64",
        *,
        block: bool = True,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> Loan:
        """A context manager that gives an uninitialized array in the arena, and then puts it.

        The array turns read-only when it is sent. If a view of it survives, a copy is sent instead.
        """
        return Loan(self, blank(shape, dtype), block, timeout, options)

    def __iter__(self) -> Iterator[T]:
        """Get items, across epochs, until the queue is shut down and drained."""
        while True:
            try:
                yield self.get()
            except EpochEnd:
                pass
            except ShutDown:
                return

    def epoch(self) -> Iterator[T]:
        """Get items until the end of this epoch, or of the queue."""
        try:
            while True:
                yield self.get()
        except (EpochEnd, ShutDown):
            return

    def end_epoch(self) -> None:
        """Mark the end of an epoch behind the items put so far. Every consumer is told once."""
        self._handle().end_epoch()

    def producer(self) -> Producer:
        """Register a producer. The last one to finish shuts the queue down."""
        return self._handle().producer()

    def join(self, timeout: float | None = None) -> None:
        """Wait until every item has been got, acknowledged, dead-lettered, expired or dropped."""
        self._join(True, timeout)

    def _join(self, block: bool, timeout: float | None) -> Any:
        handle, timeout = _opening.within(timeout, "timed_out", self._handle_even_if_closed)
        return handle and handle.join(isinstance(self, JoinableQueue), block, timeout)

    def shutdown(self, immediate: bool = False) -> None:
        """Make puts raise `ShutDown`, and gets too once the queue is drained or if `immediate`."""
        self._handle().shutdown(bool(immediate))

    def purge(self) -> int:
        """Drop the items that wait, and return how many."""
        return self._handle().purge()

    def delete(self) -> None:
        """Shut the queue down at once and free its name, or its group's."""
        self._handle().delete()

    def make_durable(self) -> None:
        """Keep a named queue on disk from now on, with the items that it has."""
        self._handle().update({"durable": True})

    def update(
        self,
        *,
        maxsize: int | None = None,
        max_bytes: int | None = None,
        max_attempts: int | None = None,
        ttl: float | None = None,
    ) -> None:
        """Change the settings that are given. 0 removes a bound or the time to live."""
        changes = {"maxsize": maxsize, "max_bytes": max_bytes, "max_attempts": max_attempts}
        self._handle().update({**changes, "ttl": ttl})

    def pause(self) -> None:
        """Hold delivery: consumers wait, while puts and the claims that there are go on."""
        self._handle().update({"paused": True})

    def resume(self) -> None:
        """Undo `pause`."""
        self._handle().update({"paused": False})

    def reopen(self) -> None:
        """Undo `shutdown`. Its registered producers count anew."""
        self._handle().reopen()

    def dead_letters(self) -> Queue[T]:
        """The queue of the items that were rejected or ran out of attempts."""
        handle = self._handle().dead_letters()
        return Queue._around(handle, ("queue", handle.name, {}) if handle.name else None)

    def requeue(self, count: int | None = None) -> int:
        """Move the oldest `count` dead letters, or all, back with fresh attempts. Say how many."""
        return self._handle().requeue(count)

    def close(self) -> None:
        """Let go of the queue. Other handles on it, in this process too, are not affected."""
        self._closed, self._marks, self._held, self._arrival = True, 0, None, None
        self._bind(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def join_thread(self) -> None:
        """Do nothing, as there is no feeder thread. The queue must have been closed."""
        if not self._closed:
            raise AssertionError(f"Queue {self!r} not closed")

    def cancel_join_thread(self) -> None:
        """Do nothing, as there is no feeder thread."""


class JoinableQueue(Queue[T]):
    """A queue whose `join` also waits for a `task_done` for each item that `get` returned."""

    def task_done(self) -> None:
        """Report the work on one item as done."""
        try:
            if handle := self._handle_even_if_closed():
                return handle.task_done()
        except Invalid:
            raise ValueError("task_done() called too many times") from None


def _hold_for_child(handle: Handle) -> int | None:
    """Keep a queue held until a child that is starting has opened it.

    The daemon refuses to let a queue's only holder wait for memory, since nobody could free any. So
    the queue is put, as an item, on a second one, whose number is returned for the child to purge.
    """
    with contextlib.suppress(Full, BrokerError):
        carrier: Queue[object] = Queue._around(handle.client.queue(None, {}), None)
        carrier.put_nowait(Queue._around(handle, None))
        _packing.contain(carrier._handle())
        return carrier._number
    return None


def follow(client: Client, recipe: Recipe) -> Handle:
    method, *arguments = recipe
    handle: Handle = getattr(client, method)(*arguments)
    return handle


def get_any(
    queues: Iterable[Queue[T]], block: bool = True, timeout: float | None = None
) -> tuple[Queue[T], T]:
    """Get from whichever of `queues` has an item, and return that queue and the item.

    The queues take turns. One that has been shut down is passed over until all have.
    """
    queues = list(queues)
    position, item = get_from_any(queues, block, timeout)
    return queues[position], item


def get_from_any(queues: list[Queue[T]], block: bool, timeout: float | None) -> Any:
    handles, timeout = _opening.within(
        timeout if block else 0, "empty", lambda: [queue._handle() for queue in queues]
    )
    return _native.get_any(handles, block, timeout)
