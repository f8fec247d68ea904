"""A host compiler's own pointwise ops, each described by one row."""

import keyword
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rocfuse import mlir
from rocfuse.dialects import builder, formula_text, table
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.dispatch import PERF_CONFIG
from rocfuse.dialects.ops import formula
from rocfuse.dialects.ops.rules import broadcast
from rocfuse.dialects.syntax import unknown
from rocfuse.dialects.unknown_attributes import unknown_names
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DYNAMIC, TensorType
from rocfuse.types.extents.symbolic import symbols_in

_OUR_DIALECTS = ("hip", "rocfuse")


@dataclass(frozen=True)
class Pointwise:
    """An op that rocfuse does not know, and how to compute one element of it.

    Args:
        name: the op's full name, such as `acme.mish`.
        inputs: a name for each operand, separated by spaces.
        formula: a Python expression of the inputs and attributes; see docs/guide/embedding.md.
        attributes: the op's numeric attributes and their defaults, None for one that is required.
    """

    name: str
    inputs: str
    formula: str
    attributes: Mapping[str, float | None] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.name, self.inputs, self.formula)):
            raise Error("a pointwise op's name, inputs and formula must be strings")
        if not isinstance(self.attributes, Mapping) or not all(
            isinstance(default, int | float | None) for default in self.attributes.values()
        ):
            raise Error(f"the attributes of '{self.name}' must map names to numbers or None")
        if any(isinstance(n, int) and n.bit_length() > 1024 for n in self.attributes.values()):
            raise Error(f"an attribute of '{self.name}' has a default that is too large")
        object.__setattr__(self, "attributes", dict(self.attributes))
        dialect, _, rest = self.name.partition(".")
        is_ours = dialect in _OUR_DIALECTS and not unknown.is_unknown(self.name)
        if not dialect or not rest or is_ours or self.name in table.TABLE:
            wanted = "an op in a dialect of the host's, or of a hip op that rocfuse does not know"
            raise Error(f"'{self.name}' must be the name of {wanted}")
        names = (*self.inputs.split(), *self.attributes)
        if not 1 <= len(self.inputs.split()) <= formula.MOST_INPUTS:
            raise Error(f"'{self.name}' must have 1 to {formula.MOST_INPUTS} inputs")
        for name in names:
            is_word = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
            if not is_word or names.count(name) > 1:
                raise Error(f"{name!r} cannot name an input or an attribute of '{self.name}'")
        try:
            for call in formula_text.parse(self.formula, names)[0]:
                formula.function_named(call.function)
        except Error as error:
            raise Error(f"'{self.name}' has a formula that {error.message}") from None


def rows_by_name(rows: Iterable[Pointwise]) -> dict[str, Pointwise]:
    if not isinstance(rows, Sequence) or not all(isinstance(row, Pointwise) for row in rows):
        raise Error("ops must be a list or a tuple of rocfuse.embedding.Pointwise")
    found: dict[str, Pointwise] = {}
    for row in rows:
        if found.setdefault(row.name, row) != row:
            raise Error(f"there are two different rows for '{row.name}'")
    return found


def convert(function: ir.Operation, rows: Mapping[str, Pointwise]) -> list[Error]:
    """Make formulas of the function's own ops that have rows. Says why any had to be left."""
    left: list[Error] = []
    for block in function.regions[0].blocks:
        with builder.building_in(block) as build:
            for op in mlir.ops_in(block):
                if op.name in rows:
                    try:
                        _replace(op, rows[op.name], build)
                    except Error as error:
                        reason = error.message.removeprefix(f"'{formula.NAME}' op ")
                        complaint = mlir.error_at(op.location, f"'{op.name}' op {reason}")
                        if not isinstance(error, Unsupported):
                            raise complaint from None
                        left.append(complaint)
    return left


