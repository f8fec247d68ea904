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
from support.onnx_models import model_of, node, normal, on_onnxruntime

import rocfuse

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


@pytest.mark.parametrize(("form", "dtype"), [("qdq", "f16"), ("qoperator", None)])
def test_weights_and_the_tensors_between_kernels_stay_bytes(form, dtype, tmp_path):
    inputs = {"x": normal(2, 8, 8, 8)}
    path = quantized(residual_network(), form, inputs, tmp_path)
    program = rocfuse.compile(path, arch="gfx942", dtype=dtype)
    [actual], [expected] = program.run(inputs, device="sim"), on_onnxruntime(path, inputs)
    assert np.abs(actual - expected).max() <= 1.1 * last_step(path)
    assert_stays_narrow(program, path, launches=4)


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
    print(steps.max(), steps.mean())
    assert steps.max() <= 4 and steps.mean() < 1
