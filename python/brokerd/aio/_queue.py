"""Queues for asyncio."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, Unpack, cast

from .. import _loan, _queue
from .._arrays import Shape, blank
from .._driver import LATER, finish
from .._errors import EpochEnd, ShutDown
from .._loan import PutOptions
from .._native import Claim, Message

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")


class Queue(Generic[T]):
    """`brokerd.Queue`, with the same arguments, whose waits are coroutines.

    Calls that need only the daemon's answer stay plain, as in `asyncio.Queue`. Those that are not
    here are on `sync`, which is the same queue in its blocking form.
    """

    _blocking: ClassVar[type[_queue.Queue[Any]]] = _queue.Queue
    sync: _queue.Queue[T]

    def __init__(self, maxsize: int = 0, **settings: Any) -> None:
        self.sync = self._blocking(maxsize, **settings)

    @classmethod
    def wrap(cls, queue: _queue.Queue[T]) -> Self:
        """The asyncio form of a blocking queue."""
        self = cls.__new__(cls)
        self.sync = queue
        return self

    def __repr__(self) -> str:
        return f"<aio {self.sync!r}>"

    @property
    def name(self) -> str | None:
        return self.sync.name

    @property
    def maxsize(self) -> int:
        return self.sync.maxsize

    @property
    def is_shutdown(self) -> bool:
        return self.sync.is_shutdown

    @property
    def unfinished_tasks(self) -> int:
        return self.sync.unfinished_tasks

    async def put(
        self, obj: T, *, timeout: float | None = None, **options: Unpack[PutOptions]
    ) -> None:
        """Put an item. If this is cancelled, the item may or may not have been put."""
        await finish(cast(Any, self.sync).put(obj, LATER, timeout, **options))

    async def put_many(
        self, items: Iterable[T], *, timeout: float | None = None, **options: Unpack[PutOptions]
    ) -> None:
        await finish(cast(Any, self.sync).put_many(items, LATER, timeout, **options))

    async def get(self, *, timeout: float | None = None) -> T:
        """Remove and return the next item. If this is cancelled, it has taken none."""
        return await finish(self.sync.get(LATER, timeout))

    async def get_message(self, *, timeout: float | None = None) -> Message[T]:
        return await finish(self.sync.get_message(LATER, timeout))

    async def get_many(self, count: int, *, timeout: float | None = None, **how: Any) -> list[T]:
        return await finish(self.sync.get_many(count, LATER, timeout, **how))

    def claim(self, timeout: float | None = None, *, deadline: float | None = None) -> Claiming[T]:
        """Await this for a `Claim`, or use it as `async with queue.claim() as item`."""
        return Claiming(lambda: finish(self.sync.claim(timeout, block=LATER, deadline=deadline)))

    async def claim_many(
        self, count: int, timeout: float | None = None, **how: Any
    ) -> list[Claim[T]]:
        return await finish(self.sync.claim_many(count, timeout, block=LATER, **how))

    def loan(
        self,
        shape: Shape,
        dtype: DTypeLike = "float64",
        *,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> Loan:
        """Use this as `async with queue.loan(shape, dtype) as array`."""
        return Loan(_loan.Loan(self.sync, blank(shape, dtype), LATER, timeout, options))

    async def join(self, timeout: float | None = None) -> None:
        if (joined := self.sync._join(LATER, timeout)) is not None:
            await finish(joined)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while True:
            try:
                return await self.get()
            except EpochEnd:
                pass
            except ShutDown:
                raise StopAsyncIteration from None

    async def epoch(self) -> AsyncIterator[T]:
        try:
            while True:
                yield await self.get()
        except (EpochEnd, ShutDown):
            return

    def put_nowait(self, obj: T) -> None:
        self.sync.put_nowait(obj)

    def get_nowait(self) -> T:
        return self.sync.get_nowait()

    def qsize(self) -> int:
        return self.sync.qsize()

    def empty(self) -> bool:
        return self.sync.empty()

    def full(self) -> bool:
        return self.sync.full()

    def shutdown(self, immediate: bool = False) -> None:
        self.sync.shutdown(immediate)

    def close(self) -> None:
        self.sync.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class JoinableQueue(Queue[T]):
    """`brokerd.JoinableQueue` for asyncio."""

    _blocking = _queue.JoinableQueue
    sync: _queue.JoinableQueue[T]

    def task_done(self) -> None:
        self.sync.task_done()


class Claiming(Generic[T]):
    """A claim that is still to be awaited or entered."""

    def __init__(self, take: Callable[[], Coroutine[Any, Any, Claim[T]]]) -> None:
        self._take = take

    def __await__(self) -> Generator[Any, None, Claim[T]]:
        return self._take().__await__()

    async def __aenter__(self) -> T:
        self._claim = await self._take()
        return self._claim.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._claim.__exit__(kind, error, traceback)


class Loan:
    """An asynchronous context manager that gives an array to fill, and then sends it."""

    def __init__(self, loan: _loan.Loan) -> None:
        self._loan = loan

    async def __aenter__(self) -> NDArray[Any]:
        return self._loan._open(await finish(self._loan._borrow()))

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if (sending := self._loan._close(kind is None)) is not None:
            await finish(sending)


async def get_any(
    queues: Iterable[Queue[T]], *, timeout: float | None = None
) -> tuple[Queue[T], T]:
    """`brokerd.get_any` for asyncio."""
    queues = list(queues)
    position, item = await finish(_queue.get_from_any([it.sync for it in queues], LATER, timeout))
    return queues[position], item
