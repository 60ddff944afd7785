"""`multiprocessing.pool`, with a `Pool` that outlives its workers and passes arrays in place."""

import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import TimeoutError, util
from multiprocessing import pool as standard
from multiprocessing.pool import (  # type: ignore[attr-defined]
    CLOSE,
    INIT,
    RUN,
    TERMINATE,
    ApplyResult,
    AsyncResult,
    ExceptionWithTraceback,
    IMapIterator,
    IMapUnorderedIterator,
    MapResult,
    MaybeEncodingError,
    RemoteTraceback,
    ThreadPool,
)
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from .. import _children
from .._tasks.dispatcher import Dispatcher, Terminated
from .._tasks.runner import Deaths, Setup, each, each_unpacked
from . import _results, _standard
from ._jobs import Job, Mapper, Sender
from ._results import Callback

__all__ = [
    "CLOSE",
    "INIT",
    "RUN",
    "TERMINATE",
    "ApplyResult",
    "AsyncResult",
    "ExceptionWithTraceback",
    "IMapIterator",
    "IMapUnorderedIterator",
    "MapResult",
    "MaybeEncodingError",
    "Pool",
    "RemoteTraceback",
    "ThreadPool",
    "TimeoutError",
]

if not TYPE_CHECKING:
    __getattr__ = _standard.names_of(standard)

Function = Callable[..., Any]

# Unless `map` is given a size, each worker gets about this many chunks.
_CHUNKS_PER_WORKER = 4


