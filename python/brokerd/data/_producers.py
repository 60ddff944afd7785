"""`Producers`: threads or processes that fill a queue."""

import contextlib
import itertools
import operator
import queue as standard
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from .. import _children, _slices
from .._children import Child
from .._errors import BrokerError, ProducerLost, ShutDown, WorkerLost
from .._failures import Failure, as_reason
from .._native import Later, Notifier, Pending, Producer
from .._queue import Queue
from . import _libraries
from ._words import SharedWords

Source = Callable[[], Iterable[Any]]

_SIZE_HEADER = "brokerd-num-examples"

# How soon a producer that waits for room, or for the others, notices a request to stop.
_STOP_INTERVAL_SECONDS = 0.1


def declared_size(queue: Queue[Any]) -> int | None:
    size: int | None = vars(queue).get(_SIZE_HEADER)
    return size


def size_in(headers: Mapping[str, str]) -> int | None:
    size = headers.get(_SIZE_HEADER, "")
    return int(size) if size.isdecimal() else None


class _Stopped(BaseException):
    pass


@dataclass(frozen=True)
class _Job:
    queue: Queue[Any]
    epochs: int | None
    headers: dict[str, str] | None
    stop: SharedWords
    has_final_puts: bool

    def run(self, source: Source, end_epoch: Callable[[], object]) -> None:
        with contextlib.suppress(_Stopped):
            for epoch in itertools.count() if self.epochs is None else range(self.epochs):
                if epoch > 0:
                    end_epoch()
                self._check_stop()
                for example in source():
                    self.persist(self.queue.put, self.has_final_puts, example, headers=self.headers)

    def persist(
        self, operation: Callable[..., Any], is_final: bool, *args: Any, **options: Any
    ) -> None:
        """Wait for an operation on the queue, unless there is a reason to stop.

        One that `is_final` may take effect after its timeout, so it gets none and is sent once.
        """
        while True:
            self._check_stop()
            started = time.monotonic()
            try:
                if is_final:
                    self._see_through(operation(*args, block=Later(), **options))
                else:
                    operation(*args, timeout=_STOP_INTERVAL_SECONDS, **options)
                return
            except ShutDown:
                raise _Stopped from None
            except standard.Full:
                # A queue with when_full="refuse" does not wait.
                time.sleep(max(0, started + _STOP_INTERVAL_SECONDS / 2 - time.monotonic()))

    def _see_through(self, pending: Pending) -> None:
        try:
            notifier = Notifier()
            while pending.poll(notifier) is None:
                self._check_stop()
                wait([pending.client.fileno(), notifier.fileno()], _STOP_INTERVAL_SECONDS)
                notifier.drain(pending.client)
        finally:
            pending.cancel()

    def _check_stop(self) -> None:
        if self.stop.words[0]:
            raise _Stopped


