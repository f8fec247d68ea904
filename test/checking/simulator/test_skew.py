"""Waves that run one barrier behind the others."""

import random

import numpy as np
import pytest
from support.buffer_kernels import LDS_BARRIER, only_if, pointer
from support.simulated_kernels import kernel

from rocfuse.checking.simulator.faults import SimulationFault

MEMREF, TILE = "memref<?xf32, 1>", "memref<128xf32, 3>"
SETUP = f"""%tile = memref.view %lds[%c0][] : memref<512xi8, 3> to {TILE}
    %first = arith.muli %bid, %c128 : index
    %i = arith.addi %first, %tid : index
    %mirror = arith.subi %c127, %tid : index
    %late = arith.cmpi uge, %tid, %c64 : index
    %x = memref.load %in[%i] : {MEMREF}"""
SOURCE = np.arange(3 * 128, dtype=np.float32).reshape(3, 128)
WRITE = f"memref.store %x, %tile[%tid] : {TILE}"
READ = f"%y = memref.load %tile[%mirror] : {TILE}"
FINISH = f"memref.store %y, %out[%i] : {MEMREF}"
ONE, TWO = LDS_BARRIER, f"{LDS_BARRIER} {LDS_BARRIER}"
SKEW = f"scf.if %late {{ {LDS_BARRIER} }}"
CATCH_UP = f"scf.if %late {{ }} else {{ {LDS_BARRIER} }}"
LOOP = "scf.for %n = %c0 to %bid step %c1"
CHIPS = ("gfx942", "gfx1201", "sm_90")


def in_one_workgroup(name, line):
    return only_if(name, "eq, %bid, %c1 : index", line)


def run(*lines, chip="gfx942"):
    out, scratch = np.zeros_like(SOURCE), np.zeros_like(SOURCE)
    parameters = f"%in: {MEMREF}, %out: {MEMREF}, %scratch: {MEMREF}"
    simulated = kernel(parameters, "\n".join([SETUP, *lines]), chip, lds_bytes=512)
    simulated.launch([3], [128], [SOURCE, out, scratch], [1], scratch=[2])
    return out


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "lines",
    [
        [SKEW, WRITE, TWO, READ, CATCH_UP],
        [WRITE, ONE, SKEW, READ, TWO, WRITE, CATCH_UP],
        [SKEW, WRITE, ONE, CATCH_UP, READ],
        [SKEW, ONE, WRITE, CATCH_UP, ONE, READ],
        [SKEW, CATCH_UP, WRITE, ONE, READ],
        [SKEW, WRITE, ONE, WRITE, TWO, READ, CATCH_UP],
        [SKEW, f"{LOOP} {{", WRITE, TWO, READ, TWO, "}", CATCH_UP, WRITE, ONE, READ],
        [in_one_workgroup("a", SKEW), WRITE, ONE, in_one_workgroup("b", CATCH_UP), READ],
    ],
)
def test_exchanges(lines, chip):
    assert (run(*lines, FINISH, chip=chip) == SOURCE[:, ::-1]).all()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([SKEW, WRITE, ONE, READ], "read .* thread 127 wrote with one barrier between"),
        ([WRITE, ONE, SKEW, READ, ONE, WRITE], "write .* thread 127 read with one barrier"),
        ([SKEW, WRITE, ONE, WRITE.replace("%tid", "%mirror")], "write .* wrote with one barrier"),
        ([WRITE, SKEW, READ], "race: read .* no barrier between"),
        ([SKEW, WRITE, CATCH_UP, READ], "race: read .* no barrier between"),
        ([in_one_workgroup("a", SKEW), WRITE, ONE, READ], r"\(1, .* one barrier"),
        ([SKEW, WRITE, ONE, in_one_workgroup("a", CATCH_UP), READ], r"\(0, .* one barrier between"),
        ([SKEW, ONE, SKEW], "thread 0 .* falls two barriers behind"),
        ([only_if("a", "ult, %tid, %c72 : index", ONE)], "thread 72 .* misses a barrier"),
        ([SKEW, "gpu.barrier"], "thread 0 .* cannot order global memory while .* skewed"),
        (["scf.if %late { gpu.barrier }"], "gpu.barrier .* thread 0 .* misses a barrier"),
        ([SKEW, "scf.if %late { } else { gpu.barrier }"], "thread 64 .* misses a barrier"),
        ([SKEW, TWO], r"gpu.return .* thread 0 .* one barrier behind .* gpu.barrier on line 17"),
    ],
)
def test_faults(lines, message, chip):
    with pytest.raises(SimulationFault, match=message):
        run(*lines, chip=chip)


