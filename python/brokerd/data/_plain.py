"""A dataset's or a sampler's state in types that survive JSON and `torch.load`, and back."""

import base64
from collections import OrderedDict, deque
from pathlib import PosixPath
from typing import Any

import numpy as np

from ._torch import torch

_TAG = "__brokerd__"

_MAPPINGS = (dict, OrderedDict)
_CONTAINERS = {kind.__name__: kind for kind in (*_MAPPINGS, tuple, set, frozenset)}


def encode(value: Any) -> Any:
    """Objects of other types than containers, paths, bytes, arrays and tensors stay as they are."""
    kind = type(value)
    if kind is list:
        return [encode(each) for each in value]
    if kind is dict and _TAG not in value and all(type(key) is str for key in value):
        return {key: encode(each) for key, each in value.items()}
    if kind in _CONTAINERS.values():
        return _tagged(kind.__name__, encode(list(value.items() if kind in _MAPPINGS else value)))
    if kind is deque:
        return _tagged("deque", encode([list(value), value.maxlen]))
    if kind is PosixPath:
        return _tagged("path", str(value))
    if kind is bytes:
        return _tagged("bytes", base64.b64encode(value).decode())
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        fields = [value.dtype.str, list(value.shape), encode(value.tobytes())]
        return _tagged("array" if kind is np.ndarray else "scalar", fields)
    if torch and kind is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16:
        return _tagged("tensor", encode(value.detach().numpy()))
    return value


def decode(plain: Any) -> Any:
    if type(plain) is list:
        return [decode(each) for each in plain]
    if type(plain) is not dict:
        return plain
    if _TAG not in plain:
        return {key: decode(each) for key, each in plain.items()}
    kind, value = plain[_TAG], decode(plain["value"])
    if kind == "bytes":
        return base64.b64decode(value)
    if kind in ("array", "scalar"):
        dtype, shape, data = value
        array = np.frombuffer(data, dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    if kind == "tensor":
        return torch.from_numpy(value)
    if kind == "deque":
        return deque(*value)
    return PosixPath(value) if kind == "path" else _CONTAINERS[kind](value)


def foreign_type(plain: Any) -> type | None:
    """The type of some object that `encode` had to leave as it was."""
    kind = type(plain)
    if kind not in (list, dict):
        return None if plain is None or kind in (bool, int, float, str) else kind
    return next(filter(None, map(foreign_type, plain.values() if kind is dict else plain)), None)


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": value}
