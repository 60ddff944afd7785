"""A budget that processes share, and that gets back whatever a dead process had taken.

It keeps no count of its own. A *charge* is a stored value that holds the budget's *meter* once for
each unit, so the daemon's count of the meter's holds is what is in use. A charge ends when nothing
holds it any more, be it by a get, the end of a queue or a `kill -9`.
"""

import contextlib
import math
import queue
import random
import time
from typing import Any

from . import _native, _packing
from ._errors import ShutDown
from ._native import Client, Ref
from ._queue import Queue

# Nobody announces a charge that has ended with its process or queue, so a waiter looks this often.
_POLL_SECONDS = 0.1

# Two who have charged for the same room both back off, for up to this long.
_BACK_OFF_SECONDS = 0.002


class _Holds:
    """Pickles as nothing, but makes the stored value hold `meter` `count` times."""

    def __init__(self, meter: Ref[None], count: int) -> None:
        self._meter, self._count = meter, count

    def __reduce__(self) -> tuple[Any, ...]:
        _packing.current.get().contained.extend([self._meter] * self._count)
        return tuple, ()


class Budget:
    """Store it exactly once, and send that reference around: each copy holds the meter too."""

    def __init__(self, units: int) -> None:
        self.units = units
        self._wake_ups: Queue[bytes] = Queue(1, when_full="drop_oldest")
        self._meter: Ref[None] = self.store(None)

    def client(self) -> Client:
        """The connection to its daemon."""
        return self._wake_ups._handle().client

    def store(self, value: object, timeout: float | None = None) -> Ref[Any]:
        return _native.store(self.client(), value, True, timeout)

    def charge(self, units: int, timeout: float | None) -> Ref[Any]:
        """Raises `queue.Full` if there is no room in time, and `ShutDown` once it is closed."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            if self._in_use() + units <= self.units:
                charge = self._try_to_charge(units, None if timeout is None else left)
                if charge is not None:
                    return charge
                time.sleep(random.SystemRandom().uniform(0, _BACK_OFF_SECONDS))
                continue
            with contextlib.suppress(queue.Empty):
                self._wake_ups.get(timeout=min(left, _POLL_SECONDS))
            if left == 0:
                raise queue.Full("the manager's capacity is in use")

    def _try_to_charge(self, units: int, timeout: float | None) -> Ref[Any] | None:
        # Whoever charges later sees this charge, so two can never both get the same room.
        charge = self.store(_Holds(self._meter, units), timeout)
        try:
            if self._in_use() > self.units:
                return None
            # There may be room for the next waiter too.
            with contextlib.suppress(queue.Full):
                self._wake_ups.put_nowait(b"")
            return charge
        finally:
            # A traceback keeps this frame, which must not keep the charge.
            del charge

    def _in_use(self) -> int:
        info = self._meter.info()
        # The one other hold is that of the stored budget.
        return int(info["holds"] - info["clients"] - 1)

    def wake(self) -> None:
        """Tell a waiter that a charge has ended."""
        with contextlib.suppress(queue.Full, ShutDown):
            self._wake_ups.put_nowait(b"")

    def close(self) -> None:
        self._wake_ups.shutdown(immediate=True)
