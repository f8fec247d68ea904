// RUN: rocfuse-opt --split-input-file --fuse=planner=chains %s | rocfuse-opt --split-input-file \
// RUN:   | FileCheck %s

// What no chain takes gets a kernel of its own: a leading transpose, f64, rank 0.
// CHECK: func.func @transpose_0
// CHECK: func.func @neg_1
// CHECK: func.func @exp_2(%arg0: tensor<f32>) -> tensor<f32>
// CHECK: func.func @main_graph
// CHECK-COUNT-3: rocfuse.dispatch
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x3xf64>, %s: tensor<f32>)
    -> (tensor<3x2xf64>, tensor<f32>) {
  %t_out = tensor.empty() : tensor<3x2xf64>
  %t = hip.transpose(%ctx) ins(%x : tensor<2x3xf64>)
      outs(%t_out : tensor<3x2xf64>) {perm = [1, 0]} : tensor<3x2xf64>
  %n_out = tensor.empty() : tensor<3x2xf64>
  %n = hip.neg(%ctx) ins(%t : tensor<3x2xf64>) outs(%n_out : tensor<3x2xf64>) : tensor<3x2xf64>
  %e_out = tensor.empty() : tensor<f32>
  %e = hip.exp(%ctx) ins(%s : tensor<f32>) outs(%e_out : tensor<f32>) : tensor<f32>
  return %n, %e : tensor<3x2xf64>, tensor<f32>
}

// -----

