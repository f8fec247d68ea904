"""DFT and STFT against NumPy's FFT in f64."""

import numpy as np
import pytest
from support.onnx_models import (
    compute_ops,
    imported,
    model_of,
    node,
    normal,
    on_reference,
    on_reference_with_symbols,
)

import rocfuse
from rocfuse import mlir


def as_complex(x):
    return x.astype(float) @ np.array([1, 1j][: x.shape[-1]])


def assert_is_close(actual, expected, tolerance=2e-6):
    """A transform's error is relative to the whole of it."""
    actual = as_complex(actual)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def dft(shape, length=None, axis=1, opset=20, **attributes):
    stored = {} if length is None else {"n": length}
    if opset < 20:
        nodes = [node("DFT", "x n" if stored else "x", axis=axis, **attributes)]
    else:
        nodes = [node("DFT", "x n axis" if stored else "x _ axis", **attributes)]
        stored["axis"] = axis
    return model_of(nodes, {"x": shape}, initializers=stored, opset=opset)


KINDS = {
    "fft": (2, {}),
    "ifft": (2, {"inverse": 1}),
    "rfft": (1, {"onesided": 1}),
    "irfft": (2, {"inverse": 1, "onesided": 1}),
}


def expected_of(kind, x, length=None, axis=1):
    signal = as_complex(x)
    return getattr(np.fft, kind)(signal.real if kind == "rfft" else signal, length, axis)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "length", "axis", "opset"),
    [
        ((3, 6, 5), None, 0, 17),
        ((2, 7, 3), 9, 1, 17),
        ((2, 3, 12), 5, 2, 20),
        ((2, 600), 1030, 1, 20),
        ((1, 700), 1031, 1, 20),
    ],
    ids=["first axis", "padded", "cut", "factored", "prime"],
)
def test_dft(kind, shape, length, axis, opset):
    parts, attributes = KINDS[kind]
    x = normal(*shape, parts)
    [y] = on_reference(dft(x.shape, length, axis - x.ndim, opset, **attributes), {"x": x})
    assert_is_close(y, expected_of(kind, x, length, axis))
    if kind == "rfft":
        first = y.take(0, axis)
        np.testing.assert_array_equal(first[..., 1], first[..., 0] * np.float32(-(2.0**-60)))


@pytest.mark.parametrize(
    ("kind", "n", "most"),
    [("rfft", 7, 100), ("irfft", 6, 100), ("ifft", 1, 600), ("fft", 2100, 2**20)],
)
def test_an_open_length(kind, n, most):
    parts, attributes = KINDS[kind]
    x, model = normal(2, n, parts), dft(("batch", "n", parts), **attributes)
    [y] = on_reference_with_symbols(model, {"x": x}, {"n": (min(n, 2), n, most)})
    assert_is_close(y, expected_of(kind, x))


@pytest.mark.parametrize("n", [2**18 + 2**17, 20011])
def test_a_long_transform_holds_nothing_quadratic(n):
    module = imported(dft((1, n, 2)))
    ops = compute_ops(module)
    assert (
        max(mlir.type_of(x).size for op in ops if op.name == "hip.matmul" for x in op.operands[1:])
        <= 16 * n + 2**20
    )
    depths = [mlir.type_of(op.operands[1]).shape[-1] for op in ops if op.name == "hip.matmul"]
    assert 0 < sum(depths) < 4096


def frames_of(x, length, step):
    return np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::step]


def test_stft_of_a_complex_signal_without_a_window():
    stored, x = {"step": 3, "n": 8}, normal(2, 21, 2)
    model = model_of([node("STFT", "x step _ n", onesided=0)], {"x": x}, initializers=stored)
    assert_is_close(on_reference(model, {"x": x})[0], np.fft.fft(frames_of(x, 8, 3)))


def test_stft_of_any_length_keeps_its_digits_when_narrowed():
    window = np.hanning(20).astype(np.float32)
    stored = {"step": 5, "window": window}
    model = model_of([node("STFT", "x step window")], {"x": (1, "n")}, initializers=stored)
    program = rocfuse.compile(model, "gfx1201", symbols={"n": (20, 101, 200)}, dtype="f16")
    for n in (20, 107):
        x = normal(1, n)
        expected = np.fft.rfft(frames_of(x[..., None], 20, 5).real * window)
        assert_is_close(program.run([x], "sim")[0], expected)


@pytest.mark.slow
def test_a_factored_transform_keeps_its_digits_when_narrowed():
    x = normal(1, 600, 2)
    [y] = rocfuse.compile(dft(x.shape, inverse=1), dtype="f16").run([x], "sim")
    assert_is_close(y, expected_of("ifft", x))


@pytest.mark.large
def test_one_program_transforms_any_length():
    program = rocfuse.compile(dft((2, "n", 1), onesided=1))
    assert program.symbols == {"n": (1, 128, 2**20)}
    for n in (1, 37, 2100):
        x = normal(2, n, 1)
        assert_is_close(program.run([x], "sim")[0], expected_of("rfft", x))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (dft((2, 5, 3)), {}, "last axis of 1 for real numbers"),
        (dft((2, 5, 2), axis=-1), {}, "cannot transform the axis of real and imaginary"),
        (dft((2, 5, 2), 0), {}, "length of at least 1"),
        (dft((2, "n", 2)), {"symbols": {"n": (1, 1, 2**21)}}, "above the limit of 1048576"),
        (
            model_of([node("STFT", "x n _ n")], {"x": (1, 4, 1)}, initializers={"n": 5}),
            {},
            "frames of 5 samples in a signal of 4",
        ),
    ],
    ids=range(5),
)
def test_refusals(model, options, cause):
    with pytest.raises(rocfuse.Error, match=cause):
        rocfuse.compile(model, **options)


def test_the_highest_frequency_has_a_phase_where_its_real_part_cancels():
    x = np.float32([[1] * 20, [0] * 20])[..., None]
    [(steady, silent)] = on_reference(dft(x.shape, 20, -2, 20, onesided=1), {"x": x})
    assert steady[-1, 0] == 0 and 0 < steady[-1, 1] < 1e-16 and not silent.any()


@pytest.mark.parametrize(("n", "dtype"), [(20, None), (20, "f16"), (1024, "f16")])
def test_a_negative_mean_has_the_phase_pi_as_exporters_compute_it(n, dtype):
    nodes = [
        node("DFT", "x n axis", "bins", onesided=1),
        node("Gather", "bins zero", "real", axis=2),
        node("Gather", "bins one", "imaginary", axis=2),
        node("Div", "imaginary real", "ratio"),
        node("Atan", "ratio", "angle"),
        node("Greater", "imaginary nothing", "is_above"),
        node("Less", "real nothing", "is_left"),
        node("Add", "angle pi", "above"),
        node("Sub", "angle pi", "below"),
        node("Where", "is_above above below", "left"),
        node("Where", "is_left left angle"),
    ]
    stored = {"n": n, "axis": 1, "zero": 0, "one": 1}
    stored |= {"nothing": np.float32(0), "pi": np.float32(np.pi)}
    x = normal(2, n, 1) + np.float32([-3, 3]).reshape(2, 1, 1)
    model = model_of(nodes, {"x": x.shape}, initializers=stored, opset=20)
    [phases] = rocfuse.compile(model, dtype=dtype).run([x], "sim")
    np.testing.assert_allclose(phases[:, 0], [np.pi, 0], atol=2e-3)
