"""The private daemon, which a program and its children share when they find no other."""

import os
import sys
import warnings

from . import _native
from ._native import Client

_PREFIX = "@brokerd-private-"

# Importing the package would only slow the start, so the extension is loaded on its own. The
# descriptors that this process lets its children inherit must not stay open in the daemon.
_LAUNCH = (
    "import posix, sys; posix.closerange(3, posix.sysconf('SC_OPEN_MAX')); "
    "sys.path = sys.argv[1:2]; import _native; _native.run_private(sys.argv[2:])"
)

_warned = False


def _new_program_id() -> str:
    # Workers that were started before this import have missed the variable below. But every
    # process of a multiprocessing program has the same random key.
    if "multiprocessing" in sys.modules:
        from multiprocessing import current_process

        return f"{_native.digest(current_process().authkey + b'%d' % os.getsid(0)):016x}"
    return os.urandom(8).hex()


# Set on import, so that workers which start before the first use inherit it.
_PROGRAM = os.environ["BROKERD_PROGRAM_ID"] = (
    os.environ.get("BROKERD_PROGRAM_ID") or _new_program_id()
)


def connect(name: str) -> Client:
    """Connect to this program's private daemon, and start it if it is not running."""
    socket = f"{_PREFIX}{os.geteuid()}-{_PROGRAM}"
    # `brokerctl daemons` reads this label.
    args = [f"brokerd for {name}[{os.getpid()}]", "--private", "--socket", socket]
    if directory := os.environ.get("BROKERD_SPILL_DIR"):
        # The daemon has another working directory.
        args.append(f"--spill-dir={os.path.abspath(directory)}")
    return _native.connect_private(socket, name, _launcher(), [*args, f"--client={os.getpid()}"])


def _launcher() -> list[str] | None:
    """The command that becomes the daemon, if `sys.executable` is an interpreter.

    In a frozen program, or one that embeds Python, it is the program itself.
    """
    is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()
    if is_frozen or "python" not in os.path.basename(sys.executable or ""):
        return None
    return [sys.executable, "-S", "-c", _LAUNCH, os.path.dirname(os.path.abspath(_native.__file__))]


def is_private(client: Client) -> bool:
    return client.origin[0].startswith(_PREFIX)


def warn_of_name(client: Client, kind: str, name: str) -> None:
    """Say, once, that a name on a private daemon does not reach other programs."""
    global _warned
    if _warned or not is_private(client):
        return
    _warned = True
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("brokerd."):
        level, frame = level + 1, frame.f_back
    warnings.warn(
        f"the {kind} {name!r} is on this program's private daemon, so other programs will not "
        "see it; to share it, start `brokerd` first",
        RuntimeWarning,
        stacklevel=level,
    )
