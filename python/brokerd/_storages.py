"""The memory under an item's CPU tensors, as one out-of-band buffer for each storage."""

import marshal
from typing import Any

from . import _packing
from ._layouts import Layout, View, arrange
from ._native import Memory


class _Storage:
    """Pickles as a storage that has only the bytes which the item's tensors need."""

    __slots__ = ("numbers", "parts", "source", "views")

    def __init__(self, source: Any) -> None:
        self.source = source
        self.views: list[View] = []
        self.numbers: list[int] = []
        self.parts: list[object] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_storage, (_packing.out_of_band(self.parts),)


class _Storages:
    """Pickles as the list of every tensor's layout, which is known only once all have been seen."""

    __slots__ = ("_layouts", "_parts", "_storages")

    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self._layouts: list[Layout] = []
        self._parts: list[object] = []

    def add(self, source: Any, view: View, is_contiguous: bool) -> tuple[_Storage, int]:
        if (storage := self._storages.get(source._cdata)) is None:
            storage = self._storages[source._cdata] = _Storage(source)
        number = len(self._layouts)
        self._layouts.append((0, view.strides))
        storage.views.append(view)
        storage.numbers.append(number)
        # The usual tensor is alone in its storage and contiguous, and needs no arranging.
        is_usual = is_contiguous and len(storage.views) == 1
        address = source.data_ptr() + view.offset
        storage.parts[:] = [(source, address, view.nbytes, (), ())] if is_usual else []
        return storage, number

    def finish(self) -> None:
        for storage in self._storages.values():
            if storage.parts:
                continue
            source = storage.source
            pieces, layouts = arrange(storage.views, source.nbytes())
            for offset, shape, strides, size in pieces:
                address = source.data_ptr() + offset
                storage.parts.append((source, address, 1, [*shape, size], [*strides, 1]))
            for number, layout in zip(storage.numbers, layouts, strict=True):
                self._layouts[number] = layout
        self._parts.append(marshal.dumps(self._layouts))

    def __reduce__(self) -> tuple[Any, ...]:
        return marshal.loads, (_packing.out_of_band(self._parts),)


def reduce(tensor: Any) -> tuple[Any, ...]:
    """The elements of a plain, strided CPU tensor, without its flags and attributes."""
    shape, source = tuple(tensor.shape), tensor.untyped_storage()
    if 0 in shape:
        return _rebuild_empty, (tensor.dtype, shape)
    size, is_contiguous = tensor.element_size(), tensor.is_contiguous()
    strides = [stride * size for stride in tensor.stride()]
    view = View(tensor.storage_offset() * size, shape, strides, size)
    end = view.offset + view.nbytes if is_contiguous else view.end
    if not tensor.data_ptr() or end > source.nbytes():
        raise ValueError(f"the tensor of shape {shape} has no memory, so it cannot be sent")
    storages = _packing.current.get().finisher(_Storages)
    storage, number = storages.add(source, view, is_contiguous)
    return _rebuild, (storage, storages, number, tensor.dtype, shape)


def _rebuild_storage(memory: Memory) -> Any:
    import torch

    # A tensor cannot be read-only. Writes to a view that others share land in pages of its own.
    return torch.frombuffer(memory.as_writable(), dtype=torch.uint8).untyped_storage()


def _rebuild_empty(dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.empty(shape, dtype=dtype, device="cpu")


def _rebuild(
    storage: Any, layouts: list[Layout], number: int, dtype: Any, shape: tuple[int, ...]
) -> Any:
    (offset, strides), size = layouts[number], dtype.itemsize
    tensor = _rebuild_empty(dtype, (0,))
    return tensor.set_(storage, offset // size, shape, [stride // size for stride in strides])