def result_type(op: ir.Operation, row: Pointwise) -> TensorType:
    """Broadcast the inputs' shapes. Where that gives 1, the result or destination decides."""
    inputs, declared = _inputs(op, row), mlir.type_of(op.result)
    shape = broadcast([(1,) * declared.rank, *(mlir.type_of(x).shape for x in inputs)])
    stated = [1 if n == DYNAMIC else n for n in declared.shape]
    if (destination := _destination(op, row)) is not None:
        stated = list(mlir.type_of(destination).shape)
    if len(stated) == len(shape):
        shape = tuple(wanted if n == 1 else n for n, wanted in zip(shape, stated))
    if DYNAMIC in shape:
        raise Unsupported("has an extent that does not follow from the shapes of the inputs")
    return TensorType(shape, declared.dtype)


def _destination(op: ir.Operation, row: Pointwise) -> ir.Value | None:
    number = (_context(op) is not None) + len(row.inputs.split())
    return op.operands[number] if number < len(op.operands) else None


def _context(op: ir.Operation) -> ir.Value | None:
    return next((x for x in list(op.operands)[:1] if str(x.type) == table.CONTEXT_TYPE), None)


def _inputs(op: ir.Operation, row: Pointwise) -> list[ir.Value]:
    """The inputs of an op that its row covers, if the extents of its result can be named."""
    operands, count = list(op.operands)[_context(op) is not None :], len(row.inputs.split())
    if len(operands) not in (count, count + 1):  # the last may be a destination
        raise Error(f"has {len(operands)} operand(s), but its row has {count}")
    if unknown.is_unknown(op.name) and len(operands) == count:
        raise Error(f"has {count - 1} input(s) and a destination, but its row has {count} input(s)")
    for value in (*operands, *op.results):
        if mlir.describe(value.type) is None:
            raise Unsupported(f"works on {value.type}, not on tensors")
    if len(op.results) != 1 or len(op.regions):
        raise Error("needs one result and no region")
    _require_named(*operands[:count])
    for name in unknown_names(op, row.attributes):
        raise Unsupported(f"has the attribute '{name}', which its row does not")
    return operands[:count]


def _require_named(*values: ir.Value) -> None:
    for value in values:
        if not mlir.type_of(value).is_static:
            raise Unsupported(f"works on {value.type}, whose extents have no names")


def _replace(op: ir.Operation, row: Pointwise, build: builder.Builder) -> None:
    inputs, context = _inputs(op, row), _context(op)
    _require_named(op.result)
    if (destination := _destination(op, row)) is not None and not _agrees(destination, op.result):
        raise Error(f"has a destination of {destination.type} for a result of {op.result.type}")
    settings = [f"{name} = {_setting(op, name, row.attributes[name])}" for name in row.attributes]
    attributes = {"formula": "; ".join((*settings, row.formula.strip())), "names": row.inputs}
    declared = mlir.type_of(op.result)
    with ir.InsertionPoint(op), op.location:
        value = (build if context is None else builder.Builder(context)).op(
            formula.NAME, *inputs, result=declared, origin=row.name, **attributes
        )
    if (given := mlir.type_of(value)) != declared:
        builder.erase_if_unused(value)
        raise Error(f"has a result of {declared}, but its formula gives {given}")
    if PERF_CONFIG in op.attributes:
        value.owner.attributes[PERF_CONFIG] = op.attributes[PERF_CONFIG]
    op.result.replace_all_uses_with(value)
    op.erase()


def _agrees(destination: ir.Value, result: ir.Value) -> bool:
    """A destination often spells an open extent in another way than the inputs do."""
    a, b = mlir.type_of(destination), mlir.type_of(result)
    alike = (m == n or DYNAMIC in (m, n) or symbols_in(m, n) for m, n in zip(a.shape, b.shape))
    return (a.rank, a.dtype) == (b.rank, b.dtype) and all(alike)


def _setting(op: ir.Operation, name: str, default: float | None) -> str:
    number = default
    if name in op.attributes:
        given = op.attributes[name]
        if not isinstance(given, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr):
            raise Error(f"needs a number for '{name}', not {given}")
        number = given.value
    if number is None:
        raise Error(f"needs the attribute '{name}'")
    if isinstance(number, int):
        return str(int(number))
    # An input may be called `inf` or `nan`, so those are spelled as arithmetic.
    if math.isnan(number):
        return "1e999 * 0"
    return repr(float(number)).replace("inf", "1e999")