class Pool(standard.Pool):
    """Stands in for `multiprocessing.Pool`. It is a subclass, since libraries check for that.

    A worker that dies is replaced, and its task is run again. After the third death that task alone
    fails, with `WorkerLost`. Arrays are copied once, into shared memory, and arrive writable.
    """

    _state = INIT

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        size = len(os.sched_getaffinity(0)) if processes is None else operator.index(processes)
        if size < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and (
            not isinstance(maxtasksperchild, int) or maxtasksperchild < 1
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        # Libraries read these two from the standard pool, and `_pool` too.
        self._processes, self._ctx = size, context or _children.resolve(None)
        setup = Setup(initializer, tuple(initargs or ()), maxtasksperchild, Deaths.ARE_RETRIED)
        self._dispatcher = _Dispatcher(_Starter(self._ctx, self.Process), setup)
        self._sender = Sender()
        self._dispatcher.start(size)
        # As for the standard pool, this also runs when the pool is collected or the program ends.
        self._terminate = util.Finalize(
            self, _terminate, (self._dispatcher, self._sender), exitpriority=15
        )
        self._state = RUN

    @property
    def _pool(self) -> list[BaseProcess]:
        return [child.process for child in list(self._dispatcher.supervisor.children.values())]

    def __repr__(self) -> str:
        name, size = (
            f"{type(self).__module__}.{type(self).__qualname__}",
            vars(self).get("_processes"),
        )
        return f"<{name} state={self._state} pool_size={size}>"

    def _check_running(self) -> None:
        if self._state != RUN:
            raise ValueError("Pool not running")

    def apply(self, func: Function, args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}) -> Any:
        """Run `func(*args, **kwds)` in a worker, and return its result."""
        self._check_running()
        return self._dispatcher.call(self._dispatcher.route(func), args, kwds)

    def apply_async(
        self,
        func: Function,
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> ApplyResult[Any]:
        """Like `apply`, but return once the arguments have been serialized."""
        self._check_running()
        dispatcher = self._dispatcher
        result = _results.ApplyResult(self, dispatcher.callbacks, callback, error_callback)
        dispatcher.submit(result, dispatcher.route(func), args, kwds)
        return result

    def map(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        """The list of `func(item)` for each item. Each task takes `chunksize` items."""
        return self._map(operator.call, each, func, iterable, chunksize).get()

    def starmap(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        """Like `map`, but with `func(*item)`."""
        return self._map(operator.call, each_unpacked, func, iterable, chunksize).get()

    def map_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult[Any]:
        """Like `map`, but return at once."""
        callbacks = callback, error_callback
        return self._map(self._sender.add, each, func, iterable, chunksize, *callbacks)

    def starmap_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult[Any]:
        """Like `starmap`, but return at once."""
        callbacks = callback, error_callback
        return self._map(self._sender.add, each_unpacked, func, iterable, chunksize, *callbacks)

    def _map(
        self,
        run: Callable[[Callable[[], None]], object],
        mapper: Mapper,
        func: Function,
        items: Any,
        chunksize: int | None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult[Any]:
        self._check_running()
        if not hasattr(items, "__len__"):
            items = list(items)
        if len(items) == 0:
            # The standard pool calls no callback for these.
            chunksize, callback = 1, None
        elif chunksize is None:
            chunksize = -(-len(items) // (_CHUNKS_PER_WORKER * self._processes))
        size = _check_chunksize(chunksize)
        result = _results.MapResult(self, self._dispatcher.callbacks, callback, error_callback)
        job = Job(self._dispatcher, self._processes, func, result)
        run(job.prepare_chunks(mapper, items, size))
        return result

    def imap(self, func: Function, iterable: Iterable[Any], chunksize: int | None = 1) -> Any:
        """Like `map`, but give each result as soon as it and those before it are ready."""
        return self._imap(_results.IMapIterator(self), func, iterable, chunksize)

    def imap_unordered(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None = 1
    ) -> Any:
        """Like `imap`, but give the results as they come."""
        return self._imap(_results.IMapUnorderedIterator(self), func, iterable, chunksize)

    def _imap(
        self, results: _results.IMapIterator, func: Function, items: Iterable[Any], chunksize: Any
    ) -> Any:
        self._check_running()
        size = _check_chunksize(chunksize)
        job = Job(self._dispatcher, self._processes, func, results)
        if size == 1:
            self._sender.add(job.prepare_items(items))
            return results
        self._sender.add(job.prepare_chunks(each, items, size))
        return (value for chunk in results for value in chunk)

    def close(self) -> None:
        """Take no more tasks. The workers end once those that were submitted are done."""
        if self._state == RUN:
            self._state = CLOSE
            self._sender.finish()
            self._dispatcher.close()

    def terminate(self) -> None:
        """End the workers at once. The results that are not ready raise `WorkerLost`.

        It waits for the callbacks of results that have arrived. A callback, or a program that is
        handling an exception, wants to stop early, so then those that have not begun are dropped.
        """
        self._state = TERMINATE
        callbacks = self._dispatcher.callbacks
        is_callback = threading.current_thread() is callbacks.thread
        if is_callback or sys.exception() is not None:
            callbacks.refusal = Terminated("the pool was terminated")
        self._terminate()
        if not is_callback:
            callbacks.finish()

    def join(self) -> None:
        """Wait for the workers to end, after `close` or `terminate`."""
        if self._state == RUN:
            raise ValueError("Pool is still running")
        self._dispatcher.join()


def _check_chunksize(chunksize: Any) -> int:
    if (size := operator.index(chunksize)) < 1:
        raise ValueError(f"Chunksize must be 1+, not {chunksize}")
    return size


def _terminate(dispatcher: Dispatcher, sender: Sender) -> None:
    sender.finish()
    dispatcher.terminate()


class _Dispatcher(Dispatcher):
    def traceback(self, text: str) -> BaseException:
        return RemoteTraceback(text)  # type: ignore[no-any-return]

    def unsendable(self, error: BaseException, shown: str) -> BaseException:
        wrapped = MaybeEncodingError(error, shown)
        wrapped.value = shown
        return wrapped  # type: ignore[no-any-return]


class _Starter:
    """A context that makes its processes as the standard pool does, and names them so."""

    def __init__(self, context: Any, make: Callable[..., Any]) -> None:
        self.get_start_method = context.get_start_method
        self._make = functools.partial(make, context)

    def Process(self, name: str | None, daemon: bool, **work: Any) -> Any:
        process = self._make(**work)
        process.name, process.daemon = process.name.replace("Process", "PoolWorker"), daemon
        return process
