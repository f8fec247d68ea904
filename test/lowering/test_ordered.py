"""Scans, sorts and suppression: their launches, their fusion, and rows of an open length."""

import numpy as np
import pytest
from support.checked import checked, only_kernel, with_config
from support.graphs import graph
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.dialects import table


def sorted_with_places(b, x, **attributes):
    return table.build("rocfuse.sort", b.context, [x], results=2, **attributes)


def assert_no_spills(program):
    assert not any(kernel.resources.scratch_bytes for kernel in program.manifest.kernels.values())


def test_the_top_five_of_a_vocabulary_take_two_launches_with_their_neighbours():
    def body(b, x):
        values, places = sorted_with_places(b, b.op("hip.neg", x), descending=True, count=5)
        return b.op("hip.exp", values), places

    program = checked(graph(body, "1x50257xf16"), "gfx1201")
    assert [kernel.kind for kernel in program.manifest.kernels.values()] == ["ordered"] * 2
    assert len(program.manifest.launches) == 2
    assert program.manifest.workspace_bytes <= 1024
    assert_no_spills(program)


@pytest.mark.slow
def test_a_sort_launches_once_more_for_32_times_the_length():
    """Tiles of 4 make a short row take several merges. The count is on both sides of a tile."""
    n, k = symbol("n", least=1, most=5000), symbol("k", least=1, most=5000)
    module = symbolic_graph(
        lambda b, x, _: sorted_with_places(b, x, axis=0, count=k),
        "n + k, 3: i64",
        "k: i1",
        n=n,
        k=k,
    )
    config = "ordered:v1:lanes=2,vector=2,numWaves=1"
    program = rocfuse.compile(with_config(module, config, "gfx942"), "gfx942")
    for length, count, launches in ((2, 1, 2), (128, 127, 2), (131, 3, 3), (4200, 70, 4)):
        x = np.random.default_rng(length).integers(-9, 9, (length, 3)) << 40
        results = check(program, [x, np.zeros(count, bool)])
        assert (first_failure(results), len(results)) == (None, launches)


def test_a_short_row_of_an_open_length_is_sorted_in_one_launch():
    module = symbolic_graph(sorted_with_places, "n + 1: i32", n=symbol("n", 128))
    program = rocfuse.compile(module, "gfx1201")
    for length, launches in ((1, 1), (512, 1), (513, 2)):
        results = check(program, [np.random.default_rng(0).integers(0, 99, length, np.int32)])
        assert (first_failure(results), len(results)) == (None, launches)


def test_a_long_running_sum_is_accurate_to_two_ulps():
    """Added one by one in f32, these are off by a hundred."""
    module = symbolic_graph(lambda b, x: b.op("rocfuse.scan", x), "n: f32", n=symbol("n", 128))
    program = rocfuse.compile(module, "gfx1100")
    for length, launches in ((1, 1), (700, 1), (70001, 2)):
        x = np.random.default_rng(0).choice(np.float32([0.01, 0.013]), length)
        [totals] = program.run([x], "sim")
        np.testing.assert_allclose(totals, x.cumsum(dtype=float), rtol=2 * 2**-23)
        assert len(program.planner.plan({"input0": x.shape}).manifest.launches) == launches
    assert_no_spills(program)


def test_the_bits_of_a_scan_depend_on_neither_the_layout_nor_the_wave():
    x = np.random.default_rng(0).normal(size=(5, 777)).astype(np.float32)

    def totals(x, axis, arch):
        module = graph(lambda b, x: b.op("rocfuse.scan", x, axis=axis), x)
        program = rocfuse.compile(with_config(module, "ordered:v1:lanes=64,vector=2", arch), arch)
        return program.run([x], "sim")[0]

    np.testing.assert_array_equal(totals(x, 1, "gfx942"), totals(x.T, 0, "gfx1151").T)


def test_a_reversed_scan_and_a_slice_of_it_are_one_kernel():
    def body(b, x):
        totals = b.op("rocfuse.scan", b.slice(b.op("hip.abs", x), 1, -1, -99, -1))
        return b.op("hip.add", b.slice(totals, 1, -1, -99, -1), x), b.slice(totals, 1, 49, 50)

    assert only_kernel(checked(graph(body, "3x50xf16"), "sm_90")).kind == "ordered"


def test_a_sort_of_a_broadcast_row_keeps_its_order():
    def body(b, x):
        return sorted_with_places(b, b.expand(x, (3, 20)))[0]

    only_kernel(checked(graph(body, "3x1xf32")))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("scan", "ordered:v1:lanes=12", "must be powers of two"),
        ("scan", "ordered:v1:lanes=512", "512 lanes do not fit in 256 threads"),
        ("scan", "ordered:v1:lanes=4,parts=5", "parts must be at most lanes"),
        ("sort", "ordered:v1:lanes=4,parts=2", "parts is only for a scan"),
        ("sort", "ordered:v1:lanes=1024,vector=16,numWaves=16", "needs 131072 bytes of LDS"),
        ("sort", "reduce:v1:lanes=4", "a scan, a sort or a suppression needs ordered:v1:"),
    ],
)
def test_a_config_that_does_not_suit_is_refused(name, config, message):
    module = graph(lambda b, x: b.op(f"rocfuse.{name}", x), "3x50xf32")
    with pytest.raises(rocfuse.Error, match=message):
        rocfuse.compile(with_config(module, config, "gfx942"), "gfx942")
