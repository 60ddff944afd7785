"""A dataset's or a sampler's state in types that survive JSON and `torch.load`, and back."""

import base64
from typing import Any

import numpy as np

from ._torch import torch

_TAG = "__brokerd__"


def encode(value: Any) -> Any:
    """Objects of other types than containers, bytes, arrays and tensors are left as they are."""
    kind = type(value)
    if kind is list:
        return [encode(each) for each in value]
    if kind is dict and _TAG not in value and all(type(key) is str for key in value):
        return {key: encode(each) for key, each in value.items()}
    if kind in (dict, tuple, set):
        return _tagged(kind.__name__, encode(list(value.items() if kind is dict else value)))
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
    return {"dict": dict, "tuple": tuple, "set": set}[kind](value)


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": value}
