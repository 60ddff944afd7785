"""Worker processes that cannot outlive their parent."""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from typing import Any

from ._oom import prefer_this_process

Context = BaseContext | str | None

# How long a worker that was told to stop may take before it is killed.
GRACE_SECONDS = 1.0

# The ends that only this process may hold, or a sibling would hide its death.
_lifelines: set[Connection] = set()

_starting = threading.RLock()


def resolve(context: Context) -> BaseContext:
    if isinstance(context, BaseContext):
        return context
    if context is not None and not isinstance(context, str):
        raise TypeError(f"expected a multiprocessing context or its name, not {context!r}")
    # Asking for the default by name leaves the program free to choose another later.
    default = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(
        context or default or multiprocessing.get_all_start_methods()[0]
    )


class Child:
    """A process that the kernel kills when this object or this process goes.

    That needs no thread in the child, so it works while the child is stuck in native code.
    A `shielded` child leaves Ctrl-C to its parent, and drops any inherited handler of SIGTERM.
    """

    def __init__(
        self,
        context: Any,
        name: str | None,
        target: Callable[..., None],
        *args: object,
        daemonic: bool = True,
        shielded: bool = True,
    ) -> None:
        # A fork server that started now would hand the blocked signal to all its later children.
        method = context.get_start_method()
        blocks = shielded and method in ("fork", "spawn", None)
        run = _run_under_gevent if method == "fork" and "gevent.monkey" in sys.modules else _run
        with _children_allowed(), _blocked([signal.SIGINT] if blocks else []):
            theirs, ours = multiprocessing.Pipe(duplex=False)
            _lifelines.add(ours)
            weakref.finalize(self, _cut, ours).atexit = False
            with theirs:
                self.process = context.Process(
                    target=run, args=(theirs, shielded, target, args), name=name, daemon=daemonic
                )
                self.process.start()
                # A spawned child may spend seconds on imports before it can do this itself.
                _kill_on_hang_up(theirs, self.process.pid)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def fate(self) -> str:
        """How it ended, as the predicate of a sentence."""
        code = self.process.exitcode
        if code is None or code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"


@contextlib.contextmanager
def _children_allowed() -> Iterator[None]:
    """multiprocessing refuses a daemonic process children, lest they outlive it. Ours cannot."""
    settings = vars(multiprocessing.current_process())["_config"]
    with _starting:
        was_daemonic, settings["daemon"] = settings.get("daemon", False), False
        try:
            yield
        finally:
            settings["daemon"] = was_daemonic


@contextlib.contextmanager
def _blocked(signals: list[int]) -> Iterator[None]:
    """A child inherits this, so that they cannot strike before it has its handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def duplex_pipe() -> tuple[Connection, Connection]:
    """A `multiprocessing.Pipe` whose ends block, even under gevent or a default socket timeout."""
    ends = multiprocessing.Pipe()
    for end in ends:
        os.set_blocking(end.fileno(), True)
    return ends


def reap(children: Iterable[Child]) -> None:
    """Wait briefly for children that were told to stop, and kill the rest."""
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        child.process.join(max(0, deadline - time.monotonic()))
        child.kill()


def _kill_on_hang_up(lifeline: Connection, pid: int) -> None:
    try:
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
    except ProcessLookupError:
        return
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _run(
    lifeline: Connection, shielded: bool, target: Callable[..., None], args: tuple[object, ...]
) -> None:
    _kill_on_hang_up(lifeline, os.getpid())
    if lifeline.poll():
        return
    prefer_this_process()
    if shielded:
        # The parent may want to go on after Ctrl-C. Unlike SIG_IGN, a handler ends with an exec.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    target(*args)


def _run_under_gevent(*args: Any) -> None:
    from ._greenlets import leave_parents_greenlets

    leave_parents_greenlets()
    _run(*args)


def _cut(lifeline: Connection) -> None:
    """In this order, or a fork in another thread could close a descriptor that has been reused."""
    _lifelines.discard(lifeline)
    lifeline.close()


def _after_fork() -> None:
    global _starting
    _starting = threading.RLock()
    for lifeline in list(_lifelines):
        _cut(lifeline)


os.register_at_fork(after_in_child=_after_fork)
