// RUN: rocfuse-opt %s --split-input-file --expand-attention --simplify \
// RUN:   | grep -v -e tensor.empty -e hip.constant | FileCheck %s
// RUN: rocfuse-opt %s --split-input-file --fuse | FileCheck %s --check-prefix=FUSE

// The scale, the transposition and the causal mask all become attributes.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: %[[Y:.*]] = rocfuse.attention({{.*}}) ins(%arg1, %arg2, %arg3 :
// CHECK-SAME: {adds_fill = true, causal = true, diagonal = 1 : i64, fill = -3.400000e+38 : f32, scale = 5.000000e-01 : f32}
// CHECK-NEXT: return %[[Y]]
// FUSE: hip.miopen.softmax
func.func @main_graph(%ctx: !hip.context, %q: tensor<1x2x2x4xf32>, %k: tensor<1x2x3x4xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x2x2x4xf32> {
  %two = hip.constant {value = dense<2.0> : tensor<f32>} : tensor<f32>
  %mask = hip.constant {value = dense<[[0.0, 0.0, -3.4e38], [0.0, 0.0, 0.0]]> : tensor<2x3xf32>} : tensor<2x3xf32>
  %0 = tensor.empty() : tensor<1x2x4x3xf32>
  %1 = hip.transpose(%ctx) ins(%k : tensor<1x2x3x4xf32>) outs(%0 : tensor<1x2x4x3xf32>) {perm = [0, 1, 3, 2]} : tensor<1x2x4x3xf32>
  %2 = tensor.empty() : tensor<1x2x2x3xf32>
  %3 = hip.matmul(%ctx) ins(%q, %1 : tensor<1x2x2x4xf32>, tensor<1x2x4x3xf32>) outs(%2 : tensor<1x2x2x3xf32>) : tensor<1x2x2x3xf32>
  %4 = hip.div(%ctx) ins(%3, %two : tensor<1x2x2x3xf32>, tensor<f32>) outs(%2 : tensor<1x2x2x3xf32>) : tensor<1x2x2x3xf32>
  %5 = hip.add(%ctx) ins(%4, %mask : tensor<1x2x2x3xf32>, tensor<2x3xf32>) outs(%2 : tensor<1x2x2x3xf32>) -> tensor<1x2x2x3xf32>
  %6 = hip.miopen.softmax(%ctx) ins(%5 : tensor<1x2x2x3xf32>) outs(%2 : tensor<1x2x2x3xf32>) -> tensor<1x2x2x3xf32>
  %7 = tensor.empty() : tensor<1x2x2x4xf32>
  %8 = hip.matmul(%ctx) ins(%6, %v : tensor<1x2x2x3xf32>, tensor<1x2x3x4xf32>) outs(%7 : tensor<1x2x2x4xf32>) : tensor<1x2x2x4xf32>
  return %8 : tensor<1x2x2x4xf32>
}

// -----

// With a literal length no mask is needed. The present keys are unused, and are not made.
// CHECK-LABEL: func.func @main_graph
// CHECK: rocfuse.attention({{.*}} : tensor<1x4x3x8xf16>, tensor<1x2x3x8xf16>, tensor<1x2x3x8xf16>)
// CHECK-SAME: {causal = true, scale = 0.353553385 : f32, zero_hidden_rows = true}
// FUSE-NOT: hip.gqa
// FUSE: rocfuse.attention
// FUSE-NOT: hip.gqa
func.func @main_graph(%ctx: !hip.context, %qkv: tensor<1x3x64xf16>) -> tensor<1x3x32xf16> {
  %last = arith.constant dense<2> : tensor<1xi32>
  %total = arith.constant dense<3> : tensor<i32>
  %0 = tensor.empty() : tensor<1x3x32xf16>
  %1 = tensor.empty() : tensor<1x2x3x8xf16>
  %2:3 = hip.gqa(%ctx) ins(%qkv, %last, %total : tensor<1x3x64xf16>, tensor<1xi32>, tensor<i32>) outs(%0, %1, %1 : tensor<1x3x32xf16>, tensor<1x2x3x8xf16>, tensor<1x2x3x8xf16>) {kv_num_heads = 2, num_heads = 4} : tensor<1x3x32xf16>, tensor<1x2x3x8xf16>, tensor<1x2x3x8xf16>
  return %2#0 : tensor<1x3x32xf16>
}

// -----

// The fourth input is an integer, so it is the padding mask and not the bias.
// CHECK-LABEL: func.func @main_graph
// CHECK: %[[MASK:.*]] = hip.where(
// CHECK: rocfuse.attention({{.*}}, %[[MASK]] :
// FUSE: rocfuse.attention
// FUSE-NOT: hip.multi_head_attention
func.func @main_graph(%ctx: !hip.context, %q: tensor<2x3x16xf32>, %kv: tensor<2x5x16xf32>, %kept: tensor<2x5xi32>) -> tensor<2x3x16xf32> {
  %0 = tensor.empty() : tensor<2x3x16xf32>
  %1 = hip.multi_head_attention(%ctx) ins(%q, %kv, %kv, %kept : tensor<2x3x16xf32>, tensor<2x5x16xf32>, tensor<2x5x16xf32>, tensor<2x5xi32>) outs(%0 : tensor<2x3x16xf32>) {num_heads = 2} : tensor<2x3x16xf32>
  return %1 : tensor<2x3x16xf32>
}

// -----

// An op with another option stays, as any op that cannot be compiled does.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.gqa(
// FUSE: hip.gqa(
func.func @main_graph(%ctx: !hip.context, %qkv: tensor<1x3x64xf16>, %last: tensor<1xi32>, %total: tensor<i32>) -> tensor<1x3x32xf16> {
  %0 = tensor.empty() : tensor<1x3x32xf16>
  %1 = tensor.empty() : tensor<1x2x3x8xf16>
  %2:3 = hip.gqa(%ctx) ins(%qkv, %last, %total : tensor<1x3x64xf16>, tensor<1xi32>, tensor<i32>) outs(%0, %1, %1 : tensor<1x3x32xf16>, tensor<1x2x3x8xf16>, tensor<1x2x3x8xf16>) {kv_num_heads = 2, num_heads = 4, k_quant_type = "PER_TENSOR"} : tensor<1x3x32xf16>, tensor<1x2x3x8xf16>, tensor<1x2x3x8xf16>
  return %2#0 : tensor<1x3x32xf16>
}
