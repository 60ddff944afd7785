"""Starts the process of a pool's worker."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import traceback
from typing import Any, Protocol

from .surroundings import Environment

_COMMAND = (
    "import json, sys; sys.path[:], settings = json.loads(sys.argv.pop()); "
    "from brokerd._tasks.worker import serve_pool; serve_pool(*settings)"
)


class Process(Protocol):
    pid: int

    def kill(self) -> None: ...
    def wait(self) -> object: ...


def forks() -> bool:
    return bool(getattr(sys, "frozen", False))


def start(settings: list[Any], descriptor: int, environment: Environment) -> Process:
    """Runs `serve_pool(*settings)`, with `descriptor` open and SIGINT blocked."""
    # The worker inherits this, so that Ctrl-C cannot interrupt it before it has a handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        if forks():
            return _Fork(settings, environment)
        path = [entry for entry in sys.path if isinstance(entry, str)]
        command = [sys.executable, "-P", "-u", "-c", _COMMAND, json.dumps([path, settings])]
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], env=environment
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Fork:
    """For a frozen program, whose `sys.executable` is no interpreter but the program itself."""

    def __init__(self, settings: list[Any], environment: Environment) -> None:
        from .. import _by_value
        from . import remote, worker

        self.pid = os.fork()
        if self.pid == 0:
            try:
                # Its copies of the program's functions and classes will not stay up to date.
                remote._by_identity.clear()
                _by_value._dates.clear()
                # Or it would write again what the program has buffered, and never its own output.
                sys.stdout, sys.stderr = (_line_buffered(descriptor) for descriptor in (1, 2))
                os.environb.clear()
                os.environb.update(environment)
                worker.serve_pool(*settings)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def _line_buffered(descriptor: int) -> Any:
    with contextlib.suppress(OSError):
        return open(descriptor, "w", buffering=1, closefd=False)
    return None
