"""A dataset that lives in a worker, as a private service, and the proxy that calls it."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Self

from .. import _children
from .._calls import NoHandler, Server, Service, call, stream
from .._errors import BrokerError, WorkerLost
from .._failures import Failure
from . import _libraries
from ._blame import locate, summary


class Uncopyable(pickle.PicklingError, TypeError):
    """Neither pickle nor cloudpickle can copy the dataset."""


def spawn_process(dataset: Any, context: _children.Context = None) -> "DatasetProxy":
    """Serve a copy of an iterable or indexed dataset from a new process.

    `context` is a multiprocessing context, or its name.
    """
    starter, copy, service = _children.resolve(context), _pickle(dataset), Service()
    ready, theirs = multiprocessing.Pipe(duplex=False)
    with ready:
        with theirs:
            child = _children.Child(starter, "Dataset", _serve_in_process, service, copy, theirs)
        try:
            failure = ready.recv()
        except EOFError:
            _children.reap([child])
            raise WorkerLost(f"the dataset's process {child.fate()} as it started") from None
    if failure is not None:
        _children.reap([child])
        raise failure.exception()

    def stop() -> None:
        with contextlib.suppress(BrokerError):
            call(service, ("stop", None), handler_wait=0, timeout=_children.GRACE_SECONDS)
        _children.reap([child])

    return DatasetProxy(service, stop)


def spawn_thread(dataset: Any) -> "DatasetProxy":
    """Serve a copy of an iterable or indexed dataset from a new thread."""
    service = Service()
    host = _Host(service, pickle.loads(_pickle(dataset)))
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    limited = threading.Event()

    def serve() -> None:
        try:
            # A thread's first use of torch applies the default, so that must come first.
            if torch and torch.get_num_threads() > 1:
                torch.set_num_threads(1)
        finally:
            limited.set()
        host.serve()

    thread = threading.Thread(target=serve, name="Dataset", daemon=True)
    thread.start()
    limited.wait()
    if torch:
        # The limit is that thread's own, but it has also become the default for new ones.
        torch.set_num_threads(threads)

    def stop() -> None:
        with contextlib.suppress(BrokerError):
            host.server.stop()
        if thread is not threading.current_thread():
            thread.join(_children.GRACE_SECONDS)

    return DatasetProxy(service, stop)


def _pickle(dataset: Any) -> bytes:
    kind = type(dataset)
    if not hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__"):
        raise TypeError(f"a dataset needs __iter__ or __getitem__, unlike {kind.__name__}")
    try:
        return pickle.dumps(dataset, 5)
    except Exception as error:
        refusal = f"cannot copy the {kind.__name__} for its worker: pickle says {summary(error)!r}"
    import cloudpickle

    try:
        copy: bytes = cloudpickle.dumps(dataset, 5)
    except Exception as error:
        advice = "open files, locks and generators in __iter__ or __getitem__, not before"
        raise Uncopyable(f"{refusal}, and cloudpickle fails too; {advice}") from error
    return copy


def _serve_in_process(service: Service, copy: bytes, ready: Connection) -> None:
    _libraries.limit_torch_to_one_thread()
    _libraries.reseed()
    with ready:
        try:
            host = _Host(service, pickle.loads(copy))
        except Exception as error:
            return ready.send(Failure(error))
        ready.send(None)
    host.serve()


class _Host:
    """Answers each request with a tuple of one value, or of none at the end of a pass."""

    def __init__(self, service: Service, dataset: Any) -> None:
        self._dataset = dataset
        self._pass = -1
        self._items: Iterator[Any] = iter(())
        self.server = Server(service, self._answer, about=f"dataset {type(dataset).__name__}")

    def serve(self) -> None:
        try:
            with contextlib.suppress(BrokerError):
                self.server.run()
        finally:
            self._dataset, self._items = None, iter(())

    def _answer(self, request: tuple[str, Any]) -> tuple[Any, ...]:
        match request:
            case ("next", number):
                return self._next(number)
            case ("item", index):
                return (self._item(index),)
            case ("len", _):
                return (len(self._dataset),)
        self.server.stop()
        return ()

    def _item(self, index: Any) -> Any:
        try:
            return self._dataset[index]
        except StopIteration as error:
            raise locate(error, f"in sample {index!r}")  # noqa: B904

    def _next(self, number: int) -> tuple[Any, ...]:
        dataset = self._dataset
        if number != self._pass:
            # The old pass is cleaned up before the new one begins.
            self._items = iter(())
            is_counted = hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
            self._items = map(self._item, range(len(dataset))) if is_counted else iter(dataset)
            self._pass = number
        try:
            return (next(self._items),)
        except StopIteration:
            return ()


class _Link:
    """The requests of a proxy and its iterators. The worker ends when none of them is left."""

    def __init__(self, service: Service, stop: Callable[[], None]) -> None:
        self._service = service
        self.close = weakref.finalize(self, _stop_if_owner, os.getpid(), stop)
        self.current_pass = 0
        self._pending: Any = None

    def send(self, *request: object) -> Any:
        if not self.close.alive:
            raise ValueError("the dataset's proxy is closed")
        return stream(self._service, request, handler_wait=0)

    @staticmethod
    def receive(responses: Any) -> tuple[Any, ...]:
        try:
            values: tuple[Any, ...] = next(responses)
        except NoHandler:
            raise WorkerLost("the dataset's worker has ended; spawn another") from None
        return values

    def reset(self) -> None:
        self.current_pass += 1
        self._pending = None

    def poll(self, timeout: float | None) -> bool:
        if self._pending is None:
            self._pending = self.send("next", self.current_pass)
        return bool(self._pending.poll(timeout))

    def next(self) -> Any:
        # Waiting apart from taking leaves the item for the next call, if Ctrl-C comes.
        self.poll(None)
        responses, self._pending = self._pending, None
        for item in self.receive(responses):
            return item
        raise StopIteration


def _stop_if_owner(owner: int, stop: Callable[[], None]) -> None:
    if os.getpid() == owner:
        stop()


class _Pass:
    """One iteration of a proxy."""

    def __init__(self, link: _Link) -> None:
        self._link, self._number = link, link.current_pass

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._current().next()

    def poll(self, timeout: float | None = 0.0) -> bool:
        """The proxy's `poll`."""
        return self._current().poll(timeout)

    def _current(self) -> _Link:
        if self._number != self._link.current_pass:
            raise RuntimeError("the proxy has been reset or closed since this iterator was made")
        return self._link


class DatasetProxy:
    """Stands for a dataset in a worker. The dataset's exceptions are raised here."""

    def __init__(self, service: Service, stop: Callable[[], None]) -> None:
        self._link = _Link(service, stop)

    def __iter__(self) -> _Pass:
        """Start again from the first item. Earlier iterators are no longer valid."""
        self._link.reset()
        return _Pass(self._link)

    def __next__(self) -> Any:
        return self._link.next()

    def poll(self, timeout: float | None = 0.0) -> bool:
        """Ask for the next item, and say within `timeout` whether `next` would return at once."""
        return self._link.poll(timeout)

    def __getitem__(self, index: Any) -> Any:
        return self._link.receive(self._link.send("item", index))[0]

    def __len__(self) -> int:
        return int(self._link.receive(self._link.send("len", None))[0])

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """End the worker. A process that stays busy is killed."""
        self._link.reset()
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
