"""Pointers made from memrefs, buffer descriptors and buffer loads."""

import numpy as np
import pytest
from support.buffer_kernels import OUT_OF_RANGE, descriptor, per_thread, pointer
from support.simulated_kernels import kernel

from rocfuse.checking.simulator.counters import Traffic
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.types.datatypes import DType

THREAD = np.arange(256)
"""Two workgroups of 128 threads."""
SOURCE = np.arange(1, 2049, dtype=np.float32)
MEMREF = "memref<?xf32, 1>"


def loader(result="vector<2xf32>", chip="gfx942", aux=0, element="f32", **fields):
    """Each thread that is %on loads at its own %lane and %scalar, with its own %size."""
    source, items = f"memref<?x{element}, 1>", 1
    loaded, store = result, f"memref.store %v, %out[%to] : memref<?x{result}, 1>"
    if result.startswith("vector"):
        items, loaded = result[7:-1].split("x")
        store = f"vector.store %v, %out[%to] : memref<?x{loaded}, 1>, {result}"
    columns = map(per_thread, ("lane", "scalar", "size", "on"), range(4))
    body = f"""%first = arith.muli %bid, %c128 : index
        %i = arith.addi %first, %tid : index
        {" ".join(columns)}
        {pointer("p", "%in", source)}
        {descriptor("%p", "%size_wide", chip, **fields)}
        %is_on = arith.trunci %on : i32 to i1
        %v = scf.if %is_on -> {result} {{
          %x = "rocdl.raw.ptr.buffer.load"(%rsrc, %lane, %scalar) {{aux = {aux} : i32}}
              : (!llvm.ptr<8>, i32, i32) -> {result}
          scf.yield %x : {result}
        }} else {{
          %x = ub.poison : {result}
          scf.yield %x : {result}
        }}
        %to = arith.muli %i, %c{items} : index
        {store}"""
    simulated = kernel(
        f"%in: {source}, %table: memref<?xi64, 1>, %out: memref<?x{loaded}, 1>", body, chip
    )

    def load(lane, scalar=0, size=2**31, on=1, source=SOURCE, **options):
        table = np.stack(np.broadcast_arrays(lane, scalar, size, on, THREAD)[:4], axis=1)
        out = np.zeros((256, int(items)), DType(loaded).numpy)
        return out, simulated.launch([2], [128], [source, table, out], [2], count=True, **options)

    return load


