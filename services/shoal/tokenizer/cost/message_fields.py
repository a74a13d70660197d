"""Measures a protobuf message without parsing it: two bytes on the wire can become a hundred in memory."""

from typing import cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from shoal.common.errors import invalid

MAX_FIELDS = 2**18
MAX_PACKED_NUMBERS = 2**22

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_CONTINUATION_BYTES = bytes(range(128, 256))


def check_fields_on_wire(data: bytes, message: type[Message]) -> None:
    """Raises INVALID_ARGUMENT as soon as a limit is passed, or the bytes turn out not to be a message."""
    fields = numbers = 0
    waiting = [(cast(Descriptor, message.DESCRIPTOR), 0, len(data))]
    while waiting:
        descriptor, at, end = waiting.pop()
        while at < end:
            tag, at = _varint(data, at)
            if (kind := tag & 7) == _VARINT:
                _, at = _varint(data, at)
            elif kind in _FIXED_BYTES:
                at += _FIXED_BYTES[kind]
            elif kind == _LENGTH_DELIMITED:
                length, start = _varint(data, at)
                at = start + length
                field = descriptor.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    waiting.append((field.message_type, start, at))
                elif field and field.type == FieldDescriptor.TYPE_INT32:
                    numbers += len(data[start:at].translate(None, _CONTINUATION_BYTES))
            else:
                raise invalid("the message is not valid protobuf")
            fields += 1
            if fields > MAX_FIELDS:
                raise invalid(f"the message is over the limit of {MAX_FIELDS:,} fields")
            if numbers > MAX_PACKED_NUMBERS:
                raise invalid(f"the message is over the limit of {MAX_PACKED_NUMBERS:,} token ids")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Decodes the varint at `at`, and returns it with the position after it."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise invalid("the message is not valid protobuf")
