"""What of an object goes into its pickle, and whether that can change."""

import contextlib
import itertools
import operator
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, ModuleType
from types import SimpleNamespace as Namespace
from typing import Any

from .._by_value import is_importable
from .._native import Memory, checksum

CODE = (FunctionType, type, ModuleType)


class Summer(pickle.Pickler):
    """Takes the checksum of a pickle. What must not be pickled for that is only `left_out`."""

    def __init__(self, value: object) -> None:
        self.sum = self.size = 0
        self.left_out: list[object] = []
        super().__init__(Namespace(write=self._add), 5, buffer_callback=self._add)
        self.dump(value)

    def _add(self, data: Any) -> None:
        self.sum, self.size = checksum(data, self.sum), self.size + memoryview(data).nbytes

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_local = issubclass(kind, CODE) and not is_importable(value)
        if is_local or is_ours(kind) or issubclass(kind, ModuleType):
            self.left_out.append(value)
            return int, (id(value),)
        if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
            # torch's own pickle has its address, which is new each time if it is made for that.
            with contextlib.suppress(Exception):
                data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                return list, ((data, value.device, value.shape, value.dtype, value.requires_grad),)
        return NotImplemented


def pickles_itself(kind: Any) -> bool:
    return (
        kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    )


def sum_of(value: object) -> int:
    return Summer(value).sum


def is_ours(kind: type) -> bool:
    """A queue, a reference and the like are the same thing for as long as they live."""
    return str(kind.__module__).partition(".")[0] == "brokerd"


def is_value_type(kind: Any) -> bool:
    """Such as a date, a path or a NumPy scalar, which are too many and too constant to watch."""
    package = str(kind.__module__).partition(".")[0]
    is_known = package in sys.stdlib_module_names or (
        package == "numpy" and kind.__name__ != "void"
    )
    return is_known and kind.__hash__ not in (None, object.__hash__)


form_of_array: Callable[[Any], object] = operator.attrgetter("shape", "dtype", "dtype.names")


def form_of_tensor(tensor: Any) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def is_its_attributes(value: Any) -> bool:
    """Whether the state that it gives to pickle has nothing else that could change."""
    try:
        state, attributes = value.__getstate__(), vars(value)
    except Exception:
        return False
    return type(state) is dict and all(
        it is attributes.get(name) or it is None or (name not in attributes and type(it) is str)
        for name, it in state.items()
    )


def is_constant(array: Any) -> bool:
    """Whether its memory can never be written to, as that of a stored array."""
    while hasattr(array, "flags"):
        array = array.base
    return type(array) in (bytes, Memory) and memoryview(array).readonly


def slots_of(kind: type) -> list[str]:
    if not hasattr(kind, "__slots__"):
        return []
    members = itertools.chain.from_iterable(vars(base).items() for base in kind.__mro__)
    return [name for name, member in members if type(member) is MemberDescriptorType]
