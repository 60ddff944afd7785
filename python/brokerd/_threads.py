"""The program's own threads. While one of them runs, a wait for memory may yet end."""

import functools
import sys
import sysconfig
import threading
import time
import traceback
from types import FrameType

from ._libraries import is_library

# Looking at other threads' frames can deadlock in Python 3.11, and crash without the GIL.
CAN_SEE_FRAMES = sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")


def count() -> int:
    # Thousands of waiting threads may each ask every second.
    return _count_in(int(2 * time.monotonic()))


@functools.lru_cache(maxsize=1)
def _count_in(half_second: int) -> int:
    # Libraries keep daemonic threads, such as a progress bar's, that will never free anything.
    idle = _in_libraries() if CAN_SEE_FRAMES else set()
    own = (it for it in threading.enumerate() if not it.name.startswith("brokerd"))
    return sum(it.is_alive() and not (it.daemon and it.ident in idle) for it in own)


def _in_libraries() -> set[int]:
    """The ids of the threads that run none of the program's own code."""
    # A variable with the frames would make a cycle, which keeps the callers' views in the arena.
    return {ident for ident, frame in sys._current_frames().items() if _is_all_library(frame)}


def _is_all_library(frame: FrameType) -> bool:
    return all(is_library(it.f_code.co_filename) for it, _ in traceback.walk_stack(frame))
