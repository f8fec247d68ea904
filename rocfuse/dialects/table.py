"""The op table: every op that rocfuse compiles, and how to view and build one."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.attributes import read_attributes, write_attributes
from rocfuse.dialects.definition import Definition, Kind, Op, Trait, Unsupported
from rocfuse.dialects.dispatch import PERF_CONFIG
from rocfuse.dialects.ops import (
    attention,
    caches,
    contractions,
    conv_transpose,
    formula,
    gathers,
    gradients,
    norms,
    opaque,
    ordered,
    packed,
    pointwise,
    precise,
    random,
    recurrences,
    reductions,
    roi_align,
    rules,
    sources,
    views,
    windows,
)
from rocfuse.dialects.unknown_attributes import SEGMENTS as SEGMENTS
from rocfuse.dialects.unknown_attributes import SPELLING, UNKNOWN_CLAUSE, complaint_about
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import ALL_TYPES, DYNAMIC, DType, TensorType
from rocfuse.types.extents.symbolic import Undecided

_FAMILIES = (
    pointwise,
    views,
    gathers,
    windows,
    reductions,
    norms,
    contractions,
    conv_transpose,
    gradients,
    packed,
    formula,
    attention,
    recurrences,
    sources,
    ordered,
    random,
    roi_align,
    precise,
    caches,
)
TABLE = MappingProxyType({row.name: row for family in _FAMILIES for row in family.ROWS})

CONTEXT_TYPE = "!hip.context"
_ABSENT = TensorType((), DType.I1)
_OF_A_RESHAPE = ("reassociation", "static_output_shape")
"""The result's type says the same."""


def names_with(trait: Trait) -> frozenset[str]:
    return frozenset(name for name, row in TABLE.items() if trait in row.traits)


def view(operation: ir.Operation) -> Op:
    """A checked view of an op that can be compiled.

    Raises Unsupported for a valid op that cannot be, and Error for an invalid one.
    """
    definition = TABLE.get(operation.name)
    try:
        if definition is None:
            names = {*TABLE, *(row.name for row in opaque.ROWS)}
            raise Unsupported(f"is not supported{suggestion(operation.name, names)}")
        op = _read(definition, operation)
        for tensor in (*op.result_types, *op.types):
            if not tensor.is_static:
                _check_dynamic(op)
                raise Unsupported(f"has the dynamic shape {tensor}")
        _check_results(op, _infer(op))
    except Error as error:
        lenient = definition is None or not definition.verified
        if lenient and not isinstance(error, Undecided | rules.Unequal):
            error = Unsupported(error.message)
        raise about(operation.name, error, mlir.place(operation.location)) from None
    return op


def suggestion(name: str, known: Collection[str]) -> str:
    """The end of a complaint about a name that may be misspelt."""
    import difflib  # only a failure pays for it

    is_ours = name not in known and name.startswith(("hip.", "rocfuse."))
    similar = difflib.get_close_matches(name, known, n=1, cutoff=0.85) if is_ours else []
    return f"; did you mean '{similar[0]}'?" if similar else ""


def about(name: str, error: Error, where: str | None = None) -> Error:
    """The same error, which may say what a frontend could assume, with the op's name in front."""
    Error.__init__(error, f"'{name}' op {error.message}", where)
    return error


def try_view(operation: ir.Operation) -> Op | None:
    if operation.name not in TABLE:
        return None
    try:
        return view(operation)
    except Unsupported:
        return None


def unknown_attribute(operation: ir.Operation) -> str | None:
    """The complaint, if an op of the table has an attribute that its row does not know."""
    row = TABLE[operation.name]
    return complaint_about(operation, _OF_A_RESHAPE if row.is_reshape else row.attributes)


def inferred_results(operation: ir.Operation) -> list[TensorType]:
    """What an op's inputs give, where its own result types may still have unnamed extents."""
    try:
        return _infer(_read(TABLE[operation.name], operation))[: len(operation.results)]
    except Error as error:
        raise about(operation.name, error, mlir.place(operation.location)) from None


def destinations(operation: ir.Operation) -> list[ir.Value]:
    """The `outs` of an op of the table."""
    if not TABLE[operation.name].has_context:
        return []
    operands = list(operation.operands)
    return operands[len(operands) - len(operation.results) :]


def build(
    name: str,
    context: ir.Value,
    inputs: Sequence[ir.Value | None],
    *,
    result: TensorType | None = None,
    results: int = 1,
    **attributes: Any,
) -> list[ir.Value]:
    """Insert a checked `hip` or `rocfuse` op, with fresh destinations.

    `result` is needed only where the inputs and attributes leave the type open, as for a cast.
    """
    definition = TABLE[name]
    types = [_ABSENT if x is None else mlir.type_of(x) for x in inputs]
    try:
        written = write_attributes(definition.attributes, attributes)
        values = read_attributes(definition.attributes, written)
        op = Op(definition, list(inputs), types, values, [] if result is None else [result])
        result_types = [mlir.tensor_type(tensor) for tensor in _infer(op)[:results]]
    except Error as error:
        raise about(name, error) from None
    if definition.kind is Kind.SOURCE:
        return [mlir.create(name, (), result_types[0], **written)]
    if definition.syntax.segments:
        present = [int(op.has(number)) for number in range(len(definition.inputs))]
        written[SEGMENTS] = ir.DenseI32ArrayAttr.get([1, *present, results])
    outs = [constants.empty(result_type) for result_type in result_types]
    operands = [context, *(x for x in inputs if x is not None), *outs]
    return list(ir.Operation.create(name, result_types, operands, written).results)


