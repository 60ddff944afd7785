"""Counts in a shared file, one for each process, which can be read while they run.

A count is stored plus one, so that zero means "not ready". `crates/common` has the Rust end.
"""

import mmap
from pathlib import Path

_WORDS_PER_SLOT = 16
"""Keeps the counts of two processes off each other's cache lines."""


def _words(directory: str | Path) -> memoryview:
    with Path(directory, "tally").open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")


def open_slot(directory: str, slot: int) -> memoryview:
    """A view whose first item is this process's count."""
    return _words(directory)[slot * _WORDS_PER_SLOT :]


class Tally:
    def __init__(self, directory: Path, slots: int) -> None:
        (directory / "tally").write_bytes(bytes(slots * _WORDS_PER_SLOT * 8))
        self._counts = _words(directory)[::_WORDS_PER_SLOT]

    def is_ready(self) -> bool:
        return all(self._counts)

    def read(self) -> list[int]:
        return self._counts.tolist()

    def since(self, earlier: list[int]) -> list[int]:
        return [now - then for now, then in zip(self.read(), earlier, strict=True)]
