"""With a 16-bit `dtype`, what must stay in f32 does so across bodies and up to read-backs."""

import numpy as np
import pytest
from onnx import TensorProto
from support.control_flow import YES, choice, loop
from support.onnx_models import model_of, node, normal, on_onnxruntime

import rocfuse

STORED = {"zero": np.int64(0), "one": np.int64(1), "three": np.float32(3), "yes": YES}
LARGE = np.float32([1001, 1501, 1003])
"""f16 holds these, but not three times them."""


def running_total():
    nodes = [loop("n _ x", [node("Add", "v three", "w")], "go_i w", "y")]
    return nodes, {"x": np.float32([9000]), "n": np.array(3)}


def condition_of_a_loop():
    body = [node("Mul", "x three", "t"), node("Less", "t limit", "more"), node("Neg", "v", "w")]
    inputs = {"x": LARGE[1:2], "limit": np.float32([4503.5]), "n": np.array(2)}
    return [loop("n yes x", body, "more w", "y")], inputs


def integers_into_a_branch():
    then = [node("Mul", "positions three", "r")]
    nodes = [
        node("Cast", "j", "positions", to=TensorProto.FLOAT),
        choice(then, [node("Concat", "positions positions", "r", axis=0)]),
    ]
    return nodes, {"j": np.int64([4099, 70001]), "c": YES}


def cast_after_a_branch():
    nodes = [
        choice([node("Mul", "x three", "r")], [node("Concat", "x x", "r", axis=0)], outputs="t"),
        node("Cast", "t", to=TensorProto.INT64),
    ]
    return nodes, {"x": LARGE, "c": YES}


def length_from_a_reduction():
    nodes = [
        node("Mul", "x three", "t"),
        node("ReduceMax", "t", "longest", keepdims=0),
        node("Cast", "longest", "n", to=TensorProto.INT64),
        node("Range", "zero n one"),
    ]
    return nodes, {"x": LARGE}


def boxes_moved_apart_by_class():
    nodes = [node("Add", "b shift", "moved"), node("NonMaxSuppression", "moved s most overlap")]
    inputs = {"b": np.float32([[[0, 0, 3, 3], [0, 0, 3, 3], [2, 2, 5, 5]]]), "s": normal(1, 1, 3)}
    limits = {"most": np.int64([3]), "overlap": np.float32([0.5])}
    return nodes, inputs | limits | {"shift": np.float32([76800])}


@pytest.mark.parametrize(
    "case",
    [
        running_total,
        condition_of_a_loop,
        integers_into_a_branch,
        cast_after_a_branch,
        length_from_a_reduction,
        boxes_moved_apart_by_class,
    ],
)
def test_no_digit_is_lost(case):
    nodes, inputs = case()
    model = model_of(nodes, inputs, initializers=STORED)
    [y] = rocfuse.compile(model, "gfx942", dtype="f16").run(inputs, "sim")
    np.testing.assert_array_equal(y, *on_onnxruntime(model, inputs), strict=True)


def test_the_layers_of_a_body_are_still_narrow():
    body = [
        node("MatMul", "v weight", "p"),
        node("Add", "p v", "w"),
        node("ReduceMax", "w", "top", keepdims=0),
        node("Less", "top three", "more"),
    ]
    stored = STORED | {"weight": normal(4, 4)}
    model = model_of([loop("_ yes x", body, "more w", "y")], {"x": (1, 4)}, initializers=stored)
    weights = rocfuse.compile(model, "gfx942", dtype="f16").manifest.types("weight")
    assert [str(x.dtype) for x in weights.values() if x.size == 16] == ["f16"]
