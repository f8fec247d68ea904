"""Decides which f32 ops can move to a 16-bit type without changing what the model means.

Inputs, parameters and what is computed from them in the usual ways are taken to fit, since that
is what asking for the type asserts. Any other value carries a `Hazard` from where the graph shows
that it may not fit to the op that bounds it again, and the ops on the way stay in f32.
"""

import enum
import math
from collections.abc import Iterable, Mapping

import numpy as np

from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.dialects.graph import OpNode, fixed_contents
from rocfuse.dialects.ops import packed
from rocfuse.dialects.ops.attention import NAME as ATTENTION
from rocfuse.dialects.ops.contractions import SCALE
from rocfuse.dialects.ops.formula import NAME as FORMULA
from rocfuse.dialects.ops.ordered import SCAN
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.arithmetic import holds_every
from rocfuse.passes.rewrites.joined import JoinedGraph
from rocfuse.passes.rewrites.matching import either_order
from rocfuse.support.traversal import bottom_up
from rocfuse.types.arrays import compact
from rocfuse.types.datatypes import FLOATS, FP8, INTEGERS, Array, DType

LARGEST_F16 = 65504.0
SMALLEST_NORMAL_F16 = 2.0**-14
LARGEST_ORDINARY = 2048.0
"""Beyond this f16 skips integers, so a mask of -10000 would wipe out what it is added to."""


class Hazard(enum.IntEnum):
    """Why a value should stay in f32. An op passes on the worst of its inputs'."""

    NONE = enum.auto()
    PASSING = enum.auto()
    """A square, a sum, a guarded divisor: a step towards something that fits. A contraction
    narrows it, whereas it stays in f32 for any of the hazards below."""
    INTEGER = enum.auto()
    """It is made from wide integers and constants alone, as positions are, or marked as precise."""
    TINY = enum.auto()
    HUGE = enum.auto()


_MASK = (ATTENTION, 3)


def narrowable(graph: JoinedGraph, dtype: DType) -> dict[OpNode, Op]:
    """The ops that should move from f32 to `dtype`, in order."""
    ops = {node: node.op for node in graph.nodes() if node.op}
    sensitive = _needing_digits(graph, ops) | _masking(graph, ops) | _deciding(graph)
    safe = _Hazards(graph, dtype).safe(ops) - sensitive
    chosen: dict[OpNode, Op] = {}
    narrow: set[ir.Value] = set()
    for node, op in ops.items():
        if node in safe and _gains(graph, node, op, narrow) and not _skews(graph, op, dtype):
            chosen[node] = op
            narrow.update(node.results[n] for n in f32_results(op))
    return chosen


def f32_inputs(op: Op) -> list[int]:
    """The inputs that must change type along with the op. A norm's parameters need not, even when
    they are folded into a convolution, nor need attention's mask."""
    if op.name == ATTENTION:
        numbers = [0, 1, 2]
    elif op.name == "hip.conv" and op.has(3):
        numbers = [0, 1]
    elif Trait.NORM in op.traits or op.name == "hip.batch_norm":
        numbers = [0, 1, 3] if op.name == "hip.skip_rms_norm" else [0]
    else:
        numbers = list(range(len(op.inputs)))
    return [n for n in numbers if op.has(n) and op.types[n].dtype is DType.F32]


def f32_results(op: Op) -> list[int]:
    """The results that change type along with the op. A layer norm's statistics do not."""
    results = op.result_types[:1] if op.name == "hip.layer_norm" else op.result_types
    return [n for n, tensor in enumerate(results) if tensor.dtype is DType.F32]


def _gains(graph: JoinedGraph, node: OpNode, op: Op, narrow: set[ir.Value]) -> bool:
    inputs = [op.inputs[n] for n in f32_inputs(op)]
    # Arithmetic on weights is done in f32, and rounded once at its end.
    if not inputs or graph.is_static(node.results[0]) or Trait.KEEPS_TYPE in op.traits:
        return False
    is_move = op.kind is Kind.VIEW and len(op.data_inputs()) == 1
    if is_move or Trait.SUMMARISING in op.traits or op.name == "hip.cast" or not f32_results(op):
        # These, and comparisons, take their inputs in the type that they come in.
        return any(x in narrow for x in inputs)
    return True


