"""Dataclasses to and from a cache entry. It is no pickle, so reading one runs nothing.

An entry is the length of a MessagePack document, the document, and the bytes of its arrays.
"""

import dataclasses
import struct
from collections.abc import Mapping
from typing import Any, TypeVar

import msgpack
import numpy as np

from rocfuse.runtime.format import schema
from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import Symbolic
from rocfuse.types.extents.text import parse_list

Record = TypeVar("Record")

_LENGTH = struct.Struct("<Q")
_ARRAY, _LONG_INTEGER, _EXPRESSION = 1, 2, 3


def encode(record: object) -> list[memoryview]:
    """The parts of an entry. Arrays may stand in fields of type Any, and are not copied."""
    arrays: list[memoryview] = []
    end = 0

    def plain(value: Any) -> object:
        nonlocal end
        if isinstance(value, np.ndarray):
            arrays.append(raw_bytes(value).data)
            start, end = end, end + value.nbytes
            place = start, value.shape, DType.of(value.dtype).value
            return msgpack.ExtType(_ARRAY, msgpack.packb(place))
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Symbolic):
            return msgpack.ExtType(_EXPRESSION, repr(value).encode())
        if isinstance(value, int):
            return msgpack.ExtType(_LONG_INTEGER, b"%d" % value)
        return dict(value) if isinstance(value, Mapping) else value.value

    document = msgpack.packb(record, default=plain, unicode_errors="surrogatepass")
    return [memoryview(_LENGTH.pack(len(document))), memoryview(document), *arrays]


def decode(kind: type[Record], entry: memoryview | None) -> Record | None:
    """Return None if there is no entry, or it is of another kind. Arrays are views of the entry."""
    if entry is None:
        return None

    def extended(code: int, data: bytes) -> object:
        if code == _LONG_INTEGER:
            return int(data)
        if code == _EXPRESSION:
            return parse_list(data.decode())[0]
        start, shape, dtype = msgpack.unpackb(data)
        tensor = TensorType(tuple(shape), DType(dtype))
        return np.frombuffer(entry, tensor.dtype.numpy, tensor.size, end + start).reshape(shape)

    try:
        end = _LENGTH.size + _LENGTH.unpack_from(entry)[0]
        document = msgpack.unpackb(
            entry[_LENGTH.size : end],
            ext_hook=extended,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
        record: Record = schema.decode(kind, document, "entry")
    except (Error, TypeError, ValueError, struct.error):
        return None
    return record
