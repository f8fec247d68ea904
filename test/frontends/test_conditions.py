"""Bounds on several symbols, which each run checks, and dimension names that are expressions."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.control_flow import YES, choice
from support.graphs import main_graph
from support.onnx_models import (
    function_of,
    imported,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference_with_symbols,
)
from support.rewriting import Outcome

import rocfuse
from rocfuse import mlir
from rocfuse.dialects.conditions import conditions_of
from rocfuse.dialects.interface import graph_inputs
from rocfuse.dialects.symbols import symbols_of
from rocfuse.passes.simplify import Simplify
from rocfuse.types.extents.symbolic import Condition

LIMIT = 12
STORED = {"table": normal(LIMIT), "zero": np.int64([0]), "one": np.int64(1)}
ENDS = [node("Shape", "past", "first"), node("Shape", "x", "new"), node("Add", "first new", "end")]
SLICED = [*ENDS, node("Slice", "table first end", "rows"), node("Add", "x rows", "r")]
GATHERED = [
    *ENDS,
    *(node("Squeeze", name, f"{name}0") for name in ("first", "end")),
    node("Range", "first0 end0 one", "places"),
    node("Gather", "table places", "r"),
]
INPUTS = {"past": ("p",), "x": ("n",)}


def feed(past, new):
    return {"past": normal(past), "x": normal(new)}


def conditions(model):
    module = imported(model)
    return [str(Condition(x)) for x in conditions_of(function_of(module))]


def assert_runs(program, model, inputs, **state):
    expected = on_onnxruntime(model, inputs | state)
    for ours, theirs in zip(program.run(inputs, device="sim"), expected):
        np.testing.assert_allclose(ours, theirs, atol=1e-6, strict=True)


@pytest.mark.parametrize("nodes", [SLICED, GATHERED])
def test_a_table_of_positions_serves_any_split_of_its_length(nodes, tmp_path):
    model = model_of(nodes, INPUTS, "r", STORED)
    rocfuse.compile(model).save(tmp_path / "saved.rocfuse")
    program = rocfuse.load(tmp_path / "saved.rocfuse")
    assert [most for _, _, most in program.symbols.values()] == [LIMIT, LIMIT]
    assert sum(typical for _, typical, _ in program.symbols.values()) <= LIMIT
    for past, new in ((0, LIMIT), (LIMIT - 1, 1), (3, 4)):
        assert_runs(program, model, feed(past, new))
    with pytest.raises(rocfuse.Error, match=r"needs p \+ n <= 12, but n is 4 and p is 9"):
        program.run(feed(9, 4), device="sim")


def test_given_ranges_may_exceed_the_bound_together():
    ranges = {"n": (1, 1, LIMIT), "p": (0, 5, 99)}
    program = rocfuse.compile(model_of(SLICED, INPUTS, "r", STORED), symbols=ranges)
    assert program.symbols == ranges


def test_a_branch_checks_its_condition_only_when_it_is_taken():
    model = model_of([choice(SLICED, [node("Neg", "x", "r")])], INPUTS | {"c": YES}, "y", STORED)
    program = rocfuse.compile(model)
    assert_runs(program, model, feed(LIMIT - 1, 1) | {"c": YES})
    assert_runs(program, model, feed(9, 4) | {"c": np.array(False)})
    with pytest.raises(rocfuse.Error, match="<= 12, but"):
        program.run(feed(9, 4) | {"c": YES}, device="sim")


def test_a_condition_waits_for_a_length_that_is_read_back():
    counted = [node("NonZero", "flags", "found"), node("Squeeze", "found zero", "past")]
    model = model_of([*counted, *SLICED], {"flags": (20,), "x": ("n",)}, "r", STORED)
    program = rocfuse.compile(model)
    flags = np.float32(np.arange(20) < 9)
    assert_runs(program, model, {"flags": flags, "x": normal(3)})
    with pytest.raises(rocfuse.Error, match="<= 12, but"):
        program.run({"flags": flags, "x": normal(4)}, device="sim")


def test_a_sum_in_32_bits_narrows_neither_range():
    model = model_of([*ENDS, node("Cast", "end", to=TensorProto.INT32)], INPUTS)
    assert conditions(model) == ["p + n <= 2147483647"]
    module = imported(model)
    assert {x.most for x in symbols_of(function_of(module))} == {2**31 - 1}


def test_a_difference_that_is_an_extent_loses_no_shape():
    filler = [*ENDS, node("Sub", "first new", "gap"), node("ConstantOfShape", "gap")]
    model = model_of(filler, INPUTS)
    for past, new in ((1, 1), (3, 0), (900, 700)):
        [y] = on_reference_with_symbols(model, feed(past, new))
        assert y.shape == (past - new,)


@pytest.mark.parametrize(
    "window", [node("Conv", "all w"), node("AveragePool", "all", kernel_shape=[5])]
)
def test_a_window_fits_any_split_of_a_concatenation(window):
    nodes = [node("Concat", "past x", "all", axis=2), window]
    inputs = {"past": (1, 2, "p"), "x": (1, 2, "n")}
    model = model_of(nodes, inputs, "y all", {"w": normal(3, 2, 5)})
    assert conditions(model) == ["p + n >= 5"]
    program = rocfuse.compile(model, state={"all": "past"}, symbols={"p": (0, 4, 16)})
    with pytest.raises(rocfuse.Error, match=r"needs p \+ n >= 5, but n is 4 and p is 0"):
        program.run([normal(1, 2, 4)], device="sim")
    for new in (5, 1):
        assert_runs(program, model, {"x": normal(1, 2, new)}, **program.state.read())


def test_a_window_over_a_concatenation_may_be_added_to_a_part_of_it():
    nodes = [node("Concat", "past x", "all", axis=2), node("Conv", "all w", "c")]
    inputs = {"past": (1, 2, "p"), "x": (1, 2, "n")}
    model = model_of([*nodes, node("Add", "c x")], inputs, "y", {"w": normal(2, 2, 5)})
    given = {"past": normal(1, 2, 4), "x": normal(1, 2, 6)}
    [y], [expected] = on_reference_with_symbols(model, given), on_onnxruntime(model, given)
    np.testing.assert_allclose(y, expected, atol=1e-5, strict=True)


def test_a_mask_is_filled_up_to_a_fixed_length():
    nodes = [
        *ENDS,
        node("Sub", "limit end", "rest"),
        node("ConstantOfShape", "rest", "zeros"),
        node("Concat", "past x zeros", "mask", axis=0),
        node("Mul", "mask table"),
    ]
    model = model_of(nodes, INPUTS, "y", STORED | {"limit": np.int64([LIMIT])})
    program = rocfuse.compile(model)
    for past, new in ((0, LIMIT), (LIMIT - 1, 1), (3, 4)):
        assert_runs(program, model, feed(past, new))
    with pytest.raises(rocfuse.Error, match=r"needs p \+ n <= 12"):
        program.run(feed(9, 4), device="sim")


def test_a_slice_of_a_stored_triangle_is_still_causal():
    stored = {
        "triangle": np.tri(LIMIT, dtype=bool),
        "zero": np.int64([0]),
        "low": np.float32("-inf"),
    }
    nodes = [
        node("Shape", "past", "first", end=1),
        node("Concat", "past x", "keys", axis=0),
        node("Shape", "keys", "end", end=1),
        node("Concat", "first zero", "starts", axis=0),
        node("Concat", "end end", "ends", axis=0),
        node("Slice", "triangle starts ends", "shown"),
        node("Transpose", "keys", "turned"),
        node("MatMul", "x turned", "scores"),
        node("Where", "shown scores low", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights keys"),
    ]
    model = model_of(nodes, {"past": ("p", 8), "x": ("n", 8)}, "y", stored)
    assert conditions(model) == ["p + n <= 12"]
    Simplify().run(module := imported(model))
    [attention] = Outcome(module, [], []).views("attention")
    assert attention["causal"] and not attention.has(3)
    assert_runs(rocfuse.compile(model), model, {"past": normal(10, 8), "x": normal(2, 8)})


def test_hip_ir_gets_conditions_too():
    text = """
    func.func @main_graph(%ctx: !hip.context, %table: tensor<12xf32>, %past: tensor<?xf32>,
                          %x: tensor<?xf32>) -> tensor<?xf32> {
      %zero = arith.constant 0 : index
      %first = tensor.dim %past, %zero : tensor<?xf32>
      %new = tensor.dim %x, %zero : tensor<?xf32>
      %rows = tensor.extract_slice %table[%first] [%new] [1] : tensor<12xf32> to tensor<?xf32>
      return %rows : tensor<?xf32>
    }"""
    program, table = rocfuse.compile(text), STORED["table"]
    for past, new in ((0, 12), (11, 1)):
        [rows] = program.run([table, normal(past), normal(new)], device="sim")
        np.testing.assert_array_equal(rows, table[past:][:new])
    with pytest.raises(rocfuse.Error, match="<= 12, but"):
        program.run([table, normal(9), normal(4)], device="sim")


@pytest.mark.parametrize(
    ("name", "shapes", "extent"),
    [
        ("past + n", {}, "past + n"),
        ("2*n + 1", {}, "2*n + 1"),
        ("past + n", {"past": (3,)}, "n + 3"),
        ("past + n", {"mask": (7,)}, "7"),
        ("past + 1", {}, '"past + 1"'),
        ("past + other", {}, '"past + other"'),
        ("n - past + 2", {}, '"n - past + 2"'),
        ("n + (", {}, '"n + ("'),
    ],
)
def test_a_name_may_spell_out_an_extent(name, shapes, extent):
    inputs = {"mask": (name,), "past": ("past",), "x": ("n",)}
    model = model_of([helper.make_node("Concat", list(inputs), ["y"], axis=0)], inputs)
    module = imported(model, shapes)
    mask = graph_inputs(main_graph(module))["mask"]
    assert str(mlir.type_of(mask).shape[0]) == extent
