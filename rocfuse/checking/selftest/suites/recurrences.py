"""Recurrences long and wide enough for their workgroups to drift apart, if they can."""

from collections.abc import Iterator
from functools import partial

from rocfuse.checking.selftest.data import Data
from rocfuse.checking.selftest.op_cases import Case, module_of
from rocfuse.checking.selftest.recipe import Named, Recipe, checked
from rocfuse.checking.selftest.recurrence_variants import call
from rocfuse.elements.recurrence import CellKind
from rocfuse.types.datatypes import DType

_CASES: dict[str, tuple[CellKind, DType, int, int, int, str]] = {
    "lstm/f32": ("lstm", DType.F32, 24, 1, 256, "bias h c"),
    "lstm/f16": ("lstm", DType.F16, 12, 3, 130, "bias"),
    "lstm/batch": ("lstm", DType.F32, 4, 37, 96, "h c"),
    "lstm/per-step": ("lstm", DType.F32, 6, 3, 130, "bias lengths peepholes"),
    "gru/f32": ("gru", DType.F32, 12, 2, 128, "bias h"),
}
"""Each has its steps, batch and hidden size, and then its optional inputs."""


def cases() -> Iterator[Named]:
    for name, case in _CASES.items():
        yield f"recurrence/{name}", partial(_recipe, *case)


def _recipe(
    cell: CellKind, dtype: DType, steps: int, batch: int, hidden: int, given: str
) -> Recipe:
    data = Data(dtype, 0)
    inputs, attributes = call(data, cell, steps, batch, hidden, given, direction="bidirectional")
    module, arrays, _ = module_of([Case(f"rocfuse.{cell}", tuple(inputs), attributes)])
    return checked(module, arrays)
