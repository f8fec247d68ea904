"""Exact rewrites of pointwise ops, and constant folding."""

import math

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import constants, table
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import fixed_contents
from rocfuse.dialects.ops.contractions import SCALE
from rocfuse.dialects.ops.pointwise import MUST_FIT, ONNX_BOOL
from rocfuse.dialects.ops.rules import broadcast
from rocfuse.mlir import ir
from rocfuse.passes.rewrites import replay
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.runtime.format import packing
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly

LARGEST_FOLD_BYTES = 1024
SIGNIFICANT_BITS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}

_BROADCASTING = [
    name
    for name, row in table.TABLE.items()
    if row.kind is Kind.POINTWISE and len(row.inputs) > 1 and not name.endswith(("gelu", "swiglu"))
]


@rule(*(name for name, row in table.TABLE.items() if row.kind in (Kind.POINTWISE, Kind.VIEW)))
def fold_constants(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Fold only with the host's packing steps, which give the bits that a kernel would."""
    if not graph.is_constant(op.inputs[0]) or possibly(op.result.bytes > LARGEST_FOLD_BYTES):
        return None
    contents = [fixed_contents(x) for x in replay.replayed_inputs(op)]
    arrays = {str(n): array for n, array in enumerate(contents) if array is not None}
    if len(arrays) < len(contents) or op.result.size == 0 or not replay.can_replay(op):
        return None
    steps = replay.steps(op, list(arrays), "result", "scratch")
    [(_name, result)] = packing.pack(steps, arrays, ["result"])
    # NumPy has no type that maps back to an explicitly signed one.
    return constants.create(result) if DType.of(result.dtype) == op.result.dtype else None


@rule("hip.mul", "hip.div", "hip.add", "hip.sub")
def neutral_operand(graph: RewriteGraph, op: Op) -> ir.Value | None:
    for kept, other in ((0, 1), (1, 0))[: 2 if op.name in ("hip.mul", "hip.add") else 1]:
        number = graph.number(op.inputs[other])
        if number is not None and _is_neutral(op, number):
            return graph.build.expand(op.inputs[kept], op.result.shape)
    return None


def _is_neutral(op: Op, number: float) -> bool:
    if op.name in ("hip.mul", "hip.div"):
        return number == 1
    # -0 + 0 is +0, so among floats only adding -0 and subtracting +0 change nothing.
    has_neutral_sign = (math.copysign(1, number) < 0) == (op.name == "hip.add")
    return number == 0 and (has_neutral_sign or not op.result.dtype.is_float)


@rule("hip.where")
def where_on_a_constant(graph: RewriteGraph, op: Op) -> ir.Value | None:
    condition = graph.number(op.inputs[0])
    if condition is None:
        return None
    return graph.build.expand(op.inputs[1 if condition else 2], op.result.shape)


@rule("hip.matmul")
def outer_product_of_positions(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Exporters multiply positions by frequencies in this way. A `mul` can join their sines."""
    a, b = op.types
    is_outer = min(a.rank, b.rank) >= 2 and a.shape[-1] == 1 and op.result.dtype is DType.F32
    if not (is_outer and op.result.symbols and all(map(graph.is_static, op.inputs))):
        return None
    if op["transA"] or op["transB"] or op[SCALE] != 1 or op.perf_config is not None:
        return None
    # A sum starts at +0, which turns a product of -0 into +0.
    product = graph.build.op("hip.mul", *op.inputs)
    return graph.build.op("hip.add", product, graph.build.scalar(0, DType.F32))


@rule("rocfuse.pow")
def power_of_a_literal(graph: RewriteGraph, op: Op) -> ir.Value | None:
    exponent = graph.number(op.inputs[1])
    if exponent is None or not op.result.dtype.is_float or not math.isfinite(exponent):
        return None
    power = graph.build.op("hip.pow", op.inputs[0], exponent=float(exponent))
    return graph.build.expand(power, op.result.shape)


@rule(*_BROADCASTING)
def broadcast_implicitly(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """A splat becomes a scalar and an expand goes, if the other inputs give the result's shape."""
    shapes = [tensor.shape for tensor in op.types]
    for n, (x, tensor) in enumerate(zip(op.inputs, op.types)):
        expand = graph.producer(x, "hip.expand")
        if not expand and not (possibly(tensor.size > 1) and graph.number(x) is not None):
            continue
        smaller = expand.types[0].shape if expand else ()
        if broadcast([*shapes[:n], smaller, *shapes[n + 1 :]]) != op.result.shape:
            continue
        if expand:
            source = expand.inputs[0]
        elif (splat := fixed_contents(x)) is not None and DType.of(splat.dtype) == tensor.dtype:
            source = constants.create(np.asarray(splat[(0,) * splat.ndim]))
        else:
            continue
        return graph.rebuilt(op, [*op.inputs[:n], source, *op.inputs[n + 1 :]], result=op.result)
    return None


@rule("hip.cast")
def compose_casts(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """A cast that loses nothing makes no difference to the next one."""
    if _tests_truth(op):
        return None
    if op.types[0] == op.result:
        return op.inputs[0]
    inner = graph.producer(op.inputs[0], "hip.cast")
    if inner is None or _tests_truth(inner):
        return None
    source, middle, target = mlir.type_of(inner.inputs[0]).dtype, op.types[0].dtype, op.result.dtype
    if not holds_every(source, middle):
        return None
    # From an integer, a float saturates where the integer would wrap, and f64 is rounded to 16
    # bits once where the integer would be rounded twice.
    via_float = middle.is_float and not source.is_float and not holds_every(source, target)
    if via_float and (not target.is_float or middle is DType.F64):
        return None
    if op[MUST_FIT] and source is not target:
        return graph.rebuilt(op, inner.inputs, result=op.result)
    return graph.build.cast(inner.inputs[0], target)


def _tests_truth(cast: Op) -> bool:
    """Whether this is a cast to one of hip-ep's `ui8` booleans."""
    return bool(cast["to"] == ONNX_BOOL and cast.result.dtype is DType.UI8)


def holds_every(source: DType, target: DType) -> bool:
    """Whether every value of `source` is also one of `target`."""
    if source is target or source.is_bool:
        return True
    if source.is_float:
        return target.is_float and target.bits > source.bits
    if target.is_float:
        return not target.is_fp8 and source.bits - source.is_signed <= SIGNIFICANT_BITS[target]
    return not target.is_bool and bool(np.can_cast(source.numpy, target.numpy))
