"""The object store: values that any process reads in place, by reference or by name."""

import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from . import _connection, _native, _opening, _packing, _private
from ._connection import Origin
from ._native import Client, Ref, Task

if TYPE_CHECKING:
    from ._tasks.streams import RefStream

T = TypeVar("T")

# In a worker: lets it run another task while one waits, and tells which one that is.
while_waiting: Callable[[], AbstractContextManager[Task | None]] | None = None

# Equal origins are one object, which a pickle of many references then has only once.
_origins: dict[Origin, Origin] = {}


def put(
    value: T, *, name: str | None = None, replace: bool = False, timeout: float | None = None
) -> Ref[T]:
    """Store a copy of `value`, which lives for as long as a reference to it does.

    With a `name` it stays until `delete(name)`, and other programs find it with `lookup(name)`.
    If the arena has no room for `timeout` seconds, this raises `queue.Full`.
    """
    client, timeout = _opening.within(timeout, "full", _connection.client)
    return named(_native.store(client, value, True, timeout), client, name, replace, timeout)


def named(
    ref: Ref[T], client: Client, name: str | None, replace: bool, timeout: float | None
) -> Ref[T]:
    if name is not None:
        _private.warn_of_name(client, "object", name)
        _opening.within(timeout, "outcome_unknown", lambda: ref.set_name(name, replace=replace))
    return ref


def lookup(name: str) -> Ref[Any]:
    """The reference to a named object. Raises `NotFound` if there is none."""
    return _native.ref_by_name(_connection.client(), name)


def delete(name: str) -> None:
    """Free an object's name. The object lives on while there are references to it."""
    _native.delete_name(_connection.client(), name)


@overload
def get(ref_or_refs: Ref[T], timeout: float | None = None) -> T: ...
@overload
def get(ref_or_refs: Iterable[Ref[T]], timeout: float | None = None) -> list[T]: ...
def get(ref_or_refs: Ref[T] | Iterable[Ref[T]], timeout: float | None = None) -> T | list[T]:
    """Wait for a value, or a list of them. Arrays are read-only views of the stored bytes.

    Raises a failed task's exception, or `TimeoutError` after `timeout` seconds.
    """
    if isinstance(ref_or_refs, Ref):
        return _fetch([ref_or_refs], timeout)[0]
    refs = as_list("get", ref_or_refs)
    return _fetch(refs, timeout) if refs else []


def _fetch(refs: list[Ref[T]], timeout: float | None) -> list[T]:
    # A look ahead would add to a timeout the time that the daemon takes to answer.
    if while_waiting is None or (
        timeout is None and len(_native.find_ready(refs, 0, False, None)) == len(refs)
    ):
        return _native.fetch(refs, True, timeout)
    with while_waiting() as task:
        return _native.fetch(refs, True, timeout, task)


def wait(
    refs: Iterable[Ref[T]], num_returns: int = 1, timeout: float | None = None
) -> tuple[list[Ref[T]], list[Ref[T]]]:
    """Wait until `num_returns` of `refs` have a value or have failed, or `timeout` has passed.

    Returns at most that many that are ready, and all the others, each in their given order.
    """
    listed = as_list("wait", refs)
    count = check_count(num_returns, listed)
    if count == 0:
        return [], listed
    if while_waiting is None or timeout == 0:
        ready = _native.find_ready(listed, count, True, timeout)
    elif timeout or len(ready := _native.find_ready(listed, count, False, None)) < count:
        with while_waiting() as task:
            ready = _native.find_ready(listed, count, True, timeout, task)
    return divide(listed, ready[:count])


def cancel(ref: "Ref[Any] | RefStream[Any]", *, force: bool = False) -> bool:
    """Cancel the task that owes `ref`, so that `get` raises `Cancelled`. False if none does.

    With `force`, the process that runs it is killed.
    """
    if hasattr(type(ref), "completed"):
        ref = cast("RefStream[Any]", ref).completed()
    if not isinstance(ref, Ref):
        raise TypeError(f"cancel() takes a Ref, not {type(ref).__name__}")
    return ref.cancel(force=force)


def as_list(caller: str, refs: Iterable[Ref[T]]) -> list[Ref[T]]:
    if isinstance(refs, str | bytes) or not isinstance(refs, Iterable):
        wanted = "a Ref or a list of them" if caller == "get" else "a list of Refs"
        raise TypeError(f"{caller}() takes {wanted}, not {type(refs).__name__}")
    return list(refs)


def check_count(num_returns: int, refs: list[Ref[T]]) -> int:
    count = operator.index(num_returns)
    if count < 0 or (refs and count > len(refs)):
        raise ValueError(
            f"num_returns must be from 0 to the {len(refs)} references given, not {count}"
        )
    return min(count, len(refs))


def divide(refs: list[Ref[T]], positions: list[int]) -> tuple[list[Ref[T]], list[Ref[T]]]:
    """Those at `positions`, which ascend, and the others."""
    others: list[Ref[T]] = []
    start = 0
    for position in positions:
        others += refs[start:position]
        start = position + 1
    return [refs[position] for position in positions], others + refs[start:]


def reduce(ref: Ref[Any], client: Client) -> tuple[Any, ...]:
    """Called by the extension to pickle a reference."""
    _packing.contain(ref)
    origin = client.origin
    return restore, (_origins.setdefault(origin, origin), ref.handle)


def restore(origin: Origin, handle: int) -> Ref[Any]:
    return _native.ref_by_handle(_connection.client_at(origin), handle)
