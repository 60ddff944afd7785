"""The gateway's connection to the daemon, which is made anew after the daemon has been replaced.

The daemon may be stopped at any moment, so nothing here blocks the event loop on it.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, Unpack

from grpc import StatusCode

from .. import _native
from .._calls.caller import CallOptions
from .._calls.models import Signature, declared
from .._driver import LATER, finish
from .._errors import Disconnected, Invalid, NotFound
from .failures import Failure, quoted

T = TypeVar("T")

# Services have no versions, and Triton's clients expect a model to have one.
VERSION = "1"

# Seconds between looks at a model that is loading.
_LOADING_INTERVAL = 0.1


class Daemon:
    def __init__(self, socket: str | None, namespace: str | None) -> None:
        self._address = socket, namespace
        self._client = self._connect()
        self._reconnecting: Future[_native.Client] | None = None

    async def ping(self) -> None:
        # Any answer will do.
        await self._find("gateway")

    async def is_member(self, uid: int, groups: list[int]) -> bool:
        return await self._ask(lambda client: client._is_member_later(uid, groups))

    async def signature(self, name: str, version: str, *, waits: bool = False) -> Signature:
        """The tensors of a model that is ready, or gets so while this `waits` for it to load."""
        info = await self._find(name)
        # Its request cannot queue in the daemon, because the tensors to check are not known yet.
        while waits and info is not None and info["loading"] and not info["handlers"]:
            await asyncio.sleep(_LOADING_INTERVAL)
            info = await self._find(name)
        if info is None:
            text = f"unknown model {quoted(name)}: no service has that name"
            raise Failure(StatusCode.NOT_FOUND, text)
        if version not in ("", VERSION):
            text = f"unknown model version {quoted(version)}: {name!r} has only version {VERSION}"
            raise Failure(StatusCode.NOT_FOUND, text)
        if not info["handlers"]:
            state = "is still loading" if info["loading"] else "has no handler at present"
            raise Failure(StatusCode.UNAVAILABLE, f"the model {name!r} {state}")
        return declared(info.get("about", ""))

    async def send(
        self, name: str, request: object, **options: Unpack[CallOptions]
    ) -> _native.Stream[object]:
        """Unlike `aio.stream`, this returns only once the request has its place in the backlog."""
        return await finish(_native.Service(self._client, name, **options).stream(request, LATER))

    async def _find(self, name: str) -> dict[str, Any] | None:
        try:
            return await self._ask(lambda client: _native.Service(client, name)._info_later())
        except (NotFound, Invalid):
            return None

    async def _ask(self, question: Callable[[_native.Client], T]) -> T:
        client = self._client
        try:
            return await finish(question(client))
        except Disconnected:
            if self._client is client:
                self._client = await asyncio.wrap_future(self._reconnect())
            return await finish(question(self._client))

    def _reconnect(self) -> Future[_native.Client]:
        """All who wait share one attempt, whose thread does not hold up the gateway's exit."""

        def connect(attempt: Future[_native.Client]) -> None:
            try:
                attempt.set_result(self._connect())
            except Exception as error:
                attempt.set_exception(error)

        if self._reconnecting is None or self._reconnecting.done():
            self._reconnecting = Future()
            # From now on a waiter that is cancelled cannot cancel it for the others.
            self._reconnecting.set_running_or_notify_cancel()
            threading.Thread(target=connect, args=[self._reconnecting], daemon=True).start()
        return self._reconnecting

    def _connect(self) -> _native.Client:
        # This never starts a private daemon, where no handler would be found.
        return _native.Client(*self._address, "gateway")
