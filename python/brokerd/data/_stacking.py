"""Stacks examples with NumPy, and says exactly where they disagree."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def stack(examples: Sequence[Any], *, pad: bool = False, like_torch: bool = False) -> Any:
    """One example's structure, with a batch in place of each array or number.

    `like_torch` takes lists for structure instead of arrays, and turns tuples into lists.
    """
    return _stack(examples, "example", pad, like_torch)


def _stack(column: Sequence[Any], key: str, pad: bool, like_torch: bool) -> Any:
    def field(name: object) -> Any:
        return _stack([each[name] for each in column], f"{key}[{name!r}]", pad, like_torch)

    first = column[0]
    if isinstance(first, Mapping):
        _check_alike(key, "keys", [_keys(each) for each in column])
        return {name: field(name) for name in first}
    if isinstance(first, str | bytes):
        return list(column)
    if isinstance(first, tuple) or (like_torch and isinstance(first, list)):
        _check_alike(key, "lengths", [_length(each) for each in column])
        fields = [field(number) for number in range(len(first))]
        if hasattr(first, "_fields"):
            return type(first)(*fields)
        return fields if like_torch else tuple(fields)
    return _stack_arrays(column, key, pad)


def _keys(example: object) -> object:
    return set(example) if isinstance(example, Mapping) else type(example)


def _length(example: object) -> object:
    return len(example) if isinstance(example, tuple | list) else type(example)


def _check_alike(key: str, what: str, values: Sequence[object], advice: str = "") -> None:
    for value in values:
        if value != values[0]:
            raise ValueError(
                f"cannot stack {key}: it has the {what} {values[0]} and {value}{advice}"
            )


def _as_array(value: Any, key: str) -> Any:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"cannot stack {key}: it is a {type(value).__name__} whose items differ in shape, so "
            "it makes no array; give separate fields as a tuple or a dictionary"
        ) from error


def _stack_arrays(column: Sequence[Any], key: str, pad: bool) -> Any:
    torch = sys.modules.get("torch")
    if torch and all(isinstance(each, torch.Tensor) for each in column):
        library, arrays = torch, column
    else:
        library, arrays = np, [_as_array(each, key) for each in column]
    shapes = [tuple(array.shape) for array in arrays]
    if shapes.count(shapes[0]) == len(shapes):
        return np.array(arrays) if library is np else library.stack(arrays)
    if not pad or len(set(map(len, shapes))) > 1:
        odd = [shape for shape in shapes if not pad or len(shape) != len(shapes[0])]
        advice = "; padding cannot add a dimension" if pad else "; resize or pad them"
        _check_alike(key, "shapes", [shapes[0], *odd], advice)

    # An empty list has no type of its own, though NumPy calls it float.
    typed = [array for array in arrays if 0 not in array.shape] or arrays
    dtype = typed[0].dtype
    for other in {array.dtype for array in typed}:
        dtype = library.promote_types(dtype, other)
    batch = library.zeros((len(arrays), *map(max, zip(*shapes, strict=True))), dtype=dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return batch
