"""The bytes that Feast stores online: entity keys, and protobuf `Value` messages.

Feast builds a Python object for every list element, which is most of the time it takes to
materialize, and importing it takes seconds. Here whole columns are encoded by array operations.
The tests compare every type with Feast's own bytes.
"""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from twotower_core.arrays import Ints
from twotower_core.ragged import offsets_of

_Field = descriptor_pb2.FieldDescriptorProto

# The fields of Feast's `Value` that we use: their numbers, and the type of an element.
_FIELDS: dict[pl.DataType, tuple[int, Any]] = {
    pl.String(): (2, _Field.TYPE_STRING),
    pl.Int64(): (4, _Field.TYPE_INT64),
    pl.Float64(): (5, _Field.TYPE_DOUBLE),
    pl.Boolean(): (7, _Field.TYPE_BOOL),
    pl.List(pl.String): (12, _Field.TYPE_STRING),
    pl.List(pl.Int64): (14, _Field.TYPE_INT64),
    pl.List(pl.Float64): (15, _Field.TYPE_DOUBLE),
    pl.List(pl.Float32): (16, _Field.TYPE_FLOAT),
}
_VARINT, _FIXED_64, _DELIMITED = 0, 1, 2
_STRING_KEY = 2


def key_prefix(key: str) -> bytes:
    """How the entity keys of one join key begin, in Feast's third key format."""
    return struct.pack(f"<3I{len(key)}sI", 1, _STRING_KEY, len(key), key.encode(), _STRING_KEY)


def entity_key(prefix: bytes, entity: str) -> bytes:
    text = entity.encode()
    return prefix + len(text).to_bytes(4, "little") + text


def entity_of(prefix: bytes, key: bytes) -> str:
    return key[len(prefix) + 4 :].decode()


def encode(column: pl.Series) -> list[bytes]:
    """One `Value` for each row. A null is the empty message, as in Feast."""
    number, _ = _FIELDS[column.dtype]
    if isinstance(column.dtype, pl.List):
        values = _delimited(number, _list_messages(column))
    elif column.dtype == pl.String:
        values = _delimited(number, _utf8(column))
    elif column.dtype == pl.Float64:
        values = _tagged(number, _FIXED_64, _fixed(column.to_numpy()))
    else:
        values = _tagged(number, _VARINT, _varints(column.cast(pl.Int64).fill_null(0).to_numpy()))
    encoded: list[bytes] = values.zip_with(column.is_not_null(), pl.Series([b""])).to_list()
    return encoded


def decode(values: Iterable[bytes | None], dtype: pl.DataType) -> list[Any]:
    """Python values. One that is missing, or of another type, is None."""
    name = _NAMES[dtype]
    messages = (_Value.FromString(value or b"") for value in values)
    found = [getattr(message, name) if message.HasField(name) else None for message in messages]
    if isinstance(dtype, pl.List):
        return [None if each is None else each.val[:] for each in found]
    return found


def decode_lists(values: Iterable[bytes | None], dtype: pl.DataType) -> tuple[list[int], Any]:
    """The lists' lengths, and all their elements as one sequence that numpy reads quickly."""
    message = _Value()
    elements = getattr(message, _NAMES[dtype]).val
    lengths = []
    for value in values:
        before = len(elements)
        message.MergeFromString(value or b"")  # Merging appends to a repeated field.
        lengths.append(len(elements) - before)
    return lengths, elements


def _list_messages(column: pl.Series) -> pl.Series:
    offsets = offsets_of(column.list.len().fill_null(0).cast(pl.Int64).to_numpy())
    flat = pl.Series(column.to_arrow().flatten())
    if flat.dtype == pl.String:
        return _joined(_delimited(1, _utf8(flat)), offsets)
    elements = _varints(flat.to_numpy()) if flat.dtype == pl.Int64 else _fixed(flat.to_numpy())
    packed = _joined(elements, offsets)
    return _delimited(1, packed).zip_with(packed.bin.size() > 0, packed)


def _utf8(text: pl.Series) -> pl.Series:
    return text.fill_null("").cast(pl.Binary)


def _delimited(number: int, payloads: pl.Series) -> pl.Series:
    return _tagged(number, _DELIMITED, _varints(payloads.bin.size().to_numpy()) + payloads)


def _tagged(number: int, wire_type: int, payloads: pl.Series) -> pl.Series:
    return _varints(np.array([number << 3 | wire_type])) + payloads


def _varints(numbers: Ints) -> pl.Series:
    """Seven bits a byte, lowest first, with the top bit set on all bytes but the last."""
    unsigned = numbers.astype(np.uint64)
    width = max(1, -(-int(unsigned.max(initial=0)).bit_length() // 7))
    septets = np.empty((len(numbers), width), np.uint8)
    lengths = np.ones(len(numbers), np.int64)
    for position in range(width):
        more = unsigned > 0x7F
        septets[:, position] = unsigned.astype(np.uint8) | more.view(np.uint8) << 7
        lengths += more
        unsigned >>= 7
    return _binary(offsets_of(lengths), septets[np.arange(width) < lengths[:, None]])


def _fixed(numbers: np.ndarray) -> pl.Series:
    return _binary(np.arange(len(numbers) + 1) * numbers.itemsize, numbers)


def _joined(elements: pl.Series, offsets: Ints) -> pl.Series:
    """Each run of elements, end to end."""
    array = elements.to_arrow(compat_level=pl.CompatLevel.oldest())
    _, starts, data = array.buffers()
    return _binary(np.frombuffer(starts, np.int64)[offsets], data)


def _binary(offsets: Ints, data: Any) -> pl.Series:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pl.Series(pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers))


def _value_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="value.proto")
    value = file.message_type.add(name="Value")
    for dtype, (number, element) in _FIELDS.items():
        field = value.field.add(name=_NAMES[dtype], number=number, type=element)
        if isinstance(dtype, pl.List):
            field.type, field.type_name = _Field.TYPE_MESSAGE, f"List{number}"
            elements = file.message_type.add(name=field.type_name)
            elements.field.add(name="val", number=1, type=element, label=_Field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Value"))


_NAMES = {dtype: f"field_{number}" for dtype, (number, _) in _FIELDS.items()}
_Value = _value_class()
