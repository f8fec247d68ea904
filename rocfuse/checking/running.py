"""Running a Program on inputs that are made to be hard, and so need not be valid."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rocfuse.runtime.faults import DataError
from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import Array


def run_regardless(program: Program, inputs: Sequence[Array], device: str = "sim") -> list[Array]:
    """The results, even if a stray index was clamped or an integer was divided by zero."""
    if not program.manifest.checks:
        return program.run(inputs, device)
    plan = program.planner.plan({name: x.shape for name, x in zip(program.inputs, inputs)})
    outputs = [np.empty(x.shape, x.dtype.numpy) for x in plan.outputs.values()]
    with suppress(DataError):
        program.run(inputs, device, outputs=outputs)
    return outputs
