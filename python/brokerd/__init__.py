"""Queues in shared memory, for processes on one Linux machine.

`brokerd.Queue` stands in for `multiprocessing.Queue`. There is no daemon to start: a program that
finds none gets a private one.
"""

from typing import TYPE_CHECKING

# The extension calls `_codec`. Importing it now keeps that out of a put, where a fork may cut in.
from . import _codec, _native, _oversize  # noqa: F401
from ._connection import connect, disconnect, status
from ._errors import (
    ActorDied,
    ArenaFull,
    BrokerError,
    Cancelled,
    ClaimExpired,
    Disconnected,
    EpochEnd,
    NotFound,
    OutcomeUnknown,
    ProducerLost,
    ShortBatch,
    ShutDown,
    StorageError,
    TaskError,
    TooLarge,
    WorkerLost,
)
from ._native import Call, Claim, Message, Producer, Promise, Ref, Stream
from ._objects import cancel, delete, get, lookup, put, wait
from ._queue import JoinableQueue, Queue, get_any
from ._topic import Topic

if TYPE_CHECKING:
    # Only the extension imports these, where a freezer such as PyInstaller cannot see it.
    from . import _greenlets, _threads  # noqa: F401
    from . import aio as aio
    from . import compat as compat
    from . import data as data
    from . import multiprocessing as multiprocessing
    from ._calls import (
        Channel,
        DeadlineExceeded,
        HandlerError,
        NoHandler,
        Response,
        Server,
        Service,
        admit,
        call,
        current_call,
        current_calls,
        loading,
        serve,
        stream,
    )
    from ._tasks.actors import ActorHandle, RemoteClass, current_actor, exit_actor, get_actor, kill
    from ._tasks.decorator import remote, scheduler_info
    from ._tasks.executor import Executor
    from ._tasks.pool import Workers
    from ._tasks.remote import RemoteFunction
    from ._tasks.streams import RefStream
    from .data._batches import Batches
    from .data._producers import Producers

__all__ = [
    "ActorDied",
    "ActorHandle",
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
    "Executor",
    "HandlerError",
    "JoinableQueue",
    "Message",
    "NoHandler",
    "NotFound",
    "OutcomeUnknown",
    "Producer",
    "ProducerLost",
    "Producers",
    "Promise",
    "Queue",
    "Ref",
    "RefStream",
    "RemoteClass",
    "RemoteFunction",
    "Response",
    "Server",
    "Service",
    "ShortBatch",
    "ShutDown",
    "StorageError",
    "Stream",
    "TaskError",
    "TooLarge",
    "Topic",
    "WorkerLost",
    "Workers",
    "admit",
    "call",
    "cancel",
    "connect",
    "current_actor",
    "current_call",
    "current_calls",
    "delete",
    "disconnect",
    "exit_actor",
    "get",
    "get_actor",
    "get_any",
    "kill",
    "loading",
    "lookup",
    "put",
    "remote",
    "scheduler_info",
    "serve",
    "status",
    "stream",
    "wait",
]

__version__: str = _native.VERSION

# Imported on first use, so that a program pays only for what it needs.
_SUBMODULES = {"aio", "compat", "data", "multiprocessing"}
_HOMES = {
    "Channel": "._calls",
    "DeadlineExceeded": "._calls",
    "HandlerError": "._calls",
    "NoHandler": "._calls",
    "Response": "._calls",
    "Server": "._calls",
    "Service": "._calls",
    "admit": "._calls",
    "call": "._calls",
    "current_call": "._calls",
    "current_calls": "._calls",
    "loading": "._calls",
    "serve": "._calls",
    "stream": "._calls",
    "Batches": ".data._batches",
    "Executor": "._tasks.executor",
    "Producers": ".data._producers",
    "RemoteFunction": "._tasks.remote",
    "Workers": "._tasks.pool",
    "remote": "._tasks.decorator",
    "scheduler_info": "._tasks.decorator",
    "RefStream": "._tasks.streams",
    "ActorHandle": "._tasks.actors",
    "RemoteClass": "._tasks.actors",
    "current_actor": "._tasks.actors",
    "exit_actor": "._tasks.actors",
    "get_actor": "._tasks.actors",
    "kill": "._tasks.actors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        import importlib

        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
            return globals()[name]
        if name not in _SUBMODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f".{name}", __name__)
