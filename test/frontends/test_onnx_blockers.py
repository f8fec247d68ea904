"""One error lists what blocks a model, also behind another blocker, and nothing that does not."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.onnx_models import constant, graph_of, imported, model_of, node

import rocfuse

INPUTS = {"x": ("n", 4, 4), "axes": np.int64([0]), "c": np.True_}
DET = node("Det", "x", "d", name="det")
DET_LINE = "Det is not supported (node 'det')"
SUM = node("ReduceSum", "d axes", name="sum")
SUM_LINE = (
    "ReduceSum needs a constant for 'axes', which depends on the graph input 'axes'; "
    "pin it with --value axes=... or values= (node 'sum')"
)
MAGIC = node("Magic", "x", "d", domain="acme", name="magic")
MAGIC_LINE = "acme.Magic is not supported (node 'magic')"


def blockers(nodes, declared=None):
    model = model_of(nodes, INPUTS)
    for name, shape in (declared or {}).items():
        model.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    with pytest.raises(rocfuse.Error) as caught:
        imported(model)
    lines = [line.strip() for line in str(caught.value).splitlines()]
    return lines[len(lines) > 1 :]


def test_a_blocker_behind_another_is_listed_with_its_way_out():
    assert blockers([DET, SUM]) == [DET_LINE, SUM_LINE]


def test_a_symbol_that_must_be_fixed_is_traced_to_its_input():
    parts = [node("SplitToSequence", "d", "s", name="split"), node("SequenceLength", "s")]
    assert blockers([DET, *parts]) == [
        DET_LINE,
        "SplitToSequence needs a number of parts that does not depend on the symbol n; "
        "pin it with --shape x=... or shapes= (node 'split')",
    ]


def test_a_symbol_that_is_read_back_is_traced_to_the_input_that_gives_it():
    nodes = [node("ConstantOfShape", "axes", "z", name="fill"), node("Squeeze", "z", name="drop")]
    assert blockers(nodes) == [
        "Squeeze has no axes, so its rank depends on whether fill is 1; "
        "pin it with --value axes=... or values= (node 'drop')"
    ]


def test_an_unknown_op_is_passed_if_the_model_declares_its_type():
    assert blockers([MAGIC, SUM]) == [MAGIC_LINE]
    assert blockers([MAGIC, SUM], {"d": ("some", 3)}) == [MAGIC_LINE, SUM_LINE]


def test_a_guessed_extent_causes_no_complaint_and_hides_no_later_blocker():
    nodes = [
        node("Magic", "x", "m", domain="acme", name="magic"),
        node("Add", "m x", "d"),
        SUM,
    ]
    assert blockers(nodes, {"m": ("a", "b", "c")}) == [MAGIC_LINE, SUM_LINE]


def test_what_might_have_been_a_constant_causes_no_complaint():
    source = [
        constant("eye", np.eye(2, dtype=np.float32)[None]),
        node("Det", "eye", "d", name="det"),
    ]
    axes = node("Cast", "d", "a", to=TensorProto.INT64)
    assert blockers([*source, axes, node("ReduceSum", "x a")]) == [DET_LINE]


def test_both_branches_are_examined_and_what_follows_them():
    then, otherwise = graph_of([MAGIC], outputs="d"), graph_of([DET], outputs="d")
    choice = node("If", "c", then_branch=then, else_branch=otherwise)
    assert blockers([choice]) == [MAGIC_LINE, DET_LINE]
    inner = graph_of([node("Det", "x", "e", name="det")], outputs="e")
    choice = node("If", "c", "d", then_branch=inner, else_branch=inner)
    assert blockers([choice, SUM]) == [DET_LINE, SUM_LINE]
