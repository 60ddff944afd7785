"""Numbered messages. Small ones are `bytes`, and large ones are NumPy arrays of bytes."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from .timing import Step

SMALL = 4096

_SEQUENCE = struct.Struct("<Q")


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


def sender(put: Callable[[Any], object], size: int, *, copies: bool) -> Step:
    """Writes messages for `put`. If that `copies` before it returns, one array serves for all."""
    if size <= SMALL:
        return lambda sequence: put(sequence.to_bytes(size, "big"))
    if copies:
        array = np.empty(size, np.uint8)
        return lambda sequence: put(write(array, sequence))
    return lambda sequence: put(write(np.empty(size, np.uint8), sequence))


def receiver(get: Callable[[], Any], size: int) -> Step:
    """Checks what `get` returns against what `sender` wrote."""

    def receive_bytes(sequence: int) -> None:
        if (message := get()) != sequence.to_bytes(size, "big"):
            raise ValueError(f"expected message {sequence}, got {message!r}")

    return receive_bytes if size <= SMALL else lambda sequence: check(get(), size, sequence)
