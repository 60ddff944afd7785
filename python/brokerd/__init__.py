"""Queues in shared memory, for processes on one Linux machine.

`brokerd.Queue` stands in for `multiprocessing.Queue`. There is no daemon to start: a program that
finds none gets a private one.
"""

from typing import TYPE_CHECKING

# The extension calls `_codec`. Importing it now keeps that out of a put, where a fork may cut in.
from . import _codec, _native  # noqa: F401
from ._calls import (
    Channel,
    DeadlineExceeded,
    HandlerError,
    NoHandler,
    Response,
    Server,
    Service,
    call,
    current_call,
    current_calls,
    serve,
    stream,
)
from ._connection import connect, disconnect, status
from ._errors import (
    ArenaFull,
    BrokerError,
    Cancelled,
    ClaimExpired,
    Disconnected,
    EpochEnd,
    NotFound,
    ProducerLost,
    ShortBatch,
    ShutDown,
    TooLarge,
    WorkerLost,
)
from ._native import Call, Claim, Message, Producer, Stream
from ._queue import JoinableQueue, Queue, get_any
from ._topic import Topic

if TYPE_CHECKING:
    from . import aio as aio
    from . import compat as compat
    from . import data as data
    from .data._batches import Batches
    from .data._producers import Producers

__all__ = [
    "ArenaFull",
    "Batches",
    "BrokerError",
    "Call",
    "Cancelled",
    "Channel",
    "Claim",
    "ClaimExpired",
    "DeadlineExceeded",
    "Disconnected",
    "EpochEnd",
    "HandlerError",
    "JoinableQueue",
    "Message",
    "NoHandler",
    "NotFound",
    "Producer",
    "ProducerLost",
    "Producers",
    "Queue",
    "Response",
    "Server",
    "Service",
    "ShortBatch",
    "ShutDown",
    "Stream",
    "TooLarge",
    "Topic",
    "WorkerLost",
    "call",
    "connect",
    "current_call",
    "current_calls",
    "disconnect",
    "get_any",
    "serve",
    "status",
    "stream",
]

__version__: str = _native.VERSION

# Imported on first use, so that a program pays only for what it needs.
_SUBMODULES = {"aio", "compat", "data"}
_HOMES = {"Batches": ".data._batches", "Producers": ".data._producers"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        import importlib

        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name], __name__), name)
        if name not in _SUBMODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f".{name}", __name__)
