"""LDS, barriers and asynchronous copies."""

import random

import numpy as np
import pytest
from support.simulated_kernels import kernel

from rocfuse.checking.simulator.faults import SimulationFault

TILE = "memref<64xf32, 3>"
SETUP = f"""%tile = memref.view %lds[%c0][] : memref<1024xi8, 3> to {TILE}
    %base = arith.muli %bid, %c64 : index
    %i = arith.addi %base, %tid : index
    %mirror = arith.subi %c63, %tid : index
    %x = memref.load %in[%i] : memref<?xf32, 1>"""
WRITE = f"memref.store %x, %tile[%tid] : {TILE}"
READ = f"%y = memref.load %tile[%mirror] : {TILE}"
FINISH = "memref.store %y, %out[%i] : memref<?xf32, 1>"
BARRIER = "gpu.barrier"
SOURCE = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)


def run(*lines, chip="gfx942", **options):
    out = np.zeros_like(SOURCE)
    parameters = "%in: memref<?xf32, 1>, %out: memref<?xf32, 1>"
    simulated = kernel(parameters, "\n".join([SETUP, *lines]), chip, lds_bytes=1024)
    simulated.launch([3], [64], [SOURCE, out], [1], **options)
    return out


def only_if(comparison, *lines):
    name = "%if_" + "".join(filter(str.isalnum, comparison))
    return "\n".join(
        [f"{name} = arith.cmpi {comparison} : index", f"scf.if {name} {{", *lines, "}"]
    )


def test_an_exchange_across_a_barrier():
    assert (run(WRITE, BARRIER, READ, FINISH) == SOURCE[:, ::-1]).all()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([WRITE, READ], "thread 0 .* race: read of byte 252 of LDS @lds, which thread 63 wrote"),
        ([WRITE, BARRIER, READ, WRITE], "race: write of byte 0 .* thread 63 read"),
        ([WRITE, WRITE.replace("%tid", "%mirror")], "race: write .* thread 63 wrote"),
        ([WRITE.replace("%tid", "%c0")], "race: write of byte 0 "),
        ([WRITE, BARRIER, READ.replace("%mirror", "%c0"), WRITE], "other threads read"),
        ([only_if("ne, %tid, %c9", WRITE), BARRIER, READ], "unwritten memory at byte 36 "),
        ([only_if("ne, %bid, %c2", WRITE), BARRIER, READ], r"workgroup \(2, .* unwritten"),
        ([WRITE, only_if("ne, %bid, %c1", BARRIER), READ], r"workgroup \(1, .* race"),
        ([only_if("ult, %tid, %c32", BARRIER)], "gpu.barrier .* thread 32 .* divergent"),
        ([WRITE.replace("%tid", "%i")], r"workgroup \(1, .* out-of-bounds write .* offset 64"),
        ([f"%v = memref.view %lds[%c800][] : memref<1024xi8, 3> to {TILE}"], "out-of-bounds view"),
        (
            [
                f"%v = memref.view %lds[%c8][] : memref<1024xi8, 3> to {TILE}",
                f"%w = vector.load %v[%c4] {{alignment = 16}} : {TILE}, vector<4xf32>",
            ],
            "misaligned read .* byte 24 is not a multiple of 16",
        ),
    ],
)
def test_faults(lines, message):
    with pytest.raises(SimulationFault, match=message):
        run(*lines)


def test_lds_is_only_as_aligned_as_it_is_declared():
    body = "%v = vector.load %lds[%c0] {alignment = 32} : memref<64xi8, 3>, vector<32xi8>"
    with pytest.raises(SimulationFault, match="claims 32 bytes, but it is only aligned to 16"):
        kernel("", body, lds_bytes=64).launch([1], [1], [], [])


def test_workgroups_may_disagree_about_barriers():
    loop = ["scf.for %n = %c0 to %bid step %c1 {", BARRIER, READ.replace("%y", "%z"), BARRIER]
    out = run(WRITE, *loop, WRITE, "}", BARRIER, READ, FINISH)
    assert (out == SOURCE[:, ::-1]).all()


