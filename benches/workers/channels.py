"""One-way channels over brokerd and each peer, which is imported only when it is used.

A channel is made before the fork. Its `sender` and `receiver` are opened after it.
"""

import ctypes
import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import payload
from .timing import Step


class Channel:
    """By default, the ends of `self.queue`."""

    queue: Any
    copies = True
    """Whether `put` is done with the item when it returns."""

    def __init__(self, job: SimpleNamespace, name: str) -> None:
        self.job, self.name = job, name
        self.size: int = job.size
        self.depth: int = job.depth
        self.create()

    def create(self) -> None:
        """Makes what both ends inherit."""

    def sender(self) -> Step:
        return payload.sender(self.queue.put, self.size, copies=self.copies)

    def receiver(self) -> Step:
        return payload.receiver(self.queue.get, self.size)


class Brokerd(Channel):
    def create(self) -> None:
        import brokerd

        self.queue = brokerd.Queue(self.depth)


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


class Torch(Channel):
    """Tensors, since torch's queue is the standard one for anything else."""

    def create(self) -> None:
        import torch.multiprocessing

        self.queue = torch.multiprocessing.Queue(self.depth)

    def sender(self) -> Step:
        import torch

        put = self.queue.put
        return payload.sender(lambda array: put(torch.from_numpy(array)), self.size, copies=False)

    def receiver(self) -> Step:
        get = self.queue.get
        return payload.receiver(lambda: get().numpy(), self.size)


class FasterFifo(Channel):
    """Without pickle, and with `get_many` for small messages."""

    def create(self) -> None:
        import faster_fifo

        room = self.depth * (self.size + 64)
        self.queue = faster_fifo.Queue(room, self.depth, loads=bytes, dumps=bytes)

    def receiver(self) -> Step:
        if self.size > payload.SMALL:
            return super().receiver()

        def messages() -> Iterator[bytes]:
            while True:
                yield from self.queue.get_many()

        return payload.receiver(messages().__next__, self.size)


class Zmq(Channel):
    """PUSH and PULL over a Unix socket, without pickle, and without copies of large messages."""

    def sender(self) -> Step:
        socket = self._socket("PUSH")
        socket.connect(self._address)
        put = partial(socket.send, copy=False) if self.size > payload.SMALL else socket.send
        return payload.sender(put, self.size, copies=False)

    def receiver(self) -> Step:
        socket = self._socket("PULL")
        socket.bind(self._address)
        if self.size > payload.SMALL:
            return payload.receiver(lambda: socket.recv(copy=False).buffer, self.size)
        return payload.receiver(socket.recv, self.size)

    @property
    def _address(self) -> str:
        return f"ipc://{self.job.directory}/{self.name}"

    def _socket(self, kind: str) -> Any:
        import zmq

        socket: Any = zmq.Context.instance().socket(getattr(zmq, kind))
        socket.hwm = self.depth
        socket.reconnect_ivl = 1
        return socket


class Iceoryx(Channel):
    """Loans with safe overflow off. Raw addresses skip the package's slower typed views."""

    def __init__(self, job: SimpleNamespace, name: str, *, polls: bool, copies: bool) -> None:
        super().__init__(job, name)
        self.polls, self.copies = polls, copies
        self.buffer_type: Any = ctypes.c_uint8 * self.size

    def sender(self) -> Step:
        import iceoryx2 as iox

        samples, events = self._services()
        while not samples.dynamic_config.number_of_subscribers:
            time.sleep(0.001)
        builder = samples.publisher_builder().max_loaned_samples(1)
        publisher = builder.backpressure_strategy(iox.BackpressureStrategy.RetryUntilDelivered)
        loan = publisher.initial_max_slice_len(self.size).create().loan_slice_uninit
        notify = None if self.polls else events.notifier_builder().create().notify
        size, at = self.size, self.buffer_type.from_address

        # Until the subscriber has attached, a full queue drops the sample and does not wait.
        def put(message: Any) -> None:
            recipients = 0
            while not recipients:
                sample = loan(size)
                memoryview(at(sample.payload_ptr)).cast("B")[:] = message
                recipients = sample.assume_init().send()
            if notify:
                notify()

        def send_in_place(sequence: int) -> None:
            recipients = 0
            while not recipients:
                sample = loan(size)
                payload.write(np.frombuffer(at(sample.payload_ptr), np.uint8), sequence)
                recipients = sample.assume_init().send()
            if notify:
                notify()

        return payload.sender(put, size, copies=True) if self.copies else send_in_place

    def receiver(self) -> Step:
        samples, events = self._services()
        wait = None if self.polls else events.listener_builder().create().blocking_wait
        take = samples.subscriber_builder().create().receive
        size, at = self.size, self.buffer_type.from_address

        def next_sample() -> Any:
            while (sample := take()) is None:
                if wait:
                    wait()
            return sample

        def get() -> bytes:
            sample = next_sample()
            return bytes(at(sample.payload_ptr))

        def receive_in_place(sequence: int) -> None:
            sample = next_sample()
            payload.check(at(sample.payload_ptr), size, sequence)

        return receive_in_place if size > payload.SMALL else payload.receiver(get, size)

    def _services(self) -> tuple[Any, Any]:
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.prefix = iox.FileName.new(self.job.prefix)
        config.global_cfg.root_path = iox.Path.new(self.job.directory)
        builder = iox.NodeBuilder.new().config(config)
        builder = builder.signal_handling_mode(iox.SignalHandlingMode.Disabled)
        self.node = builder.create(iox.ServiceType.Ipc)
        name = iox.ServiceName.new(self.name)
        samples = (
            self.node.service_builder(name)
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .payload_alignment(iox.Alignment.new(64))
            .enable_safe_overflow(False)
            .subscriber_max_buffer_size(self.depth)
            .subscriber_max_borrowed_samples(1)
            .history_size(0)
            .max_publishers(1)
            .max_subscribers(1)
            .open_or_create()
        )
        return samples, self.node.service_builder(name).event().open_or_create()


CHANNELS: dict[str, Callable[[SimpleNamespace, str], Channel]] = {
    "brokerd": Brokerd,
    "brokerd-loan": BrokerdLoan,
    "multiprocessing": Standard,
    "torch": Torch,
    "faster-fifo": FasterFifo,
    "pyzmq": Zmq,
    "iceoryx2-blocking": partial(Iceoryx, polls=False, copies=True),
    "iceoryx2-polling": partial(Iceoryx, polls=True, copies=True),
    "iceoryx2-blocking-loan": partial(Iceoryx, polls=False, copies=False),
    "iceoryx2-polling-loan": partial(Iceoryx, polls=True, copies=False),
}
