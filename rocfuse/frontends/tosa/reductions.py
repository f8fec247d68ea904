"""TOSA's reductions."""

import math
from collections.abc import Callable

from rocfuse.frontends.tosa.elementwise import without_nan
from rocfuse.frontends.tosa.node import Rule, Rules, TosaNode, dtype_of
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType


def extreme(
    node: TosaNode, x: ir.Value, fold: Callable[[ir.Value], ir.Value], last: float
) -> ir.Value:
    """`fold(x)` under the op's `nan_mode`. `last` is the number that `fold` prefers least."""
    if not node.ignores_nan:
        return fold(x)
    best = fold(without_nan(node, x, last))
    # The same fold tells whether there was any number: it prefers `-last` to `last`.
    dtype = dtype_of(x)
    ends = (node.build.scalar(end, dtype) for end in (last, -last))
    seen = fold(node.apply("hip.where", node.apply("hip.isnan", x), *ends))
    return node.apply("hip.where", node.apply("hip.equal", seen, last), math.nan, best)


def chain(node: TosaNode) -> tuple[ir.Value, list[int]]:
    """TOSA reduces one axis at a time. This gives the input and axes of a whole run of such ops."""
    axes = {node["axis"]}
    while (inner := node.producer(node.x, node.name)) and len(list(node.x.uses)) == 1:
        if inner["nan_mode"] != node["nan_mode"]:
            break
        node = inner
        axes.add(node["axis"])
    return node.x, sorted(axes)


def _reduce(name: str, last: float = 0) -> Rule:
    def convert(node: TosaNode) -> ir.Value:
        x, axes = chain(node)
        return extreme(node, x, lambda rows: node.apply(f"hip.reduce_{name}", rows, axes), last)

    return convert


def _argmax(node: TosaNode) -> ir.Value:
    x, axis = node.x, node["axis"]
    if node.ignores_nan:
        best = node.apply("hip.reduce_max", without_nan(node, x, -math.inf), [axis])
        x = node.build.cast(node.apply("hip.equal", x, best), DType.I32)
    return node.build.cast(node.apply("rocfuse.argmax", x, axis=axis, keepdims=0), node.dtype)


RULES: Rules = {
    "reduce_sum": _reduce("sum"),
    "reduce_product": _reduce("prod"),
    "reduce_max": _reduce("max", -math.inf),
    "reduce_min": _reduce("min", math.inf),
    "reduce_any": _reduce("max"),
    "reduce_all": _reduce("min"),
    "argmax": _argmax,
}
