// RUN: rocfuse-opt %s --split-input-file --pack-weights \
// RUN:   | grep -v -e tensor.empty -e hip.constant | FileCheck %s

// Ops on weights alone are packed, up to the first that the host cannot replay.
// CHECK-LABEL: func.func @main_graph
// CHECK: hip.transpose({{.*}}rocfuse.packed
// CHECK: hip.cast({{.*}}rocfuse.packed
// CHECK-NOT: rocfuse.packed
// CHECK: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<3x2xf16>) -> tensor<3x2xf16> {
  %0 = hip.constant {source_name = "w1", value = dense<[[0.25, 1.0], [1.75, 0.75]]> : tensor<2x2xf32>} : tensor<2x2xf32>
  %1 = tensor.empty() : tensor<2x2xf32>
  %2 = hip.transpose(%ctx) ins(%0 : tensor<2x2xf32>) outs(%1 : tensor<2x2xf32>) {perm = [1, 0]} : tensor<2x2xf32>
  %3 = tensor.empty() : tensor<2x2xf16>
  %4 = hip.cast(%ctx) ins(%2 : tensor<2x2xf32>) outs(%3 : tensor<2x2xf16>) {to = 10 : i64} : tensor<2x2xf16>
  %5 = tensor.empty() : tensor<2x2xf16>
  %6 = hip.tanh(%ctx) ins(%4 : tensor<2x2xf16>) outs(%5 : tensor<2x2xf16>) : tensor<2x2xf16>
  %7 = tensor.empty() : tensor<2x2xf16>
  %8 = hip.neg(%ctx) ins(%6 : tensor<2x2xf16>) outs(%7 : tensor<2x2xf16>) : tensor<2x2xf16>
  %9 = tensor.empty() : tensor<3x2xf16>
  %10 = hip.matmul(%ctx) ins(%x, %8 : tensor<3x2xf16>, tensor<2x2xf16>) outs(%9 : tensor<3x2xf16>) : tensor<3x2xf16>
  return %10 : tensor<3x2xf16>
}

// -----

// A broadcast would make a large buffer of a small one.
// CHECK-LABEL: func.func @main_graph
// CHECK-NOT: rocfuse.packed
// CHECK: return
func.func @main_graph(%ctx: !hip.context) -> tensor<4096x2xf32> {
  %0 = hip.constant {source_name = "w1", value = dense<[0.25, 1.0]> : tensor<2xf32>} : tensor<2xf32>
  %1 = hip.constant {value = dense<[4096, 2]> : tensor<2xi64>} : tensor<2xi64>
  %2 = tensor.empty() : tensor<4096x2xf32>
  %3 = hip.expand(%ctx) ins(%0, %1 : tensor<2xf32>, tensor<2xi64>) outs(%2 : tensor<4096x2xf32>) : tensor<4096x2xf32>
  return %3 : tensor<4096x2xf32>
}
