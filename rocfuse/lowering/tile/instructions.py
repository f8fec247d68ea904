"""Multiplying fragments, on one of the target's units or by plain FMAs."""

from rocfuse.elements.convert import convert
from rocfuse.elements.value import Value, fma
from rocfuse.lowering.backends.backend import Backend
from rocfuse.targets.matrix_units import MatrixUnit


def multiply(backend: Backend, unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
    """`d + a * b` on fragments, which may hold the operands of several instructions."""
    instruction = _fma if unit.instruction == "fma" else backend.multiply
    for step in range(a.lanes // unit.a_slots):
        left = a.slice(step * unit.a_slots, unit.a_slots)
        right = b.slice(step * unit.b_slots, unit.b_slots)
        if unit.is_swapped:
            left, right = right, left
        d = instruction(unit, left, right, d)
    return d


def _fma(unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
    a, b = convert(a, d.dtype), convert(b, d.dtype)
    for k in range(unit.k):
        d = fma(a.slice(k, 1), b.pick(range(k, b.lanes, unit.k)), d)
    return d


def pin_accumulators(backend: Backend, unit: MatrixUnit, sums: list[Value]) -> list[Value]:
    """Pin vector sums here, or LLVM would delay them past branches and spill their operands."""
    return sums if unit.has_matrix_instruction else [backend.opaque(x, pinned=True) for x in sums]
