"""Every row of the op table, in several types."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from rocfuse.checking.selftest.op_cases import Case, cases_of, module_of
from rocfuse.checking.selftest.recipe import Named, Recipe, checked
from rocfuse.dialects.table import TABLE
from rocfuse.types.datatypes import DType

_MOST_CALLS = 6
"""The most cases for one op. The test suite runs them all, but selftest must be quick."""
_FIRST_TYPES = (DType.F32, DType.F16, DType.BF16, DType.I32, DType.I64, DType.UI8, DType.F64)


def cases() -> Iterator[Named]:
    for name in TABLE:
        yield f"op/{name}", partial(_row, name)


def _row(name: str) -> Recipe:
    module, inputs, owners = module_of(_casts() if name == "hip.cast" else _sample(name))
    return checked(module, inputs, labels=list(map(str, owners)))


def _sample(name: str) -> list[Case]:
    """Pick cases by cycling through the types, with a later variant for each type."""
    by_type = defaultdict(list)
    for case in cases_of(name):
        by_type[case.dtype].append(case)
    types = [dtype for dtype in dict.fromkeys((*_FIRST_TYPES, *by_type)) if dtype in by_type]
    chosen: list[Case] = []
    while len(chosen) < _MOST_CALLS and any(by_type.values()):
        for calls in filter(None, (by_type[dtype] for dtype in types)):
            chosen.append(calls.pop(len(chosen) % len(calls)))
    return chosen[:_MOST_CALLS]


def _casts() -> list[Case]:
    """Cast between each pair of common types, since each uses a different instruction."""
    pairs = {
        (DType.of(case.arrays[0].dtype), case.attributes["result"].dtype): case
        for case in reversed(list(cases_of("hip.cast")))
    }
    common = (*_FIRST_TYPES, DType.I1)
    wanted = [(source, to) for source in common for to in common if source != to]
    wanted += [pair for t in DType if t.is_fp8 for pair in ((t, DType.F32), (DType.F32, t))]
    return [pairs[pair] for pair in wanted]
