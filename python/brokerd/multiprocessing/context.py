"""Contexts that make our queues, pipes and pools, and start processes in the standard ways."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context
from typing import TYPE_CHECKING, Any

from . import _standard, connection, queues

if TYPE_CHECKING:
    from . import managers, pool
else:
    __getattr__ = _standard.names_of(context)


class _Factories:
    """What our contexts make differently."""

    def Queue(self, maxsize: int = 0) -> queues.Queue[Any]:
        return queues.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> queues.JoinableQueue[Any]:
        return queues.JoinableQueue(maxsize)

    def SimpleQueue(self) -> queues.SimpleQueue[Any]:
        return queues.SimpleQueue()

    def Pipe(self, duplex: bool = True) -> tuple[connection.PipeEnd, connection.PipeEnd]:
        return connection.Pipe(duplex)

    def Manager(self) -> managers.SyncManager:
        from .managers import SyncManager

        manager = SyncManager(ctx=self)
        manager.start()
        return manager

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> pool.Pool:
        from .pool import Pool

        return Pool(processes, initializer, initargs, maxtasksperchild, context=self.get_context())

    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else get_context(method)


# Our queues and pipes have the standard interface, but other classes.
class ForkContext(_Factories, context.ForkContext):  # type: ignore[misc]
    pass


class SpawnContext(_Factories, context.SpawnContext):  # type: ignore[misc]
    pass


class ForkServerContext(_Factories, context.ForkServerContext):  # type: ignore[misc]
    pass


Context = ForkContext | SpawnContext | ForkServerContext

_CONTEXTS: dict[str, Context] = {
    "fork": ForkContext(),
    "spawn": SpawnContext(),
    "forkserver": ForkServerContext(),
}


def get_context(method: str | None = None) -> Context:
    """The context for a start method, or for the program's own.

    That of a method which another library has registered is returned as it is.
    """
    standard: Any = multiprocessing.get_context(method)
    return _CONTEXTS.get(standard.get_start_method(), standard)


class _StartMethods(dict[str, object]):
    """The standard table of contexts, in which `brokerd` and `brokerd-METHOD` find ours.

    They are no entries, because from Python 3.14 on `get_all_start_methods()` would list those.
    """

    def __missing__(self, name: str) -> Context:
        if name == "brokerd":
            # Asking for the method would fix it, and make a later `set_start_method` fail.
            chosen = multiprocessing.get_start_method(allow_none=True)
            return _CONTEXTS[chosen or multiprocessing.get_all_start_methods()[0]]
        if isinstance(name, str) and name.startswith("brokerd-"):
            return _CONTEXTS[name.removeprefix("brokerd-")]
        raise KeyError(name)


vars(context)["_concrete_contexts"] = _StartMethods(vars(context)["_concrete_contexts"])
