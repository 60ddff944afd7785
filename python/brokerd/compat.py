"""`SharedQueue` and `SharedMemoryMgr`, for programs that were written against PaddlePaddle's."""

import contextlib
import queue
import weakref
from pickle import PickleBuffer
from typing import Any, NamedTuple

from . import _objects, _opening
from ._budget import Budget
from ._errors import ClaimExpired, NotFound, ShutDown, TooLarge
from ._native import Encoded, Ref
from ._queue import Queue

__all__ = [
    "MemoryFullError",
    "SharedBuffer",
    "SharedBufferError",
    "SharedMemoryError",
    "SharedMemoryMgr",
    "SharedQueue",
    "SharedQueueError",
]

_DEFAULT_CAPACITY = 1 << 30
_DEFAULT_PAGE = 64 << 10

# Each unit of a budget takes a little of the arena, so in a larger manager one is several pages.
_MAX_UNITS = 1 << 14

# How long a process that is stopped while it tidies a manager's slots can hold up `release`.
_FORGET_SECONDS = 1.0

_RELEASED = "the manager has been released; make a new one"


class _Contents(NamedTuple):
    charge: Ref[Any]
    data: Ref[Any] | None
    size: int


# A buffer in the daemon: a queue with exactly one item, until the buffer is freed.
Slot = Queue[_Contents]


class SharedQueueError(ValueError):
    """The item can never fit, or the queue has been released."""


class SharedMemoryError(ValueError):
    """A manager cannot do what was asked."""


class SharedBufferError(SharedMemoryError):
    """A buffer cannot do what was asked."""


class MemoryFullError(SharedMemoryError):
    """The manager has too few free pages."""

    @property
    def errmsg(self) -> str:
        return str(self)


def _divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


_managers: weakref.WeakValueDictionary[Ref[Any], "SharedMemoryMgr"] = weakref.WeakValueDictionary()


