"""A list that many processes read from one copy."""

import array
import mmap
import operator
import os
import pickle
import weakref
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, Self, SupportsIndex, TypeVar, overload

from .._errors import NotFound
from . import _memfd

T = TypeVar("T")


class SharedList(Sequence[T]):
    """A read-only list whose records are pickled once into shared memory.

    Reading a Python list writes reference counts, so each forked worker ends up with its own copy.
    Here each access makes a new object instead, and a pickle of the list is only a reference.
    """

    def __init__(self, records: Iterable[T] = ()) -> None:
        # It lives for a whole run, so it stays out of the arena, whose room is for batches.
        self._own(_memfd.create(f"shared-list-{os.urandom(8).hex()}"))
        offsets, end = array.array("Q", [0]), 0
        with open(self._file, "wb", buffering=1 << 20, closefd=False) as file:
            for record in records:
                try:
                    end += file.write(pickle.dumps(record, 5))
                except Exception as error:
                    error.add_note(f"in record {len(offsets) - 1} of the SharedList")
                    raise
                offsets.append(end)
            file.write(bytes(-end % offsets.itemsize))
            file.write(offsets)
        self._map(len(offsets) - 1)

    def _own(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file)

    def _map(self, length: int) -> None:
        self._length = length
        self._data = memoryview(mmap.mmap(self._file, 0, mmap.MAP_PRIVATE, mmap.PROT_READ))
        self._offsets = self._data[-8 * (length + 1) :].cast("Q")

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self._load(at) for at in range(self._length)[index]]
        at = operator.index(index)
        if not -self._length <= at < self._length:
            raise IndexError(f"index {at} is out of range for {self._length} records")
        return self._load(at % self._length)

    def __iter__(self) -> Iterator[T]:
        return map(self._load, range(self._length))

    def _load(self, at: int) -> T:
        record: T = pickle.loads(self._data[self._offsets[at] : self._offsets[at + 1]])
        return record

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} records in {len(self._data)} bytes>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> tuple[int, Any]:
        if get_spawning_popen() is not None:
            return self._length, DupFd(self._file)
        path = f"/proc/{os.getpid()}/fd/{self._file}"
        return self._length, (path, os.readlink(path))

    def __setstate__(self, state: tuple[int, Any]) -> None:
        length, source = state
        self._own(_reopen(*source) if isinstance(source, tuple) else source.detach())
        self._map(length)


def _reopen(path: str, name: str) -> int:
    """Open another process's file, if that descriptor still is the one with this random name."""
    try:
        place = os.open(path, os.O_PATH)
        try:
            if os.readlink(f"/proc/self/fd/{place}") == name:
                return os.open(f"/proc/self/fd/{place}", os.O_RDONLY)
        finally:
            os.close(place)
    except (FileNotFoundError, PermissionError):
        pass
    raise NotFound(
        "the pickle of a SharedList only refers to it, and the process that made the pickle no "
        "longer has it, or is another user's; keep it there, or save list(records) instead"
    )