def _read(definition: Definition, operation: ir.Operation) -> Op:
    if SPELLING in operation.attributes:
        raise Unsupported(UNKNOWN_CLAUSE)
    operands = list(operation.operands)
    described = _Tensors()
    result_types = [described[result] for result in operation.results.types]
    inputs: list[ir.Value | None] = list(operands)
    if definition.has_context:
        if not result_types:
            raise Unsupported("works on memrefs")
        if not operands or str(operands[0].type) != CONTEXT_TYPE:
            raise Error(f"needs a {CONTEXT_TYPE} as its first operand")
        inputs = _place_inputs(definition, operation, operands[1 : -len(result_types)])
        for out, result in zip(operands[-len(result_types) :], result_types):
            if (given := described[out.type]) is not result:
                if not given.is_static and result.is_static:
                    raise Unsupported(f"has the dynamic shape {given}")
                if result.is_static or (given.rank, given.dtype) != (result.rank, result.dtype):
                    raise Error(f"has a destination of {given} for a result of {result}")
    elif definition.kind is Kind.SOURCE:
        if operands or len(result_types) != 1:
            raise Error("needs one result and no operands")
    elif not definition.inputs[-1].endswith("*"):
        del inputs[len(definition.inputs) :]
    # A tensor.reshape's shape holds `index` values, and the result type says the same.
    shape_operand = 1 if definition.is_reshape else None
    types = [
        _ABSENT if x is None or n == shape_operand else described[x.type]
        for n, x in enumerate(inputs)
    ]
    attributes = read_attributes(definition.attributes, operation.attributes)
    if complaint := unknown_attribute(operation):
        raise Unsupported(complaint)
    config = operation.attributes[PERF_CONFIG] if PERF_CONFIG in operation.attributes else None  # noqa: SIM401
    return Op(definition, inputs, types, attributes, result_types, config)


def _place_inputs(
    definition: Definition, operation: ir.Operation, given: list[ir.Value]
) -> list[ir.Value | None]:
    most = len(definition.inputs)
    least = sum("?" not in name for name in definition.inputs)
    if not least <= len(given) <= most:
        wanted = f"{least}" if least == most else f"{least} to {most}"
        raise Error(f"takes {wanted} input{'s' * (most > 1)}, but has {len(given)}")
    if not definition.syntax.segments or SEGMENTS not in operation.attributes:
        return list(given)
    segments = operation.attributes[SEGMENTS]
    sizes = list(segments)[1 : most + 1] if isinstance(segments, ir.DenseI32ArrayAttr) else []
    if sum(sizes) != len(given) or not set(sizes) <= {0, 1} or not all(sizes[:least]):
        raise Error(f"has {SEGMENTS} that do not match its operands")
    remaining = iter(given)
    return [next(remaining) if size else None for size in sizes]


class _Tensors(dict[ir.Type, TensorType]):
    """Describes each type once: that is slow, and an op's types are often all the same."""

    def __missing__(self, value_type: ir.Type) -> TensorType:
        tensor = mlir.describe(value_type)
        if tensor is None:
            if isinstance(value_type, ir.ShapedType):
                raise Unsupported(f"has the unsupported type {value_type}")
            raise Error(f"needs tensors, but has {value_type}")
        self[value_type] = tensor
        return tensor


def _infer(op: Op) -> list[TensorType]:
    _check_dtype(op)
    return op.definition.infer(op)


def _check_dtype(op: Op) -> None:
    definition = op.definition
    dtype = (op.types[definition.inputs[0] == "condition"] if op.types else op.result).dtype
    # A rule that asks only for a number in some place is not written for fp8 or for part of a byte.
    others = (x.dtype for x in (*op.types, *op.result_types) if x and x.dtype not in ALL_TYPES)
    dtype = next(others, dtype) if dtype in definition.dtypes else dtype
    if dtype not in definition.dtypes:
        legal = ", ".join(str(t) for t in DType if t in definition.dtypes)
        # A host may compute in these types, so its op is valid and is passed through.
        refusal = Error if dtype in ALL_TYPES else Unsupported
        raise refusal(f"does not take {dtype}; it takes {legal}")


def _check_dynamic(op: Op) -> None:
    """What can be checked without knowing every extent."""
    _check_dtype(op)
    if op.kind is Kind.CONTRACTION and Trait.QUANTIZED not in op.traits:
        rules.require_one_dtype(op, range(3))  # a fourth input is attention's mask
    if op.kind is not Kind.POINTWISE:
        return
    result, *types = (TensorType((), tensor.dtype) for tensor in (op.result, *op.types))
    [inferred] = _infer(replace(op, types=types, result_types=[result]))
    if inferred != result:
        raise Error(f"has a result of {result.dtype}, but its inputs give {inferred.dtype}")
    for tensor in op.types:
        pairs = zip(reversed(tensor.shape), reversed(op.result.shape))
        clashes = any(have not in (1, want) and DYNAMIC not in (have, want) for have, want in pairs)
        if clashes or tensor.rank > op.result.rank:
            raise Error(f"cannot broadcast {tensor} to {op.result}")


def _check_results(op: Op, expected: list[TensorType]) -> None:
    if len(op.result_types) > len(expected):
        raise Error(f"has {len(op.result_types)} results, but at most {len(expected)} are defined")
    for declared, inferred in zip(op.result_types, expected):
        if declared != inferred:
            rules.require_declared(declared, inferred)
