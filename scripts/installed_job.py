"""What `try-install` asks of the Python interface: an ONNX layer, compiled, saved and run."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import rocfuse
import rocfuse.onnxruntime

assert Path(rocfuse.__file__).is_relative_to(sys.prefix), "this is not the installed rocfuse"

generator = np.random.default_rng(0)
x, w = (generator.standard_normal(shape, np.float32) for shape in ((8, 64), (64, 32)))
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    layer (float[8, 64] x) => (float[8, 32] y) {
        product = MatMul(x, w)
        y = Tanh(product)
    }
""")
model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
onnx.save(model, "my layer.onnx", save_as_external_data=True, location="my weights.bin")

rocfuse.compile("my layer.onnx", arch="gfx1151").save("layer.rocfuse")
program = rocfuse.load("layer.rocfuse")
[launch] = program.report()["launches"]
assert program.code_object(launch["kernel"]).startswith(b"\x7fELF")
np.testing.assert_allclose(program.run([x], device="sim")[0], np.tanh(x @ w), atol=1e-4)

y = np.empty((8, 32), np.float32)
program.bind_tensors([x], [y], "sim").launch()
session = rocfuse.onnxruntime.InferenceSession("my layer.onnx", arch="gfx1151", device="sim")
np.testing.assert_array_equal(session.run(None, {"x": x})[0], y)
print("An ONNX layer is one kernel, and matches NumPy.")
