"""Parses a message only if that takes memory in proportion to its size.

Two bytes on the wire can make protobuf build a whole structure, so the fields are counted first.
"""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

from .failures import invalid, too_large

# Of a whole request, its tensors' contents apart.
MAX_FIELDS = 16_384
# The elements of BYTES tensors, each of which becomes an object.
MAX_STRINGS = 1 << 20
# Of shapes and typed contents, where one byte may stand for eight.
MAX_INTEGER_BYTES = 8 << 20

# The wire types.
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

_INTEGERS = {Field.TYPE_INT32, Field.TYPE_INT64, Field.TYPE_UINT32, Field.TYPE_UINT64}


def parse(kind: Any, data: bytes) -> Any:
    try:
        _Tally(data).count(kind.DESCRIPTOR, 0, len(data))
        return kind.FromString(data)
    except (DecodeError, IndexError, UnicodeDecodeError):
        raise invalid("the request is not a message of the KServe v2 protocol") from None


class _Tally:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._fields = self._elements = self._integer_bytes = 0

    def count(self, descriptor: Any, at: int, end: int) -> None:
        fields, is_contents = descriptor.fields_by_number, descriptor.name == "Contents"
        while at < end:
            tag, start = self._varint(at)
            if tag & 7 == _VARINT:
                at = self._varint(start)[1]
            elif tag & 7 == _DELIMITED:
                length, start = self._varint(start)
                at = start + length
            elif tag & 7 in _FIXED_SIZES:
                at = start + _FIXED_SIZES[tag & 7]
            else:
                raise DecodeError
            if at > end:
                raise DecodeError
            self._add(is_contents)
            if tag & 7 == _DELIMITED and (field := fields.get(tag >> 3)) is not None:
                if field.message_type is not None:
                    self.count(field.message_type, start, at)
                elif field.type in _INTEGERS:
                    self._add_integers(at - start)

    def _add(self, is_element: bool) -> None:
        self._elements += is_element
        self._fields += not is_element
        if self._fields > MAX_FIELDS:
            raise too_large(f"the request has more than {MAX_FIELDS} fields; send fewer tensors")
        if self._elements > MAX_STRINGS:
            raise too_large(f"the request has more than {MAX_STRINGS} strings; split it")

    def _add_integers(self, size: int) -> None:
        self._integer_bytes += size
        if self._integer_bytes > MAX_INTEGER_BYTES:
            limit = MAX_INTEGER_BYTES >> 20
            raise too_large(f"the request has over {limit} MiB of integers; use raw_input_contents")

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte, at = self._data[at], at + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, at
        raise DecodeError
