// RUN: rocfuse-opt %s --split-input-file --simplify \
// RUN:   | grep -v -e tensor.empty -e hip.constant | FileCheck %s
// RUN: rocfuse-opt %s --split-input-file --simplify=reassociate=false | FileCheck %s --check-prefix=OFF

// OFF: hip.batch_norm
// OFF-NOT: {{layer_norm|rms_norm|group_norm|softmax|gelu}}

// A batch norm becomes the convolution's bias and scale.
// CHECK-LABEL: func.func @main_graph
// CHECK: hip.sqrt(
// CHECK: %[[F:.*]] = hip.div(
// CHECK: %[[B:.*]] = hip.sub(
// CHECK: hip.conv({{.*}}) ins(%arg1, %{{.*}}, %[[B]], %[[F]] :
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x1x4x4xf32>) -> tensor<1x2x4x4xf32> {
  %0 = hip.constant {source_name = "w1", value = dense<[[[[0.25]]], [[[1.0]]]]> : tensor<2x1x1x1xf32>} : tensor<2x1x1x1xf32>
  %1 = tensor.empty() : tensor<1x2x4x4xf32>
  %2 = hip.conv(%ctx) ins(%x, %0 : tensor<1x1x4x4xf32>, tensor<2x1x1x1xf32>) outs(%1 : tensor<1x2x4x4xf32>) {dilations = [1, 1], group = 1 : i64, kernel_shape = [1, 1], pads = [0, 0, 0, 0], strides = [1, 1]} : tensor<1x2x4x4xf32>
  %3 = hip.constant {source_name = "w2", value = dense<[0.25, 1.25]> : tensor<2xf32>} : tensor<2xf32>
  %4 = hip.constant {source_name = "w3", value = dense<[0.25, 1.5]> : tensor<2xf32>} : tensor<2xf32>
  %5 = hip.constant {source_name = "w4", value = dense<[0.25, 1.75]> : tensor<2xf32>} : tensor<2xf32>
  %6 = hip.constant {source_name = "w5", value = dense<0.25> : tensor<2xf32>} : tensor<2xf32>
  %7 = tensor.empty() : tensor<1x2x4x4xf32>
  %8 = hip.batch_norm(%ctx) ins(%2, %3, %4, %5, %6 : tensor<1x2x4x4xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) outs(%7 : tensor<1x2x4x4xf32>) : tensor<1x2x4x4xf32>
  return %8 : tensor<1x2x4x4xf32>
}

// -----

