"""The bytes that Feast stores online: entity keys, and protobuf `Value` messages.

Feast builds a Python object for every list element, which is most of the time it takes to
materialize, and importing it takes seconds. Here whole columns are encoded by array operations.
The tests compare every type with Feast's own bytes.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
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
_BINARY = pa.large_binary()


def key_prefix(key: str) -> bytes:
    """How the entity keys of one join key begin, in Feast's third key format."""
    return struct.pack(f"<3I{len(key)}sI", 1, _STRING_KEY, len(key), key.encode(), _STRING_KEY)


def entity_key(prefix: bytes, entity: str) -> bytes:
    text = entity.encode()
    return prefix + len(text).to_bytes(4, "little") + text


def entity_keys(key: str, entities: Sequence[str]) -> list[bytes]:
    """`entity_key` of many entities of one join key."""
    text = pa.array(entities, _BINARY)
    return _as_bytes(_concatenated(key_prefix(key), _fixed(_sizes(text).astype("<u4")), text))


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
    if column.has_nulls():
        values = pc.if_else(column.is_not_null().to_arrow(), values, pa.scalar(b"", _BINARY))
    return _as_bytes(values)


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


def _list_messages(column: pl.Series) -> pa.Array:
    offsets = offsets_of(column.list.len().fill_null(0).cast(pl.Int64).to_numpy())
    flat = column.explode(empty_as_null=False, keep_nulls=False)
    if flat.dtype == pl.String:
        return _joined(_delimited(1, _utf8(flat)), offsets)
    elements = _varints(flat.to_numpy()) if flat.dtype == pl.Int64 else _fixed(flat.to_numpy())
    packed = _joined(elements, offsets)
    return pc.if_else(_sizes(packed) > 0, _delimited(1, packed), packed)


def _utf8(text: pl.Series) -> pa.Array:
    return text.fill_null("").to_arrow(compat_level=pl.CompatLevel.oldest()).cast(_BINARY)


def _delimited(number: int, payloads: pa.Array) -> pa.Array:
    return _tagged(number, _DELIMITED, _varints(_sizes(payloads)), payloads)


def _tagged(number: int, wire_type: int, *parts: pa.Array) -> pa.Array:
    return _concatenated(_varints(np.array([number << 3 | wire_type]))[0].as_py(), *parts)


def _concatenated(start: bytes, *parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(pa.scalar(start, _BINARY), *parts, pa.scalar(b"", _BINARY))


def _sizes(values: pa.Array) -> Ints:
    sizes: Ints = pc.binary_length(values).to_numpy()
    return sizes


def _as_bytes(values: pa.Array) -> list[bytes]:
    encoded: list[bytes] = values.to_numpy(zero_copy_only=False).tolist()
    return encoded


def _varints(numbers: Ints) -> pa.Array:
    """Seven bits a byte, lowest first, with the top bit set on all bytes but the last."""
    unsigned = numbers.astype(np.uint64)
    width = max(1, -(-int(unsigned.max(initial=0)).bit_length() // 7))
    septets = np.empty((width, len(numbers)), np.uint8)
    lengths = np.ones(len(numbers), np.int64)
    for position in range(width):
        more = unsigned > 0x7F
        septets[position] = unsigned.astype(np.uint8) | more.view(np.uint8) << 7
        lengths += more
        unsigned >>= 7
    if lengths.min(initial=width) == width:
        return _binary(np.arange(len(numbers) + 1) * width, septets.T.ravel())
    return _binary(offsets_of(lengths), septets.T[np.arange(width) < lengths[:, None]])


def _fixed(numbers: np.ndarray) -> pa.Array:
    return _binary(np.arange(len(numbers) + 1) * numbers.itemsize, numbers)


def _joined(elements: pa.Array, offsets: Ints) -> pa.Array:
    """Each run of elements, end to end."""
    _, starts, data = elements.buffers()
    return _binary(np.frombuffer(starts, np.int64)[offsets], data)


def _binary(offsets: Ints, data: Any) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(_BINARY, len(offsets) - 1, buffers)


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
