"""The program's own threads. While one of them runs, a wait for memory may yet end."""

import math
import sys
import sysconfig
import threading
import time
import traceback
from types import FrameType

from ._libraries import is_library

# Looking at other threads' frames can deadlock in Python 3.11, and crash without the GIL.
CAN_SEE_FRAMES = sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")

# For how many seconds a count holds. Thousands of waiting threads may each ask every second.
_LIFETIME = 0.5

_expiry = -math.inf
_latest: int | None = None


def count() -> int | None:
    """`None` while another thread counts. If all did, they would leave no time for their work."""
    global _expiry, _latest
    if time.monotonic() >= _expiry:
        _expiry, _latest = time.monotonic() + _LIFETIME, None
        _latest = _count()
    return _latest


def _count() -> int:
    own = [it for it in threading.enumerate() if not it.name.startswith("brokerd")]
    # Libraries keep daemonic threads, such as a progress bar's, that will never free anything.
    suspects = {it.ident for it in own if it.daemon}
    idle = _in_libraries(suspects) if suspects and CAN_SEE_FRAMES else set()
    return sum(it.is_alive() and it.ident not in idle for it in own)


def _in_libraries(idents: set[int | None]) -> set[int]:
    """Those of these threads that run none of the program's own code."""
    # A variable with the frames would make a cycle, which keeps the callers' views in the arena.
    return {
        ident
        for ident, frame in sys._current_frames().items()
        if ident in idents and _is_all_library(frame)
    }


def _is_all_library(frame: FrameType) -> bool:
    return all(is_library(it.f_code.co_filename) for it, _ in traceback.walk_stack(frame))
