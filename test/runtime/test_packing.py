import tracemalloc

import numpy as np
import pytest

from rocfuse import Error
from rocfuse.runtime.format import packing
from rocfuse.runtime.format.manifest import Buffer, Manifest, PackingStep
from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import DType, TensorType

F16, BF16, F32, F64 = DType.F16, DType.BF16, DType.F32, DType.F64
GRID = np.arange(6, dtype=np.int32).reshape(2, 3)
NAN, INF = float("nan"), float("inf")


def packed(op, inputs, shape, dtype=None, **attributes):
    """One step, by way of a Program, so that it is validated too."""
    type = TensorType(shape, dtype or DType.of(inputs[0].dtype))
    literals = {f"input{index}": array for index, array in enumerate(inputs)}
    step = PackingStep("result", op, tuple(literals), type, attributes)
    buffers = {"result": Buffer("result", "weight", type)}
    result = Program(Manifest("gfx942", buffers, 0, {}, (), {}, (step,)), {}, literals).weight(
        "result"
    )
    assert (result.shape, result.dtype, result.flags.c_contiguous) == (
        shape,
        type.dtype.numpy,
        True,
    )
    return result


def floats(values, dtype):
    return np.array(values, dtype.numpy)


@pytest.mark.parametrize(
    "op, inputs, attributes, expected",
    [
        ("reshape", [GRID.T], {}, [0, 3, 1, 4, 2, 5]),
        ("transpose", [GRID[None]], {"perm": [2, 0, 1]}, [[[0, 3]], [[1, 4]], [[2, 5]]]),
        ("broadcast", [GRID[:, :1]], {}, [[[0, 0], [3, 3]]]),
        ("slice", [GRID], {"starts": [1, 0], "steps": [1, 2]}, [[3, 5]]),
        ("slice", [GRID], {"starts": [1, 2], "steps": [-1, -1]}, [[5, 4, 3], [2, 1, 0]]),
        ("slice", [GRID], {"starts": [0, -1], "steps": [1, -1]}, [[], []]),
        ("slice", [np.array(7)], {"starts": [], "steps": []}, 7),
        ("pad", [GRID[1:]], {"before": [0, 1]}, [[0, 3, 4, 5, 0], [0, 0, 0, 0, 0]]),
        ("pad", [np.array(7)], {"before": []}, 7),
        ("concat", [GRID, GRID[:, :0], GRID[:, :1]], {"axis": 1}, [[0, 1, 2, 0], [3, 4, 5, 3]]),
    ],
)
def test_layout(op, inputs, attributes, expected):
    assert packed(op, inputs, np.shape(expected), **attributes).tolist() == expected


def test_layout_keeps_odd_bools():
    odd = GRID.astype(np.uint8).view(np.bool_)
    result = packed("transpose", [odd], (3, 2), perm=[1, 0])
    assert result.view(np.uint8).tolist() == GRID.T.tolist()


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
@pytest.mark.parametrize(
    "op, inputs, expected",
    [
        ("add", [[[1], [2]], [3, 4]], [[4, 5], [5, 6]]),
        ("sub", [1, 3], -2),
        ("mul", [[-0.0, 3], 2], [-0.0, 6]),
        ("div", [[41, 1, 0], [41, -0.0, 0]], [1, -INF, NAN]),
        ("min", [[NAN, 1, 0.0, -0.0, 2], [1, NAN, -0.0, 0.0, 3]], [NAN, NAN, -0.0, -0.0, 2]),
        ("max", [[NAN, 1, 0.0, -0.0, 2], [1, NAN, -0.0, 0.0, 3]], [NAN, NAN, 0.0, 0.0, 3]),
        ("neg", [[0.0, 2]], [-0.0, -2]),
        ("sqrt", [[9, -1, -0.0]], [3, NAN, -0.0]),
        ("reciprocal", [[4, 0.0]], [0.25, INF]),
    ],
)
def test_arithmetic(op, inputs, expected, dtype):
    result = packed(op, [floats(values, dtype) for values in inputs], np.shape(expected))
    assert repr(result.astype(float).tolist()) == repr(np.array(expected, float).tolist())


