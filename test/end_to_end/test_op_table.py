"""Every row of the op table, in every legal type, compiles and matches the reference."""

import itertools

import pytest
from support.graphs import ARCHITECTURES, main_graph

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.op_cases import cases_of, module_of
from rocfuse.checking.selftest.verdict import run_regardless
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.table import TABLE
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep


def mismatches(cases, arch, numerics="exact"):
    module, inputs, owners = module_of(cases)
    expected = expect(main_graph(module), inputs, numerics=numerics)
    outputs = run_regardless(rocfuse.compile(module, arch=arch, numerics=numerics), inputs)
    verdicts = map(compare, outputs, expected)
    return [f"{case} on {arch}: {wrong}" for case, wrong in zip(owners, verdicts) if wrong]


@pytest.mark.parametrize("name", TABLE)
def test_the_cases_cover_every_legal_type(name):
    covered = {case.dtype.numpy for case in cases_of(name)}
    assert covered == {dtype.numpy for dtype in TABLE[name].dtypes}


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLE)
def test_row_matches_the_reference(name):
    cases, first = list(cases_of(name)), list(TABLE).index(name)
    # Matrix units differ from chip to chip, so contractions are dealt out among all of them.
    hands = len(ARCHITECTURES) if TABLE[name].kind == Kind.CONTRACTION else 2
    archs = itertools.islice(itertools.cycle(ARCHITECTURES), first, None, 1 if hands > 2 else 3)
    wrong = [line for n in range(hands) for line in mismatches(cases[n::hands], next(archs))]
    assert not wrong, "\n".join(wrong)


def last_float(case):
    dtypes = (DType.of(x.dtype) for x in reversed(case.arrays))
    return next((dtype for dtype in dtypes if dtype.is_float), None)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", DType.F32), ("gfx1151", DType.F16)])
def test_rows_match_the_reference_with_fast_numerics(arch, dtype):
    rows = [name for name, row in TABLE.items() if row.kind != Kind.VIEW and dtype in row.dtypes]
    cases = [next(c for c in cases_of(name) if last_float(c) is dtype) for name in rows]
    wrong = mismatches(cases, arch, numerics="fast")
    assert not wrong, "\n".join(wrong)
