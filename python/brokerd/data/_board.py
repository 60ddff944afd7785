"""Where a worker shows what it is doing, so that a crash or a hang can be put down to a sample."""

import enum
from time import monotonic_ns
from typing import NamedTuple

from ._fetch import Watcher
from ._words import SharedWords

_WANTED_RUN, _PHASE, _RUN, _POSITION, _STEP, _IS_UNSAVED, _SINCE = range(7)

NO_RUN = -1


class Phase(enum.IntEnum):
    STARTING = 0
    INITIALIZING = 1
    IDLE = 2
    LOADING = 3
    SENDING = 4


class Abandoned(BaseException):
    """The trainer has left the epoch that a task belongs to."""


class Reading(NamedTuple):
    phase: int
    run: int
    position: int
    step: int
    is_unsaved: int
    since: int

    def position_in(self, run: int) -> int | None:
        """The batch that the worker has in hand, if it is one of that run's."""
        return self.position if self.phase >= Phase.LOADING and self.run == run else None

    def is_stuck(self, seconds: float) -> bool:
        """Whether one call of the user's code has lasted this long."""
        is_in_call = self.phase in (Phase.INITIALIZING, Phase.LOADING)
        return is_in_call and monotonic_ns() - self.since > seconds * 1e9


class Board(Watcher):
    """The trainer calls `want` and `read`, and the worker the rest."""

    def __init__(self, finishes_tasks: bool) -> None:
        """With `finishes_tasks`, a task of an epoch that has been left is loaded, but not sent."""
        self._finishes_tasks = finishes_tasks
        self._shared = SharedWords(_SINCE + 1)

    def want(self, run: int) -> None:
        self._shared.words[_WANTED_RUN] = run

    def read(self) -> Reading:
        # The time is written first and read last, so no step looks older than it is.
        return Reading(*self._shared.words[_PHASE:])

    def begin_task(self, run: int, position: int, step: int) -> None:
        words = self._shared.words
        words[_RUN], words[_POSITION] = run, position
        self.begin_step(step)
        self.enter(Phase.LOADING)

    def begin_step(self, step: int) -> None:
        words = self._shared.words
        words[_SINCE] = monotonic_ns()
        words[_STEP] = step
        if words[_RUN] != words[_WANTED_RUN] and self._must_stop():
            raise Abandoned

    def _must_stop(self) -> bool:
        words = self._shared.words
        is_sending = words[_PHASE] == Phase.SENDING
        return not self._finishes_tasks or is_sending or words[_WANTED_RUN] == NO_RUN

    def show_unsaved(self, is_unsaved: bool) -> None:
        self._shared.words[_IS_UNSAVED] = is_unsaved

    def enter(self, phase: Phase) -> None:
        words = self._shared.words
        words[_SINCE] = monotonic_ns()
        words[_PHASE] = phase
