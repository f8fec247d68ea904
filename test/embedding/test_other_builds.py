"""Modules from another build of MLIR: the one in the iree-base-compiler wheel."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np

import rocfuse

# The two builds cannot be loaded into one process.
EXPORT = '''
import io, pickle, sys
from iree.compiler import ir

module = ir.Module.parse("""
  func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
    %y = "tosa.clamp"(%x) <{min_val = 0.0 : f32, max_val = 1.0 : f32}>
        : (tensor<3xf32>) -> tensor<3xf32>
    return %y : tensor<3xf32>
  }""", ir.Context())
bytecode = io.BytesIO()
module.operation.write_bytecode(bytecode)
text = module.operation.get_asm(print_generic_op_form=True)
pickle.dump((bytecode.getvalue(), text), sys.stdout.buffer)
'''


def test_compile_takes_a_module_whatever_its_bytecode():
    exported = subprocess.run([sys.executable, "-c", EXPORT], stdout=subprocess.PIPE, check=True)
    bytecode, text = pickle.loads(exported.stdout)
    operation = SimpleNamespace(
        write_bytecode=lambda stream: stream.write(bytecode), get_asm=lambda **_: text
    )
    program = rocfuse.compile(SimpleNamespace(operation=operation))
    [y] = program.run([np.array([-1, 0.5, 2], np.float32)], device="sim")
    assert y.tolist() == [0, 0.5, 1]
