"""AMD's transposing loads. `ldmatrix` is tested with the matrix instructions."""

import numpy as np
import pytest
from support.simulated_kernels import kernel

from rocfuse.checking.simulator.counters import Traffic
from rocfuse.checking.simulator.faults import SimulationFault

THREAD = np.arange(128)
SOURCE = np.arange(2 * 4096, dtype=np.int16).reshape(2, 4096)
MEMREF, TILE = "memref<?xi16, 1>", "memref<4096xi16, 3>"
FILL = f"""%tile = memref.view %lds[%c0][] : memref<8192xi8, 3> to {TILE}
    %part = arith.muli %tid, %c32 : index
    %from = arith.addi %first, %part : index
    %x = vector.load %in[%from] : {MEMREF}, vector<32xi16>
    vector.store %x, %tile[%part] {{alignment = 16}} : {TILE}, vector<32xi16>
    gpu.barrier"""
FROM_LDS = f"%v = amdgpu.transpose_load %tile[%start] : {TILE} -> vector<4xi16>"
FROM_GLOBAL = f"%v = amdgpu.global_transpose_load %in[%own] : {MEMREF} -> vector<8xi16>"


def run(load, chip, starts, before=FILL, after="", active=128):
    """Each of two workgroups has a row of SOURCE, in which each thread names its own start."""
    items = 4 if "%tile" in load else 8
    body = f"""%first = arith.muli %bid, %c4096 : index
        %start = memref.load %starts[%tid] : memref<?xindex, 1>
        %own = arith.addi %first, %start : index
        {before}
        %on = arith.cmpi ult, %tid, %c{active} : index
        scf.if %on {{
          {load}
          %row = arith.muli %bid, %c{active} : index
          %i = arith.addi %row, %tid : index
          %o = arith.muli %i, %c{items} : index
          vector.store %v, %out[%o] : {MEMREF}, vector<{items}xi16>
        }}
        {after}"""
    out = np.zeros((2, active, items), np.int16)
    simulated = kernel(
        f"%in: {MEMREF}, %starts: memref<?xindex, 1>, %out: {MEMREF}", body, chip, 8192
    )
    return out, simulated.launch([2], [128], [SOURCE, starts, out], [2], count=True)


@pytest.mark.parametrize("active", [64, 128])
def test_each_16_lanes_transpose_a_4x16_matrix_from_lds(active):
    starts = 4 * np.random.default_rng(0).permutation(1024)[:128]
    out, _ = run(FROM_LDS, "gfx950", starts, active=active)
    matrices = SOURCE[:, np.add.outer(starts[:active], range(4))].reshape(2, -1, 4, 16)
    assert (out == matrices.swapaxes(2, 3).reshape(out.shape)).all()
    assert out[0, 5].tolist() == (starts[[1, 5, 9, 13]] + 1).tolist()


@pytest.mark.parametrize("active", [32, 128])
def test_each_8_lanes_transpose_an_8x8_matrix_from_global_memory(active):
    starts = 8 * np.random.default_rng(0).permutation(512)[:128]
    out, counters = run(FROM_GLOBAL, "gfx1201", starts, before="", active=active)
    matrices = SOURCE[:, np.add.outer(starts[:active], range(8))].reshape(2, -1, 8, 8)
    assert (out == matrices.swapaxes(2, 3).reshape(out.shape)).all()
    assert counters.arguments[0] == Traffic(32 * active, 0, active // 16, active // 16)


def test_bank_conflicts_are_those_of_the_addresses_that_lanes_name():
    def conflicts(pitch):
        starts = THREAD % 64 // 4 * pitch + THREAD % 4 * 4
        return run(FROM_LDS, "gfx950", starts)[1].bank_conflict_cycles

    # Eight rows are served together. With a pitch of all 64 banks, seven of them must wait.
    assert conflicts(128) - conflicts(16) == 7 * 2 * 4
    assert conflicts(144) == conflicts(16)


REWRITE = f"%h = arith.constant 0 : i16 memref.store %h, %tile[%start] : {TILE}"


@pytest.mark.parametrize(
    ("load", "chip", "options", "message"),
    [
        (FROM_LDS, "gfx950", {"active": 96}, "thread 96 .* every lane of the wave"),
        (FROM_GLOBAL, "gfx1201", {"active": 40}, "thread 40 .* every lane of the wave"),
        (FROM_LDS, "gfx950", {"starts": 2 * THREAD}, "thread 1 .* byte 4 is not a multiple of 8"),
        (FROM_LDS, "gfx950", {"starts": 4096 - 4 * THREAD}, "thread 0 .* out-of-bounds"),
        (FROM_GLOBAL, "gfx1201", {"starts": 4092 + 0 * THREAD}, r"\(1, .* out-of-bounds"),
        (FROM_LDS, "gfx950", {"before": FILL.removesuffix("gpu.barrier")}, "race: read"),
        (FROM_LDS, "gfx950", {"after": REWRITE}, "race: write .* other threads read"),
        (FROM_LDS, "gfx942", {}, "gfx942 has no such instruction"),
        (FROM_LDS, "gfx1201", {}, "gfx1201 has no such instruction"),
        (FROM_GLOBAL, "gfx950", {}, "gfx950 has no such instruction"),
        (FROM_GLOBAL, "gfx1151", {}, "gfx1151 has no such instruction"),
    ],
)
def test_faults(load, chip, options, message):
    with pytest.raises(SimulationFault, match=message):
        run(load, chip, **{"starts": 32 * THREAD, **options})


def test_only_16_bit_elements_are_supported():
    body = "%v = amdgpu.transpose_load %lds[%c0] : memref<64xi8, 3> -> vector<8xi8>"
    with pytest.raises(SimulationFault, match="only 4 elements of the memref's own 16-bit type"):
        kernel("", body, "gfx950", lds_bytes=64)
