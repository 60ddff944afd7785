"""What a service tells the gateway: which tensors it takes and gives, and whether it streams."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

# The datatypes of the KServe protocol, and their NumPy types. Triton numbers them in this order.
DATATYPES = {
    "BOOL": "?",
    "UINT8": "u1",
    "UINT16": "<u2",
    "UINT32": "<u4",
    "UINT64": "<u8",
    "INT8": "i1",
    "INT16": "<i2",
    "INT32": "<i4",
    "INT64": "<i8",
    "FP16": "<f2",
    "FP32": "<f4",
    "FP64": "<f8",
    "BYTES": "O",
}

Tensors = Mapping[str, tuple[str, Sequence[int]] | tuple[str, Sequence[int], Literal["optional"]]]

# It begins the last line of `about`.
_PREFIX = "tensors: "

# A request with this header gets `StreamBegins` first, if the handler yields instead of returning.
ANNOUNCE_STREAM = "brokerd-announce-stream"


class StreamBegins:
    """The class itself is the response."""


class Tensor(NamedTuple):
    datatype: str
    # -1 stands for any size.
    shape: list[int]
    is_optional: bool


class Signature(NamedTuple):
    """A model's tensors by name. `None` is a side that is not declared."""

    inputs: dict[str, Tensor] | None = None
    outputs: dict[str, Tensor] | None = None


def declare(about: str, inputs: Tensors | None, outputs: Tensors | None) -> str:
    """The `about` of a service with these tensors."""
    if inputs is None and outputs is None:
        return about
    import json

    sides = {}
    for side, tensors in (("inputs", inputs), ("outputs", outputs)):
        if (checked := _check(side, tensors)) is not None:
            sides[side] = {
                name: [datatype, shape, "optional"] if is_optional else [datatype, shape]
                for name, (datatype, shape, is_optional) in checked.items()
            }
    return (about and f"{about}\n") + _PREFIX + json.dumps(sides)


def declared(about: str) -> Signature:
    """The inverse of `declare`. Any other text declares nothing."""
    line = about.rpartition("\n")[2]
    if not line.startswith(_PREFIX):
        return Signature()
    import json

    try:
        sides = dict(json.loads(line.removeprefix(_PREFIX)))
        return Signature(*(_check(side, sides.get(side)) for side in Signature._fields))
    except (TypeError, ValueError):
        return Signature()


def _check(side: str, tensors: Any) -> dict[str, Tensor] | None:
    if tensors is None:
        return None
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        example = {"image": ("FP32", [-1, 3])}
        raise TypeError(f"{side} must be a dictionary such as {example}, not {tensors!r}")
    return {name: _tensor(name, description) for name, description in tensors.items()}


def _tensor(name: str, description: Any) -> Tensor:
    match description:
        case [datatype, [*sizes], *rest] if rest in ([], ["optional"]):
            if not isinstance(datatype, str) or datatype not in DATATYPES:
                choices = ", ".join(DATATYPES)
                raise ValueError(f"{name!r} has the datatype {datatype!r}; use one of {choices}")
            if not all(hasattr(size, "__index__") and -1 <= size < 1 << 63 for size in sizes):
                raise ValueError(f"{name!r} has the shape {sizes}; give sizes, or -1 for any size")
            return Tensor(datatype, list(map(operator.index, sizes)), bool(rest))
    raise TypeError(
        f"{name!r} is declared as {description!r}; give a datatype and a shape, such as "
        "('FP32', [-1, 3])"
    )
