"""One-way channels over brokerd and each peer, which is imported only when it is used.

A channel is made before the fork, and its ends are opened after it.
"""

import ctypes
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import payload
from .payload import Get, Put
from .timing import Step

BATCH = 128


class Channel:
    """By default, the ends of `self.queue`."""

    queue: Any
    copies = True
    """Whether `put` is done with the item when it returns."""
    awaits = False
    """Whether what `get` returns is to be awaited."""
    has_priorities = False
    """Whether `put` takes a `priority`."""
    consumer = 0
    """Which of the consumers this process is."""

    def __init__(self, job: SimpleNamespace, name: str) -> None:
        self.job, self.name = job, name
        self.size: int = job.size
        self.depth: int = job.depth
        self.has_arrays = self.size > payload.SMALL and not job.sizes
        self.create()

    def create(self) -> None:
        """Makes what both ends inherit."""

    def putter(self) -> Put:
        put: Put = self.queue.put
        return put

    def getter(self) -> Get:
        get: Get = self.queue.get
        return get

    def sender(self) -> Step:
        """Writes and sends an array."""
        return payload.sender(self.putter(), self.size, copies=self.copies)

    def receiver(self) -> Step:
        """Takes and checks an array."""
        get, size = self.getter(), self.size
        return lambda sequence: payload.check(get(), size, sequence)


def _one_by_one(get_many: Get) -> Get:
    return itertools.chain.from_iterable(iter(get_many, None)).__next__


class Brokerd(Channel):
    def create(self) -> None:
        import brokerd

        self.queue = brokerd.Queue(self.depth)


class BrokerdUnbounded(Channel):
    def create(self) -> None:
        import brokerd

        self.queue = brokerd.Queue()


class BrokerdBatches(Brokerd):
    def getter(self) -> Get:
        return _one_by_one(partial(self.queue.get_many, BATCH))


class BrokerdAck(Brokerd):
    def getter(self) -> Get:
        def claimed() -> Iterator[Any]:
            """The consumer's work on an item falls inside the block."""
            queue = self.queue
            while True:
                with queue.claim() as item:
                    yield item

        return claimed().__next__


class BrokerdAsyncio(Brokerd):
    """The producers block, and the consumers await."""

    awaits = True

    def getter(self) -> Get:
        from brokerd import aio

        return aio.Queue.wrap(self.queue).get


class BrokerdPriority(Channel):
    has_priorities = True

    def create(self) -> None:
        import brokerd

        self.queue = brokerd.Queue(self.depth, order="priority")


class Joinable(Channel):
    def getter(self) -> Get:
        def tasks() -> Iterator[Any]:
            """The consumer's work on an item comes before its `task_done`."""
            queue = self.queue
            while True:
                yield queue.get()
                queue.task_done()

        return tasks().__next__


class BrokerdJoinable(Joinable):
    def create(self) -> None:
        import brokerd

        self.queue = brokerd.JoinableQueue(self.depth)


class BrokerdLoan(Brokerd):
    def sender(self) -> Step:
        loan, size = self.queue.loan, self.size

        def send(sequence: int) -> None:
            with loan((size,), np.uint8) as array:
                payload.write(array, sequence)

        return send


class Standard(Channel):
    copies = False

    def create(self) -> None:
        self.queue = multiprocessing.Queue(self.depth)


class StandardJoinable(Joinable):
    copies = False

    def create(self) -> None:
        self.queue = multiprocessing.JoinableQueue(self.depth)


class Pipe(Channel):
    """The standard library's fastest way between two processes: no pickle, lock or thread."""

    def create(self) -> None:
        self.reader, self.writer = multiprocessing.Pipe(duplex=False)

    def putter(self) -> Put:
        return self.writer.send_bytes

    def getter(self) -> Get:
        return self.reader.recv_bytes


class Torch(Channel):
    """Tensors, since torch's queue is the standard one for anything else."""

    copies = False

    def create(self) -> None:
        import torch.multiprocessing

        self.queue = torch.multiprocessing.Queue(self.depth)

    def putter(self) -> Put:
        import torch

        put = self.queue.put
        return lambda array: put(torch.from_numpy(array))

    def getter(self) -> Get:
        get = self.queue.get
        return lambda: get().numpy()


