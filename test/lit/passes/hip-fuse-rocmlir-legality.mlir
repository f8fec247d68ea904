// RUN: rocfuse-opt --split-input-file --hip-fuse-rocmlir %s | rocfuse-opt --split-input-file \
// RUN:   | grep -E 'func.func|= hip|= tensor.(expand|collapse|reshape|extract)' | FileCheck %s

// With only the functions and their main ops left, every line is matched.

// The legal prefix fuses, and a new chain starts after the ops on f64.
// CHECK:      func.func @rocMlir1
// CHECK-NEXT:   hip.abs
// CHECK-NEXT:   hip.sqrt
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.neg
// CHECK-NEXT:   hip.exp
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir1
// CHECK-NEXT:   hip.cast
// CHECK-NEXT:   hip.mul
// CHECK-NEXT:   hip.cast
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>, %y: tensor<8xf64>) -> tensor<8xf32> {
  %a_out = tensor.empty() : tensor<8xf32>
  %a = hip.abs(%ctx) ins(%x : tensor<8xf32>) outs(%a_out : tensor<8xf32>) : tensor<8xf32>
  %r_out = tensor.empty() : tensor<8xf32>
  %r = hip.sqrt(%ctx) ins(%a : tensor<8xf32>) outs(%r_out : tensor<8xf32>) : tensor<8xf32>
  %wide_out = tensor.empty() : tensor<8xf64>
  %wide = hip.cast(%ctx) ins(%r : tensor<8xf32>)
      outs(%wide_out : tensor<8xf64>) {to = 11} : tensor<8xf64>
  %m_out = tensor.empty() : tensor<8xf64>
  %m = hip.mul(%ctx) ins(%wide, %y : tensor<8xf64>, tensor<8xf64>)
      outs(%m_out : tensor<8xf64>) -> tensor<8xf64>
  %narrow_out = tensor.empty() : tensor<8xf32>
  %narrow = hip.cast(%ctx) ins(%m : tensor<8xf64>)
      outs(%narrow_out : tensor<8xf32>) {to = 1} : tensor<8xf32>
  %n_out = tensor.empty() : tensor<8xf32>
  %n = hip.neg(%ctx) ins(%narrow : tensor<8xf32>) outs(%n_out : tensor<8xf32>) : tensor<8xf32>
  %e_out = tensor.empty() : tensor<8xf32>
  %e = hip.exp(%ctx) ins(%n : tensor<8xf32>) outs(%e_out : tensor<8xf32>) : tensor<8xf32>
  return %e : tensor<8xf32>
}

// -----

// Booleans fuse as i1.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.less
// CHECK-NEXT:   hip.not
// CHECK-NEXT:   hip.and
// CHECK-NEXT:   hip.where
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>, %y: tensor<8xf32>, %keep: tensor<8xi1>)
    -> tensor<8xf32> {
  %less_out = tensor.empty() : tensor<8xi1>
  %less = hip.less(%ctx) ins(%x, %y : tensor<8xf32>, tensor<8xf32>)
      outs(%less_out : tensor<8xi1>) : tensor<8xi1>
  %not_out = tensor.empty() : tensor<8xi1>
  %not = hip.not(%ctx) ins(%less : tensor<8xi1>) outs(%not_out : tensor<8xi1>) : tensor<8xi1>
  %both_out = tensor.empty() : tensor<8xi1>
  %both = hip.and(%ctx) ins(%not, %keep : tensor<8xi1>, tensor<8xi1>)
      outs(%both_out : tensor<8xi1>) : tensor<8xi1>
  %z_out = tensor.empty() : tensor<8xf32>
  %z = hip.where(%ctx) ins(%both, %x, %y : tensor<8xi1>, tensor<8xf32>, tensor<8xf32>)
      outs(%z_out : tensor<8xf32>) : tensor<8xf32>
  return %z : tensor<8xf32>
}

// -----

// Imported ones, which are ui8, do not.
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.neg
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.abs
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
// CHECK-NEXT:   hip.less
// CHECK-NEXT:   hip.where
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %n_out = tensor.empty() : tensor<8xf32>
  %n = hip.neg(%ctx) ins(%x : tensor<8xf32>) outs(%n_out : tensor<8xf32>) : tensor<8xf32>
  %less_out = tensor.empty() : tensor<8xui8>
  %less = hip.less(%ctx) ins(%n, %y : tensor<8xf32>, tensor<8xf32>)
      outs(%less_out : tensor<8xui8>) : tensor<8xui8>
  %z_out = tensor.empty() : tensor<8xf32>
  %z = hip.where(%ctx) ins(%less, %x, %y : tensor<8xui8>, tensor<8xf32>, tensor<8xf32>)
      outs(%z_out : tensor<8xf32>) : tensor<8xf32>
  %a_out = tensor.empty() : tensor<8xf32>
  %a = hip.abs(%ctx) ins(%z : tensor<8xf32>) outs(%a_out : tensor<8xf32>) : tensor<8xf32>
  return %a : tensor<8xf32>
}

// -----

