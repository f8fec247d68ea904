"""Selections whose size depends on the data, against onnxruntime."""

import numpy as np
import pytest
from support.onnx_models import (
    imported,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    on_reference_with_symbols,
    onnxruntime_session,
)

import rocfuse


def few_values(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)


def assert_equal(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def agree(nodes, inputs, outputs="y", declared=None):
    """With fixed extents, and with the open ones that `declared` has."""
    model = model_of(nodes, inputs, outputs)
    expected = on_onnxruntime(model, inputs)
    assert_equal(on_reference(model, inputs), expected)
    if declared:
        open_model = model_of(nodes, inputs | declared, outputs)
        assert_equal(on_reference_with_symbols(open_model, inputs), expected)


@pytest.mark.parametrize(
    "x", [few_values(3, 7, 2), np.float32([[[-0.0, np.nan]]]), normal(2, 0, 2), normal(1, 9, 2) * 0]
)
def test_non_zero(x):
    agree([node("NonZero", "x")], {"x": x}, declared={"x": ("a", "b", 2)})


@pytest.mark.parametrize("length", [0, 5, 11, 40])
@pytest.mark.parametrize("axis", [{}, {"axis": -1}])
def test_compress_takes_a_condition_of_any_length(length, axis):
    inputs = {"x": normal(3, 11), "c": few_values(length) > 0}
    agree([node("Compress", "x c", **axis)], inputs, declared={"x": (3, "n")})


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize(
    ("x", "axis"), [(few_values(9, 5), {}), (few_values(3, 60, 1), {"axis": -2})]
)
def test_unique(x, axis, is_sorted):
    nodes = [node("Unique", "x", "y first inverse counts", sorted=is_sorted, **axis)]
    declared = {"x": (x.shape[0], "n", *x.shape[2:])}
    agree(nodes, {"x": x}, "y first inverse counts", declared)


def test_unique_takes_every_nan_for_one_value_and_the_zeros_for_another():
    inputs = {"x": np.float32([np.nan, 0, 2, -0.0, -np.nan])}
    model = model_of([node("Unique", "x", "y _ _ counts")], inputs, "y counts")
    assert_equal(on_reference(model, inputs), [np.float32([0, 2, np.nan]), np.int64([2, 1, 2])])


@pytest.mark.parametrize("k", [0, 1, 12])
def test_top_k_takes_k_from_the_data(k):
    inputs = {"x": few_values(12, 3), "k": np.int64([k])}
    agree([node("TopK", "x k", "y i", axis=0)], inputs, "y i", {"x": ("n", 3)})


def test_a_k_beyond_the_axis_is_an_error():
    model = model_of([node("TopK", "x k", "y i")], {"x": (12,), "k": np.int64([0])}, "i")
    program, x = rocfuse.compile(model, "gfx942"), normal(12)
    for k in (13, -1):
        with pytest.raises(rocfuse.Error, match=f"k {k} is outside 0 to 12"):
            program.run([x, np.int64([k])], "sim")
    assert_equal(program.run([x, np.int64([3])], "sim"), [np.argsort(-x)[:3]])


@pytest.mark.parametrize("is_centred", [0, 1])
@pytest.mark.parametrize(
    "limits", [[], [-1, 0.5], [3], [2**63 - 1, 0.25], [9, 0.25, 0], [9, 1, 5]], ids=str
)
def test_non_max_suppression(is_centred, limits):
    """Whole numbers make ties among the scores and the overlaps, and flipped and empty boxes."""
    boxes = np.random.default_rng(0).integers(-1, 5, (2, 40, 4)).astype(np.float32)
    inputs = {"boxes": boxes, "scores": few_values(2, 3, 40)}
    inputs |= {n: t([x]) for n, t, x in zip("abc", (np.int64, np.float32, np.float32), limits)}
    nodes = [node("NonMaxSuppression", " ".join(inputs), center_point_box=is_centred)]
    agree(nodes, inputs, declared={"boxes": ("b", "n", 4), "scores": ("b", 3, "n")})


@pytest.mark.parametrize(
    ("boxes", "overlap", "message"),
    [((1, 5, 4), 1.5, "iou_threshold of 1.5, not 0 to 1"), ((1, 6, 4), 0.5, "cannot take the box")],
)
def test_non_max_suppression_refuses(boxes, overlap, message):
    nodes, stored = [node("NonMaxSuppression", "x s a b")], {"a": 3, "b": np.float32(overlap)}
    with pytest.raises(rocfuse.Error, match=message):
        imported(model_of(nodes, {"x": boxes, "s": (1, 2, 5)}, initializers=stored))


@pytest.mark.parametrize("x", [normal(20), -abs(normal(20))], ids=["some", "none"])
def test_a_selection_may_be_empty_where_it_is_gathered_from_and_scattered(x):
    nodes = [
        node("Relu", "x", "positive"),
        node("NonZero", "positive", "at"),
        node("Transpose", "at", "rows"),
        node("GatherND", "x rows", "chosen"),
        node("Floor", "chosen", "whole"),
        node("NonZero", "whole", "large"),
        node("Gather", "chosen large", "a"),
        node("Transpose", "large", "large_rows"),
        node("GatherND", "chosen large_rows", "b"),
        node("ScatterND", "x rows whole", "c"),
        node("ScatterND", "x rows whole", "d", reduction="add"),
    ]
    agree(nodes, {"x": x}, "a b c d")


def detector():
    """Heads on a small backbone, the best 60 cells, suppression for each class, and gathers."""
    nodes = [
        node("Conv", "image w0", "c0", strides=[2, 2], pads=[1, 1, 1, 1]),
        node("Relu", "c0", "features"),
        node("Conv", "features w1", "heads"),
        node("Reshape", "heads flat", "cells"),
        node("Split", "cells split", "offsets logits", axis=1),
        node("Sigmoid", "logits", "chances"),
        node("Add", "offsets anchors", "corners"),
        node("ReduceMax", "chances one", "best"),
        node("TopK", "best k", "highest top"),
        node("Reshape", "top all", "order"),
        node("Gather", "chances order", "scores", axis=2),
        node("Gather", "corners order", "top_corners", axis=2),
        node("Transpose", "top_corners", "boxes", perm=[0, 2, 1]),
        node("NonMaxSuppression", "boxes scores most iou threshold", "kept"),
        node("Gather", "kept batch_and_box", "at", axis=1),
        node("GatherND", "boxes at", "found"),
        node("GatherND", "scores kept", "confidence"),
        node("Gather", "kept one", "labels", axis=1),
    ]
    grid = np.indices((12, 12), np.float32).reshape(1, 2, -1)
    stored = {"w0": normal(8, 3, 3, 3) / 5, "w1": normal(7, 8, 1, 1) / 3}
    stored |= {"anchors": np.concatenate([grid, grid + 5], 1), "flat": [1, 7, -1], "split": [4, 3]}
    stored |= {"one": [1], "k": [60], "all": [-1], "most": [12], "batch_and_box": [0, 2]}
    stored |= {"iou": np.float32([0.3]), "threshold": np.float32([0.6])}
    return model_of(nodes, {"image": (1, 3, 24, 24)}, "found confidence labels", stored)


@pytest.mark.slow
def test_a_detector_matches_onnxruntime_on_the_simulator():
    program, peer = rocfuse.compile(detector(), "gfx1201"), onnxruntime_session(detector())
    counts = []
    for image in (normal(1, 3, 24, 24), np.zeros((1, 3, 24, 24), np.float32)):
        expected = peer.run(None, {"image": image})
        for ours, theirs in zip(program.run([image], "sim"), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
        counts.append(len(expected[0]))
    assert counts[0] > 12 and counts[1] == 0
    assert not any(kernel.resources.scratch_bytes for kernel in program.manifest.kernels.values())
