"""Pools of worker processes."""

import atexit
import contextlib
import functools
import multiprocessing.util
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from .. import _connection, _native, _promises, _slices
from .._errors import Disconnected, WorkerLost
from .._native import Client
from .._supervisor import Supervisor
from . import hardware, keeper, launch, options, reloads, streams, surroundings
from . import initializer as initializers
from .keeper import Address

# The seconds between looks at whether a pool that is closing still has tasks.
_SHORTEST_PAUSE, _BUSY_PAUSE, _LONGEST_PAUSE = 0.001, 0.01, 0.05


_lock = threading.RLock()
_open: list["Workers"] = []
# In a worker: its own pool.
membership: tuple[Address, _connection.Origin] | None = None
# Changes whenever tasks may have to go elsewhere.
version = 0


class Workers:
    """A pool of `n` processes, by default one for each processor. Dead ones are replaced.

    While it is open, this program's tasks go to it. Leaving its `with` block closes it, or
    terminates it if the block raises. The same goes for the end of the program.

    Its tasks and actors share `n` processors, the GPUs that the program may use or `num_gpus` of
    them, and `resources`. Each worker first runs `initializer(*initargs)`.
    """

    _initializer: bytes | None = None
    _num_gpus: int | None = None
    _resources: tuple[tuple[str, float], ...] = ()

    def __init__(
        self,
        n: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        num_gpus: int | None = None,
        resources: Mapping[str, float] | None = None,
    ) -> None:
        self._initializer = initializers.pack(initializer, initargs)
        if num_gpus is not None and operator.index(num_gpus) < 0:
            raise ValueError(f"num_gpus must be 0 or more, not {num_gpus}")
        self._num_gpus, self._resources = num_gpus, options.named_amounts(resources or {})
        self._start(n, _connection.client(), is_automatic=False)
        try:
            self._staff()
            _slices.wait(self._supervisor.started.wait)
            if self._failure is not None:
                raise WorkerLost(self._failure)
        except BaseException:
            self.terminate()
            raise

    def _start(self, n: int | None, client: Client, is_automatic: bool) -> None:
        global version
        size = hardware.count_processors() if n is None else operator.index(n)
        if size < 1:
            raise ValueError(f"a pool needs at least 1 worker, not {n}")
        reloads.observe()
        self._client, self._is_automatic, self._owner = client, is_automatic, os.getpid()
        self._name = f"pool-{self._owner}-{os.urandom(4).hex()}"
        self._unstarted = size
        supply, gpus = [("CPU", float(size)), *self._resources], hardware.gpus(self._num_gpus)
        address = Address(self._name, surroundings.environment(), self._initializer)
        self._keeper = keeper.PoolKeeper(client.origin, address, self._staff)
        self._address = self._keeper.address
        try:
            _native.provide(self._keeper.client, self._name, supply, gpus)
        except BaseException:
            self._keeper.close()
            raise
        environment = hardware.with_threads(
            self._address.environment, hardware.count_processors() / size
        )
        self._supervisor = Supervisor(launch.Interpreters(environment), daemonic=False)
        self._failure: str | None = None
        self._ended = threading.Event()
        with _lock:
            _open.append(self)
            version += 1
        _finish_before_child_exits(self._owner)

    def _staff(self) -> None:
        """Starts the workers, once. A pool that only actors draw on needs none."""
        with _lock:
            size, self._unstarted = self._unstarted, 0
            for number in range(size):
                self._start_worker(number)
            if size:
                self._supervisor.watch(self._replace)

    @property
    def pids(self) -> list[int]:
        """The workers' process ids."""
        children = [] if self._ended.is_set() else list(self._supervisor.children.values())
        return [child.process.pid for child in children]

    def close(self) -> None:
        """Wait for the tasks that have not finished, and then end the workers."""
        try:
            self._wait_for_tasks(is_exiting=False)
        finally:
            self.terminate()

    def terminate(self) -> None:
        """End the workers at once. The tasks that have not finished fail with `WorkerLost`."""
        global version
        if self._owner != os.getpid():
            return
        for child in self._supervisor.retire():
            child.kill()
        self._keeper.close()
        with _lock:
            if self in _open:
                _open.remove(self)
                version += 1
        self._ended.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.terminate()

    def _wait_for_tasks(self, is_exiting: bool) -> None:
        """Only the daemon knows them, since tasks submit tasks and references may be dropped."""
        if self._owner != os.getpid():
            return
        pause, client, name = _SHORTEST_PAUSE, self._client, self._name
        with contextlib.suppress(Disconnected):
            finished = _native.count_finished(client, name)
            while not self._ended.is_set():
                started = time.monotonic()
                is_idle = not _native.has_tasks(client, name)
                # A long listing comes in parts, between which a task may submit another and end.
                before, finished = finished, _native.count_finished(client, name)
                if is_idle and finished == before:
                    return
                if is_exiting and _is_last_thread():
                    _promises.break_all()
                    streams.close_all()
                streams.drain_all()
                # A listing of many tasks must not take the daemon's time from them.
                self._ended.wait(max(pause, 2 * (time.monotonic() - started)))
                pause = min(2 * pause, _LONGEST_PAUSE)
                finished = self._wait_while_busy(finished)

    def _wait_while_busy(self, finished: int) -> int:
        """Returns how many tasks have finished, once that stands still."""
        while (now := _native.count_finished(self._client, self._name)) > finished:
            finished = now
            self._ended.wait(_BUSY_PAUSE)
        return now

    def _start_worker(self, number: int) -> None:
        try:
            self._supervisor.start(
                number, None, _serve, self._client.origin, self._name, self._initializer
            )
        except Exception as error:
            self._give_up(f"cannot start a worker: {error}")

    def _replace(self, number: int) -> None:
        if not self._client.is_connected():
            self.terminate()
        elif self._supervisor.is_hopeless():
            self._give_up("the pool's workers die as they start; see their errors above")
        else:
            self._start_worker(number)

    def _give_up(self, failure: str) -> None:
        self._failure = failure
        # Otherwise the constructor raises it.
        if self._is_automatic or self._supervisor.started.is_set():
            print(f"brokerd: {failure}", file=sys.stderr)
        self.terminate()


