"""A host with its own build of MLIR, here IREE's, hands its module to rocfuse and takes it back."""

import subprocess
import sys
from pathlib import Path

from iree.compiler import ir

ROCFUSE_OPT = Path(sys.executable).with_name("rocfuse-opt")

SOURCE = """
func.func @step(%x: tensor<256xf32>) -> tensor<256xf32> {
  %a = tosa.exp %x : (tensor<256xf32>) -> tensor<256xf32> loc("model.py":10:5)
  %b = tosa.tanh %a : (tensor<256xf32>) -> tensor<256xf32> loc("model.py":11:5)
  %y = util.optimization_barrier %b : tensor<256xf32>
  return %y : tensor<256xf32>
}
"""


def compiled(module: ir.Module, form: str) -> ir.Module:
    """Two builds may not agree on an op's own syntax, but all of them read the generic form."""
    text = module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    command = [
        ROCFUSE_OPT,
        "--arch=gfx942",
        "--fuse",
        "--compile-kernels",
        "--mlir-print-debuginfo",
    ]
    reply = subprocess.run(
        [*command, form], input=text.encode(), stdout=subprocess.PIPE, check=True
    )
    return ir.Module.parse(reply.stdout)


with ir.Context() as context:
    context.allow_unregistered_dialects = True
    for form in ("--mlir-print-op-generic", "--emit-bytecode"):
        module = compiled(ir.Module.parse(SOURCE), form)
        [step] = module.body.operations
        *_, launch, barrier, _ = step.regions[0].blocks[0].operations
        size = len(launch.attributes["kernel_binary"].value_bytes)
        print(f"{form}: {launch.attributes['kernel']} ({size} bytes) from {launch.location},")
        print(f"  then {barrier.operation.name}")
