"""Declared attributes, between Python values and MLIR."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import extent_attributes
from rocfuse.dialects.definition import Attribute, Unsupported
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.extents.symbolic import possibly, symbols_in

_WRITERS: dict[str, Callable[[Any], ir.Attribute]] = {
    "i64": lambda number: mlir.i64(int(number)),
    "f32": lambda number: ir.FloatAttr.get(ir.F32Type.get(), number),
    "f64": lambda number: ir.FloatAttr.get(ir.F64Type.get(), number),
    "string": lambda text: ir.StringAttr.get(text),
    "bool": lambda flag: ir.BoolAttr.get(flag),
    "list": lambda numbers: ir.ArrayAttr.get([mlir.i64(int(n)) for n in numbers]),
    "dense_list": lambda numbers: ir.DenseI64ArrayAttr.get(list(numbers)),
    "extent": extent_attributes.write_extent,
    "extents": extent_attributes.write_extents,
}

_EXPECTED = {
    "i64": ("an integer", ir.IntegerAttr),
    "f32": ("a float", ir.FloatAttr),
    "f64": ("a float", ir.FloatAttr),
    "string": ("a string", ir.StringAttr),
    "bool": ("true or false", ir.BoolAttr),
    "list": ("a list of integers", ir.ArrayAttr),
    "dense_list": ("an array<i64>", ir.DenseI64ArrayAttr),
}


def write_attributes(
    declared: Mapping[str, Attribute], values: Mapping[str, Any]
) -> dict[str, ir.Attribute]:
    for name, value in values.items():
        numbers = value if isinstance(value, list | tuple) else [value]
        if "extent" not in declared[name].type and (symbols := symbols_in(*numbers)):
            raise Unsupported(f"needs a fixed '{name}', but it depends on {symbols[0]}")
    return {
        name: _WRITERS[declared[name].type](value)
        for name, value in values.items()
        if possibly(value != declared[name].default)
    }


def read_attributes(declared: Mapping[str, Attribute], present: Any) -> dict[str, Any]:
    """`present` is looked up by name, which also finds an unregistered op's properties."""
    values = {}
    for name, attribute in declared.items():
        if name in present:
            values[name] = _read(name, attribute, present[name])
        elif attribute.default is None:
            raise Error(f"needs the attribute '{name}'")
        elif attribute.type == "f32":
            values[name] = float(np.float32(attribute.default))
        else:
            values[name] = attribute.default
    return values


def _read(name: str, declared: Attribute, given: ir.Attribute) -> Any:
    if declared.type == "extent":
        return extent_attributes.read_extent(name, given)
    if declared.type == "extents":
        return extent_attributes.read_extents(name, given)
    description, expected = _EXPECTED[declared.type]
    is_list = expected is ir.ArrayAttr
    if not isinstance(given, expected) or (
        is_list and not all(isinstance(item, ir.IntegerAttr) for item in given)
    ):
        raise Error(f"needs {description} for '{name}', not {given}")
    if is_list:
        return tuple(item.value for item in given)
    return tuple(given) if expected is ir.DenseI64ArrayAttr else given.value
