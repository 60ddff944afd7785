"""Topics for asyncio."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack

from .. import _topic
from .._arrays import Shape
from .._loan import PutOptions
from ._queue import Loan, Queue

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

T = TypeVar("T")


class Topic(Generic[T]):
    """`brokerd.Topic`, whose waits are coroutines. `sync` is its blocking form."""

    def __init__(self, name: str, history: int = 0) -> None:
        self.name = name
        self.sync: _topic.Topic[T] = _topic.Topic(name, history)
        self._inlet = Queue.wrap(self.sync._inlet)

    async def publish(
        self, obj: T, *, timeout: float | None = None, **options: Unpack[PutOptions]
    ) -> None:
        await self._inlet.put(obj, timeout=timeout, **options)

    async def publish_many(
        self, items: Iterable[T], *, timeout: float | None = None, **options: Unpack[PutOptions]
    ) -> None:
        await self._inlet.put_many(items, timeout=timeout, **options)

    def loan(
        self,
        shape: Shape,
        dtype: DTypeLike = "float64",
        *,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> Loan:
        return self._inlet.loan(shape, dtype, timeout=timeout, **options)

    def subscribe(self, maxsize: int = 0, **settings: Any) -> Queue[T]:
        return Queue.wrap(self.sync.subscribe(maxsize, **settings))

    def purge(self) -> int:
        return self.sync.purge()

    def delete(self) -> None:
        self.sync.delete()
