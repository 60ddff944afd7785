"""A pool of processes that run calls, under `Executor`, `Pool` and the joblib backend.

Calls are tasks, so the daemon knows exactly which have begun, and retries those whose worker dies.
Outcomes come back on a queue, and so belong to the caller. One thread collects them.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

from .. import _failures, _native, _slices
from .._errors import BrokerError, ShutDown, TaskError, WorkerLost
from .._native import Encoded, Function, Ref
from .._queue import Queue
from .._supervisor import Supervisor
from . import runner
from .callbacks import Callbacks
from .changes import ATOMS
from .runner import AWAITED, BY_VALUE, Deaths, Outcome, Setup
from .script import ByValue, Completed, Pickler, Script

# How often a call is started if deaths are retried.
MAX_ATTEMPTS = 3

_MAX_ROUTES = 256
_REFS_AT_ONCE = 4096

# A list of arguments or results is split if it would take more of the arena than this.
_MAX_SHARE = 1 / 16


class Call:
    """Is told once of a call's end, by any thread. It must not wait."""

    number = -1
    # While the call is pending: its task, and what has arrived of a result that comes in parts.
    ref: Ref[Any] | None = None
    parts: list[Any] | None = None

    def settle(self, is_success: bool, value: Any) -> None:
        raise NotImplementedError


class _Whole(Protocol):
    def receive(self, position: int, is_success: bool, value: Any, /) -> None: ...


class Piece(Call):
    """One of the calls that a larger piece of work was cut into, which is told of its outcome."""

    def __init__(self, whole: _Whole, position: int) -> None:
        self._whole, self._position = whole, position

    def settle(self, is_success: bool, value: Any) -> None:
        self._whole.receive(self._position, is_success, value)


class Route(NamedTuple):
    """How the calls of one function are sent."""

    to: Function
    # `None` if it has been stored for the workers, and is not sent with each call.
    function: Callable[..., Any] | None
    flags: int


