"""State in a function: the arguments that live from run to run, and the op that changes one."""

from collections.abc import Mapping
from typing import Any

from rocfuse import mlir
from rocfuse.dialects.attributes import read_attributes, write_attributes
from rocfuse.dialects.definition import Attribute
from rocfuse.dialects.ops.caches import STORE
from rocfuse.mlir import ir
from rocfuse.support.errors import Error

STORED = "rocfuse.stored"
"""Gives a state argument as it is once a kernel has written the `rocfuse.store` that it is passed.

It costs no launch. It has no row, so planners keep the store out of the kernels that read it.
"""
STATE = "rocfuse.state"
"""Marks an argument of the model's function that is kept from run to run. It holds `FIELDS`."""
FIELDS = {
    "output": Attribute("string", ""),
    "axis": Attribute("i64", 0),
    "length": Attribute("extent", 0),
    "growth": Attribute("extent", 0),
}
"""The output that it stands for. A cache also has the rows that it holds and gains on `axis`."""
REQUESTED = "rocfuse.requested_state"
"""A function's attribute that gives `--update-in-place` the input for each of some outputs."""
LENGTH = "rocfuse.length"
"""Marks a kernel's argument that holds the value of the symbol that this names."""
SETS_FAILED = "rocfuse.sets_failed"
"""Marks a kernel that sets the word `rocfuse.failed` whenever it records a fault."""
COMMITS = "rocfuse.commits"
"""Marks a dispatch that advances the state, and so must come after all other work."""


def stored(buffer: ir.Value, rows: ir.Value) -> ir.Value:
    return mlir.create(STORED, [buffer, rows], buffer.type)


def verify_stored(op: ir.Operation) -> None:
    if len(op.operands) != 2 or list(op.results.types) != [op.operands[0].type]:
        raise Error("needs a buffer and rows, and one result of the buffer's type")
    if not isinstance(op.operands[0], ir.BlockArgument):
        raise Error("needs an argument of the function for its buffer")


def destination_of(rows: ir.Value) -> ir.Value | None:
    """The state that a kernel's result is written into."""
    users = (use.owner.operation for use in rows.uses if use.operand_number == 1)
    return next((op.operands[0] for op in users if op.name == STORED), None)


def marks_of(function: ir.Operation, key: str) -> dict[ir.Value, ir.Attribute]:
    """The arguments that have an attribute, and its values."""
    listed = function.attributes.get("arg_attrs") or ()
    return {x: own[key] for x, own in zip(mlir.body_of(function).arguments, listed) if key in own}


def mark(argument: ir.Value, marks: Mapping[str, ir.Attribute]) -> None:
    function, count = argument.owner.owner.operation, len(argument.owner.arguments)
    listed = [{x.name: x.attr for x in own} for own in function.attributes.get("arg_attrs") or ()]
    listed += [{} for _ in range(count - len(listed))]
    listed[argument.arg_number] |= marks
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, listed)))


def request(function: ir.Operation, pairs: Mapping[str, str]) -> None:
    if pairs:
        names = {output: ir.StringAttr.get(name) for output, name in pairs.items()}
        function.attributes[REQUESTED] = ir.DictAttr.get(names)


def take_request(function: ir.Operation) -> dict[str, str]:
    if (given := function.attributes.get(REQUESTED)) is None:
        return {}
    if not isinstance(given, ir.DictAttr) or not all(
        isinstance(x.attr, ir.StringAttr) for x in given
    ):
        raise mlir.error_at(function.location, f"'{REQUESTED}' needs a dictionary of names")
    del function.attributes[REQUESTED]
    return {x.name: x.attr.value for x in given}


def declare(argument: ir.Value, name: str, **fields: Any) -> None:
    described = ir.DictAttr.get(write_attributes(FIELDS, fields))
    mark(argument, {"onnx.name": ir.StringAttr.get(name), STATE: described})


def declared_in(function: ir.Operation) -> dict[ir.Value, dict[str, Any]]:
    """The function's state arguments, each with its `FIELDS`."""
    found = {}
    for argument, given in marks_of(function, STATE).items():
        if not isinstance(given, ir.DictAttr):
            raise mlir.error_at(function.location, f"'{STATE}' needs a dictionary")
        found[argument] = read_attributes(FIELDS, {x.name: x.attr for x in given})
    return found


def remove_from_kernel(kernel: ir.Operation) -> None:
    """It keeps its arguments, but loads no length and writes into no cache."""
    if marks_of(kernel, LENGTH):
        del kernel.attributes["arg_attrs"]
    for op in (op for op in mlir.own_ops(kernel) if op.name == STORE):
        op.result.replace_all_uses_with(op.operands[1])


def lengths_in(kernel: ir.Operation) -> dict[str, int]:
    """For each symbol that a kernel loads, the number of the argument that holds it."""
    marks = marks_of(kernel, LENGTH)
    for argument, name in marks.items():
        if not isinstance(name, ir.StringAttr) or str(argument.type) != "tensor<i64>":
            raise mlir.error_at(kernel.location, f"'{LENGTH}' needs a name, and a tensor<i64>")
    return {name.value: argument.arg_number for argument, name in marks.items()}
