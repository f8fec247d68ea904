// RUN: rocfuse-opt %s --convert-to-rocdl | rocfuse-opt --convert-to-rocdl --assign-perf-config \
// RUN:   | FileCheck %s -DARCH=gfx1100 -DWAVE=32 -DBLOCK=128
// RUN: rocfuse-opt %s --arch gfx942 --convert-to-rocdl | FileCheck %s -DARCH=gfx942 -DWAVE=64 -DBLOCK=256
// RUN: rocfuse-opt %s --convert-to-gpu | rocfuse-opt --convert-to-rocdl \
// RUN:   | FileCheck %s -DARCH=gfx1100 -DWAVE=32 -DBLOCK=128
// RUN: not rocfuse-opt %s --convert-to-rocdl --convert-to-rocdl=arch=gfx90a 2>&1 \
// RUN:   | FileCheck %s --check-prefix=LATE

// Kernels written by hand. hip-ep's config is 4 waves for each 256 elements.

// CHECK:      gpu.module @usual [#rocdl.target<O = 3, chip = "[[ARCH]]"
// CHECK-SAME:     perf_config = "elem:v1:256,1,4,1,0", rock.arch = "[[ARCH]]"
// CHECK-NEXT:   llvm.func @usual(%arg0: !llvm.ptr<1> {llvm.noalias}, %arg1: !llvm.ptr<1> {llvm.noalias})
// CHECK-SAME:       rocdl.kernel, rocdl.reqd_work_group_size = array<i32: [[BLOCK]], 1, 1>
// CHECK-NOT:      {{hip\.|memref|arith\.|scf\.|unrealized}}
// CHECK:          llvm.intr.fabs
// CHECK-NOT:      {{hip\.|memref|arith\.|scf\.|unrealized}}
// LATE: convert-to-rocdl.mlir:{{[0-9]+}}:1: error: the kernel is already lowered for gfx1100, not gfx90a
func.func @usual(%x: tensor<300xf32>) -> tensor<300xf32>
    attributes {rock.kernel, rock.arch = "gfx1100"} {
  %ctx = ub.poison : !hip.context
  %out = tensor.empty() : tensor<300xf32>
  %y = hip.abs(%ctx) ins(%x : tensor<300xf32>) outs(%out : tensor<300xf32>) : tensor<300xf32>
  return %y : tensor<300xf32>
}

// CHECK:      gpu.module @chosen
// CHECK-SAME:     perf_config = "elem:v1:64,1,1,1,2"
// CHECK-NEXT:   llvm.func @chosen
// CHECK-SAME:       rocdl.waves_per_eu = 2
func.func @chosen(%x: tensor<300xf32>) -> tensor<300xf32>
    attributes {rock.kernel, rock.arch = "gfx1100", perf_config = "elem:v1:64,1,1,1,2"} {
  return %x : tensor<300xf32>
}

// CHECK: func.func @main_graph
// CHECK:   hip.rocmlir(%arg0) @usual {{.*}} {block_size = [[BLOCK]] : i64, grid_size = 2 : i64}
// CHECK:   hip.rocmlir(%arg0) @chosen {{.*}} {block_size = [[WAVE]] : i64, grid_size = 5 : i64}
func.func @main_graph(%ctx: !hip.context, %x: tensor<300xf32>) -> tensor<300xf32> {
  %a_out = tensor.empty() : tensor<300xf32>
  %a = hip.rocmlir(%ctx) @usual ins(%x : tensor<300xf32>)
      outs(%a_out : tensor<300xf32>) : tensor<300xf32>
  %b_out = tensor.empty() : tensor<300xf32>
  %b = hip.rocmlir(%ctx) @chosen ins(%a : tensor<300xf32>)
      outs(%b_out : tensor<300xf32>) : tensor<300xf32>
  return %b : tensor<300xf32>
}
