"""Decides which f32 ops can move to a 16-bit type without changing what the model means.

Inputs, parameters and what is computed from them in the usual ways are taken to fit, since that
is what asking for the type asserts. Any other value carries a `Hazard` from where the graph shows
that it may not fit to the op that bounds it again, and the ops on the way stay in f32.
"""

import enum
from collections.abc import Mapping

import numpy as np

from rocfuse import mlir
from rocfuse.datatypes import Array, DType
from rocfuse.dialects import constants
from rocfuse.dialects.definition import Kind, Op
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.arithmetic import holds_every
from rocfuse.passes.rewrites.graph import EMPTY, Graph, fixed_contents, without_repeats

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
    """Made from wide integers and constants alone, as positions are."""
    TINY = enum.auto()
    HUGE = enum.auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(
        name if name.startswith("rocfuse.") else f"hip.{name}" for name in text.split()
    )


_SOFTMAXES = _names("miopen.softmax rocfuse.softmax")
NORMS = _names("layer_norm rms_norm skip_rms_norm instance_norm group_norm")
_BOUNDED = _SOFTMAXES | _names("tanh sigmoid erf sin cos atan sign log")
_ADDITIVE = _names("add miopen.add sub min max where")
_GROWING = _names("exp reduce_sum reduce_prod rocfuse.pow rocfuse.expm1 rocfuse.sinh rocfuse.cosh")
_FOLDS = _names("reduce_max reduce_min reduce_mean reduce_l2 global_pool")
_NEEDING_DIGITS = _names("sin cos rocfuse.tan floor ceil round mod")
"""Their results hang on the low digits of large inputs."""


def narrowable(graph: Graph, dtype: DType) -> dict[ir.Operation, Op]:
    """The ops that should move from f32 to `dtype`, in order."""
    ops = {
        operation: op
        for operation in graph.operations()
        if operation.name != EMPTY and (op := graph.view(operation))
    }
    hazards = _Hazards(graph, dtype)
    sensitive = _sensitive(graph, ops)
    chosen: dict[ir.Operation, Op] = {}
    for operation, op in ops.items():
        is_safe = hazards.visit(operation, op) and operation not in sensitive
        if is_safe and _gains(graph, operation, op, chosen):
            chosen[operation] = op
    return chosen


def f32_inputs(op: Op) -> list[int]:
    """The inputs that must change type along with the op. A norm's parameters need not."""
    if op.name in NORMS or op.name == "hip.batch_norm":
        numbers = [0, 1, 3] if op.name == "hip.skip_rms_norm" else [0]
    else:
        numbers = list(range(len(op.inputs)))
    return [n for n in numbers if op.has(n) and op.types[n].dtype is DType.F32]


def _gains(
    graph: Graph, operation: ir.Operation, op: Op, chosen: Mapping[ir.Operation, Op]
) -> bool:
    inputs = [op.inputs[n] for n in f32_inputs(op)]
    # Arithmetic on weights is done in f32, and rounded once at its end.
    if not inputs or graph.is_static(operation.results[0]):
        return False
    is_unary = len(op.data_inputs()) == 1
    if op.result.dtype is not DType.F32 or (is_unary and op.kind is Kind.VIEW) or op.name in _FOLDS:
        # A comparison, a move or a fold takes its inputs in the type that they come in.
        return any(mlir.defining_op(x) in chosen and not _is_statistic(graph, x) for x in inputs)
    return op.name != "hip.cast" or mlir.defining_op(inputs[0]) in chosen


def _is_statistic(graph: Graph, value: ir.Value) -> bool:
    """A layer norm's mean and inverse deviation are f32 whatever its input is."""
    op = graph.view(mlir.defining_op(value))
    return op is not None and op.name == "hip.layer_norm" and value.result_number > 0


