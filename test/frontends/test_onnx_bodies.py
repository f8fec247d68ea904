"""Which branches and loops become functions of their own, and what those compute."""

import numpy as np
import pytest
from onnx import TensorProto
from support.control_flow import CASES, NO, YES, choice, loop, merged_decoder, scan
from support.onnx_models import (
    assert_matches_onnxruntime,
    constant,
    function_of,
    imported,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    on_reference_with_symbols,
    on_simulator,
    op_names,
)

import rocfuse
from rocfuse import mlir
from rocfuse.dialects.symbols import symbols_of
from rocfuse.driver.options import ranges_of, values_of
from rocfuse.frontends.onnx.importer import InputsMustBeConstant, import_model

DOUBLE = node("Add", "v v", "w")


@pytest.mark.parametrize("case", CASES)
def test_results_match_onnxruntime(case):
    model, runs = case()
    for inputs in runs:
        ours = on_reference_with_symbols(model, inputs)
        for actual, expected in zip(ours, on_onnxruntime(model, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("then", "last"),
    [
        (node("Exp", "x", "r"), "hip.where"),
        (node("MatMul", "x x", "r"), "rocfuse.if"),
        (node("Concat", "x x", "r", axis=0), "rocfuse.if"),
    ],
)
def test_only_cheap_branches_of_one_shape_are_a_select(then, last):
    model = model_of([choice([then], [node("Neg", "x", "r")])], {"x": (2, 2), "c": YES})
    assert op_names(imported(model))[-1] == last


def test_what_a_branch_assumes_stays_in_it():
    """Each branch alone is cheap, but a select would make `m` equal `n`, and `n` at most 4."""
    table = [node("Shape", "x", "k"), node("Slice", "t zero k", "at"), node("Add", "x at", "r")]
    stored = {"t": normal(4), "zero": np.int64([0])}
    nodes = [choice(table, [node("Add", "x u", "r")])]
    model = model_of(nodes, {"x": ("n",), "u": ("m",), "c": YES}, "y", stored)
    module = import_model(model, mlir.new_context(), None, ranges_of({"n": (1, 2, 9)}))
    ranges = {x.name: (x.least, x.most) for x in symbols_of(module.operation)}
    assert (ranges["n"], ranges["n@1"], ranges["m"]) == ((1, 9), (1, 4), (0, 2**31 - 1))
    assert op_names(module)[-1] == "rocfuse.if"
    assert mlir.type_of(mlir.own_ops(function_of(module))[-1].operands[0]).symbols[0].name == "n"
    for n, m, c in (3, 7, YES), (7, 7, NO):
        inputs = {"x": normal(n), "u": normal(m), "c": c}
        np.testing.assert_array_equal(
            on_reference_with_symbols(model, inputs)[0], on_onnxruntime(model, inputs)[0]
        )
    with pytest.raises(rocfuse.Error, match="is 7, but symbol 'n@1' must be from 0 to 4"):
        on_reference_with_symbols(model, {"x": normal(7), "u": normal(7), "c": YES})


def test_a_branch_that_guards_against_an_empty_selection_is_no_select():
    nodes = [
        node("Compress", "x keep", "kept"),
        node("Size", "kept", "count"),
        node("Greater", "count zero", "c"),
        choice([node("Gather", "kept zero", "r")], [node("ReduceSum", "x", "r", keepdims=0)]),
    ]
    inputs = {"x": normal(2), "keep": np.zeros(2, bool)}
    assert_matches_onnxruntime(nodes, inputs, run=on_simulator, initializers={"zero": np.int64(0)})


def test_a_branch_may_gather_from_a_selection_that_is_empty():
    found = [node("Greater", "x zero", "keep"), node("Compress", "x keep", "kept")]
    found += [
        node("NonZero", "kept", "places"),
        choice([node("Gather", "kept places", "r")], [constant("r", normal(2, 2))]),
    ]
    model = model_of(found, {"x": (2,), "c": YES}, "y", {"zero": np.float32(0)})
    for x, expected in ([-1, -2], [[]]), ([3, -2], [[3]]):
        assert on_reference(model, {"x": np.float32(x), "c": YES})[0].tolist() == expected


def test_pinning_the_condition_leaves_one_branch():
    module = import_model(merged_decoder()[0], mlir.new_context(), values=values_of({"c": True}))
    assert len(module.body.operations) == 1 and "tensor.concat" in op_names(module)


def test_branches_of_two_ranks_need_a_known_condition():
    nodes = [choice([node("Neg", "x", "r")], [node("ReduceSum", "x", "r", keepdims=0)])]
    with pytest.raises(InputsMustBeConstant, match=r"give tensor<2xf32> and .* --value c="):
        imported(model_of(nodes, {"x": (2,), "c": YES}))


def test_a_shape_from_outside_still_folds_in_a_branch():
    outside = [node("Shape", "x", "s"), node("Cast", "s", "f", to=TensorProto.FLOAT)]
    inside = [node("Cast", "f", "k", to=TensorProto.INT64), node("ConstantOfShape", "k", "r")]
    model = model_of(
        [*outside, choice(inside, [constant("r", normal(1))])], {"x": ("n",), "c": YES}
    )
    assert str(imported(model)).count("rocfuse.read_back") == 1
    assert on_reference_with_symbols(model, {"x": normal(3), "c": YES})[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(("length", "functions"), [(8, 1), (9, 2), (5000, 2)])
def test_only_a_short_scan_is_unrolled(length, functions):
    assert len(imported(scan(length)[0]).body.operations) == functions


def test_a_condition_that_follows_from_constants_gives_a_fixed_count():
    counting = loop("_ go x", [DOUBLE, node("Less", "i last", "more")], "more w v", "y z")
    stored, inputs = {"go": YES, "last": np.int64(19)}, {"x": normal(2)}
    assert "carried = 1 : i64, trips = 20 : i64}" in str(
        imported(model_of([counting], inputs, "y z", stored))
    )
    assert_matches_onnxruntime([counting], inputs, "y z", initializers=stored)


def test_a_body_that_needs_its_trip_number_when_compiling_is_unrolled():
    body = [node("Mod", "i two", "axis"), node("ReduceMax", "v axis", "m")]
    body.append(node("Sub", "m v", "w"))
    nodes, stored = [loop("n _ x", body, "go_i w", "y")], {"two": np.int64([2])}
    inputs, count = {"x": normal(2, 2)}, {"n": np.array(10)}
    assert_matches_onnxruntime(nodes, inputs, initializers=stored | count)
    with pytest.raises(rocfuse.Error, match="ReduceMax needs a constant for 'axes'"):
        imported(model_of(nodes, inputs | count, "y", stored))


def test_a_loop_is_unrolled_if_a_later_node_needs_its_shape():
    growing = loop("n _ x", [node("Concat", "v x", "w", axis=0)], "go_i w", "t")
    inputs, stored = {"x": normal(1, 2)}, {"n": np.int64(10)}
    assert "rocfuse.loop" in op_names(imported(model_of([growing], inputs, "t", stored)))
    assert_matches_onnxruntime([growing, node("Squeeze", "t")], inputs, initializers=stored)


@pytest.mark.parametrize(("trips", "is_unrolled"), [(10, True), (1000, False)])
def test_a_small_loop_does_not_wait_to_slice_by_its_trip_number(trips, is_unrolled):
    body = [node("Add", "i zero", "a"), node("Add", "i one", "b"), node("Slice", "x a b", "row")]
    nodes = [loop("n _ x", [*body, DOUBLE], "go_i w row", "y z")]
    stored = {"n": np.int64(trips), "zero": np.int64([0]), "one": np.int64([1])}
    module = imported(model_of(nodes, {"x": (trips, 2)}, "y z", stored))
    assert ("rocfuse.read_back" not in str(module)) == is_unrolled


def test_a_loop_of_constants_is_folded():
    nodes = [
        constant("n", 12),
        constant("x", np.float32(1)),
        loop("n _ x", [DOUBLE], "go_i w", "y"),
    ]
    assert op_names(imported(model_of(nodes))) == [] and on_reference(model_of(nodes))[0] == 4096


@pytest.mark.parametrize(
    ("first", "step", "words"),
    [
        (
            "x",
            node("ReduceSum", "v", "w", keepdims=0),
            "changes 'w' from tensor<2xf32> to tensor<f32>, so",
        ),
        (
            "s",
            node("SequenceInsert", "v x", "w"),
            "carries a sequence, so it needs a number of trips",
        ),
    ],
)
def test_what_only_unrolling_can_do_needs_a_known_count(first, step, words):
    last = node("ConcatFromSequence", "t", axis=0) if first == "s" else node("Neg", "t")
    nodes = [node("SequenceEmpty", "", "s"), loop(f"n _ {first}", [step], "go_i w", "t"), last]
    assert imported(model_of(nodes, {"x": (2,)}, "y", {"n": np.int64(12)}))
    with pytest.raises(rocfuse.Error, match=words):
        imported(model_of(nodes, {"x": (2,), "n": np.int64(0)}))


def test_a_body_s_blockers_are_listed_with_those_that_follow_the_loop():
    body = [node("Det", "v", "d", name="det"), node("Mul", "v d", "w")]
    nodes = [loop("n _ x", body, "go_i w", "t"), node("ReduceSum", "t axes")]
    with pytest.raises(
        rocfuse.Error, match=r"(?s)Det is not supported.*ReduceSum needs a constant"
    ):
        imported(model_of(nodes, {"x": (2, 2), "n": np.int64(0), "axes": np.int64([0])}))


def test_the_depth_of_branches_and_loops_is_limited(monkeypatch):
    def nested(depth):
        nodes = [node("Concat", "x x", "r0", axis=0)]
        for n in range(depth):
            nodes = [choice(nodes, [node("Neg", "x", f"r{n}")], f"r{n}", f"r{n + 1}")]
        return model_of(nodes, {"x": (1,), "c": YES}, f"r{depth}")

    inputs = {"x": np.float32([3]), "c": YES}
    assert on_reference(nested(30), inputs)[0].tolist() == [3, 3]
    monkeypatch.setattr("rocfuse.frontends.vocabulary.functions.DEEPEST_CONTROL_FLOW", 3)
    with pytest.raises(rocfuse.Error, match="If nests branches and loops more than 3 deep"):
        imported(nested(4))