class FasterFifo(Channel):
    """Without pickle, and with `get_many` for small messages."""

    def create(self) -> None:
        import faster_fifo

        sizes = self.job.sizes or [self.size]
        room = max(self.depth * (sum(sizes) // len(sizes) + 64), 4 * self.size)
        self.queue = faster_fifo.Queue(room, self.depth, loads=bytes, dumps=bytes)

    def getter(self) -> Get:
        return super().getter() if self.has_arrays else _one_by_one(self.queue.get_many)


class Zmq(Channel):
    """PUSH and PULL over Unix sockets, without pickle, and without copies of large messages."""

    copies = False

    def putter(self) -> Put:
        socket = self._socket("PUSH")
        for consumer in range(self.job.consumers):
            socket.connect(self._address(consumer))
        put: Put = socket.send
        return partial(socket.send, copy=False) if self.size > payload.SMALL else put

    def getter(self) -> Get:
        socket = self._socket("PULL")
        socket.bind(self._address(self.consumer))
        get: Get = socket.recv
        return (lambda: socket.recv(copy=False).buffer) if self.has_arrays else get

    def _address(self, consumer: int) -> str:
        return f"ipc://{self.job.directory}/{self.name}-{consumer}"

    def _socket(self, kind: str) -> Any:
        import zmq

        socket: Any = zmq.Context.instance().socket(getattr(zmq, kind))
        socket.hwm = self.depth
        socket.reconnect_ivl = 1
        if self.size > payload.SMALL:
            # The kernel cuts this down to the most that it allows.
            socket.sndbuf = self.size
        return socket


class Iceoryx(Channel):
    """Loans with safe overflow off. Raw addresses skip the package's slower typed views."""

    def __init__(self, job: SimpleNamespace, name: str, *, polls: bool, copies: bool) -> None:
        super().__init__(job, name)
        self.polls, self.copies = polls, copies
        self.at: Callable[[int], Any] = (ctypes.c_uint8 * self.size).from_address

    def putter(self) -> Put:
        puts = [self._putter(consumer) for consumer in range(self.job.consumers)]
        turns = itertools.cycle(puts)
        return puts[0] if len(puts) == 1 else lambda message: next(turns)(message)

    def _putter(self, consumer: int) -> Put:
        (loan, notify), at = self._publisher(consumer), self.at

        # Until the subscriber has attached, a full queue drops the sample and does not wait.
        def put(message: Any) -> None:
            recipients, size = 0, len(message)
            while not recipients:
                sample = loan(size)
                memoryview(at(sample.payload_ptr)).cast("B")[:size] = message
                recipients = sample.assume_init().send()
            if notify:
                notify()

        return put

    def sender(self) -> Step:
        if self.copies:
            return super().sender()
        (loan, notify), size, at = self._publisher(0), self.size, self.at

        def send_in_place(sequence: int) -> None:
            recipients = 0
            while not recipients:
                sample = loan(size)
                payload.write(np.frombuffer(at(sample.payload_ptr), np.uint8), sequence)
                recipients = sample.assume_init().send()
            if notify:
                notify()

        return send_in_place

    def getter(self) -> Get:
        (take, wait), at, is_mixed = self._subscriber(), self.at, bool(self.job.sizes)

        def get() -> bytes:
            while (sample := take()) is None:
                if wait:
                    wait()
            if is_mixed:
                return ctypes.string_at(sample.payload_ptr, sample.header.number_of_elements)
            return bytes(at(sample.payload_ptr))

        return get

    def receiver(self) -> Step:
        (take, wait), size, at = self._subscriber(), self.size, self.at

        def receive_in_place(sequence: int) -> None:
            while (sample := take()) is None:
                if wait:
                    wait()
            payload.check(at(sample.payload_ptr), size, sequence)

        return receive_in_place

    def _publisher(self, consumer: int) -> tuple[Any, Any]:
        """Gives the functions that loan and, unless the other end polls, notify."""
        import iceoryx2 as iox

        samples, events = self._services(consumer)
        while not samples.dynamic_config.number_of_subscribers:
            time.sleep(0.001)
        builder = samples.publisher_builder().max_loaned_samples(1)
        publisher = builder.backpressure_strategy(iox.BackpressureStrategy.RetryUntilDelivered)
        loan = publisher.initial_max_slice_len(self.size).create().loan_slice_uninit
        return loan, None if self.polls else events.notifier_builder().create().notify

    def _subscriber(self) -> tuple[Any, Any]:
        """Gives the functions that take and, unless it polls, wait."""
        import iceoryx2 as iox

        samples, events = self._services(self.consumer)
        wait = None
        if not self.polls:
            listener = events.listener_builder().create()
            # With an unlimited wait, fast streams now and then stalled for good.
            briefly = partial(listener.timed_wait, iox.Duration.from_millis(1))
            is_stream = getattr(self.job, "pattern", None) != "round-trip"
            wait = briefly if is_stream else listener.blocking_wait
        return samples.subscriber_builder().create().receive, wait

    @cached_property
    def _node(self) -> Any:
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.prefix = iox.FileName.new(self.job.prefix)
        config.global_cfg.root_path = iox.Path.new(self.job.directory)
        builder = iox.NodeBuilder.new().config(config)
        builder = builder.signal_handling_mode(iox.SignalHandlingMode.Disabled)
        return builder.create(iox.ServiceType.Ipc)

    def _services(self, consumer: int) -> tuple[Any, Any]:
        import iceoryx2 as iox

        name = iox.ServiceName.new(f"{self.name}-{consumer}")
        samples = (
            self._node.service_builder(name)
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .payload_alignment(iox.Alignment.new(64))
            .enable_safe_overflow(False)
            .subscriber_max_buffer_size(self.depth)
            .subscriber_max_borrowed_samples(1)
            .history_size(0)
            .max_publishers(self.job.producers)
            .max_subscribers(1)
            .open_or_create()
        )
        return samples, self._node.service_builder(name).event().open_or_create()


CHANNELS: dict[str, Callable[[SimpleNamespace, str], Channel]] = {
    "brokerd": Brokerd,
    "brokerd-loan": BrokerdLoan,
    "brokerd-batches": BrokerdBatches,
    "brokerd-unbounded": BrokerdUnbounded,
    "brokerd-ack": BrokerdAck,
    "brokerd-asyncio": BrokerdAsyncio,
    "brokerd-joinable": BrokerdJoinable,
    "brokerd-priority": BrokerdPriority,
    "multiprocessing": Standard,
    "multiprocessing-joinable": StandardJoinable,
    "multiprocessing.Pipe": Pipe,
    "torch": Torch,
    "faster-fifo": FasterFifo,
    "pyzmq": Zmq,
    "iceoryx2-blocking": partial(Iceoryx, polls=False, copies=True),
    "iceoryx2-polling": partial(Iceoryx, polls=True, copies=True),
    "iceoryx2-blocking-loan": partial(Iceoryx, polls=False, copies=False),
    "iceoryx2-polling-loan": partial(Iceoryx, polls=True, copies=False),
}
