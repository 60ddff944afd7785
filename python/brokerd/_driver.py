"""Awaits the extension's operations in the running loop."""

import asyncio
import weakref
from typing import Any, TypeVar, cast

from ._native import Client, Later, Notifier, Pending

T = TypeVar("T")

# Passed as `block`, this makes an operation return a `Pending` for `finish`.
LATER: Any = Later()


class _Driver:
    """Wakes the tasks of one loop that wait on one client. It must not keep the loop alive."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.notifier = Notifier()
        self._sleepers: dict[int, asyncio.Future[None]] = {}
        self._is_listening = False

    async def news(self, key: int) -> None:
        loop = asyncio.get_running_loop()
        if not self._is_listening:
            loop.add_reader(self.client.fileno(), self._wake)
            loop.add_reader(self.notifier.fileno(), self._wake)
            self._is_listening = True
        sleeper = self._sleepers[key] = loop.create_future()
        try:
            await sleeper
        finally:
            del self._sleepers[key]

    def _wake(self) -> None:
        woken = self.notifier.drain(self.client)
        if not self._sleepers:
            # The socket of a daemon that has gone stays readable.
            loop = asyncio.get_running_loop()
            loop.remove_reader(self.client.fileno())
            loop.remove_reader(self.notifier.fileno())
            self._is_listening = False
        for key in woken:
            if (sleeper := self._sleepers.get(key)) is not None and not sleeper.done():
                sleeper.set_result(None)


_drivers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Client, _Driver]] = (
    weakref.WeakKeyDictionary()
)


def driver_for(client: Client) -> _Driver:
    drivers = _drivers.setdefault(asyncio.get_running_loop(), {})
    if client not in drivers:
        # One that still listens is kept by the loop until it has told its tasks.
        for ended in [other for other in drivers if not other.is_connected()]:
            del drivers[ended]
        drivers[client] = _Driver(client)
    return drivers[client]


async def finish(operation: T) -> T:
    """The result of an operation that was started with `LATER`, typed as its blocking form."""
    pending = cast(Pending, operation)
    try:
        driver = driver_for(pending.client)
        while (result := pending.poll(driver.notifier)) is None:
            await driver.news(pending.key)
        return cast(T, result[0])
    finally:
        pending.cancel()
