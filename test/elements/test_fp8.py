"""The 8-bit floats as data, judged by tables that are built here from each format's definition."""

import numpy as np
import pytest
import safetensors.numpy
from support.graphs import graph
from support.onnx_models import model_of, node, on_reference

import rocfuse
from rocfuse.frontends.onnx.loading import TYPE_CODES
from rocfuse.runtime.weights import read_weights
from rocfuse.types.datatypes import DType, TensorType

FIELDS = {
    DType.F8E4M3FN: (3, 7, 448),
    DType.F8E4M3FNUZ: (3, 8, 240),
    DType.F8E5M2: (2, 15, 57344),
    DType.F8E5M2FNUZ: (2, 16, 57344),
}
CODES = np.arange(256, dtype=np.uint8)


def sizes(dtype):
    """What the codes 0 to 128 would be worth if the format went on for ever."""
    bits, bias, _ = FIELDS[dtype]
    exponent, fraction = np.divmod(np.arange(129), 2**bits)
    return (fraction / 2**bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


def numbers(dtype):
    half = np.where(sizes(dtype) > FIELDS[dtype][2], np.nan, sizes(dtype))[:128]
    if dtype is DType.F8E5M2:
        half[0x7C] = np.inf
    table = np.concatenate([half, -half])
    if "UZ" in dtype.name:
        table[0x80] = np.nan
    return table


@np.errstate(all="ignore")
def nearest(x, dtype, saturate):
    x, grid, largest = x.astype(np.float64), sizes(dtype), FIELDS[dtype][2]
    middles = (grid[1:] + grid[:-1]) / 2
    down, up = (np.searchsorted(middles, abs(x), side) for side in ("left", "right"))
    size = grid[np.where(down % 2, up, down)]
    beyond = largest if saturate else np.inf if dtype is DType.F8E5M2 else np.nan
    y = np.where(np.isnan(x), np.nan, np.copysign(np.where(size > largest, beyond, size), x))
    return y + 0.0 if "UZ" in dtype.name else y


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    real = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[real]), np.signbit(expected[real]))


def on(arch, **options):
    def run(model, inputs):
        return rocfuse.compile(model, arch=arch, **options).run(inputs, device="sim")

    return run


def casts(run, inputs, wanted, baked=False):
    """`wanted` lists an input's name, a type and `saturate` for each result."""
    names = [f"y{n}" for n in range(len(wanted))]
    nodes = [
        node("Cast", x, y, to=TYPE_CODES[dtype], saturate=saturate)
        for y, (x, dtype, saturate) in zip(names, wanted)
    ]
    given, stored = ({}, inputs) if baked else (inputs, {})
    results = run(model_of(nodes, given, " ".join(names), stored), given)
    return [results[name] for name in names] if isinstance(results, dict) else list(results)


RUNS = {"gfx942": on("gfx942"), "sm_90": on("sm_90", numerics="fast"), "numpy": on_reference}


@pytest.mark.parametrize("run", RUNS)
def test_every_code_widens_exactly(run):
    inputs = {t.name: CODES.view(t.numpy) for t in FIELDS}
    wanted = [(t.name, to, 1) for t in FIELDS for to in (DType.F16, DType.F32)]
    for (name, to, _), y in zip(wanted, casts(RUNS[run], inputs, wanted), strict=True):
        assert y.dtype == to.numpy
        assert_same(y, numbers(DType[name]))


def check_rounding(run, x, baked=False):
    wanted = [("x", t, saturate) for t in FIELDS for saturate in (0, 1)]
    for (_, dtype, saturate), y in zip(wanted, casts(run, {"x": x}, wanted, baked), strict=True):
        assert y.dtype == dtype.numpy
        assert_same(numbers(dtype)[y.view(np.uint8)], nearest(x, dtype, saturate))


@pytest.mark.parametrize("run", RUNS)
def test_every_f16_is_rounded(run):
    check_rounding(RUNS[run], np.arange(2**16, dtype=np.uint16).view(np.float16))


@pytest.mark.large
@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1030", "gfx1151", "gfx1201"])
def test_every_f16_is_rounded_on_other_targets(arch):
    check_rounding(on(arch), np.arange(2**16, dtype=np.uint16).view(np.float16))


@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_the_neighbours_of_every_tie_are_rounded_once(wide):
    ties = np.concatenate([(sizes(t)[1:] + sizes(t)[:-1]) / 2 for t in FIELDS]).astype(wide)
    limits = np.finfo(wide)
    ends = np.array([0, limits.smallest_subnormal, limits.max, np.inf, np.nan], wide)
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), ends])
    x = np.concatenate([x, -x])
    check_rounding(RUNS["gfx942"], x)
    check_rounding(on_reference, x)
    check_rounding(on_reference, x, baked=True)


@pytest.mark.parametrize("dtype", [DType.F8E4M3FNUZ, DType.F8E5M2])
def test_a_table_stays_bytes_in_a_saved_program(dtype, tmp_path):
    table = np.tile(CODES, 8).view(dtype.numpy).reshape(64, 32)
    rows = {"rows": np.arange(63, -1, -1)}
    nodes = [
        node("Gather", "table rows", "picked"),
        node("Transpose", "picked", "y"),
        node("DequantizeLinear", "table scale", "real"),
        node("Gather", "real rows", "z"),
    ]
    model = model_of(nodes, rows, "y z", {"table": table, "scale": np.float32(0.5)})
    rocfuse.compile(model, arch="gfx1151").save(tmp_path / "model")
    program = rocfuse.load(tmp_path / "model")
    y, z = program.run(rows, device="sim")
    np.testing.assert_array_equal(y.view(np.uint8), table.view(np.uint8)[::-1].T)
    assert_same(z, numbers(dtype)[table.view(np.uint8)[::-1]] / 2)


def test_weights_keep_their_types_in_a_file(tmp_path):
    weights = {t.name: CODES.view(t.numpy).reshape(8, 32) for t in FIELDS}
    weights["scale"] = np.float32([1, 2, 3])
    safetensors.numpy.save_file(weights, path := tmp_path / "weights.safetensors")
    types = {name: TensorType.of(x) for name, x in weights.items()}
    for name, x in read_weights(path, types).items():
        assert (TensorType.of(x), x.tobytes()) == (types[name], weights[name].tobytes())
    with pytest.raises(rocfuse.Error, match="float8_e5m2, expected float8_e5m2fnuz"):
        read_weights(path, {"F8E5M2": types["F8E5M2FNUZ"]})


def test_arithmetic_is_refused():
    x = CODES.view(DType.F8E5M2.numpy)
    with pytest.raises(rocfuse.Error, match="does not take f8E5M2"):
        graph(lambda g, x: g.op("hip.add", x, x), x)
