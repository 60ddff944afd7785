"""Takes items apart for the extension, which deals with `bytes` and plain data by itself."""

import copyreg
import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from . import _arrays, _frames, _packing, _tensors
from ._native import Handle, Memory

Reducers = dict[type, Callable[[Any], Any]]


def split(item: object, by_value: bool, sharing: bool | Handle) -> tuple[object, object, object]:
    """Either `(dtype, shape, data)` of a typed array, or `(pickle, buffers, contained handles)`."""
    if type(item) is _arrays.Blank and item.typed:
        return item.typed
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    if type(item) is ndarray and (typed := _arrays.as_typed(item)):
        return typed
    return split_pickle(item, by_value, sharing)


def split_pickle(
    item: object,
    by_value: bool,
    sharing: bool | Handle,
    make_pickler: Callable[[_packing.Packing, Reducers], pickle.Pickler] | None = None,
) -> tuple[object, object, object]:
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    reducers: Reducers = dict(copyreg.dispatch_table)
    # Everything that multiprocessing has its own reducers for comes with this module.
    if "socket" in sys.modules:
        reducers.update(_multiprocessing_reducers())
    if ndarray is not None:
        reducers[ndarray] = _arrays.reduce
    if "polars.functions" in sys.modules:
        reducers.update(_frames.reducers())
    if "torch.multiprocessing.reductions" in sys.modules:
        reducers = _tensors.Reducers(reducers)
        reducers.update(_tensors.reducers())

    packing = _packing.Packing(sharing)
    if by_value:
        from ._by_value import Pickler

        pickler: pickle.Pickler = (make_pickler or Pickler)(packing, reducers)
    else:
        pickler = pickle.Pickler(packing, 5, buffer_callback=packing.add_pickle_buffer)
        pickler.dispatch_table = reducers
    token = _packing.current.set(packing)
    try:
        pickler.dump(item)
    except BaseException:
        for undo in packing.finishers.get(_packing.Undoing, ()):
            undo()
        raise
    finally:
        _packing.current.reset(token)
    for finisher in packing.finishers.values():
        finisher.finish()
    return packing.chunks, packing.buffers, packing.contained


def join(data: Memory, buffers: list[Memory]) -> Any:
    try:
        return pickle.loads(data, buffers=buffers)
    finally:
        # A traceback keeps this frame, which must not keep the payload.
        del data, buffers


@functools.cache
def _multiprocessing_reducers() -> Reducers:
    """The live table with the reducers for connections, sockets and shared tensors."""
    from multiprocessing.reduction import ForkingPickler

    reducers: Reducers = vars(ForkingPickler)["_extra_reducers"]
    return reducers
