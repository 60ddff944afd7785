"""Waits in a program that gevent has patched, where blocking would stop all other greenlets.

It is imported only in such a program.
"""

import gc
import os
import weakref
from typing import Any

import gevent
import gevent.event
import gevent.monkey

from ._native import Client, Notifier

_READABLE = 1


class Driver:
    """Wakes the greenlets of one hub that wait on one client."""

    def __init__(self, hub: Any, client: Client) -> None:
        self.client = client
        self.notifier = Notifier()
        self.is_inherited = False
        self._sleepers: dict[int, Any] = {}
        self._watchers = [
            hub.loop.io(source.fileno(), _READABLE) for source in (client, self.notifier)
        ]

    def sleep(self, key: int, timeout: float | None) -> None:
        """Let other greenlets run until the operation `key` has news."""
        if not self._sleepers:
            for watcher in self._watchers:
                watcher.start(self._wake)
        woken = self._sleepers[key] = gevent.event.Event()
        try:
            woken.wait(timeout)
            if self.is_inherited:
                # It had news before the fork, or its time is up.
                gevent.event.Event().wait()
        finally:
            del self._sleepers[key]
            if not self._sleepers:
                self.stop()

    def _wake(self) -> None:
        for key in self.notifier.drain(self.client):
            if (woken := self._sleepers.get(key)) is not None:
                woken.set()

    def stop(self) -> None:
        for watcher in self._watchers:
            watcher.stop()

    def is_finished(self) -> bool:
        return not self._sleepers and not self.client.is_connected()


_drivers: weakref.WeakKeyDictionary[Any, dict[int, Driver]] = weakref.WeakKeyDictionary()


def can_switch() -> bool:
    """False without patches, and in the hub itself, which has nothing to switch to."""
    return bool(gevent.monkey.is_anything_patched()) and gevent.getcurrent() is not gevent.get_hub()


def driver_for(client: Client) -> Driver:
    hub, descriptor = gevent.get_hub(), client.fileno()
    drivers = _drivers.setdefault(hub, {})
    if descriptor not in drivers:
        for finished in [other for other, driver in drivers.items() if driver.is_finished()]:
            del drivers[finished]
        drivers[descriptor] = Driver(hub, client)
    return drivers[descriptor]


def let_others_run() -> None:
    # A sleep of 0 would not poll for I/O.
    gevent.sleep(0.01)


def leave_parents_greenlets() -> None:
    """In a forked worker. They would all go on there, such as a server's, whenever it waits."""
    if not can_switch():
        return
    # A new hub would break the queues, events and sockets that the worker has inherited. So this
    # one stays, without anything that would wake them. It has no list of its watchers.
    gevent.reinit()
    loop = gevent.get_hub().loop
    fork = type(loop.fork())
    watcher = fork.__mro__[-2]
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    for it in gc.get_objects():
        if issubclass(type(it), watcher) and type(it) is not fork and it.loop is loop:
            it.stop()
    if was_frozen:
        gc.freeze()
    for callback in list(loop._callbacks):
        callback.stop()


def _leave_parents_waits() -> None:
    """Like its threads, the parent's waiting greenlets never go on in a child."""
    for drivers in _drivers.values():
        for driver in drivers.values():
            driver.is_inherited = True
            driver.stop()
    _drivers.clear()


os.register_at_fork(after_in_child=_leave_parents_waits)
