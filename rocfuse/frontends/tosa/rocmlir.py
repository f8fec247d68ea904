"""The `tosa.custom` ops that rocMLIR defines, mostly for unsigned data in signless tensors."""

from collections.abc import Callable, Mapping

from rocfuse.dialects.definition import Unsupported
from rocfuse.frontends.tosa.node import Rules, TosaNode, dtype_of
from rocfuse.mlir import ir
from rocfuse.types.datatypes import INTEGERS, DType


def _unsigned(dtype: DType) -> DType:
    return DType(f"ui{dtype.bits}") if dtype in INTEGERS else dtype


def _unsigned_cast(node: TosaNode) -> ir.Value:
    x = node.build.cast(node.x, _unsigned(dtype_of(node.x)))
    return node.build.cast(node.build.cast(x, _unsigned(node.dtype)), node.dtype)


def _unsigned_binary(name: str) -> Callable[[TosaNode], ir.Value]:
    def convert(node: TosaNode) -> ir.Value:
        operands = (node.build.cast(x, _unsigned(dtype_of(x))) for x in node.inputs)
        return node.build.cast(node.apply(name, *operands), node.dtype)

    return convert


_OPERATORS: Mapping[str, tuple[int, Callable[[TosaNode], ir.Value]]] = {
    "unsigned_cast": (1, _unsigned_cast),
    "unsigned_div": (2, _unsigned_binary("hip.div")),
    "unsigned_max": (2, _unsigned_binary("hip.max")),
    # Unlike `tosa.cast`, it truncates.
    "fp_to_int_cast": (1, lambda node: node.build.cast(node.x, node.dtype)),
}
"""Each has a number of inputs and a rule."""


def is_defined(op: ir.Operation) -> bool:
    domain, operator, options = (
        op.attributes[name].value_bytes.decode(errors="replace")
        for name in ("domain_name", "operator_name", "implementation_attrs")
    )
    return domain == "rocmlir" and operator in _OPERATORS and not options and len(op.results) == 1


def _custom(node: TosaNode) -> ir.Value:
    count, rule = _OPERATORS[node.operation.attributes["operator_name"].value]
    if len(node.inputs) != count:
        raise Unsupported(f"has {len(node.inputs)} input(s), not {count}")
    return rule(node)


RULES: Rules = {"custom": _custom}
