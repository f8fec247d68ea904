"""Which ops the host can evaluate bit for bit, and as which packing steps."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import constants, table
from rocfuse.dialects.definition import Op, Trait
from rocfuse.dialects.graph import OpNode
from rocfuse.dialects.ops import packed
from rocfuse.dialects.ops.pointwise import MUST_FIT, ONNX_BOOL
from rocfuse.dialects.ops.views import pad_widths, slice_box
from rocfuse.mlir import ir
from rocfuse.runtime.format import packing
from rocfuse.runtime.format.manifest import PackingStep
from rocfuse.types.datatypes import FLOATS, TensorType
from rocfuse.types.extents.symbolic import symbols_in

LARGEST_GROWTH = 4
"""A packed array may have this many times the elements of the constants that it is made from."""
SMALL_ELEMENTS = 4096
"""An array of this size is packed whatever it is made from."""


def packable(nodes: Iterable[OpNode]) -> list[OpNode]:
    """The constants, and the ops on them that the host should evaluate, in order."""
    found = []
    # For each of their results, how many elements of constants it is made from.
    substance: dict[ir.Value, int] = {}
    for node in nodes:
        if node.is_constant and (tensor := mlir.describe(node.results[0].type)):
            elements = tensor.size
        elif _first_input(node) in substance and (op := node.op):
            if not (all(x in substance for x in op.data_inputs()) and can_replay(op)):
                continue
            if _inflates_quantized(node, op):
                continue
            elements = min(op.result.size, sum(substance[x] for x in set(replayed_inputs(op))))
            elements = op.result.size if op.name == packed.UNPACK else elements
            if op.result.size > max(SMALL_ELEMENTS, LARGEST_GROWTH * elements):
                continue
        else:
            continue
        substance[node.results[0]] = elements
        found.append(node)
    return found


def _inflates_quantized(node: OpNode, op: Op) -> bool:
    """Quantised weights stay narrow. Only a vector, or what is about to be summed, is widened."""
    source = op.types[0]
    if op.name != "hip.cast" or source.dtype in FLOATS or source.bytes >= op.result.bytes:
        return False
    is_summed = all(use.owner.operation.name == "hip.reduce_sum" for use in node.results[0].uses)
    return source.size > max(source.shape, default=1) and not is_summed


def _first_input(node: OpNode) -> ir.Value | None:
    """Read the op's first input, which rules out most ops more cheaply than a full view."""
    row = table.TABLE.get(node.name)
    if row is None or len(node.operation.operands) <= row.has_context:
        return None
    return node.operation.operands[int(row.has_context)]


def can_replay(op: Op) -> bool:
    return _recipe(op) is not None


def replayed_inputs(op: Op) -> list[ir.Value]:
    """List the inputs that the packing steps read, which excludes a pad's zero."""
    return op.data_inputs()[:1] if op.name == "hip.pad" else op.data_inputs()


def steps(op: Op, inputs: Sequence[str], result: str, scratch: str) -> list[PackingStep]:
    """The steps that make `result`. A slice that drops axes takes two, joined by `scratch`."""
    recipe = _recipe(op)
    assert recipe is not None, f"{op.name} cannot be replayed"
    name, attributes = recipe
    if name == "slice" and (sizes := slice_box(op).sizes) != op.result.shape:
        return [
            PackingStep(scratch, name, (*inputs,), TensorType(sizes, op.result.dtype), attributes),
            PackingStep(result, "reshape", (scratch,), op.result),
        ]
    return [PackingStep(result, name, tuple(inputs), op.result, attributes)]


def pads_with_zeros(op: Op) -> bool:
    """Whether a `hip.pad` only adds elements, and all of them +0."""
    fill = constants.literal(op.inputs[2]) if op.has(2) else 0
    before, after = pad_widths(op)
    is_zero = fill is not None and fill == 0 and math.copysign(1, fill) > 0
    only_adds = not symbols_in(*before, *after) and min(before + after, default=0) >= 0
    return op["mode"] == "constant" and is_zero and only_adds


def _recipe(op: Op) -> tuple[str, dict[str, Any]] | None:
    if op.is_symbolic:
        return None
    if op.definition.is_reshape:
        return "reshape", {}
    name = op.name.rpartition(".")[2]
    is_exact = bool(op.types) and packing.takes(name, op.types[0].dtype, op.result.dtype)
    if Trait.REPLAYABLE in op.traits:
        attributes = {"check": check} if (check := op.attributes.get(MUST_FIT)) else {}
        return (name, attributes) if is_exact and op.attributes.get("to") != ONNX_BOOL else None
    match op.name:
        case "hip.reduce_max" | "hip.reduce_sum" if op["keepdims"] and is_exact:
            return (name, {}) if op.types[0].size != 0 else None
        case packed.UNPACK if op[packed.AT_LOAD]:
            return "unpack", {"bits": op["bits"]}
        case "hip.transpose":
            return "transpose", {"perm": list(op["perm"])}
        case "hip.expand":
            return "broadcast", {}
        case "tensor.concat":
            return "concat", {"axis": op["dim"]}
        case "hip.slice" | "tensor.extract_slice":
            box = slice_box(op)
            return "slice", {"starts": list(box.starts), "steps": list(box.steps)}
        case "hip.pad" if pads_with_zeros(op):
            return "pad", {"before": pad_widths(op)[0]}
    return None