// Splats are cloned in. Other constants are passed, as are parameters and rank-0 inputs.
// CHECK:      func.func @add_mul_sub_min_0(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>,
// CHECK-SAME:     %arg2: tensor<f32>, %arg3: tensor<f32>) ->
// CHECK:        hip.constant {value = dense<3.000000e+00> : tensor<4xf32>}
// CHECK-NEXT:   arith.constant dense<5.000000e-01>
// CHECK:      func.func @main_graph
// CHECK-NEXT:   %[[RAMP:.*]] = hip.constant {value = dense<[1.0
// CHECK-NEXT:   %[[GAIN:.*]] = hip.constant {source_name = "gain"
// CHECK-NEXT:   tensor.empty
// CHECK-NEXT:   rocfuse.dispatch(%arg0) @add_mul_sub_min_0 ins(%arg1, %[[RAMP]], %[[GAIN]], %arg2 :
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>, %limit: tensor<f32>) -> tensor<4xf32> {
  %splat = hip.constant {value = dense<3.0> : tensor<4xf32>} : tensor<4xf32>
  %half = arith.constant dense<0.5> : tensor<f32>
  %ramp = hip.constant {value = dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>} : tensor<4xf32>
  %gain = hip.constant {value = dense<2.0> : tensor<f32>, source_name = "gain"} : tensor<f32>
  %a_out = tensor.empty() : tensor<4xf32>
  %a = hip.add(%ctx) ins(%x, %splat : tensor<4xf32>, tensor<4xf32>)
      outs(%a_out : tensor<4xf32>) -> tensor<4xf32>
  %m_out = tensor.empty() : tensor<4xf32>
  %m = hip.mul(%ctx) ins(%a, %half : tensor<4xf32>, tensor<f32>)
      outs(%m_out : tensor<4xf32>) -> tensor<4xf32>
  %s_out = tensor.empty() : tensor<4xf32>
  %s = hip.sub(%ctx) ins(%m, %ramp : tensor<4xf32>, tensor<4xf32>)
      outs(%s_out : tensor<4xf32>) : tensor<4xf32>
  %g_out = tensor.empty() : tensor<4xf32>
  %g = hip.mul(%ctx) ins(%s, %gain : tensor<4xf32>, tensor<f32>)
      outs(%g_out : tensor<4xf32>) -> tensor<4xf32>
  %y_out = tensor.empty() : tensor<4xf32>
  %y = hip.min(%ctx) ins(%g, %limit : tensor<4xf32>, tensor<f32>)
      outs(%y_out : tensor<4xf32>) : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// Inputs that the compiler reads are cloned in.
// CHECK:      func.func @reduce_sum_0(%arg0: tensor<2x3x4xf32>) ->
// CHECK:        hip.constant {value = dense<[0, 2]> : tensor<2xi64>}
// CHECK:      func.func @main_graph
// CHECK-NEXT:   tensor.empty
// CHECK-NEXT:   rocfuse.dispatch
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x3x4xf32>) -> tensor<3xf32> {
  %axes = hip.constant {value = dense<[0, 2]> : tensor<2xi64>} : tensor<2xi64>
  %y_out = tensor.empty() : tensor<3xf32>
  %y = hip.reduce_sum(%ctx) ins(%x, %axes : tensor<2x3x4xf32>, tensor<2xi64>)
      outs(%y_out : tensor<3xf32>) {keepdims = 0} : tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// So is a tensor.empty that is used as data.
// CHECK:      func.func @insert_slice_0(%arg0: tensor<2xf32>) ->
// CHECK:        %[[EMPTY:.*]] = tensor.empty() : tensor<5xf32>
// CHECK-NEXT:   tensor.insert_slice %arg0 into %[[EMPTY]]
// CHECK:      func.func @insert_slice_1(%arg0: tensor<3xf32>, %arg1: tensor<5xf32>) ->
// CHECK:      func.func @main_graph
// CHECK-COUNT-2: rocfuse.dispatch(%arg0)
func.func @main_graph(%ctx: !hip.context, %a: tensor<2xf32>, %b: tensor<3xf32>) -> tensor<5xf32> {
  %empty = tensor.empty() : tensor<5xf32>
  %front = tensor.insert_slice %a into %empty[0] [2] [1]
      : tensor<2xf32> into tensor<5xf32>
  %both = tensor.insert_slice %b into %front[2] [3] [1]
      : tensor<3xf32> into tensor<5xf32>
  return %both : tensor<5xf32>
}

// -----

// Destinations are fresh: never a caller's buffer, never shared, and no reason to compute a value.
// CHECK:      func.func @exp_0(%arg0: tensor<2x4xf32>) ->
// CHECK:      func.func @neg_1(%arg0: tensor<2x4xf32>) ->
// CHECK:      func.func @abs_2(%arg0: tensor<2x4xf32>) ->
// CHECK:      func.func @main_graph
// CHECK-NEXT:   %0 = tensor.empty
// CHECK-NEXT:   rocfuse.dispatch(%arg0) @exp_0 ins(%arg1 : tensor<2x4xf32>) outs(%0 :
// CHECK-NEXT:   %2 = tensor.empty
// CHECK-NEXT:   rocfuse.dispatch(%arg0) @neg_1 ins(%arg1 : tensor<2x4xf32>) outs(%2 :
// CHECK-NEXT:   %4 = tensor.empty
// CHECK-NEXT:   rocfuse.dispatch(%arg0) @abs_2 ins(%arg1 : tensor<2x4xf32>) outs(%4 :
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf32>, %buffer: tensor<8xf32>)
    -> (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>) {
  %out = tensor.expand_shape %buffer [[0, 1]] output_shape [2, 4]
      : tensor<8xf32> into tensor<2x4xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<2x4xf32>) outs(%out : tensor<2x4xf32>) : tensor<2x4xf32>
  %n = hip.neg(%ctx) ins(%x : tensor<2x4xf32>) outs(%out : tensor<2x4xf32>) : tensor<2x4xf32>
  %overwritten_out = tensor.empty() : tensor<2x4xf32>
  %overwritten = hip.tanh(%ctx) ins(%x : tensor<2x4xf32>)
      outs(%overwritten_out : tensor<2x4xf32>) : tensor<2x4xf32>
  %a = hip.abs(%ctx) ins(%x : tensor<2x4xf32>)
      outs(%overwritten : tensor<2x4xf32>) : tensor<2x4xf32>
  return %e, %n, %a : tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>
}

// -----

// An op that the host computes is in no kernel, and is an argument like a weight.
// CHECK:      func.func @matmul_0(%arg0: tensor<4x2xf32>, %arg1: tensor<2x2xf32>) ->
// CHECK:      func.func @main_graph
// CHECK:        %[[PACKED:.*]] = hip.transpose{{.*}}rocfuse.packed
// CHECK:        rocfuse.dispatch(%arg0) @matmul_0 ins(%arg1, %[[PACKED]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x2xf32>) -> tensor<4x2xf32> {
  %w = hip.constant {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : tensor<2x2xf32>
  %packed_out = tensor.empty() : tensor<2x2xf32>
  %packed = hip.transpose(%ctx) ins(%w : tensor<2x2xf32>)
      outs(%packed_out : tensor<2x2xf32>) {perm = [1, 0], rocfuse.packed} : tensor<2x2xf32>
  %y_out = tensor.empty() : tensor<4x2xf32>
  %y = hip.matmul(%ctx) ins(%x, %packed : tensor<4x2xf32>, tensor<2x2xf32>)
      outs(%y_out : tensor<4x2xf32>) : tensor<4x2xf32>
  return %y : tensor<4x2xf32>
}
