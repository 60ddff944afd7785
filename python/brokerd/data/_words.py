"""Integers in memory that a process shares with its children."""

import mmap
import os
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

from . import _memfd


class SharedWords:
    """Integers that a child's arguments share with it, and that can be read after its death."""

    def __init__(self, count: int, inherited: Any = None) -> None:
        self._file = inherited.detach() if inherited else _memfd.create("shared-words")
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, 8 * count)
        self.words = memoryview(mmap.mmap(self._file, 0)).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedWords, (len(self.words), DupFd(self._file))
