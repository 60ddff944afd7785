"""The entry points of the two commands."""

import signal
import sys
from collections.abc import Callable

from . import _native


def brokerd() -> int:
    return _run(_native.daemon_main)


def brokerctl() -> int:
    return _run(_native.ctl_main)


def _run(main: Callable[[list[str]], int]) -> int:
    # Python's handler would only note the signal, for an interpreter that is not running.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return main(sys.argv)
