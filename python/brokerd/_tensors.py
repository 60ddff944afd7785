"""CPU tensors as out-of-band buffers. All others go through torch's own reducers."""

import functools
from collections.abc import Callable
from typing import Any

from ._native import Memory
from ._packing import out_of_band


@functools.cache
def reducers() -> dict[type, Callable[[Any], Any]]:
    import torch

    return {torch.Tensor: _reduce, torch.nn.Parameter: _reduce}


def _reduce(tensor: Any) -> Any:
    import torch

    if (
        not tensor.is_cpu
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.is_quantized
        or not tensor.is_leaf
        or tensor.is_shared()
        or any(getattr(tensor, "names", ()))
    ):
        return torch.multiprocessing.reductions.reduce_tensor(tensor)

    data = tensor.detach().resolve_conj().resolve_neg()
    shape, strides = tuple(data.shape), data.stride()
    if data.numel() and not data.data_ptr():
        raise ValueError(f"the tensor of shape {shape} has no memory, so it cannot be sent")
    # Gathering in the order of the strides keeps a layout such as channels-last, and is quickest.
    axes = list(range(len(shape)))
    if not data.is_contiguous() and all(strides):
        axes.sort(key=lambda axis: -strides[axis])
    extents = [shape[axis] for axis in axes]
    part = (data, data.data_ptr(), data.element_size(), extents, [strides[axis] for axis in axes])
    is_parameter = type(tensor) is not torch.Tensor
    details = (tensor.dtype, shape, axes, tensor.requires_grad, is_parameter)
    return _rebuild, (out_of_band(part), *details)


def _rebuild(
    memory: Memory,
    dtype: Any,
    shape: tuple[int, ...],
    axes: list[int],
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    import torch

    if len(memory) == 0:
        tensor = torch.empty(shape, dtype=dtype)
    else:
        strides, step = [0] * len(shape), 1
        for axis in reversed(axes):
            strides[axis], step = step, step * shape[axis]
        # A tensor cannot be read-only, and a write to it must not reach other readers.
        flat = torch.frombuffer(memory if memory.writable else bytearray(memory), dtype=dtype)
        tensor = flat.as_strided(shape, strides).detach()
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor
