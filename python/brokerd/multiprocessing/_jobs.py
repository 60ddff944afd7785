"""Sends the many calls of one `map` or `imap`, only so far ahead of the workers."""

import contextlib
import functools
import itertools
import math
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import _slices
from .._tasks.dispatcher import Call, Dispatcher, Piece
from .._tasks.runner import IN_PARTS
from ._results import Gatherer

# The calls that are under way take about this much, unless that is too few to keep workers busy.
_WINDOW_BYTES = 1 << 20
_MAX_WINDOW = 2048
_MIN_CALLS_PER_WORKER = 4

# Makes the iterator of a chunk's results, from the function and the chunk.
Mapper = Callable[[Any, list[Any]], Iterator[Any]]


class Job(Call):
    """It is itself pending until all is sent, so a pool that is closed meanwhile still runs it."""

    def __init__(
        self, dispatcher: Dispatcher, workers: int, function: Any, gatherer: Gatherer
    ) -> None:
        self._dispatcher, self._function, self._gatherer = dispatcher, function, gatherer
        self._min_window = _MIN_CALLS_PER_WORKER * workers
        self._lock = threading.RLock()
        self._sent = self._settled = 0
        self._is_sent = False
        # The sender sleeps on this until so many calls have been settled.
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake_at = -1

    def prepare_items(self, items: Iterable[Any]) -> Callable[[], None]:
        """Returns what sends a call for each item."""
        function, args, keywords = self._function, (), {}
        # Its function can then be sent just once.
        if type(self._function) is functools.partial and not _has_gaps(self._function):
            whole: Any = self._function
            function, args, keywords = whole.func, whole.args, whole.keywords
        route, submit = self._dispatcher.route(function, is_reused=True), self._dispatcher.submit

        def send() -> None:
            for position, item in enumerate(items):
                self._sent += 1
                if not self._pace(submit(Piece(self, position), route, (*args, item), keywords)):
                    return

        return self._prepared(send)

    def prepare_chunks(self, mapper: Mapper, items: Iterable[Any], size: int) -> Callable[[], None]:
        """Returns what sends a call for every `size` items."""
        dispatcher = self._dispatcher
        route = dispatcher.route(self._function, is_reused=True)

        def send_chunk(chunk: list[Any], whole: float) -> bool:
            piece = Piece(self, self._sent)
            self._sent += 1
            if (item := dispatcher.encode(piece, route, (mapper, chunk), {}, IN_PARTS)) is None:
                return self._pace(0)
            if (half := len(chunk) // 2) and dispatcher.should_halve(item, whole):
                self._sent -= 1
                return send_chunk(chunk[:half], item.size) and send_chunk(chunk[half:], item.size)
            return self._pace(dispatcher.send(piece, route, item))

        def send() -> None:
            rest = iter(items)
            while chunk := list(itertools.islice(rest, size)):
                if not send_chunk(chunk, math.inf):
                    return

        return self._prepared(send)

    def _prepared(self, send: Callable[[], None]) -> Callable[[], None]:
        self._dispatcher.hold(self)
        return functools.partial(self._run, send)

    def _run(self, send: Callable[[], None]) -> None:
        try:
            if not self._is_sent:
                send()
        except BaseException as error:
            self.settle(False, error)
            if not isinstance(error, Exception):
                raise
        else:
            self.settle(True, None)
        finally:
            self._dispatcher.forget(self)

    def _pace(self, size: int) -> bool:
        """Wait if the window is full, until half of it is free. False if the pool has failed."""
        ahead = self._sent - self._settled
        if ahead >= self._min_window and (ahead >= _MAX_WINDOW or ahead * size >= _WINDOW_BYTES):
            with self._lock:
                self._wake_at = self._sent - ahead // 2
                must_wait = self._settled < self._wake_at
            if must_wait:
                _slices.get(self._alarm)
        return not self._is_sent

    def settle(self, is_success: bool, value: Any) -> None:
        """No more will be sent. An exception, the iterable's or the pool's, is the last result."""
        with self._lock:
            if self._is_sent:
                return
            if not is_success:
                self._gatherer.add(sys.maxsize, False, value)
            self._is_sent = True
            self._end_if_done()

    def receive(self, position: int, is_success: bool, value: Any) -> None:
        with self._lock:
            self._gatherer.add(position, is_success, value)
            self._settled += 1
            if self._settled == self._wake_at:
                self._alarm.put(None)
            if self._is_sent:
                self._end_if_done()

    def _end_if_done(self) -> None:
        if self._settled == self._sent:
            gatherer, self._gatherer = self._gatherer, _Ended()
            gatherer.end()


def _has_gaps(function: "functools.partial[Any]") -> bool:
    """Since Python 3.14, the item may belong among its arguments, and not after them."""
    return sys.version_info >= (3, 14) and any(it is functools.Placeholder for it in function.args)


class _Ended(Gatherer):
    """Takes what a sender still had in hand when the pool failed."""

    def add(self, position: int, is_success: bool, value: Any) -> None:
        pass

    def end(self) -> None:
        pass


class Sender:
    """A thread that sends one job after the other."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="brokerd-sender", daemon=True)
        self._lock = threading.Lock()

    def add(self, send: Callable[[], None]) -> None:
        self._jobs.put(send)
        with self._lock:
            if self._thread.ident is None:
                self._thread.start()

    def finish(self) -> None:
        """The thread ends after the jobs that it has."""
        self._jobs.put(None)

    def _work(self) -> None:
        while (send := self._jobs.get()) is not None:
            # What an iterable raises is among the job's results.
            with contextlib.suppress(BaseException):
                send()
            del send
