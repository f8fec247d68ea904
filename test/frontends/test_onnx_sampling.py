"""Resize at any scale, and RoiAlign, against onnxruntime."""

import numpy as np
import pytest
from support.onnx_models import (
    assert_matches_onnxruntime,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    on_reference_with_symbols,
)

import rocfuse
from rocfuse.frontends.onnx.rules.symbolic_resize import scaled_extent
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import of
from rocfuse.types.extents.values import substitute


def resize(n, by, transform, **attributes):
    """An integer is a size, and a float a scale."""
    is_size = isinstance(by, int)
    stored = {"by": np.array([1, 2, by]) if is_size else np.float32([1, 1, by])}
    inputs = "x _ _ by" if is_size else "x _ by"
    nodes = [node("Resize", inputs, coordinate_transformation_mode=transform, **attributes)]
    return model_of(nodes, {"x": (1, 2, n)}, initializers=stored)


@pytest.mark.parametrize(
    ("n", "by", "transform", "attributes"),
    [
        (1200, 1 / 300, "half_pixel", {"mode": "linear"}),
        (40, 300.0, "half_pixel", {"mode": "linear"}),
        (82, 1 / 41, "asymmetric", {}),
        (50, 0.6, "asymmetric", {"nearest_mode": "floor"}),
        (5, 1.1, "half_pixel", {"mode": "linear"}),
        (33, 1.1, "half_pixel_symmetric", {"nearest_mode": "round_prefer_ceil"}),
        (26, 22, "asymmetric", {"nearest_mode": "floor"}),
        (82, 14, "pytorch_half_pixel", {"nearest_mode": "ceil"}),
        (9, 0.7, "align_corners", {"mode": "linear"}),
    ],
)
def test_resize_has_onnxruntimes_length_and_places(n, by, transform, attributes):
    inputs = {"x": normal(1, 2, n)}
    for extent, run in (("n", on_reference_with_symbols), (n, on_reference)):
        model = resize(extent, by, transform, **attributes)
        [ours], [theirs] = run(model, inputs), on_onnxruntime(model, inputs)
        np.testing.assert_allclose(ours, theirs, 0, 5e-7, strict=True)


@pytest.mark.parametrize("scale", [0.7, 1 / 41, 1 / 61, np.pi, 0.1234567])
def test_a_scaled_extent_is_rounded_as_in_f32(scale):
    scale, most = np.float32(scale), 2**20 - 1
    length = scaled_extent(of(Symbol("n", 0, 1, most)), float(scale))
    extents = np.arange(most + 1)
    wanted = (extents.astype(np.float32) * scale).astype(np.int64)
    gaps = np.abs(extents * float(scale) - np.rint(extents * float(scale)))
    for n in [*range(130), *np.argsort(gaps)[:20000:100].tolist(), most]:
        assert substitute(length, {"n": n}) == wanted[n]


def test_a_multiple_of_the_divisor_stays_a_plain_multiple():
    n = of(Symbol("n", 0, 1, 10000))
    assert scaled_extent(600 * n, float(np.float32(1 / 300))) == 2 * n


def test_fast_numerics_and_narrowing_move_no_place():
    model = resize("n", 1 / 41, "asymmetric", nearest_mode="floor")
    program = rocfuse.compile(model, numerics="fast", dtype="f16", symbols={"n": (41, 99, 9999)})
    for n in (82, 4200):
        inputs = {"x": normal(1, 2, n)}
        np.testing.assert_equal(program.run(inputs, "sim"), on_onnxruntime(model, inputs))


def boxes(count):
    corners = np.random.default_rng(count).uniform(-8, 30, (count, 4)).astype(np.float32)
    corners[:, 2:] = np.maximum(corners[:, 2:], corners[:, :2])
    return {"x": normal(2, 3, 11, 14), "boxes": corners, "images": np.arange(count) % 2}


def roi_align(**attributes):
    bins = {"output_height": 2, "output_width": 3}
    return [node("RoiAlign", "x boxes images", spatial_scale=0.6, **bins, **attributes)]


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (10, {}),
        (16, {"sampling_ratio": 3}),
        (16, {"mode": "max", "coordinate_transformation_mode": "output_half_pixel"}),
    ],
)
def test_roi_align(opset, attributes):
    assert_matches_onnxruntime(roi_align(**attributes), boxes(9), opset=opset)


def test_roi_align_of_any_number_of_boxes_keeps_their_digits_when_narrowed():
    model = model_of(roi_align(mode="max"), boxes(1))
    for info in model.graph.input[1:]:
        info.type.tensor_type.shape.dim[0].dim_param = "count"
    program = rocfuse.compile(model, "gfx1100", symbols={"count": (0, 8, 1000)}, dtype="f16")
    for inputs in map(boxes, (0, 1, 7)):
        [ours], [theirs] = program.run(inputs, "sim"), on_onnxruntime(model, inputs)
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)
    with pytest.raises(rocfuse.Error, match="a box is of image 2, in a batch of 2"):
        program.run(boxes(1) | {"images": np.array([2])}, "sim")
