"""Keeps callbacks out of the thread that collects a pool's results.

A callback may submit a call, and so wait for memory that only collecting results can free.
"""

import queue
import sys
import threading
from collections.abc import Callable
from typing import Any


class Callbacks:
    def __init__(self, is_daemonic: bool) -> None:
        self.thread: threading.Thread | None = None
        self._is_daemonic, self._is_finished = is_daemonic, False
        # Once set, a pool's results fail with it and do not call the callbacks that are still due.
        self.refusal: BaseException | None = None
        self._lock = threading.RLock()
        self._spared: threading.Thread | None = None
        self._due: queue.SimpleQueue[tuple[Callable[..., object], Any] | None] = queue.SimpleQueue()

    def spare_this_thread(self) -> None:
        self._spared = threading.current_thread()

    def run(self, callback: Callable[..., object], *args: object) -> None:
        """Call it now, unless this is the thread to spare."""
        if threading.current_thread() is self._spared:
            self.defer(callback, *args)
        else:
            callback(*args)

    def defer(self, callback: Callable[..., object], *args: object) -> None:
        """Call it in the callbacks' thread, or now if that has been finished."""
        with self._lock:
            if not self._is_finished:
                self._due.put((callback, args))
                if self.thread is None:
                    self.thread = threading.Thread(
                        target=self._work, name="brokerd-callbacks", daemon=self._is_daemonic
                    )
                    self.thread.start()
                return
        callback(*args)

    def finish(self) -> None:
        """Wait for the callbacks that are due."""
        with self._lock:
            self._is_finished = True
        if (thread := self.thread) is not None:
            self._due.put(None)
            thread.join()
        self.thread = self._spared = None

    def _work(self) -> None:
        while (due := self._due.get()) is not None:
            try:
                due[0](*due[1])
            except BaseException:
                threading.excepthook(threading.ExceptHookArgs([*sys.exc_info(), self.thread]))
            del due