class _Hazards:
    """Follows hazards forwards."""

    def __init__(self, graph: Graph, dtype: DType) -> None:
        self.graph = graph
        self.dtype = dtype
        self.known: dict[ir.Value, Hazard] = {}

    def of(self, value: ir.Value) -> Hazard:
        if value not in self.known:
            self.known[value] = self._of_constant(fixed_contents(value))
        return self.known[value]

    def visit(self, operation: ir.Operation, op: Op) -> bool:
        """Note the hazards of the op's results, and say whether the op itself may be narrow."""
        inputs = {
            n: self.of(x)
            for n, x in enumerate(op.inputs)
            if x is not None and op.types[n].dtype is DType.F32
        }
        worst = max(inputs.values(), default=Hazard.NONE)
        if op.kind is Kind.CONTRACTION:
            inputs = {n: h if h > Hazard.PASSING else Hazard.NONE for n, h in inputs.items()}
            worst = max(*inputs.values(), self._of_factors(op), Hazard.NONE)
        made = self._made_by(op)
        result = made if worst is Hazard.NONE else max(made, self._passed_on(op, inputs, worst))
        first, *others = operation.results
        self.known[first] = result
        for other in others:
            self.known[other] = max(worst, Hazard.PASSING if op.name == "hip.layer_norm" else made)
        return max(worst, made) is Hazard.NONE

    def _of_constant(self, array: Array | None) -> Hazard:
        if array is None or array.dtype != np.float32:
            return Hazard.NONE
        magnitudes = np.abs(without_repeats(array))
        largest = float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
        if largest > LARGEST_F16:
            return Hazard.HUGE
        if largest > LARGEST_ORDINARY:
            return Hazard.PASSING
        is_tiny = 0 < largest < SMALLEST_NORMAL_F16 and self.dtype is DType.F16
        return Hazard.TINY if is_tiny else Hazard.NONE

    def _of_factors(self, op: Op) -> Hazard:
        if op.name != "hip.gemm" or op.result.dtype is not DType.F32:
            return Hazard.NONE
        hazard = self._of_constant(np.array([op["alpha"], op["beta"]], np.float32))
        return hazard if hazard is Hazard.HUGE else Hazard.NONE

    def _made_by(self, op: Op) -> Hazard:
        if op.result.dtype is not DType.F32:
            return Hazard.NONE
        source = op.types[0].dtype
        if op.name == "hip.cast" and source is not DType.F32:
            if holds_every(source, self.dtype):
                return Hazard.NONE
            return Hazard.PASSING if source.is_float else Hazard.INTEGER
        grows = (
            op.name in _GROWING
            or (op.name == "hip.mul" and op.inputs[0] == op.inputs[1])
            or (op.name == "hip.pow" and not 0 <= op["exponent"] <= 1)
        )
        return Hazard.PASSING if grows else Hazard.NONE

    def _passed_on(self, op: Op, inputs: dict[int, Hazard], worst: Hazard) -> Hazard:
        if op.name in _BOUNDED:
            return Hazard.NONE
        if op.name in NORMS:
            return max(Hazard.NONE if n in f32_inputs(op) else h for n, h in inputs.items())
        if op.name in _GROWING and op.name != "hip.reduce_sum" and worst is not Hazard.INTEGER:
            return Hazard.PASSING if op.name == "hip.exp" else worst
        if op.name in ("hip.min", "hip.max"):
            for n, other in ((0, 1), (1, 0)):
                limit = self.graph.number(op.inputs[n])
                is_far = limit is not None and inputs[n] is not Hazard.TINY
                if limit is not None and is_far and (limit > 0) == (op.name == "hip.min"):
                    return inputs[other]
        if op.name == "hip.div" and inputs[1] >= Hazard.TINY and inputs[0] < Hazard.TINY:
            return Hazard.HUGE if inputs[1] is Hazard.TINY else Hazard.TINY
        if op.name == "hip.reciprocal" and worst is Hazard.TINY:
            return Hazard.HUGE
        if worst is Hazard.TINY and min(inputs.values()) < worst and _adds(op, inputs):
            return Hazard.PASSING
        if worst is Hazard.INTEGER:
            others = [op.inputs[n] for n, hazard in inputs.items() if hazard is not worst]
            if op.kind is Kind.CONTRACTION or not all(map(self.graph.is_static, others)):
                return Hazard.PASSING
        return worst


def _adds(op: Op, inputs: dict[int, Hazard]) -> bool:
    """Whether a tiny input is put beside an ordinary one, rather than scaling it."""
    if op.kind is Kind.CONTRACTION:
        return 2 in inputs and (inputs[2] is Hazard.TINY) != (Hazard.TINY in (inputs[0], inputs[1]))
    return op.name in _ADDITIVE or op.kind is Kind.VIEW


def _sensitive(graph: Graph, ops: Mapping[ir.Operation, Op]) -> set[ir.Operation]:
    """The ops that stay in f32 for the sake of a later one.

    These are the pointwise ops and views that lead to a sine, a rounding or an integer, and those
    that add an input or a parameter to a softmax's scores, since it may be a mask.
    """
    unseen: set[ir.Value] = set(graph.block.arguments)
    for operation, op in ops.items():
        if op.name in _ADDITIVE or op.kind is Kind.VIEW or op.name in ("hip.mul", "hip.div"):
            floats = [op.inputs[n] for n in f32_inputs(op)]
            if any(x in unseen or _is_parameter(x) for x in floats):
                unseen.add(operation.results[0])

    digits: set[ir.Operation | None] = set()
    masks: set[ir.Operation | None] = set()
    for operation, op in reversed(list(ops.items())):
        is_scalar_code = op.kind in (Kind.POINTWISE, Kind.VIEW)
        truncates = op.name == "hip.cast" and not op.result.dtype.is_float
        if op.name in _NEEDING_DIGITS or truncates or (operation in digits and is_scalar_code):
            digits.add(operation)
            digits.update(mlir.defining_op(op.inputs[n]) for n in f32_inputs(op))
        else:
            digits.discard(operation)
        if operation in masks or (op.name in _SOFTMAXES and op.inputs[0] in unseen):
            masks.add(operation)
            masks.update(mlir.defining_op(x) for x in op.data_inputs() if x in unseen)
    return set(filter(None, digits | masks))


def _is_parameter(value: ir.Value) -> bool:
    return constants.constant_op(value) is not None and fixed_contents(value) is None
