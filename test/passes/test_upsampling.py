"""A convolution after a nearest upsample, which runs on the small image."""

import numpy as np
import pytest
from support.checked import conv
from support.onnx_models import model_of, node, normal, on_onnxruntime
from support.rewriting import rewrite

import rocfuse
from rocfuse import mlir
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.rewrites import upsampling
from rocfuse.passes.simplify import Simplify
from rocfuse.types.datatypes import DType


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(upsampling, "LEAST_PIXELS", 1)


def repeated(o, x, factors):
    """All axes in one broadcast, where the importer has one for each."""
    images, channels, *extents = mlir.type_of(x).shape
    x = o.reshape(x, (images, channels, *(n for extent in extents for n in (extent, 1))))
    x = o.expand(x, (images, channels, *(n for pair in zip(extents, factors) for n in pair)))
    return o.reshape(x, (images, channels, *np.multiply(extents, factors).tolist()))


def simplified(body, *inputs, **options):
    return rewrite([Simplify(**options), PackWeights()], body, *inputs, tolerance=1e-6)


@pytest.mark.parametrize(
    ("image", "factors", "window", "pad"),
    [
        ("4x5", (2, 2), "3x3", 1),
        ("4x1", (2, 2), "3x3", 1),
        ("4x5", (3, 3), "3x3", 0),
        ("4x5", (4, 4), "3x3", (2, 0, 1, 2)),
        ("4x5", (1, 2), "2x5", 1),
        ("6", (4,), "7", 3),
        ("2x3x2", (1, 2, 2), "3x3x3", 1),
    ],
)
def test_the_filters_are_summed_when_weights_are_loaded(image, factors, window, pad):
    def body(o, x):
        weights = o.weight(f"5x3x{window}xf32"), o.weight("5xf32")
        return conv(o, repeated(o, x, factors), *weights, pad=pad)

    outcome = simplified(body, f"2x3x{image}xf32")
    assert outcome.names == ["conv_transpose"]
    assert outcome.views("conv_transpose")[0]["strides"] == factors


def doubled(o, x, filters="4x4x3x3xf32", **options):
    return conv(o, repeated(o, x, (2, 2)), o.weight(filters), **options)


def tiled(o, x):
    rows = o.expand(o.reshape(x, (1, 4, 1, 4, 4)), (1, 4, 2, 4, 4))
    return conv(o, o.reshape(rows, (1, 4, 8, 4)), o.weight("4x4x3x3xf32"))


def normalised(o, x):
    statistics = [o.weight("4xf32") for _ in range(3)]
    return o.batch_norm(doubled(o, x), *statistics, o.weight(np.ones(4, np.float32)))


@pytest.mark.parametrize(
    "body",
    [
        lambda o, x: doubled(o, x, stride=2),
        lambda o, x: doubled(o, x, dilation=2),
        lambda o, x: doubled(o, x, pad=3),
        lambda o, x: doubled(o, x, "4x2x3x3xf32", group=2),
        lambda o, x: doubled(o, x, "4x4x1x1xf32"),
        lambda o, x: doubled(o, o.cast(x, DType.F16), "4x4x3x3xf16"),
        lambda o, x: conv(o, repeated(o, x, (2, 2)), x),
        tiled,
        normalised,
    ],
)
def test_others_are_left_alone(body):
    names = simplified(body, "1x4x4x4xf32").names
    assert "conv" in names and "conv_transpose" not in names


def test_it_reassociates():
    assert "conv" in simplified(doubled, "1x4x4x4xf32", reassociate=False).names


def test_an_image_of_any_size_is_never_enlarged():
    inputs = {"x": normal(2, 8, 5, 3)}
    nodes = [node("Resize", "x _ scales", "large"), node("Conv", "large w", pads=[1] * 4)]
    weights = {"scales": np.float32([1, 1, 2, 2]), "w": normal(8, 8, 3, 3)}
    model = model_of(nodes, inputs, initializers=weights)
    for axis, name in ((0, "images"), (2, "height"), (3, "width")):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    ranges = dict.fromkeys(("images", "height", "width"), (1, 4, 8))
    program = rocfuse.compile(model, "gfx942", symbols=ranges, cache=False)
    [actual], [expected] = program.run(inputs, "sim"), on_onnxruntime(model, inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
    assert [x["source_ops"] for x in program.report()["launches"]] == [["conv_transpose.0"]]
