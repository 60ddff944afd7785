"""Serving a service."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from .. import _native
from .caller import Service, find
from .models import Tensors, declare
from .threads import Threads

if TYPE_CHECKING:
    from .coroutines import Coroutines

_MAX_THREADS = 256
_MAX_BATCH_SIZE = 4096


class ServeOptions(TypedDict, total=False):
    """The keyword arguments of `serve`, which `Server` describes."""

    concurrency: int
    batch_size: int | None
    batch_delay: float
    sequence_idle: float
    about: str
    inputs: Tensors | None
    outputs: Tensors | None


class Server:
    """One handler of a service, which counts from now on and serves once it is `run`.

    `handler` takes a request, and returns its response or yields any number. It may be `async`.
    It serves `concurrency` requests at once, in threads or tasks, not counting paused streams.

    With a `batch_size` it takes a list of up to that many requests, of which the oldest has waited
    for at most `batch_delay` seconds. It returns a list with a response, an iterator or an
    exception for each, or yields pairs of an index and a response.

    A sequence expires after `sequence_idle` seconds without a request. `about` is any text for
    `Service.info`. `inputs` and `outputs` declare a model's tensors to the gateway, in the form
    `{"image": ("FP32", [-1, 3])}`.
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
    ) -> None:
        if not callable(handler):
            raise TypeError(f"the handler must be a function or a generator, not {handler!r}")
        is_async = _is_async(handler)
        _check_count("concurrency", concurrency, 65_536 if is_async else _MAX_THREADS)
        if batch_size is not None:
            _check_count("batch_size", batch_size, _MAX_BATCH_SIZE)
        elif batch_delay:
            raise ValueError("batch_delay means nothing without a batch_size; give both")
        about = declare(about, inputs, outputs)
        native = _native.Handler(find(name), batch_size or 1, batch_delay, sequence_idle, about)
        self._concurrency = concurrency
        self._jobs: Threads | Coroutines
        if is_async:
            from . import coroutines

            self._jobs = coroutines.Coroutines(handler, batch_size is not None, native)
        else:
            self._jobs = Threads(handler, batch_size is not None, native)

    def run(self) -> None:
        """Serve until `stop` is called, or an exception such as `KeyboardInterrupt` comes."""
        if isinstance(self._jobs, Threads):
            self._jobs.run(self._concurrency)
        else:
            import asyncio

            asyncio.run(self._jobs.run(self._concurrency))

    def stop(self) -> None:
        """Make `run` return, from any thread. Unfinished streams end with `WorkerLost`."""
        self._jobs.stop()


def serve(
    name: str | Service, handler: Callable[[Any], object], **options: Unpack[ServeOptions]
) -> None:
    """Be one of a service's handlers, for ever. `Server` has the options, and can be stopped."""
    Server(name, handler, **options).run()


def _is_async(handler: object) -> bool:
    import inspect

    while isinstance(handler, functools.partial):
        handler = handler.func
    return any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (handler, type(handler).__call__)
    )


def _check_count(name: str, value: object, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
