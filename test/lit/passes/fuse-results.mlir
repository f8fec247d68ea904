// RUN: rocfuse-opt --split-input-file --fuse=planner=chains %s | rocfuse-opt --split-input-file \
// RUN:   | FileCheck %s

// A reshape of a kernel's output is returned as it is.
// CHECK:      func.func @exp_0
// CHECK:      func.func @main_graph
// CHECK:        rocfuse.dispatch
// CHECK-NEXT:   %[[FLAT:.*]] = tensor.collapse_shape
// CHECK-NEXT:   return %[[FLAT]]
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf32>) -> tensor<8xf32> {
  %e_out = tensor.empty() : tensor<2x4xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<2x4xf32>) outs(%e_out : tensor<2x4xf32>) : tensor<2x4xf32>
  %flat = tensor.collapse_shape %e [[0, 1]] : tensor<2x4xf32> into tensor<8xf32>
  return %flat : tensor<8xf32>
}

// -----

// An input is copied, also when it is behind a reshape.
// CHECK:      func.func @copy_0(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32>
// CHECK-NEXT:   ub.poison
// CHECK-NEXT:   return %arg0
// CHECK:      func.func @copy_1(%arg0: tensor<4xi8>) -> tensor<4xi8>
// CHECK:      func.func @main_graph
// CHECK:        %[[FLAT:.*]] = tensor.collapse_shape %arg2
// CHECK:        %[[X:.*]] = rocfuse.dispatch(%arg0) @copy_0 ins(%arg1 :
// CHECK:        %[[Y:.*]] = rocfuse.dispatch(%arg0) @copy_1 ins(%[[FLAT]] :
// CHECK-NEXT:   return %[[X]], %[[Y]]
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf32>, %y: tensor<2x2xi8>)
    -> (tensor<2x4xf32>, tensor<4xi8>) {
  %flat = tensor.collapse_shape %y [[0, 1]] : tensor<2x2xi8> into tensor<4xi8>
  return %x, %flat : tensor<2x4xf32>, tensor<4xi8>
}

// -----

// Constants and packed values are copied, and a splat is filled in.
// CHECK:      func.func @copy_0(%arg0: tensor<2xf32>) ->
// CHECK:      func.func @copy_1(%arg0: tensor<2xf32>) ->
// CHECK:      func.func @copy_2() -> tensor<3xi32>
// CHECK:        %[[SEVENS:.*]] = hip.constant
// CHECK-NEXT:   return %[[SEVENS]]
// CHECK:      func.func @main_graph
// CHECK-COUNT-3: rocfuse.dispatch
func.func @main_graph(%ctx: !hip.context, %x: tensor<f32>)
    -> (tensor<2xf32>, tensor<2xf32>, tensor<3xi32>) {
  %w = hip.constant {value = dense<[1.0, 2.0]> : tensor<2xf32>} : tensor<2xf32>
  %packed_out = tensor.empty() : tensor<2xf32>
  %packed = hip.neg(%ctx) ins(%w : tensor<2xf32>)
      outs(%packed_out : tensor<2xf32>) {rocfuse.packed} : tensor<2xf32>
  %sevens = hip.constant {value = dense<7> : tensor<3xi32>} : tensor<3xi32>
  return %w, %packed, %sevens : tensor<2xf32>, tensor<2xf32>, tensor<3xi32>
}

// -----

// The first result to name a buffer has it, and later ones are copies.
// CHECK:      func.func @exp_0
// CHECK:      func.func @copy_1
// CHECK:      func.func @copy_2
// CHECK:      func.func @main_graph
// CHECK:        %[[E:.*]] = rocfuse.dispatch(%arg0) @exp_0
// CHECK-NEXT:   %[[FLAT:.*]] = tensor.collapse_shape %[[E]]
// CHECK:        %[[SECOND:.*]] = rocfuse.dispatch(%arg0) @copy_1 ins(%[[E]] :
// CHECK:        %[[THIRD:.*]] = rocfuse.dispatch(%arg0) @copy_2 ins(%[[E]] :
// CHECK-NEXT:   return %[[FLAT]], %[[SECOND]], %[[THIRD]]
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf32>)
    -> (tensor<8xf32>, tensor<2x4xf32>, tensor<2x4xf32>) {
  %e_out = tensor.empty() : tensor<2x4xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<2x4xf32>) outs(%e_out : tensor<2x4xf32>) : tensor<2x4xf32>
  %flat = tensor.collapse_shape %e [[0, 1]] : tensor<2x4xf32> into tensor<8xf32>
  return %flat, %e, %e : tensor<8xf32>, tensor<2x4xf32>, tensor<2x4xf32>
}
