"""The supervisor of worker processes, which every kind of pool and the loader use.

It starts workers, notices their ends, counts those that die as they start, and stops them. Whether
a worker is replaced, and what becomes of its work, is for the supervisor's owner to say.
"""

import collections
import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from . import _native
from ._children import GRACE_SECONDS, Child, reap

# After this many workers in a row have died before they were ready, another is not worth a try.
MAX_FAILED_STARTS = 3

# In a worker: the pipe to its supervisor, and its number there.
_membership: tuple[Connection, int] | None = None


class Supervisor:
    """Workers by their numbers. A replacement has the number of the worker that it replaces.

    `options` are those of `Child`.
    """

    def __init__(self, context: Any, **options: bool) -> None:
        self._context, self._options, self._owner = context, options, os.getpid()
        self.children: dict[int, Child] = {}
        # Set once all have been ready, or have been stopped.
        self.started = threading.Event()
        # For each number, how many have been started since one was ready.
        self._unready: collections.Counter[int] = collections.Counter()
        # Carries the number of a worker that is ready, or `None` to wake the thread.
        self._reports, self._reporter = multiprocessing.Pipe(duplex=False)
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_stopped = False

    def start(
        self,
        number: int,
        name: str | None,
        target: Callable[..., None],
        *args: Any,
        context: Any = None,
    ) -> None:
        """Run `target(*args)` in a new worker, which must call `report_ready`.

        It may have a `context` of its own.
        """
        with self._lock:
            if self._is_stopped:
                return
            self._unready[number] = self.failed_starts(number) + 1
            work = (self._reporter, number), target, args
            self.children[number] = Child(
                context or self._context, name, _work, *work, **self._options
            )
            self._reporter.send(None)

    def forget(self, number: int) -> None:
        """For a worker that has ended and is not replaced."""
        with self._lock:
            self.children.pop(number, None)
            del self._unready[number]

    def failed_starts(self, number: int) -> int:
        """How many in a row with this number have not become ready, the present one included."""
        # The thread must be the only reader, or it could miss being woken.
        if self._thread is None:
            self._read_reports()
        return self._unready[number]

    def is_hopeless(self) -> bool:
        """Whether the workers of every number keep dying as they start."""
        return all(self.failed_starts(it) >= MAX_FAILED_STARTS for it in list(self.children))

    def watch(self, on_end: Callable[[int], object]) -> None:
        """From now on, a thread calls `on_end` with the number of each worker that has ended."""
        self._thread = threading.Thread(
            target=self._watch, args=[on_end], name="brokerd-supervisor", daemon=True
        )
        self._thread.start()

    def retire(self) -> list[Child]:
        """Start and report no more workers. Returns the present ones, which go on running."""
        if self._owner != os.getpid():
            return []
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._reporter.send(None)
        self.started.set()
        return list(self.children.values())

    def stop(self) -> None:
        """Retire, and reap the workers. Those that do not end by themselves are soon killed."""
        reap(self.retire())
        thread, self._thread = self._thread, None
        if thread is not None and thread is not threading.current_thread():
            thread.join(GRACE_SECONDS)

    def _read_reports(self) -> None:
        with self._lock:
            while not self._is_stopped and self._reports.poll():
                if (number := self._reports.recv()) is not None:
                    del self._unready[number]
            if self.children and not self._unready:
                self.started.set()

    def _watch(self, on_end: Callable[[int], object]) -> None:
        seen: dict[int, Child] = {}
        living: dict[int, int] = {}
        while not self._is_stopped:
            for number, child in self.children.copy().items():
                if seen.get(number) is not child:
                    seen[number], living[_descriptor_of(child)] = child, number
            ended = living.keys() & wait([self._reports, *living])
            if self._owner != os.getpid():
                # Under gevent this is a greenlet, which a fork has copied. It must never go on.
                threading.Event().wait()
            self._read_reports()
            for descriptor in ended:
                os.close(descriptor)
                number = living.pop(descriptor)
                if not self._is_stopped:
                    seen[number].process.join()
                    on_end(number)
                    if number not in self.children:
                        del seen[number]
        for descriptor in living:
            os.close(descriptor)


def _descriptor_of(child: Child) -> int:
    """One that is readable once it has ended. Its own children could keep its `sentinel` open."""
    try:
        return _native.open_process(child.process.pid)
    except ProcessLookupError:
        ended, other_end = os.pipe()
        os.close(other_end)
        return ended


def _work(membership: tuple[Connection, int], target: Callable[..., None], args: Any) -> None:
    global _membership
    _membership = membership
    target(*args)


def report_ready() -> None:
    """Called by a worker, once, when it has set itself up."""
    assert _membership is not None
    reporter, number = _membership
    with contextlib.suppress(BrokenPipeError), reporter:
        reporter.send(number)
