"""The asyncio forms of brokerd's classes. They start no thread, and cancelling loses no item."""

from ._calls import Channel, Stream, call, serve, stream
from ._objects import get, put, wait
from ._queue import JoinableQueue, Queue, get_any
from ._topic import Topic

__all__ = [
    "Channel",
    "JoinableQueue",
    "Queue",
    "Stream",
    "Topic",
    "call",
    "get",
    "get_any",
    "put",
    "serve",
    "stream",
    "wait",
]
