"""Between the protocol's tensors and NumPy's arrays."""

import math
import struct
from typing import Any

import numpy
from grpc import StatusCode
from numpy.typing import NDArray

from .._calls.models import DATATYPES
from .failures import Failure, invalid, quoted, too_large, unsupported
from .screening import MAX_STRINGS

Array = NDArray[Any]

# The most that every version of NumPy has.
_MAX_DIMENSIONS = 32

# It comes before each element of a BYTES tensor.
_LENGTH = struct.Struct("<I")

# Where typed contents hold each datatype, and as what. FP16 has no such place.
_CONTENTS = {
    "BOOL": ("bool_contents", "?"),
    **dict.fromkeys(["INT8", "INT16", "INT32"], ("int_contents", "i4")),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], ("uint_contents", "u4")),
    "INT64": ("int64_contents", "i8"),
    "UINT64": ("uint64_contents", "u8"),
    "FP32": ("fp32_contents", "f4"),
    "FP64": ("fp64_contents", "f8"),
    "BYTES": ("bytes_contents", "O"),
}

_DATATYPE_OF = {numpy.dtype(dtype).str[1:]: datatype for datatype, dtype in DATATYPES.items()}


def read_inputs(request: Any) -> dict[str, Array]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise invalid(f"there are {len(request.inputs)} inputs, but {len(raw)} raw_input_contents")
    arrays: dict[str, Array] = {}
    strings = 0
    for index, tensor in enumerate(request.inputs):
        try:
            if tensor.name in arrays:
                raise invalid("is given twice")
            data = raw[index] if raw else None
            array = arrays[tensor.name] = _read(tensor, data, MAX_STRINGS - strings)
            strings += array.size * array.dtype.hasobject
        except Failure as failure:
            raise Failure(failure.code, f"the input {quoted(tensor.name)} {failure}") from None
    return arrays


def _read(tensor: Any, data: bytes | None, max_strings: int) -> Array:
    datatype = tensor.datatype
    if datatype == "BF16":
        raise unsupported("is BF16, which NumPy does not have; send it as FP32")
    if datatype not in DATATYPES:
        raise invalid(f"has the datatype {quoted(datatype)}; use one of {', '.join(DATATYPES)}")
    if len(tensor.shape) > _MAX_DIMENSIONS:
        raise invalid(f"has {len(tensor.shape)} dimensions, and the most is {_MAX_DIMENSIONS}")
    shape = list(tensor.shape)
    if any(size < 0 for size in shape):
        raise invalid(f"has the shape {shape}, with a negative size")
    if data is None:
        flat = _from_contents(tensor.contents, datatype)
    elif tensor.contents.ListFields():
        raise invalid("has both contents and raw_input_contents; give one of them")
    elif datatype == "BYTES":
        flat = _split(data, max_strings)
    else:
        flat = _from_raw(data, datatype, shape)
    if flat.size != math.prod(shape):
        raise invalid(f"has {flat.size} elements, but its shape {shape} needs {math.prod(shape)}")
    try:
        return flat.reshape(shape)
    except ValueError:
        raise invalid(f"has the shape {shape}, which is too large even when empty") from None


def _from_raw(data: bytes, datatype: str, shape: list[int]) -> Array:
    dtype = numpy.dtype(DATATYPES[datatype])
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise invalid(f"has {len(data)} bytes, but {datatype} of shape {shape} needs {needed}")
    if datatype == "BOOL":
        # NumPy relies on every true value being 1.
        return numpy.frombuffer(data, numpy.uint8).astype(bool)
    return numpy.frombuffer(data, dtype)


def _from_contents(contents: Any, datatype: str) -> Array:
    name, held_as = _CONTENTS.get(datatype, ("raw_input_contents", DATATYPES[datatype]))
    given = {field.name: values for field, values in contents.ListFields()}
    values = given.pop(name, ())
    if given:
        raise invalid(f"has {', '.join(given)}, but {datatype} belongs in {name}")
    wide = numpy.fromiter(values, held_as, len(values))
    narrow = wide.astype(DATATYPES[datatype], copy=False)
    if narrow.itemsize < wide.itemsize and (outside := narrow != wide).any():
        raise invalid(f"has the value {wide[outside.argmax()]}, which is no {datatype}")
    return narrow


def _split(data: bytes, max_strings: int) -> Array:
    elements: list[bytes] = []
    end = 0
    while end + _LENGTH.size <= len(data):
        if len(elements) >= max_strings:
            raise too_large(f"takes the request past {MAX_STRINGS} strings; split it")
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        elements.append(data[start:end])
    if end != len(data):
        raise invalid(
            "ends within an element; each must be a length of 4 bytes, then as many bytes"
        )
    return numpy.fromiter(elements, object, len(elements))


def write_outputs(outputs: dict[str, object], response: Any) -> None:
    """Add a handler's outputs to a response."""
    for name, value in outputs.items():
        try:
            datatype, shape, data = _write(value)
        except (TypeError, ValueError) as error:
            text = f"the handler's output {quoted(name)} is no tensor: {error}"
            raise Failure(StatusCode.INTERNAL, text) from None
        response.outputs.add(name=name, datatype=datatype, shape=shape)
        response.raw_output_contents.append(data)


def _write(value: object) -> tuple[str, tuple[int, ...], bytes]:
    array = numpy.asarray(value)
    if array.dtype.kind in "OSTU":
        # NumPy's own strings drop the zeros at their ends, so these are taken from the value.
        return "BYTES", array.shape, _join(numpy.asarray(value, object))
    datatype = _DATATYPE_OF.get(array.dtype.str[1:])
    if datatype is None:
        raise TypeError(f"the protocol has no datatype for {array.dtype}")
    return datatype, array.shape, array.astype(DATATYPES[datatype], copy=False).tobytes()


def _join(elements: Array) -> bytes:
    parts: list[bytes | bytearray] = []
    for element in elements.flat:
        data = element.encode() if isinstance(element, str) else element
        if not isinstance(data, bytes | bytearray):
            raise TypeError(f"it holds {type(data).__name__}, where BYTES needs bytes or str")
        parts += _LENGTH.pack(len(data)), data
    return b"".join(parts)
