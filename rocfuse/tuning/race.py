"""Whole Programs on the GPU, one against another. It needs no MLIR."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from rocfuse.checking.inputs import random_inputs
from rocfuse.runtime.faults import DataError
from rocfuse.runtime.format.archive import Contents
from rocfuse.runtime.program import Program
from rocfuse.runtime.timing import whole_times
from rocfuse.support.errors import Error
from rocfuse.tuning.bench import Outcome
from rocfuse.types.datatypes import Array, TensorType
from rocfuse.types.seeds import without_seed

_SAMPLES = 15


def race(entrants: Sequence[Contents], device: str) -> list[Outcome]:
    """Time each at its typical shapes. The others must give the same bits as the first."""
    outcomes, wanted = [], None
    for contents in entrants:
        with Program(contents.manifest, contents.parameters, contents.literals) as program:
            inputs, results = _trial_run(program, device)
            if results != (wanted := wanted or results):
                outcomes.append(Outcome("wrong", detail="its results differ from the default's"))
                continue
            low, median, high = statistics.quantiles(whole_times(program, inputs, device, _SAMPLES))
            outcomes.append(Outcome("passed", median, high - low))
    return outcomes


def _trial_run(program: Program, device: str) -> tuple[dict[str, Array], list[bytes]]:
    """Find inputs that the model takes, and give its results. The state is left as they need it."""
    kept = program.state.types if program.manifest.state else {}
    for integer in (1, 0):
        inputs = _made_up(without_seed(program.planner.typical.inputs), integer)
        state = _made_up({name: x.typical for name, x in kept.items()}, integer)
        try:
            _set_state(program, state)
            results = [x.tobytes() for x in program.run(inputs, device, seed=0)]
        except DataError:
            continue
        _set_state(program, state)
        return inputs, results
    raise Error("it takes neither ones nor zeros for its integers")


def _made_up(types: Mapping[str, TensorType], integer: int) -> dict[str, Array]:
    """Random integers would be bad indices."""
    arrays = random_inputs(types).items()
    return {n: np.full_like(x, integer) if x.dtype.kind in "iu" else x for n, x in arrays}


def _set_state(program: Program, state: Mapping[str, Array]) -> None:
    if state:
        program.state.write(state)
