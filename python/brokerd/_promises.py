"""The promises that this process has made, so that its exit need not wait for them."""

import contextlib
import os
import weakref
from typing import Any

from ._errors import BrokerError, ProducerLost
from ._native import Promise

# The extension adds each new one.
made: weakref.WeakSet[Promise[Any]] = weakref.WeakSet()


def break_all() -> None:
    """Fail those that are still open, as the end of the process would."""
    for promise in made.copy():
        made.discard(promise)
        with contextlib.suppress(BrokerError, ValueError):
            promise.fail(ProducerLost(f"process {os.getpid()} ended without keeping its promise"))


os.register_at_fork(after_in_child=made.clear)
