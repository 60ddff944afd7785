"""The default collation, and the form of it that writes straight into the arena."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._packing import out_of_band
from . import _stacking
from ._torch import torch

# The trainer copies a field that the largest outweighs by this much, so keeping it pins nothing.
_SMALL_FIELD_RATIO = 16

# The types that NumPy and torch both have.
_COMMON_TYPES = frozenset(map(np.dtype, "?bBhilefdFD"))


def _collate_with_numpy(samples: Sequence[Any]) -> Any:
    return _stacking.stack(samples, like_torch=True)


def _keep(sample: Any) -> Any:
    return sample


default_collate: Callable[[Any], Any] = (
    torch.utils.data.default_collate if torch else _collate_with_numpy
)
default_convert: Callable[[Any], Any] = torch.utils.data.default_convert if torch else _keep


class Stack:
    """Arrays or tensors of one shape and type. It pickles as a blank, for `fill` to stack into."""

    __slots__ = ("_rows", "_shape", "is_small", "nbytes")

    def __init__(self, rows: Sequence[Any]) -> None:
        self._rows, self._shape = rows, (len(rows), *rows[0].shape)
        self.nbytes = math.prod(self._shape) * rows[0].itemsize
        self.is_small = False

    def __reduce__(self) -> tuple[Any, ...]:
        dtype = self._rows[0].dtype
        portable = dtype.char if isinstance(dtype, np.dtype) else dtype
        details = (portable, self._shape, self.is_small, torch is not None)
        return _rebuild, (out_of_band(self.nbytes), *details)

    def fill(self, memory: Any) -> None:
        dtype = self._rows[0].dtype
        if isinstance(dtype, np.dtype):
            count, length, *rest = self._shape
            np.concatenate(self._rows, out=np.ndarray((count * length, *rest), dtype, memory))
        else:
            torch.stack(self._rows, out=torch.frombuffer(memory, dtype=dtype).view(self._shape))


def _rebuild(memory: Any, dtype: Any, shape: tuple[int, ...], copy: bool, as_tensor: bool) -> Any:
    if isinstance(dtype, str):
        array = np.ndarray(shape, dtype, memory)
        array = array.copy() if copy else array
        return torch.from_numpy(array) if as_tensor else array
    if len(memory) == 0:
        return torch.empty(shape, dtype=dtype)
    tensor = torch.frombuffer(memory.as_writable(), dtype=dtype).view(shape).detach()
    return tensor.clone() if copy else tensor


def plan(samples: Sequence[Any]) -> tuple[Any, list[Stack]]:
    """What `default_collate` gives, but with stacks in place of arrays, listed in pickling order.

    Whatever is unusual or wrong is left to `default_collate`, so results and errors are its own.
    """
    stacks: list[Stack] = []
    try:
        batch = _plan(samples, stacks)
    except ValueError:
        # Only from the top can it say which field is wrong.
        batch = None
    if batch is None:
        return default_collate(samples), []
    largest = max((stack.nbytes for stack in stacks), default=0)
    for stack in stacks:
        stack.is_small = stack.nbytes * _SMALL_FIELD_RATIO <= largest
    return batch, stacks


def _plan(column: Sequence[Any], stacks: list[Stack]) -> Any:
    first = column[0]
    kind = type(first)
    if _is_customized(kind):
        return default_collate(column)
    if kind is dict and all(type(each) is dict and each.keys() == first.keys() for each in column):
        return {key: _plan([each[key] for each in column], stacks) for key in first}
    is_named = issubclass(kind, tuple) and hasattr(kind, "_make")
    if (is_named or kind in (tuple, list)) and all(len(each) == len(first) for each in column):
        fields = [_plan(field, stacks) for field in zip(*column, strict=True)]
        return kind._make(fields) if is_named else fields
    if _can_stack(column):
        stacks.append(Stack(column))
        return stacks[-1]
    return default_collate(column)


def _is_customized(kind: type) -> bool:
    """Whether the program has registered its own collation for a type with torch."""
    custom = torch and torch.utils.data._utils.collate.default_collate_fn_map.get(kind)
    return bool(custom) and not getattr(custom, "__module__", "").startswith(("torch.", __name__))


def _can_stack(rows: Sequence[Any]) -> bool:
    first = rows[0]
    kind = type(first)
    if kind is np.ndarray:
        is_plain = first.ndim > 0 and first.dtype in _COMMON_TYPES
    else:
        is_plain = bool(torch) and all(map(_is_plain_tensor, rows))
    if not is_plain:
        return False
    shape, dtype = first.shape, first.dtype
    return 0 not in shape and all(
        type(row) is kind and row.shape == shape and row.dtype == dtype for row in rows
    )


def _is_plain_tensor(row: Any) -> bool:
    return (
        type(row) is torch.Tensor
        and row.is_cpu
        and row.layout is torch.strided
        and not (row.requires_grad or row.is_nested or row.is_quantized)
    )


def keep_torch_out_of_dev_shm() -> None:
    """In a worker, torch's collation stacks into /dev/shm, and a `collate_fn` may call it."""
    theirs = torch.utils.data._utils.collate

    def stack(batch: Any, **options: Any) -> Any:
        if batch[0].is_nested or batch[0].layout is not torch.strided:
            return theirs.collate_tensor_fn(batch, **options)
        return torch.stack(batch)

    if not _is_customized(torch.Tensor):
        theirs.default_collate_fn_map[torch.Tensor] = stack
