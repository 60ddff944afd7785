"""A `concurrent.futures` executor.

Calls are tasks of a pool of its own, so the daemon knows exactly which have begun. Each has one
attempt, and so owns its arguments. Results come back on a queue, and so belong to the caller.
"""

import collections
import contextlib
import functools
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool, _RemoteTraceback
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any, ParamSpec, TypeVar

from .. import _native, _oom
from .._errors import Disconnected, ShutDown
from .._queue import Queue
from .callbacks import Callbacks
from .future import CallFuture

P = ParamSpec("P")
T = TypeVar("T")

# What is put on the queue of news: one of these, a call's number or a process id, and a value.
_RESULT, _ERROR, _RETIRED, _ENDED, _LOOK = range(5)
_News = tuple[int, int, Any]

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
        # Libraries read these three from the standard pool.
        self._max_workers = max_workers or len(os.sched_getaffinity(0))
        self._mp_context = context
        self._pool = _Pool(self._max_workers, context, (initializer, initargs, max_tasks_per_child))
        self._processes = self._pool.processes
        weakref.finalize(self, self._pool.close).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Schedule `fn(*args, **kwargs)`. The arguments are serialized before this returns."""
        return self._pool.submit(fn, args, kwargs)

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
            for future in reversed(list(self._pool.pending.values())[self._max_workers :]):
                future.cancel()
        if wait:
            self._pool.join()


def _run_chunk(fn: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [fn(*args) for args in chunk]


def _flatten(chunks: Iterator[list[T]]) -> Iterator[T]:
    """It keeps no item that it has given out."""
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()


class _Pool:
    """All of an executor that its threads need, so that they do not keep the executor alive."""

    def __init__(self, size: int, context: Any, settings: tuple[Any, ...]) -> None:
        self._size, self._context, self._settings = size, context, settings
        self._owner = os.getpid()
        self._name = f"executor-{self._owner}-{os.urandom(4).hex()}"
        self._news: Queue[_News] = Queue()
        client = self._news._handle().client
        self._anchor: object = _native.Worker(client, [], self._name, 0, None)
        self._function = _native.Function(client, "call", self._name, None).with_attempts(1)
        self._numbers = itertools.count()
        # One for each worker that has finished a call and not been given another.
        self._idle: collections.deque[None] = collections.deque(maxlen=size)
        self._retired: set[int] = set()
        self._sentries: dict[int, threading.Thread] = {}
        self._is_closed = False
        self._callbacks = Callbacks()
        self.lock = threading.RLock()
        self.pending: dict[int, CallFuture[Any]] = {}
        self.processes: dict[int, BaseProcess] = {}
        self.broken: str | None = None
        self.manager: threading.Thread | None = None
        self._spawning = threading.Lock()

    def submit(self, fn: Callable[..., T], args: Any, kwargs: Any) -> futures.Future[T]:
        with self.lock:
            if self.broken:
                raise BrokenProcessPool(self.broken)
            if _is_exiting:
                raise RuntimeError("cannot schedule new futures after interpreter shutdown")
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if len(self.processes) < self._size:
                self._grow()
            number = next(self._numbers)
            future: CallFuture[T] = CallFuture(self._callbacks)
            self.pending[number] = future
            try:
                future.task = self.forget, number, self._send((number, fn, args, kwargs))
            except BaseException as error:
                is_ours = self.pending.pop(number, None) is not None
                if not isinstance(error, Exception):
                    raise
                if is_ours:
                    future.set_exception(error)
            if number not in self.pending:
                future.task = None
            return future

    def _send(self, call: object) -> _native.Ref[Any]:
        try:
            return self._function.submit_object(call, False)
        except Exception:
            # Functions go by name where they can, so that they see what an initializer has set.
            with contextlib.suppress(Exception):
                return self._function.submit_object(call, True)
            raise

    def _grow(self) -> None:
        if self.manager is None:
            # A fork must come before the threads, so all of those workers start at once.
            self._spawn(self._size if self._context.get_start_method() == "fork" else 1)
            self.manager = threading.Thread(target=self._manage, name="brokerd-executor")
            self.manager.start()
            _pools.add(self)
        elif self._idle and len(self.pending) < len(self.processes):
            self._idle.pop()
        else:
            self._spawn(1)

    def _spawn(self, count: int) -> None:
        with self._spawning:
            args = (self._news, self._name, self._owner, *self._settings)
            count = 0 if self.broken else min(count, self._size - len(self.processes))
            started = [self._context.Process(target=_work, args=args) for _ in range(count)]
            for process in started:
                process.start()
                self.processes[process.pid] = process
            for process in started:
                sentry = threading.Thread(target=self._guard, args=(process,), daemon=True)
                self._sentries[process.pid] = sentry
                sentry.start()

    def _guard(self, process: BaseProcess) -> None:
        multiprocessing.connection.wait([process.sentinel])
        self._tell(_ENDED, process.pid or 0)

    def _tell(self, kind: int, number: int = 0) -> None:
        with contextlib.suppress(Disconnected, ShutDown):
            self._news.put((kind, number, None))

    def forget(self, number: int) -> None:
        self.pending.pop(number, None)
        if self._is_closed:
            self._tell(_LOOK)

    def close(self) -> None:
        if self._owner == os.getpid() and not self._is_closed:
            self._is_closed = True
            if self.manager is None:
                self._anchor = None
            else:
                self._tell(_LOOK)

    def join(self) -> None:
        ours = self.manager, self._callbacks.thread
        if self.manager is not None and threading.current_thread() not in ours:
            self.manager.join()

    def _manage(self) -> None:
        self._callbacks.spare_this_thread()
        try:
            while self.pending or not self._is_closed:
                self._handle(*self._news.get())
            for _ in list(self.processes):
                self._function.submit_object(None, False)
        except BaseException as error:
            self._break(error)
        for pid in list(self.processes):
            self._reap(pid)
        self._anchor = None
        with contextlib.suppress(Disconnected):
            self._news.shutdown(immediate=True)
        self._callbacks.finish()

    def _handle(self, kind: int, number: int, value: Any) -> None:
        if kind <= _ERROR and (future := self.pending.pop(number, None)) is not None:
            future.task = None
            self._idle.append(None)
            if kind == _RESULT:
                future.set_result(value)
            else:
                error, text = value
                error.__cause__ = _RemoteTraceback(f'\n"""\n{text}"""')  # type: ignore[arg-type]
                future.set_exception(error)
        elif kind == _RETIRED:
            self._retired.add(number)
            self._reap(number)
            self._spawn(1 if self.pending or not self._is_closed else 0)
        elif kind == _ENDED:
            if number not in self._retired:
                raise _WorkerDied
            self._retired.remove(number)

    def _reap(self, pid: int) -> None:
        with self._spawning:
            process, sentry = self.processes[pid], self._sentries.pop(pid)
        sentry.join()
        process.join()
        del self.processes[pid]

    def _break(self, cause: BaseException) -> None:
        with self._spawning:
            self.broken = (
                "A child process terminated abruptly, the process pool is not usable anymore"
            )
        for process in list(self.processes.values()):
            process.kill()
        # That fails the tasks, and frees the memory for which a submission may be waiting.
        self._anchor = None
        with contextlib.suppress(Disconnected):
            self._news.purge()
        error = BrokenProcessPool(_ABRUPT)
        if not isinstance(cause, _WorkerDied):
            error.__cause__ = cause
        with self.lock:
            failed = list(self.pending.values())
            self.pending.clear()
        for future in failed:
            future.task = None
            with contextlib.suppress(futures.InvalidStateError):
                future.set_exception(error)


class _WorkerDied(Exception):
    pass


def _work(
    news: Queue[_News],
    pool: str,
    owner: int,
    initializer: Callable[..., object] | None,
    initargs: tuple[Any, ...],
    max_tasks: int | None,
) -> None:
    with contextlib.suppress(Disconnected, ProcessLookupError):
        _native.end_with(owner)
        _oom.prefer_this_process()
        try:
            if initializer is not None:
                initializer(*initargs)
        except BaseException:
            logger = logging.getLogger("concurrent.futures")
            logger.critical("Exception in initializer:", exc_info=True)
            return
        worker = _native.Worker(news._handle().client, [], pool, 1, None)
        for _ in itertools.count() if max_tasks is None else range(max_tasks):
            task = worker.next_task(None)
            goes_on = _answer(task.take_arguments(True), news)
            task.finish((b"",))
            if not goes_on:
                return
        del worker
        news.put((_RETIRED, os.getpid(), None))


def _answer(call: tuple[int, Any, Any, Any] | None, news: Queue[_News]) -> bool:
    """False if the worker is to end."""
    if call is None:
        return False
    number, fn, args, kwargs = call
    try:
        news.put((_RESULT, number, fn(*args, **kwargs)))
    except BaseException as error:
        try:
            news.put((_ERROR, number, (error, traceback.format_exc())))
        except BaseException as unpicklable:
            news.put((_ERROR, number, (unpicklable, traceback.format_exc())))
    return True


def _finish_all() -> None:
    global _is_exiting
    _is_exiting = True
    for pool in list(_pools):
        pool.close()
        pool.join()


# Before the interpreter joins its threads, as `atexit` would be too late.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_pools.clear)
