"""The places of a running batch, which calls leave and take between its steps."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from .._errors import BrokerError
from .._native import Call
from .failures import fail
from .models import ANNOUNCE_STREAM, StreamBegins

if TYPE_CHECKING:
    from .jobs import Jobs

current_places: ContextVar[Places] = ContextVar("brokerd_places")


def admit() -> dict[int, Any]:
    """In a generator of batches: take the requests that wait now into the batch's free places.

    It returns them by their indices, and never waits for one. A place is free once its call has
    ended or been cancelled. Its index then stands for the new call, in what the generator yields
    and in `current_calls()`.
    """
    places = current_places.get(None)
    if places is None or not places.is_stepped_here():
        raise RuntimeError(
            "admit() works only in a generator that is served with a batch_size; call it there, "
            "and not in another thread or task"
        )
    return places.admit()


class Idle(BaseException):
    """Ends a generator that polls for requests with an empty batch, while other work waits."""


class Places:
    def __init__(self, jobs: Jobs, calls: list[Call], size: int) -> None:
        self._jobs, self._size = jobs, size
        # The job's own list, of the calls that still have their place.
        self.held = calls
        # By index. A call that has left stays here until another takes its place.
        self.calls: list[Call] = []
        self.vacant: set[int] = set()
        # Those that have responses to send, and no room for them.
        self.behind: list[Call] = []
        # The thread or task that runs the generator, while there is one.
        self.runner: object = None

    def is_stepped_here(self) -> bool:
        return self.runner is not None and self.runner == self._jobs.runner()

    def place(self, calls: list[Call]) -> dict[int, Any]:
        """Give new calls the first free places. One whose request cannot be read fails instead."""
        requests, vacant = {}, sorted(self.vacant, reverse=True)
        for call in calls:
            try:
                request = call._take_request()
            except Exception as error:
                fail(call, error)
                self._release(call)
                continue
            index = vacant.pop() if vacant else len(self.calls)
            self.vacant.discard(index)
            self.calls[index : index + 1] = [call]
            requests[index] = request
        return requests

    def announce(self, call: Call) -> None:
        """Tell the gateway that a call's responses are a stream."""
        if ANNOUNCE_STREAM in call.headers and not call._has_ended:
            try:
                call._send(StreamBegins, False, True)
            except BrokerError as error:
                fail(call, error)
            if call._is_behind:
                self.behind.append(call)

    def admit(self) -> dict[int, Any]:
        jobs = self._jobs
        if not self.held and (jobs.is_draining or jobs.is_stopping or jobs.native.has_resumable()):
            raise Idle
        for index, call in enumerate(self.calls):
            if index not in self.vacant and (call._has_ended or call.cancelled):
                self.vacant.add(index)
                self._release(call)
        new = jobs.native.admit(self._size - len(self.held))
        for call in new:
            jobs.join(self.held, call)
        requests = self.place(new)
        for index in requests:
            self.announce(self.calls[index])
        return requests

    def _release(self, call: Call) -> None:
        """Let go of a call that has ended or been cancelled, without waiting for its caller."""
        if call in self.behind:
            self.behind.remove(call)
            if not call.cancelled:
                return self._jobs.hand_on(self.held, call)
        # Only its end is left to send, which needs no room.
        with contextlib.suppress(BrokerError):
            call._flush(True)
        call._close()
        self._jobs.leave(self.held, call)
