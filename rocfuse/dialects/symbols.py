"""The symbols of a function or a kernel, and putting other expressions in their place."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import conditions, control, host, table
from rocfuse.dialects.attributes import read_attributes, write_attributes
from rocfuse.dialects.definition import Attribute, Op
from rocfuse.mlir import ir
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import substitute

_EXPRESSIONS = {
    name: {key: Attribute(a.type) for key, a in attributes.items() if "extent" in a.type}
    for name, attributes in (
        *((name, row.attributes) for name, row in table.TABLE.items()),
        (host.READ_BACK, host.READ_BACK_ATTRIBUTES),
        *control.ATTRIBUTES.items(),
        ("func.func", control.BODY_ATTRIBUTES | conditions.ATTRIBUTES),
    )
}
"""The attributes of each op that may hold symbols."""


def symbols_of(function: ir.Operation) -> list[Symbol]:
    """The symbols in the types and attributes of a function, a module or any op, by name."""
    ops = mlir.ops_within(function)
    tensors = map(mlir.describe, {value.type for op in ops for value in _defined_by(op)})
    extents = [n for tensor in tensors if tensor for n in tensor.shape]
    for op in ops:
        for given in read_attributes(_expressions_on(op), op.attributes).values():
            extents += given if isinstance(given, tuple) else [given]
    return symbols_in(*extents)


def symbol_sources(
    ops: Sequence[ir.Operation], hidden: Callable[[int], Iterable[Symbol]] = lambda _: ()
) -> list[list[int]]:
    """For each op of a block, the positions of the earlier ops that define symbols in it.

    Types name their symbols, so no operand shows that an op must wait for a read-back. `hidden`
    gives the symbols that the op at a position uses without showing them.
    """
    if not any(op.name in host.DEFINES_SYMBOLS for op in ops):
        return [[] for _ in ops]
    tensors = filter(None, (mlir.describe(x.type) for x in ops[0].block.arguments))
    given = {symbol.name for tensor in tensors for symbol in tensor.symbols}
    defined: dict[str, int] = {}
    sources = []
    for position, op in enumerate(ops):
        names = [x.name for x in (*symbols_of(op), *hidden(position)) if x.name not in given]
        sources.append(sorted({defined[name] for name in names if name in defined}))
        if op.name in host.DEFINES_SYMBOLS:
            defined = dict.fromkeys(names, position) | defined
    return sources


def substitute_in(function: ir.Operation, values: Mapping[str, int]) -> None:
    """Retype it in place. For a graph together with its kernels, give the module."""

    @cache
    def retyped(old: ir.Type) -> ir.Type:
        tensor = mlir.describe(old)
        return mlir.tensor_type(tensor.at(values)) if tensor and tensor.symbols else old

    with function.context, function.location:
        for op in mlir.ops_within(function):
            for value in _defined_by(op):
                value.set_type(retyped(value.type))
            declared = _expressions_on(op)
            new = _substituted(read_attributes(declared, op.attributes), values)
            for name, attribute in write_attributes(declared, new).items():
                op.attributes[name] = attribute
            if op.name == "func.func":
                old = op.attributes["function_type"].value
                sides = ([retyped(x) for x in side] for side in (old.inputs, old.results))
                op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*sides))


def pinned(op: Op, values: Mapping[str, int]) -> Op:
    """The view that the op would have after `substitute_in`."""
    expressions = {name: op[name] for name in _EXPRESSIONS.get(op.name, ())}
    return replace(
        op,
        types=[tensor.at(values) for tensor in op.types],
        attributes=op.attributes | _substituted(expressions, values),
        result_types=[tensor.at(values) for tensor in op.result_types],
    )


def _substituted(attributes: Mapping[str, Any], values: Mapping[str, int]) -> dict[str, Any]:
    return {
        name: tuple(substitute(n, values) for n in x)
        if isinstance(x, tuple)
        else substitute(x, values)
        for name, x in attributes.items()
    }


def _defined_by(op: ir.Operation) -> Iterator[ir.Value]:
    yield from op.results
    for region in op.regions:
        for block in region.blocks:
            yield from block.arguments


def _expressions_on(op: ir.Operation) -> dict[str, Attribute]:
    return {key: a for key, a in _EXPRESSIONS.get(op.name, {}).items() if key in op.attributes}
