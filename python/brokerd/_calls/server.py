"""Serving a service."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from .. import _native, _slices
from . import signals
from .caller import Service, find, identity
from .models import Tensors, declare
from .threads import Threads

if TYPE_CHECKING:
    from .coroutines import Coroutines

_MAX_THREADS = 256
_MAX_BATCH_SIZE = 4096

GRACE = 30.0
# At its exit, a parent sends SIGTERM to its daemonic children and waits for them, although it may
# itself be the caller that keeps a stream or a sequence open.
_DAEMONIC_GRACE = 5.0

# This process's servers, and its announcements by their services. A signal handler takes the lock.
_lock = threading.RLock()
_servers: weakref.WeakSet[Server] = weakref.WeakSet()
_announcements: dict[_native.Loading, object] = {}


class ServeOptions(TypedDict, total=False):
    """The keyword arguments of `serve`, which `Server` describes."""

    concurrency: int
    batch_size: int | None
    batch_delay: float
    sequence_idle: float
    about: str
    inputs: Tensors | None
    outputs: Tensors | None
    grace: float | None
    replace: bool | None


class Server:
    """One handler of a service, which counts from now on and serves once it is `run`.

    `handler` takes a request, and returns its response or yields any number. It may be `async`.
    It serves `concurrency` requests at once, in threads or tasks, not counting paused streams.

    With a `batch_size` it takes a list of up to that many requests, of which the oldest has waited
    for at most `batch_delay` seconds. It returns a list with a response, an iterator or an
    exception for each, or yields pairs of an index and a response, and may `admit` more.

    A sequence expires after `sequence_idle` seconds without a request. `about` is any text for
    `Service.info`. `inputs` and `outputs` declare a model's tensors to the gateway, in the form
    `{"image": ("FP32", [-1, 3])}`.

    `grace` is the seconds that a `drain` may take. With `replace`, this process's earlier servers
    of the service are drained. That is the default in a notebook or a shell, and for a server whose
    function has been defined anew.
    """

    def __init__(
        self,
        name: str | Service,
        handler: Callable[[Any], object],
        *,
        concurrency: int = 1,
        batch_size: int | None = None,
        batch_delay: float = 0.0,
        sequence_idle: float = 60.0,
        about: str = "",
        inputs: Tensors | None = None,
        outputs: Tensors | None = None,
        grace: float | None = None,
        replace: bool | None = None,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"the handler must be a function or a generator, not {handler!r}")
        is_async = _is_async(handler)
        _check_count("concurrency", concurrency, 65_536 if is_async else _MAX_THREADS)
        if batch_size is not None:
            _check_count("batch_size", batch_size, _MAX_BATCH_SIZE)
        elif batch_delay:
            raise ValueError("batch_delay means nothing without a batch_size; give both")
        self._grace = _default_grace() if grace is None else _check_grace(grace)
        about = declare(about, inputs, outputs)
        native = _native.Handler(find(name), batch_size or 1, batch_delay, sequence_idle, about)
        self._concurrency = concurrency
        self._jobs: Threads | Coroutines
        if is_async:
            from . import coroutines

            self._jobs = coroutines.Coroutines(handler, batch_size, native)
        else:
            self._jobs = Threads(handler, batch_size, native)
        self._service, self._function = identity(name), _function_of(handler)
        self._timers: list[threading.Timer] = []
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._take_over(replace)

    def run(self) -> None:
        """Serve until stopped or drained, or until an exception such as `KeyboardInterrupt` comes.

        On the main thread, SIGTERM drains all of the process's servers, unless the program handles
        that signal itself. The process is ended if it outlasts their grace period.
        """
        with self._running():
            if isinstance(self._jobs, Threads):
                self._jobs.run(self._concurrency)
            else:
                import asyncio

                asyncio.run(self._jobs.run(self._concurrency))
        if signals.has_come():
            wait_for_all()

    def drain(self, grace: float | None = None) -> None:
        """Take no new requests, and make `run` return once the calls and sequences have ended.

        After `grace` seconds, by default the server's, it is stopped. This returns at once, and may
        be called from any thread or a signal handler.
        """
        grace = self._grace if grace is None else _check_grace(grace)
        if not self._jobs.is_stopping:
            self._jobs.drain(grace)
            self._timers.append(signals.later(grace, self.stop))

    def stop(self) -> None:
        """Make `run` return, from any thread. Unfinished streams end with `WorkerLost`."""
        self._jobs.stop()
        for timer in self._timers:
            timer.cancel()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._is_idle.clear()
        try:
            with signals.caught(signals.unclaimed(), drain_all):
                yield
        finally:
            self.stop()
            self._is_idle.set()

    def _take_over(self, replace: bool | None) -> None:
        """End this process's announcements of the service, and drain the servers to be replaced."""
        if replace is None and hasattr(sys, "ps1"):
            replace = True
        with _lock:
            announcements = [it for it, of in _announcements.items() if of == self._service]
            earlier = [it for it in _servers if it._service == self._service]
            _servers.add(self)
        for announcement in announcements:
            announcement.end()
        for server in earlier:
            if _redefines(self._function, server._function) if replace is None else replace:
                server.drain()


def serve(
    name: str | Service, handler: Callable[[Any], object], **options: Unpack[ServeOptions]
) -> None:
    """Be one of a service's handlers, until SIGTERM. `Server` has the options, and a `stop`."""
    Server(name, handler, **options).run()


@contextlib.contextmanager
def loading(name: str | Service) -> Iterator[None]:
    """Announce a handler that is not ready yet: requests wait, whatever their `handler_wait`.

    That lasts until the block is left, or this process serves the service.
    """
    announcement = _native.Loading(find(name))
    service = identity(name)
    with _lock:
        _announcements[announcement] = service
    try:
        yield
    finally:
        with _lock:
            _announcements.pop(announcement, None)
        announcement.end()


def drain_all() -> float:
    """Drain this process's servers, and return the longest grace period."""
    with _lock:
        servers = [it for it in _servers if not it._jobs.is_stopping]
    for server in servers:
        server.drain()
    return max((it._grace for it in servers), default=0.0)


def wait_for_all() -> None:
    """Wait until none of this process's servers runs."""
    with _lock:
        servers = list(_servers)
    for server in servers:
        _slices.wait(server._is_idle.wait)


def _forget_parents_servers() -> None:
    global _lock
    _lock = threading.RLock()
    _servers.clear()
    _announcements.clear()


os.register_at_fork(after_in_child=_forget_parents_servers)


def _function_of(handler: object) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return handler


def _redefines(new: Any, old: Any) -> bool:
    """Whether a function comes from a later run of another's source, as after a module's reload."""
    if not (hasattr(new, "__code__") and hasattr(old, "__code__")) or new.__code__ is old.__code__:
        return False
    # Lambdas share their name.
    if new.__name__ == "<lambda>" and new.__code__.co_firstlineno != old.__code__.co_firstlineno:
        return False
    return bool(
        (new.__module__, new.__code__.co_qualname) == (old.__module__, old.__code__.co_qualname)
    )


def _is_async(handler: object) -> bool:
    import inspect

    handler = _function_of(handler)
    return any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (handler, type(handler).__call__)
    )


def _default_grace() -> float:
    multiprocessing = sys.modules.get("multiprocessing")
    return (
        _DAEMONIC_GRACE if multiprocessing and multiprocessing.current_process().daemon else GRACE
    )


def _check_grace(grace: float) -> float:
    if not isinstance(grace, int | float) or not grace >= 0:
        raise ValueError(f"grace must be 0 or more seconds, not {grace!r}")
    return grace


def _check_count(name: str, value: object, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
