"""A weight is stored once for each layout that is wanted, however many ops read it."""

import numpy as np
import pytest
from support.onnx_models import constant, model_of, node, on_onnxruntime

import rocfuse

W = np.random.default_rng(0).normal(0, 0.2, (32, 32)).astype(np.float32)


def layers(first, second):
    return [
        node("MatMul", f"x {first}", "m"),
        node("Tanh", "m", "t"),
        node("MatMul", f"t {second}"),
    ]


TIED = [node("Gather", "w x", "e"), node("Transpose", "w", "t"), node("MatMul", "e t")]


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        (layers("w", "w"), W[:16]),
        ([constant("a", W), constant("b", W), *layers("a", "b")], W[:16]),
        (TIED, np.arange(16)),
    ],
    ids=["parameter", "constant", "tied"],
)
def test_a_shared_weight_is_stored_once(nodes, x):
    model = model_of(nodes, {"x": x}, initializers={"w": W})
    program = rocfuse.compile(model, arch="gfx1201")
    buffers = program.report()["buffers"].values()
    assert sum(buffer["bytes"] for buffer in buffers if buffer["role"] == "weight") == W.nbytes
    [expected] = on_onnxruntime(model, {"x": x})
    np.testing.assert_allclose(program.run([x], device="sim")[0], expected, atol=1e-5)
