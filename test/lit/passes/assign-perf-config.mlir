// RUN: rocfuse-opt %s --hip-fuse-rocmlir --assign-perf-config | FileCheck %s -DARCH=gfx1151
// RUN: rocfuse-opt %s --assign-perf-config --assign-perf-config=arch=gfx942 \
// RUN:   | FileCheck %s -DARCH=gfx942
// RUN: rocfuse-opt %s --arch gfx942 --fuse --assign-perf-config | FileCheck %s --check-prefix=TUNED

// After hip-ep's pass, which also runs if nothing has fused the module, an elementwise kernel has
// hip-ep's fixed config. After --fuse, the tile suits the shape and the target.

// CHECK-DAG: (%arg0: tensor<4096x4096xf16>) {{.*}}perf_config = "elem:v1:256,1,4,1,0", rock.arch = "[[ARCH]]"
// CHECK-DAG: (%arg0: tensor<64x64xf16>) {{.*}}perf_config = "gemm:mPerBlock={{.*}}", rock.arch = "[[ARCH]]"
// TUNED-DAG: (%arg0: tensor<4096x4096xf16>) {{.*}}perf_config = "elem:v1:2048,1,4,1,0"

// A config on an op is kept, as its kernel's.
// CHECK-DAG: (%arg0: tensor<32x32xf16>) {{.*}}perf_config = "gemm:mPerBlock=16,numWaves=2"
// TUNED-DAG: (%arg0: tensor<32x32xf16>) {{.*}}perf_config = "gemm:mPerBlock=16,numWaves=2"
func.func @main_graph(%ctx: !hip.context, %x: tensor<4096x4096xf16>, %y: tensor<64x64xf16>,
    %z: tensor<32x32xf16>) -> (tensor<4096x4096xf16>, tensor<64x64xf16>, tensor<32x32xf16>) {
  %a_out = tensor.empty() : tensor<4096x4096xf16>
  %a = hip.abs(%ctx) ins(%x : tensor<4096x4096xf16>)
      outs(%a_out : tensor<4096x4096xf16>) : tensor<4096x4096xf16>
  %b_out = tensor.empty() : tensor<64x64xf16>
  %b = hip.matmul(%ctx) ins(%y, %y : tensor<64x64xf16>, tensor<64x64xf16>)
      outs(%b_out : tensor<64x64xf16>) : tensor<64x64xf16>
  %c_out = tensor.empty() : tensor<32x32xf16>
  %c = hip.matmul(%ctx) ins(%z, %z : tensor<32x32xf16>, tensor<32x32xf16>)
      outs(%c_out : tensor<32x32xf16>) {perf_config = "gemm:mPerBlock=16,numWaves=2"}
      : tensor<32x32xf16>
  return %a, %b, %c : tensor<4096x4096xf16>, tensor<64x64xf16>, tensor<32x32xf16>
}
