"""AMD's loads straight to LDS."""

import numpy as np
import pytest
from support.buffer_kernels import (
    LDS_BARRIER,
    OUT_OF_RANGE,
    descriptor,
    only_if,
    per_thread,
    pointer,
)
from support.simulated_kernels import kernel

from rocfuse.checking.simulator.counters import Traffic
from rocfuse.checking.simulator.faults import SimulationFault

THREAD = np.arange(256)
"""Two workgroups of two waves."""
WAVE = THREAD // 64 % 2
SOURCE = np.arange(1, 2049, dtype=np.float16)
MEMREF, TILE = "memref<?xf16, 1>", "memref<2048xf16, 3>"
MARK = "rocdl.asyncmark"
ROUTES = ("buffer", "global")


def load(route="buffer", width=4, to="%to", aux=0, immediate=0):
    if route == "global":
        return f""""rocdl.global.load.async.lds"(%from, {to})
            {{size = {width} : i32, offset = {immediate} : i32, aux = {aux} : i32}}
            : (!llvm.ptr<1>, !llvm.ptr<3>) -> ()"""
    return f""""rocdl.raw.ptr.buffer.load.async.lds"
        (%rsrc, {to}, %n{width}, %lane, %scalar, %n{immediate}) {{aux = {aux} : i32}}
        : (!llvm.ptr<8>, !llvm.ptr<3>, i32, i32, i32, i32) -> ()"""


def wait(marks_left=0):
    return f"rocdl.wait.asyncmark {marks_left}"


def finish(width=4, tile="%tile"):
    """The workgroup's threads copy LDS out, the last thread's part first."""
    vector = f"vector<{width // 2}xf16>"
    return f"""%mirror = arith.subi %c127, %tid : index
        %at = arith.muli %mirror, %c{width // 2} : index
        %v = vector.load {tile}[%at] : {TILE}, {vector}
        %place = arith.addi %first, %mirror : index
        %o = arith.muli %place, %c{width // 2} : index
        vector.store %v, %out[%o] : {MEMREF}, {vector}"""