// Layer norm.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.layer_norm({{.*}}) ins(%arg1, %arg2, %arg2 :
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf32>, %y: tensor<4xf32>) -> tensor<2x4xf32> {
  %0 = hip.constant {value = dense<-1> : tensor<1xi64>} : tensor<1xi64>
  %1 = tensor.empty() : tensor<2x1xf32>
  %2 = hip.reduce_mean(%ctx) ins(%x, %0 : tensor<2x4xf32>, tensor<1xi64>) outs(%1 : tensor<2x1xf32>) : tensor<2x1xf32>
  %3 = tensor.empty() : tensor<2x4xf32>
  %4 = hip.sub(%ctx) ins(%x, %2 : tensor<2x4xf32>, tensor<2x1xf32>) outs(%3 : tensor<2x4xf32>) : tensor<2x4xf32>
  %5 = tensor.empty() : tensor<2x4xf32>
  %6 = hip.pow(%ctx) ins(%4 : tensor<2x4xf32>) outs(%5 : tensor<2x4xf32>) {exponent = 2.0 : f64} : tensor<2x4xf32>
  %7 = hip.constant {value = dense<-1> : tensor<1xi64>} : tensor<1xi64>
  %8 = tensor.empty() : tensor<2x1xf32>
  %9 = hip.reduce_mean(%ctx) ins(%6, %7 : tensor<2x4xf32>, tensor<1xi64>) outs(%8 : tensor<2x1xf32>) : tensor<2x1xf32>
  %10 = hip.constant {value = dense<9.99999974E-6> : tensor<f32>} : tensor<f32>
  %11 = tensor.empty() : tensor<2x1xf32>
  %12 = hip.add(%ctx) ins(%9, %10 : tensor<2x1xf32>, tensor<f32>) outs(%11 : tensor<2x1xf32>) -> tensor<2x1xf32>
  %13 = tensor.empty() : tensor<2x1xf32>
  %14 = hip.sqrt(%ctx) ins(%12 : tensor<2x1xf32>) outs(%13 : tensor<2x1xf32>) : tensor<2x1xf32>
  %15 = tensor.empty() : tensor<2x4xf32>
  %16 = hip.div(%ctx) ins(%4, %14 : tensor<2x4xf32>, tensor<2x1xf32>) outs(%15 : tensor<2x4xf32>) : tensor<2x4xf32>
  %17 = tensor.empty() : tensor<2x4xf32>
  %18 = hip.mul(%ctx) ins(%16, %y : tensor<2x4xf32>, tensor<4xf32>) outs(%17 : tensor<2x4xf32>) -> tensor<2x4xf32>
  %19 = tensor.empty() : tensor<2x4xf32>
  %20 = hip.add(%ctx) ins(%18, %y : tensor<2x4xf32>, tensor<4xf32>) outs(%19 : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %20 : tensor<2x4xf32>
}

// -----

// RMS norm, computed in f32 and scaled in f16.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.rms_norm({{.*}}) ins(%arg1, %arg2 : tensor<2x4xf16>, tensor<4xf16>)
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf16>, %y: tensor<4xf16>) -> tensor<2x4xf16> {
  %0 = tensor.empty() : tensor<2x4xf32>
  %1 = hip.cast(%ctx) ins(%x : tensor<2x4xf16>) outs(%0 : tensor<2x4xf32>) {to = 1 : i64} : tensor<2x4xf32>
  %2 = tensor.empty() : tensor<2x4xf32>
  %3 = hip.pow(%ctx) ins(%1 : tensor<2x4xf32>) outs(%2 : tensor<2x4xf32>) {exponent = 2.0 : f64} : tensor<2x4xf32>
  %4 = hip.constant {value = dense<-1> : tensor<1xi64>} : tensor<1xi64>
  %5 = tensor.empty() : tensor<2x1xf32>
  %6 = hip.reduce_mean(%ctx) ins(%3, %4 : tensor<2x4xf32>, tensor<1xi64>) outs(%5 : tensor<2x1xf32>) : tensor<2x1xf32>
  %7 = hip.constant {value = dense<9.99999974E-6> : tensor<f32>} : tensor<f32>
  %8 = tensor.empty() : tensor<2x1xf32>
  %9 = hip.add(%ctx) ins(%6, %7 : tensor<2x1xf32>, tensor<f32>) outs(%8 : tensor<2x1xf32>) -> tensor<2x1xf32>
  %10 = tensor.empty() : tensor<2x1xf32>
  %11 = hip.sqrt(%ctx) ins(%9 : tensor<2x1xf32>) outs(%10 : tensor<2x1xf32>) : tensor<2x1xf32>
  %12 = tensor.empty() : tensor<2x4xf32>
  %13 = hip.div(%ctx) ins(%1, %11 : tensor<2x4xf32>, tensor<2x1xf32>) outs(%12 : tensor<2x4xf32>) : tensor<2x4xf32>
  %14 = tensor.empty() : tensor<2x4xf16>
  %15 = hip.cast(%ctx) ins(%13 : tensor<2x4xf32>) outs(%14 : tensor<2x4xf16>) {to = 10 : i64} : tensor<2x4xf16>
  %16 = tensor.empty() : tensor<2x4xf16>
  %17 = hip.mul(%ctx) ins(%y, %15 : tensor<4xf16>, tensor<2x4xf16>) outs(%16 : tensor<2x4xf16>) -> tensor<2x4xf16>
  return %17 : tensor<2x4xf16>
}

// -----

// The same over an axis that is not the last is no RMS norm.
// CHECK-LABEL: func.func @main_graph
// CHECK-NOT: rms_norm
// CHECK: hip.div(
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = tensor.empty() : tensor<4x4xf32>
  %1 = hip.pow(%ctx) ins(%x : tensor<4x4xf32>) outs(%0 : tensor<4x4xf32>) {exponent = 2.0 : f64} : tensor<4x4xf32>
  %2 = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %3 = tensor.empty() : tensor<1x4xf32>
  %4 = hip.reduce_mean(%ctx) ins(%1, %2 : tensor<4x4xf32>, tensor<1xi64>) outs(%3 : tensor<1x4xf32>) : tensor<1x4xf32>
  %5 = hip.constant {value = dense<9.99999974E-6> : tensor<f32>} : tensor<f32>
  %6 = tensor.empty() : tensor<1x4xf32>
  %7 = hip.add(%ctx) ins(%4, %5 : tensor<1x4xf32>, tensor<f32>) outs(%6 : tensor<1x4xf32>) -> tensor<1x4xf32>
  %8 = tensor.empty() : tensor<1x4xf32>
  %9 = hip.sqrt(%ctx) ins(%7 : tensor<1x4xf32>) outs(%8 : tensor<1x4xf32>) : tensor<1x4xf32>
  %10 = tensor.empty() : tensor<4x4xf32>
  %11 = hip.div(%ctx) ins(%x, %9 : tensor<4x4xf32>, tensor<1x4xf32>) outs(%10 : tensor<4x4xf32>) : tensor<4x4xf32>
  return %11 : tensor<4x4xf32>
}

