// RUN: rocfuse-opt %s --split-input-file --simplify=reassociate=false \
// RUN:   | grep -v -e tensor.empty -e hip.constant | FileCheck %s

// Dead and repeated ops go, with their literals.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: %[[Y:.*]] = hip.mul(
// CHECK-NEXT: hip.add({{.*}}) ins(%[[Y]], %[[Y]] :
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = tensor.empty() : tensor<4xf32>
  %1 = hip.exp(%ctx) ins(%x : tensor<4xf32>) outs(%0 : tensor<4xf32>) : tensor<4xf32>
  %2 = hip.constant {value = dense<2.0> : tensor<f32>} : tensor<f32>
  %3 = tensor.empty() : tensor<4xf32>
  %4 = hip.mul(%ctx) ins(%x, %2 : tensor<4xf32>, tensor<f32>) outs(%3 : tensor<4xf32>) -> tensor<4xf32>
  %5 = hip.constant {value = dense<2.0> : tensor<f32>} : tensor<f32>
  %6 = tensor.empty() : tensor<4xf32>
  %7 = hip.mul(%ctx) ins(%x, %5 : tensor<4xf32>, tensor<f32>) outs(%6 : tensor<4xf32>) -> tensor<4xf32>
  %8 = tensor.empty() : tensor<4xf32>
  %9 = hip.add(%ctx) ins(%4, %7 : tensor<4xf32>, tensor<4xf32>) outs(%8 : tensor<4xf32>) -> tensor<4xf32>
  return %9 : tensor<4xf32>
}

// -----

// Views that move nothing.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: return %arg1
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %1 = hip.constant {value = dense<9> : tensor<1xi64>} : tensor<1xi64>
  %2 = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %3 = hip.constant {value = dense<1> : tensor<1xi64>} : tensor<1xi64>
  %4 = tensor.empty() : tensor<4xf32>
  %5 = hip.slice(%ctx) ins(%x, %0, %1 : tensor<4xf32>, tensor<1xi64>, tensor<1xi64>) axes(%2 : tensor<1xi64>) steps(%3 : tensor<1xi64>) outs(%4 : tensor<4xf32>) : tensor<4xf32>
  %6 = hip.constant {value = dense<0> : tensor<2xi64>} : tensor<2xi64>
  %7 = tensor.empty() : tensor<4xf32>
  %8 = hip.pad(%ctx) ins(%5, %6 : tensor<4xf32>, tensor<2xi64>) outs(%7 : tensor<4xf32>) : tensor<4xf32>
  %9 = hip.constant {value = dense<1> : tensor<1xi64>} : tensor<1xi64>
  %10 = tensor.empty() : tensor<4xf32>
  %11 = hip.tile(%ctx) ins(%8, %9 : tensor<4xf32>, tensor<1xi64>) outs(%10 : tensor<4xf32>) : tensor<4xf32>
  %12 = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %13 = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %14 = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %15 = hip.constant {value = dense<1> : tensor<1xi64>} : tensor<1xi64>
  %16 = tensor.empty() : tensor<0xf32>
  %17 = hip.slice(%ctx) ins(%x, %12, %13 : tensor<4xf32>, tensor<1xi64>, tensor<1xi64>) axes(%14 : tensor<1xi64>) steps(%15 : tensor<1xi64>) outs(%16 : tensor<0xf32>) : tensor<0xf32>
  %concat = tensor.concat dim(0) %11, %17 : (tensor<4xf32>, tensor<0xf32>) -> tensor<4xf32>
  return %concat : tensor<4xf32>
}

// -----