def pairs_at(offsets, wanted=True):
    starts = np.where(wanted, offsets // 4, 0)
    return SOURCE[np.add.outer(starts, [0, 1])] * np.reshape(wanted, (-1, 1))


def only_at(thread, special, usual):
    return np.where(thread == THREAD, special, usual)


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1151", "gfx1201"])
def test_offsets_add_up_and_lanes_out_of_range_give_zero(chip):
    wanted, scalar = THREAD % 5 != 0, THREAD // 64 * 100
    out, _ = loader(chip=chip)(12 * THREAD | ~wanted * OUT_OF_RANGE, scalar)
    assert (out == pairs_at(12 * THREAD + scalar, wanted)).all()


@pytest.mark.parametrize(
    ("result", "element", "width"),
    [
        ("i8", "i8", 1),
        ("bf16", "bf16", 2),
        ("vector<2xi8>", "i8", 2),
        ("f32", "f32", 4),
        ("i64", "i64", 8),
        ("vector<3xf32>", "f32", 12),
        ("vector<8xf16>", "f16", 16),
        ("vector<4xi32>", "f16", 16),
        ("vector<16xi8>", "f32", 16),
    ],
)
def test_types(result, element, width):
    source = np.random.default_rng(0).integers(1, 256, (256, width), np.uint8)
    out, _ = loader(result, element=element)(
        only_at(7, OUT_OF_RANGE, width * THREAD), source=source
    )
    assert (out.view(np.uint8) == source * (THREAD != 7)[:, np.newaxis]).all()


def test_a_size_of_zero_turns_off_a_wave_wherever_it_points():
    wanted = THREAD // 64 != 2
    out, counters = loader()(8 * THREAD, np.where(wanted, 0, 2**30), wanted * 2**31)
    assert (out == pairs_at(8 * THREAD, wanted)).all()
    assert counters.arguments[0] == Traffic(bytes_read=192 * 8, accesses=3)


def test_a_size_is_an_exclusive_bound():
    out, _ = loader()(8 * THREAD, size=800)
    assert (out == pairs_at(8 * THREAD, THREAD < 100)).all()


def test_lanes_out_of_range_touch_nothing():
    load, written = loader(), np.arange(SOURCE.size) >= 2
    _, counters = load(only_at(0, OUT_OF_RANGE, 8 * THREAD), written=[written, None, None])
    assert counters.arguments[0] == Traffic(bytes_read=255 * 8, accesses=4)
    out, counters = load(OUT_OF_RANGE, source=SOURCE[:0])
    assert not out.any()
    assert counters.arguments[0] == Traffic()
    with pytest.raises(SimulationFault, match=r"thread 0 .* unwritten memory at offset 0 "):
        load(8 * THREAD, written=[written, None, None])


def test_inactive_lanes_may_hold_anything():
    on = THREAD % 64 != 0
    out, _ = loader()(*(np.where(on, usual, -3) for usual in (8 * THREAD, 16, 2**31)), on)
    assert (out[on] == pairs_at(8 * THREAD + 16)[on]).all()


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ({"lane": only_at(9, 8188, 0)}, "thread 9 .* out-of-bounds read .* offset 2047"),
        ({"lane": only_at(9, 6, 0)}, "thread 9 .* byte 6 is not a multiple of 4"),
        ({"lane": 0, "scalar": 2}, "byte 2 is not a multiple of 4"),
        ({"lane": only_at(137, -8, 0), "scalar": 8}, r"\(1, .* thread 9 .* wraps"),
        ({"lane": 8, "scalar": -8}, r"scalar offset is negative \(lane's offset 8, scalar"),
        ({"lane": 8, "scalar": -8, "size": 0}, "scalar offset is negative"),
        ({"lane": OUT_OF_RANGE, "scalar": 2**31 - 4}, "wraps"),
        ({"lane": 2**30, "scalar": 2**30}, "only the scalar offset takes the access out"),
        ({"lane": 8, "scalar": 56, "size": 64}, "only the scalar offset takes the access out"),
        ({"lane": 2**31 - 4}, "partly in range"),
        ({"lane": 8, "scalar": 52, "size": 64}, "partly in range"),
        ({"lane": 0, "size": 2**32}, "a size over 2 GiB"),
        ({"lane": 0, "scalar": only_at(70, 4, 0)}, "thread 70 .* the scalar offset differs"),
        ({"lane": 0, "size": only_at(70, 0, 2**31)}, "thread 70 .* size differs"),
    ],
)
def test_faults(operands, message):
    with pytest.raises(SimulationFault, match=message):
        loader()(**operands)


def test_halves_need_dword_alignment_only_from_four_bytes():
    halves = SOURCE.astype(np.float16)
    out, _ = loader("f16", element="f16")(2 * THREAD, source=halves)
    assert (out.ravel() == halves[:256]).all()
    with pytest.raises(SimulationFault, match=r"thread 1 .* byte 2 is not a multiple of 4"):
        loader("vector<2xf16>", element="f16")(2 * THREAD, source=halves)
    with pytest.raises(SimulationFault, match="a read of part of an element"):
        loader("f16")(0)


