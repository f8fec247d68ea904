"""The manifest's dataclasses to and from JSON data. Their annotations are the schema.

msgspec cannot do this: it refuses a Symbolic for an int, and ignores a dataclass's unknown fields.
"""

import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import Symbolic

ADDED = {"added": True}
"""The metadata of a field that files from an earlier release lack. It has its default in those,
and is not written while it is None.
"""


def encode(value: object) -> Any:
    """The `default` of `json.dumps` for a manifest."""
    if dataclasses.is_dataclass(value):
        # Code is no JSON: the archive gives it members of its own.
        items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            field.name: v
            for field, v in items
            if not isinstance(v, bytes) and not (v is None and field.metadata == ADDED)
        }
    if isinstance(value, DType):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    raise Error(f"the manifest holds a {type(value).__name__}, which is not JSON data")


def decode(schema: Any, data: Any, where: str) -> Any:
    """A value of the type `schema`. This recurses as deep as the schema, whatever the data."""
    origin, arguments = get_origin(schema), get_args(schema)
    if schema is Any or type(data) is schema or (schema is int and type(data) is Symbolic):
        return data
    if origin is UnionType and type(data) in arguments:
        return data
    if origin is UnionType and arguments[1:] == (NoneType,):
        return decode(arguments[0], data, where)
    if origin is Literal and data in arguments:
        return data
    if schema is DType and data in [dtype.value for dtype in DType]:
        return DType(data)
    if origin is tuple and isinstance(data, list):
        schemas = arguments[:1] * len(data) if arguments[-1] is ... else arguments
        if len(schemas) == len(data):
            return tuple(decode(s, data[i], f"{where}[{i}]") for i, s in enumerate(schemas))
    if origin is Mapping and isinstance(data, dict):
        return {key: decode(arguments[1], item, f"{where}[{key!r}]") for key, item in data.items()}
    if isinstance(schema, type) and dataclasses.is_dataclass(schema) and isinstance(data, dict):
        fields = _fields(schema)
        added = {x.name for x in dataclasses.fields(schema) if x.metadata == ADDED}
        for name in sorted((fields.keys() ^ data.keys()) - added):
            problem = "lacks the" if name in fields else "has the unknown"
            raise Error(f"invalid program: {where} {problem} field {name!r}")
        return schema(**{k: decode(fields[k], x, f"{where}.{k}") for k, x in data.items()})
    raise Error(f"invalid program: {where} cannot be {reprlib.repr(data)}")


_fields = functools.cache(get_type_hints)