def _skews(graph: JoinedGraph, op: Op, dtype: DType) -> bool:
    """Whether it scales by a literal that `dtype` would round.

    Every element would then err the same way, and such errors add up from layer to layer.
    """
    scaling = op.inputs if op.name in ("hip.mul", "hip.div") else ()
    factors = [number for x in scaling if (number := graph.number(x)) and math.isfinite(number)]
    return any(float(dtype.numpy.type(factor)) != factor for factor in factors)


class _Hazards:
    """Propagates hazards from producers to consumers."""

    def __init__(self, graph: JoinedGraph, dtype: DType) -> None:
        self.graph = graph
        self.dtype = dtype
        self.known: dict[ir.Value, Hazard] = {}
        self.scales: dict[ir.Value, float] = {}
        """The product of the literals that a value has just been multiplied by."""

    def safe(self, ops: Mapping[OpNode, Op]) -> set[OpNode]:
        """The ops that may be narrow. A hazard that enters or leaves a body takes another round."""
        self.known.update(dict.fromkeys(_running_totals(self.graph), Hazard.PASSING))
        while True:
            found = {node for node, op in ops.items() if self.visit(node, op)}
            arriving = {x: max(map(self.of, given)) for x, given in self.graph.passed.items()}
            if not (worse := {x: h for x, h in arriving.items() if h > self.of(x)}):
                return found
            self.known |= worse

    def of(self, value: ir.Value) -> Hazard:
        if value not in self.known:
            contents = fixed_contents(value) if self.graph.is_constant(value) else None
            self.known[value] = self._of_constant(contents)
        return self.known[value]

    def visit(self, node: OpNode, op: Op) -> bool:
        """Note the hazards of the op's results, and say whether the op itself may be narrow."""
        inputs = {
            n: self.of(x)
            for n, x in enumerate(op.inputs)
            if x is not None and op.types[n].dtype is DType.F32 and (op.name, n) != _MASK
        }
        worst = max(inputs.values(), default=Hazard.NONE)
        if op.kind is Kind.CONTRACTION:
            inputs = {n: h if h > Hazard.PASSING else Hazard.NONE for n, h in inputs.items()}
            worst = max(*inputs.values(), self._of_factors(op), Hazard.NONE)
        made = max(self._made_by(op), self._of_scaling(node, op))
        result = made if worst is Hazard.NONE else max(made, self._passed_on(op, inputs, worst))
        first, *others = node.results
        self.known[first] = result
        for other in others:
            self.known[other] = max(worst, Hazard.PASSING if op.name == "hip.layer_norm" else made)
        return max(worst, made) is Hazard.NONE

    def _of_constant(self, array: Array | None) -> Hazard:
        if array is None or array.dtype != np.float32:
            return Hazard.NONE
        magnitudes = np.abs(compact(array))
        return self._of_size(float(magnitudes.max(initial=0, where=np.isfinite(magnitudes))))

    def _of_size(self, largest: float) -> Hazard:
        if largest > LARGEST_F16:
            return Hazard.HUGE
        if largest > LARGEST_ORDINARY:
            return Hazard.PASSING
        is_tiny = 0 < largest < SMALLEST_NORMAL_F16 and self.dtype is DType.F16
        return Hazard.TINY if is_tiny else Hazard.NONE

    def _of_factors(self, op: Op) -> Hazard:
        factor = op.attributes.get("alpha", op.attributes.get(SCALE, 1))
        return self._of_size(abs(factor)) if op.result.dtype is DType.F32 else Hazard.NONE

    def _of_scaling(self, node: OpNode, op: Op) -> Hazard:
        """Literal factors that each fit may not fit together."""
        if op.name in ("hip.mul", "hip.div") and op.result.dtype is DType.F32:
            for x, other in either_order(op):
                if (number := self.graph.number(other)) and math.isfinite(number):
                    factor = abs(number if op.name == "hip.mul" else 1 / number)
                    self.scales[node.results[0]] = self.scales.get(x, 1) * factor
                    if x in self.scales:
                        return self._of_size(self.scales[x] * factor)
        return Hazard.NONE

    def _made_by(self, op: Op) -> Hazard:
        if op.result.dtype is not DType.F32:
            return Hazard.NONE
        if Trait.PRECISE in op.traits:
            return Hazard.INTEGER
        if Trait.RAW_SUMS in op.traits:
            return Hazard.PASSING
        source = op.types[0].dtype
        if op.name == "hip.cast" and source is not DType.F32:
            if holds_every(source, self.dtype):
                return Hazard.NONE
            return Hazard.PASSING if source.is_float else Hazard.INTEGER
        grows = (
            Trait.GROWING in op.traits
            or (op.name == "hip.mul" and op.inputs[0] == op.inputs[1])
            or (op.name == "hip.pow" and not 0 <= op["exponent"] <= 1)
        )
        return Hazard.PASSING if grows else Hazard.NONE

    def _passed_on(self, op: Op, inputs: dict[int, Hazard], worst: Hazard) -> Hazard:
        if Trait.BOUNDED in op.traits:
            return Hazard.NONE
        if op.name == ATTENTION:
            return inputs[2]  # an average of the values
        if Trait.NORM in op.traits:
            return max(Hazard.NONE if n in f32_inputs(op) else h for n, h in inputs.items())
        if op.name == "hip.exp":
            return Hazard.PASSING
        if op.name in ("hip.min", "hip.max"):
            for n in (0, 1):
                # A distant limit does not take the result there.
                limit = self.graph.number(op.inputs[n]) or 0
                if (limit if op.name == "hip.min" else -limit) > LARGEST_ORDINARY:
                    return inputs[1 - n]
        if op.name == "hip.div" and inputs[1] >= Hazard.TINY and inputs[0] < Hazard.TINY:
            return Hazard.HUGE if inputs[1] is Hazard.TINY else Hazard.TINY
        if op.name == "hip.reciprocal" and worst is Hazard.TINY:
            return Hazard.HUGE
        if op.kind is Kind.VIEW and all(map(self.graph.is_static, op.data_inputs())):
            return worst  # weights that were merged or padded still give results of their own size
        if worst is Hazard.TINY and min(inputs.values()) < worst and _adds(op, inputs):
            return Hazard.PASSING
        if worst is Hazard.INTEGER:
            others = [op.inputs[n] for n, hazard in inputs.items() if hazard is not worst]
            if op.kind is Kind.CONTRACTION or not all(map(self.graph.is_static, others)):
                return Hazard.PASSING
        return worst


