"""Importing this registers the joblib backend "brokerd".

Its workers are new interpreters, which serve one `Parallel` after the other.
"""

import collections
import contextlib
import functools
import math
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import util
from typing import Any

import joblib
from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed
from joblib._parallel_backends import AutoBatchingMixin, FallbackToBackend, SequentialBackend

from . import _by_value, _connection, _native, _objects, _slices
from ._tasks import launch, script, surroundings
from ._tasks.dispatcher import Dispatcher, Piece
from ._tasks.runner import BY_VALUE, IN_PARTS, Deaths, Setup

__all__ = ["Backend"]

_IDLE_SECONDS = 300

# The arrays that several tasks share may take this many times what one batch may.
_SHARED_BATCHES = 4


class Backend(AutoBatchingMixin, joblib.ParallelBackendBase):  # type: ignore[misc]
    """Under `parallel_config`, one of these serves every `Parallel`, even several at once."""

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._pool: _Pool | None = None
        self._users = 0

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is None:
            return 1
        return n_jobs if n_jobs > 0 else max(1, int(joblib.cpu_count()) + 1 + n_jobs)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        if (size := self.effective_n_jobs(n_jobs)) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        with _lock:
            if self._users == 0:
                self._size, self._options = size, self.backend_kwargs | options
            self._open()
            # If calls overlap, nothing says which of them is asking.
            self.parallel, self._is_alone = parallel, self._users == 0
            self._users += 1
        return size

    def _open(self) -> "_Pool":
        with _lock:
            if self._pool is None or not self._pool.is_usable():
                limits = self._prepare_worker_env(self._size)
                self._pool = _take_pool(self._size, limits, self._options)
            return self._pool

    def submit(self, batch: Any, callback: Callable[[Any], object]) -> "_Batch":
        pool = self._open()
        sent = _Batch(pool, len(batch.items), self.get_nested_backend(), callback)
        try:
            sent.send(0, batch.items, math.inf)
        except BaseException:
            sent.abandon()
            raise
        return sent

    def retrieve_result_callback(self, outcome: tuple[bool, Any]) -> Any:
        if outcome[0]:
            return outcome[1]
        raise outcome[1]

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """joblib looks for results only every 10 ms, so a caller that wants all waits here."""
        parallel, pool = self.parallel, self._pool
        if pool and self._is_alone and not parallel.return_generator and parallel.timeout is None:
            pool.wait_for_batches(unless=lambda: parallel._aborting)
        yield

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """The next batch starts new workers, if these had to be killed."""
        if (pool := self._pool) is not None and pool.pending:
            pool.terminate()

    def terminate(self) -> None:
        self.reset_batch_stats()
        with _lock:
            self._users = max(0, self._users - 1)
            if self._users == 0 and self._pool is not None:
                pool, self._pool = self._pool, None
                _keep_pool(pool)

    def stop_call(self) -> None:
        """The program may change its arrays before the next."""
        if (pool := self._pool) is not None:
            pool.arrays.clear()

    # It may also have changed those that an unfinished generator has stored.
    start_call = stop_call


def _run_batch(items: list[Any], nested: Any, n_jobs: int | None) -> Iterator[Any]:
    """In a worker. Each result is on its way before the next is made, unless they are small."""
    with joblib.parallel_config(backend=nested, n_jobs=n_jobs):
        for function, args, kwargs in items:
            yield function(*args, **kwargs)