// -----

// Group norm.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: tensor.collapse_shape %arg2
// CHECK-NEXT: hip.group_norm({{.*}}) ins(%arg1, {{.*}}groups = 2
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x4x3xf32>, %y: tensor<4x1xf32>) -> tensor<1x4x3xf32> {
  %cst = arith.constant dense<[1, 2, 6]> : tensor<3xi64>
  %reshape = tensor.reshape %x(%cst) : (tensor<1x4x3xf32>, tensor<3xi64>) -> tensor<1x2x6xf32>
  %0 = hip.constant {value = dense<1.0> : tensor<2xf32>} : tensor<2xf32>
  %1 = hip.constant {value = dense<0.0> : tensor<2xf32>} : tensor<2xf32>
  %2 = tensor.empty() : tensor<1x2x6xf32>
  %3 = hip.instance_norm(%ctx) ins(%reshape, %0, %1 : tensor<1x2x6xf32>, tensor<2xf32>, tensor<2xf32>) outs(%2 : tensor<1x2x6xf32>) : tensor<1x2x6xf32>
  %cst_0 = arith.constant dense<[1, 4, 3]> : tensor<3xi64>
  %reshape_1 = tensor.reshape %3(%cst_0) : (tensor<1x2x6xf32>, tensor<3xi64>) -> tensor<1x4x3xf32>
  %4 = tensor.empty() : tensor<1x4x3xf32>
  %5 = hip.mul(%ctx) ins(%reshape_1, %y : tensor<1x4x3xf32>, tensor<4x1xf32>) outs(%4 : tensor<1x4x3xf32>) -> tensor<1x4x3xf32>
  %6 = tensor.empty() : tensor<1x4x3xf32>
  %7 = hip.add(%ctx) ins(%5, %y : tensor<1x4x3xf32>, tensor<4x1xf32>) outs(%6 : tensor<1x4x3xf32>) -> tensor<1x4x3xf32>
  return %7 : tensor<1x4x3xf32>
}

// -----

// Softmax.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.miopen.softmax({{.*}}) ins(%arg1 :
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = hip.constant {value = dense<1> : tensor<1xi64>} : tensor<1xi64>
  %1 = tensor.empty() : tensor<2x1xf32>
  %2 = hip.reduce_max(%ctx) ins(%x, %0 : tensor<2x4xf32>, tensor<1xi64>) outs(%1 : tensor<2x1xf32>) : tensor<2x1xf32>
  %3 = tensor.empty() : tensor<2x4xf32>
  %4 = hip.sub(%ctx) ins(%x, %2 : tensor<2x4xf32>, tensor<2x1xf32>) outs(%3 : tensor<2x4xf32>) : tensor<2x4xf32>
  %5 = tensor.empty() : tensor<2x4xf32>
  %6 = hip.exp(%ctx) ins(%4 : tensor<2x4xf32>) outs(%5 : tensor<2x4xf32>) : tensor<2x4xf32>
  %7 = hip.constant {value = dense<1> : tensor<1xi64>} : tensor<1xi64>
  %8 = tensor.empty() : tensor<2x1xf32>
  %9 = hip.reduce_sum(%ctx) ins(%6, %7 : tensor<2x4xf32>, tensor<1xi64>) outs(%8 : tensor<2x1xf32>) : tensor<2x1xf32>
  %10 = tensor.empty() : tensor<2x4xf32>
  %11 = hip.div(%ctx) ins(%6, %9 : tensor<2x4xf32>, tensor<2x1xf32>) outs(%10 : tensor<2x4xf32>) : tensor<2x4xf32>
  return %11 : tensor<2x4xf32>
}

// -----

// GELU by erf.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.gelu({{.*}}) ins(%arg1 :
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = hip.constant {value = dense<1.41421354> : tensor<f32>} : tensor<f32>
  %1 = tensor.empty() : tensor<4xf32>
  %2 = hip.div(%ctx) ins(%x, %0 : tensor<4xf32>, tensor<f32>) outs(%1 : tensor<4xf32>) : tensor<4xf32>
  %3 = tensor.empty() : tensor<4xf32>
  %4 = hip.erf(%ctx) ins(%2 : tensor<4xf32>) outs(%3 : tensor<4xf32>) : tensor<4xf32>
  %5 = hip.constant {value = dense<1.0> : tensor<f32>} : tensor<f32>
  %6 = tensor.empty() : tensor<4xf32>
  %7 = hip.add(%ctx) ins(%4, %5 : tensor<4xf32>, tensor<f32>) outs(%6 : tensor<4xf32>) -> tensor<4xf32>
  %8 = tensor.empty() : tensor<4xf32>
  %9 = hip.mul(%ctx) ins(%x, %7 : tensor<4xf32>, tensor<4xf32>) outs(%8 : tensor<4xf32>) -> tensor<4xf32>
  %10 = hip.constant {value = dense<0.5> : tensor<f32>} : tensor<f32>
  %11 = tensor.empty() : tensor<4xf32>
  %12 = hip.mul(%ctx) ins(%9, %10 : tensor<4xf32>, tensor<f32>) outs(%11 : tensor<4xf32>) -> tensor<4xf32>
  return %12 : tensor<4xf32>
}

