"""Topics: one stored payload for any number of subscribers."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Generic, TypeVar, Unpack

from . import _connection, _private
from ._arrays import Shape
from ._loan import Loan, PutOptions
from ._queue import Order, Queue, WhenFull, follow, read_settings

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

T = TypeVar("T")


class Topic(Generic[T]):
    """Passes each item to every subscription that exists when it is published.

    With a `history`, it keeps that many of the last items, and gives them to each new subscription.
    """

    def __init__(self, name: str, history: int = 0) -> None:
        if operator.index(history) < 0:
            raise ValueError(f"history must be 0 or more, not {history}")
        client, recipe = _connection.client(), ("topic", name, history)
        self.name = name
        # To the daemon, a topic is a queue whose puts fan out.
        self._inlet: Queue[T] = Queue._around(follow(client, recipe), recipe)
        _private.warn_of_name(client, "topic", name)

    def __repr__(self) -> str:
        return f"<Topic {self.name!r}>"

    def publish(
        self,
        obj: T,
        block: bool = True,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> None:
        """Put `obj` on all subscriptions at once, when each that blocks has room."""
        self._inlet.put(obj, block, timeout, **options)

    def publish_many(
        self,
        items: Iterable[T],
        block: bool = True,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> None:
        """`Queue.put_many` for a topic."""
        self._inlet.put_many(items, block, timeout, **options)

    def loan(
        self,
        shape: Shape,
        dtype: DTypeLike = "float64",
        *,
        block: bool = True,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> Loan:
        """`Queue.loan` for a topic."""
        return self._inlet.loan(shape, dtype, block=block, timeout=timeout, **options)

    def subscribe(
        self,
        maxsize: int = 0,
        *,
        group: str | None = None,
        max_bytes: int | None = None,
        when_full: WhenFull | None = None,
        order: Order | None = None,
        max_attempts: int | None = None,
        ttl: float | None = None,
        durable: bool = False,
    ) -> Queue[T]:
        """A queue of what is published from now on, whose items are read-only.

        It ends when nobody holds it any more. But all who name the same `group` share one queue,
        which goes on collecting items without them, until its `delete`. A group can be `durable`.
        """
        settings = read_settings(
            maxsize,
            max_bytes=max_bytes,
            when_full=when_full,
            order=order,
            max_attempts=max_attempts,
            ttl=ttl,
            durable=durable or None,
        )
        recipe = ("subscription", self.name, group, settings)
        return Queue._around(follow(self._inlet._handle().client, recipe), recipe)

    def purge(self) -> int:
        """Drop the items that wait in its subscriptions, and return how many."""
        return self._inlet.purge()

    def delete(self) -> None:
        """Delete every subscription and group, and free the name. Publishers get `ShutDown`."""
        self._inlet.delete()
