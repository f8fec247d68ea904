// RUN: rocfuse-opt %s --split-input-file --split-rows \
// RUN:   | grep -v -e tensor.empty -e hip.constant | FileCheck %s

// The partial sums are f32.
// CHECK-LABEL: func.func @main_graph
// CHECK: hip.cast(
// CHECK: hip.reduce_sum({{.*}} : tensor<16x4096xf32>, {{.*}}tensor<16x1xf32>
// CHECK-NEXT: hip.reduce_sum(
// CHECK-NEXT: hip.div(
// CHECK-NEXT: hip.cast(
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x65536xf16>) -> tensor<1x1xf16> {
  %0 = hip.constant {value = dense<1> : tensor<1xi64>} : tensor<1xi64>
  %1 = tensor.empty() : tensor<1x1xf16>
  %2 = hip.reduce_mean(%ctx) ins(%x, %0 : tensor<1x65536xf16>, tensor<1xi64>) outs(%1 : tensor<1x1xf16>) : tensor<1x1xf16>
  return %2 : tensor<1x1xf16>
}

// -----

// A prime length is padded with the identity.
// CHECK-LABEL: func.func @main_graph
// CHECK: hip.pad({{.*}}tensor<2x40032xf32>
// CHECK: hip.reduce_max({{.*}} : tensor<2x9x4448xf32>,
// CHECK: hip.reduce_max(
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x40009xf32>) -> tensor<2x1xf32> {
  %0 = hip.constant {value = dense<1> : tensor<1xi64>} : tensor<1xi64>
  %1 = tensor.empty() : tensor<2x1xf32>
  %2 = hip.reduce_max(%ctx) ins(%x, %0 : tensor<2x40009xf32>, tensor<1xi64>) outs(%1 : tensor<2x1xf32>) : tensor<2x1xf32>
  return %2 : tensor<2x1xf32>
}

// -----

// Columns.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: tensor.expand_shape
// CHECK-NEXT: hip.reduce_sum({{.*}} : tensor<32x128x260xf32>,
// CHECK-NEXT: hip.reduce_sum({{.*}} : tensor<32x1x260xf32>,
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4096x260xf32>) -> tensor<1x260xf32> {
  %0 = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %1 = tensor.empty() : tensor<1x260xf32>
  %2 = hip.reduce_sum(%ctx) ins(%x, %0 : tensor<4096x260xf32>, tensor<1xi64>) outs(%1 : tensor<1x260xf32>) : tensor<1x260xf32>
  return %2 : tensor<1x260xf32>
}

// -----

// Softmax becomes two reductions of two stages each.
// CHECK-LABEL: func.func @main_graph
// CHECK-COUNT-2: hip.reduce_max(
// CHECK: hip.exp(
// CHECK-COUNT-2: hip.reduce_sum(
// CHECK: hip.mul(
func.func @main_graph(%ctx: !hip.context, %x: tensor<65536xf32>) -> tensor<65536xf32> {
  %0 = tensor.empty() : tensor<65536xf32>
  %1 = hip.miopen.softmax(%ctx) ins(%x : tensor<65536xf32>) outs(%0 : tensor<65536xf32>) -> tensor<65536xf32>
  return %1 : tensor<65536xf32>
}

// -----

// Short rows stay.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.miopen.softmax(
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4096xf32>) -> tensor<2x4096xf32> {
  %0 = tensor.empty() : tensor<2x4096xf32>
  %1 = hip.miopen.softmax(%ctx) ins(%x : tensor<2x4096xf32>) outs(%0 : tensor<2x4096xf32>) -> tensor<2x4096xf32>
  return %1 : tensor<2x4096xf32>
}
