"""The worker of a process pool: takes calls, and puts their outcomes on a queue."""

import contextlib
import enum
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _failures, _native
from .._errors import Disconnected, ShutDown
from .._native import Encoded, Task
from .._queue import Queue
from .._supervisor import report_ready
from . import script
from .changes import ATOMS

# A call is the tuple of its number, these flags, its function, its arguments and its keywords.
# The function is `None` if it is the task's code. They are plain integers, which pickle quickest.
#
# It has needed `script.ByValue`, so its result may too.
BY_VALUE = 1
# The first argument makes an iterator of the function and the other arguments. Its items are sent
# as they come, and arrive as a list.
IN_PARTS = 2
# The caller waits on the queue of replies.
AWAITED = 4

# An outcome is the tuple of one of these kinds, the number of a call or a worker, and a value.
RESULT, PART, LAST_PART, ERROR, UNSENDABLE, FAILED, JOINED, RETIRED, ENDED, LOOK = range(10)
Outcome = tuple[int, int, Any]

# Has the call's number, for when the outcome cannot be unpickled.
NUMBER_HEADER = "call"

# Parts of about this size stay in the processor's cache, and keep little else in the arena.
_PART_BYTES = 1 << 20

_MAX_FUNCTIONS = 256


class Deaths(enum.Enum):
    """What the death of a worker does."""

    BREAK_THE_POOL = enum.auto()
    ARE_RETRIED = enum.auto()

    def is_fatal(self, error: BaseException) -> bool:
        """Whether this failure to unpickle breaks the pool, as it does the standard executor."""
        is_corrupt = isinstance(error, pickle.UnpicklingError) or not isinstance(error, Exception)
        return is_corrupt and self is Deaths.BREAK_THE_POOL


class Setup(NamedTuple):
    """What each worker starts with."""

    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    max_tasks: int | None
    deaths: Deaths
    # Given the exception of an initializer, in place of its being printed.
    on_failure: Callable[[BaseException], object] | None = None


@dataclass
class Station:
    """Where a pool's workers meet it."""

    pool: str
    outcomes: Queue[Outcome]
    replies: Queue[Outcome]
    # Lists that take more than this are sent in pieces.
    max_bytes: int


def work(station: Station, number: int, setup: Setup) -> None:
    """The whole life of a worker."""
    try:
        if setup.initializer is not None:
            script.initialize(setup.initializer, setup.initargs)
    except BaseException as error:
        if setup.on_failure is None:
            raise
        setup.on_failure(error)
        return
    with contextlib.suppress(Disconnected, ShutDown):
        _Runner(station, setup.deaths).run(number, setup.max_tasks)


class _Runner:
    def __init__(self, station: Station, deaths: Deaths) -> None:
        self._station, self._deaths = station, deaths
        self._client = station.outcomes._handle().client
        self._by_code: dict[int | None, Callable[..., Any]] = {}
        self._last_copied: int | None = None

    def run(self, number: int, max_tasks: int | None) -> None:
        outcomes = self._station.outcomes
        # It ends when the daemon has seen this process end, and has dealt with its task. A promise
        # would wait for memory, behind the very calls that wait for this worker.
        life: Queue[None] = Queue._around(self._client.queue(None, {}), None)
        self._living = life.producer()
        outcomes.put((JOINED, number, life))
        worker = _native.Worker(self._client, [], self._station.pool, 1, None)
        report_ready()
        for _ in itertools.count() if max_tasks is None else range(max_tasks):
            if not self._answer(worker.next_task(None)):
                return
        del worker
        outcomes.put((RETIRED, number, None))

    def _answer(self, task: Task) -> bool:
        """False if the worker is to end."""
        try:
            call = task.take_arguments(True)
        except BaseException as error:
            if self._deaths.is_fatal(error):
                raise
            # The call's number is unreadable too, so its task stands for it.
            task.fail(error)
            self._station.outcomes.put((FAILED, task.handle, None))
            return True
        if call is not None:
            self._run(task, *call)
        task.finish((b"",))
        return call is not None

    def _run(
        self, task: Task, number: int, flags: int, function: Any, args: Any, kwargs: Any
    ) -> None:
        out = self._station.replies if flags & AWAITED else self._station.outcomes
        try:
            if function is None:
                function = self._by_code.get(task.code) or self._load(task.code, flags)
            if flags & IN_PARTS:
                self._send_parts(out, number, flags, args[0](function, *args[1:]))
            elif type(value := function(*args, **kwargs)) in ATOMS:
                out.put((RESULT, number, value))
            else:
                self._send(out, number, self._encode(RESULT, number, value, flags))
        except _Unsendable as error:
            out.put((UNSENDABLE, number, error.args))
        except BaseException as error:
            try:
                out.put((ERROR, number, _failures.describe(error)))
            except Exception as cause:
                out.put((ERROR, number, _failures.describe(cause.with_traceback(None))))

    def _load(self, code: int | None, flags: int) -> Callable[..., Any]:
        assert code is not None
        if len(self._by_code) >= _MAX_FUNCTIONS:
            self._by_code.clear()
        # Only one that came by value is kept, since the arrays among its globals stay in the arena.
        if flags & BY_VALUE:
            self._by_code.pop(self._last_copied, None)
            self._last_copied = code
        [self._by_code[code]] = _native.fetch(
            [_native.ref_by_handle(self._client, code)], True, None
        )
        return self._by_code[code]

    def _send_parts(self, out: Queue[Any], number: int, flags: int, values: Iterator[Any]) -> None:
        """Each part says where it starts, since a call that is retried begins again."""
        start, count = 0, 1
        while len(part := list(itertools.islice(values, count))) == count:
            size = self._send_part(out, number, flags, PART, start, part)
            start, count = start + count, max(1, count * _PART_BYTES // size)
            del part
        self._send_part(out, number, flags, LAST_PART, start, part)

    def _send_part(
        self, out: Queue[Any], number: int, flags: int, kind: int, start: int, part: list[Any]
    ) -> int:
        item = self._encode(kind, number, (start, part), flags)
        if item.size > self._station.max_bytes and (half := len(part) // 2):
            self._send_part(out, number, flags, PART, start, part[:half])
            self._send_part(out, number, flags, kind, start + half, part[half:])
        else:
            self._send(out, number, item)
        return item.size

    def _encode(self, kind: int, number: int, value: Any, flags: int) -> Encoded:
        try:
            try:
                return Encoded((kind, number, value))
            except Exception:
                if not flags & BY_VALUE:
                    raise
            return Encoded(script.ByValue((kind, number, value), self._script))
        except BaseException as error:
            shown = repr(value if kind == RESULT else value[1])
            raise _Unsendable(_failures.describe(error), shown) from None

    def _send(self, out: Queue[Any], number: int, item: Encoded) -> None:
        out.put(item, headers={NUMBER_HEADER: str(number)})

    @functools.cached_property
    def _script(self) -> script.Script:
        """The program has a name for whatever this process has one for."""
        return script.Script("fork")


class _Unsendable(Exception):
    """Has the failure to pickle a result, and the result's `repr`."""


def each(function: Callable[..., Any], items: list[Any]) -> Iterator[Any]:
    """Unlike `map`, this does not take the function's `StopIteration` for the end."""
    return (function(item) for item in items)


def each_unpacked(function: Callable[..., Any], items: list[Any]) -> Iterator[Any]:
    return (function(*item) for item in items)
