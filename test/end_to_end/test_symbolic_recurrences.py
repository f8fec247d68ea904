"""One Program for an LSTM, GRU or RNN at every length and batch."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.onnx_models import constant, node, on_onnxruntime
from support.recurrences import layer, path_of

import rocfuse
from rocfuse.runtime.shapes.formulas import ShapeExpressions

BOTH = "bidirectional"
_BATCH_AXES = {"x": 1, "h0": 1, "c0": 1, "lengths": 0}


def open_layer(has_open_batch, **options):
    """Its length is the symbol `steps`, and its batch may be `batch`."""
    model, _ = layer(**options)
    for given in model.graph.input:
        extents = given.type.tensor_type.shape.dim
        if given.name == "x":
            extents[0].dim_param = "steps"
        if has_open_batch:
            extents[_BATCH_AXES[given.name]].dim_param = "batch"
    return model


def assert_right(programs, model, inputs):
    """They agree with each other to the bit."""
    first, *others = (program.run(inputs, device="sim") for program in programs)
    if inputs["x"].size:
        for got, wanted in zip(first, on_onnxruntime(model, inputs), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5, strict=True)
    else:
        assert first[0].size == 0 and not any(final.any() for final in first)
    for results in others:
        for got, wanted in zip(results, first):
            np.testing.assert_array_equal(got, wanted, strict=True)


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "has_open_batch", "options"),
    [
        ("gfx1151", True, {"direction": BOTH, "states": True}),
        large("gfx942", False, {}),
        large("sm_90", True, {"cell": "GRU", "direction": "reverse", "states": True, "hidden": 9}),
        large("gfx90a", False, {"direction": "reverse", "batch": 3, "states": True}),
        large("gfx1103", True, {"cell": "GRU", "direction": BOTH, "states": True}),
        large("sm_80", False, {"cell": "GRU", "linear_before_reset": 1, "direction": BOTH}),
        large("gfx1201", True, {"cell": "RNN", "direction": BOTH, "states": True}),
        large("gfx950", True, {"hidden": 7, "direction": BOTH, "clip": 0.6}),
    ],
    ids=str,
)
def test_both_paths_match_onnxruntime_at_every_size(arch, has_open_batch, options):
    model = open_layer(has_open_batch, **options)
    programs = [rocfuse.compile(model, arch, recurrence=path) for path in ("auto", "per-step")]
    assert list(map(path_of, programs)) == ["fused", "per-step"]
    for steps, batch in (0, 2), (1, 1), (2, 19), (6, 3), (2, 0):
        sizes = {"steps": steps} | ({"batch": batch} if has_open_batch else {})
        assert_right(programs, model, layer(**options | sizes)[1])


@pytest.mark.large
def test_a_cooperative_launch_stays_within_the_gpu_at_any_batch():
    program = rocfuse.compile(open_layer(True, hidden=256, direction=BOTH), "gfx1151")
    for batch in (1, 7, 100_000):
        _, walk = program.planner.at({"batch": batch, "steps": 4}).manifest.launches
        assert walk.cooperative and walk.grid[0] <= 20


@pytest.mark.slow
def test_with_lengths_only_a_batch_of_one_is_one_launch():
    options = {"hidden": 6, "direction": BOTH, "states": True}
    model = open_layer(True, lengths=[1], **options)
    program = rocfuse.compile(model, symbols={"batch": (1, 4, 16)})
    [path] = program.report()["recurrences"]
    assert (path["path"], path["reason"]) == ("per-step", "its sequences may have unequal lengths")
    for lengths, launches in ([3], 2), ([4, 0, 2], 7):
        inputs = layer(steps=4, batch=len(lengths), lengths=lengths, **options)[1]
        assert_right([program], model, inputs)
        plan = program.planner.at({"steps": 4, "batch": len(lengths)})
        assert len(plan.manifest.launches) == launches
    with pytest.raises(rocfuse.Error, match=r"cannot be one launch: .*unequal lengths"):
        rocfuse.compile(model, recurrence="fused")


@pytest.mark.slow
def test_a_variant_for_several_sequences_never_gets_one():
    """The variant for one declines where 32 bits are too few for it."""
    program = rocfuse.compile(open_layer(True, lengths=[1], hidden=4))
    template = program.manifest.template
    known = ShapeExpressions(template).at({"batch": 1, "steps": 4})
    *others, _ = template.dispatches[-1].variants
    applying = [x for x in others if all(known[slack] >= 0 for slack in x.guard)]
    assert [[form.repeats for form in x.launches] for x in applying] == [[1]]


@pytest.mark.large
def test_constant_lengths_narrow_the_range():
    options = {"hidden": 4, "batch": 2, "direction": BOTH, "lengths": [3, 3]}
    model = open_layer(False, **options)
    model.graph.initializer.append(numpy_helper.from_array(np.int32([3, 3]), "lengths"))
    del model.graph.input[1]
    program = rocfuse.compile(model)
    assert program.symbols["steps"][0] == 3
    for steps in (3, 5):
        assert_right([program], model, {"x": layer(steps=steps, **options)[1]["x"]})


@pytest.mark.large
def test_lengths_that_only_restate_the_shape_keep_one_launch():
    model = open_layer(True, hidden=4, direction=BOTH, lengths=[1])
    del model.graph.input[1]
    before = [
        node("Shape", "x", "steps", end=1),
        node("Shape", "x", "batch", start=1, end=2),
        node("Cast", "steps", "narrow", to=6),
        node("Expand", "narrow batch", "lengths"),
    ]
    for op in reversed(before):
        model.graph.node.insert(0, op)
    program = rocfuse.compile(model, symbols={"batch": (1, 4, 16)})
    assert path_of(program) == "fused"
    assert_right([program], model, layer(steps=3, batch=2, hidden=4)[1])


@pytest.mark.large
def test_stacked_layers_with_epilogues():
    after = [
        node("Transpose", "y", "rows", perm=[0, 2, 1, 3]),
        constant("shape", [0, 0, 12]),
        node("Reshape", "rows shape", "joined"),
        node("LSTM", "joined w r b _ h c", "top last", hidden_size=6, direction=BOTH),
        node("Relu", "last", "final"),
    ]
    options = {"hidden": 6, "direction": BOTH, "after": after, "outputs": "top final"}
    model = open_layer(True, **options)
    program = rocfuse.compile(model)
    assert len(program.manifest.launches) == 4
    for steps, batch in (0, 2), (1, 3), (4, 1):
        assert_right([program], model, layer(steps=steps, batch=batch, **options)[1])


@pytest.mark.large
def test_too_many_steps_for_the_per_step_path_are_refused():
    program = rocfuse.compile(open_layer(False, hidden=4), recurrence="per-step")
    with pytest.raises(rocfuse.Error, match=r"steps = 2000000: .* launched more than"):
        program.planner.at({"steps": 2_000_000})