// Two transposes become one, and that only moves an axis of extent 1.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: tensor.collapse_shape %arg1
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x1x3xf32>) -> tensor<6xf32> {
  %0 = tensor.empty() : tensor<3x1x2xf32>
  %1 = hip.transpose(%ctx) ins(%x : tensor<2x1x3xf32>) outs(%0 : tensor<3x1x2xf32>) {perm = [2, 1, 0]} : tensor<3x1x2xf32>
  %2 = tensor.empty() : tensor<1x2x3xf32>
  %3 = hip.transpose(%ctx) ins(%1 : tensor<3x1x2xf32>) outs(%2 : tensor<1x2x3xf32>) {perm = [1, 2, 0]} : tensor<1x2x3xf32>
  %collapsed = tensor.collapse_shape %3 [[0, 1, 2]] : tensor<1x2x3xf32> into tensor<6xf32>
  return %collapsed : tensor<6xf32>
}

// -----

// A gather of a range is a slice.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.slice(
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<2xf32> {
  %0 = hip.constant {value = dense<[1, 2]> : tensor<2xi64>} : tensor<2xi64>
  %1 = tensor.empty() : tensor<2xf32>
  %2 = hip.gather(%ctx) ins(%x, %0 : tensor<4xf32>, tensor<2xi64>) outs(%1 : tensor<2xf32>) : tensor<2xf32>
  return %2 : tensor<2xf32>
}

// -----

// Widening and narrowing again is no change; the reverse rounds.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.cast({{.*}}) ins(%arg2 :
// CHECK-NEXT: hip.cast(
// CHECK-NEXT: return %arg1,
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf16>, %y: tensor<4xf32>) -> (tensor<4xf16>, tensor<4xf32>) {
  %0 = tensor.empty() : tensor<4xf32>
  %1 = hip.cast(%ctx) ins(%x : tensor<4xf16>) outs(%0 : tensor<4xf32>) {to = 1 : i64} : tensor<4xf32>
  %2 = tensor.empty() : tensor<4xf16>
  %3 = hip.cast(%ctx) ins(%1 : tensor<4xf32>) outs(%2 : tensor<4xf16>) {to = 10 : i64} : tensor<4xf16>
  %4 = tensor.empty() : tensor<4xf16>
  %5 = hip.cast(%ctx) ins(%y : tensor<4xf32>) outs(%4 : tensor<4xf16>) {to = 10 : i64} : tensor<4xf16>
  %6 = tensor.empty() : tensor<4xf32>
  %7 = hip.cast(%ctx) ins(%5 : tensor<4xf16>) outs(%6 : tensor<4xf32>) {to = 1 : i64} : tensor<4xf32>
  return %3, %7 : tensor<4xf16>, tensor<4xf32>
}

// -----

// x * 1 and x / 1 go. x + 0 stays, since it turns -0 into +0.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.add({{.*}}) ins(%arg1,
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = hip.constant {value = dense<1.0> : tensor<f32>} : tensor<f32>
  %1 = tensor.empty() : tensor<4xf32>
  %2 = hip.mul(%ctx) ins(%x, %0 : tensor<4xf32>, tensor<f32>) outs(%1 : tensor<4xf32>) -> tensor<4xf32>
  %3 = hip.constant {value = dense<1.0> : tensor<f32>} : tensor<f32>
  %4 = tensor.empty() : tensor<4xf32>
  %5 = hip.div(%ctx) ins(%2, %3 : tensor<4xf32>, tensor<f32>) outs(%4 : tensor<4xf32>) : tensor<4xf32>
  %6 = hip.constant {value = dense<0.0> : tensor<f32>} : tensor<f32>
  %7 = tensor.empty() : tensor<4xf32>
  %8 = hip.add(%ctx) ins(%5, %6 : tensor<4xf32>, tensor<f32>) outs(%7 : tensor<4xf32>) -> tensor<4xf32>
  return %8 : tensor<4xf32>
}

// -----

