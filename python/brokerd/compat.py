"""`SharedQueue` and `SharedMemoryMgr`, for programs that were written against PaddlePaddle's."""

import queue
import time
from typing import Any

from ._errors import ShutDown, TooLarge
from ._native import Encoded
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

# Each token takes a little of the arena, so in a larger manager one stands for several pages.
_MAX_TOKENS = 1 << 14


class SharedQueueError(ValueError):
    """The item can never fit, or the queue has been released."""


class SharedMemoryError(ValueError):
    """A manager cannot do what was asked."""


class SharedBufferError(SharedMemoryError):
    """A buffer cannot do what was asked."""


class MemoryFullError(SharedMemoryError):
    """The manager has too few free pages."""


def _divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


class SharedMemoryMgr:
    """A budget of `capacity` bytes, which buffers and queues in any process share by the page."""

    def __init__(self, capacity: int | None = None, pagesize: int | None = None) -> None:
        capacity = _DEFAULT_CAPACITY if capacity is None else int(capacity)
        self._page = _DEFAULT_PAGE if pagesize is None else int(pagesize)
        if not 0 < self._page <= capacity:
            raise SharedMemoryError(
                f"a capacity of {capacity} bytes holds no page of {self._page}; raise the "
                "capacity or lower the pagesize"
            )
        self._unit = self._page * _divide_up(capacity // self._page, _MAX_TOKENS)
        self._tokens = capacity // self._unit
        # Taking an exact batch is all or nothing, and honours a timeout.
        self._free: Queue[bytes] = Queue()
        self._give_back(self._tokens)

    def malloc(self, size: int, wait: bool = True, timeout: float | None = None) -> "SharedBuffer":
        """A buffer for at least `size` bytes, which must be freed."""
        if size < 0:
            raise SharedMemoryError(f"size must be 0 or more, not {size}")
        try:
            tokens = self._take(size, wait, timeout)
        except queue.Empty:
            raise MemoryFullError(f"{size} bytes are not free; free a buffer first") from None
        try:
            return SharedBuffer(self, tokens, max(1, _divide_up(size, self._page)) * self._page)
        except BaseException:
            self._give_back(tokens)
            raise

    def free(self, buffer: "SharedBuffer") -> None:
        buffer.free()

    def _take(self, size: int, block: bool, timeout: float | None) -> int:
        tokens = max(1, _divide_up(size, self._unit))
        if tokens > self._tokens:
            raise MemoryFullError(
                f"{size} bytes can never fit in a capacity of {self._tokens * self._unit}; raise it"
            )
        self._free.get_many(tokens, block, timeout, exact=True)
        return tokens

    def _give_back(self, tokens: int) -> None:
        self._free.put_many([b""] * tokens)


class SharedBuffer:
    """Bytes from `SharedMemoryMgr.malloc`. A copy that travels elsewhere is the same buffer."""

    def __init__(self, owner: SharedMemoryMgr, tokens: int, capacity: int) -> None:
        self._owner, self._tokens, self._capacity = owner, tokens, capacity
        # Holds exactly one item until the buffer is freed.
        self._slot: Queue[bytes] = Queue(1, when_full="drop_oldest")
        self._slot.put(b"")

    def owner(self) -> SharedMemoryMgr:
        return self._owner

    def put(self, data: bytes | bytearray | memoryview | str, override: bool = False) -> None:
        """Store `data`, with text as UTF-8."""
        data = data.encode() if isinstance(data, str) else bytes(memoryview(data))
        if len(data) > self._capacity:
            raise SharedBufferError(
                f"{len(data)} bytes do not fit in a buffer of {self._capacity}; allocate more"
            )
        if not override and self.size() > 0:
            raise SharedBufferError("the buffer already holds data; pass override=True")
        try:
            self._slot.put(data)
        except ShutDown:
            raise SharedBufferError("the buffer has been freed; allocate another") from None

    def get(self, offset: int = 0, size: int | None = None, no_copy: bool = True) -> bytes | None:
        """A copy of what is stored, or `None`. A negative `offset` counts from the end."""
        stored = self._slot.peek()
        data = stored[0].item if stored else b""
        if not data:
            return None
        start = offset + len(data) if offset < 0 else offset
        end = len(data) if size is None else start + size
        if not 0 <= start <= end <= len(data):
            raise SharedBufferError(f"bytes {start} to {end} are not among the {len(data)} stored")
        return data[start:end]

    def size(self) -> int:
        """How many bytes are stored."""
        return int(self._slot.info()["bytes"])

    def capacity(self) -> int:
        """How many bytes can be stored: 0 once it has been freed."""
        return 0 if self._slot.info()["shut_down"] else self._capacity

    def free(self) -> bool:
        """Return the pages to the manager. False if some process has done so before."""
        self._slot.shutdown()
        if self._slot.purge() == 0:
            return False
        self._owner._give_back(self._tokens)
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
                self._put_on_account(self._manager, Encoded(obj), block, timeout)
        except (TooLarge, MemoryFullError) as error:
            raise SharedQueueError(str(error)) from None

    def _put_on_account(
        self, manager: SharedMemoryMgr, item: Encoded, block: bool, timeout: float | None
    ) -> None:
        started = time.monotonic()
        try:
            tokens = manager._take(item.size, block, timeout)
        except queue.Empty:
            raise queue.Full(f"the manager has no {item.size} bytes free") from None
        try:
            left = None if timeout is None else started + timeout - time.monotonic()
            self._queue.put(item, block, left, headers={"tokens": str(tokens)})
        except BaseException:
            manager._give_back(tokens)
            raise

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        self._ensure_usable()
        if self._manager is None:
            return self._queue.get(block, timeout)
        message = self._queue.get_message(block, timeout)
        self._manager._give_back(int(message.headers["tokens"]))
        return message.item

    def release(self) -> None:
        """Let go of the queue. Drain it first if it has a manager that you go on using."""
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
