"""What one element of an op costs, found by running the op's own element rule."""

import math
from dataclasses import dataclass
from itertools import count

from rocfuse import mlir
from rocfuse.dialects.constants import EXTENTS
from rocfuse.dialects.definition import Kind, Op
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Var
from rocfuse.elements.position import Position
from rocfuse.elements.site import Read, Site, answered
from rocfuse.elements.terms import Apply, Bisection, Dot, Fold, Load, Term, terms_under
from rocfuse.elements.value import Value
from rocfuse.mlir import ir
from rocfuse.targets.architectures import architecture
from rocfuse.targets.cost import Work
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import typical

_INSTRUCTIONS = {"arith.constant": 0, "arith.divf": 10, "math.sqrt": 10, "arith.remf": 40}
_INSTRUCTIONS |= dict.fromkeys(("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"), 25)
_ONE_INSTRUCTION = ("fma", "absf", "copysign", "floor", "ceil", "trunc", "roundeven")
_LIBRARY_CALL = 40
_INDEX_CODE = 4
"""The index code for each input of a view. The load hides its time, but not its size."""
_FOLD_CODE = 16
_ORDERED_STEPS = 32
"""A scan takes fewer instructions for an element, and a sort more. No choice depends on it."""
_STEPS_FROM_DATA = 3
"""A guess at the length of a fold that the data cut short."""


@dataclass(frozen=True)
class Profile:
    instructions: float
    """The instructions for each element of the result, not counting a contraction's products."""
    reads: tuple[float, ...]
    """For each data input, how many of its elements go into one of the result."""
    folds: bool
    code: float
    """Roughly how many instructions the op adds to a kernel's text."""


def profile_of(op: Op) -> Profile:
    numbers = [n for n in range(len(op.inputs)) if op.has(n) and not op.is_static_input(n)]
    if op.result.size == 0:
        return Profile(0, (0,) * len(numbers), False, 0)
    if op.kind is Kind.VIEW:
        code = 0 if op.definition.is_reshape else _INDEX_CODE * len(numbers)
        return Profile(0, (1,) * len(numbers), False, code)
    if op.name == EXTENTS and op.result.size == 1:
        return Profile(1, (), False, 0)  # it is a scalar argument, with less code than a load
    if op.kind is Kind.SOURCE:
        return Profile(1, (), False, _INDEX_CODE * len(op.attributes.get("values", [0])))
    if op.kind is Kind.ORDERED:
        return Profile(_ORDERED_STEPS, (1,) * len(numbers), True, _FOLD_CODE)
    element = Var("element", op.result.size)
    rule = op.definition.element(
        op, Site(Position.flat(op.result.shape, element.index), 0, (), count())
    )

    def load(read: Read) -> Term:
        return Load(op.types[read.input].dtype, read.input, read.position.offset, read.mask)

    terms = terms_under([answered(rule, load)])

    # A norm's statistics are shared by its row, so its folds visit each element once.
    is_shared = op.kind is Kind.REDUCTION and op.result.size == op.types[0].size

    searched = {term.var for term in terms if isinstance(term, Bisection)}
    stopped = {term.var for term in terms if isinstance(term, Fold) and term.steps}

    def steps(var: Var) -> int:
        if var in stopped:
            return _STEPS_FROM_DATA
        return typical(var.extent).bit_length() if var in searched else typical(var.extent)

    def times(term: Term) -> float:
        return 1 if is_shared else math.prod(steps(v) for v in term.variables if v != element)

    applied = {term: _instructions(term) for term in terms if isinstance(term, Apply)}
    instructions = sum(n * times(term) for term, n in applied.items())
    lengths = (steps(term.var) for term in terms if isinstance(term, Fold))
    instructions += sum(1 if is_shared else length for length in lengths)
    loads = [term for term in terms if isinstance(term, Load)]
    reads = (max((times(t) for t in loads if t.argument == n), default=0) for n in numbers)
    folds = sum(isinstance(term, Fold | Dot) for term in terms)
    code = max(1, sum(applied.values()) + _FOLD_CODE * folds)
    return Profile(instructions, tuple(reads), folds > 0, code)


def work_of(op: Op) -> Work:
    """The op's arithmetic, at typical extents. Its bytes depend on what it is fused with."""
    work = Work(instructions=profile_of(op).instructions * op.result.typical.size)
    if op.kind is Kind.RECURRENCE:
        return work + Work(instructions=typical(op.types[0].size * op.types[1].shape[-1]))
    if op.definition.product is None:
        return work
    product = op.definition.product(op).typical
    flops = 2 * product.batch * product.m * product.n * product.k
    if scores := product.scores:
        flops += 2 * product.batch * product.m * scores.depth * product.k
        flops //= 2 if scores.is_causal and scores.queries == product.k else 1
    return work + Work(matrix_flops=flops, matrix_dtype=product.dtype)


def _instructions(term: Apply) -> int:
    """Emits the scalar code into a module of its own, and counts."""
    module = ir.Module.create(ir.Location.unknown())
    with ir.InsertionPoint(module.body), ir.Location.unknown():
        operands = [Value.constant(1, x.dtype.widened) for x in term.inputs]
        term.function(Hardware(architecture("gfx942"), term.dtype), *operands)
    emitted = sum(_weight(op.name) for op in mlir.ops_in(module.body))
    return max(1, emitted) * (4 if term.dtype is DType.F64 else 1)


def _weight(name: str) -> int:
    is_call = name.startswith("math.") and name.removeprefix("math.") not in _ONE_INSTRUCTION
    return _INSTRUCTIONS.get(name, _LIBRARY_CALL if is_call else 1)
