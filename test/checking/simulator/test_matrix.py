"""Matrix instructions against plain products, with the makers' formulas for who holds what."""

import numpy as np
import pytest
from support.simulated_kernels import gemm_ir, kernel

from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.types.datatypes import DType


class Unit:
    """`a`, `b` and `d` map (lane, item) to (row, column); `items` counts each for a lane."""

    def __init__(self, chip, op, shape, items, a, d, b=None):
        self.chip, self.op, self.shape, self.items, self.a, self.d = chip, op, shape, items, a, d
        self.b = b or (lambda lane, item: a(lane, item)[::-1])
        self.wave = 64 if op == "mfma" else 32

    def but(self, **changes):
        unit = Unit(self.chip, self.op, self.shape, self.items, self.a, self.d, self.b)
        vars(unit).update(changes)
        return unit


def mfma(chip, size, depth):
    per_lane = depth * size // 64

    def d(lane, item):
        if size == 16:
            return 4 * (lane // 16) + item, lane % 16
        return 8 * (item // 4) + 4 * (lane // 32) + item % 4, lane % 32

    def a(lane, item):
        return lane % size, per_lane * (lane // size) + item

    return Unit(chip, "mfma", (size, size, depth), (per_lane, per_lane, size * size // 64), a, d)


GFX11 = Unit(
    "gfx1151",
    "wmma",
    (16, 16, 16),
    (16, 16, 8),
    a=lambda lane, item: (lane % 16, item),
    d=lambda lane, item: (2 * item + lane // 16, lane % 16),
)
GFX12 = Unit(
    "gfx1201",
    "wmma",
    (16, 16, 16),
    (8, 8, 8),
    a=lambda lane, item: (lane % 16, item // 4 * 8 + lane // 16 * 4 + item % 4),
    d=lambda lane, item: (8 * (lane // 16) + item, lane % 16),
)
MMA = Unit(
    "sm_80",
    "mma",
    (16, 8, 16),
    (8, 4, 4),
    a=lambda lane, item: (lane // 4 + item // 2 % 2 * 8, lane % 4 * 2 + item % 2 + item // 4 * 8),
    b=lambda lane, item: (lane % 4 * 2 + item % 2 + item // 2 * 8, lane // 4),
    d=lambda lane, item: (lane // 4 + item // 2 * 8, lane % 4 * 2 + item % 2),
)
HALF_UNITS = [
    mfma("gfx90a", 16, 16),
    mfma("gfx942", 32, 8),
    mfma("gfx950", 16, 32),
    mfma("gfx950", 32, 16),
    GFX11,
    GFX12,
    MMA,
]
BYTE_UNITS = [
    *(mfma(chip, 16, k) for chip, k in (("gfx90a", 16), ("gfx942", 32), ("gfx950", 64))),
    *(mfma(chip, 32, k) for chip, k in (("gfx90a", 8), ("gfx942", 16), ("gfx950", 32))),
    GFX11,
    GFX12.but(
        a=lambda lane, item: (lane % 16, lane // 16 * 8 + item),
        b=lambda lane, item: (lane // 16 * 8 + item, lane % 16),
    ),
]


def instruction_kernel(unit, element, guard):
    elements = element, element, (sums := DType(element).summed)
    types = [f"vector<{n}x{e}>" if n > 1 else e for n, e in zip(unit.items, elements)]
    lines = [f"%row = arith.muli %bid, %c{2 * unit.wave} : index"]
    lines.append("%i = arith.addi %row, %tid : index")
    for name, n, e, held in zip("abd", unit.items, elements, types):
        lines.append(f"%at_{name} = arith.muli %i, %c{n} : index")
        place = f"%in_{name}[%at_{name}] : memref<?x{e}, 1>"
        load = f"vector.load {place}, {held}" if n > 1 else f"memref.load {place}"
        lines.append(f"%{name} = {load}")
    lines.append(f"%on = arith.cmpi {guard} : index\n%r = scf.if %on -> {types[2]} {{")
    if unit.op == "mma":
        pairs = [f"vector<{n // 2}x2x{e}>" for n, e in zip(unit.items, elements)]
        for name, flat, paired in zip("abd", types, pairs):
            lines.append(f"%{name}2 = vector.shape_cast %{name} : {flat} to {paired}")
        lines.append(f"%p2 = nvgpu.mma.sync(%a2, %b2, %d2) {{mmaShape = {list(unit.shape)}}}")
        lines.append(f": ({', '.join(pairs)}) -> {pairs[2]}")
        lines.append(f"%p = vector.shape_cast %p2 : {pairs[2]} to {types[2]}")
    else:
        shape, extra = "x".join(map(str, unit.shape)), "blgp = none" * (unit.op == "mfma")
        lines.append(f"%p = amdgpu.{unit.op} {shape} %a * %b + %d {extra} : {', '.join(types)}")
    lines.append(f"scf.yield %p : {types[2]} }} else {{ scf.yield %d : {types[2]} }}")
    lines.append(f"vector.store %r, %out[%at_d] : memref<?x{sums}, 1>, {types[2]}")
    parameters = [f"%in_{name}: memref<?x{e}, 1>" for name, e in zip("abd", elements)]
    parameters.append(f"%out: memref<?x{sums}, 1>")
    return kernel(", ".join(parameters), "\n".join(lines), unit.chip)


def multiply(unit, element="f16", guard="ult, %c0, %c1", scale=1.0):
    """Three workgroups of two waves. Returns D as computed and as expected, and the counters."""
    rng, (m, n, k) = np.random.default_rng(0), unit.shape
    a, b, c = (rng.integers(-8, 9, (6, *shape)) * 1.0 for shape in ((m, k), (k, n), (m, n)))
    a *= scale
    places = [
        (slice(None), *np.broadcast_arrays(*layout(*np.ix_(range(unit.wave), range(items)))))
        for layout, items in zip((unit.a, unit.b, unit.d), unit.items)
    ]
    args = [
        matrix[place].astype(DType(e).numpy, order="C")
        for matrix, place, e in zip((a, b, c), places, (element, element, DType(element).summed))
    ]
    out = np.zeros_like(args[2])
    simulated = instruction_kernel(unit, element, guard)
    counters = simulated.launch([3], [2 * unit.wave], [*args, out], [3], count=True)
    d = np.zeros_like(c)
    d[places[2]] = out
    return d, a @ b + c, counters


@pytest.mark.parametrize(
    ("unit", "element"),
    [(unit, element) for unit in HALF_UNITS for element in ("f16", "bf16")]
    + [(unit, "i8") for unit in BYTE_UNITS]
    + [(mfma("gfx90a", 16, 4), "f32"), (mfma("gfx950", 32, 2), "f32")],
)
def test_each_instruction_is_a_matrix_product(unit, element):
    d, expected, counters = multiply(unit, element)
    assert (d == expected).all()
    assert counters.matrix_instructions == 6


@pytest.mark.parametrize("unit", [GFX11.but(d=GFX12.d), GFX12.but(d=GFX11.d)])
def test_a_wrong_lane_table_gives_a_wrong_product(unit):
    d, expected, _ = multiply(unit)
    assert (d != expected).mean() > 0.5


def test_gfx11_needs_both_half_waves_to_hold_the_same():
    unit = GFX11.but(a=lambda lane, item: (np.where(lane == 21, 6, lane % 16), item))
    with pytest.raises(SimulationFault, match=r"lane 21\): operand A differs from that of lane 5"):
        multiply(unit)


def test_only_the_mi200_flushes_denormals():
    d, expected, _ = multiply(mfma("gfx942", 16, 16), scale=2.0**-18)
    assert (d == expected).all()
    d, expected, _ = multiply(mfma("gfx90a", 16, 16), scale=2.0**-18)
    assert (d == np.round(expected)).all()


def test_whole_waves_may_skip_an_instruction_but_lanes_may_not():
    d, expected, counters = multiply(GFX11, guard="uge, %tid, %c32")
    assert (d == expected).all(axis=(1, 2)).tolist() == [False, True] * 3
    assert counters.matrix_instructions == 3
    with pytest.raises(SimulationFault, match=r"amdgpu.wmma .* thread 40 .* divergent"):
        multiply(GFX11, guard="ult, %tid, %c40")


@pytest.mark.parametrize(
    "unit",
    [
        mfma("gfx942", 16, 32),
        mfma("gfx1100", 16, 16),
        GFX11.but(chip="gfx1201"),
        GFX12.but(chip="gfx1100"),
        GFX12.but(chip="gfx942"),
        MMA.but(chip="gfx942"),
    ],
)
def test_an_instruction_that_the_chip_lacks(unit):
    with pytest.raises(SimulationFault, match=f"{unit.chip} has no"):
        multiply(unit)


@pytest.mark.parametrize("tiles", [1, 2, 4])
@pytest.mark.parametrize("transpose", [False, True])
def test_ldmatrix(tiles, transpose):
    tile, held = "memref<512xf16, 3>", f"vector<{2 * tiles}xf16>"
    body = f"""%tile = memref.view %lds[%c0][] : memref<1024xi8, 3> to {tile}
        %own = arith.muli %tid, %c8 : index
        %v = vector.load %in[%own] : memref<?xf16, 1>, vector<8xf16>
        vector.store %v, %tile[%own] : {tile}, vector<8xf16>
        gpu.barrier
        %lane = arith.remui %tid, %c32 : index
        %used = arith.cmpi ult, %lane, %c{8 * tiles} : index
        %reversed = arith.subi %c504, %own : index
        %row = arith.select %used, %reversed, %c9999 : index
        %m = nvgpu.ldmatrix %tile[%row]
            {{numTiles = {tiles} : i32, transpose = {str(transpose).lower()}}}
            : {tile} -> vector<{tiles}x2xf16>
        %flat = vector.shape_cast %m : vector<{tiles}x2xf16> to {held}
        %to = arith.muli %tid, %c{2 * tiles} : index
        vector.store %flat, %out[%to] : memref<?xf16, 1>, {held}"""
    rows = np.arange(512, dtype=np.float16).reshape(64, 8)
    out = np.zeros((2, 32, tiles, 2), np.float16)
    simulated = kernel("%in: memref<?xf16, 1>, %out: memref<?xf16, 1>", body, "sm_80", 1024)
    simulated.launch([1], [64], [rows, out], [1])
    matrices = rows[::-1].reshape(2, 4, 8, 8)[:, :tiles]
    if transpose:
        matrices = matrices.swapaxes(2, 3)
    assert (out == matrices.reshape(2, tiles, 32, 2).swapaxes(1, 2)).all()


def run_gemm(text, element):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, (n, 64)).astype(DType(element).numpy) for n in (192, 128))
    c = np.zeros((192, 128), np.float32)
    SimulatedKernel(text).launch([6], [256], [a, b, c], [2])
    return c, a.astype(np.float32) @ b.astype(np.float32).T


@pytest.mark.parametrize("unit", ["fma", "f32", "f16", "bf16"])
def test_a_tiled_gemm(unit):
    c, expected = run_gemm(gemm_ir(128, 64, unit), "f32" if unit == "fma" else unit)
    assert (c == expected).all()


@pytest.mark.parametrize(("dropped", "verb"), [(0, "read"), (1, "write")])
def test_a_tiled_gemm_needs_both_its_barriers(dropped, verb):
    before, between, after = gemm_ir(128, 64, "f16").split("gpu.barrier")
    parts = [(before + between, after), (before, between + after)][dropped]
    with pytest.raises(SimulationFault, match=f"LDS race: {verb}"):
        run_gemm("gpu.barrier".join(parts), "f16")
