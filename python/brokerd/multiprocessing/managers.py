"""A manager whose queues are brokerd's. The rest of `multiprocessing.managers` is as it is."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import managers, util
from multiprocessing.managers import BaseManager, BaseProxy, SharedMemoryManager, Token
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _queue
from .._errors import BrokerError, ShutDown
from .._native import Endpoint
from . import _standard

__all__ = ["BaseManager", "BaseProxy", "SharedMemoryManager", "SyncManager", "Token"]

if not TYPE_CHECKING:
    __getattr__ = _standard.names_of(managers)

T = TypeVar("T")


# Programs notice that a standard manager has gone by the errors of their connection to it.
class _ShutDownForGet(ShutDown, EOFError):
    pass


class _ShutDownForOthers(ShutDown, BrokenPipeError):
    pass


class ManagerQueue(_queue.JoinableQueue[T]):
    """What a manager's `Queue` and `JoinableQueue` make: ours, with the names of `queue.Queue`."""

    # As with a proxy, the manager is not collected while its process uses the queue.
    _manager: SyncManager | None = None
    # Is shut down with the manager, which tells that from a program's own `shutdown` of this queue.
    _life: _queue.Queue[None]

    def put(  # type: ignore[override]
        self, item: T, block: bool = True, timeout: float | None = None, **options: Any
    ) -> None:
        try:
            return Endpoint.put(self, item, block, timeout, **options)
        except ShutDown as error:
            raise _ShutDownForOthers(*error.args) from None

    def put_nowait(self, item: T) -> None:
        self.put(item, False)

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        try:
            return Endpoint.get(self, block, timeout)
        except ShutDown as error:
            raise _ShutDownForGet(*error.args) from None

    # An ended manager's queue has been emptied, which must not look as if its work was done.

    def qsize(self) -> int:
        if not (size := super().qsize()):
            self._check_manager()
        return size

    def empty(self) -> bool:
        if is_empty := super().empty():
            self._check_manager()
        return is_empty

    def full(self) -> bool:
        if not (is_full := super().full()):
            self._check_manager()
        return is_full

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        self._check_manager()

    def task_done(self) -> None:
        try:
            super().task_done()
        except ValueError:
            self._check_manager()
            raise

    def _check_manager(self) -> None:
        if self.is_shutdown and self._life.is_shutdown:
            raise _ShutDownForOthers("the queue's manager has been shut down") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_manager": None}


class SyncManager(managers.SyncManager):
    """The standard manager, but that its queues do not pass through its server process."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._queues: weakref.WeakSet[ManagerQueue[Any]] = weakref.WeakSet()
        # Filled by the first queue, since a manager without one needs no daemon.
        self._lives: list[_queue.Queue[None]] = []

    def start(
        self, initializer: Callable[..., object] | None = None, initargs: Iterable[Any] = ()
    ) -> None:
        super().start(initializer, initargs)
        ending = (self._lives, self._queues, self.shutdown)
        self.shutdown = util.Finalize(self, _shut_down, ending, exitpriority=0)

    def Queue(self, maxsize: int = 0) -> Any:
        """A queue with `task_done` and `join`, which any process can be sent."""
        if isinstance(self.address, tuple):
            # The clients of a manager on TCP may be on other machines.
            return super().Queue(maxsize)
        queue: ManagerQueue[Any] = ManagerQueue(maxsize)
        if not self._lives:
            self._lives.append(_queue.Queue())
        queue._manager, queue._life = self, self._lives[0]
        self._queues.add(queue)
        return queue

    JoinableQueue = Queue


def _shut_down(
    lives: Iterable[_queue.Queue[None]],
    queues: Iterable[ManagerQueue[Any]],
    stop_server: Callable[[], object],
) -> None:
    for life in lives:
        with contextlib.suppress(BrokerError):
            life.shutdown()
    for queue in list(queues):
        # It may have been closed, or its daemon may have gone.
        with contextlib.suppress(BrokerError, ValueError):
            queue.shutdown(immediate=True)
            # Items that were got and never reported would keep a `join` waiting for ever.
            for _ in range(queue.unfinished_tasks):
                queue.task_done()
    stop_server()
