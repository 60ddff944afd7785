"""NumPy arrays as out-of-band buffers.

NumPy's own reducer copies strided arrays and dates into the pickle, swaps big-endian bytes on the
way, and keeps an array read-only.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from ._packing import out_of_band

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Shape = SupportsIndex | Iterable[SupportsIndex]

# The type numbers of booleans, integers, floats and complex numbers, without the long doubles.
_PORTABLE = frozenset([*range(13), 14, 15, 23])


class Blank:
    """An array that is pickled before it exists, and then filled in the arena."""

    __slots__ = ("dtype", "nbytes", "shape")

    def __init__(self, shape: Shape, dtype: DTypeLike) -> None:
        import numpy

        try:
            self.shape = tuple(map(operator.index, shape))  # type: ignore[arg-type]
        except TypeError:
            self.shape = (operator.index(shape),)  # type: ignore[arg-type]
        self.dtype = numpy.dtype(dtype)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        if self.shape and min(self.shape) < 0:
            raise ValueError(f"the shape {self.shape} has a negative dimension")
        if self.dtype.hasobject:
            raise ValueError(
                f"{self.dtype} holds Python objects, so it cannot be loaned; use put()"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (out_of_band(self.nbytes), self.dtype, self.shape, "C")


def as_typed(array: Any) -> tuple[str, tuple[int, ...], object] | None:
    """An array or a blank in the encoding that other languages read, if that keeps all of it."""
    dtype = array.dtype
    if dtype.num not in _PORTABLE or dtype.names is not None or dtype.metadata is not None:
        return None
    if type(array) is Blank:
        return dtype.str, array.shape, array.nbytes
    return None if array.flags.fnc else (dtype.str, array.shape, array)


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
