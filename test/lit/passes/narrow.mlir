// RUN: rocfuse-opt %s --split-input-file --narrow \
// RUN:   | grep -v -e tensor.empty -e hip.constant | FileCheck %s
// RUN: rocfuse-opt %s --split-input-file --narrow=dtype=bf16 | FileCheck %s --check-prefix=BF16

// BF16: hip.matmul({{.*}}tensor<2x2xbf16>

// A weight is cast after the arithmetic on it, and the result is f32 again.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: %[[W:.*]] = hip.mul({{.*}}tensor<2x2xf32>
// CHECK-NEXT: hip.cast({{.*}}) ins(%arg1 :
// CHECK-NEXT: hip.cast({{.*}}) ins(%[[W]] :
// CHECK-NEXT: hip.matmul({{.*}}tensor<2x2xf16>
// CHECK-NEXT: hip.cast(
// CHECK-NEXT: return %{{.*}} : tensor<2x2xf32>
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = hip.constant {source_name = "w1", value = dense<[[0.25, 1.0], [1.75, 0.75]]> : tensor<2x2xf32>} : tensor<2x2xf32>
  %1 = hip.constant {value = dense<3.0> : tensor<f32>} : tensor<f32>
  %2 = tensor.empty() : tensor<2x2xf32>
  %3 = hip.mul(%ctx) ins(%0, %1 : tensor<2x2xf32>, tensor<f32>) outs(%2 : tensor<2x2xf32>) -> tensor<2x2xf32>
  %4 = tensor.empty() : tensor<2x2xf32>
  %5 = hip.matmul(%ctx) ins(%x, %3 : tensor<2x2xf32>, tensor<2x2xf32>) outs(%4 : tensor<2x2xf32>) : tensor<2x2xf32>
  return %5 : tensor<2x2xf32>
}

// -----

// A mask stays in f32 up to the softmax.
// CHECK-LABEL: func.func @main_graph
// CHECK: hip.matmul({{.*}}tensor<4x4xf16>
// CHECK: hip.mul({{.*}}tensor<4xf32>
// CHECK: hip.add({{.*}}tensor<4x4xf32>
// CHECK: hip.miopen.softmax({{.*}}tensor<4x4xf32>
// CHECK: hip.matmul({{.*}}tensor<4x4xf16>
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x4xf32>, %y: tensor<4xi1>) -> tensor<4x4xf32> {
  %0 = tensor.empty() : tensor<4x4xf32>
  %1 = hip.matmul(%ctx) ins(%x, %x : tensor<4x4xf32>, tensor<4x4xf32>) outs(%0 : tensor<4x4xf32>) : tensor<4x4xf32>
  %2 = tensor.empty() : tensor<4xf32>
  %3 = hip.cast(%ctx) ins(%y : tensor<4xi1>) outs(%2 : tensor<4xf32>) {to = 1 : i64} : tensor<4xf32>
  %4 = hip.constant {value = dense<1.0> : tensor<f32>} : tensor<f32>
  %5 = tensor.empty() : tensor<4xf32>
  %6 = hip.sub(%ctx) ins(%4, %3 : tensor<f32>, tensor<4xf32>) outs(%5 : tensor<4xf32>) : tensor<4xf32>
  %7 = hip.constant {value = dense<-3.4e+38> : tensor<f32>} : tensor<f32>
  %8 = tensor.empty() : tensor<4xf32>
  %9 = hip.mul(%ctx) ins(%6, %7 : tensor<4xf32>, tensor<f32>) outs(%8 : tensor<4xf32>) -> tensor<4xf32>
  %10 = tensor.empty() : tensor<4x4xf32>
  %11 = hip.add(%ctx) ins(%1, %9 : tensor<4x4xf32>, tensor<4xf32>) outs(%10 : tensor<4x4xf32>) -> tensor<4x4xf32>
  %12 = tensor.empty() : tensor<4x4xf32>
  %13 = hip.miopen.softmax(%ctx) ins(%11 : tensor<4x4xf32>) outs(%12 : tensor<4x4xf32>) -> tensor<4x4xf32>
  %14 = tensor.empty() : tensor<4x4xf32>
  %15 = hip.matmul(%ctx) ins(%13, %x : tensor<4x4xf32>, tensor<4x4xf32>) outs(%14 : tensor<4x4xf32>) : tensor<4x4xf32>
  return %15 : tensor<4x4xf32>
}

// -----

// So do a sum of squares and its epsilon.
// CHECK-LABEL: func.func @main_graph
// CHECK-NOT: f16
// CHECK: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = tensor.empty() : tensor<4xf32>
  %1 = hip.mul(%ctx) ins(%x, %x : tensor<4xf32>, tensor<4xf32>) outs(%0 : tensor<4xf32>) -> tensor<4xf32>
  %2 = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %3 = tensor.empty() : tensor<1xf32>
  %4 = hip.reduce_sum(%ctx) ins(%1, %2 : tensor<4xf32>, tensor<1xi64>) outs(%3 : tensor<1xf32>) : tensor<1xf32>
  %5 = hip.constant {value = dense<9.99999996E-13> : tensor<f32>} : tensor<f32>
  %6 = tensor.empty() : tensor<1xf32>
  %7 = hip.add(%ctx) ins(%4, %5 : tensor<1xf32>, tensor<f32>) outs(%6 : tensor<1xf32>) -> tensor<1xf32>
  %8 = tensor.empty() : tensor<1xf32>
  %9 = hip.sqrt(%ctx) ins(%7 : tensor<1xf32>) outs(%8 : tensor<1xf32>) : tensor<1xf32>
  %10 = tensor.empty() : tensor<4xf32>
  %11 = hip.div(%ctx) ins(%x, %9 : tensor<4xf32>, tensor<1xf32>) outs(%10 : tensor<4xf32>) : tensor<4xf32>
  return %11 : tensor<4xf32>
}

// -----

// f64 is left alone.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.tanh({{.*}}tensor<4xf64>
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf64>) -> tensor<4xf64> {
  %0 = tensor.empty() : tensor<4xf64>
  %1 = hip.tanh(%ctx) ins(%x : tensor<4xf64>) outs(%0 : tensor<4xf64>) : tensor<4xf64>
  return %1 : tensor<4xf64>
}
