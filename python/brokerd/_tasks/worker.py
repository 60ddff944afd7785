"""The worker: takes tasks and runs them.

It runs one task at a time, in its main thread. While a task waits for a reference, a helper thread
takes further ones. So tasks that wait for each other need no more processes, and none is buried
under another on a stack.
"""

import collections
import contextlib
import functools
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _connection, _native, _objects
from .._errors import Disconnected, NotFound, TaskError, TooLarge
from .._native import Task
from . import pool
from .remote import RemoteFunction

# The daemon's limit on the tasks that a worker runs at once.
_MAX_SLOTS = 1024

# How many functions that came by value are kept loaded.
_KEPT_FUNCTIONS = 256

# How long a helper that is not needed waits before it ends, in seconds.
_LINGER = 0.05

_INTERRUPT = signal.SIGRTMIN + 4


class _Interrupted(BaseException):
    """Raised in a task that has been cancelled."""


class _Cancellations(_native.Endpoint[bytes]):
    """A queue on a connection of its own, so that waiting on it does not slow the tasks."""

    def __init__(self, origin: _connection.Origin) -> None:
        self.held = _native.Client(*origin[:2], "worker's watcher").queue(None, {})

    def _reopen(self) -> _native.Handle:
        self._bind(self.held)
        return self.held


class Worker:
    def __init__(self, functions: Mapping[str, RemoteFunction[..., Any]], pool: str | None) -> None:
        self._client, self._functions = _connection.client(), functions
        self._cancellations = _Cancellations(self._client.origin)
        self._cancelled: collections.deque[int] = collections.deque(maxlen=_MAX_SLOTS)
        self._inner = _native.Worker(
            self._client, list(functions), pool, 1, self._cancellations.held
        )
        self._load = functools.lru_cache(_KEPT_FUNCTIONS)(self._fetch_function)
        self._lock = threading.Lock()
        self._waits: set[object] = set()
        self._helpers = 0
        # The task that the main thread runs, while it may be interrupted.
        self._interruptible: int | None = None

    def run(self) -> None:
        """Returns only by raising: `Disconnected`, if the daemon goes."""
        _objects.while_waiting = self._while_waiting
        os.register_at_fork(after_in_child=lambda: setattr(_objects, "while_waiting", None))
        signal.signal(_INTERRUPT, self._interrupt)
        threading.Thread(target=self._watch, name="brokerd-watcher", daemon=True).start()
        while True:
            self._run(self._inner.next_task(None), is_main=True)

    def _run(self, task: Task, is_main: bool) -> None:
        try:
            try:
                if is_main:
                    self._interruptible = task.handle
                if self._cancelled and task.handle in self._cancelled:
                    raise _Interrupted
                results = self._call(task)
            finally:
                if is_main:
                    self._interruptible = None
            task.finish(results)
        except BaseException as error:
            _fail(task, error.with_traceback(_without_our_frames(error)))
            # The frames hold the arguments, and may be part of a cycle.
            traceback.clear_frames(error.__traceback__)

    def _call(self, task: Task) -> tuple[object, ...]:
        code = task.code
        function = self._functions.get(task.function) if code is None else self._load(code)
        if function is None or function._function is None:
            raise NotFound(
                f"this worker has no function {task.function!r}, and no code came with it"
            )
        arguments, checks = task.take_arguments(False), function._checks
        kwargs: dict[str, object]
        if task.is_portable:
            plain = arguments if isinstance(arguments, list) else [arguments]
            args, kwargs = ([] if arguments == b"" else plain) + task.take_inputs(), {}
            checks.call(args, kwargs)
        else:
            args, kwargs, places = arguments
            if places:
                for place, value in zip(places, task.take_inputs(), strict=True):
                    checks.argument(place, value)
                    (kwargs if isinstance(place, str) else args)[place] = value
        return checks.results(function._function(*args, **kwargs), task.returns)

    def _fetch_function(self, code: int) -> RemoteFunction[..., Any]:
        ref: _native.Ref[RemoteFunction[..., Any]] = _native.ref_by_handle(self._client, code)
        return _native.fetch([ref], True, None)[0]

    @contextlib.contextmanager
    def _while_waiting(self) -> Iterator[None]:
        # Not a count, which a cancellation at the wrong moment would leave one short.
        wait = object()
        try:
            self._waits.add(wait)
            if len(self._waits) == _MAX_SLOTS:
                print(
                    f"brokerd: {_MAX_SLOTS} tasks wait in worker {os.getpid()}, which takes no "
                    "more until one goes on; pass references as arguments, or return them",
                    file=sys.stderr,
                )
            self._adjust_slots()
            yield
        finally:
            self._waits.discard(wait)
            self._adjust_slots()

    def _adjust_slots(self) -> None:
        with self._lock:
            slots = min(1 + len(self._waits), _MAX_SLOTS)
            while 1 + self._helpers < slots:
                threading.Thread(target=self._help, name="brokerd-helper", daemon=True).start()
                self._helpers += 1
            self._inner.set_slots(slots)

    def _help(self) -> None:
        with contextlib.suppress(Disconnected):
            while True:
                with contextlib.suppress(queue.Empty):
                    self._run(self._inner.next_task(_LINGER), is_main=False)
                with self._lock:
                    if self._helpers > len(self._waits):
                        self._helpers -= 1
                        return

    def _watch(self) -> None:
        with contextlib.suppress(Disconnected):
            while True:
                self._cancelled.append(int(self._cancellations.get()))
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _interrupt(self, *_: object) -> None:
        if self._interruptible in self._cancelled:
            self._interruptible = None
            raise _Interrupted


def _fail(task: Task, error: BaseException) -> None:
    try:
        task.fail(error)
    except TooLarge as cause:
        kind = type(error).__name__
        task.fail(TaskError(f"{task.function} raised a {kind} too large to store: {cause}"))


def _without_our_frames(error: BaseException) -> Any:
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_globals is globals():
        entry = entry.tb_next
    return entry


def serve_pool(origin: list[Any], name: str, owner: int, ready: int) -> None:
    """The whole life of a pool's worker."""
    with contextlib.suppress(Disconnected, ProcessLookupError):
        _native.end_with(owner)
        sys.argv[:] = ["worker"]
        _connection.connect(*origin[:2])
        pool.membership = name, _connection.client().origin
        worker = Worker({}, name)
        os.write(ready, b"!")
        os.close(ready)
        worker.run()
