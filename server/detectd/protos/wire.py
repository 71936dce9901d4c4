"""Writes fields in protobuf's wire format, for the replies that every frame gets.

A message is its fields one after another, in any order. So the library serializes once what many
replies share, and each appends its own fields. That is several times faster than building it.
"""

from functools import lru_cache

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5  # These are protobuf's wire types.


def delimited(number: int, data: bytes) -> bytes:
    """Return a field that holds bytes, a string or a message."""
    return delimiter(number, len(data)) + data


@lru_cache(1024)
def delimiter(number: int, length: int) -> bytes:
    """Return what comes before a field's data, if that has this many bytes."""
    return key(number, DELIMITED) + _varint(length)


def key(number: int, wire_type: int) -> bytes:
    return _varint(number << 3 | wire_type)


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
