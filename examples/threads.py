"""Compile for several GPUs at once. Each thread has its own idea of what `acme.gate` computes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import rocfuse
from rocfuse.embedding import Pointwise

SOURCE = """
func.func @gate(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "acme.gate"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
"""
FORMULAS = {"gfx942": "max(x, 0)", "gfx1151": "min(x, 0)", "gfx1201": "abs(x)"}


def build(arch: str) -> rocfuse.Program:
    return rocfuse.compile(SOURCE, arch=arch, ops=[Pointwise("acme.gate", "x", FORMULAS[arch])])


with ThreadPoolExecutor() as threads:
    programs = list(threads.map(build, FORMULAS))

x = np.array([-2, -1, 1, 2], np.float32)
for (arch, formula), program in zip(FORMULAS.items(), programs):
    print(f"{arch}: {formula} is {program.run([x], device='sim')[0].tolist()}")