def test_a_landed_copy_needs_two_barriers():
    copy = f"""{pointer("p", "%in", MEMREF)} {pointer("t", "%tile", TILE)}
        %wave = arith.andi %tid, %c64 : index
        %from_at = arith.index_cast %i : index to i32
        %to_at = arith.index_cast %wave : index to i32
        %from = llvm.getelementptr %p[%from_at] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, f32
        %to = llvm.getelementptr %t[%to_at] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, f32
        "rocdl.global.load.async.lds"(%from, %to)
            {{size = 4 : i32, offset = 0 : i32, aux = 0 : i32}}
            : (!llvm.ptr<1>, !llvm.ptr<3>) -> ()
        rocdl.asyncmark {TWO} rocdl.wait.asyncmark 0"""
    assert (run(SKEW, copy, TWO, READ, CATCH_UP, FINISH) == SOURCE[:, ::-1]).all()
    with pytest.raises(SimulationFault, match="wrote with one barrier between"):
        run(SKEW, copy, ONE, READ)


def test_a_skewed_barrier_orders_no_global_memory_even_on_nvidia():
    write = f"memref.store %x, %scratch[%i] : {MEMREF}"
    read = f"%j = arith.addi %first, %mirror : index %y = memref.load %scratch[%j] : {MEMREF}"
    assert (run(SKEW, write, CATCH_UP, ONE, read, FINISH, chip="sm_90") == SOURCE[:, ::-1]).all()
    with pytest.raises(SimulationFault, match="race: read of offset 127"):
        run(SKEW, write, ONE, read, chip="sm_90")


WAVES = 3


def is_safe(steps, table):
    """By the hardware's rule: an access is before another wave's if it follows fewer barriers."""
    counts, accesses = [0] * WAVES, []
    for (kind, width), row in zip(steps, table):
        for wave, start in enumerate(row):
            if start >= 0 and kind == "barrier":
                counts[wave] += 1
            elif start >= 0:
                touched = set(range(start, start + width))
                for other, other_kind, others_bytes, count in accesses:
                    conflicts = "write" in (kind, other_kind) and touched & others_bytes
                    if conflicts and other != wave and count >= counts[wave]:
                        return False
                accesses.append((wave, kind, touched, counts[wave]))
    return len(set(counts)) == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_random_kernel_passes_that_counting_barriers_finds_unsafe(seed):
    rng = random.Random(seed)
    accesses = [(kind, rng.choice([4, 16])) for kind in rng.sample(["read", "write"] * 3, 6)]
    steps = [step for access in [("write", 16), *accesses] for step in (access, ("barrier", 0))]
    lines = [
        """%wave = arith.divui %tid, %c32 : index %lane = gpu.lane_id
        %leads = arith.cmpi eq, %lane, %c0 : index"""
        f" %row = arith.muli %bid, %c{len(steps) * WAVES} : index"
        " %own = arith.addi %row, %wave : index"
    ]
    for n, (kind, width) in enumerate(steps):
        vector, place = f"vector<{width}xi8>", f"%lds[%at{n}] : memref<64xi8, 3>"
        access = {
            "read": f"%v = vector.load {place}, {vector}",
            "write": f"%v = ub.poison : {vector} vector.store %v, {place}, {vector}",
        }
        action = f"scf.if %leads {{ {access[kind]} }}" if kind in access else LDS_BARRIER
        lines += [
            f"%i{n} = arith.addi %own, %c{n * WAVES} : index",
            f"%at{n} = memref.load %starts[%i{n}] : memref<?xindex, 1>",
            only_if(f"on{n}", f"sge, %at{n}, %c0 : index", action),
        ]
    simulated = kernel("%starts: memref<?xindex, 1>", "\n".join(lines), "gfx1201", lds_bytes=64)

    def random_table():
        table, counts = [[0, 16, 32], [0] * WAVES], np.zeros(WAVES, int)
        for kind, _ in steps[2:-1]:
            row = np.full(WAVES, -1)
            if kind != "barrier":
                row[rng.randrange(WAVES)] = rng.choice([-1, 0, 4, 16, 32])
            else:
                arriving = np.array([rng.random() < 0.75 for _ in counts])
                arriving |= np.ptp(counts + arriving) > 1
                counts, row = counts + arriving, arriving - 1
            table.append(row.tolist())
        return [*table, ((counts < counts.max()) - 1).tolist()]

    outcomes = set()
    for _ in range(100):
        tables = [random_table(), random_table()] if rng.random() < 0.5 else [random_table()] * 2
        if not all(is_safe(steps, table) for table in tables):
            with pytest.raises(SimulationFault, match="LDS race"):
                simulated.launch([2], [32 * WAVES], [np.array(tables)], [])
            outcomes.add("unsafe")
            continue
        try:
            simulated.launch([2], [32 * WAVES], [np.array(tables)], [])
            outcomes.add("safe")
        except SimulationFault:  # The simulator's rule is the stricter.
            continue
    assert outcomes == {"safe", "unsafe"}
