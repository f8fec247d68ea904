"""Both paths of LSTM, GRU and RNN against each other and onnxruntime."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.checked import checked
from support.onnx_models import constant, model_of, node, on_onnxruntime, on_reference, on_simulator
from support.onnx_node_cases import all_cases, refusal
from support.recurrences import launches_by_kind, layer, path_of

import rocfuse
from rocfuse.explain import plan_format
from rocfuse.explain.records import read_report

pytestmark = pytest.mark.sweep

BOTH = "bidirectional"


def assert_close(got, wanted, tolerance=1e-5):
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in wanted]
    for x, y in zip(got, wanted):
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance)


def assert_paths_agree(model, inputs, arch="gfx942"):
    """Gives the fused Program."""
    fused = rocfuse.compile(model, arch)
    per_step = rocfuse.compile(model, arch, recurrence="per-step")
    assert (path_of(fused), path_of(per_step)) == ("fused", "per-step")
    results = fused.run(inputs, device="sim")
    assert_close(results, on_onnxruntime(model, inputs))
    assert_close(per_step.run(inputs, device="sim"), results, tolerance=0)
    return fused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("gfx942", {}),
        ("gfx1151", {"direction": BOTH, "states": True}),
        ("gfx90a", {"direction": BOTH, "batch": 3}),
        ("sm_90", {"direction": "reverse", "batch": 5, "states": True}),
        ("gfx1201", {"direction": BOTH, "steps": 1, "batch": 2, "states": True}),
        ("gfx950", {"clip": 0.6, "input_forget": 1, "states": True, "hidden": 7}),
        ("gfx1100", {"direction": BOTH, "lengths": [2], "states": True}),
        ("gfx942", {"cell": "GRU", "direction": BOTH, "batch": 2, "states": True}),
        ("sm_80", {"cell": "GRU", "linear_before_reset": 1, "states": True, "clip": 0.9}),
        ("gfx1151", {"cell": "RNN", "direction": BOTH, "batch": 2, "states": True}),
    ],
    ids=str,
)
def test_fused_per_step_and_onnxruntime_agree(arch, options):
    program = assert_paths_agree(*layer(**{"hidden": 132, "steps": 3} | options), arch)
    assert launches_by_kind(program) == ["contraction", "recurrence"]
    projection, walk = program.report()["launches"]
    assert (projection["cooperative"], walk["cooperative"]) == (False, "hidden" not in options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"batch": 4, "lengths": [5, 0, 2, 4], "direction": BOTH}, "unequal lengths"),
        ({"cell": "GRU", "batch": 2, "lengths": [1, 4], "direction": "reverse"}, "unequal lengths"),
        ({"peepholes": True, "batch": 2}, "peepholes"),
        (
            {
                "direction": BOTH,
                "activations": ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "Relu"],
                "activation_alpha": [0.3, 0.7, 1.2],
                "activation_beta": [0.4, 0.8],
            },
            r"activations are hard_sigmoid\(0.3.*softsign, not sigmoid,tanh,tanh",
        ),
        ({"cell": "RNN", "activations": ["LeakyRelu"]}, r"leaky_relu\(0.01\), not tanh"),
    ],
    ids=str,
)
def test_what_the_gate_refuses_runs_per_step(options, reason):
    model, inputs = layer(hidden=10, states=True, **options)
    program = rocfuse.compile(model)
    assert path_of(program) == "per-step"
    assert_close(program.run(inputs, device="sim"), on_onnxruntime(model, inputs))
    with pytest.raises(rocfuse.Error, match=f"cannot be one launch: .*{reason}") as refused:
        rocfuse.compile(model, recurrence="fused")
    assert refused.value.message.endswith(program.report()["recurrences"][0]["reason"])


@pytest.mark.slow
def test_stacked_layers_need_nothing_between_them():
    model, inputs = layer(direction=BOTH, size=144, batch=2, steps=3)
    model.graph.node.extend(
        [
            node("Transpose", "y", "rows", perm=[0, 2, 1, 3]),
            constant("shape", [0, 0, -1]),
            node("Reshape", "rows shape", "joined"),
            node("LSTM", "joined w r b _ h c", "top", hidden_size=72, direction=BOTH),
        ]
    )
    model.graph.output.insert(0, onnx.ValueInfoProto(name="top"))
    program = rocfuse.compile(model, "gfx1201")
    assert launches_by_kind(program) == ["contraction", "recurrence"] * 2
    assert_close(program.run(inputs, device="sim"), on_onnxruntime(model, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("recurrence", ["fused", "per-step"])
def test_pointwise_ops_and_transposes_join_the_kernel_and_change_no_bit(recurrence):
    after = [
        node("Transpose", "y", "turned", perm=[2, 0, 1, 3]),
        node("Relu", "turned", "positive"),
        node("Mul", "h c", "finals"),
        node("Sub", "y h", "mixed"),  # needs the final state at every step, so it must wait
    ]
    options = {"after": after, "outputs": "positive finals mixed"}
    model, inputs = layer(hidden=6, batch=2, direction=BOTH, **options)
    program = checked(model, recurrence=recurrence)
    [path] = program.report()["recurrences"]
    ops = program.report()["kernels"][path["kernel"]]["ops"]
    assert {"hip.max", "hip.mul", "hip.transpose"} <= set(ops) and "hip.sub" not in ops
    results = program.run(inputs, device="sim")
    assert_close(results, on_onnxruntime(model, inputs))
    unfused = rocfuse.compile(model, fusion="none", recurrence=recurrence)
    assert_close(unfused.run(inputs, device="sim"), results, tolerance=0)


@pytest.mark.parametrize(
    ("pair", "complaint"),
    [
        (["gemm.0", "lstm.0"], "each need a kernel of their own"),
        (["lstm.0", "sub.0"], "needs states of the recurrence from other places"),
    ],
)
def test_a_plan_cannot_force_what_the_kernel_cannot_hold(tmp_path, pair, complaint):
    model, _ = layer(hidden=4, after=[node("Sub", "y h", "mixed")], outputs="mixed")
    path = tmp_path / "plan.json"
    plan_format.write(path, read_report(rocfuse.compile(model).report()).graph)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"force": [pair]}))
    with pytest.raises(rocfuse.Error, match=complaint):
        rocfuse.compile(model, plan=path)


def test_only_a_final_state_is_wanted():
    assert_paths_agree(*layer(hidden=9, direction=BOTH, outputs="c"))


@pytest.mark.slow
@pytest.mark.parametrize("source", [np.float16, np.float32])
def test_f16(source):
    model, inputs = layer(direction=BOTH, batch=2, states=True, dtype=source)
    fused = checked(model, "gfx1151", dtype="f16")
    per_step = rocfuse.compile(model, "gfx1151", dtype="f16", recurrence="per-step")
    assert launches_by_kind(fused) == ["contraction", "recurrence"]
    assert {x["dtype"] for x in fused.report()["buffers"].values() if x["role"] == "weight"} == {
        "f16"
    }
    results = fused.run(inputs, device="sim")
    assert_close(results, on_reference(model, inputs), tolerance=4e-3)
    assert_close(per_step.run(inputs, device="sim"), results, tolerance=0)


@pytest.mark.parametrize(
    ("lengths", "path"), [([5, 5], "fused"), ([3, 3], "fused"), ([2, 4], "per-step")]
)
def test_lengths_that_are_known_when_compiling(lengths, path):
    model, inputs = layer(hidden=4, batch=2, direction=BOTH, states=True, lengths=lengths)
    model.graph.initializer.append(numpy_helper.from_array(inputs.pop("lengths"), "lengths"))
    del model.graph.input[1]
    program = rocfuse.compile(model)
    assert path_of(program) == path
    assert_close(program.run(inputs, device="sim"), on_onnxruntime(model, inputs))


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_an_empty_input(steps, batch):
    y, h, c = on_simulator(*layer(steps=steps, batch=batch, hidden=4, states=True))
    assert (y.shape, h.shape, c.shape) == ((steps, 1, batch, 4), (1, batch, 4), (1, batch, 4))
    assert not h.any() and not c.any()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"activations": ["Sigmoid", "Tanh"]}, "needs 3 activations for each direction"),
        ({"activations": ["Sigmoid", "Swish", "Tanh"]}, "unknown activation 'Swish'"),
        ({"direction": "sideways"}, "unsupported direction"),
        ({"clip": -1.0}, "clip = -1.0, which must be 0 or more"),
        ({"lengths": [1, 2]}, "needs 1 for 'sequence_lens', not 2"),
        ({"layout": 1, "states": True}, "needs 1x5x4 for 'initial_h', not 1x1x4"),
    ],
    ids=str,
)
def test_a_bad_node_is_refused(change, complaint):
    with pytest.raises(rocfuse.Error, match=complaint):
        rocfuse.compile(layer(hidden=4, **change)[0])


@pytest.mark.slow
def test_onnxs_own_cases_pass():
    kinds = {"LSTM", "GRU", "RNN"}
    cases = [case for case in all_cases() if case.model.graph.node[0].op_type in kinds]
    assert len(cases) >= 12
    refusals = {case.name: refusal(case, on_reference) for case in cases}
    refusals |= {
        case.name: refusal(case, on_simulator) for case in cases if "batchwise" in case.name
    }
    assert {name: why for name, why in refusals.items() if why} == {}


@pytest.fixture(scope="module")
def kokoro():
    hub = pytest.importorskip("huggingface_hub")
    model = onnx.load(hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    lstms = [op for op in model.graph.node if op.op_type == "LSTM"]
    assert len(lstms) == 6
    return [[numpy_helper.to_array(stored[name]) for name in op.input[1:4]] for op in lstms]


@pytest.mark.large
@pytest.mark.parametrize(
    ("number", "arch", "steps", "batch", "directions", "states"),
    [
        (0, "gfx942", 256, 1, 2, False),
        (1, "gfx1151", 24, 1, 2, True),
        (2, "gfx90a", 16, 3, 2, True),
        (3, "gfx1201", 1, 2, 2, True),
        (4, "sm_90", 32, 1, 1, False),
        (5, "gfx950", 12, 4, 1, True),
    ],
)
def test_the_lstms_of_kokoro(kokoro, number, arch, steps, batch, directions, states):
    weights = {name: array[:directions] for name, array in zip("wrb", kokoro[number])}
    shapes = {"x": (steps, batch, weights["w"].shape[2])}
    shapes |= dict.fromkeys(("h0", "c0") if states else (), (directions, batch, 256))
    random = np.random.default_rng(number)
    inputs = {n: random.uniform(-0.5, 0.5, s).astype(np.float32) for n, s in shapes.items()}
    op = node(
        "LSTM",
        "x w r b _ h0 c0" if states else "x w r b",
        "y h c",
        hidden_size=256,
        direction=BOTH if directions == 2 else "forward",
    )
    program = assert_paths_agree(model_of([op], inputs, "y h c", weights), inputs, arch)
    assert launches_by_kind(program) == ["contraction", "recurrence"]
