"""The program's own threads. While one of them runs, a wait for memory may yet end."""

import functools
import threading
import time


def count() -> int:
    # Thousands of waiting threads may each ask every second.
    return _count_in(int(2 * time.monotonic()))


@functools.lru_cache(maxsize=1)
def _count_in(half_second: int) -> int:
    own = (it for it in threading.enumerate() if not it.name.startswith("brokerd"))
    return sum(it.is_alive() for it in own)
