"""The processes below this one: finding them, reading their costs and ending them."""

import contextlib
import ctypes
import os
import resource
import signal
import time
from collections.abc import Iterable, Set
from pathlib import Path

Figures = dict[str, float]

_PR_SET_CHILD_SUBREAPER = 36
_PARENT, _REAPED_USER, _REAPED_SYSTEM = 1, 13, 14
_GONE = (FileNotFoundError, ProcessLookupError)


def prepare() -> None:
    """Makes this process adopt orphans, so that a daemon that detaches is counted and ended."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("the kernel refuses to let this process adopt orphans")
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _stat(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def descendants(excluding: Set[int] = frozenset(), root: int | None = None) -> set[int]:
    """Everything below this process or `root`, but for `excluding` and what is below those."""
    parents = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(*_GONE, PermissionError):
            parents[pid] = int(_stat(pid)[_PARENT])
    found: set[int] = set()
    generation = {root or os.getpid()}
    while generation:
        generation = {pid for pid, parent in parents.items() if parent in generation} - excluding
        found |= generation
    return found


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time of all their threads, and of the children that they have reaped."""
    total = 0.0
    for pid in pids:
        with contextlib.suppress(OSError):
            stat = _stat(pid)
            ticks = int(stat[_REAPED_USER]) + int(stat[_REAPED_SYSTEM])
            # What clock_getcpuclockid(3) gives. It is exact, where /proc counts in ticks.
            total += time.clock_gettime(~pid << 3 | 2) + ticks / os.sysconf("SC_CLK_TCK")
    return total


def _mapped_bytes(pid: int, *fields: str) -> int:
    rows = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(row[1]) << 10 for row in rows if row[0] in fields)


def resident_bytes(pid: int) -> int:
    return _mapped_bytes(pid, "Rss:")


def memory_bytes(pids: Iterable[int]) -> int:
    """Their private and shared memory, without program files. A shared page counts once."""
    total = 0
    for pid in pids:
        with contextlib.suppress(*_GONE):
            total += _mapped_bytes(pid, "Pss_Anon:", "Pss_Shmem:")
    return total


def descriptors(pids: Iterable[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(*_GONE, PermissionError):
            total += len(os.listdir(f"/proc/{pid}/fd"))
    return total


def end_descendants(excluding: Set[int]) -> None:
    while pids := descendants(excluding):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
