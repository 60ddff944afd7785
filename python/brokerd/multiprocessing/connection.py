"""Pipes. The rest of `multiprocessing.connection` is here too, as it is."""

from __future__ import annotations

import io
import os
import socket
from multiprocessing import connection, reduction, resource_sharer
from multiprocessing.connection import Client, Connection, Listener, wait
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native, _packing
from .._queue import Queue
from . import _standard
from ._slots import Slots, reserve_pair

__all__ = ["Client", "Connection", "Listener", "Pipe", "wait"]

if TYPE_CHECKING:
    _Connection = Connection[Any, Any]
else:
    _Connection = Connection
    __getattr__ = _standard.names_of(connection)

# How many bytes Linux buffers by default.
_PIPE_CAPACITY = 64 << 10
_SOCKET_CAPACITY = 208 << 10


class _Direction(NamedTuple):
    """What one direction of a pipe has beside the kernel's buffer."""

    queue: Queue[Any]
    slot: int


class _Shared(NamedTuple):
    """What an end shares with the other. A one-way pipe has the same direction twice."""

    incoming: _Direction
    outgoing: _Direction
    slots: Slots


def Pipe(duplex: bool = True) -> tuple[PipeEnd, PipeEnd]:
    """The two ends of a new pipe. Unless it is `duplex`, the second sends to the first."""
    slots, slot = reserve_pair()
    forth = _Direction(Queue(), slot)
    back = _Direction(Queue(), slot + 1) if duplex else forth
    first, second = _socket_pair() if duplex else os.pipe()
    return (
        PipeEnd(first, True, duplex, _Shared(back, forth, slots)),
        PipeEnd(second, duplex, True, _Shared(forth, back, slots)),
    )


def _socket_pair() -> list[int]:
    descriptors = [end.detach() for end in socket.socketpair()]
    for descriptor in descriptors:
        # `socket.setdefaulttimeout` makes new sockets non-blocking.
        os.set_blocking(descriptor, True)
    return descriptors


class PipeEnd(_Connection):
    """A `Connection` whose large messages go through shared memory.

    Its descriptor is a real pipe or socket, which is readable while a message waits.
    """

    _handle: int | None
    _readable: bool
    _writable: bool

    def __init__(self, descriptor: int, readable: bool, writable: bool, shared: _Shared) -> None:
        super().__init__(descriptor, readable, writable)
        self._shared = shared
        capacity = _SOCKET_CAPACITY if readable and writable else _PIPE_CAPACITY
        self._transport = _native.PipeTransport(
            shared.incoming, shared.outgoing, shared.slots.mapping, capacity
        )

    def send(self, obj: object) -> None:
        """Send an object. Arrays in it are copied before this returns."""
        descriptor = self._for_writing()
        self._transport.send(descriptor, obj)

    def recv(self) -> Any:
        """Receive an object, or raise `EOFError` if none is left and the other end is closed."""
        descriptor = self._for_reading()
        return self._transport.recv(descriptor)

    def send_bytes(self, buf: Any, offset: int = 0, size: int | None = None) -> None:
        """Send the bytes of a buffer, or `size` of them from `offset` on."""
        if type(buf) is bytes and offset == 0 and size is None:
            descriptor = self._for_writing()
            self._transport.send_bytes(descriptor, buf)
        else:
            super().send_bytes(buf, offset, size)

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        """Receive a message as bytes. One that exceeds `maxlength` is an `OSError`."""
        if maxlength is not None:
            return super().recv_bytes(maxlength)
        descriptor = self._for_reading()
        return self._transport.recv_bytes(descriptor, None)

    def poll(self, timeout: float | None = 0.0) -> bool:
        """Whether `recv` would not block, or that becomes so within `timeout` seconds."""
        is_readable = _native.PipeTransport.is_readable(self._for_reading())
        return is_readable or (timeout != 0 and super().poll(timeout))

    def close(self) -> None:
        """Close this end in this process."""
        try:
            super().close()
        finally:
            # The other end may share the queue objects, so they are dropped and not closed.
            vars(self).pop("_shared", None)
            vars(self).pop("_transport", None)

    def __reduce__(self) -> tuple[Any, ...]:
        descriptor = self.fileno()
        if get_spawning_popen() is None:
            duplicate: object = _EndInTransit(descriptor, self._shared)
        else:
            duplicate = reduction.DupFd(descriptor)
        return _rebuild, (duplicate, self.readable, self.writable, self._shared)

    def _for_reading(self) -> int:
        if self._handle is None or not self._readable:
            raise OSError("handle is closed" if self.closed else "connection is write-only")
        return self._handle

    def _for_writing(self) -> int:
        if self._handle is None or not self._writable:
            raise OSError("handle is closed" if self.closed else "connection is read-only")
        return self._handle

    # The base class checks the arguments of the other bytes forms, and then calls these.

    def _send_bytes(self, buffer: memoryview) -> None:
        self._transport.send_bytes(self.fileno(), buffer)

    def _recv_bytes(self, maxsize: int | None = None) -> io.BytesIO | None:
        if (message := self._transport.recv_bytes(self.fileno(), maxsize)) is None:
            return None
        stream = io.BytesIO(message)
        stream.seek(0, io.SEEK_END)
        return stream


class _EndInTransit(resource_sharer.DupFd):
    """Keeps an end open in this process until its receiver fetches the descriptor.

    Unlike the base class it keeps the queues too, which an ordinary pickle would not hold. The
    receiver has unpickled those, and so holds them itself, by the time that it calls `detach`.
    """

    def __init__(self, descriptor: int, shared: _Shared) -> None:
        duplicate, held = os.dup(descriptor), [shared]

        def send(receiver: _Connection, pid: int) -> None:
            reduction.send_handle(receiver, duplicate, pid)

        def close() -> None:
            os.close(duplicate)
            held.clear()

        def withdraw() -> None:
            if sharer._cache.pop(self._id[1], None) is not None:
                close()

        sharer = vars(resource_sharer)["_resource_sharer"]
        self._id = sharer.register(send, close)
        # Nobody would fetch it, and the other end would never see the pipe close.
        if (packing := _packing.current.get(None)) is not None:
            packing.finisher(_packing.Undoing).append(withdraw)


def _rebuild(duplicate: Any, readable: bool, writable: bool, shared: _Shared) -> PipeEnd:
    return PipeEnd(duplicate.detach(), readable, writable, shared)
