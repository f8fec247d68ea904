"""`rocfuse.compile`, as its callers see it."""

import json
import re

import numpy as np
import onnx
import pytest
from support.checked import checked
from support.graphs import graph
from support.onnx_models import model_of, node

import rocfuse
from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.syntax.reader import parse
from rocfuse.passes.assign_layouts import AssignLayouts
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.compile_kernels import CompileKernels
from rocfuse.passes.convert_to_rocdl import ConvertToRocdl
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir

T = "tensor<6xf32>"
X = np.arange(6, dtype=np.float32) - 2
FUSIONS = ("none", "chains", "graph")


def text_of(*lines):
    header = f"func.func @main_graph(%ctx: !hip.context, %x: {T}) -> {T} {{"
    return "\n".join([header, f"%e = tensor.empty() : {T}", *lines, f"return %y : {T}", "}"])


NEGATE = text_of(f"%y = hip.neg(%ctx) ins(%x : {T}) outs(%e : {T}) : {T}")


def simulated(program, *inputs):
    return [output.tolist() for output in program.run(inputs, device="sim")]


@pytest.mark.slow
def test_every_kind_of_source(tmp_path):
    module, model = (
        parse(NEGATE, "text", mlir.new_context()),
        model_of([node("Neg", "x")], {"x": X}),
    )
    (tmp_path / "a.mlir").write_text(NEGATE)
    onnx.save(model, tmp_path / "a.onnx")
    with (tmp_path / "a.mlirbc").open("wb") as stream:
        module.operation.write_bytecode(stream)
    before = str(module), model.SerializeToString()
    paths = [*tmp_path.iterdir(), str(tmp_path / "a.mlir")]
    function = module.body.operations[0]
    for source in (NEGATE, NEGATE.replace("\n", " "), module, function, model, *paths):
        assert simulated(rocfuse.compile(source), X) == [(-X).tolist()]
    assert (str(module), model.SerializeToString()) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"source": None}, "cannot compile a NoneType"),
        ({"source": NEGATE.encode()}, "cannot compile a bytes"),
        ({"source": ""}, "cannot read the file"),
        ({"source": "absent.mlir"}, "absent.mlir: error: cannot read the file"),
        ({"source": "absent.onnx"}, "absent.onnx: error: "),
        ({"source": "nul\0.mlir"}, "cannot read the file"),
        ({"source": "nul\0.onnx"}, "null"),
        ({"source": "\n"}, "no function named 'main_graph'"),
        ({"source": "\ud800\n"}, "<string>"),
        ({"source": "func.func private @main_graph()\n"}, "exactly one block"),
        ({"source": NEGATE.replace("6x", "?x").replace("empty()", "empty(%x)")}, "<string>:2"),
        ({"source": onnx.ModelProto()}, "not a complete ONNX model"),
        ({"source": f"module attributes {{rocfuse.baked = 1}} {{{NEGATE}}}"}, "a dictionary"),
        ({"arch": "gfx9000"}, "unknown architecture 'gfx9000'; known: gfx90a"),
        ({"arch": ["gfx942"]}, "unknown architecture"),
        ({"fusion": "all"}, "unknown fusion planner 'all'"),
        ({"fusion": ["graph"]}, "unknown fusion planner"),
        ({"numerics": "sloppy"}, "unknown numerics 'sloppy'"),
        ({"numerics": X}, "unknown numerics"),
        ({"dtype": "f8"}, "dtype must be 'f16' or 'bf16'"),
        ({"dtype": X}, "dtype must be 'f16' or 'bf16'"),
        ({"shapes": [(6,)]}, "shapes must be a mapping"),
        ({"shapes": {"input0": 6}}, "not a sequence of integers"),
        ({"shapes": {"input0": (-(10**5000),)}}, "'input0' has a number that is too large"),
        ({"symbols": {"n": (1, 2, 10**5000)}}, "'n' has a number that is too large"),
        ({"shapes": {"input0": (7,)}}, "cannot be [7]"),
        ({"shapes": {"x": (6,)}}, "no input 'x'; it has input0"),
        ({"symbols": X}, "symbols must be a mapping"),
        ({"plan": 3}, "plan must be the path"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(rocfuse.Error, match=re.escape(cause)):
        rocfuse.compile(**{"source": NEGATE} | arguments)


def test_every_unsupported_op_that_matters_is_named_at_once():
    source = text_of(
        f'%a = "other.first"(%x) : ({T}) -> {T}',
        f'%dead = "other.unused"(%a) : ({T}) -> {T}',
        f"%b = hip.silu(%ctx) ins(%a : {T}) outs(%e : {T}) -> {T}",
        f'%c = "other.last"(%b) : ({T}) -> {T}',
        f'%y = "other.last"(%c) : ({T}) -> {T}',
    )
    with pytest.raises(rocfuse.Error) as raised:
        rocfuse.compile(source)
    assert str(raised.value).splitlines() == [
        "<string>:3:6: error: 'other.first' op is not supported",
        "<string>:7:6: error: 'other.last' op is not supported",
    ]


@pytest.mark.parametrize("fusion", FUSIONS)
def test_outputs_that_no_op_computes(fusion):
    def body(b, x):
        y, weights = b.op("hip.neg", x), constants.create(X * 2, "w")
        return (
            x,
            b.reshape(x, [2, 3]),
            weights,
            b.scalar(7, mlir.type_of(x).dtype),
            y,
            y,
            b.reshape(y, [3, 2]),
        )

    wanted = [X, X.reshape(2, 3), X * 2, np.float32(7), -X, -X, -X.reshape(3, 2)]
    program = rocfuse.compile(graph(body, X), fusion=fusion)
    assert simulated(program, X) == [array.tolist() for array in wanted]


@pytest.mark.parametrize("fusion", FUSIONS)
def test_empty_tensors(fusion):
    def body(b, x, y):
        z = b.op("hip.neg", x)
        return x, z, b.op("hip.matmul", b.op("hip.abs", z), y)

    x, y = np.empty((2, 0), np.float32), np.empty((0, 3), np.float32)
    program = rocfuse.compile(graph(body, x, y), fusion=fusion)
    assert simulated(program, x, y) == [[[], []], [[], []], [[0, 0, 0]] * 2]


def test_a_model_with_nothing_to_launch():
    assert simulated(rocfuse.compile(graph(lambda b, x: (), X)), X) == []


def test_constants_in_a_file(tmp_path):
    source = text_of(
        f'%w = hip.constant {{location = "w.data", offset = 4 : i64, size = 24 : i64}} : {T}',
        f"%y = hip.add(%ctx) ins(%x, %w : {T}, {T}) outs(%e : {T}) -> {T}",
    )
    (path := tmp_path / "model.mlir").write_text(source)
    with pytest.raises(rocfuse.Error, match=r"model.mlir:3:6: error: cannot read weights file"):
        rocfuse.compile(path)
    np.arange(7, dtype=np.float32).tofile(tmp_path / "w.data")
    assert simulated(rocfuse.compile(path), X) == [(X + np.arange(1, 7)).tolist()]
    with pytest.raises(rocfuse.Error, match="the model must be a file too"):
        rocfuse.compile(source)


def half_outlined():
    def body(b, x, scale):
        y = b.op("hip.mul", b.op("hip.matmul", x, constants.create(X.reshape(3, 2), "w")), scale)
        return y, y, b.op("hip.reduce_sum", y, b.integers([1]))

    return graph(body, "2x3xf32", "f32")


@pytest.mark.parametrize(
    "passes",
    [[HipFuseRocmlir()], [AssignPerfConfig()], [Fuse()], [Fuse(), AssignLayouts()]],
    ids=lambda passes: passes[-1].name,
)
def test_a_module_that_is_already_outlined(passes):
    module, inputs = half_outlined(), (X.reshape(2, 3), np.float32(3))
    for step in passes:
        step.run(module)
    y = inputs[0] @ X.reshape(3, 2) * 3
    outputs = simulated(checked(module, "gfx942"), *inputs)
    assert outputs[:2] == [y.tolist()] * 2 and np.array_equal(np.ravel(outputs[2]), y.sum(axis=1))


@pytest.mark.parametrize("step", [ConvertToRocdl(), CompileKernels()], ids=lambda step: step.name)
def test_a_module_that_is_already_lowered(step):
    step.run(module := parse(NEGATE, "text", mlir.new_context()))
    with pytest.raises(rocfuse.Error, match="has no kernel 'rocMlir0'"):
        rocfuse.compile(module)


def chain(length, size):
    def body(b, x):
        y = x
        for step in range(length):
            y = b.op(("hip.add", "hip.max", "hip.sub")[step % 3], y, x)
        return y

    return graph(body, f"{size}xi32")


@pytest.mark.slow
def test_a_chain_longer_than_python_s_stack():
    program = rocfuse.compile(chain(1200, 1))
    assert len(program.manifest.launches) == 1
    assert simulated(program, np.int32([5])) == [[5]]


def test_buffers_are_reused_and_reported():
    program = checked(chain(12, 1024), fusion="none")
    report = json.loads(json.dumps(program.report()))
    assert (report["arch"], report["workspace_bytes"]) == ("gfx942", 2 * 4096)
    assert (len(report["launches"]), len(report["kernels"])) == (12, 4)
    for launch in report["launches"]:
        assert len(launch["grid"]) == len(launch["block"]) == 3
        assert {report["buffers"][name]["bytes"] for name in launch["args"]} == {4096}
        assert launch["bytes_read"] + launch["bytes_written"] == 4096 * len(launch["args"])
        assert program.code_object(launch["kernel"]).startswith(b"\x7fELF")
    for kernel in report["kernels"].values():
        wanted = {"kind": "elementwise", "index_bits": 32, "lds_bytes": 0, "scratch_bytes": 0}
        assert kernel.items() >= wanted.items() and kernel["vgprs"] > 0
        assert len(kernel["ops"]) == 1 and kernel["perf_config"].startswith("elem:v1:")


def test_baked_weights_cannot_change_unnoticed(tmp_path):
    weights = {"w": X, "scale": np.array(2, np.float32), "shape": np.int64([2, 3])}
    nodes = [node("Add", "x w", "a"), node("Mul", "a scale", "b"), node("Reshape", "b shape")]
    rocfuse.compile(model_of(nodes, {"x": X}, initializers=weights)).save(tmp_path / "p", False)
    program = rocfuse.load(tmp_path / "p")
    for same in ({"w": X * 2}, weights | {"w": X * 2}):
        assert simulated(program.bind(same), X) == [(X * 6).reshape(2, 3).tolist()]
    with pytest.raises(rocfuse.Error, match="other values of 'scale' are compiled into"):
        program.bind(weights | {"scale": np.float32(3)})
    np.savez(tmp_path / "other.npz", **weights | {"shape": np.int64([3, 2])})
    with pytest.raises(rocfuse.Error, match="other values of 'shape' are compiled into"):
        rocfuse.load(tmp_path / "p", tmp_path / "other.npz")


@pytest.mark.parametrize("outlined", [False, True])
def test_a_named_scalar_is_bound_or_refused_but_never_ignored(outlined):
    module = graph(lambda b, x: b.op("hip.mul", x, constants.create(np.float32(2), "scale")), X)
    if outlined:
        HipFuseRocmlir().run(module)
    program = rocfuse.compile(module)
    if "scale" in program.manifest.parameters:
        assert simulated(program.bind({"scale": np.float32(3)}), X) == [(X * 3).tolist()]
    else:
        with pytest.raises(rocfuse.Error, match="other values of 'scale'"):
            program.bind({"scale": np.float32(3)})


def test_two_weights_cannot_share_a_name():
    def body(b, x):
        y = b.op("hip.add", x, constants.create(X, "w"))
        return b.op("hip.mul", y, constants.create(X + 1, "w"))

    with pytest.raises(rocfuse.Error, match="weight 'w' has two different values"):
        rocfuse.compile(graph(body, X))


def test_a_dispatch_needs_its_kernel_even_if_its_result_is_unused():
    lines = [
        f"%{y} = hip.{op} ins(%x : {T}) outs(%e : {T}) : {T}"
        for y, op in [("y", "neg(%ctx)"), ("unused", "rocmlir(%ctx) @absent")]
    ]
    with pytest.raises(rocfuse.Error, match="4:11: error: the module has no kernel 'absent'"):
        rocfuse.compile(text_of(*lines))
