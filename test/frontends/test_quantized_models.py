"""Files that onnxruntime's own quantisers write, compiled and run on the simulator.

The large tests read float models from the folder that ROCFUSE_TEST_MODELS names.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from support.onnx_models import (
    function_of,
    imported,
    model_of,
    node,
    normal,
    on_onnxruntime,
    op_names,
)

import rocfuse
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.split_rows import SplitRows
from rocfuse.tools.main import main

STATIC = {
    "qdq": {"quant_format": QuantFormat.QDQ, "per_channel": True},
    "qdq_unsigned": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    "qoperator": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.left = [inputs]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantized(source, form, inputs, folder):
    """Weights get 7 bits, as onnxruntime's sums of 8 can saturate on some CPUs."""
    path = folder / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, reduce_range=True)
    else:
        options = {**STATIC[form], "reduce_range": form != "qdq_unsigned"}
        quantization.quantize_static(source, path, Samples(inputs), **options)
    return path


def last_step(path):
    graph = onnx.load(path).graph
    [last] = (x for x in graph.node if graph.output[0].name in x.output)
    return next(onnx.numpy_helper.to_array(x) for x in graph.initializer if x.name == last.input[1])


def bytes_of_weights(path):
    return sum(onnx.numpy_helper.to_array(x).nbytes for x in onnx.load(path).graph.initializer)


def assert_stays_narrow(program, path, launches, between=("i8", "ui8")):
    report = program.report()
    buffers = report["buffers"].values()
    assert len(report["launches"]) <= launches
    assert {x["dtype"] for x in buffers if x["role"] == "workspace"} <= set(between)
    assert sum(x["bytes"] for x in buffers if x["role"] == "weight") <= 1.1 * bytes_of_weights(path)


def small_network(nodes, shape, weights):
    stored = {
        name: normal(*dims) / np.float32(np.prod(dims) ** 0.25) for name, dims in weights.items()
    }
    model = model_of(nodes, {"x": shape}, initializers=stored)
    del model.opset_import[1:]
    return onnx.shape_inference.infer_shapes(model)


def residual_network():
    nodes = [
        node("Conv", "x w1 b1", "c1", pads=[1, 1, 1, 1]),
        node("Relu", "c1", "r1"),
        node("MaxPool", "r1", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p w2 b2", "c2", pads=[1, 1, 1, 1]),
        node("Add", "c2 p", "sum"),
        node("Relu", "sum", "r2"),
        node("Flatten", "r2", "flat"),
        node("Gemm", "flat w3 b3", transB=1),
    ]
    shapes = [(16, 8, 3, 3), (16,), (16, 16, 3, 3), (16,), (10, 256), (10,)]
    return small_network(
        nodes, [2, 8, 8, 8], dict(zip(["w1", "b1", "w2", "b2", "w3", "b3"], shapes))
    )


@pytest.mark.slow
@pytest.mark.parametrize(("form", "dtype"), [("qdq", "f16"), ("qoperator", None)])
def test_weights_and_the_tensors_between_kernels_stay_bytes(form, dtype, tmp_path):
    inputs = {"x": normal(2, 8, 8, 8)}
    path = quantized(residual_network(), form, inputs, tmp_path)
    program = rocfuse.compile(path, arch="gfx942", dtype=dtype)
    [actual], [expected] = program.run(inputs, device="sim"), on_onnxruntime(path, inputs)
    assert np.abs(actual - expected).max() <= 1.1 * last_step(path)
    assert_stays_narrow(program, path, launches=4)


@pytest.mark.large
@pytest.mark.parametrize("form", STATIC)
def test_check_accepts_a_quantised_model(form, tmp_path):
    path = quantized(residual_network(), form, {"x": normal(2, 8, 8, 8)}, tmp_path)
    assert main(["check", str(path), "--arch", "gfx1151"]) == 0


def projections(shape):
    """A norm, three products of it with a softmax between two, and a product after that."""
    nodes = [node("LayerNormalization", "x g", "n")]
    for name in "qkv":
        nodes += node("MatMul", f"n w{name}", f"p{name}"), node("Add", f"p{name} b{name}", name)
    nodes += [
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q kt", "scores"),
        node("Softmax", "scores", "p"),
        node("MatMul", "p v", "a"),
        node("MatMul", "a wo"),
    ]
    weights = {f"w{name}": (shape[-1], n) for name, n in zip("qkv", (16, 16, 64))}
    weights |= {"bq": (16,), "bk": (16,), "bv": (64,), "g": shape[-1:], "wo": (64, 8)}
    model = small_network(nodes, shape, weights)
    [wk] = (x for x in model.graph.initializer if x.name == "wk")
    wk.CopyFrom(onnx.numpy_helper.from_array(normal(16, shape[-1]).T / 50, "wk"))
    return model


def test_merging_and_splitting_change_no_bit(tmp_path):
    module, x = (
        imported(quantized(projections([2, 60, 320]), "dynamic", None, tmp_path)),
        normal(2, 60, 320),
    )
    Simplify().run(module)
    [before], names = evaluate(function_of(module), [x]), op_names(module)
    MergeSiblings().run(module)
    SplitRows().run(module)
    np.testing.assert_array_equal(evaluate(function_of(module), [x])[0], before)
    for name, counts in {"rocfuse.quantized_matmul": [4, 2], "hip.reduce_max": [2, 3]}.items():
        assert [names.count(name), op_names(module).count(name)] == counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "dtype", "runs"),
    [(103, "f16", [103]), pytest.param("tokens", None, [1, 21], marks=pytest.mark.large)],
)
def test_dynamic_quantisation_shares_the_kernels_around_it(length, dtype, runs, tmp_path):
    path = quantized(projections([1, length, 320]), "dynamic", None, tmp_path)
    program = rocfuse.compile(path, arch="gfx942", dtype=dtype)
    # The norm with its rows' extremes, quantising, the three products, attention, and two more.
    assert len(program.report()["launches"]) == 6
    for tokens in runs:
        inputs = {"x": normal(1, tokens, 320)}
        [actual], [expected] = program.run(inputs, device="sim"), on_onnxruntime(path, inputs)
        assert np.abs(actual - expected).max() <= 0.01 * np.abs(expected).max()


