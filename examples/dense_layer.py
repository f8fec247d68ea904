"""Compile an ONNX dense layer for an MI300X, run it on the simulator, and compare with NumPy."""

import numpy as np
import onnx

import rocfuse

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    dense (float[batch, 64] x, float[64, 32] w, float[32] b) => (float[batch, 32] y) {
        product = MatMul(x, w)
        biased = Add(product, b)
        y = Relu(biased)
    }
""")
program = rocfuse.compile(model, arch="gfx942", shapes={"x": (8, 64)})
for name, kernel in program.report()["kernels"].items():
    print(f"{name}: {', '.join(kernel['ops'])} in {kernel['vgprs']} registers")

random = np.random.default_rng(0)
x, w, b = (random.standard_normal(shape, np.float32) for shape in ((8, 64), (64, 32), (32,)))
[y] = program.run({"x": x, "w": w, "b": b}, device="sim")  # device="hip" on the GPU itself
np.testing.assert_allclose(y, np.maximum(x @ w + b, 0), atol=1e-4)
print("The result matches NumPy.")
