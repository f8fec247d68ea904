// RUN: rocfuse-opt %s --split-input-file --convert-tosa=strict | grep -E 'func.func|hip\.[a-z_]*[(]|return' | FileCheck %s

// What torch-mlir spells out. test_tosa_graphs.py also runs each of these.

// CHECK-LABEL: @layer_norm(
// CHECK-NEXT: hip.layer_norm
// CHECK-NEXT: return
func.func @layer_norm(%x: tensor<3x12xf32>, %scale: tensor<1x12xf32>) -> tensor<3x12xf32> {
  %s = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
  %n64 = "tosa.const"() <{values = dense<0.083333333333333329> : tensor<1x1xf64>}> : () -> tensor<1x1xf64>
  %n32 = "tosa.const"() <{values = dense<0.0833333358> : tensor<1x1xf32>}> : () -> tensor<1x1xf32>
  %epsilon = "tosa.const"() <{values = dense<1.0e-5> : tensor<1x1xf32>}> : () -> tensor<1x1xf32>
  %wide = tosa.cast %x : (tensor<3x12xf32>) -> tensor<3x12xf64>
  %sum64 = tosa.reduce_sum %wide {axis = 1 : i32} : (tensor<3x12xf64>) -> tensor<3x1xf64>
  %mean64 = tosa.mul %sum64, %n64, %s
      : (tensor<3x1xf64>, tensor<1x1xf64>, tensor<1xi8>) -> tensor<3x1xf64>
  %off = tosa.sub %wide, %mean64 : (tensor<3x12xf64>, tensor<3x1xf64>) -> tensor<3x12xf64>
  %square = tosa.mul %off, %off, %s
      : (tensor<3x12xf64>, tensor<3x12xf64>, tensor<1xi8>) -> tensor<3x12xf64>
  %squares = tosa.reduce_sum %square {axis = 1 : i32} : (tensor<3x12xf64>) -> tensor<3x1xf64>
  %var64 = tosa.mul %squares, %n64, %s
      : (tensor<3x1xf64>, tensor<1x1xf64>, tensor<1xi8>) -> tensor<3x1xf64>
  %var = tosa.cast %var64 : (tensor<3x1xf64>) -> tensor<3x1xf32>
  %sum = tosa.reduce_sum %x {axis = 1 : i32} : (tensor<3x12xf32>) -> tensor<3x1xf32>
  %mean = tosa.mul %sum, %n32, %s
      : (tensor<3x1xf32>, tensor<1x1xf32>, tensor<1xi8>) -> tensor<3x1xf32>
  %guarded = tosa.add %var, %epsilon : (tensor<3x1xf32>, tensor<1x1xf32>) -> tensor<3x1xf32>
  %r = tosa.rsqrt %guarded : (tensor<3x1xf32>) -> tensor<3x1xf32>
  %centred = tosa.sub %x, %mean : (tensor<3x12xf32>, tensor<3x1xf32>) -> tensor<3x12xf32>
  %unit = tosa.mul %centred, %r, %s
      : (tensor<3x12xf32>, tensor<3x1xf32>, tensor<1xi8>) -> tensor<3x12xf32>
  %y = tosa.mul %unit, %scale, %s
      : (tensor<3x12xf32>, tensor<1x12xf32>, tensor<1xi8>) -> tensor<3x12xf32>
  return %y : tensor<3x12xf32>
}

// -----

