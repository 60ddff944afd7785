"""Tensors by value. Each kind is taken apart into plain CPU tensors, which `_storages` sends.

Where brokerd stands in for `multiprocessing`, a GPU's tensors are shared by torch's own reducers.
"""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from . import _packing, _shared_storages, _storages

Reducer = Callable[[Any], Any]

_reduce_as_usual = operator.methodcaller("__reduce_ex__", 5)


class Reducers(dict[type, Reducer]):
    """A dispatch table that also covers every subclass of `Tensor`."""

    def __missing__(self, kind: type) -> Reducer:
        if issubclass(kind, type):
            raise KeyError(kind)
        # Remembering the other types too keeps their instances from coming here.
        self[kind] = _reduce_subclass if issubclass(kind, _torch().Tensor) else _reduce_as_usual
        return self[kind]

    def __ror__(self, other: dict[type, Reducer]) -> Reducers:  # type: ignore[override]
        return Reducers({**other, **self})


@functools.cache
def _torch() -> Any:
    import torch

    return torch


@functools.cache
def reducers() -> dict[type, Reducer]:
    torch = _torch()
    return {
        torch.Tensor: _reduce,
        torch.nn.Parameter: _reduce,
        torch.UntypedStorage: _reduce_storage,
    }


def _reduce(tensor: Any) -> Any:
    torch = _torch()
    # Where it stands in for multiprocessing, torch also refuses a tensor with a history.
    is_special = not (tensor.is_cpu and tensor.is_leaf)
    if tensor.is_meta or (is_special and _packing.current.get().may_share()):
        return torch.multiprocessing.reductions.reduce_tensor(tensor)

    names = getattr(tensor, "names", ())
    is_parameter = type(tensor) is not torch.Tensor
    if is_parameter or tensor.requires_grad or any(names) or vars(tensor):
        bare = tensor.detach().rename(None) if any(names) else tensor.detach()
        details = (bare, names if any(names) else None, tensor.requires_grad, is_parameter)
        return _rebuild_details, details, vars(tensor) or None, None, None, _set_attributes

    if not tensor.is_cpu:
        return _reduce_on_device(tensor)
    if tensor.is_nested or tensor.layout is not torch.strided:
        return _reduce_other_layout(tensor)
    if tensor.is_quantized:
        return _reduce_quantized(tensor)
    if tensor.is_conj():
        return torch.Tensor.conj, (tensor.conj(),)
    if tensor.is_neg():
        return torch.Tensor._neg_view, (tensor._neg_view(),)
    if _shared_storages.stays_shared(storage := tensor.untyped_storage()):
        return _view, (storage, tensor.dtype, *_geometry(tensor))
    return _storages.reduce(tensor)


def _reduce_on_device(tensor: Any) -> Any:
    """A storage is pickled once for all views of the whole of it, such as tied weights."""
    is_plain = tensor.layout is _torch().strided and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    )
    if is_plain and tensor.nbytes >= (storage := tensor.untyped_storage()).nbytes():
        return _view, (storage, tensor.dtype, *_geometry(tensor))
    return _to_device, (tensor.cpu(), tensor.device)


def _to_device(tensor: Any, device: Any) -> Any:
    """A holder of GPUs sees only its own, which may be fewer than the sender's."""
    if device.type == "cuda" and device.index >= _torch().cuda.device_count():
        device = _torch().device("cuda")
    return tensor.to(device)


def _storage_on_device(contents: Any, device: Any) -> Any:
    return _to_device(contents, device).untyped_storage()


def _rebuild_details(
    tensor: Any, names: tuple[str, ...] | None, requires_grad: bool, is_parameter: bool
) -> Any:
    if names:
        tensor = tensor.refine_names(*names)
    if is_parameter:
        return _torch().nn.Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, object]) -> None:
    vars(tensor).update(attributes)


def _geometry(tensor: Any) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _view(storage: Any, dtype: Any, *geometry: object) -> Any:
    return _torch().empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def _reduce_storage(storage: Any) -> Any:
    """A storage on its own, or one in the pickle that a subclass has made for itself."""
    torch = _torch()
    if storage.device.type == "meta":
        return torch.multiprocessing.reductions.reduce_storage(storage)
    if storage.device.type != "cpu":
        return _storage_on_device, (_view(storage, torch.uint8).cpu(), storage.device)
    if _shared_storages.stays_shared(storage):
        return _shared_storages.reduce(storage)
    return torch.Tensor.untyped_storage, (_view(storage, torch.uint8),)


def _reduce_subclass(tensor: Any) -> Any:
    """Its own pickle, which has its type and state, but not with the whole of its storage."""
    torch, reduction = _torch(), tensor.__reduce_ex__(5)
    if reduction[0] is not torch._tensor._rebuild_from_type_v2:
        return reduction
    (rebuild, kind, args, state), theirs = reduction[1], torch._utils
    if rebuild in (theirs._rebuild_tensor_v2, theirs._rebuild_tensor_v3, theirs._rebuild_qtensor):
        rebuild, args = _same, (rebuild(*args),)
    elif rebuild is theirs._rebuild_sparse_tensor:
        rebuild = _rebuild_sparse
    return reduction[0], (rebuild, kind, args, state), *reduction[2:]


def _same(tensor: Any) -> Any:
    return tensor


def _reduce_other_layout(tensor: Any) -> Any:
    torch = _torch()
    if tensor.is_mkldnn:
        return torch.Tensor.to_mkldnn, (tensor.to_dense(),)
    rebuild, args = tensor.__reduce_ex__(5)
    return _rebuild_sparse if rebuild is torch._utils._rebuild_sparse_tensor else rebuild, args


def _rebuild_sparse(layout: Any, parts: tuple[Any, ...]) -> Any:
    """torch's own function keeps each result in a list, which only `torch.load` empties."""
    torch, options = _torch(), {"device": parts[0].device, "check_invariants": False}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def _reduce_quantized(tensor: Any) -> Any:
    torch, reduction = _torch(), tensor.__reduce_ex__(5)
    integers = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
    if tensor.dtype not in integers:
        # Several elements share each byte, so its storage travels whole.
        return reduction
    values = _view(tensor.untyped_storage(), integers[tensor.dtype], *_geometry(tensor))
    return _rebuild_quantized, (values, tensor.dtype, reduction[1][4])


def _rebuild_quantized(values: Any, dtype: Any, quantizer: tuple[Any, ...]) -> Any:
    torch = _torch()
    storage = torch.TypedStorage(wrap_storage=values.untyped_storage(), dtype=dtype, _internal=True)
    return torch._utils._rebuild_qtensor(
        storage, *_geometry(values), quantizer, False, OrderedDict()
    )
