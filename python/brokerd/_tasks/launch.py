"""Starts workers as new interpreters which, unlike spawned ones, do not import the main script."""

import contextlib
import copyreg
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from io import BytesIO
from multiprocessing.connection import Connection
from typing import Any

from .surroundings import Environment

_COMMAND = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "brokerd_worker = pickle.load(sys.stdin.buffer); brokerd_worker[0](*brokerd_worker[1])"
)


class Interpreters:
    """As much of a multiprocessing context as a `Child` needs. Its workers get `environment`."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def get_start_method(self) -> str | None:
        # A frozen program's `sys.executable` is no interpreter, but the program itself.
        return "fork" if getattr(sys, "frozen", False) else None

    def Process(self, target: Callable[..., None], args: tuple[Any, ...], **options: Any) -> Any:
        if self.get_start_method() is None:
            return _Interpreter(self._environment, target, args)
        return multiprocessing.get_context("fork").Process(
            target=_run_forked, args=(self._environment, target, args), **options
        )


class _Interpreter:
    """As much of a multiprocessing process as a `Child` needs."""

    def __init__(self, environment: Environment, *work: object) -> None:
        self._environment, self._work = environment, work

    def start(self) -> None:
        inherited = []

        def inherit(end: Connection) -> tuple[Any, ...]:
            inherited.append(end.fileno())
            return Connection, (end.fileno(), end.readable, end.writable)

        orders = BytesIO()
        pickle.dump([entry for entry in sys.path if isinstance(entry, str)], orders)
        pickler = pickle.Pickler(orders)
        pickler.dispatch_table = {**copyreg.dispatch_table, Connection: inherit}
        pickler.dump(self._work)
        command = [sys.executable, "-P", "-u", "-c", _COMMAND]
        self._popen = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=inherited, env=self._environment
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
