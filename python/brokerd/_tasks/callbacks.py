"""Keeps futures' callbacks out of the thread that collects an executor's results.

A callback may submit a call, and so wait for memory that only collecting results can free.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Callback = Callable[[Future[Any]], object]


class Callbacks:
    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._spared: threading.Thread | None = None
        self._due: queue.SimpleQueue[tuple[Future[Any], Callback] | None] = queue.SimpleQueue()

    def spare_this_thread(self) -> None:
        self._spared = threading.current_thread()

    def run(self, callback: Callback, future: Future[Any]) -> None:
        if threading.current_thread() is not self._spared:
            callback(future)
            return
        self._due.put((future, callback))
        if self.thread is None:
            self.thread = threading.Thread(target=self._work, name="brokerd-callbacks")
            self.thread.start()

    def finish(self) -> None:
        """Wait for the callbacks that are due."""
        if self.thread is not None:
            self._due.put(None)
            self.thread.join()

    def _work(self) -> None:
        while (due := self._due.get()) is not None:
            # The future is done, so this calls at once, and logs a failure in the standard way.
            Future.add_done_callback(*due)
            del due