class _Batch:
    """joblib sizes it by time alone, so one that is too large goes as several calls."""

    def __init__(
        self, pool: "_Pool", count: int, nested: tuple[Any, ...], callback: Callable[[Any], object]
    ) -> None:
        self._pool, self._nested, self._callback = pool, nested, callback
        self._lock = threading.Lock()
        self._results: list[Any] = [None] * count
        # 0 once it has been reported.
        self._missing = count
        pool.count_batch(1)

    def send(self, start: int, items: list[Any], whole: float) -> None:
        """`whole` is the size of what `items` are one half of."""
        if not self._missing:
            return
        pool, piece = self._pool, Piece(self, start)
        route, args = pool.route(_run_batch), (operator.call, items, *self._nested)
        pool.arrays.begin_call()
        if (item := pool.encode(piece, route, args, {}, IN_PARTS | BY_VALUE)) is None:
            return
        if (half := len(items) // 2) and pool.should_halve(item, whole):
            pool.arrays.discard_call()
            self.send(start, items[:half], item.size)
            self.send(start + half, items[half:], item.size)
        else:
            pool.send(piece, route, item)

    def abandon(self) -> None:
        """It will never be whole, so the pool's next user must not wait for it."""
        with self._lock:
            missing, self._missing = self._missing, 0
        if missing:
            self._pool.count_batch(-1)

    def receive(self, start: int, is_success: bool, value: Any) -> None:
        with self._lock:
            if not self._missing:
                return
            if is_success:
                self._results[start : start + len(value)] = value
                self._missing -= len(value)
                if self._missing:
                    return
                value = self._results
            self._results, self._missing = [], 0
        self._pool.callbacks.run(self._report, is_success, value)

    def _report(self, is_success: bool, value: Any) -> None:
        try:
            # This submits the next batch.
            self._callback((is_success, value))
        finally:
            self._pool.count_batch(-1)
            del self._callback


class _SharedArrays:
    """A large array that comes up again is stored, and all further tasks read that one copy."""

    def __init__(self, client: _native.Client, capacity: int) -> None:
        self._client, self._capacity = client, capacity
        self.min_bytes: int | None = None
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # With the array, so that no other can take its id. The oldest comes first.
        self._stored: collections.OrderedDict[int, tuple[Any, _native.Ref[Any]]]
        self._stored = collections.OrderedDict()
        self._call = threading.local()

    def begin_call(self) -> None:
        """This thread is about to pickle one."""
        self._call.new_ids = []

    def discard_call(self) -> None:
        """It will not be sent, so its arrays have not come up yet."""
        for number in self._call.new_ids:
            self._seen.pop(number, None)

    def ref_of(self, array: Any) -> _native.Ref[Any] | None:
        if self.min_bytes is None or array.nbytes <= self.min_bytes or array.dtype.hasobject:
            return None
        if (stored := self._stored.get(id(array))) is not None:
            return stored[1]
        if id(array) not in self._seen:
            self._seen[id(array)] = array
            self._call.new_ids.append(id(array))
            return None
        room = self._capacity - array.nbytes
        while self._stored and sum(it.nbytes for it, _ in list(self._stored.values())) > room:
            self._stored.popitem(last=False)
        ref = _native.store(self._client, array, True, None)
        self._stored[id(array)] = array, ref
        return ref

    def clear(self) -> None:
        self._seen.clear()
        self._stored.clear()


class _Pickler(script.Pickler):
    def __init__(self, arrays: _SharedArrays, *args: Any) -> None:
        self._arrays, self._numpy = arrays, sys.modules.get("numpy")
        super().__init__(*args)

    def reducer_override(self, value: Any) -> Any:
        if self._numpy is None or type(value) not in (self._numpy.ndarray, self._numpy.memmap):
            return super().reducer_override(value)
        # As with joblib's own workers, tasks read and write the file itself.
        if isinstance(mapped := _get_backing_memmap(value), self._numpy.memmap):
            return _reduce_memmap_backed(value, mapped)
        ref = self._arrays.ref_of(value)
        return NotImplemented if ref is None else (_objects.get, (ref,))


class _Pool(Dispatcher):
    def __init__(self, size: int, limits: dict[str, str], setup: Setup, key: object) -> None:
        variables = {os.fsencode(name): os.fsencode(value) for name, value in limits.items()}
        context = launch.Interpreters(surroundings.environment() | variables, shares_tracker=True)
        super().__init__(context, setup)
        self.key, self.idle_seconds = key, _IDLE_SECONDS
        self.arrays = _SharedArrays(self.client, _SHARED_BATCHES * self.max_bytes)
        self.pickler = functools.partial(_Pickler, self.arrays)
        self._progress = threading.Condition()
        self._batches = 0
        self._at_exit = util.Finalize(None, self.terminate, exitpriority=15)
        self.start(size)

    def terminate(self, cause: BaseException | None = None) -> None:
        super().terminate(cause)
        self._at_exit.cancel()

    def is_usable(self) -> bool:
        return self.failure is None and self._owner == os.getpid()

    def count_batch(self, change: int) -> None:
        with self._progress:
            self._batches += change
            self._progress.notify_all()

    def wait_for_batches(self, unless: Callable[[], bool]) -> None:
        def is_over() -> bool:
            return self._batches == 0 or unless()

        with self._progress:
            _slices.wait(functools.partial(self._progress.wait_for, is_over))


_lock = threading.RLock()
# The pool that nobody is using, and the timer that ends it.
_idle: tuple[_Pool, threading.Timer] | None = None


def _take_pool(size: int, limits: dict[str, str], options: dict[str, Any]) -> _Pool:
    """The idle pool if it is the right kind, or else a new one."""
    global _idle
    initializer, initargs = options.get("initializer"), tuple(options.get("initargs", ()))
    pickled = _by_value.dumps((initializer, initargs))
    key = size, limits, pickled, _connection.client().origin
    if _idle is not None and _idle[0].key == key and _idle[0].is_usable():
        (pool, timer), _idle = _idle, None
        timer.cancel()
    else:
        _end_idle_pool()
        pool = _Pool(size, limits, Setup(initializer, initargs, None, Deaths.ARE_RETRIED), key)
    # Tasks may write to their arguments unless joblib would map those read-only.
    is_read_only = options.get("mmap_mode", "r") == "r"
    pool.arrays.min_bytes = options.get("max_nbytes") if is_read_only else None
    pool.idle_seconds = options.get("idle_worker_timeout") or _IDLE_SECONDS
    return pool


def _keep_pool(pool: _Pool) -> None:
    global _idle
    if not pool.is_usable():
        return
    _end_idle_pool()
    timer = threading.Timer(pool.idle_seconds, _end_idle_pool, [pool])
    timer.daemon = True
    _idle = pool, timer
    timer.start()


def _end_idle_pool(only: _Pool | None = None) -> None:
    global _idle
    with _lock:
        if _idle is not None and only in (None, _idle[0]):
            (pool, timer), _idle = _idle, None
            timer.cancel()
            pool.terminate()


def _after_fork() -> None:
    global _lock, _idle
    _lock, _idle = threading.RLock(), None


os.register_at_fork(after_in_child=_after_fork)
joblib.register_parallel_backend("brokerd", Backend)