def test_narrow_arithmetic_rounds_to_even():
    assert packed("add", [floats(2048, F16), floats([1, 3], F16)], (2,)).tolist() == [2048, 2052]
    assert packed("add", [floats(256, BF16), floats([1, 3], BF16)], (2,)).tolist() == [256, 260]


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_cast_from_f64_rounds_once_around_every_tie(dtype, sign):
    bits = np.arange(floats(INF, dtype).view(np.uint16) + 1, dtype=np.uint16)
    values = bits.view(dtype.numpy).astype(float)
    values[-1] = 2 * values[-2] - values[-3]  # where infinity would be, were it a number
    ties, below, above = sign * (values[:-1] + values[1:]) / 2, bits[:-1], bits[1:]
    for wide, expected in [
        (np.nextafter(ties, 0), below),
        (ties, np.where(below % 2, above, below)),
        (np.nextafter(ties, sign * INF), above),
    ]:
        result = packed("cast", [wide], wide.shape, dtype).view(np.uint16)
        np.testing.assert_array_equal(result, expected | (0x8000 if sign < 0 else 0))


def test_casts_of_extremes():
    wide = floats([1e300, -INF, NAN, -1e-300], F64)
    for dtype in (F16, BF16, F32):
        assert (
            repr(packed("cast", [wide], (4,), dtype).astype(float).tolist())
            == "[inf, -inf, nan, -0.0]"
        )
    assert packed("cast", [floats(1 / 7, F64)], (), F16) == 0.142822265625
    assert packed("cast", [floats(65536, BF16)], (), F16) == INF


@pytest.mark.parametrize(
    "op, inputs, shape, attributes",
    [
        ("reshape", [GRID], (5,), {}),
        ("reshape", [GRID, GRID], (6,), {}),
        ("reshape", [GRID], (6,), {"dtype": F32}),
        ("transpose", [GRID], (2, 3), {"perm": [1, 0]}),
        ("transpose", [GRID], (2, 2), {"perm": [0, 0]}),
        ("transpose", [GRID], (3, 2), {"perm": [1.0, 0]}),
        ("broadcast", [GRID], (3,), {}),
        ("slice", [GRID], (2, 2), {"starts": [0, 2], "steps": [1, 1]}),
        ("slice", [GRID], (2, 2), {"starts": [0, 0], "steps": [1, -1]}),
        ("slice", [GRID], (2, 2), {"starts": [0, 0], "steps": [1, 0]}),
        ("slice", [GRID], (2, 2), {"starts": [0, 0]}),
        ("pad", [GRID], (2, 4), {"before": [0, 2]}),
        ("concat", [GRID, GRID], (4, 3), {"axis": 1}),
        ("concat", [GRID, GRID], (4, 3), {"axis": 2}),
        ("div", [GRID, GRID], (2, 3), {}),
        ("cast", [GRID], (3, 2), {"dtype": F32}),
        ("reduce_sum", [GRID], (1, 2), {}),
    ],
)
def test_steps_that_do_not_fit_are_refused(op, inputs, shape, attributes):
    with pytest.raises(Error, match=f"packing step 'result' cannot {op}"):
        packed(op, inputs, shape, **attributes)


def test_intermediates_are_freed():
    source = np.ones(1 << 18, np.float32)
    steps = [PackingStep(f"{n + 1}", "neg", (f"{n}",), TensorType.of(source)) for n in range(20)]
    tracemalloc.start()
    sums = [array.sum() for _, array in packing.pack(steps, {"0": source}, {"5", "10", "20"})]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sums == [-source.size, source.size, source.size]
    assert peak < 4 * source.nbytes