class Producers:
    """Starts a thread, or a process, for each source, and puts what the sources yield.

    A source is a callable that returns an iterable, and is called once for each of `epochs`. The
    last to finish shuts the queue down. One that raises or dies gives consumers `ProducerLost`.
    `num_examples` tells `Batches` how many they yield together in an epoch.
    """

    def __init__(
        self,
        queue: Queue[Any],
        sources: Iterable[Source],
        *,
        num_examples: int | None = None,
        epochs: int | None = 1,
        processes: bool = False,
        context: _children.Context = None,
    ) -> None:
        sources = list(sources)
        _check_sources(sources)
        check_counts(num_examples=num_examples, epochs=epochs)
        starter = _children.resolve(context) if processes or context is not None else None
        self.num_examples = num_examples
        headers = None
        if num_examples is not None:
            # A queue's attributes travel with it, and headers reach those who open it by name.
            vars(queue)[_SIZE_HEADER] = num_examples
            headers = {_SIZE_HEADER: str(num_examples)}
        # A subclass's own `put` need not hand back an operation that has only begun.
        has_final_puts = type(queue).put is Queue.put and queue.info()["durable"]
        self._job = _Job(queue, epochs, headers, SharedWords(1), has_final_puts)
        self._errors: list[BaseException] = []
        self._children: list[Child] = []
        self._threads: list[threading.Thread] = []

        # All are registered before any can finish, and all forks come before any thread.
        producers = [queue.producer() for _ in sources]
        try:
            runs = [self._prepare(source, starter) for source in sources]
        except BaseException as error:
            self.request_stop()
            _children.reap(self._children)
            for producer in producers:
                producer.fail(f"it could not be started: {error!r}")
            raise
        for run, producer in zip(runs, producers, strict=True):
            thread = threading.Thread(target=self._attend, args=(run, producer), daemon=True)
            self._threads.append(thread)
            thread.start()

    def request_stop(self) -> None:
        """Ask every source to stop after the example that it is making. That is a clean end."""
        self._job.stop.words[0] = 1

    def join(self, timeout: float | None = None) -> None:
        """Wait for every source to end, and raise the first exception or death among them."""
        if not self._wait(timeout):
            raise TimeoutError(f"the producers are still running after {timeout} seconds")
        if self._errors:
            raise self._errors[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Stop the sources. A process that is stuck is killed, and a thread is left behind."""
        if isinstance(error, ProducerLost) and self._errors:
            error.__cause__ = self._errors[0]
        self.request_stop()
        if not self._wait(_children.GRACE_SECONDS):
            for child in self._children:
                child.process.kill()
            self._wait(None if self._children else 0)

    def _wait(self, timeout: float | None) -> bool:
        started = time.monotonic()
        for thread in self._threads:
            _slices.join(thread, None if timeout is None else started + timeout - time.monotonic())
        return not any(thread.is_alive() for thread in self._threads)

    def _prepare(self, source: Source, context: Any) -> Callable[[Callable[[], None]], None]:
        """What a thread must do to see the source through, given the means to end an epoch."""
        if context is None:
            return lambda end_epoch: self._job.run(source, end_epoch)
        ours, theirs = _children.duplex_pipe()
        with theirs:
            child = Child(context, "Producer", _produce, self._job, source, theirs)
        self._children.append(child)
        return lambda end_epoch: _follow(child, ours, end_epoch)

    def _attend(self, run: Callable[[Callable[[], None]], None], producer: Producer) -> None:
        try:
            run(lambda: self._job.persist(producer.end_epoch, is_final=True))
            producer.finish()
        except BaseException as error:
            self._errors.append(error)
            with contextlib.suppress(BrokerError, ValueError):
                producer.fail(as_reason(error))


def _check_sources(sources: list[Source]) -> None:
    if not sources:
        raise ValueError("there are no sources, so nothing would ever end the queue")
    for source in sources:
        if not callable(source):
            raise TypeError(
                f"a source must be a callable that returns an iterable, not {type(source).__name__}"
                "; pass the function itself, or `lambda: examples`"
            )


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and operator.index(count) < 0:
            raise ValueError(f"{name} must be None, or 0 or more, not {count}")


_EPOCH, _DONE = "epoch", "done"


def _produce(job: _Job, source: Source, parent: Connection) -> None:
    def end_epoch() -> None:
        parent.send(_EPOCH)
        if not parent.recv():
            raise _Stopped

    _libraries.limit_torch_to_one_thread()
    _libraries.reseed()
    try:
        job.run(source, end_epoch)
    except BaseException as error:
        parent.send(Failure(error))
    else:
        parent.send(_DONE)


def _follow(child: Child, pipe: Connection, end_epoch: Callable[[], None]) -> None:
    """Act for a process, whose registration is held here so that even an early death counts."""
    report: object = _EPOCH
    with pipe, contextlib.suppress(EOFError, ConnectionError):
        while report == _EPOCH:
            # Its own children may keep the pipe open after it has died.
            while not wait([pipe], _STOP_INTERVAL_SECONDS) and child.process.is_alive():
                pass
            report = pipe.recv() if pipe.poll() else None
            if report == _EPOCH:
                try:
                    end_epoch()
                    pipe.send(True)
                except _Stopped:
                    pipe.send(False)
    _children.reap([child])
    if isinstance(report, Failure):
        raise report.exception()
    if report != _DONE:
        raise WorkerLost(f"the producer's process {child.process.pid} {child.fate()}")
