"""Run rocfuse's passes in a host's own PassManager, between upstream passes."""

import warnings

from rocfuse.embedding import CompileKernels, Fuse, PassManager, ir

SOURCE = """
func.func @step(%x: tensor<256xf32>, %is_logged: i1) -> tensor<256xf32> {
  %a = tosa.exp %x : (tensor<256xf32>) -> tensor<256xf32> loc("model.py":10:5)
  %same = tosa.exp %x : (tensor<256xf32>) -> tensor<256xf32> loc("model.py":11:5)
  %b = tosa.add %a, %same : (tensor<256xf32>, tensor<256xf32>) -> tensor<256xf32>
  scf.if %is_logged {
    "acme.log"(%b) : (tensor<256xf32>) -> ()
  }
  %sum = "acme.all_reduce"(%b) : (tensor<256xf32>) -> tensor<256xf32>
  %y = tosa.tanh %sum : (tensor<256xf32>) -> tensor<256xf32> loc("model.py":15:5)
  return %y : tensor<256xf32>
}
"""

# The host runs its own ops, so it need not be told that they get no kernel.
warnings.filterwarnings("ignore", "pass 'fuse' leaves work undone")

with ir.Context() as context:
    context.allow_unregistered_dialects = True
    module = ir.Module.parse(SOURCE)

    manager = PassManager("builtin.module")
    manager.add("func.func(cse)")
    manager.add(Fuse(arch="gfx1151"))
    manager.add("symbol-dce")
    manager.add(CompileKernels())
    manager.add("canonicalize")
    manager.run(module.operation)

    [step] = module.body.operations
    for op in step.regions[0].blocks[0].operations:
        if op.operation.name == "rocfuse.dispatch":
            binary, grid = op.attributes["kernel_binary"].value_bytes, op.attributes["grid_size"]
            print(f"launch {op.attributes['kernel']}: {len(binary)} bytes, {grid.value} workgroups")
            print(f"  from {op.location}")
        elif op.operation.name.startswith(("acme.", "scf.")):
            print(f"the host's {op.operation.name}")
