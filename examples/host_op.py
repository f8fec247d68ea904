"""Teach rocfuse a host's own pointwise op with one row, and fuse it into a matrix product."""

import numpy as np

import rocfuse
from rocfuse.embedding import Pointwise

SNAKE = Pointwise("acme.snake", "x", "x + sin(alpha * x) ** 2 / alpha", {"alpha": 1.0})

SOURCE = """
func.func @layer(%ctx: !hip.context, %x: tensor<16x32xf32>, %w: tensor<32x32xf32>)
    -> tensor<16x32xf32> {
  %out = tensor.empty() : tensor<16x32xf32>
  %product = hip.matmul(%ctx) ins(%x, %w : tensor<16x32xf32>, tensor<32x32xf32>)
      outs(%out : tensor<16x32xf32>) : tensor<16x32xf32>
  %y = "acme.snake"(%product) {alpha = 0.5 : f32} : (tensor<16x32xf32>) -> tensor<16x32xf32>
  return %y : tensor<16x32xf32>
}
"""

# In a PassManager, `ConvertPointwise([SNAKE])` before `Fuse` does the same.
program = rocfuse.compile(SOURCE, arch="gfx942", ops=[SNAKE])
for name, kernel in program.report()["kernels"].items():
    print(f"{name}: {', '.join(kernel['ops'])}")

random = np.random.default_rng(0)
x, w = random.standard_normal((16, 32), np.float32), random.standard_normal((32, 32), np.float32)
[y] = program.run([x, w], device="sim")
np.testing.assert_allclose(y, x @ w + np.sin(0.5 * (x @ w)) ** 2 / 0.5, atol=1e-4)
print("The result matches NumPy.")
