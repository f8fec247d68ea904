"""Launches, and the checks on global memory."""

import gc
import mmap

import numpy as np
import pytest
from support.simulated_kernels import gemm_ir, kernel

import rocfuse
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.mlir import ir

PARAMETERS = "%in: memref<256xf32, 1>, %out: memref<256xf32, 1>"
FLAT_ID = """%base = arith.muli %bid, %c64 : index
    %i = arith.addi %base, %tid : index"""
COPY = """%x = memref.load %in[%i] : memref<256xf32, 1>
    memref.store %x, %out[%i] : memref<256xf32, 1>"""


def run(body, size=128, grid=2, block=64, **options):
    source, out = np.arange(size, dtype=np.float32), np.zeros(size, np.float32)
    kernel(PARAMETERS, f"{FLAT_ID}\n{body}").launch([grid], [block], [source, out], [1], **options)
    return out


def test_a_masked_tail_is_copied():
    body = f"%inside = arith.cmpi ult, %i, %c100 : index\nscf.if %inside {{ {COPY} }}"
    assert run(body, size=100).tolist() == list(range(100))


def test_an_unmasked_tail_is_judged_by_the_real_array_and_fully_described():
    with pytest.raises(rocfuse.Error) as raised:
        run(COPY, size=100, names=["x", "y"])
    assert str(raised.value) == (
        "kernel 'k': memref.load on line 10, workgroup (1, 0, 0), thread 36 (wave 0, lane 36): "
        "out-of-bounds read of 1 element at offset 100 of 'x' (100 long)"
    )


def vector_copy(offset, alignment):
    return f"""%four = arith.muli %i, %c4 : index
        %shift = arith.constant {offset} : index
        %from = arith.addi %four, %shift : index
        %v = vector.load %in[%from] {{alignment = {alignment}}} : memref<256xf32, 1>, vector<4xf32>
        vector.store %v, %out[%four] : memref<256xf32, 1>, vector<4xf32>"""


@pytest.mark.parametrize(("offset", "alignment"), [(0, 16), (1, 4), (2, 8)])
def test_vector_access_at_any_honest_alignment(offset, alignment):
    out = run(vector_copy(offset, alignment), size=35, grid=1, block=8, workgroups=[0])
    assert out[:32].tolist() == list(range(offset, offset + 32))


@pytest.mark.parametrize(
    ("offset", "alignment", "message"),
    [
        (2, 16, "misaligned read at offset 2 .* byte 8 is not a multiple of 16"),
        (-1, 4, "thread 0 .* out-of-bounds read of 4 elements at offset -1"),
        (5, 4, "thread 7 .* out-of-bounds read of 4 elements at offset 33"),
    ],
)
def test_bad_vector_access(offset, alignment, message):
    with pytest.raises(SimulationFault, match=message):
        run(vector_copy(offset, alignment), size=36, grid=1, block=8)


def test_no_buffer_is_aligned_beyond_16_bytes():
    with pytest.raises(SimulationFault, match="only aligned to 16"):
        run(vector_copy(0, 32), size=4, grid=1, block=1)


def test_an_output_left_partly_unwritten():
    with pytest.raises(SimulationFault, match="unwritten: 2 elements, the first at offset 128"):
        run(COPY, size=130)


def test_written_masks_guard_inputs_and_follow_outputs():
    known, done = np.arange(128) != 70, np.zeros(128, bool)
    run(COPY, written=[known, done], workgroups=[(0, 0, 0)])
    assert done.tolist() == [True] * 64 + [False] * 64
    with pytest.raises(SimulationFault, match="unwritten memory at offset 70 of argument 0"):
        run(COPY, written=[known, None])


@pytest.mark.parametrize(
    ("index", "grid", "message"),
    [
        ("arith.divui %i, %c2", 1, r"two threads write offset 0 .* thread 1 of workgroup \(0"),
        ("arith.addi %tid, %c0", 2, r"two threads write offset 0 .* thread 0 of workgroup \(1"),
        ("arith.remui %i, %c64000", 1001, r"workgroup \(1000, .* thread 0 of workgroup \(0,"),
    ],
)
def test_two_threads_writing_one_element(index, grid, message):
    body = f"""%j = {index} : index
        %x = arith.constant 1.0 : f32
        memref.store %x, %out[%j] : memref<256xf32, 1>"""
    with pytest.raises(SimulationFault, match=message):
        run(body, size=64000, grid=grid)


def test_a_thread_may_read_and_rewrite_its_own_output():
    body = f"""{COPY}
        %y = memref.load %out[%i] : memref<256xf32, 1>
        %z = arith.addf %y, %y : f32
        memref.store %z, %out[%i] : memref<256xf32, 1>"""
    assert run(body).tolist() == list(range(0, 256, 2))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = memref.load %out[%i] : memref<256xf32, 1>", "read of unwritten memory at offset 0"),
        (f"{COPY}\n%y = memref.load %out[%c5] : memref<256xf32, 1>", "race: .* thread 5 of"),
        (COPY.replace("%out", "%in"), "argument 0, which is not an output"),
    ],
)
def test_misuse_of_inputs_and_outputs(body, message):
    with pytest.raises(SimulationFault, match=message):
        run(body)


