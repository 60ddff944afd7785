"""Starts workers as new interpreters which, unlike spawned ones, do not import the main script."""

import contextlib
import copyreg
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from io import BytesIO
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .. import _connection
from .surroundings import Environment

_COMMAND = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "brokerd_worker = pickle.load(sys.stdin.buffer); brokerd_worker[0](*brokerd_worker[1])"
)

# As if they were forked, all workers order a set alike. So a retry yields what the first try did.
_HASH_SEED = {b"PYTHONHASHSEED": b"%d" % (int.from_bytes(os.urandom(4)) or 1)}


class Interpreters:
    """As much of a multiprocessing context as a `Child` needs. Its workers get `environment`.

    Unless it `shares_tracker`, a `SharedMemory` that a worker has opened is removed when that ends.
    """

    def __init__(self, environment: Environment, shares_tracker: bool = False) -> None:
        self._environment, self._shares_tracker = environment, shares_tracker

    def get_start_method(self) -> str | None:
        # A frozen program's `sys.executable` is no interpreter, but the program itself.
        return "fork" if getattr(sys, "frozen", False) else None

    def Process(self, target: Callable[..., None], args: tuple[Any, ...], **options: Any) -> Any:
        if self.get_start_method() is None:
            tracker = resource_tracker.getfd() if self._shares_tracker else None
            return _Interpreter(self._environment, tracker, target, args)
        return multiprocessing.get_context("fork").Process(
            target=_run_forked, args=(self._environment, target, args), **options
        )


def detach(environment: Environment, target: Callable[..., None], *args: object) -> None:
    """Run `target(*args)` in an interpreter that outlives this one, and has none of its output."""
    process = _Interpreter(environment, None, target, args)
    process.start(start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    threading.Thread(target=process.join, name="brokerd-reaper", daemon=True).start()


class _Heritage(NamedTuple):
    """What a spawned process would have of its parent."""

    # Managers ask for it, and so do the senders of descriptors.
    authkey: bytes
    daemon: _connection.Origin | None
    tracker: int | None


def _begin(heritage: _Heritage) -> None:
    """In a new interpreter. The work is unpickled last, since that may need the heritage."""
    multiprocessing.current_process().authkey = heritage.authkey
    _connection.inherit(heritage.daemon)
    if heritage.tracker is not None:
        vars(resource_tracker)["_resource_tracker"]._fd = heritage.tracker
    target, args = pickle.load(sys.stdin.buffer)
    target(*args)


class _Interpreter:
    """As much of a multiprocessing process as a `Child` needs."""

    def __init__(self, environment: Environment, tracker: int | None, *work: object) -> None:
        self._environment, self._work = _HASH_SEED | environment, work
        authkey = bytes(multiprocessing.current_process().authkey)
        self._heritage = _Heritage(authkey, _connection.chosen(), tracker)

    def start(self, **options: Any) -> None:
        inherited = [] if self._heritage.tracker is None else [self._heritage.tracker]

        def inherit(end: Connection) -> tuple[Any, ...]:
            inherited.append(end.fileno())
            return Connection, (end.fileno(), end.readable, end.writable)

        orders = BytesIO()
        pickle.dump([entry for entry in sys.path if isinstance(entry, str)], orders)
        pickle.dump((_begin, [self._heritage]), orders)
        pickler = pickle.Pickler(orders)
        pickler.dispatch_table = {**copyreg.dispatch_table, Connection: inherit}
        pickler.dump(self._work)
        command = [sys.executable, "-P", "-u", "-c", _COMMAND]
        self._popen = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=inherited, env=self._environment, **options
        )
        self.pid, self.terminate = self._popen.pid, self._popen.terminate
        self.kill = self._popen.kill
        assert self._popen.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._popen.stdin as pipe:
            pipe.write(orders.getvalue())

    @property
    def exitcode(self) -> int | None:
        return self._popen.poll()

    def join(self, timeout: float | None = None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout)


def _run_forked(environment: Environment, target: Callable[..., None], args: Any) -> None:
    from .. import _by_value
    from . import remote

    # Its copies of the program's functions and classes will not stay up to date.
    remote._by_identity.clear()
    _by_value._dates.clear()
    # A worker is killed in the end, and would never write what it had buffered.
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environb.clear()
    os.environb.update(environment)
    target(*args)