def test_views_of_different_types_share_bytes():
    out = run(
        WRITE,
        BARRIER,
        "%halves = memref.view %lds[%c0][] : memref<1024xi8, 3> to memref<128xbf16, 3>",
        "%low = arith.muli %mirror, %c2 : index",
        "%high = arith.addi %low, %c1 : index",
        "%half = memref.load %halves[%high] : memref<128xbf16, 3>",
        "%y = arith.extf %half : bf16 to f32",
        FINISH,
    )
    assert (out == SOURCE[:, ::-1]).all()


def test_dynamic_lds_is_as_large_as_the_launch_says():
    space = "#gpu.address_space<workgroup>"
    lines = [
        f"%arena = gpu.dynamic_shared_memory : memref<?xi8, {space}>",
        f"%more = memref.view %arena[%c16][] : memref<?xi8, {space}> to memref<64xf32, {space}>",
        f"memref.store %x, %more[%mirror] : memref<64xf32, {space}>",
        WRITE,
        BARRIER,
        f"%y = memref.load %more[%tid] : memref<64xf32, {space}>",
        FINISH,
    ]
    assert (run(*lines, dynamic_lds_bytes=272) == SOURCE[:, ::-1]).all()
    with pytest.raises(SimulationFault, match=r"out-of-bounds view .* the dynamic LDS"):
        run(*lines, dynamic_lds_bytes=271)


def first_hazard(steps, starts, threads):
    """The position of the first faulty step, by a byte-by-byte record of one workgroup."""
    written, writers, readers = set(), {}, {}
    for position, ((kind, width), row) in enumerate(zip(steps, starts)):
        if kind == "barrier" and row[0] >= 0:
            writers, readers = {}, {}
        for thread in range(threads if kind != "barrier" else 0):
            for byte in range(row[thread], row[thread] + width * (row[thread] >= 0)):
                others = {writers.get(byte, thread)}
                if kind == "write":
                    others |= readers.get(byte, set())
                    writers[byte] = thread
                    written.add(byte)
                else:
                    readers.setdefault(byte, set()).add(thread)
                if others != {thread} or byte not in written:
                    return position
    return len(steps)


@pytest.mark.parametrize("seed", range(6))
def test_random_accesses_fault_exactly_when_a_plain_record_says(seed):
    rng, threads, groups = random.Random(seed), 3, 2
    kinds = ["read", "read", "write", "write", "barrier"]
    steps = [("write", 16), ("barrier", 1)]
    steps += [(rng.choice(kinds), rng.choice([1, 2, 4, 6, 16])) for _ in range(8)]
    is_shared = [rng.random() < 0.7 for _ in steps]
    lines = []
    for n, (kind, width) in enumerate(steps):
        vector, place = f"vector<{width}xi8>", f"%lds[%at{n}] : memref<64xi8, 3>"
        action = {
            "barrier": BARRIER,
            "read": f"%v = vector.load {place}, {vector}",
            "write": f"%v = ub.poison : {vector} vector.store %v, {place}, {vector}",
        }[kind]
        row = "%c0" if is_shared[n] else "%bid"
        lines.append(
            f"%row{n} = arith.muli {row}, %c{len(steps) * threads} : index "
            f"%own{n} = arith.addi %row{n}, %tid : index "
            f"%i{n} = arith.addi %own{n}, %c{n * threads} : index "
            f"%at{n} = memref.load %starts[%i{n}] : memref<?xindex, 1> "
            f"%on{n} = arith.cmpi sge, %at{n}, %c0 : index scf.if %on{n} {{ {action} }} // step"
        )
    simulated = kernel("%starts: memref<?xindex, 1>", "\n".join(lines), lds_bytes=64)
    first_line = 7 + len({0, len(steps) * threads, *range(0, len(steps) * threads, threads)})

    def start(kind, width, thread):
        if rng.random() < 0.3:
            return -1
        return rng.randrange(49) if rng.random() < 0.1 else 16 * thread + rng.randrange(17 - width)

    def row(kind, width):
        if kind == "barrier":
            return [rng.choice([0, 0, -1])] * threads
        return [start(kind, width, thread) for thread in range(threads)]

    outcomes = set()
    for _ in range(60):
        starts = np.array([[row(*step) for step in steps] for _ in range(groups)])
        starts[:, 0] = rng.sample([0, 16, 32], 3) if rng.random() < 0.5 else [0, 16, 32]
        starts[1, is_shared] = starts[0, is_shared]
        hazard = min(first_hazard(steps, table.tolist(), threads) for table in starts)
        outcomes.add(hazard == len(steps))
        if hazard == len(steps):
            simulated.launch([groups], [threads], [starts], [])
        else:
            with pytest.raises(SimulationFault, match=f"on line {first_line + hazard},"):
                simulated.launch([groups], [threads], [starts], [])
    assert outcomes == {True, False}


