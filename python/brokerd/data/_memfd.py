"""Shared memory that has no name in /dev/shm, and so neither a quota nor a way to be left over."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create(label: str) -> int:
    # Builds of Python for old systems, such as conda's, have no `os.memfd_create`.
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file
