"""The worker: takes tasks and runs them.

It runs one task at a time, in its main thread. While a task waits for a reference, a helper thread
takes further ones. So tasks that wait for each other need no more processes, and none is buried
under another on a stack.
"""

import collections
import contextlib
import inspect
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from types import CoroutineType
from typing import Any

from .. import _connection, _native, _objects
from .._errors import Disconnected, NotFound, ShutDown, TaskError, TooLarge
from .._native import Ref, Task
from .._supervisor import report_ready
from . import (
    importing,
    initializer,
    keeper,
    loaded,
    pool,
    reloads,
    remote,
    streams,
    surroundings,
    terms,
)
from .checks import Checks
from .options import MAX_SLOTS
from .remote import Remote

# How long a helper that is not needed waits before it ends, in seconds.
_LINGER = 0.05

# The pause between tries to interrupt a task, in seconds.
_PAUSE = 0.02

_INTERRUPT = signal.SIGRTMIN + 4


class Interrupted(BaseException):
    """Raised in a task that has been cancelled."""


class _Retried(BaseException):
    """Takes the place of an exception for which the task is tried again."""


class Worker:
    def __init__(
        self,
        functions: Mapping[str, Remote[..., Any]],
        pool: str | None,
        actor: int | None = None,
        slots: int = 1,
    ) -> None:
        self._client, self._functions, self._actor = _connection.client(), functions, actor
        # On a connection of its own, so that waiting on it does not slow the tasks.
        notices = _native.Client(*self._client.origin[:2], "worker's watcher").queue(None, {})
        self._cancellations = _native.Cancellations(notices)
        self._pool = pool
        # The latest, since word of one may come before the task has been taken.
        self._cancelled: dict[int, None] = {}
        self._inner = _native.Worker(self._client, list(functions), pool, slots, notices, actor)
        self._prepare = loaded.Functions(self._client).prepare
        self._lock = threading.Lock()
        # Each lends a slot. With the handle of the task that waits, if it is a task's own thread.
        self._waits: dict[object, int | None] = {}
        self._helpers = self._idle_helpers = 0
        # The task that the main thread runs, while it may be interrupted.
        self._interruptible: int | None = None
        # The same for the helpers: each task's thread.
        self._helped: dict[int, int] = {}
        self._thread = threading.local()
        self._main = threading.main_thread().ident or 0
        # A worker may itself run inside an import.
        self._outer_imports = importing.modules_of(self._main)

    def run(self) -> None:
        """Returns only by raising: `Disconnected` without a daemon, or `ShutDown` when done."""
        self._begin()
        while True:
            self._run(self._inner.next_task(None), is_main=True)

    def _begin(self) -> None:
        _objects.while_waiting = self._while_waiting
        reloads.observe()
        os.register_at_fork(after_in_child=lambda: setattr(_objects, "while_waiting", None))
        signal.signal(_INTERRUPT, self._interrupt)
        threading.Thread(target=self._watch, name="brokerd-watcher", daemon=True).start()

    def _run(self, task: Task, is_main: bool) -> None:
        handle, self._thread.task = task.handle, task
        try:
            try:
                if is_main:
                    self._interruptible = handle
                else:
                    self._helped[handle] = threading.get_ident()
                if handle in self._cancelled:
                    raise Interrupted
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
            self._fail(task, error)
        if handle in self._cancelled:
            self._end_waits_of(handle)

    def _fail(self, task: Task, error: BaseException) -> None:
        if isinstance(error, _Retried):
            task.abandon()
        else:
            fail(task, error.with_traceback(without_our_frames(error)))
        # The frames hold the arguments, and may be part of a cycle.
        traceback.clear_frames(error.__traceback__)

    def _find(self, task: Task) -> tuple[Callable[..., Any], Checks]:
        code = task.code
        function = self._functions.get(task.function) if code is None else self._prepare(code)
        if function is None or function._function is None:
            raise NotFound(
                f"this worker has no function {task.function!r}, and no code came with it"
            )
        return function._function, function._checks

    def _call(self, task: Task) -> tuple[object, ...]:
        function, checks = self._find(task)
        args, kwargs, given = terms.unpack(task, checks)
        if terms.RETURNED in kwargs:
            return check_returned(checks, args, kwargs)
        if given is terms.PLAIN:
            returned = _awaited(function(*args, **kwargs))
        else:
            with retrying(task, given):
                returned = _awaited(function(*args, **kwargs))
                if given.channel is not None:
                    outlet = self._outlet(given.channel, checks)
                    _awaited((outlet.pour_async if checks.is_async else outlet.pour)(returned))
                elif given.drops_result and inspect.isgenerator(returned):
                    collections.deque(returned, maxlen=0)
                elif given.drops_result and inspect.isasyncgen(returned):
                    _awaited(exhaust(returned))
        return self._results(task, checks, given, returned)

    def _outlet(self, channel: streams.Channel, checks: Checks) -> streams.Outlet:
        return streams.Outlet(channel, checks.yielded, self._is_in_the_way)

    def _is_in_the_way(self) -> bool:
        """Whether a task that waits for its reader may hold what another needs."""
        rows = _native.summarize_scheduler(self._client)["resources"]
        return any(it["pool"] == self._pool and it["waiting"] for it in rows)

    def _results(
        self, task: Task, checks: Checks, given: terms.Terms, returned: object
    ) -> tuple[object, ...]:
        if given.drops_result or given.channel is not None:
            return (None,)
        results = checks.results(returned, task.returns)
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
        args = [result], position, task.returns
        return self._again(task).submit(args, {terms.RETURNED: result}, 1)

    def _again(self, task: Task) -> _native.Function:
        code = None if task.code is None else _native.ref_by_handle(self._client, task.code)
        return _native.Function(self._client, task.function, self._pool, code)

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
            self._keep_a_helper_idle()
            self._inner.set_slots(1 + self._lent_slots())

    def _lent_slots(self) -> int:
        return min(len(self._waits), MAX_SLOTS - 1)

    def _keep_a_helper_idle(self) -> None:
        """One is enough for all free slots, since it starts the next as it takes a task."""
        if self._idle_helpers <= 0 and self._helpers < self._lent_slots():
            threading.Thread(target=self._help, name="brokerd-helper", daemon=True).start()
            self._helpers += 1
            self._idle_helpers += 1

    def _help(self) -> None:
        with contextlib.suppress(Disconnected, ShutDown):
            while True:
                has_helped = self._help_once()
                with self._lock:
                    is_spare = not has_helped and self._idle_helpers > 1
                    if is_spare or self._helpers > self._lent_slots():
                        self._helpers -= 1
                        self._idle_helpers -= 1
                        return

    def _help_once(self) -> bool:
        try:
            task = self._inner.next_task(_LINGER)
        except queue.Empty:
            return False
        with self._lock:
            self._idle_helpers -= 1
            # If there is no thread to be had, this one takes the next task too.
            with contextlib.suppress(RuntimeError):
                self._keep_a_helper_idle()
        self._run(task, is_main=False)
        with self._lock:
            self._idle_helpers += 1
        return True

    def _watch(self) -> None:
        for handle in iter(self._cancellations.next, None):
            self._cancel(handle)

    def _note_cancelled(self, handle: int) -> None:
        self._cancelled[handle] = None
        if len(self._cancelled) > 2 * MAX_SLOTS:
            del self._cancelled[next(iter(self._cancelled))]

    def _cancel(self, handle: int) -> None:
        with self._lock:
            self._note_cancelled(handle)
        if not self._try_to_interrupt(handle):
            name = "brokerd-interrupter"
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._insist, args=[handle], name=name, daemon=True).start()

    def _insist(self, handle: int) -> None:
        time.sleep(_PAUSE)
        while not self._try_to_interrupt(handle):
            time.sleep(_PAUSE)

    def _try_to_interrupt(self, handle: int) -> bool:
        """False if that may have to be tried again."""
        with self._lock:
            helper = self._helped.get(handle)
            if helper is None and self._interruptible != handle:
                return True
            # A package that is left half imported would fail the worker's later tasks.
            if importing.modules_of(helper or self._main) - self._outer_imports:
                return False
            if helper is None:
                # A signal that comes just before a call such as `time.sleep` does not end it.
                signal.pthread_kill(self._main, _INTERRUPT)
                return False
            del self._helped[handle]
            _native.raise_in(helper, Interrupted)
            # Only the main thread can be woken from such a call.
            self._waits[object()] = handle
        self._adjust_slots()
        return True

    def _interrupt(self, *_: object) -> None:
        if self._interruptible in self._cancelled:
            self._interruptible = None
            raise Interrupted


