"""Pools of worker processes."""

import atexit
import contextlib
import functools
import operator
import os
import select
import sys
import threading
import time
from typing import NamedTuple, Self

from .. import _connection, _native, _promises
from .._errors import Disconnected, WorkerLost
from .._native import Client
from . import launch, surroundings

# A pool gives up once this many workers in a row have died before they were ready.
_MAX_FAILED_STARTS = 3

# The seconds between looks at whether a pool that is closing still has tasks.
_SHORTEST_PAUSE, _BUSY_PAUSE, _LONGEST_PAUSE = 0.001, 0.01, 0.05


class Address(NamedTuple):
    """What a submitter must know of a pool."""

    name: str
    # Each of its workers starts with this.
    environment: surroundings.Environment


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
    """

    def __init__(self, n: int | None = None) -> None:
        self._start(n, _connection.client(), is_automatic=False)
        try:
            self._started.wait()
            if self._failure is not None:
                raise WorkerLost(self._failure)
        except BaseException:
            self.terminate()
            raise

    def _start(self, n: int | None, client: Client, is_automatic: bool) -> None:
        global version
        self._size = len(os.sched_getaffinity(0)) if n is None else operator.index(n)
        if self._size < 1:
            raise ValueError(f"a pool needs at least 1 worker, not {n}")
        self._client, self._is_automatic, self._owner = client, is_automatic, os.getpid()
        self._name = f"pool-{self._owner}-{os.urandom(4).hex()}"
        self._address = Address(self._name, surroundings.environment())
        # A member without slots, so that tasks wait while workers start or are replaced.
        self._anchor: object = _native.Worker(client, [], self._name, 0, None)
        self._processes: dict[int, launch.Process] = {}
        self._failure: str | None = None
        self._started = threading.Event()
        self._stop, self._stopper = os.pipe()
        self._thread = threading.Thread(target=self._run, name="brokerd-pool", daemon=True)
        with _lock:
            self._thread.start()
            _open.append(self)
            version += 1
        _finish_before_child_exits(self._owner)

    @property
    def pids(self) -> list[int]:
        """The workers' process ids."""
        return [process.pid for process in list(self._processes.values())]

    def close(self) -> None:
        """Wait for the tasks that have not finished, and then end the workers."""
        try:
            self._wait_for_tasks(is_exiting=False)
        finally:
            self.terminate()

    def terminate(self) -> None:
        """End the workers at once. The tasks that have not finished fail with `WorkerLost`."""
        if self._owner == os.getpid():
            with _lock:
                if self in _open:
                    os.write(self._stopper, b"!")
            self._thread.join()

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
            while self._thread.is_alive():
                started = time.monotonic()
                is_idle = not _native.has_tasks(client, name)
                # A long listing comes in parts, between which a task may submit another and end.
                before, finished = finished, _native.count_finished(client, name)
                if is_idle and finished == before:
                    return
                if is_exiting and _is_last_thread():
                    _promises.break_all()
                # A listing of many tasks must not take the daemon's time from them.
                self._thread.join(max(pause, 2 * (time.monotonic() - started)))
                pause = min(2 * pause, _LONGEST_PAUSE)
                finished = self._wait_while_busy(finished)

    def _wait_while_busy(self, finished: int) -> int:
        """Returns how many tasks have finished, once that stands still."""
        while (now := _native.count_finished(self._client, self._name)) > finished:
            finished = now
            self._thread.join(_BUSY_PAUSE)
        return now

    def _run(self) -> None:
        global version
        try:
            self._supervise()
        except Exception as error:
            self._failure = f"cannot start a worker: {error}"
        finally:
            for process in self._processes.values():
                process.kill()
            for descriptor in list(self._processes):
                self._reap(descriptor)
            self._anchor = None
            with _lock:
                _open.remove(self)
                version += 1
                os.close(self._stop)
                os.close(self._stopper)
            if self._failure is not None and (self._is_automatic or self._started.is_set()):
                print(f"brokerd: {self._failure}", file=sys.stderr)
            self._started.set()

    def _supervise(self) -> None:
        failed_starts = 0
        while self._client.is_connected():
            with contextlib.ExitStack() as pipes:
                missing = self._size - len(self._processes)
                for pipe in [self._spawn(pipes) for _ in range(missing)]:
                    if self._stop in _readable([pipe, self._stop]):
                        return
                    failed_starts = 0 if os.read(pipe, 1) else failed_starts + 1
            if failed_starts >= _MAX_FAILED_STARTS * self._size:
                self._failure = "the pool's workers die as they start; see their errors above"
                return
            if failed_starts == 0:
                self._started.set()
            ended = _readable([*self._processes, self._stop])
            if self._stop in ended:
                return
            for descriptor in ended:
                self._reap(descriptor)

    def _spawn(self, pipes: contextlib.ExitStack) -> int:
        """Returns a pipe that has a byte once the worker is ready."""
        ours, theirs = os.pipe()
        pipes.callback(os.close, ours)
        try:
            settings = [self._client.origin, self._name, self._owner, theirs]
            process = launch.start(settings, theirs, self._address.environment)
        finally:
            os.close(theirs)
        self._processes[_native.open_process(process.pid)] = process
        return ours

    def _reap(self, descriptor: int) -> None:
        self._processes.pop(descriptor).wait()
        os.close(descriptor)


def _readable(descriptors: list[int]) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll()]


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
    """The pool for tasks that have nowhere else to go, which is started if need be."""
    for pool in list(_open):
        if pool._is_automatic and not pool._client.is_connected():
            pool.terminate()
    with _lock:
        if (address := _newest(client, is_automatic=True)) is not None:
            return address
        pool = Workers.__new__(Workers)
        pool._start(None, client, is_automatic=True)
    if launch.forks():
        # A fork would keep for ever any lock that this thread held as it went on.
        pool._started.wait()
    return pool._address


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


def _finish_tasks() -> None:
    if not _is_failing():
        for pool in list(_open):
            pool._wait_for_tasks(is_exiting=True)


@functools.cache
def _finish_before_child_exits(_pid: int) -> None:
    """A child of `multiprocessing` does not run `atexit`'s functions."""
    if "multiprocessing" in sys.modules:
        from multiprocessing import parent_process, util

        if parent_process() is not None:
            # Before the other finalizers, which close what the tasks may need.
            util.Finalize(None, _finish_tasks, exitpriority=100)


@atexit.register
def _close_all() -> None:
    try:
        _finish_tasks()
    finally:
        for pool in list(_open):
            pool.terminate()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