// Integer div and mod fuse from 32 bits up.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.cast
// CHECK-NEXT:   hip.div
// CHECK-NEXT:   hip.mod
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.constant
// CHECK-NEXT:   hip.div
// CHECK-NEXT:   hip.constant
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<4xi16>) -> tensor<4xi32> {
  %short = hip.constant {value = dense<[1, 2, 3, -4]> : tensor<4xi16>} : tensor<4xi16>
  %q_out = tensor.empty() : tensor<4xi16>
  %q = hip.div(%ctx) ins(%x, %short : tensor<4xi16>, tensor<4xi16>)
      outs(%q_out : tensor<4xi16>) : tensor<4xi16>
  %long = hip.constant {value = dense<[3, -3, 5, 7]> : tensor<4xi32>} : tensor<4xi32>
  %wide_out = tensor.empty() : tensor<4xi32>
  %wide = hip.cast(%ctx) ins(%q : tensor<4xi16>)
      outs(%wide_out : tensor<4xi32>) {to = 6} : tensor<4xi32>
  %r_out = tensor.empty() : tensor<4xi32>
  %r = hip.div(%ctx) ins(%wide, %long : tensor<4xi32>, tensor<4xi32>)
      outs(%r_out : tensor<4xi32>) : tensor<4xi32>
  %y_out = tensor.empty() : tensor<4xi32>
  %y = hip.mod(%ctx) ins(%r, %long : tensor<4xi32>, tensor<4xi32>)
      outs(%y_out : tensor<4xi32>) : tensor<4xi32>
  return %y : tensor<4xi32>
}

// -----

// mod with fmod = 1 never does.
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.constant
// CHECK-NEXT:   hip.mod
// CHECK-NEXT:   hip.constant
// CHECK-NEXT:   hip.mod
func.func @main_graph(%ctx: !hip.context, %i: tensor<4xi32>, %x: tensor<4xf32>)
    -> (tensor<4xi32>, tensor<4xf32>) {
  %three = hip.constant {value = dense<3> : tensor<i32>} : tensor<i32>
  %j_out = tensor.empty() : tensor<4xi32>
  %j = hip.mod(%ctx) ins(%i, %three : tensor<4xi32>, tensor<i32>)
      outs(%j_out : tensor<4xi32>) {fmod = 1} : tensor<4xi32>
  %half = hip.constant {value = dense<0.5> : tensor<f32>} : tensor<f32>
  %y_out = tensor.empty() : tensor<4xf32>
  %y = hip.mod(%ctx) ins(%x, %half : tensor<4xf32>, tensor<f32>)
      outs(%y_out : tensor<4xf32>) {fmod = 1} : tensor<4xf32>
  return %j, %y : tensor<4xi32>, tensor<4xf32>
}

// -----

// Pointwise ops that hip-ep does not list stay outside, like all other kinds of op.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.tanh
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.swish
// CHECK-NEXT:   hip.rocmlir
// CHECK-NEXT:   hip.pow
// CHECK-NEXT:   hip.miopen.softmax
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x8xf32>) -> tensor<2x8xf32> {
  %s_out = tensor.empty() : tensor<2x8xf32>
  %s = hip.swish(%ctx) ins(%x : tensor<2x8xf32>) outs(%s_out : tensor<2x8xf32>) : tensor<2x8xf32>
  %t_out = tensor.empty() : tensor<2x8xf32>
  %t = hip.tanh(%ctx) ins(%s : tensor<2x8xf32>) outs(%t_out : tensor<2x8xf32>) : tensor<2x8xf32>
  %p_out = tensor.empty() : tensor<2x8xf32>
  %p = hip.pow(%ctx) ins(%t : tensor<2x8xf32>)
      outs(%p_out : tensor<2x8xf32>) {exponent = 2.0} : tensor<2x8xf32>
  %y_out = tensor.empty() : tensor<2x8xf32>
  %y = hip.miopen.softmax(%ctx) ins(%p : tensor<2x8xf32>)
      outs(%y_out : tensor<2x8xf32>) -> tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}

// -----

// A result of rank 0 is not fusible.
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.exp
// CHECK-NEXT:   hip.add
func.func @main_graph(%ctx: !hip.context, %x: tensor<f32>) -> tensor<f32> {
  %e_out = tensor.empty() : tensor<f32>
  %e = hip.exp(%ctx) ins(%x : tensor<f32>) outs(%e_out : tensor<f32>) : tensor<f32>
  %y_out = tensor.empty() : tensor<f32>
  %y = hip.add(%ctx) ins(%e, %x : tensor<f32>, tensor<f32>)
      outs(%y_out : tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}

// -----

// Ops on 4-bit integers and 8-bit floats are valid, and are left to the host.
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.cast
// CHECK-NEXT:   hip.add
// CHECK-NEXT:   hip.cast
// CHECK-NEXT:   hip.exp
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> tensor<8xf8E5M2> {
  %n_out = tensor.empty() : tensor<8xi4>
  %n = hip.cast(%ctx) ins(%x : tensor<8xf32>) outs(%n_out : tensor<8xi4>) {to = 22 : i64} : tensor<8xi4>
  %s_out = tensor.empty() : tensor<8xi4>
  %s = hip.add(%ctx) ins(%n, %n : tensor<8xi4>, tensor<8xi4>)
      outs(%s_out : tensor<8xi4>) -> tensor<8xi4>
  %f_out = tensor.empty() : tensor<8xf8E5M2>
  %f = hip.cast(%ctx) ins(%s : tensor<8xi4>)
      outs(%f_out : tensor<8xf8E5M2>) {to = 19 : i64} : tensor<8xf8E5M2>
  %y_out = tensor.empty() : tensor<8xf8E5M2>
  %y = hip.exp(%ctx) ins(%f : tensor<8xf8E5M2>) outs(%y_out : tensor<8xf8E5M2>) : tensor<8xf8E5M2>
  return %y : tensor<8xf8E5M2>
}
