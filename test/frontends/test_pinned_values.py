"""`values=` and `--value`, which turn inputs into constants."""

import numpy as np
import onnx
import pytest
from support.onnx_models import model_of, node, normal

import rocfuse
from rocfuse.tools.arguments import parse_pinned_values
from rocfuse.tools.main import main

X = normal(2, 3)
MODEL = model_of(
    [node("ReduceSum", "x axes", "s", keepdims=0), node("Where", "c s scale")],
    {"x": X, "axes": np.int64([0]), "c": np.array([True]), "scale": ("n",)},
)
PINNED = {"axes": 0, "c": True, "scale": [1, 2, 3]}


def test_a_pinned_input_is_a_constant_and_part_of_the_caches_key():
    for changes, expected in [({}, X.sum(0)), ({"c": False}, [1, 2, 3]), ({}, X.sum(0))]:
        program = rocfuse.compile(MODEL, values=PINNED | changes)
        assert (list(program.inputs), program.symbols) == (["x"], {})
        np.testing.assert_allclose(program.run([X], device="sim")[0], expected, 1e-6)


def test_the_other_inputs_of_an_mlir_model_keep_their_names():
    source = """
    func.func @main_graph(%c: !hip.context, %a: tensor<?xsi32>, %b: tensor<?xsi32>)
        -> tensor<?xsi32> {
      %0 = tensor.concat dim(0) %a, %b : (tensor<?xsi32>, tensor<?xsi32>) -> tensor<?xsi32>
      return %0 : tensor<?xsi32>
    }"""
    program = rocfuse.compile(source, shapes={"input1": (1,)}, values={"input0": [7, -8]})
    assert program.run({"input1": np.int32([9])}, device="sim")[0].tolist() == [7, -8, 9]
    with pytest.raises(rocfuse.Error, match="the model has no input 'a'"):
        rocfuse.compile(source, values={"a": 1})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"other": 1}, "a value is given for 'other', but the model's inputs are 'x'"),
        ({"c": 2}, "input 'c' has the type i1, which cannot hold 2"),
        ({"axes": 0.5}, "cannot hold 0.5"),
        ({"axes": float("nan")}, "cannot hold nan"),
        ({"axes": 2**63}, "cannot hold 9223372036854775808"),
        ({"scale": [1e60]}, "cannot hold 1e+60"),
        ({"axes": [0, 1]}, "has the shape [1], so it cannot be [2]"),
        ({"scale": 1}, "has a dynamic shape, so one number cannot fill it"),
        ({"c": "true"}, "is not a number or an array of numbers"),
        ({"c": [[1], []]}, "is not a number or an array of numbers"),
        ({"scale": np.zeros(2**20 + 1)}, "more than 1048576 elements"),
    ],
)
def test_a_bad_value_is_refused(changes, words):
    with pytest.raises(rocfuse.Error) as caught:
        rocfuse.compile(MODEL, values=PINNED | changes)
    assert words in str(caught.value)


def test_the_flag_takes_numbers_lists_and_files(tmp_path):
    flags = ["a=True", "b=-2", "c=0.5,1", "d=[[1],[2]]", "e=f=[3]"]
    parsed = {"a": True, "b": -2, "c": [0.5, 1], "d": [[1], [2]], "e=f": [3]}
    assert parse_pinned_values(flags) == parsed
    for bad in (["a"], ["a="], ["a=yes"], ["a=1", "a=1"]):
        with pytest.raises(rocfuse.Error, match="--value"):
            parse_pinned_values(bad)
    model, program, scale = (tmp_path / name for name in ("m.onnx", "m.rocfuse", "scale.npy"))
    onnx.save(MODEL, model)
    np.save(scale, np.float32([1, 2, 3]))
    flags = ["--value", "axes=0", "--value", "c=false", "--value", f"scale={scale}"]
    assert not main(["compile", str(model), "--arch", "gfx942", "-o", str(program), *flags])
    assert rocfuse.load(program).run([X], device="sim")[0].tolist() == [1, 2, 3]