def test_three_dimensional_ids():
    ids = [f"gpu.{kind}_id {axis}" for kind in ("block", "thread") for axis in "zyx"]
    lines = ["%s0 = arith.constant 0 : index"]
    for n, (op, extent) in enumerate(zip(ids, (2, 3, 4, 5, 2, 3))):
        lines.append(f"%id{n} = {op}\n%p{n} = arith.muli %s{n}, %c{extent} : index")
        lines.append(f"%s{n + 1} = arith.addi %p{n}, %id{n} : index")
    lines.append("%lane = gpu.lane_id\n%v = arith.index_cast %lane : index to i32")
    lines.append("memref.store %v, %out[%s6] : memref<?xi32, 1>")
    out = np.zeros((24, 30), np.int32)
    kernel("%out: memref<?xi32, 1>", "\n".join(lines)).launch((4, 3, 2), (3, 2, 5), [out], [0])
    assert (out == np.arange(30)).all()


def test_offsets_beyond_four_gibibytes_and_their_overflow(tmp_path):
    size = 2**32 + 2**20
    with (tmp_path / "sparse").open("w+b") as file:
        file.truncate(size)
        out = np.frombuffer(mmap.mmap(file.fileno(), size), np.int8)

    def fill_last_workgroup(integer):
        body = f"""%b = arith.index_cast %bid : index to {integer}
            %t = arith.index_cast %tid : index to {integer}
            %width = arith.constant 256 : {integer}
            %base = arith.muli %b, %width : {integer}
            %sum = arith.addi %base, %t : {integer}
            %i = arith.index_castui %sum : {integer} to index
            memref.store %value, %out[%i] : memref<?xi8, 1>"""
        fill = kernel("%value: i8, %out: memref<?xi8, 1>", body)
        fill.launch([size // 256], [256], [7, out], [1], workgroups=[size // 256 - 1])

    fill_last_workgroup("i32")
    assert (out[2**20 - 1], out[-1]) == (7, 0)
    fill_last_workgroup("i64")
    assert out[-257:].tolist() == [0] + [7] * 256


def test_a_kernel_keeps_no_mlir_context_alive():
    gc.collect()
    before = ir.Context._get_live_count()
    simulated = SimulatedKernel(gemm_ir(64, 64, "f16"))
    assert (simulated.name, ir.Context._get_live_count()) == ("k", before)


def test_bad_launches():
    attributes = (
        "attributes {known_block_size = array<i32: 64, 1, 1>, "
        "known_grid_size = array<i32: 2, 1, 1>}"
    )
    copy = kernel(f"{PARAMETERS}, %n: i32", f"{FLAT_ID}\n{COPY}", attributes=attributes)
    x, y = np.zeros((2, 256), np.float32)
    for grid, block, args, message in [
        (2, 32, [x, y, 0], "compiled for block"),
        (3, 64, [x, y, 0], "compiled for grid"),
        (0, 64, [x, y, 0], "positive extents"),
        (2, 2048, [x, y, 0], "more than 1024 threads"),
        (2, 64, [x, y], "takes 3 arguments, not 2"),
        (2, 64, [x[::2], y, 0], "argument 0 must be a contiguous array"),
        (2, 64, [np.zeros(3, np.int8), y, 0], "not a whole number of float32"),
        (2, 64, [x, y, 2**32], "argument 2 must be an integer that fits int32"),
        (2, 64, [x[:128], x[127:255], 0], "output argument 1 overlaps argument 0"),
    ]:
        with pytest.raises(SimulationFault, match=message):
            copy.launch([grid], [block], args, [1])
    with pytest.raises(SimulationFault, match="workgroup 2 is not in the grid"):
        copy.launch([2], [64], [x, y, 0], [1], workgroups=[2])


@pytest.mark.parametrize(
    ("body", "chip", "message"),
    [
        ('"some.op"() : () -> ()', "gfx942", r"kernel 'k': some.op on line \d+: unknown op"),
        ("", "gfx700", "unknown chip 'gfx700'"),
        ("%x = arith.constant 1 : i5", "gfx942", "type i5 is not supported"),
        ("%g = nvgpu.device_async_create_group", "gfx942", "gfx942 has no such instruction"),
        ('%x = llvm.call_intrinsic "llvm.clock"() : () -> f32', "sm_90", "unknown intrinsic"),
        (
            "%p = arith.constant true\n%m = arith.select %p, %in, %out : memref<256xf32, 1>",
            "gfx942",
            "a choice between memrefs",
        ),
    ],
)
def test_what_cannot_be_simulated_is_refused(body, chip, message):
    with pytest.raises(SimulationFault, match=message):
        kernel(PARAMETERS, body, chip)
