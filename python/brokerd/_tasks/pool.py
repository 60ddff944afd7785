"""Pools of worker processes."""

import atexit
import contextlib
import json
import operator
import os
import select
import subprocess
import sys
import threading
from typing import Self

from .. import _connection, _native
from .._errors import WorkerLost
from .._native import Client

# A pool gives up once this many workers in a row have died before they were ready.
_MAX_FAILED_STARTS = 3

# Ctrl-C is the owner's business. Unlike ignoring it, a handler is not passed on to other programs.
_LAUNCH = (
    "import signal; signal.signal(signal.SIGINT, lambda *_: None); "
    "import json, sys; sys.path[:], *settings = json.loads(sys.argv.pop()); "
    "from brokerd._tasks.worker import serve_pool; serve_pool(*settings)"
)

_lock = threading.RLock()
_open: list["Workers"] = []
# In a worker: the name of its own pool.
membership: tuple[str, _connection.Origin] | None = None
# Changes whenever tasks may have to go elsewhere.
version = 0


class Workers:
    """A pool of `n` processes, by default one for each processor. Dead ones are replaced.

    While it is open, this program's tasks go to it. Closing it, or leaving its `with` block, ends
    the workers at once, and fails the tasks that have not finished with `WorkerLost`.
    """

    def __init__(self, n: int | None = None) -> None:
        self._start(n, _connection.client(), is_automatic=False)
        try:
            self._started.wait()
            if self._failure is not None:
                raise WorkerLost(self._failure)
        except BaseException:
            self.close()
            raise

    def _start(self, n: int | None, client: Client, is_automatic: bool) -> None:
        global version
        self._size = len(os.sched_getaffinity(0)) if n is None else operator.index(n)
        if self._size < 1:
            raise ValueError(f"a pool needs at least 1 worker, not {n}")
        self._client, self._is_automatic, self._owner = client, is_automatic, os.getpid()
        self._name = f"pool-{self._owner}-{os.urandom(4).hex()}"
        # A member without slots, so that tasks wait while workers start or are replaced.
        self._anchor: object = _native.Worker(client, [], self._name, 0, None)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._failure: str | None = None
        self._started = threading.Event()
        self._stop, self._stopper = os.pipe()
        self._thread = threading.Thread(target=self._run, name="brokerd-pool", daemon=True)
        with _lock:
            self._thread.start()
            _open.append(self)
            version += 1

    @property
    def pids(self) -> list[int]:
        """The workers' process ids."""
        return [process.pid for process in list(self._processes.values())]

    def close(self) -> None:
        """End the workers, and wait until they have gone."""
        if self._owner == os.getpid():
            with _lock:
                if self in _open:
                    os.write(self._stopper, b"!")
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        path = [entry for entry in sys.path if isinstance(entry, str)]
        settings = json.dumps([path, self._client.origin, self._name, self._owner, theirs])
        try:
            command = [sys.executable, "-P", "-u", "-c", _LAUNCH, settings]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs])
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


def _newest(client: Client, is_automatic: bool) -> str | None:
    with _lock:
        for pool in reversed(_open):
            if pool._is_automatic == is_automatic and pool._client.origin == client.origin:
                return pool._name
    return None


def chosen(client: Client) -> str | None:
    """The pool that this program has opened, or that it is a worker of."""
    own = membership[0] if membership and membership[1] == client.origin else None
    return _newest(client, is_automatic=False) or own


def automatic(client: Client) -> str:
    """The pool for tasks that have nowhere else to go, which is started if need be."""
    for pool in list(_open):
        if pool._is_automatic and not pool._client.is_connected():
            pool.close()
    with _lock:
        if (name := _newest(client, is_automatic=True)) is not None:
            return name
        pool = Workers.__new__(Workers)
        pool._start(None, client, is_automatic=True)
        return pool._name


@atexit.register
def _close_all() -> None:
    for pool in list(_open):
        pool.close()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