def _adds(op: Op, inputs: dict[int, Hazard]) -> bool:
    """Whether a tiny input is put beside an ordinary one, rather than scaling it."""
    if op.name == packed.MATMUL:
        return inputs.get(packed.BIAS) is Hazard.TINY and Hazard.TINY not in (inputs[0], inputs[2])
    if op.kind is Kind.CONTRACTION:
        return 2 in inputs and (inputs[2] is Hazard.TINY) != (Hazard.TINY in (inputs[0], inputs[1]))
    return Trait.ADDITIVE in op.traits or op.kind is Kind.VIEW


def _running_totals(graph: JoinedGraph) -> list[ir.Value]:
    """The carried values that a trip adds to or scales, and so can grow like a sum along a row."""

    def parts(value: ir.Value) -> Iterable[ir.Value]:
        op = graph.definition(value)
        if op and op.kind in (Kind.POINTWISE, Kind.VIEW) and Trait.BOUNDED not in op.traits:
            return op.data_inputs()
        return graph.passed.get(value, ())

    return [x for x, following in graph.carried.items() if x in bottom_up([following], parts)]


def _deciding(graph: JoinedGraph) -> set[OpNode]:
    """The ops between the last layers and a shape or a condition, which has no tolerance."""

    def sources(values: Iterable[ir.Value]) -> list[OpNode]:
        return [x for x in graph.sources(values) if x.op and not _is_layer(x.op)]

    roots = sources(graph.read_by_host)
    return set(bottom_up(roots, lambda x: sources(x.op.data_inputs() if x.op else ())))