def _awaited(returned: object) -> Any:
    if type(returned) is not CoroutineType:
        return returned
    import asyncio

    return asyncio.run(returned)


async def exhaust(values: AsyncIterator[object]) -> None:
    async for _ in values:
        pass


def check_returned(checks: Checks, args: Any, kwargs: dict[str, object]) -> tuple[object, ...]:
    [returned], position, count = args
    checks.result(position, kwargs[terms.RETURNED], checks.resolved_type(position, count))
    return (returned,)


@contextlib.contextmanager
def retrying(task: Task, given: terms.Terms) -> Iterator[None]:
    try:
        yield
    except given.retried:
        if task.attempt >= given.max_attempts:
            raise
        raise _Retried from None


def fail(task: Task, error: BaseException) -> None:
    try:
        task.fail(error)
    except TooLarge as cause:
        kind = type(error).__name__
        task.fail(TaskError(f"{task.function} raised a {kind} too large to store: {cause}"))


def without_our_frames(error: BaseException) -> Any:
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_globals.get("__package__") == __package__:
        entry = entry.tb_next
    return entry


def serve_pool(origin: _connection.Origin, name: str, packed_initializer: bytes | None) -> None:
    """The whole life of a pool's worker. The daemon may already be gone."""
    with contextlib.suppress(Disconnected, ShutDown):
        sys.argv[:] = ["worker"]
        _connection.connect(*origin[:2])
        pool.membership = (
            keeper.Address(name, surroundings.begin(), packed_initializer),
            _connection.client().origin,
        )
        if packed_initializer is not None:
            initializer.run(packed_initializer)
        worker = Worker({}, name)
        report_ready()
        worker.run()
