"""A brokerd client on the plain socket, written from docs/protocol.md with only `msgpack`.

python plain_client.py SOCKET put QUEUE < payload
python plain_client.py SOCKET get QUEUE > payload
"""

import itertools
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import msgpack  # type: ignore[import-untyped]

VERSION = 1
CHUNK_BYTES = 1 << 20
LENGTH = struct.Struct("<I")


class Request(IntEnum):
    HELLO = 1
    OPEN = 2
    PUT = 3
    GET = 5
    ACK = 6
    RETRY = 7
    LOAN = 11
    RELEASE = 14
    WRITE = 15
    READ = 16


class Event(IntEnum):
    FAILED = 3
    MESSAGE = 5


class BrokerError(Exception):
    """A `failed` event. Programs act on `code`, such as "empty" or "full"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def field(fields: list[Any], index: int, default: Any) -> Any:
    """A field that is nil, or missing from the end of its array, has its default."""
    return default if index >= len(fields) or fields[index] is None else fields[index]


def micros(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


class Client:
    """One connection, with one request under way at a time."""

    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._input = self._socket.makefile("rb")
        self._ids = itertools.count(1)
        self.call(Request.HELLO, VERSION, None, "plain_client")

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def call(self, opcode: int, *fields: Any) -> list[list[Any]]:
        """Sends a request, and returns the fields of each event of its answer."""
        body = msgpack.packb([opcode, next(self._ids), *fields])
        self._socket.sendall(LENGTH.pack(len(body)) + body)
        answer = []
        while True:
            (length,) = LENGTH.unpack(self._receive(LENGTH.size))
            event, _id, *values = msgpack.unpackb(self._receive(length))
            if event == Event.FAILED:
                raise BrokerError(values[0], field(values, 1, ""))
            answer.append(values)
            if event != Event.MESSAGE:
                return answer

    def open(self, name: str, **settings: int | str) -> int:
        """Opens or creates a queue, and returns its handle."""
        return int(self.call(Request.OPEN, name, settings)[0][0])

    def put(self, queue: int, payload: bytes, timeout: float | None = None) -> None:
        if len(payload) <= CHUNK_BYTES:
            self.call(Request.PUT, queue, [payload], micros(timeout))
            return
        [[[block]]] = self.call(Request.LOAN, [len(payload)], queue, micros(timeout))
        for offset in range(0, len(payload), CHUNK_BYTES):
            self.call(Request.WRITE, block[0], offset, payload[offset : offset + CHUNK_BYTES])
        self.call(Request.PUT, queue, [block], micros(timeout))

    def get(self, queue: int, timeout: float | None = None) -> bytes:
        """Removes the next message: at most once."""
        message, _done = self.call(Request.GET, queue, micros(timeout))
        return self._payload(message)

    @contextmanager
    def claim(self, queue: int, timeout: float | None = None) -> Iterator[bytes]:
        """Claims the next message, which is retried if the block raises: at least once."""
        message, _done = self.call(Request.GET, queue, micros(timeout), True)
        claim = message[2]
        try:
            yield self._payload(message)
        except Exception as error:
            self.call(Request.RETRY, claim, 0, repr(error))
            raise
        self.call(Request.ACK, claim)

    def _payload(self, message: list[Any]) -> bytes:
        """Copies a message's payload out, and gives up the holds that came with it."""
        for contained in field(message, 8, []):
            self.call(Request.RELEASE, contained)
        payload = field(message, 0, b"")
        if isinstance(payload, bytes):
            return payload
        handle, length = payload[0], field(payload, 1, 0)
        chunks = [
            self.call(Request.READ, handle, offset, min(CHUNK_BYTES, length - offset))[0][0]
            for offset in range(0, length, CHUNK_BYTES)
        ]
        self.call(Request.RELEASE, handle)
        return b"".join(chunks)

    def _receive(self, length: int) -> bytes:
        received = self._input.read(length)
        if len(received) < length:
            raise BrokerError("disconnected", "the daemon has closed the connection")
        return received


def main() -> None:
    if len(sys.argv) != 4 or sys.argv[2] not in ("put", "get"):
        sys.exit(__doc__)
    _, path, verb, name = sys.argv
    client = Client(path)
    if verb == "put":
        client.put(client.open(name), sys.stdin.buffer.read())
    else:
        with client.claim(client.open(name)) as payload:
            sys.stdout.buffer.write(payload)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