def copy(name, target="%tile", length=""):
    return f"""%{name} = nvgpu.device_async_copy %in[%i], {target}[%tid], 1{length}
        : memref<?xf32, 1> to {TILE}"""


def commit(name):
    # In its custom form, this op would take the next line's result for an operand.
    return f'%{name} = "nvgpu.device_async_create_group"() : () -> !nvgpu.device.async.token'


def wait(name, groups_left):
    return f"nvgpu.device_async_wait %{name} {{numGroups = {groups_left} : i32}}"


TWO_COPIES = [
    f"%second = memref.view %lds[%c256][] : memref<1024xi8, 3> to {TILE}",
    *(copy("t0"), commit("g0"), copy("t1", "%second"), commit("g1")),
]


def test_a_wait_lands_all_but_the_newest_groups():
    out = run(*TWO_COPIES, wait("g0", 1), BARRIER, READ, FINISH, chip="sm_80")
    assert (out == SOURCE[:, ::-1]).all()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([*TWO_COPIES, BARRIER, READ], "read of byte 252 .* before the wait"),
        ([*TWO_COPIES, wait("g0", 2), BARRIER, READ], "before the wait"),
        ([*TWO_COPIES, wait("g0", 1), BARRIER, READ.replace("%tile", "%second")], "before the"),
        ([*TWO_COPIES, BARRIER, wait("g0", 0), READ], "race: read .* thread 63 wrote"),
        ([*TWO_COPIES, BARRIER, WRITE], "write of byte 0 .* before the wait"),
        ([*TWO_COPIES, only_if("ne, %tid, %c3", wait("g0", 0)), BARRIER, READ], "12 .* before"),
        ([commit("g"), copy("t"), wait("g", 0), BARRIER, READ], "before the wait"),
        ([WRITE, BARRIER, READ, copy("t")], "race: write .* thread 63 read"),
        ([copy("t", length=", %c2")], "srcElements is not from 0 to 1"),
    ],
)
def test_asynchronous_copy_faults(lines, message):
    with pytest.raises(SimulationFault, match=message):
        run(*lines, chip="sm_80")


def test_a_short_copy_fills_with_zeros_and_reads_no_further():
    body = f"""%tile = memref.view %lds[%c0][] : memref<256xi8, 3> to {TILE}
        %i = arith.muli %tid, %c4 : index
        %left = arith.subi %c10, %i : index
        %some = arith.maxsi %left, %c0 : index
        %length = arith.minsi %some, %c4 : index
        %t = nvgpu.device_async_copy %in[%i], %tile[%i], 4, %length : memref<?xf32, 1> to {TILE}
        {commit("g")}
        nvgpu.device_async_wait %g
        %v = vector.load %tile[%i] : {TILE}, vector<4xf32>
        vector.store %v, %out[%i] : memref<?xf32, 1>, vector<4xf32>"""
    source, out = np.arange(1, 11, dtype=np.float32), np.ones(64, np.float32)
    simulated = kernel("%in: memref<?xf32, 1>, %out: memref<?xf32, 1>", body, "sm_80", 256)
    counters = simulated.launch([1], [16], [source, out], [1], count=True)
    assert out.tolist() == [*range(1, 11), *[0] * 54]
    assert (counters.bytes_read, counters.arguments[0].accesses) == (40, 1)
