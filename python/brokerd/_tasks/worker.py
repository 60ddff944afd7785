"""The worker: takes tasks and runs them.

It runs one task at a time, in its main thread. While a task waits for a reference, a helper thread
takes further ones. So tasks that wait for each other need no more processes, and none is buried
under another on a stack.
"""

import contextlib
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
from .._native import Ref, Task
from .._supervisor import report_ready
from . import loaded, pool, remote, surroundings
from .checks import Checks
from .remote import RemoteFunction

# The daemon's limit on the tasks that a worker runs at once.
_MAX_SLOTS = 1024

# How long a helper that is not needed waits before it ends, in seconds.
_LINGER = 0.05

# The keyword of the one input of a task that checks a reference which another has returned.
_RETURNED = "<returned>"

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
        self._pool = pool
        # The latest, since word of one may come before the task has been taken.
        self._cancelled: dict[int, None] = {}
        self._inner = _native.Worker(
            self._client, list(functions), pool, 1, self._cancellations.held
        )
        self._prepare = loaded.Functions(self._client).prepare
        self._lock = threading.Lock()
        # Each lends a slot. With the handle of the task that waits, if it is a task's own thread.
        self._waits: dict[object, int | None] = {}
        self._helpers = 0
        # The task that the main thread runs, while it may be interrupted.
        self._interruptible: int | None = None
        # The same for the helpers: each task's thread.
        self._helped: dict[int, int] = {}
        self._thread = threading.local()

    def run(self) -> None:
        """Returns only by raising: `Disconnected`, if the daemon goes."""
        _objects.while_waiting = self._while_waiting
        os.register_at_fork(after_in_child=lambda: setattr(_objects, "while_waiting", None))
        signal.signal(_INTERRUPT, self._interrupt)
        threading.Thread(target=self._watch, name="brokerd-watcher", daemon=True).start()
        while True:
            self._run(self._inner.next_task(None), is_main=True)

    def _run(self, task: Task, is_main: bool) -> None:
        handle, self._thread.task = task.handle, task
        try:
            try:
                if is_main:
                    self._interruptible = handle
                else:
                    self._helped[handle] = threading.get_ident()
                if handle in self._cancelled:
                    raise _Interrupted
                results = self._call(task)
            finally:
                if is_main:
                    self._interruptible = None
                else:
                    with self._lock:
                        if self._helped.pop(handle, None) is None:
                            _native.raise_in(threading.get_ident(), None)
            task.finish(results)
        except BaseException as error:
            _fail(task, error.with_traceback(_without_our_frames(error)))
            # The frames hold the arguments, and may be part of a cycle.
            traceback.clear_frames(error.__traceback__)
        if handle in self._cancelled:
            self._end_waits_of(handle)

    def _call(self, task: Task) -> tuple[object, ...]:
        code = task.code
        function = self._functions.get(task.function) if code is None else self._prepare(code)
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
            if places == [_RETURNED]:
                [returned], position, count = args
                [value] = task.take_inputs()
                checks.result(position, value, checks.resolved_type(position, count))
                return (returned,)
            if places:
                for place, value in zip(places, task.take_inputs(), strict=True):
                    checks.argument(place, value)
                    (kwargs if isinstance(place, str) else args)[place] = value
        results = checks.results(function._function(*args, **kwargs), task.returns)
        if Ref in map(type, results):
            return tuple(self._checked(task, checks, *it) for it in enumerate(results))
        return results

    def _checked(self, task: Task, checks: Checks, position: int, result: object) -> object:
        """For a reference, that of a further task, which passes it on once its type is known."""
        if not isinstance(result, Ref):
            return result
        wanted, newest = checks.resolved_type(position, task.returns), remote.newest
        if wanted is Any or (
            newest and newest[0] == result.handle and newest[1].resolved_type(0, 1) == wanted
        ):
            return result
        code = None if task.code is None else _native.ref_by_handle(self._client, task.code)
        again = _native.Function(self._client, task.function, self._pool, code)
        return again.submit(([result], position, task.returns), {_RETURNED: result}, 1)

    @contextlib.contextmanager
    def _while_waiting(self) -> Iterator[Task | None]:
        wait, own = object(), surroundings.entered
        task: Task | None = getattr(self._thread, "task", None)
        try:
            self._waits[wait] = None if task is None else task.handle
            self._adjust_slots()
            yield task
        finally:
            self._waits.pop(wait, None)
            self._adjust_slots()
            if task is not None:
                # Other tasks have run meanwhile.
                surroundings.enter(own)

    def _end_waits_of(self, handle: int) -> None:
        """An interruption may have struck anywhere in their bookkeeping."""
        with self._lock:
            for wait, waiter in self._waits.copy().items():
                if waiter == handle:
                    self._waits.pop(wait, None)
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
                self._cancel(int(self._cancellations.get()))

    def _cancel(self, handle: int) -> None:
        with self._lock:
            self._cancelled[handle] = None
            if len(self._cancelled) > 2 * _MAX_SLOTS:
                del self._cancelled[next(iter(self._cancelled))]
            if (helper := self._helped.pop(handle, None)) is not None:
                _native.raise_in(helper, _Interrupted)
                # Only the main thread can be woken from a call such as `time.sleep`.
                self._waits[object()] = handle
        if helper is not None:
            self._adjust_slots()
        elif self._interruptible == handle:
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


def serve_pool(origin: _connection.Origin, name: str) -> None:
    """The whole life of a pool's worker. The daemon may already be gone."""
    with contextlib.suppress(Disconnected):
        sys.argv[:] = ["worker"]
        _connection.connect(*origin[:2])
        pool.membership = pool.Address(name, surroundings.begin()), _connection.client().origin
        worker = Worker({}, name)
        report_ready()
        worker.run()