// A splat becomes a scalar, and an expand is left to broadcasting.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.max({{.*}} : tensor<2x4xf32>, tensor<f32>) outs
// CHECK-NEXT: hip.add({{.*}} : tensor<2x4xf32>, tensor<4xf32>) outs
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf32>, %y: tensor<4xf32>) -> tensor<2x4xf32> {
  %0 = hip.constant {value = dense<0.0> : tensor<2x4xf32>} : tensor<2x4xf32>
  %1 = tensor.empty() : tensor<2x4xf32>
  %2 = hip.max(%ctx) ins(%x, %0 : tensor<2x4xf32>, tensor<2x4xf32>) outs(%1 : tensor<2x4xf32>) : tensor<2x4xf32>
  %3 = hip.constant {value = dense<[2, 4]> : tensor<2xi64>} : tensor<2xi64>
  %4 = tensor.empty() : tensor<2x4xf32>
  %5 = hip.expand(%ctx) ins(%y, %3 : tensor<4xf32>, tensor<2xi64>) outs(%4 : tensor<2x4xf32>) : tensor<2x4xf32>
  %6 = tensor.empty() : tensor<2x4xf32>
  %7 = hip.add(%ctx) ins(%2, %5 : tensor<2x4xf32>, tensor<2x4xf32>) outs(%6 : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %7 : tensor<2x4xf32>
}

// -----

// A constant condition.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: return %arg2
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %0 = hip.constant {value = dense<false> : tensor<i1>} : tensor<i1>
  %1 = tensor.empty() : tensor<4xf32>
  %2 = hip.where(%ctx) ins(%0, %x, %y : tensor<i1>, tensor<4xf32>, tensor<4xf32>) outs(%1 : tensor<4xf32>) : tensor<4xf32>
  return %2 : tensor<4xf32>
}

// -----

// A literal exponent, once it is folded.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.pow({{.*}}exponent = 3.0
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = hip.constant {value = dense<9.0> : tensor<f32>} : tensor<f32>
  %1 = tensor.empty() : tensor<f32>
  %2 = hip.sqrt(%ctx) ins(%0 : tensor<f32>) outs(%1 : tensor<f32>) : tensor<f32>
  %3 = tensor.empty() : tensor<4xf32>
  %4 = rocfuse.pow(%ctx) ins(%x, %2 : tensor<4xf32>, tensor<f32>) outs(%3 : tensor<4xf32>) : tensor<4xf32>
  return %4 : tensor<4xf32>
}

// -----

// A parameter may be bound anew, so its value is not used.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.neg(
// CHECK-NEXT: hip.mul(
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = hip.constant {source_name = "w1", value = dense<-1.0> : tensor<f32>} : tensor<f32>
  %1 = tensor.empty() : tensor<f32>
  %2 = hip.neg(%ctx) ins(%0 : tensor<f32>) outs(%1 : tensor<f32>) : tensor<f32>
  %3 = tensor.empty() : tensor<4xf32>
  %4 = hip.mul(%ctx) ins(%x, %2 : tensor<4xf32>, tensor<f32>) outs(%3 : tensor<4xf32>) -> tensor<4xf32>
  return %4 : tensor<4xf32>
}

// -----

// Zero padding joins a convolution's own.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: hip.conv({{.*}}pads = [1, 2, 3, 0]
// CHECK-NEXT: return
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x1x4x4xf32>, %y: tensor<2x1x3x3xf32>) -> tensor<1x2x6x4xf32> {
  %0 = hip.constant {value = dense<[0, 0, 1, 2, 0, 0, 3, 0]> : tensor<8xi64>} : tensor<8xi64>
  %1 = tensor.empty() : tensor<1x1x8x6xf32>
  %2 = hip.pad(%ctx) ins(%x, %0 : tensor<1x1x4x4xf32>, tensor<8xi64>) outs(%1 : tensor<1x1x8x6xf32>) : tensor<1x1x8x6xf32>
  %3 = tensor.empty() : tensor<1x2x6x4xf32>
  %4 = hip.conv(%ctx) ins(%2, %y : tensor<1x1x8x6xf32>, tensor<2x1x3x3xf32>) outs(%3 : tensor<1x2x6x4xf32>) {dilations = [1, 1], group = 1 : i64, kernel_shape = [3, 3], pads = [0, 0, 0, 0], strides = [1, 1]} : tensor<1x2x6x4xf32>
  return %4 : tensor<1x2x6x4xf32>
}