def _is_layer(op: Op) -> bool:
    return op.kind in (Kind.CONTRACTION, Kind.RECURRENCE) or Trait.NORM in op.traits


def _needing_digits(graph: JoinedGraph, ops: Mapping[OpNode, Op]) -> set[OpNode]:
    """Find sines, roundings, casts to integers and scales, and the scalar code that feeds them."""

    def feeding(node: OpNode) -> list[OpNode]:
        sources = graph.sources(ops[node].inputs[n] for n in f32_inputs(ops[node]))
        return [x for x in sources if x in ops and _is_scalar_code(ops[x])]

    origins = []
    for node, op in ops.items():
        truncates = op.name == "hip.cast" and op.result.dtype not in FLOATS
        truncates |= op.name == FORMULA and op.result.dtype not in (DType.F32, DType.I1)
        if Trait.NEEDS_DIGITS in op.traits or truncates or _dequantizes(graph, op):
            origins.append(node)
    return set(bottom_up(origins, feeding))


def _dequantizes(graph: JoinedGraph, op: Op) -> bool:
    """Whether it scales integers by what may be too small for 16 bits. A literal shows its size."""
    for x, scale in either_order(op) if op.name == "hip.mul" else ():
        difference = graph.producer(x, "hip.sub")
        cast = graph.producer(difference.inputs[0] if difference else x, "hip.cast")
        if cast and cast.types[0].dtype in INTEGERS | FP8 and cast.result == op.result:
            return graph.number(scale) is None
    return False


def _is_scalar_code(op: Op) -> bool:
    """An outer product counts, and a running total: both turn frequencies into phases."""
    if op.definition.product:
        return op.definition.product(op).k == 1
    return op.kind in (Kind.POINTWISE, Kind.VIEW) or op.name == SCAN


def _masking(graph: JoinedGraph, ops: Mapping[OpNode, Op]) -> set[OpNode]:
    """The ops that take an input or a parameter into a softmax's scores, as it may be a mask."""

    def addends(op: Op) -> list[ir.Value]:
        numbers = [n for n in f32_inputs(op) if op.name != "hip.gemm" or n == 2]
        return [op.inputs[n] for n in numbers]

    def is_opaque(value: ir.Value) -> bool:
        return value in opaque or (graph.is_constant(value) and fixed_contents(value) is None)

    if not any(Trait.SOFTMAX in op.traits or op.name == ATTENTION for op in ops.values()):
        return set()
    opaque = {*graph.arguments, *graph.passed}
    for node, op in ops.items():
        carries = op.traits & (Trait.ADDITIVE | Trait.LINEAR) or op.kind is Kind.VIEW
        if carries and any(map(is_opaque, addends(op))):
            opaque.add(node.results[0])

    def makers(values: Iterable[ir.Value]) -> list[OpNode]:
        return graph.sources(x for x in graph.origins(values) if x in opaque)

    roots = []
    for node, op in ops.items():
        if op.name == ATTENTION and op.has(3) and op.inputs[3] in opaque:
            roots += makers(op.inputs[3:4]) + graph.sources(op.inputs[4:])
        elif Trait.SOFTMAX in op.traits and op.inputs[0] in opaque:
            roots.append(node)
    return set(bottom_up(roots, lambda x: makers(addends(ops[x])) if x in ops else ()))
