// RUN: rocfuse-opt %s --split-input-file --merge-siblings \
// RUN:   | grep -v -e tensor.empty -e hip.constant | FileCheck %s

// Two projections and their biases.
// CHECK-LABEL: func.func @main_graph
// CHECK: %[[W:.*]] = tensor.concat dim(1)
// CHECK: %[[P:.*]] = hip.matmul({{.*}}) ins(%arg1, %[[W]] :
// CHECK: %[[B:.*]] = tensor.concat dim(0)
// CHECK: %[[S:.*]] = hip.add({{.*}}) ins(%[[P]], %[[B]] :
// CHECK: %[[Q:.*]] = hip.slice({{.*}}) ins(%[[S]],
// CHECK: %[[K:.*]] = hip.slice({{.*}}) ins(%[[S]],
// CHECK-NEXT: hip.matmul({{.*}}) ins(%[[Q]], %[[K]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<3x2xf32>) -> tensor<3x3xf32> {
  %0 = hip.constant {source_name = "w1", value = dense<[[0.25, 1.0], [1.75, 0.75]]> : tensor<2x2xf32>} : tensor<2x2xf32>
  %1 = tensor.empty() : tensor<3x2xf32>
  %2 = hip.matmul(%ctx) ins(%x, %0 : tensor<3x2xf32>, tensor<2x2xf32>) outs(%1 : tensor<3x2xf32>) : tensor<3x2xf32>
  %3 = hip.constant {source_name = "w2", value = dense<[0.25, 1.25]> : tensor<2xf32>} : tensor<2xf32>
  %4 = tensor.empty() : tensor<3x2xf32>
  %5 = hip.add(%ctx) ins(%2, %3 : tensor<3x2xf32>, tensor<2xf32>) outs(%4 : tensor<3x2xf32>) -> tensor<3x2xf32>
  %6 = hip.constant {source_name = "w3", value = dense<[[0.25, 1.5], [1.0, 0.5]]> : tensor<2x2xf32>} : tensor<2x2xf32>
  %7 = tensor.empty() : tensor<3x2xf32>
  %8 = hip.matmul(%ctx) ins(%x, %6 : tensor<3x2xf32>, tensor<2x2xf32>) outs(%7 : tensor<3x2xf32>) : tensor<3x2xf32>
  %9 = hip.constant {source_name = "w4", value = dense<[0.25, 1.75]> : tensor<2xf32>} : tensor<2xf32>
  %10 = tensor.empty() : tensor<3x2xf32>
  %11 = hip.add(%ctx) ins(%8, %9 : tensor<3x2xf32>, tensor<2xf32>) outs(%10 : tensor<3x2xf32>) -> tensor<3x2xf32>
  %12 = tensor.empty() : tensor<3x3xf32>
  %13 = hip.matmul(%ctx) ins(%5, %11 : tensor<3x2xf32>, tensor<3x2xf32>) outs(%12 : tensor<3x3xf32>) {transB = 1 : i64} : tensor<3x3xf32>
  return %13 : tensor<3x3xf32>
}

// -----

// Slices that are returned are stored by the product's epilogue.
// CHECK-LABEL: func.func @main_graph
// CHECK: hip.matmul
// CHECK-NOT: hip.matmul
// CHECK-COUNT-2: hip.slice
// CHECK: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<3x2xf32>) -> (tensor<3x2xf32>, tensor<3x2xf32>) {
  %0 = hip.constant {source_name = "w1", value = dense<[[0.25, 1.0], [1.75, 0.75]]> : tensor<2x2xf32>} : tensor<2x2xf32>
  %1 = tensor.empty() : tensor<3x2xf32>
  %2 = hip.matmul(%ctx) ins(%x, %0 : tensor<3x2xf32>, tensor<2x2xf32>) outs(%1 : tensor<3x2xf32>) : tensor<3x2xf32>
  %3 = hip.constant {source_name = "w2", value = dense<[[0.25, 1.25], [0.5, 1.5]]> : tensor<2x2xf32>} : tensor<2x2xf32>
  %4 = tensor.empty() : tensor<3x2xf32>
  %5 = hip.matmul(%ctx) ins(%x, %3 : tensor<3x2xf32>, tensor<2x2xf32>) outs(%4 : tensor<3x2xf32>) : tensor<3x2xf32>
  return %2, %5 : tensor<3x2xf32>, tensor<3x2xf32>
}
