"""The shared memory in which a pipe hands a short message to a reader that is already waiting."""

import itertools
import os
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from .. import _native


class Slots:
    """Slots for many pipes. None is used twice, as any process may still have its pipe."""

    def __init__(self, duplicate: Any = None) -> None:
        self.mapping = _native.HandoffSlots(duplicate and duplicate.detach())
        self.unused = itertools.count(0, 2)

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (reduction.DupFd(self.mapping.fileno()),)


# The newest slots, for as long as a pipe uses them, and the process that gives them out.
_newest: tuple[Callable[[], Slots | None], int] = (lambda: None, 0)


def reserve_pair() -> tuple[Slots, int]:
    """Some slots, and the first of two in them that are the caller's."""
    global _newest
    reference, owner = _newest
    slots = reference() if owner == os.getpid() else None
    if slots is None or (first := next(slots.unused)) >= len(slots.mapping):
        slots = Slots()
        first = next(slots.unused)
        _newest = weakref.ref(slots), os.getpid()
    return slots, first
