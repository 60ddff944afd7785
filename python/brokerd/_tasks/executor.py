"""A `concurrent.futures` executor.

Each call has one attempt, and so owns its arguments.
"""

import functools
import itertools
import logging
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool, _RemoteTraceback
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any, ParamSpec, TypeVar

from .dispatcher import Dispatcher, Terminated
from .future import CallFuture
from .runner import Deaths, Setup

P = ParamSpec("P")
T = TypeVar("T")

_ABRUPT = (
    "A process in the process pool was terminated abruptly while the future was running or pending."
)

_pools: weakref.WeakSet["_Pool"] = weakref.WeakSet()
_is_exiting = False


class Executor(futures.Executor):
    """Stands in for `ProcessPoolExecutor`, with the same arguments and errors.

    Arrays in arguments and results are copied once, into shared memory, and arrive writable.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        context = mp_context or multiprocessing.get_context(
            None if max_tasks_per_child is None else "spawn"
        )
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            if max_tasks_per_child <= 0:
                raise ValueError("max_tasks_per_child must be >= 1")
            if context.get_start_method() == "fork":
                raise ValueError(
                    "max_tasks_per_child is incompatible with the 'fork' multiprocessing start "
                    "method; supply a different mp_context."
                )
        # Libraries read these two from the standard pool, and `_processes` too.
        self._max_workers = max_workers or len(os.sched_getaffinity(0))
        self._mp_context = context
        setup = Setup(initializer, initargs, max_tasks_per_child, Deaths.BREAK_THE_POOL, _log)
        self._pool = _Pool(self._max_workers, context, setup)
        # Weakly, since a broken pool's exception has a traceback that may lead back to this object.
        weakref.finalize(self, _close, weakref.ref(self._pool)).atexit = False

    @property
    def _processes(self) -> dict[int, BaseProcess]:
        children = list(self._pool.supervisor.children.values())
        return {child.process.pid: child.process for child in children}

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Schedule `fn(*args, **kwargs)`. The arguments are serialized before this returns."""
        return self._pool.schedule(fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """Like the built-in `map`. Each task takes `chunksize` items."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        run = functools.partial(_run_chunk, fn)
        return _flatten(super().map(run, chunks, timeout=timeout, **options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. The workers end once those that were submitted are done."""
        with self._pool.lock:
            self._pool.close()
        if cancel_futures:
            # As in the standard pool, a worker that is still starting gets to run its call.
            pending: list[Any] = list(self._pool.pending.values())
            for future in reversed(pending[self._max_workers :]):
                future.cancel()
        if wait:
            self._pool.join()

    def terminate_workers(self) -> None:
        """Shut down without waiting, cancel the calls that have not begun, and send SIGTERM."""
        self._end_workers(BaseProcess.terminate)

    def kill_workers(self) -> None:
        """Like `terminate_workers`, but with SIGKILL."""
        self._end_workers(BaseProcess.kill)

    def _end_workers(self, end: Callable[[BaseProcess], None]) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        for process in self._processes.values():
            end(process)


def _run_chunk(fn: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [fn(*args) for args in chunk]


def _flatten(chunks: Iterator[list[T]]) -> Iterator[T]:
    """It keeps no item that it has given out."""
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()


class _Pool(Dispatcher):
    """All of an executor that its threads need, so that they do not keep the executor alive."""

    def __init__(self, size: int, context: Any, setup: Setup) -> None:
        # As in the standard pool, Ctrl-C reaches the calls, since `shutdown` waits for them.
        super().__init__(context, setup, daemonic=False, shielded=False)
        self._size = size
        # The standard pool also starts a worker for each call that it then cannot pickle.
        self._unsent = 0
        self.lock = threading.RLock()

    def schedule(self, fn: Callable[..., T], args: Any, kwargs: Any) -> futures.Future[T]:
        with self.lock:
            if isinstance(self.failure, BrokenProcessPool):
                raise BrokenProcessPool(
                    "A child process terminated abruptly, the process pool is not usable anymore"
                )
            if _is_exiting:
                raise RuntimeError("cannot schedule new futures after interpreter shutdown")
            if self.is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not self.supervisor.children:
                # A fork must come before the threads, so all of those workers start at once.
                self.start(self._size if self._context.get_start_method() == "fork" else 1)
                _pools.add(self)
            elif len(self.supervisor.children) < min(
                self._size, len(self.pending) + self._unsent + 1
            ):
                self.grow()
            future: CallFuture[T] = CallFuture(self)
            if not self.submit(future, self.route(fn), args, kwargs):
                self._unsent += 1
            return future

    def traceback(self, text: str) -> BaseException:
        return _RemoteTraceback(text)  # type: ignore[arg-type]

    def broken(self, cause: BaseException) -> BaseException:
        if isinstance(cause, Terminated):
            return cause
        error = BrokenProcessPool(_ABRUPT)
        error.__cause__ = cause
        return error


def _close(pool: weakref.ref[_Pool]) -> None:
    if (living := pool()) is not None:
        living.close()


def _log(error: BaseException) -> None:
    logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=error)


def _finish_all() -> None:
    global _is_exiting
    _is_exiting = True
    for pool in list(_pools):
        pool.close()
        pool.join()


# Before the interpreter joins its threads, as `atexit` would be too late.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_pools.clear)
