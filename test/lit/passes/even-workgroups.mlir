// RUN: rocfuse-opt %s --arch gfx1151 --fuse --assign-perf-config | FileCheck %s --check-prefix=USUAL
// RUN: rocfuse-opt %s --arch gfx1151 --fuse --assign-perf-config --even-workgroups | FileCheck %s

// The sum keeps its chunks of 2048 elements, and with them its bits.
// USUAL: reduce:v1:lanes=512,vector=4,numWaves=16
// CHECK: reduce:v1:lanes=256,vector=8,numWaves=8

func.func @main_graph(%ctx: !hip.context, %x: tensor<3x2048xf32>) -> tensor<3xf32> {
  %axes = hip.constant {value = dense<1> : tensor<1xi64>} : tensor<1xi64>
  %out = tensor.empty() : tensor<3xf32>
  %y = hip.reduce_sum(%ctx) ins(%x, %axes : tensor<3x2048xf32>, tensor<1xi64>)
      outs(%out : tensor<3xf32>) {keepdims = 0} : tensor<3xf32>
  return %y : tensor<3xf32>
}