class SharedMemoryMgr:
    """A budget of `capacity` bytes, which buffers and queues in any process share by the page.

    It ends with `release()`, or once no process or message has it or one of its buffers or queues.
    """

    def __init__(self, capacity: int | None = None, pagesize: int | None = None) -> None:
        capacity = _DEFAULT_CAPACITY if capacity is None else int(capacity)
        self._page = _DEFAULT_PAGE if pagesize is None else int(pagesize)
        if not 0 < self._page <= capacity:
            raise SharedMemoryError(
                f"a capacity of {capacity} bytes holds no page of {self._page}; raise the "
                "capacity or lower the pagesize"
            )
        self._unit = self._page * _divide_up(capacity // self._page, _MAX_UNITS)
        self._budget = Budget(capacity // self._unit)
        # Holds every buffer's slot, so that a buffer lives while it is only a pickle in some pipe.
        self._slots: Queue[Slot] = Queue(max_attempts=1 << 30)
        self._stored: Ref[Any] = self._budget.store(vars(self))
        _managers[self._stored] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_manager, (self._stored,)

    def malloc(self, size: int, wait: bool = True, timeout: float | None = None) -> "SharedBuffer":
        """A buffer for at least `size` bytes. It lives until it is freed or the manager ends."""
        if size < 0:
            raise SharedMemoryError(f"size must be 0 or more, not {size}")
        limit = timeout if wait else 0
        try:
            slot, _ = _opening.within(limit, "full", lambda: self._make_slot(size, limit))
        except queue.Full:
            raise MemoryFullError(f"{size} bytes are not free; free a buffer first") from None
        except ShutDown:
            raise SharedMemoryError(_RELEASED) from None
        return SharedBuffer(self, max(1, _divide_up(size, self._page)) * self._page, slot._number)

    def _make_slot(self, size: int, timeout: float | None) -> Slot:
        settings: dict[str, object] = {"maxsize": 1, "when_full": "drop_oldest"}
        slot: Slot = Queue._around(self._budget.client().queue(None, settings), None)
        slot.put(_Contents(self._charge(size, timeout), None, 0), timeout=timeout)
        try:
            self._slots.put(slot, timeout=timeout)
        except BaseException:
            slot.purge()
            raise
        return slot

    def free(self, buffer: "SharedBuffer") -> None:
        buffer.free()

    def release(self) -> None:
        """End the manager for all processes, and free its buffers. Queued items stay queued."""
        self._budget.close()
        self._slots.shutdown()
        for slot in self._slots:
            slot.shutdown(immediate=True)

    def _charge(self, size: int, timeout: float | None) -> Ref[Any]:
        units = max(1, _divide_up(size, self._unit))
        if units > self._budget.units:
            capacity = self._budget.units * self._unit
            raise MemoryFullError(
                f"{size} bytes can never fit in a capacity of {capacity}; raise it"
            )
        try:
            return self._budget.charge(units, timeout)
        except ShutDown:
            raise SharedMemoryError(_RELEASED) from None

    def _forget(self, freed: int) -> None:
        """Let go of empty slots, from the oldest up to the one numbered `freed`.

        A queue has no way to remove just that one. So a few slots that are in use go to the back
        each time, which keeps the empty ones from outnumbering them.
        """
        passed = 0
        with contextlib.suppress(queue.Empty, queue.Full, ClaimExpired, ShutDown):
            while passed < 2:
                claim = self._slots.claim(block=False, deadline=_FORGET_SECONDS)
                if not claim.item.empty():
                    self._slots.put_nowait(claim.item)
                    passed += 1
                claim.ack()
                if claim.item._number == freed:
                    return


def _find_manager(stored: Ref[Any]) -> SharedMemoryMgr:
    if (manager := _managers.get(stored)) is None:
        manager = SharedMemoryMgr.__new__(SharedMemoryMgr)
        vars(manager).update(_objects.get(stored), _stored=stored)
        _managers[stored] = manager
    return manager


class SharedBuffer:
    """Bytes from `SharedMemoryMgr.malloc`. A copy that travels elsewhere is the same buffer."""

    def __init__(self, owner: SharedMemoryMgr, capacity: int, slot: int) -> None:
        self._owner, self._capacity, self._slot = owner, capacity, slot

    def _open(self) -> Slot:
        """Raises `NotFound` once the manager has let go of it."""
        return Queue._around(self._owner._budget.client().queue_by_handle(self._slot, 0), None)

    def _contents(self) -> _Contents | None:
        """`None` once it has been freed."""
        try:
            return next((message.item for message in self._open().peek()), None)
        except (NotFound, ShutDown):
            return None

    def owner(self) -> SharedMemoryMgr:
        return self._owner

    def put(self, data: bytes | bytearray | memoryview | str, override: bool = False) -> None:
        """Store `data`, with text as UTF-8."""
        view = memoryview(data.encode() if isinstance(data, str) else data)
        self._check_fit(view.nbytes)
        if not override and self.size() > 0:
            raise SharedBufferError("the buffer already holds data; pass override=True")
        stored = self._owner._budget.store(PickleBuffer(view if view.c_contiguous else bytes(view)))
        with contextlib.suppress(NotFound, ShutDown):
            if (contents := self._contents()) is not None:
                return self._open().put(_Contents(contents.charge, stored, view.nbytes))
        raise SharedBufferError("the buffer has been freed; allocate another")

    def _check_fit(self, size: int) -> None:
        if not 0 <= size <= self._capacity:
            raise SharedBufferError(
                f"{size} bytes do not fit in a buffer of {self._capacity}; allocate more"
            )

    def get(
        self, offset: int = 0, size: int | None = None, no_copy: bool = False
    ) -> bytes | memoryview | None:
        """What is stored, or `None`. A negative `offset` counts from the end.

        With `no_copy` it is a read-only view, which a later `put` or `free` does not change.
        """
        stored, length = (self._contents() or (None, None, 0))[1:]
        if stored is None or length == 0:
            return None
        start = offset + length if offset < 0 else offset
        end = length if size is None else start + size
        if not 0 <= start <= end <= length:
            raise SharedBufferError(f"bytes {start} to {end} are not among the {length} stored")
        view = memoryview(_objects.get(stored)).toreadonly()[start:end]
        return view if no_copy else bytes(view)

    def size(self) -> int:
        """How many bytes are stored."""
        contents = self._contents()
        return contents.size if contents else 0

    def resize(self, size: int) -> None:
        """Cut what is stored to `size` bytes, or fill it up with zeros."""
        self._check_fit(size)
        self.put(bytes(self.get() or b"")[:size].ljust(size, b"\0"), override=True)

    def capacity(self) -> int:
        """How many bytes can be stored: 0 once it has been freed."""
        return self._capacity if self._contents() else 0

    def free(self) -> bool:
        """Return the pages to the manager. False if some process has done so before."""
        try:
            slot = self._open()
        except NotFound:
            return False
        if slot.purge() == 0:
            return False
        # This drops what another process was putting just then.
        slot.shutdown(immediate=True)
        self._owner._budget.wake()
        self._owner._forget(self._slot)
        return True


class SharedQueue:
    """A queue whose waiting items take at most `memsize` bytes, or share those of `mem_mgr`."""

    def __init__(
        self,
        maxsize: int = 0,
        mem_mgr: SharedMemoryMgr | None = None,
        memsize: int | None = None,
        pagesize: int | None = None,
    ) -> None:
        self._manager = mem_mgr
        own_bound = _DEFAULT_CAPACITY if memsize is None else int(memsize)
        self._queue: Queue[Any] = Queue(maxsize, max_bytes=None if mem_mgr else own_bound)
        self._is_released = False

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        self._ensure_usable()
        try:
            if self._manager is None:
                self._queue.put(obj, block, timeout)
            else:
                self._put_with_charge(self._manager, obj, timeout if block else 0)
        except (TooLarge, SharedMemoryError) as error:
            raise SharedQueueError(str(error)) from None

    def _put_with_charge(self, manager: SharedMemoryMgr, obj: Any, timeout: float | None) -> None:
        # In a list it is pickled. A bare array would keep its charge for as long as it is kept.
        item = Encoded(obj if type(obj) is bytes else [obj])
        size = item.size
        charge, left = _opening.within(timeout, "full", lambda: manager._charge(size, timeout))
        try:
            item.contain(charge)
            self._queue.put(item, timeout=left)
        finally:
            # A traceback keeps this frame, which must not keep the charge.
            del item, charge

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        self._ensure_usable()
        item = self._queue.get(block, timeout)
        if self._manager is None:
            return item
        self._manager._budget.wake()
        return item if type(item) is bytes else item[0]

    def release(self) -> None:
        """Let go of the queue. Its items go, and free their capacity, once nobody else has it."""
        self._is_released = True
        self._queue.close()

    def _ensure_usable(self) -> None:
        if self._is_released:
            raise SharedQueueError("the queue has been released; make a new one")

    def put_nowait(self, obj: Any) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Any:
        return self.get(False)

    def qsize(self) -> int:
        return self._queue.qsize()

    def empty(self) -> bool:
        return self._queue.empty()

    def full(self) -> bool:
        return self._queue.full()

    def close(self) -> None:
        self._queue.close()

    def join_thread(self) -> None:
        self._queue.join_thread()

    def cancel_join_thread(self) -> None:
        self._queue.cancel_join_thread()
