"""Loops and scans at their edges, and the nodes that no output needs."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.onnx_models import (
    assert_matches_onnxruntime,
    constant,
    graph_of,
    imported,
    model_of,
    node,
    normal,
    on_reference,
    on_simulator,
    op_names,
)

import rocfuse

X = {"x": normal(2)}
TRIP = {"i": np.int64(0), "c": np.True_, "v": (2,)}
NEGATE = node("Neg", "v", "w")


def loop(inputs, nodes, results="c w s", outputs="y z", declared=TRIP):
    return node("Loop", inputs, outputs, body=graph_of([NEGATE, *nodes], declared, results))


@pytest.mark.parametrize(("trips", "starts"), [(0, True), (-1, True), (3, False)])
def test_a_loop_of_no_trips_has_empty_scan_outputs(trips, starts):
    nodes = [loop("n go x", [node("Less", "v w", "s")])]
    assert_matches_onnxruntime(
        nodes, X, "y z", on_simulator, initializers={"n": trips, "go": starts}
    )


def test_a_body_that_is_never_run_may_be_unsupported_if_it_declares_its_types():
    through_text = [node("Cast", "v", "text", to=8), node("Cast", "text", "read", to=1)]
    never = loop("n _ x", [*through_text, node("NonZero", "read", "s")])
    model = model_of([constant("n", 0), never], X, "z")
    with pytest.raises(rocfuse.Error, match="makes no trips, and the type of 's' is unknown"):
        imported(model)
    declared = helper.make_tensor_value_info("s", TensorProto.INT64, (1, "count"))
    never.attribute[0].g.output[2].CopyFrom(declared)
    assert_matches_onnxruntime([constant("n", 0), never], X, "z")


def test_a_loop_with_no_first_condition_still_ends_on_its_bodys():
    body = [constant("one", 1), node("Less", "i one", "more")]
    assert_matches_onnxruntime([constant("n", 5), loop("n _ x", body, "more w v")], X, "y z")


def test_the_condition_of_the_last_trip_need_not_be_known():
    body = [node("ReduceSum", "v", "t", keepdims=0), node("Cast", "t", "more", to=TensorProto.BOOL)]
    assert_matches_onnxruntime([constant("n", 1), loop("n _ x", body, "more w v")], X, "y z")


def test_a_trip_number_has_the_rank_that_the_body_declares():
    counting = loop("n _ x", [node("Neg", "i", "s")], declared=TRIP | {"i": np.int64([0])})
    assert_matches_onnxruntime([constant("n", 2), counting], X, "y z")


SUMS = graph_of([node("Add", "a e", "w"), node("Abs", "w", "s")], {"a": (2,), "e": (2,)}, "w s")


@pytest.mark.parametrize("lengths", ["_", "lengths"])
def test_a_scan_of_opset_8_has_a_batch(lengths):
    scan = node("Scan", f"{lengths} x u", "y z", body=SUMS, num_scan_inputs=1, directions=[1])
    inputs, stored = {"x": normal(3, 2), "u": normal(3, 4, 2)}, {"lengths": [4, 1, 2]}
    assert_matches_onnxruntime([scan], inputs, "y z", initializers=stored, opset=8)


def test_a_scan_along_other_axes():
    layout = {"scan_input_axes": [-1], "scan_output_axes": [1], "scan_output_directions": [1]}
    scan = node("Scan", "x u", "y z", body=SUMS, num_scan_inputs=1, **layout)
    assert_matches_onnxruntime([scan], X | {"u": normal(2, 3)}, "y z")
    empty = X | {"u": normal(2, 0)}
    y, z = on_reference(model_of([scan], empty, "y z"), empty)
    assert (y.tolist(), z.shape) == (X["x"].tolist(), (2, 0))


def test_nodes_may_come_in_any_order():
    branch = graph_of([node("Neg", "b", "r"), node("Exp", "a", "b")], outputs="r")
    nodes = [node("If", "c", then_branch=branch, else_branch=branch), node("Abs", "x", "a")]
    inputs = X | {"c": np.array(True)}
    [y] = on_reference(model_of(nodes, inputs), inputs)
    np.testing.assert_allclose(y, -np.exp(abs(X["x"])), 1e-6)


def dead(source, name="dead"):
    return node("Det", source, name)


def choice(then, otherwise, results="r", outputs="y"):
    branches = {"then_branch": then, "else_branch": otherwise}
    return node(
        "If", "c", outputs, **{k: graph_of(x, outputs=results) for k, x in branches.items()}
    )


ONCE, YES = constant("n", 1), constant("c", True)
KEPT = node("Neg", "x", "r")
PAIR = helper.make_function(
    "local",
    "Pair",
    ["v", "other"],
    ["w", "s"],
    [NEGATE, dead("v", "s")],
    [helper.make_opsetid("", 21)],
)
UNNEEDED = {
    "node": [dead("x"), node("RandomNormalLike", "dead", "noise"), node("Neg", "x")],
    "in a branch": [YES, choice([dead("x"), KEPT], [KEPT])],
    "output of a branch": [YES, choice([dead("x"), KEPT], [dead("x"), KEPT], "dead r", "z y")],
    "only in the other branch": [dead("x"), YES, choice([KEPT], [node("Neg", "dead", "r")])],
    "scan output": [ONCE, loop("n _ x", [dead("v", "s")])],
    "carried value": [ONCE, loop("n _ x x", [dead("u", "s")], declared=TRIP | {"u": (2,)})],
    "first value": [ONCE, dead("x"), loop("n _ x dead", [], "c w u", declared=TRIP | {"u": (2,)})],
    "in a function": [dead("x"), node("Pair", "x dead", "y z", domain="local")],
}


@pytest.mark.parametrize("where", UNNEEDED)
def test_what_no_output_needs_may_be_unsupported(where):
    assert op_names(imported(model_of(UNNEEDED[where], X, functions=[PAIR]))) == ["hip.neg"]


def test_a_state_that_nothing_needs_may_start_from_an_unsupported_node():
    body = graph_of([NEGATE], {"unread": (2,), "v": ()}, "unread w")
    nodes = [dead("x"), node("Scan", "dead x", "z y", body=body, num_scan_inputs=1)]
    np.testing.assert_array_equal(on_reference(model_of(nodes, X), X)[0], -X["x"])


def test_a_carried_value_that_only_a_later_trip_reads_is_kept():
    body = [node("Add", "u v", "s")]
    nodes = [constant("n", 3), loop("n _ x x", body, declared=TRIP | {"u": (2,)})]
    assert_matches_onnxruntime(nodes, X, "z")


def test_an_unneeded_node_assumes_nothing_of_the_symbols():
    nodes = [node("Add", "x other", "unread"), node("Neg", "x")]
    module = imported(model_of(nodes, {"x": ("n",), "other": (3,)}))
    assert "%arg1: tensor<?xf32" in str(module)