@pytest.mark.parametrize(
    ("chip", "nontemporal", "other"),
    [("gfx90a", 2, 1), ("gfx942", 2, 3), ("gfx1030", 2, 8), ("gfx1100", 6, 4), ("gfx1201", 1, 2)],
)
def test_cache_policies(chip, nontemporal, other):
    assert (loader(chip=chip, aux=nontemporal)(8 * THREAD)[0] == pairs_at(8 * THREAD)).all()
    with pytest.raises(SimulationFault, match=f"aux = {other} is not .* on {chip}"):
        loader(chip=chip, aux=other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 16}, "only a stride of 0"),
        ({"flags": 0x7000}, "flags 0x7000 are not those of a raw buffer on gfx942"),
        ({"flags": 0x31027000}, "flags"),
        ({"flags": 0x00827000}, "flags"),
        ({"chip": "gfx1100", "flags": 0x00027000}, "flags"),
        ({"chip": "gfx1201", "flags": 0x21027000}, "flags"),
        ({"chip": "gfx1030", "flags": 0x30027000}, "flags"),
        ({"chip": "sm_90"}, "sm_90 has no such instruction"),
        ({"result": "vector<8xf32>"}, "no buffer instruction loads a vector<8xf32>"),
        ({"result": "vector<3xf16>"}, "no buffer instruction loads"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(SimulationFault, match=message):
        loader(**options)


def test_a_descriptor_may_start_anywhere_that_its_wave_agrees_on():
    def run(start):
        body = f"""{pointer("p", "%in", MEMREF)}
            %start = arith.index_cast {start} : index to i32
            %q = llvm.getelementptr %p[%start] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, f32
            %r = llvm.getelementptr %q[8] : (!llvm.ptr<1>) -> !llvm.ptr<1>, i8
            %size = arith.constant 4 : i64
            %zero = arith.constant 0 : i32
            {descriptor("%r", "%size", "gfx942")}
            %v = "rocdl.raw.ptr.buffer.load"(%rsrc, %zero, %zero) {{aux = 0 : i32}}
                : (!llvm.ptr<8>, i32, i32) -> f32
            %first = arith.muli %bid, %c2 : index
            %i = arith.addi %first, %tid : index
            memref.store %v, %out[%i] : {MEMREF}"""
        out = np.zeros(6, np.float32)
        kernel(f"%in: {MEMREF}, %out: {MEMREF}", body).launch([3], [2], [SOURCE, out], [1])
        return out.tolist()

    assert run("%bid") == [3, 3, 4, 4, 5, 5]
    with pytest.raises(SimulationFault, match=r"thread 1 .* the descriptor's address differs"):
        run("%tid")


POINTER = pointer("p", "%in", MEMREF)
SIZE = "%size = arith.constant 4 : i64 "


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{POINTER} %n = arith.addi %p_at, %c4 : index", "only be cast and made into a pointer"),
        (f"{POINTER} %n = arith.addi %p_bits, %p_bits : i64", "only be cast and made"),
        (f"{SIZE} %p = llvm.inttoptr %size : i64 to !llvm.ptr<1>", "only the address of a memref"),
        (POINTER.replace("i64", "i32"), "does not survive going through i32"),
        (POINTER.replace("ptr<1>", "ptr<3>"), "does not survive"),
        (f"{POINTER} %v = llvm.load %p : !llvm.ptr<1> -> i32", "this points into a memref"),
        (SIZE + descriptor("%counters", "%size", "gfx942"), "must be made from a memref"),
    ],
)
def test_pointers_that_cannot_be_followed_are_refused(body, message):
    with pytest.raises(SimulationFault, match=message):
        kernel(f"%in: {MEMREF}, %counters: !llvm.ptr<1>", body)


def test_hints_change_nothing():
    body = f"""rocdl.s.setprio 3
        %x = vector.load %in[%tid] {{nontemporal = true}} : {MEMREF}, vector<1xf32>
        rocdl.sched.barrier valu|salu
        %y = memref.load %in[%tid] {{nontemporal = true}} : {MEMREF}
        %z = vector.broadcast %y : f32 to vector<1xf32>
        %sum = arith.addf %x, %z : vector<1xf32>
        vector.store %sum, %out[%tid] : {MEMREF}, vector<1xf32>"""
    out = np.zeros(64, np.float32)
    kernel(f"%in: {MEMREF}, %out: {MEMREF}", body).launch([1], [64], [SOURCE, out], [1])
    assert (out == 2 * SOURCE[:64]).all()