// -----

// 1.414 is not the root of 2.
// CHECK-LABEL: func.func @main_graph
// CHECK-NOT: hip.gelu
// CHECK: hip.erf(
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = hip.constant {value = dense<1.414> : tensor<f32>} : tensor<f32>
  %1 = tensor.empty() : tensor<4xf32>
  %2 = hip.div(%ctx) ins(%x, %0 : tensor<4xf32>, tensor<f32>) outs(%1 : tensor<4xf32>) : tensor<4xf32>
  %3 = tensor.empty() : tensor<4xf32>
  %4 = hip.erf(%ctx) ins(%2 : tensor<4xf32>) outs(%3 : tensor<4xf32>) : tensor<4xf32>
  %5 = hip.constant {value = dense<1.0> : tensor<f32>} : tensor<f32>
  %6 = tensor.empty() : tensor<4xf32>
  %7 = hip.add(%ctx) ins(%4, %5 : tensor<4xf32>, tensor<f32>) outs(%6 : tensor<4xf32>) -> tensor<4xf32>
  %8 = tensor.empty() : tensor<4xf32>
  %9 = hip.mul(%ctx) ins(%x, %7 : tensor<4xf32>, tensor<4xf32>) outs(%8 : tensor<4xf32>) -> tensor<4xf32>
  %10 = hip.constant {value = dense<0.5> : tensor<f32>} : tensor<f32>
  %11 = tensor.empty() : tensor<4xf32>
  %12 = hip.mul(%ctx) ins(%9, %10 : tensor<4xf32>, tensor<f32>) outs(%11 : tensor<4xf32>) -> tensor<4xf32>
  return %12 : tensor<4xf32>
}

// -----

// GELU by tanh.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.gelu({{.*}}approximate = "tanh"
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = hip.constant {value = dense<0.5> : tensor<f32>} : tensor<f32>
  %1 = tensor.empty() : tensor<4xf32>
  %2 = hip.mul(%ctx) ins(%x, %0 : tensor<4xf32>, tensor<f32>) outs(%1 : tensor<4xf32>) -> tensor<4xf32>
  %3 = tensor.empty() : tensor<4xf32>
  %4 = hip.pow(%ctx) ins(%x : tensor<4xf32>) outs(%3 : tensor<4xf32>) {exponent = 3.0 : f64} : tensor<4xf32>
  %5 = hip.constant {value = dense<0.044715> : tensor<f32>} : tensor<f32>
  %6 = tensor.empty() : tensor<4xf32>
  %7 = hip.mul(%ctx) ins(%4, %5 : tensor<4xf32>, tensor<f32>) outs(%6 : tensor<4xf32>) -> tensor<4xf32>
  %8 = tensor.empty() : tensor<4xf32>
  %9 = hip.add(%ctx) ins(%x, %7 : tensor<4xf32>, tensor<4xf32>) outs(%8 : tensor<4xf32>) -> tensor<4xf32>
  %10 = hip.constant {value = dense<0.797884583> : tensor<f32>} : tensor<f32>
  %11 = tensor.empty() : tensor<4xf32>
  %12 = hip.mul(%ctx) ins(%9, %10 : tensor<4xf32>, tensor<f32>) outs(%11 : tensor<4xf32>) -> tensor<4xf32>
  %13 = tensor.empty() : tensor<4xf32>
  %14 = hip.tanh(%ctx) ins(%12 : tensor<4xf32>) outs(%13 : tensor<4xf32>) : tensor<4xf32>
  %15 = hip.constant {value = dense<1.0> : tensor<f32>} : tensor<f32>
  %16 = tensor.empty() : tensor<4xf32>
  %17 = hip.add(%ctx) ins(%14, %15 : tensor<4xf32>, tensor<f32>) outs(%16 : tensor<4xf32>) -> tensor<4xf32>
  %18 = tensor.empty() : tensor<4xf32>
  %19 = hip.mul(%ctx) ins(%2, %17 : tensor<4xf32>, tensor<4xf32>) outs(%18 : tensor<4xf32>) -> tensor<4xf32>
  return %19 : tensor<4xf32>
}
