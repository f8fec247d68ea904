"""Replaces a function's TOSA ops by `hip` ops, where they stand."""

from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from types import MappingProxyType

from rocfuse import mlir
from rocfuse.dialects import builder, table
from rocfuse.dialects.definition import Unsupported
from rocfuse.frontends.tosa import elementwise, layout, reductions, rocmlir, windows
from rocfuse.frontends.tosa.idioms import IDIOMS
from rocfuse.frontends.tosa.node import CONST, CONST_SHAPE, TosaNode, static_type, unknown_attribute
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType

PREFIX = "tosa."

_FAMILIES = (elementwise, layout, reductions, windows)
RULES = MappingProxyType({name: rule for f in _FAMILIES for name, rule in f.RULES.items()})
"""The rules, by the op's name without its prefix."""
_WITH_CUSTOM = {**RULES, **rocmlir.RULES}


def convert(function: ir.Operation) -> list[Error]:
    """Ops inside regions stay, and so does each op that cannot be converted; this says why."""
    left: list[Error] = []
    for block in reversed(list(function.regions[0].blocks)):
        ops = [op for op in mlir.ops_in(block) if op.name.startswith(PREFIX)]
        with builder.building_in(block) as build:
            for op in reversed(ops):
                try:
                    _convert(TosaNode(op, build))
                except Error as error:
                    left.append(mlir.error_at(op.location, f"'{op.name}' op {error.message}"))
    return left[::-1]


def result_type(op: ir.Operation, build: builder.Builder) -> TensorType:
    """Infer the result type from the inputs, by running the op's rule and discarding its ops."""
    name = _rule_name(op, _WITH_CUSTOM)
    with _drafting(op):
        return static_type(_WITH_CUSTOM[name](TosaNode(op, build)))


def _convert(node: TosaNode) -> None:
    op = node.operation
    name = _rule_name(op, _WITH_CUSTOM.keys() | {"const_shape"})
    uses = [(use.owner.operation, use.operand_number) for use in op.result.uses]
    # A host may need the operands of the ops that are left to it to be its own kind of constant.
    moving = [use for use in uses if node.name != CONST or _is_ours(use[0])]
    if moving and node.name != CONST_SHAPE:
        _replace(node, name, moving)
    if next(op.result.uses, None) is None:
        op.erase()


def _rule_name(op: ir.Operation, known: Container[str]) -> str:
    name = op.name.removeprefix(PREFIX)
    if name not in known or (name == "custom" and not rocmlir.is_defined(op)):
        raise Unsupported("is not supported")
    if complaint := unknown_attribute(op):
        raise Unsupported(complaint)
    return str(name)


def _is_ours(op: ir.Operation) -> bool:
    return op.name in table.TABLE or op.name.startswith(("hip.", "rocfuse.", "func.return"))


def _replace(node: TosaNode, name: str, uses: list[tuple[ir.Operation, int]]) -> None:
    op = node.operation
    for value in (*node.inputs, op.result):
        if isinstance(value.type, ir.ShapedType):
            static_type(value)
    with _drafting(op):
        value = _build(node, name)
        if value.type != op.result.type:
            raise Error(f"has a result of {op.result.type}, but its inputs give {value.type}")
        for user, number in uses:
            user.operands[number] = value


@contextmanager
def _drafting(op: ir.Operation) -> Iterator[None]:
    """Let a rule build in a scratch module, then move only the ops in use before `op`."""
    draft = ir.Module.create(op.location)
    try:
        with ir.InsertionPoint(draft.body), op.location:
            yield
    finally:
        kept = []
        for built in reversed(mlir.ops_in(draft.body)):
            if any(next(result.uses, None) is not None for result in built.results):
                kept.append(built)
            else:
                built.erase()
        for built in reversed(kept):
            built.move_before(op)


def _build(node: TosaNode, name: str) -> ir.Value:
    with suppress(Unsupported):  # an op further up, which will speak for itself
        if name in IDIOMS and (value := IDIOMS[name](node)) is not None:
            return value
    return _WITH_CUSTOM[name](node)
