"""AMD's dot products within a lane, from the ISA guides."""

import numpy as np

from rocfuse.checking.simulator.chips import Chip, Family
from rocfuse.checking.simulator.faults import Unsupported
from rocfuse.checking.simulator.rounding import widen
from rocfuse.checking.simulator.semantics import Meaning, Pure, Rule, integer_attribute
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array


def _dot2(a: Array, b: Array, c: Array) -> Array:
    """The products are exact in f32. Each sum is rounded, in the order of the guide's formula."""
    products = a * b
    return np.asarray(products[:1] + products[-1:] + c)


def _fdot2(op: ir.Operation, chip: Chip) -> Meaning:
    if chip.family is Family.CDNA2:
        raise Unsupported(f"it flushes subnormals on {chip.name}, which is not modelled")
    if integer_attribute(op, "clamp"):
        raise Unsupported("clamping is not supported")
    return Pure(_dot2, (widen, widen))


RULES: dict[str, Rule] = {"rocdl.fdot2": _fdot2}