def real_model(name):
    if "ROCFUSE_TEST_MODELS" not in os.environ:
        pytest.skip("set ROCFUSE_TEST_MODELS to a folder made by benchmarks/export_models.py")
    return Path(os.environ["ROCFUSE_TEST_MODELS"]) / f"{name}.onnx"


@pytest.mark.large
@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_resnet18(form, tmp_path):
    """One step of difference in a tensor changes more in the next, so a few remain at the end."""
    inputs = {"input": normal(1, 3, 224, 224)}
    path = quantized(real_model("resnet18"), form, inputs, tmp_path)
    program = rocfuse.compile(path, arch="gfx1151")
    assert_stays_narrow(program, path, launches=25)
    [actual], [expected] = program.run(inputs, device="sim"), on_onnxruntime(path, inputs)
    steps = np.rint(np.abs(actual - expected) / last_step(path))
    assert steps.max() <= 4 and steps.mean() < 1


def quantizers_of(model):
    return [x for x in model.graph.node if x.op_type == "DynamicQuantizeLinear"]


def with_bytes_as_outputs(path):
    """Each quantiser's bytes, scale and zero point follow the model's own output."""
    model = onnx.load(path)
    names = (name for x in quantizers_of(model) for name in x.output)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def given_the_same_bytes(path, inputs, chosen):
    """onnxruntime's outputs for that model, if each quantiser is overruled by what was `chosen`."""
    model, feeds = onnx.load(path), dict(inputs)
    places = [(x.output, n) for x in quantizers_of(model) for n in range(3)]
    for (names, n), x in zip(places, chosen, strict=True):
        feeds[names[n]], dtype = x, onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(names[n], dtype, x.shape))
        names[n] += "/own"
        model.graph.output.append(onnx.ValueInfoProto(name=names[n]))
    return on_onnxruntime(model, feeds)


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.large
@pytest.mark.parametrize(
    ("pinned", "dtype", "launches", "tolerance", "each_step"),
    [(True, None, 73, 0.08, 1e-5), (False, "f16", 79, 0.2, 1e-3)],
)
def test_minilm(pinned, dtype, launches, tolerance, each_step, tmp_path):
    """A rounding that goes the other way turns many more, in each of the quantisers after it.

    So the close comparison is the one in which onnxruntime goes on from the same bytes.
    """
    ids = np.random.default_rng(0).integers(0, 30_000, (1, 128 if pinned else 24))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    path = quantized(real_model("minilm"), "dynamic", inputs, tmp_path)
    options = {"shapes": dict.fromkeys(inputs, ids.shape) if pinned else None, "dtype": dtype}
    program = rocfuse.compile(path, "gfx1151", **options)
    assert_stays_narrow(program, path, launches, between=("i8", "i32", "f16", "f32"))
    [actual], [expected] = program.run(inputs, device="sim"), on_onnxruntime(path, inputs)
    assert distance(actual, expected) <= tolerance

    laid_open = rocfuse.compile(with_bytes_as_outputs(path), "gfx1151", **options)
    same, *ours = laid_open.run(inputs, device="sim")
    np.testing.assert_array_equal(same, actual)
    expected, *theirs = given_the_same_bytes(path, inputs, ours)
    assert distance(actual, expected) <= each_step
    np.testing.assert_allclose(ours[1::3], theirs[1::3], rtol=each_step)
    for a, b in zip(ours[::3] + ours[2::3], theirs[::3] + theirs[2::3]):
        assert np.abs(a.astype(int) - b).max() <= 1
