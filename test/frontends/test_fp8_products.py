"""Products of 8-bit floats, as ONNX and PyTorch spell them."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_models import model_of, node

import rocfuse
from rocfuse.types.datatypes import DType

E4M3, E5M2, E4M3UZ = DType.F8E4M3FN, DType.F8E5M2, DType.F8E4M3FNUZ
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def quantized_model(product, x, left, right, shape, axis, zero=0):
    """The operands fill their types' ranges, so that the raw sums are far beyond f16."""
    stored = {
        "sx": np.float32(2**-6),
        "zx": np.array(zero, left.numpy),
        "w": (normal(*shape) * 50).astype(right.numpy),
        "sw": np.abs(normal(shape[axis])) / 500,
    }
    nodes = [
        node("QuantizeLinear", "x sx zx", "q"),
        node("DequantizeLinear", "q sx zx", "a"),
        node("DequantizeLinear", "w sw", "b", axis=axis),
        product,
    ]
    return model_of(nodes, {"x": x}, initializers=stored)


PRODUCTS = {
    "matmul": (node("MatMul", "a b"), (2, 40, 96), E4M3, E4M3, (96, 64), 1),
    "one row": (node("MatMul", "a b"), (1, 256), E4M3UZ, E4M3UZ, (256, 48), 1),
    "gemm": (node("Gemm", "a b", transB=1, alpha=0.5), (33, 70), E5M2, E4M3, (50, 70), 0),
    "conv": (node("Conv", "a b", pads=[1] * 4), (1, 16, 9, 9), E4M3, E4M3, (32, 16, 3, 3), 0),
    "up": (node("ConvTranspose", "a b", strides=[2, 2]), (1, 8, 5, 5), E4M3, E5M2, (8, 4, 3, 3), 1),
}


@pytest.mark.parametrize(
    ("name", "arch", "dtype"),
    [
        ("matmul", "gfx942", None),
        ("matmul", "gfx1151", "f16"),
        ("one row", "gfx1201", None),
        ("gemm", "gfx90a", None),
        ("conv", "gfx950", None),
        ("up", "gfx1030", None),
    ],
)
def test_a_qdq_product_multiplies_the_bytes(name, arch, dtype):
    product, shape, *operands = PRODUCTS[name]
    x = normal(*shape) * 3
    model = quantized_model(product, x, *operands)
    program = rocfuse.compile(model, arch=arch, dtype=dtype)
    [expected] = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_allclose(program.run([x], device="sim")[0], expected, rtol=1e-5, atol=2e-5)
    weights = [x for x in program.report()["buffers"].values() if x["role"] == "weight"]
    assert max(weights, key=lambda x: x["bytes"])["dtype"] == str(operands[1])
    assert "rocfuse.quantized_" in str(program.report())


def test_a_zero_point_is_heeded():
    x = normal(8, 32)
    model = quantized_model(node("MatMul", "a b"), x, E4M3, E4M3, (32, 16), 1, zero=4)
    evaluator = ReferenceEvaluator(model)
    w, sw = (evaluator.rt_inits_[name].astype(np.float32) for name in ("w", "sw"))
    a = ((x * 64 + 4).astype(E4M3.numpy).astype(np.float32) - 4) / 64
    [y] = rocfuse.compile(model, arch="gfx942").run([x], device="sim")
    np.testing.assert_allclose(y, a @ (w * sw), rtol=1e-5, atol=2e-5)