def _serve(origin: _connection.Origin, name: str, initializer: bytes | None) -> None:
    # That module needs this one, and only workers need it.
    from .worker import serve_pool

    serve_pool(origin, name, initializer)


def _newest(client: Client, is_automatic: bool) -> Address | None:
    with _lock:
        for pool in reversed(_open):
            if pool._is_automatic == is_automatic and pool._client.origin == client.origin:
                return pool._address
    return None


def chosen(client: Client) -> Address | None:
    """The pool that this program has opened, or that it is a worker of."""
    own = membership[0] if membership and membership[1] == client.origin else None
    return _newest(client, is_automatic=False) or own


def automatic(client: Client) -> Address:
    """The pool for tasks that have nowhere else to go, which is opened if need be."""
    for pool in list(_open):
        if pool._is_automatic and not pool._client.is_connected():
            pool.terminate()
    with _lock:
        if (address := _newest(client, is_automatic=True)) is not None:
            return address
        pool = Workers.__new__(Workers)
        pool._start(None, client, is_automatic=True)
    return pool._address


def staff(client: Client, address: Address) -> None:
    """Sees to it that a pool has its workers."""
    if own := [
        pool for pool in list(_open) if pool._address is address and pool._owner == os.getpid()
    ]:
        own[0]._staff()
    elif address.orders is not None:
        keeper.ask_for_workers(client, address.orders)


def _is_last_thread() -> bool:
    ours = threading.current_thread(), threading.main_thread()
    return all(thread.daemon or thread in ours for thread in threading.enumerate())


def _is_failing() -> bool:
    """Whether an exception is ending the program."""
    if isinstance(error := sys.exception(), SystemExit):
        return bool(error.code)
    # Prompts and test runners also note their last exception here, and then go on.
    last = getattr(sys, "last_traceback", None)
    is_uncaught = last is not None and last.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return error is not None or is_uncaught


@atexit.register
def _close_all() -> None:
    try:
        for pool in [] if _is_failing() else list(_open):
            pool._wait_for_tasks(is_exiting=True)
    finally:
        for pool in list(_open):
            pool.terminate()


@functools.cache
def _finish_before_child_exits(_pid: int) -> None:
    """A child of `multiprocessing` does not run `atexit`'s functions."""
    if multiprocessing.parent_process() is not None:
        # Before the other finalizers, which close what the tasks may need.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=100)


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