// CHECK-LABEL: @batch_norm(
// CHECK-NEXT: hip.batch_norm{{.*}} : tensor<3x2x5xf16>
// CHECK-NEXT: return
func.func @batch_norm(%x: tensor<3x2x5xf16>) -> tensor<3x2x5xf16> {
  %s = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
  %epsilon = "tosa.const"() <{values = dense<0.125> : tensor<1xf32>}> : () -> tensor<1xf32>
  %var = "tosa.const"() <{values = dense<[0.5, 3.0]> : tensor<2xf32>}> : () -> tensor<2xf32>
  %mean = "tosa.const"() <{values = dense<[[[1.0], [-2.0]]]> : tensor<1x2x1xf32>}> : () -> tensor<1x2x1xf32>
  %scale = "tosa.const"() <{values = dense<[[[0.5], [3.0]]]> : tensor<1x2x1xf32>}> : () -> tensor<1x2x1xf32>
  %bias = "tosa.const"() <{values = dense<[[[4.0], [-1.0]]]> : tensor<1x2x1xf32>}> : () -> tensor<1x2x1xf32>
  %column = tosa.const_shape {values = dense<[1, 2, 1]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %guarded = tosa.add %epsilon, %var : (tensor<1xf32>, tensor<2xf32>) -> tensor<2xf32>
  %r = tosa.rsqrt %guarded : (tensor<2xf32>) -> tensor<2xf32>
  %wide = tosa.cast %x : (tensor<3x2x5xf16>) -> tensor<3x2x5xf32>
  %centred = tosa.sub %wide, %mean : (tensor<3x2x5xf32>, tensor<1x2x1xf32>) -> tensor<3x2x5xf32>
  %each = tosa.reshape %r, %column : (tensor<2xf32>, !tosa.shape<3>) -> tensor<1x2x1xf32>
  %unit = tosa.mul %centred, %each, %s
      : (tensor<3x2x5xf32>, tensor<1x2x1xf32>, tensor<1xi8>) -> tensor<3x2x5xf32>
  %scaled = tosa.mul %unit, %scale, %s
      : (tensor<3x2x5xf32>, tensor<1x2x1xf32>, tensor<1xi8>) -> tensor<3x2x5xf32>
  %biased = tosa.add %scaled, %bias : (tensor<3x2x5xf32>, tensor<1x2x1xf32>) -> tensor<3x2x5xf32>
  %y = tosa.cast %biased : (tensor<3x2x5xf32>) -> tensor<3x2x5xf16>
  return %y : tensor<3x2x5xf16>
}

// -----

// CHECK-LABEL: @half_linear(
// CHECK-NEXT: hip.transpose
// CHECK-NEXT: hip.gemm{{.*}} : tensor<3x4xf16>
// CHECK-NEXT: return
func.func @half_linear(%x: tensor<3x8xf16>, %w: tensor<4x8xf16>, %b: tensor<1x4xf16>) -> tensor<3x4xf16> {
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %left = tosa.const_shape {values = dense<[1, 3, 8]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %right = tosa.const_shape {values = dense<[1, 8, 4]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %flat = tosa.const_shape {values = dense<[3, 4]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %x32 = tosa.cast %x : (tensor<3x8xf16>) -> tensor<3x8xf32>
  %w32 = tosa.cast %w : (tensor<4x8xf16>) -> tensor<4x8xf32>
  %b32 = tosa.cast %b : (tensor<1x4xf16>) -> tensor<1x4xf32>
  %t = tosa.transpose %w32 {perms = array<i32: 1, 0>} : (tensor<4x8xf32>) -> tensor<8x4xf32>
  %p = tosa.reshape %x32, %left : (tensor<3x8xf32>, !tosa.shape<3>) -> tensor<1x3x8xf32>
  %q = tosa.reshape %t, %right : (tensor<8x4xf32>, !tosa.shape<3>) -> tensor<1x8x4xf32>
  %product = tosa.matmul %p, %q, %zero, %zero
      : (tensor<1x3x8xf32>, tensor<1x8x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x3x4xf32>
  %matrix = tosa.reshape %product, %flat : (tensor<1x3x4xf32>, !tosa.shape<2>) -> tensor<3x4xf32>
  %biased = tosa.add %matrix, %b32 : (tensor<3x4xf32>, tensor<1x4xf32>) -> tensor<3x4xf32>
  %y = tosa.cast %biased : (tensor<3x4xf32>) -> tensor<3x4xf16>
  return %y : tensor<3x4xf16>
}

// -----

// CHECK-LABEL: @tiled_weights(
// CHECK-NEXT: hip.matmul{{.*}}tensor<8x4xf16>) {{.*}} : tensor<2x3x4xf16>
// CHECK-NEXT: return
func.func @tiled_weights(%x: tensor<2x3x8xf16>, %w: tensor<1x8x4xf16>) -> tensor<2x3x4xf16> {
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf16>}> : () -> tensor<1xf16>
  %twice = tosa.const_shape {values = dense<[2, 1, 1]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %tiled = tosa.tile %w, %twice : (tensor<1x8x4xf16>, !tosa.shape<3>) -> tensor<2x8x4xf16>
  %product = tosa.matmul %x, %tiled, %zero, %zero
      : (tensor<2x3x8xf16>, tensor<2x8x4xf16>, tensor<1xf16>, tensor<1xf16>) -> tensor<2x3x4xf32>
  %y = tosa.cast %product : (tensor<2x3x4xf32>) -> tensor<2x3x4xf16>
  return %y : tensor<2x3x4xf16>
}

// -----

// CHECK-LABEL: @mean_of_two_axes(
// CHECK-NEXT: hip.reduce_mean
// CHECK-NEXT: return
func.func @mean_of_two_axes(%x: tensor<2x4x4xf32>) -> tensor<2x1x1xf32> {
  %s = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
  %n = "tosa.const"() <{values = dense<0.0625> : tensor<1x1x1xf32>}> : () -> tensor<1x1x1xf32>
  %rows = tosa.reduce_sum %x {axis = 2 : i32} : (tensor<2x4x4xf32>) -> tensor<2x4x1xf32>
  %all = tosa.reduce_sum %rows {axis = 1 : i32} : (tensor<2x4x1xf32>) -> tensor<2x1x1xf32>
  %y = tosa.mul %all, %n, %s
      : (tensor<2x1x1xf32>, tensor<1x1x1xf32>, tensor<1xi8>) -> tensor<2x1x1xf32>
  return %y : tensor<2x1x1xf32>
}

// -----

// CHECK-LABEL: @compared_in_f64(
// CHECK: hip.equal{{.*}}tensor<8xf32>
// CHECK: hip.equal{{.*}}tensor<8xf64>
func.func @compared_in_f64(%x: tensor<8xf32>) -> tensor<8xf32> {
  %held = "tosa.const"() <{values = dense<0.0> : tensor<1xf64>}> : () -> tensor<1xf64>
  %tenth = "tosa.const"() <{values = dense<0.1> : tensor<1xf64>}> : () -> tensor<1xf64>
  %wide = tosa.cast %x : (tensor<8xf32>) -> tensor<8xf64>
  %a = tosa.equal %wide, %held : (tensor<8xf64>, tensor<1xf64>) -> tensor<8xi1>
  %b = tosa.equal %wide, %tenth : (tensor<8xf64>, tensor<1xf64>) -> tensor<8xi1>
  %either = tosa.logical_or %a, %b : (tensor<8xi1>, tensor<8xi1>) -> tensor<8xi1>
  %y = tosa.cast %either : (tensor<8xi1>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: @trimmed(
// CHECK-NEXT: hip.transpose
// CHECK-NEXT: hip.conv
// CHECK-NEXT: hip.transpose
// CHECK-NEXT: return
func.func @trimmed(%x: tensor<1x4x4x2xf32>, %w: tensor<2x1x1x2xf32>, %b: tensor<2xf32>) -> tensor<1x2x2x2xf32> {
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %origin = tosa.const_shape {values = dense<[0, 0, 0, 0]> : tensor<4xindex>} : () -> !tosa.shape<4>
  %size = tosa.const_shape {values = dense<[1, 3, 3, 2]> : tensor<4xindex>} : () -> !tosa.shape<4>
  %cut = tosa.slice %x, %origin, %size
      : (tensor<1x4x4x2xf32>, !tosa.shape<4>, !tosa.shape<4>) -> tensor<1x3x3x2xf32>
  %y = tosa.conv2d %cut, %w, %b, %zero, %zero {acc_type = f32, dilation = array<i64: 1, 1>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>}
      : (tensor<1x3x3x2xf32>, tensor<2x1x1x2xf32>, tensor<2xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x2x2x2xf32>
  return %y : tensor<1x2x2x2xf32>
}
