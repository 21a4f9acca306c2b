"""Ways to spoil a model file. Those that know its structure get past the first checks."""

import struct
import zlib
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from ort_convert.formats.onnx.raw_message import is_repeated
from ort_convert.formats.ort.generated.supplement_generated import Supplement
from ort_convert.formats.supplement.footer import CHECKED_FIELDS, FOOTER, HEADER

NUMBERS = (0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 16, 22, 64, 255, 2**15, 2**31 - 1, -1, -2, -(2**31))
LARGE_NUMBERS = (2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
TEXTS = ("", "x", "ai.onnx", "com.microsoft", "Constant", "If", "Loop", "Scan", "Cast", "\0\x1b[")


def spoil_bytes(data: bytes, random: Random) -> bytes:
    at, other = random.randrange(len(data)), random.randrange(len(data))
    return random.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :],
            data[:at] + random.randbytes(1) + data[at + 1 :],
            data[:at] + data[other : other + 8] + data[at + 8 :],
            data[:at] + data[other : other + 40] + data[at:],
            data[:at] + b"\xff" * 9 + b"\x01" + data[at + 1 :],
            data[: at + 1] + data[max(at + 1, other) :],
            data[: at + 1],
        ]
    )


def spoil_words(data: bytes, random: Random, start: int = 0) -> bytes:
    """Change one of a flatbuffer's numbers, or aim an offset at what another one points to."""
    words = range(start - start % 4, len(data) - 3, 4)
    at, other = random.choice(words), random.choice(words)
    old, their = (int.from_bytes(data[place : place + 4], "little") for place in (at, other))
    near = old + random.choice([-8, -4, -1, 1, 4, 8])
    new = random.choice([random.choice(NUMBERS), near, other + their - at, old & 0xFFFF, old >> 16])
    return data[:at] + struct.pack("<I", new % 2**32) + data[at + 4 :]


def spoil_supplement(data: bytes, random: Random) -> bytes:
    """Change the index or the footer, and make the checksum fit again."""
    start, index_length = data.rindex(HEADER), FOOTER.unpack(data[-FOOTER.size :])[2]
    end = len(data) - FOOTER.size + CHECKED_FIELDS.size
    head = data[:end]
    for _ in range(random.randint(1, 2)):
        head = spoil_words(head, random, len(data) - FOOTER.size - index_length)
    return _sealed(head + data[end:], start)


def spoil_recipes(data: bytes, random: Random) -> bytes:
    """Change a recipe's words, or the factors and residuals, and make the checksum fit again."""
    start, index_length = data.rindex(HEADER), FOOTER.unpack(data[-FOOTER.size :])[2]
    index_start = len(data) - FOOTER.size - index_length
    bindings: Any = Supplement
    index = bindings.GetRootAs(data[index_start:])
    first, end = start + len(HEADER), index.ChecksumsPosition()
    if not index.RecipesLength():
        return spoil_supplement(data, random)
    if first + 4 <= end and random.random() < 0.4:
        at, new = random.randrange(first, end - 3), random.randbytes(random.choice([1, 4]))
    else:
        words = index.RecipesAsNumpy()
        place = random.randrange(len(words))
        at = data.index(words.tobytes(), index_start) + 4 * place
        old = int(words[place])
        number = random.choice([random.choice(NUMBERS), old + 1, old - 1, old * 2, old // 2])
        new = struct.pack("<I", number % 2**32)
    return _sealed(data[:at] + new + data[at + len(new) :], start)


def _sealed(data: bytes, start: int) -> bytes:
    end = len(data) - FOOTER.size + CHECKED_FIELDS.size
    return data[:end] + struct.pack("<I", zlib.crc32(data[start:end])) + data[end + 4 :]


def spoil_fields(data: bytes, random: Random) -> bytes:
    """Edit fields anywhere in an ONNX model, which stays well-formed protobuf."""
    model = onnx.ModelProto.FromString(data)
    for _ in range(random.randint(1, 3)):
        parts = list(_messages(model))
        part = random.choice(parts)
        present = [field for field, _ in part.ListFields()]
        fields = present if present and random.random() < 0.8 else list(part.DESCRIPTOR.fields)
        field: Any = random.choice(fields)
        values = getattr(part, field.name)
        if random.random() < 0.15:
            part.ClearField(field.name)
        elif is_repeated(field) and values and random.random() < 0.3:
            del values[random.randrange(len(values))]
        elif field.message_type:
            alike = [other for other in parts if other.DESCRIPTOR is field.message_type]
            donor = random.choice(alike).SerializeToString() if alike else b""
            (values.add() if is_repeated(field) else values).ParseFromString(donor)
        elif not is_repeated(field):
            setattr(part, field.name, _scalar(field, parts, random))
        else:
            at = random.randint(0, len(values))
            if at < len(values):
                del values[at]
            values.insert(at, _scalar(field, parts, random))
    return model.SerializeToString()


def _messages(message: Message) -> Iterator[Message]:
    yield message
    field: Any
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if is_repeated(field) else [value]:
                yield from _messages(child)


def _scalar(field: Any, parts: list[Message], random: Random) -> Any:
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    if field.type == FieldDescriptor.TYPE_BYTES:
        return random.randbytes(random.choice([0, 1, 4, 8, 200]))
    if field.type == FieldDescriptor.TYPE_STRING:
        nodes = [part for part in parts if isinstance(part, onnx.NodeProto)]
        known = [name for node in nodes for name in (*node.input, *node.output)]
        if field.name == "op_type":
            known = [schema.name for schema in onnx.defs.get_all_schemas()]
        return random.choice([*TEXTS, *sorted(name for name in known if isinstance(name, str))])
    if field.type == FieldDescriptor.TYPE_INT64:
        return random.choice(NUMBERS + LARGE_NUMBERS)
    number = random.choice(NUMBERS)
    return abs(number) if field.type == FieldDescriptor.TYPE_UINT64 else number


Mutation = Callable[[bytes, Random], bytes]
MUTATIONS: dict[str, list[Mutation]] = {
    "onnx": [spoil_bytes, spoil_fields, spoil_fields],
    "plain": [spoil_bytes, spoil_words, spoil_words],
    "supplemented": [spoil_bytes, spoil_supplement, spoil_recipes],
}
