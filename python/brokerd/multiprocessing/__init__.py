"""`multiprocessing`, with queues, pipes and pools that pass arrays through shared memory.

    import brokerd.multiprocessing as mp

Processes, locks, events and shared values are the standard ones, and so is the start method.
"""

import importlib
import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import (
    Array,
    AuthenticationError,
    Barrier,
    BoundedSemaphore,
    BufferTooShort,
    Condition,
    Event,
    Lock,
    Process,
    ProcessError,
    RawArray,
    RawValue,
    RLock,
    Semaphore,
    TimeoutError,
    Value,
    active_children,
    allow_connection_pickling,
    cpu_count,
    current_process,
    freeze_support,
    get_all_start_methods,
    get_logger,
    get_start_method,
    log_to_stderr,
    parent_process,
    reducer,
    set_executable,
    set_forkserver_preload,
    set_start_method,
)
from typing import TYPE_CHECKING, Any

from . import _standard
from .connection import Pipe
from .context import get_context
from .queues import JoinableQueue, Queue, SimpleQueue

if TYPE_CHECKING:
    from . import managers, pool

__all__ = [
    "Array",
    "AuthenticationError",
    "Barrier",
    "BoundedSemaphore",
    "BufferTooShort",
    "Condition",
    "Event",
    "JoinableQueue",
    "Lock",
    "Manager",
    "Pipe",
    "Pool",
    "Process",
    "ProcessError",
    "Queue",
    "RLock",
    "RawArray",
    "RawValue",
    "Semaphore",
    "SimpleQueue",
    "TimeoutError",
    "Value",
    "active_children",
    "allow_connection_pickling",
    "cpu_count",
    "current_process",
    "freeze_support",
    "get_all_start_methods",
    "get_context",
    "get_logger",
    "get_start_method",
    "log_to_stderr",
    "parent_process",
    "reducer",
    "set_executable",
    "set_forkserver_preload",
    "set_start_method",
]


def Manager() -> "managers.SyncManager":
    """Start a manager, whose queues are brokerd's."""
    return get_context().Manager()


def Pool(
    processes: int | None = None,
    initializer: Callable[..., object] | None = None,
    initargs: Iterable[Any] = (),
    maxtasksperchild: int | None = None,
) -> "pool.Pool":
    """Start a pool of worker processes."""
    return get_context().Pool(processes, initializer, initargs, maxtasksperchild)


_standard.alias_other_submodules()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _standard.submodules():
            return importlib.import_module(f".{name}", __name__)
        return _standard.names_of(multiprocessing)(name)
