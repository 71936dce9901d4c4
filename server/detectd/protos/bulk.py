"""Tells whether a message is safe to parse: an empty field grows from two bytes to eighty."""

from collections.abc import Iterator
from itertools import islice

from google.protobuf.descriptor import Descriptor, FieldDescriptor

MOST_VALUES = 10_000
_HARMLESS_BYTES = 256 << 10
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}


def has_too_many_values(data: bytes, descriptor: Descriptor) -> bool:
    """Nested fields count, and so do the sides of a tensor's shape. Its elements do not."""
    if len(data) <= _HARMLESS_BYTES:
        return False
    return any(islice(_values(memoryview(data), descriptor), MOST_VALUES, None))


def _values(data: memoryview, descriptor: Descriptor) -> Iterator[bool]:
    """One True for each. What is malformed is left for the parser to refuse."""
    while data:
        yield True
        key, data = _varint(data)
        number, kind = divmod(key, 8)
        size = _FIXED_BYTES.get(kind, 0)
        if kind == _VARINT:
            _, data = _varint(data)
        elif kind == _DELIMITED:
            size, data = _varint(data)
            if field := descriptor.fields_by_number.get(number % (1 << 29)):
                if field.message_type:
                    yield from _values(data[:size], field.message_type)
                elif field.type == FieldDescriptor.TYPE_INT64:
                    yield from (True for _ in data[:size])
        data = data[size:]


def _varint(data: memoryview) -> tuple[int, memoryview]:
    value = length = 0
    for length, byte in enumerate(data[:10], 1):
        value |= (byte & 0x7F) << 7 * (length - 1)
        if byte < 0x80:
            break
    return value, data[length:]
