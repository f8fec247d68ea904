// RUN: rocfuse-opt %s --split-input-file --fuse --assign-layouts \
// RUN:   | rocfuse-opt --split-input-file --assign-layouts | FileCheck %s
// RUN: rocfuse-opt %s --split-input-file --hip-fuse-rocmlir --assign-layouts \
// RUN:   | FileCheck %s --check-prefix=HIP-EP

// hip-ep's buffers stay as they are.
// HIP-EP-NOT: hip.transpose

// The tensor between two convolutions is channels-last. The model's input and output are not.

// CHECK:      func.func @conv_0(%arg0: tensor<1x8x6x6xf16>, %arg1: tensor<4x3x3x8xf16>) -> tensor<1x4x4x4xf16>
// CHECK:        hip.transpose(%0) ins(%arg1 : {{.*}} {perm = [0, 3, 1, 2]} : tensor<4x8x3x3xf16>
// CHECK:        hip.conv{{.*}}rocfuse.channels_innermost = true
// CHECK:        hip.transpose{{.*}} {perm = [0, 2, 3, 1]}
// CHECK-NEXT:   return
// CHECK:      func.func @conv_1({{.*}}) -> tensor<1x5x4x4xf16>
// CHECK:        hip.transpose(%0) ins(%arg0 : {{.*}} {perm = [0, 3, 1, 2]}
// CHECK-NOT:    hip.transpose
// CHECK:      func.func @main_graph
// CHECK:        hip.transpose{{.*}} {perm = [0, 2, 3, 1], rocfuse.packed} : tensor<4x3x3x8xf16>
// CHECK-NOT:    hip.transpose
// CHECK:        return
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x8x6x6xf16>) -> tensor<1x5x4x4xf16> {
  %v = hip.constant {source_name = "v", value = dense<0.5> : tensor<4x8x3x3xf16>} : tensor<4x8x3x3xf16>
  %w = hip.constant {source_name = "w", value = dense<0.5> : tensor<5x4x1x1xf16>} : tensor<5x4x1x1xf16>
  %a_out = tensor.empty() : tensor<1x4x4x4xf16>
  %a = hip.conv(%ctx) ins(%x, %v : tensor<1x8x6x6xf16>, tensor<4x8x3x3xf16>)
      outs(%a_out : tensor<1x4x4x4xf16>)
      {dilations = [1, 1], group = 1, kernel_shape = [3, 3], pads = [0, 0, 0, 0], strides = [1, 1]}
      : tensor<1x4x4x4xf16>
  %b_out = tensor.empty() : tensor<1x5x4x4xf16>
  %b = hip.conv(%ctx) ins(%a, %w : tensor<1x4x4x4xf16>, tensor<5x4x1x1xf16>)
      outs(%b_out : tensor<1x5x4x4xf16>)
      {dilations = [1, 1], group = 1, kernel_shape = [1, 1], pads = [0, 0, 0, 0], strides = [1, 1]}
      : tensor<1x5x4x4xf16>
  return %b : tensor<1x5x4x4xf16>
}

// -----

// A product's weights are stored with K innermost.

// CHECK: func.func @matmul_0(%arg0: tensor<8x32xf16>, %arg1: tensor<16x32xf16>)
// CHECK:   hip.transpose(%0) ins(%arg1 : tensor<16x32xf16>)
// CHECK: func.func @main_graph
// CHECK:   hip.transpose{{.*}} {perm = [1, 0], rocfuse.packed} : tensor<16x32xf16>
// CHECK-NOT: hip.transpose
func.func @main_graph(%ctx: !hip.context, %x: tensor<8x32xf16>) -> tensor<8x16xf16> {
  %w = hip.constant {source_name = "w", value = dense<0.5> : tensor<32x16xf16>} : tensor<32x16xf16>
  %out = tensor.empty() : tensor<8x16xf16>
  %y = hip.matmul(%ctx) ins(%x, %w : tensor<8x32xf16>, tensor<32x16xf16>)
      outs(%out : tensor<8x16xf16>) : tensor<8x16xf16>
  return %y : tensor<8x16xf16>
}
