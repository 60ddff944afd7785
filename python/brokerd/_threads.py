"""The program's own threads. While one of them runs, a wait for memory may yet end."""

import functools
import sys
import threading
import time
import traceback

from ._libraries import is_library


def count() -> int:
    # Thousands of waiting threads may each ask every second.
    return _count_in(int(2 * time.monotonic()))


@functools.lru_cache(maxsize=1)
def _count_in(half_second: int) -> int:
    frames = sys._current_frames()

    def is_own(thread: threading.Thread) -> bool:
        if thread.ident not in frames or thread.name.startswith("brokerd"):
            return False
        # Libraries keep daemonic threads, such as a progress bar's, that will never free anything.
        files = (it.f_code.co_filename for it, _ in traceback.walk_stack(frames[thread.ident]))
        return not thread.daemon or not all(map(is_library, files))

    return sum(map(is_own, threading.enumerate()))
