"""One Program for each op, and for each random graph, is right at many values of its symbols."""

import numpy as np
import pytest
from support import symbolic_cases, symbolic_graphs
from support.graphs import ARCHITECTURES
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse import mlir
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.table import TABLE
from rocfuse.types.datatypes import DType

ROWS = [
    name
    for name, row in TABLE.items()
    if row.kind is not Kind.RECURRENCE and not name.endswith("_shape")
]
"""The Builder writes every symbolic reshape as a `tensor.reshape`."""
QUICK = ("hip.slice", "hip.pad", "tensor.concat", "hip.reduce_mean", "rocfuse.iota")
QUICK_SEEDS = (17, 21)


def faults(name, templates):
    assert templates
    first = ROWS.index(name)
    archs = (ARCHITECTURES[(first + n) % len(ARCHITECTURES)] for n in range(len(templates)))
    return [x for case, arch in zip(templates, archs) for x in symbolic_cases.faults_of(case, arch)]


@pytest.mark.parametrize("name", QUICK)
def test_a_case_of_a_row(name):
    assert faults(name, list(symbolic_cases.templates_of(name))[-1:]) == []


@pytest.mark.large
@pytest.mark.parametrize("dtype", [DType.F32, DType.F16], ids=str)
@pytest.mark.parametrize("name", ROWS)
def test_every_case_of_a_row(name, dtype):
    assert faults(name, list(symbolic_cases.templates_of(name, dtype))) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=() if n in QUICK_SEEDS else pytest.mark.large) for n in range(40)],
)
def test_a_random_graph_gives_what_it_does_with_its_extents_pinned(seed):
    assert list(symbolic_graphs.faults_of(seed)) == []


def test_kernels_that_differ_only_in_a_symbolic_bound_stay_apart():
    n = symbol("n", 4, most=8)

    def body(b, x, _):
        return [b.slice(x, 0, start, start + 2) for start in (n, 2 * n)]

    module = symbolic_graph(body, "20: i32", "n: i1", n=n)
    program = rocfuse.compile(module, arch="gfx942", fusion="none")
    outputs = program.run([np.arange(20, dtype=np.int32), np.zeros(3, bool)], device="sim")
    assert [x.tolist() for x in outputs] == [[3, 4], [6, 7]]


def _tail(b, x, y):
    """It is empty wherever m is at least n."""
    return b.slice(x, 0, mlir.type_of(y).shape[0], 2**62)


@pytest.mark.parametrize("fusion", ["graph", "none"])
def test_a_part_that_is_empty_for_many_values_is_not_read(fusion):
    def body(b, x, y):
        tail = b.op("hip.neg", _tail(b, x, y))
        return b.concat([y, tail], 0), tail

    module = symbolic_graph(body, "n, 3: i32", "m, 3: i32", n=symbol("n"), m=symbol("m", 4))
    program = rocfuse.compile(module, arch="gfx1201", fusion=fusion)
    for n, m in ((9, 4), (2, 0), (2, 1), (3, 3), (2, 7), (0, 2), (0, 0)):
        x, y = (np.arange(3 * rows, dtype=np.int32).reshape(rows, 3) + rows for rows in (n, m))
        joined, tail = program.run([x, y], device="sim")
        np.testing.assert_array_equal(joined, np.concatenate([y, -x[m:]]))
        np.testing.assert_array_equal(tail, -x[m:])


def test_a_sum_over_such_a_part_asks_for_a_range():
    def body(b, x, y):
        return b.op("hip.reduce_sum", _tail(b, x, y), b.integers([0]))

    module = symbolic_graph(body, "n: f32", "m: f32", n=symbol("n"), m=symbol("m", 4))
    with pytest.raises(rocfuse.Error, match=r"can be 0 in too many ways.*'m' or 'n'"):
        rocfuse.compile(module, arch="gfx942")


def test_a_split_row_may_be_shorter_than_its_parts_are_many():
    def body(b, x):
        return b.op("hip.reduce_mean", x, b.integers([1]))

    program = rocfuse.compile(symbolic_graph(body, "2, n: f32", n=symbol("n", 40000)), "gfx942")
    assert len(program.manifest.launches) == 2
    for n in (1, 7, 1001):
        x = np.arange(2 * n, dtype=np.float32).reshape(2, n)
        np.testing.assert_allclose(program.run([x], "sim")[0], x.mean(1, keepdims=True), 1e-6)