class Dispatcher:
    """`options` are for its `Supervisor`. Subclasses choose the exceptions."""

    def __init__(self, context: Any, setup: Setup, **options: bool) -> None:
        self._context, self._setup, self._owner = context, setup, os.getpid()
        self._is_daemonic = options.get("daemonic", True)
        self._outcomes: Queue[Outcome] = Queue()
        self._replies: Queue[Outcome] = Queue()
        self.client = self._outcomes._handle().client
        self.max_bytes = int(self.client.status()["arena"]["budget_bytes"] * _MAX_SHARE)
        self._name = f"calls-{self._owner}-{os.urandom(4).hex()}"
        # A member without slots, so that tasks wait while workers start or are replaced.
        self._anchor: object = _native.Worker(self.client, [], self._name, 0, None)
        self._inline = self._function(None)
        self._routes: dict[object, Route] = {}
        self._numbers = itertools.count()
        # Held by the one thread that waits for a reply.
        self._awaiting = threading.Lock()
        self._lock = threading.RLock()
        self._lives: dict[int, Queue[None]] = {}
        self._retired: set[int] = set()
        self._searches = 0
        self.supervisor = Supervisor(context, **options)
        self.callbacks = Callbacks(self._is_daemonic)
        self.pending: dict[int, Call] = {}
        self.collector: threading.Thread | None = None
        self.is_closed = False
        # Once it runs no more calls: why.
        self.failure: BaseException | None = None

    # What subclasses may change.

    pickler: Callable[..., Pickler] = Pickler

    def traceback(self, text: str) -> BaseException:
        """The cause of an exception that a worker has raised."""
        return _failures.RemoteTraceback(text)

    def unsendable(self, error: BaseException, shown: str) -> BaseException:
        """The exception for a result that could not be pickled."""
        return error

    def broken(self, cause: BaseException) -> BaseException:
        """The exception for the calls that are pending when the pool fails."""
        return cause

    # Starting and ending.

    def start(self, count: int) -> None:
        """Start the first workers. Forks come before the threads."""
        self._script = Script(self._context.get_start_method())
        try:
            for _ in range(count):
                self.grow()
        except BaseException as error:
            self.terminate(error)
            raise
        self.supervisor.watch(lambda number: self._tell(runner.ENDED, number))
        self.collector = threading.Thread(
            target=self._collect, name="brokerd-collector", daemon=self._is_daemonic
        )
        self.collector.start()

    def grow(self) -> None:
        self._start_worker(len(self.supervisor.children))

    def _start_worker(self, number: int) -> None:
        station = runner.Station(self._name, self._outcomes, self._replies, self.max_bytes)
        is_forked = self._context.get_start_method() == "fork"
        setup = self._setup if is_forked else Completed(self._setup, self._script)
        self.supervisor.start(number, None, runner.work, station, number, setup)

    def close(self) -> None:
        """The workers end once no call is pending."""
        if self._owner == os.getpid() and not self.is_closed:
            self.is_closed = True
            if self.collector is None:
                self._anchor = None
            else:
                self._tell(runner.LOOK)

    def terminate(self, cause: BaseException | None = None) -> None:
        """End the workers now, and fail the pending calls."""
        if self._owner != os.getpid():
            return
        with self._lock:
            is_first = self.failure is None
            if is_first:
                self.failure = self.broken(cause or Terminated("the pool was terminated"))
        if is_first:
            for child in self.supervisor.retire():
                child.process.terminate()
            self._anchor = None
            for number in list(self.pending):
                self._settle(number, False, self.failure)
            self._routes.clear()
            self._lives.clear()
            # That frees the memory for which a submission may be waiting.
            for queue in (self._outcomes, self._replies):
                with contextlib.suppress(BrokerError):
                    queue.shutdown(immediate=True)
        self.supervisor.stop()

    def join(self) -> None:
        collector = self.collector
        if collector and threading.current_thread() not in (collector, self.callbacks.thread):
            _slices.join(collector)
            # The exception of a pool that has failed may keep this object for long.
            self.collector = None

    # Sending.

    def route(self, function: Callable[..., Any], is_reused: bool = False) -> Route:
        """One that goes by value is sent with each call, or just once if the route `is_reused`."""
        script, kind = self._script, type(function)
        if not script.watch.is_unchanged():
            script.update()
            self._routes.clear()
        if kind is not FunctionType and not (
            kind is BuiltinFunctionType and type(function.__self__) is ModuleType  # type: ignore[attr-defined]
        ):
            return Route(self._inline, function, BY_VALUE if script.is_ahead else 0)
        if (route := self._routes.get(function)) is not None:
            return route
        if script.has(function):
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            route = self._routes[function] = self._store(function, 0)
        elif is_reused:
            # Otherwise each call fails with this exception.
            with contextlib.suppress(Exception):
                route = self._store(function, BY_VALUE)
        return route or Route(self._inline, function, BY_VALUE)

    def _store(self, function: Callable[..., Any], flags: int) -> Route:
        code = _native.store(self.client, ByValue(function, self._script, shares=False), True, None)
        return Route(self._function(code), None, flags)

    def _function(self, code: Ref[Any] | None) -> Function:
        attempts = MAX_ATTEMPTS if self._setup.deaths is Deaths.ARE_RETRIED else 1
        return Function(self.client, "call", self._name, code).with_attempts(attempts)

    def submit(self, call: Call, route: Route, args: Any, kwargs: Any, flags: int = 0) -> int:
        """Returns the call's size, or 0 if it cannot be pickled. Then it has been settled."""
        item = self.encode(call, route, args, kwargs, flags)
        return 0 if item is None else self.send(call, route, item)

    def encode(
        self, call: Call, route: Route, args: Any, kwargs: Any, flags: int
    ) -> Encoded | None:
        """The first half of `submit`. `None` if the call has failed."""
        number = call.number = next(self._numbers)
        _, function, own_flags = route
        is_by_value = (
            flags & BY_VALUE
            or (own_flags and function is not None)
            or (self._script.is_ahead and (kwargs or not _are_atoms(args)))
        )
        flags |= own_flags
        try:
            if not is_by_value:
                try:
                    return Encoded((number, flags, function, args, kwargs))
                except Exception:
                    pass
            message = number, flags | BY_VALUE, function, args, kwargs
            return Encoded(ByValue(message, self._script, self.pickler))
        except Exception as error:
            call.settle(False, error)
            return None

    def send(self, call: Call, route: Route, item: Encoded) -> int:
        """The second half. It waits only while the arena is full."""
        self.pending[call.number], searches = call, self._searches
        try:
            if self.failure is None:
                call.ref = route.to.submit_object(item)
        except Exception as error:
            self._settle(call.number, False, self.failure or error)
        except BaseException:
            self.forget(call)
            raise
        if self.failure is not None:
            self._settle(call.number, False, self.failure)
        if call.number not in self.pending:
            call.ref = None
        elif self._searches != searches and (ref := call.ref) is not None:
            # That search for failed tasks may have come before the call had its reference.
            self._tell(runner.FAILED, ref.handle)
        return item.size

    def should_halve(self, item: Encoded, whole: float) -> bool:
        """Whether a call for several items is too large. It is one half of `whole` bytes."""
        # Halving is no use if most of it is one object that all items share.
        return self.max_bytes < item.size < 0.75 * whole

    def hold(self, call: Call) -> None:
        """Keep the workers until `forget(call)`. It is settled only if the pool fails."""
        call.number = next(self._numbers)
        self.pending[call.number] = call
        if self.failure is not None:
            self._settle(call.number, False, self.failure)

    def forget(self, call: Call) -> None:
        self.pending.pop(call.number, None)
        call.ref = None
        if self.is_closed:
            self._tell(runner.LOOK)

    def call(self, route: Route, args: Any, kwargs: Any) -> Any:
        """Run a call and return its result. One thread at a time gets it without the collector."""
        call = _Awaited(self)
        if self._awaiting.acquire(False):
            try:
                self.submit(call, route, args, kwargs, AWAITED)
                while call.outcome is None:
                    self._receive(self._replies)
            except ShutDown:
                call.outcome = call.outcome or (False, self.failure)
            finally:
                self._awaiting.release()
                self.forget(call)
        else:
            call.gate = _slices.Gate()
            self.submit(call, route, args, kwargs)
            _slices.wait(call.gate.wait)
        assert call.outcome is not None
        is_success, value = call.outcome
        if is_success:
            return value
        try:
            raise value
        finally:
            # The exception's traceback keeps this frame.
            del call, value

    # Receiving.

    def _tell(self, kind: int, number: int = 0) -> None:
        with contextlib.suppress(BrokerError):
            self._outcomes.put((kind, number, None))

    def _collect(self) -> None:
        self.callbacks.spare_this_thread()
        try:
            while self.pending or not self.is_closed:
                self._receive(self._outcomes)
            children = self.supervisor.retire()
            for _ in children:
                self._inline.submit_object(None)
            for child in children:
                child.process.join()
            self.terminate(Terminated("the pool has been closed"))
        except WorkerLost as error:
            # This thread's frames would say nothing about it.
            self.terminate(error.with_traceback(None))
        except BaseException as error:
            self.terminate(error)
        self.callbacks.finish()

    def _receive(self, queue: Queue[Outcome]) -> None:
        message = queue.get_message()
        try:
            kind, number, value = message.item
        except BaseException as error:
            is_interrupt = isinstance(error, KeyboardInterrupt) and queue is self._replies
            if runner.NUMBER_HEADER not in message.headers or is_interrupt:
                raise
            if self._setup.deaths.is_fatal(error):
                raise
            self._settle(int(message.headers[runner.NUMBER_HEADER]), False, error)
            return
        if kind != runner.RESULT:
            self._handle(kind, number, value)
        elif (call := self.pending.pop(number, None)) is not None:
            call.ref = None
            call.settle(True, value)

    def _settle(self, number: int, is_success: bool, value: Any) -> None:
        if (call := self.pending.pop(number, None)) is not None:
            call.ref = call.parts = None
            call.settle(is_success, value)
            if self.is_closed and not self.pending:
                self._tell(runner.LOOK)

    def _handle(self, kind: int, number: int, value: Any) -> None:
        match kind:
            case runner.PART | runner.LAST_PART if (call := self.pending.get(number)) is not None:
                parts = call.parts = call.parts or []
                parts[value[0] :] = value[1]
                if kind == runner.LAST_PART:
                    self._settle(number, True, parts)
            case runner.ERROR:
                self._settle(number, False, self._revive(*value))
            case runner.UNSENDABLE:
                self._settle(number, False, self.unsendable(self._revive(*value[0]), value[1]))
            case runner.FAILED:
                self._find_failed(number)
            case runner.JOINED:
                self._lives[number] = value
            case runner.RETIRED:
                self._retired.add(number)
            case runner.ENDED:
                self._replace(number)

    def _revive(self, reason: str, details: tuple[bytes | None, str]) -> BaseException:
        error = _failures.rebuild(*details)
        if error is None:
            error = TaskError(reason)
        error.__cause__ = self.traceback(f'\n"""\n{details[1]}\n"""')
        return error

    def _replace(self, number: int) -> None:
        life, child = self._lives.pop(number, None), self.supervisor.children[number]
        if number in self._retired:
            self._retired.remove(number)
        elif self._setup.deaths is Deaths.BREAK_THE_POOL:
            raise WorkerLost(f"the worker {child.process.pid} {child.fate()}")
        elif life is not None:
            with contextlib.suppress(BrokerError):
                life.get()
            self._find_failed()
        elif self.supervisor.is_hopeless():
            raise WorkerLost("the pool's workers die as they start; see their errors above")
        if self.pending or not self.is_closed:
            self._start_worker(number)

    def _find_failed(self, handle: int | None = None) -> None:
        """Settle the calls that have no outcome since their tasks failed: all, or this task's."""
        self._searches += 1
        sent = [
            (number, ref)
            for number, call in self.pending.copy().items()
            if (ref := call.ref) is not None and handle in (None, ref.handle)
        ]
        for start in range(0, len(sent), _REFS_AT_ONCE):
            batch = sent[start : start + _REFS_AT_ONCE]
            for position in _native.find_ready([ref for _, ref in batch], 0, False, None):
                number, ref = batch[position]
                try:
                    _native.fetch([ref], True, None)
                except BaseException as error:
                    self._settle(number, False, error.with_traceback(None))


def _are_atoms(args: Any) -> bool:
    return type(args) is tuple and ATOMS.issuperset(map(type, args))


class Terminated(WorkerLost):
    """The program has ended the pool."""


class _Awaited(Call):
    outcome: tuple[bool, Any] | None = None
    gate: _slices.Gate | None = None

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def settle(self, is_success: bool, value: Any) -> None:
        self.outcome = is_success, value
        if self.gate is not None:
            self.gate.open()
        elif not is_success and threading.current_thread() is self._dispatcher.collector:
            with contextlib.suppress(BrokerError):
                self._dispatcher._replies.put((runner.LOOK, 0, None))