def run(*lines, width=4, chip="gfx942", lane=None, scalar=0, lds=None):
    columns = map(per_thread, ("lane", "scalar", "lds_bytes"), range(3))
    setup = f"""%first = arith.muli %bid, %c128 : index
        %i = arith.addi %first, %tid : index
        {" ".join(columns)}
        {" ".join(f"%n{n} = arith.constant {n} : i32" for n in (0, 2, 4, 16))}
        %size = arith.constant {2**31} : i64
        %tile = memref.view %lds[%c64][] : memref<8256xi8, 3> to {TILE}
        %second = memref.view %lds[%c4160][] : memref<8256xi8, 3> to {TILE}
        {pointer("p", "%in", MEMREF)} {pointer("t", "%tile", TILE)} {pointer("s", "%second", TILE)}
        {descriptor("%p", "%size", chip)}
        %from = llvm.getelementptr %p[%lane] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i8
        %to = llvm.getelementptr %t[%lds_bytes] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i8
        %to2 = llvm.getelementptr %s[%lds_bytes] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i8"""
    parameters = f"%in: {MEMREF}, %table: memref<?xi64, 1>, %out: {MEMREF}"
    simulated = kernel(parameters, "\n".join([setup, *lines]), chip, lds_bytes=8256)
    lane = width * THREAD if lane is None else lane
    lds = 64 * width * WAVE if lds is None else lds
    table = np.stack(np.broadcast_arrays(lane, scalar, lds, THREAD), axis=1)
    out = np.zeros((256, width // 2), np.float16)
    return out, simulated.launch([2], [128], [SOURCE, table, out], [2], count=True)


LAND = f"{MARK} {wait()} {LDS_BARRIER}"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("chip", "width"), [("gfx90a", 4), ("gfx942", 4), ("gfx950", 4), ("gfx950", 16)]
)
def test_lanes_gather_and_write_side_by_side(route, chip, width):
    order = np.random.default_rng(0).permutation(256)
    lines = load(route, width, aux=2), LAND, finish(width)
    out, counters = run(*lines, width=width, chip=chip, lane=width * order)
    assert (out == SOURCE.reshape(-1, width // 2)[order]).all()
    assert counters.arguments[0].bytes_read == 256 * width


def test_a_load_is_one_access_of_each_memory_and_has_no_conflicts():
    clear = f"""%zeros = arith.constant dense<0.0> : vector<8xf16>
        %o = arith.muli %i, %c8 : index
        vector.store %zeros, %out[%o] : {MEMREF}, vector<8xf16>"""
    _, counters = run(load(width=16), LAND, clear, width=16, chip="gfx950")
    assert counters.arguments[0] == Traffic(bytes_read=4096, accesses=4)
    assert (counters.lds_accesses, counters.bank_conflict_cycles) == (4, 0)


@pytest.mark.parametrize("wanted", [THREAD % 3 != 0, THREAD < 0])
def test_lanes_out_of_range_write_zeros(wanted):
    lane = np.where(wanted, 4 * THREAD, OUT_OF_RANGE)
    out, _ = run(
        load("global").replace("%from", "%p"), LAND, load(), LAND, finish(), lane=lane, scalar=8
    )
    assert (out == SOURCE.reshape(-1, 2)[THREAD + 2] * wanted[:, np.newaxis]).all()


@pytest.mark.parametrize("route", ROUTES)
def test_inactive_lanes_write_nothing_and_keep_their_places(route):
    fill = load("global").replace("%from", "%p")
    some = only_if("some", "uge, %tid, %c5 : index", load(route))
    out, _ = run(fill, LAND, some, LAND, finish())
    assert (out == SOURCE.reshape(-1, 2)[np.where(THREAD % 128 < 5, 0, THREAD)]).all()


TWO_LOADS = f"{load()} {MARK} {load('global', to='%to2')} {MARK}"


def test_a_wait_lands_all_but_the_newest_marks():
    out, _ = run(TWO_LOADS, wait(1), LDS_BARRIER, finish(), wait())
    assert (out.ravel() == SOURCE[:512]).all()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([TWO_LOADS, LDS_BARRIER, finish()], "read of byte 572 .* before the wait"),
        ([TWO_LOADS, wait(2), LDS_BARRIER, finish()], "read .* before the wait"),
        ([TWO_LOADS, wait(1), LDS_BARRIER, finish(tile="%second")], "read .* before the wait"),
        ([load(), wait(), LDS_BARRIER, finish()], "read .* before the wait"),
        ([load(), MARK, LDS_BARRIER, load("global")], "write .* before the wait"),
        ([TWO_LOADS, LDS_BARRIER, wait(), finish()], "race: read .* thread 127 wrote"),
        ([load(), LAND, finish(), load()], "race: write .* thread 127 read"),
        ([TWO_LOADS, wait(1), LDS_BARRIER, finish()], "gpu.return .* ends before the wait"),
        ([only_if("one", "eq, %i, %c137 : index", load())], r"\(1, .* thread 9 .* ends before"),
    ],
)
def test_touching_a_load_too_soon(lines, message):
    with pytest.raises(SimulationFault, match=message):
        run(*lines)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ({"lds": 4 * THREAD}, "thread 1 .* the pointer to LDS differs"),
        ({"lds": 0}, "race: write of byte 64 "),
        ({"lds": 3844 * WAVE}, "thread 127 .* out-of-bounds write"),
        ({"lds": 258 * WAVE}, "thread 64 .* misaligned write"),
        ({"lane": 2 * THREAD}, "thread 1 .* misaligned read"),
        ({"lane": 4096}, "out-of-bounds read"),
    ],
)
def test_wrong_addresses(route, operands, message):
    with pytest.raises(SimulationFault, match=message):
        run(load(route), **operands)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("chip", "options", "message"),
    [
        ("gfx942", {"width": 16}, "16 bytes straight to LDS is not supported on gfx942"),
        ("gfx950", {"width": 2}, "2 bytes straight to LDS is not supported"),
        ("gfx1100", {}, "not supported on gfx1100"),
        ("gfx1201", {}, "not supported on gfx1201"),
        ("gfx942", {"immediate": 4}, "only an immediate offset of 0"),
        ("gfx942", {"aux": 16}, "aux = 16"),
    ],
)
def test_refusals(route, chip, options, message):
    with pytest.raises(SimulationFault, match=message):
        run(load(route, **options), chip=chip)


@pytest.mark.parametrize("line", [MARK, wait()])
def test_marks_need_a_chip_with_such_loads(line):
    with pytest.raises(SimulationFault, match="not supported on gfx1151"):
        kernel("", line, "gfx1151")
