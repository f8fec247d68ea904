"""An open extent that turns out to be 1 is broadcast, or refused: it is never taken for more."""

import dataclasses

import numpy as np
import pytest
from support.onnx_models import (
    function_of,
    graph_of,
    imported,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference_with_symbols,
)

import rocfuse
from rocfuse import mlir
from rocfuse.checking.check import check, first_failure
from rocfuse.dialects.interface import broadcasting_of, graph_inputs
from rocfuse.runtime.format.manifest import Broadcasting
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes.broadcasting import broadcast_inputs

STORED = {
    "zero": [0],
    "one": [1],
    "c0": 0,
    "w": normal(4, 4),
}
ADD = node("Add", "x t")

BEFORE_ADDING = {
    "nothing": ([node("Identity", "z", "t")], True),
    "matmul": ([node("MatMul", "z w", "t")], True),
    "softmax across": ([node("Softmax", "z", "t", axis=1)], True),
    "its own shape": ([node("Shape", "z", "s"), node("Expand", "z s", "t")], True),
    "reshapes": (
        [node("Unsqueeze", "z one", "a"), node("Neg", "a", "b"), node("Flatten", "b", "t")],
        True,
    ),
    "first row": ([node("Slice", "z zero one", "a"), node("Add", "a z", "t")], False),
    "softmax along": ([node("Softmax", "z", "t", axis=0)], False),
    "running sum": ([node("CumSum", "z c0", "t")], False),
    "triangle": ([node("Trilu", "z", "t")], False),
    "total": ([node("ReduceSum", "z zero", "s"), node("Add", "z s", "t")], False),
    "size": (
        [node("Size", "z", "k"), node("Cast", "k", "r", to=1), node("Mul", "z r", "t")],
        False,
    ),
}


def run_on_reference(model, inputs):
    module = imported(model)
    function = function_of(module)
    types = {name: mlir.type_of(x) for name, x in graph_inputs(function).items()}
    repeated = broadcast_inputs(broadcasting_of(function), types, inputs)
    return on_reference_with_symbols(model, repeated or inputs)


def assert_agrees(model, **inputs):
    for ours, theirs in zip(run_on_reference(model, inputs), on_onnxruntime(model, inputs)):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("name", BEFORE_ADDING)
def test_an_input_is_repeated_only_if_no_op_can_tell(name):
    nodes, is_broadcast = BEFORE_ADDING[name]
    model = model_of([*nodes, ADD], {"x": ("m", 4), "z": ("n", 4)}, initializers=STORED)
    assert_agrees(model, x=normal(1, 4), z=normal(3, 4))
    if is_broadcast:
        assert_agrees(model, x=normal(3, 4), z=normal(1, 4))
    else:
        with pytest.raises(rocfuse.Error, match=r"cannot be broadcast to 3|disagree"):
            run_on_reference(model, {"x": normal(3, 4), "z": normal(1, 4)})


def test_two_that_are_summed_together_cannot_both_be_repeated():
    nodes = [node("Add", "a b", "c"), node("ReduceSum", "c zero", "z"), node("Add", "c d")]
    model = model_of(nodes, {x: (f"{x}.rows", 2) for x in "abd"}, "y z", STORED)
    for rows in ((1, 3, 1), (3, 1, 3)):
        assert_agrees(model, **{x: normal(n, 2) for x, n in zip("abd", rows)})
    with pytest.raises(rocfuse.Error, match="axis 0 of input 'a' is 1, and cannot be broadcast"):
        run_on_reference(model, {x: normal(n, 2) for x, n in zip("abd", (1, 1, 3))})


def test_an_input_that_is_also_an_output_keeps_its_extent():
    model = model_of([node("Neg", "z", "t"), ADD], {"x": ("m",), "z": ("n",)}, "y t")
    assert_agrees(model, x=normal(1), z=normal(3))
    with pytest.raises(rocfuse.Error, match="cannot be broadcast to 3"):
        run_on_reference(model, {"x": normal(3), "z": normal(1)})


def test_the_batch_of_a_matmul_and_the_mask_of_attention():
    nodes = [node("MatMul", "x w", "q"), node("Attention", "q q q mask")]
    shapes = {"x": ("b", 2, "s", 4), "w": ("c", 1, 4, 4), "mask": ("d", 1, "t", "s")}
    model = model_of(nodes, shapes, opset=23)
    x, w, mask = normal(3, 2, 5, 4), normal(1, 1, 4, 4), normal(1, 1, 1, 5)
    [ours] = run_on_reference(model, {"x": x, "w": w, "mask": mask})
    [theirs] = on_onnxruntime(model, {"x": x, "w": w, "mask": mask.repeat(3, 0).repeat(5, 2)})
    np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


def test_an_extent_that_a_weight_has_fixed():
    model = model_of([node("Add", "x w")], {"x": ("m", 4)}, initializers=STORED)
    assert_agrees(model, x=normal(1, 4))


RANGES = {"m": (0, 8, 64)}


@pytest.fixture(scope="module")
def program():
    return rocfuse.compile(model_of([ADD], {"x": ("m", 4), "t": ("n", 4)}), symbols=RANGES)


def test_the_usual_run_has_the_kernels_that_one_name_would_give(program):
    tied = rocfuse.compile(model_of([ADD], {"x": ("m", 4), "t": ("m", 4)}), symbols=RANGES)
    assert program.manifest.kernels == tied.manifest.kernels
    assert program.manifest.template == tied.manifest.template


def test_a_saved_program(program, tmp_path):
    program.save(tmp_path / "add.rocfuse")
    loaded = rocfuse.load(tmp_path / "add.rocfuse")
    for m, n in ((5, 1), (1, 5), (1, 1), (0, 1)):
        x, t = normal(m, 4), normal(n, 4)
        np.testing.assert_array_equal(loaded.run([x, t], "sim")[0], x + t, strict=True)
    assert first_failure(check(loaded, [normal(5, 4), normal(1, 4)])) is None
    with pytest.raises(rocfuse.Error, match="the inputs disagree"):
        loaded.run([normal(5, 4), normal(2, 4)], "sim")


@pytest.mark.parametrize("damaged", [Broadcasting(((("x", 2),),), ()), Broadcasting((), ((0,),))])
def test_a_damaged_manifest(program, damaged):
    with pytest.raises(rocfuse.Error, match=r"invalid program: it .*broadcast"):
        Program(dataclasses.replace(program.manifest, broadcasting=damaged), {}, {})


def test_tosa():
    text = """func.func @main_graph(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
      %c = tosa.sub %a, %b : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      return %c : tensor<?xf32>
    }"""
    program = rocfuse.compile(text, symbols={"input0.0": (1, 4, 9)})
    for a, b in ((normal(3), normal(1)), (normal(1), normal(3))):
        np.testing.assert_array_equal(program.run([a, b], "sim")[0], a - b)


def test_a_branch_may_look_at_any_extent_that_it_is_given():
    counted = [node("Size", "z", "k"), node("Range", "c0 k c1", "r")]
    branches = {
        "then_branch": graph_of(counted, outputs="r"),
        "else_branch": graph_of([node("Identity", "one", "r")], outputs="r"),
    }
    nodes = [node("Add", "x z"), node("If", "c", "t", **branches)]
    inputs = {"x": ("m",), "z": ("n",), "c": np.array(True)}
    module = imported(model_of(nodes, inputs, "y t", STORED | {"c1": 1}))
    found = broadcasting_of(function_of(module))
    assert (found.axes.index((("z", 0),)),) in found.not_all_one
