"""Numbered messages. Small and mixed ones are `bytes`, and large ones NumPy arrays of bytes."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .timing import Step

SMALL = 4096

Put = Callable[[Any], object]
Get = Callable[[], Any]

_SEQUENCE = struct.Struct("<Q")


def prepared(sizes: Sequence[int], count: int) -> list[bytes]:
    """Messages to send over and over: making each anew would cost as much as the fastest `put`."""
    return [_SEQUENCE.pack(n).ljust(sizes[n % len(sizes)], b"x") for n in range(count)]


def write(array: Any, sequence: int) -> Any:
    """Fills an array with the number's low byte, and starts it with the number."""
    array.fill(sequence & 0xFF)
    _SEQUENCE.pack_into(array, 0, sequence)
    return array


def check(array: Any, size: int, sequence: int) -> None:
    """Reads both ends of an array, or of a view of one."""
    (head,) = _SEQUENCE.unpack_from(array)
    if head != sequence or len(array) != size or array[-1] != sequence & 0xFF:
        raise ValueError(f"expected message {sequence} of {size} bytes, got {head} of {len(array)}")


def sender(put: Put, size: int, *, copies: bool) -> Step:
    """Writes arrays for `put`. If that `copies` before it returns, one array serves for all."""
    if copies:
        array = np.empty(size, np.uint8)
        return lambda sequence: put(write(array, sequence))
    return lambda sequence: put(write(np.empty(size, np.uint8), sequence))
