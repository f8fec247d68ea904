"""Traffic, coalescing and bank conflicts of chosen address patterns."""

import numpy as np
import pytest
from support.simulated_kernels import gemm_ir, kernel

from rocfuse.checking.simulator.counters import Counters, Traffic
from rocfuse.checking.simulator.kernel import SimulatedKernel

LANE = np.arange(64)
WARP = LANE[:32]


def launch(starts, access, chip, prologue=""):
    """Two workgroups; each thread makes the access at its own start, unless that is negative."""
    body = f"""{prologue}
        %at = memref.load %starts[%tid] : memref<?xindex, 1>
        %on = arith.cmpi sge, %at, %c0 : index
        scf.if %on {{ {access} }}"""
    parameters = "%starts: memref<?xindex, 1>, %data: memref<?xi8, 1>"
    args = [np.asarray(starts, np.int64), np.zeros(2**16, np.int8)]
    return kernel(parameters, body, chip, 2**14).launch([2], [len(starts)], args, [], count=True)


@pytest.mark.parametrize(
    ("chip", "starts", "width", "distinct", "accesses", "uncoalesced"),
    [
        ("gfx942", 16 * LANE, 16, 1024, 1, 0),
        ("gfx942", 4 * LANE[::-1] + 60, 4, 256, 1, 0),
        ("gfx942", 0 * LANE, 4, 4, 1, 0),
        ("gfx942", np.where(LANE < 3, 4 * LANE + 60, -1), 4, 12, 1, 0),
        ("gfx942", 8 * LANE, 4, 256, 1, 1),
        ("gfx942", 512 * LANE, 16, 1024, 1, 1),
        # Tiles: rows of a segment, aligned or not; rows cut by the wave's edges; shorter rows.
        ("gfx942", LANE // 4 * 512 + LANE % 4 * 16, 16, 1024, 1, 0),
        ("gfx942", LANE // 16 * 516 + LANE % 16 * 4, 4, 256, 1, 0),
        ("gfx942", (LANE + 19) // 20 * 500 + (LANE + 19) % 20 * 4, 4, 256, 1, 0),
        ("gfx942", LANE // 2 * 512 + LANE % 2 * 16, 16, 1024, 1, 1),
        ("sm_90", LANE // 2 * 512 + LANE % 2 * 16, 16, 1024, 2, 0),
        # 32 bytes for a thread are two instructions, each of which skips every other 16.
        ("gfx1100", 32 * WARP, 32, 1024, 2, 2),
    ],
)
def test_global_reads(chip, starts, width, distinct, accesses, uncoalesced):
    access = f"""%v = vector.load %data[%at] {{alignment = {min(width, 16)}}}
        : memref<?xi8, 1>, vector<{width}xi8>"""
    traffic = launch(starts, access, chip).arguments[1]
    assert traffic == Traffic(2 * distinct, 0, 2 * accesses, 2 * uncoalesced)


def crossing(first, second):
    """Only two lanes are active, on the same banks."""
    return np.select([first == LANE, second == LANE], [0, 1024], -1)


@pytest.mark.parametrize(
    ("chip", "verb", "starts", "width", "cycles"),
    [
        ("gfx942", "read", 4 * LANE, 4, 0),
        ("gfx942", "read", 2 * LANE, 2, 0),
        ("gfx942", "read", LANE // 8 * 4, 4, 0),
        ("gfx942", "read", 8 * LANE, 4, 2),
        ("gfx942", "read", 128 * LANE, 4, 62),
        ("gfx942", "write", 132 * LANE, 4, 0),
        ("gfx942", "read", 8 * LANE, 8, 0),
        ("gfx942", "read", 16 * LANE, 8, 4),
        ("gfx942", "read", 16 * LANE, 16, 0),
        ("gfx942", "read", crossing(0, 4), 16, 0),
        ("gfx942", "read", crossing(32, 52), 16, 1),
        ("gfx942", "write", crossing(0, 4), 16, 1),
        ("gfx942", "write", crossing(0, 20), 16, 0),
        ("gfx942", "read", crossing(0, 12), 16, 0),
        ("gfx950", "read", crossing(0, 12), 16, 1),
        ("gfx950", "read", 16 * LANE, 16, 0),
        ("gfx950", "read", 128 * LANE, 8, 30),
        ("gfx950", "write", 128 * LANE, 8, 60),
        ("sm_90", "read", 128 * WARP, 4, 31),
        ("sm_90", "read", 128 * WARP, 16, 28),
        ("sm_90", "read", 144 * WARP, 16, 0),
    ],
)
def test_bank_conflicts(chip, verb, starts, width, cycles):
    types = f"memref<16384xi8, 3>, vector<{width}xi8>"
    fill = f"""%own = arith.muli %tid, %c16 : index
        %zeros = arith.constant dense<0> : vector<16xi8>
        scf.for %to = %own to %c16384 step %c{16 * len(starts)} {{
          vector.store %zeros, %lds[%to] {{alignment = 16}} : memref<16384xi8, 3>, vector<16xi8>
        }}
        gpu.barrier"""
    access = {
        "read": f"%v = vector.load %lds[%at] {{alignment = {width}}} : {types}",
        "write": f"""%v = ub.poison : vector<{width}xi8>
            vector.store %v, %lds[%at] {{alignment = {width}}} : {types}""",
    }[verb]
    counters = launch(starts, access, chip, fill)
    assert counters.lds_accesses == 2 * (1024 // len(starts) + 1)
    assert counters.bank_conflict_cycles == 2 * cycles


def test_a_gemm_is_counted_only_on_request():
    gemm = SimulatedKernel(gemm_ir(128, 64, "f16"))
    args = [*np.zeros((2, 128, 64), np.float16), np.zeros((128, 128), np.float32)]
    assert gemm.launch([4], [256], args, [2]) == Counters()
    counters = gemm.launch([4], [256], args, [2], count=True)
    assert (counters.bytes_read, counters.bytes_written) == (4 * args[0].nbytes, args[2].nbytes)
    assert (counters.global_accesses, counters.uncoalesced_accesses) == (16 * (4 + 16), 0)
    assert counters.matrix_instructions == 128 * 128 * 64 // 16**3
