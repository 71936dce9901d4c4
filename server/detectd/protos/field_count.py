"""Counts a message's fields before it is parsed.

An empty field is two bytes on the wire and eighty once parsed, so millions of them in a message
of legal size would take gigabytes.
"""

from collections.abc import Iterator
from itertools import islice

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from detectd.protos import wire

MAX_FIELDS = 10_000
_HARMLESS_BYTES = 256 << 10
_FIXED_BYTES = {wire.FIXED_64: 8, wire.FIXED_32: 4}


def has_too_many_fields(data: bytes | memoryview, descriptor: Descriptor) -> bool:
    """Nested fields count, and so does each dimension of a tensor, but not its elements."""
    if len(data) <= _HARMLESS_BYTES:
        return False
    return any(islice(_fields(memoryview(data), descriptor), MAX_FIELDS, None))


def _fields(data: memoryview, descriptor: Descriptor) -> Iterator[bool]:
    """Yield True for each field. Malformed data is left for the parser to refuse."""
    while data:
        yield True
        key, data = _varint(data)
        number, kind = divmod(key, 8)
        size = _FIXED_BYTES.get(kind, 0)
        if kind == wire.VARINT:
            _, data = _varint(data)
        elif kind == wire.DELIMITED:
            size, data = _varint(data)
            if field := descriptor.fields_by_number.get(number % (1 << 29)):
                if field.message_type:
                    yield from _fields(data[:size], field.message_type)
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
