// RUN: rocfuse-opt %s --hip-fuse-rocmlir --compile-kernels | rocfuse-opt --compile-kernels \
// RUN:   | FileCheck %s -DARCH=gfx1151 -DBLOCK=128
// RUN: rocfuse-opt %s --hip-fuse-rocmlir=arch=gfx1100 --convert-to-rocdl=arch=gfx942 \
// RUN:   | rocfuse-opt --compile-kernels | FileCheck %s -DARCH=gfx942 -DBLOCK=256

// The kernels are gone. Both were copies, so their dispatches share one symbol and one binary.

// CHECK:      module {
// CHECK-NEXT:   func.func @main_graph
// CHECK:          hip.rocmlir(%arg0) @[[KERNEL:rocMlir[01]]] ins(%arg1 :
// CHECK-SAME:         block_size = [[BLOCK]] : i64, grid_size = 2 : i64, kernel_binary = "\7FELF
// CHECK-SAME:         [[KERNEL]].kd
// CHECK-SAME:         amdgcn-amd-amdhsa-{{[a-z]*}}-[[ARCH]]
// CHECK:          hip.rocmlir(%arg0) @[[KERNEL]]
// CHECK-SAME:         block_size = [[BLOCK]] : i64, grid_size = 2 : i64, kernel_binary = "\7FELF
// CHECK-NEXT:     return
// CHECK-NEXT:   }
// CHECK-NEXT: }
func.func @main_graph(%ctx: !hip.context, %x: tensor<300xf32>) -> tensor<300xf32> {
  %a_out = tensor.empty() : tensor<300xf32>
  %a = hip.max(%ctx) ins(%x, %x : tensor<300xf32>, tensor<300xf32>)
      outs(%a_out : tensor<300xf32>) : tensor<300xf32>
  %b_out = tensor.empty() : tensor<300xf32>
  %b = hip.max(%ctx) ins(%a, %a : tensor<300xf32>, tensor<300xf32>)
      outs(%b_out : tensor<300xf32>) : tensor<300xf32>
  return %b : tensor<300xf32>
}
