"""The object store, for asyncio."""

import contextlib
from collections.abc import Iterable
from typing import TypeVar, overload

from .. import _connection, _native, _objects, _opening
from .._driver import LATER, finish
from .._native import Ref, Task

T = TypeVar("T")


async def put(
    value: T, *, name: str | None = None, replace: bool = False, timeout: float | None = None
) -> Ref[T]:
    """Like `brokerd.put`."""
    client, timeout = _opening.within(timeout, "full", _connection.client)
    ref = await finish(_native.store(client, value, LATER, timeout))
    return _objects.named(ref, client, name, replace, timeout)


@overload
async def get(ref_or_refs: Ref[T], timeout: float | None = None) -> T: ...
@overload
async def get(ref_or_refs: Iterable[Ref[T]], timeout: float | None = None) -> list[T]: ...
async def get(ref_or_refs: Ref[T] | Iterable[Ref[T]], timeout: float | None = None) -> T | list[T]:
    """Like `brokerd.get`."""
    if isinstance(ref_or_refs, Ref):
        return (await get([ref_or_refs], timeout))[0]
    refs = _objects.as_list("get", ref_or_refs)
    if not refs:
        return []
    with _waiting() as task:
        return await finish(_native.fetch(refs, LATER, timeout, task))


async def wait(
    refs: Iterable[Ref[T]], num_returns: int = 1, timeout: float | None = None
) -> tuple[list[Ref[T]], list[Ref[T]]]:
    """Like `brokerd.wait`."""
    listed = _objects.as_list("wait", refs)
    count = _objects.check_count(num_returns, listed)
    if count == 0:
        return [], listed
    with _waiting() as task:
        ready = await finish(_native.find_ready(listed, count, LATER, timeout, task))
    return _objects.divide(listed, ready[:count])


def _waiting() -> contextlib.AbstractContextManager[Task | None]:
    return (_objects.while_waiting or contextlib.nullcontext)()
