"""The asyncio forms of brokerd's classes. They start no thread, and cancelling loses no item."""

from ._queue import JoinableQueue, Queue, get_any
from ._topic import Topic

__all__ = ["JoinableQueue", "Queue", "Topic", "get_any"]
