"""NumPy arrays as out-of-band buffers.

NumPy's own reducer copies strided arrays and dates into the pickle, swaps big-endian bytes on the
way, and keeps an array read-only.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from ._packing import out_of_band

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Shape = SupportsIndex | Iterable[SupportsIndex]

# The type numbers of booleans, integers, floats and complex numbers, without the long doubles.
_PORTABLE = frozenset([*range(13), 14, 15, 23])


class Blank:
    """An array that is pickled before it exists, and then filled in the arena."""

    __slots__ = ("_ndarray", "dtype", "nbytes", "shape", "typed")

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        import numpy

        self.shape = shape
        self.dtype = numpy.dtype(dtype)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        if self.shape and min(self.shape) < 0:
            raise ValueError(f"the shape {self.shape} has a negative dimension")
        if self.dtype.hasobject:
            raise ValueError(
                f"{self.dtype} holds Python objects, so it cannot be loaned; use put()"
            )
        self._ndarray = numpy.ndarray
        self.typed = (self.dtype.str, self.shape, self.nbytes) if _is_portable(self.dtype) else None

    def over(self, memory: Any) -> NDArray[Any]:
        return self._ndarray(self.shape, self.dtype, memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (out_of_band(self.nbytes), self.dtype, self.shape, "C")


_remembered_blank: Callable[[tuple[int, ...], Any], Blank] = functools.lru_cache(maxsize=64)(Blank)


def blank(shape: Shape, dtype: DTypeLike) -> Blank:
    """A stream asks for the same one over and over, each time with the caches cold from filling."""
    try:
        lengths = tuple(map(operator.index, shape))  # type: ignore[arg-type]
    except TypeError:
        lengths = (operator.index(shape),)  # type: ignore[arg-type]
    # Equal instances of `numpy.dtype` can differ in their metadata.
    if isinstance(dtype, (type, str)):
        return _remembered_blank(lengths, dtype)
    return Blank(lengths, dtype)


def _is_portable(dtype: Any) -> bool:
    return dtype.num in _PORTABLE and dtype.names is None and dtype.metadata is None


def as_typed(array: Any) -> tuple[str, tuple[int, ...], object] | None:
    """An array in the encoding that other languages read, if that keeps all of it."""
    is_whole = _is_portable(array.dtype) and not array.flags.fnc
    return (array.dtype.str, array.shape, array) if is_whole else None


def reduce(array: NDArray[Any]) -> str | tuple[Any, ...]:
    dtype = array.dtype
    if dtype.hasobject or dtype.itemsize == 0:
        return array.__reduce_ex__(5)
    data, order = (array.T, "F") if array.flags.fnc else (array, "C")
    # A built-in type pickles far quicker as its letter.
    portable = dtype.char if dtype.isbuiltin == 1 and dtype.metadata is None else dtype
    return rebuild, (out_of_band(data), portable, array.shape, order)


def rebuild(memory: Any, dtype: DTypeLike, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    import numpy

    return numpy.ndarray(shape, dtype, memory, 0, None, order)
