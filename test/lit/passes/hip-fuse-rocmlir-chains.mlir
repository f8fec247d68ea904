// RUN: rocfuse-opt --split-input-file --hip-fuse-rocmlir %s | rocfuse-opt --split-input-file \
// RUN:   | grep -E 'func.func|= hip|= tensor.(expand|collapse|reshape|extract)' | FileCheck %s

// With only the functions and their main ops left, every line is matched.

// A line of single-use ops is one kernel.
// CHECK:      func.func @rocMlir0
// CHECK-NEXT:   hip.mul
// CHECK-NEXT:   hip.sigmoid
// CHECK-NEXT:   hip.cast
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %a: tensor<3x5xf32>, %b: tensor<5xf32>)
    -> tensor<3x5xf16> {
  %m_out = tensor.empty() : tensor<3x5xf32>
  %m = hip.mul(%ctx) ins(%a, %b : tensor<3x5xf32>, tensor<5xf32>)
      outs(%m_out : tensor<3x5xf32>) -> tensor<3x5xf32>
  %s_out = tensor.empty() : tensor<3x5xf32>
  %s = hip.sigmoid(%ctx) ins(%m : tensor<3x5xf32>) outs(%s_out : tensor<3x5xf32>) : tensor<3x5xf32>
  %h_out = tensor.empty() : tensor<3x5xf16>
  %h = hip.cast(%ctx) ins(%s : tensor<3x5xf32>)
      outs(%h_out : tensor<3x5xf16>) {to = 10} : tensor<3x5xf16>
  return %h : tensor<3x5xf16>
}

// -----

// A value with two users ends its chain, and each user starts another.
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.exp
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.sigmoid
// CHECK-NEXT:   hip.mul
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   %[[E:.*]] = hip.rocmlir(%arg0) @rocMlir1 ins(%arg1 :
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0 ins(%[[E]] : tensor<8xf32>)
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> tensor<8xf32> {
  %e_out = tensor.empty() : tensor<8xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<8xf32>) outs(%e_out : tensor<8xf32>) : tensor<8xf32>
  %s_out = tensor.empty() : tensor<8xf32>
  %s = hip.sigmoid(%ctx) ins(%e : tensor<8xf32>) outs(%s_out : tensor<8xf32>) : tensor<8xf32>
  %y_out = tensor.empty() : tensor<8xf32>
  %y = hip.mul(%ctx) ins(%e, %s : tensor<8xf32>, tensor<8xf32>)
      outs(%y_out : tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// So does one op that uses it twice, and so does returning it.
// CHECK-NEXT: func.func @rocMlir2
// CHECK-NEXT:   hip.neg
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.mul
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.tanh
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir2
// CHECK-NEXT:   %[[M:.*]] = hip.rocmlir(%arg0) @rocMlir1
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0 ins(%[[M]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %n_out = tensor.empty() : tensor<8xf32>
  %n = hip.neg(%ctx) ins(%x : tensor<8xf32>) outs(%n_out : tensor<8xf32>) : tensor<8xf32>
  %m_out = tensor.empty() : tensor<8xf32>
  %m = hip.mul(%ctx) ins(%n, %n : tensor<8xf32>, tensor<8xf32>)
      outs(%m_out : tensor<8xf32>) -> tensor<8xf32>
  %t_out = tensor.empty() : tensor<8xf32>
  %t = hip.tanh(%ctx) ins(%m : tensor<8xf32>) outs(%t_out : tensor<8xf32>) : tensor<8xf32>
  return %m, %t : tensor<8xf32>, tensor<8xf32>
}

// -----

// A chain is no tree: where two meet, the later head goes on, whichever operand it feeds.
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.exp
// CHECK-NEXT:   hip.floor
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.abs
// CHECK-NEXT:   hip.sub
// CHECK-NEXT:   hip.neg
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   %[[F:.*]] = hip.rocmlir(%arg0) @rocMlir1 ins(%arg1 :
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0 ins(%arg2, %[[F]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %e_out = tensor.empty() : tensor<8xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<8xf32>) outs(%e_out : tensor<8xf32>) : tensor<8xf32>
  %a_out = tensor.empty() : tensor<8xf32>
  %a = hip.abs(%ctx) ins(%y : tensor<8xf32>) outs(%a_out : tensor<8xf32>) : tensor<8xf32>
  %f_out = tensor.empty() : tensor<8xf32>
  %f = hip.floor(%ctx) ins(%e : tensor<8xf32>) outs(%f_out : tensor<8xf32>) : tensor<8xf32>
  %s_out = tensor.empty() : tensor<8xf32>
  %s = hip.sub(%ctx) ins(%f, %a : tensor<8xf32>, tensor<8xf32>)
      outs(%s_out : tensor<8xf32>) : tensor<8xf32>
  %n_out = tensor.empty() : tensor<8xf32>
  %n = hip.neg(%ctx) ins(%s : tensor<8xf32>) outs(%n_out : tensor<8xf32>) : tensor<8xf32>
  return %n : tensor<8xf32>
}

// -----

// A transpose may be a middle step or the last one, but not the first.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.exp
// CHECK-NEXT:   hip.transpose
// CHECK-NEXT:   hip.add
// CHECK-NEXT:   hip.transpose
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   %[[T:.*]] = hip.transpose
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0 ins(%[[T]], %arg1 :
func.func @main_graph(%ctx: !hip.context, %x: tensor<3x5xf32>) -> tensor<5x3xf32> {
  %t_out = tensor.empty() : tensor<5x3xf32>
  %t = hip.transpose(%ctx) ins(%x : tensor<3x5xf32>)
      outs(%t_out : tensor<5x3xf32>) {perm = [1, 0]} : tensor<5x3xf32>
  %e_out = tensor.empty() : tensor<5x3xf32>
  %e = hip.exp(%ctx) ins(%t : tensor<5x3xf32>) outs(%e_out : tensor<5x3xf32>) : tensor<5x3xf32>
  %u_out = tensor.empty() : tensor<3x5xf32>
  %u = hip.transpose(%ctx) ins(%e : tensor<5x3xf32>)
      outs(%u_out : tensor<3x5xf32>) {perm = [1, 0]} : tensor<3x5xf32>
  %s_out = tensor.empty() : tensor<3x5xf32>
  %s = hip.add(%ctx) ins(%u, %x : tensor<3x5xf32>, tensor<3x5xf32>)
      outs(%s_out : tensor<3x5xf32>) -> tensor<3x5xf32>
  %v_out = tensor.empty() : tensor<5x3xf32>
  %v = hip.transpose(%ctx) ins(%s : tensor<3x5xf32>)
      outs(%v_out : tensor<5x3xf32>) {perm = [1, 0]} : tensor<5x3xf32>
  return %v : tensor<5x3xf32>
}

// -----

// Reshapes join between two steps. Those before the first and after the last stay outside.
// CHECK-NEXT: func.func @rocMlir0(%arg0: tensor<24xf32>) -> tensor<6x4xf32>
// CHECK-NEXT:   hip.exp
// CHECK-NEXT:   tensor.expand_shape
// CHECK-NEXT:   tensor.collapse_shape
// CHECK-NEXT:   hip.neg
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   tensor.collapse_shape %arg1
// CHECK-NEXT:   %[[R:.*]] = hip.rocmlir
// CHECK-NEXT:   tensor.collapse_shape %[[R]]
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x6xf32>) -> tensor<24xf32> {
  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<4x6xf32> into tensor<24xf32>
  %e_out = tensor.empty() : tensor<24xf32>
  %e = hip.exp(%ctx) ins(%flat : tensor<24xf32>) outs(%e_out : tensor<24xf32>) : tensor<24xf32>
  %cube = tensor.expand_shape %e [[0, 1, 2]] output_shape [2, 3, 4]
      : tensor<24xf32> into tensor<2x3x4xf32>
  %rows = tensor.collapse_shape %cube [[0, 1], [2]] : tensor<2x3x4xf32> into tensor<6x4xf32>
  %n_out = tensor.empty() : tensor<6x4xf32>
  %n = hip.neg(%ctx) ins(%rows : tensor<6x4xf32>) outs(%n_out : tensor<6x4xf32>) : tensor<6x4xf32>
  %y = tensor.collapse_shape %n [[0, 1]] : tensor<6x4xf32> into tensor<24xf32>
  return %y : tensor<24xf32>
}

// -----

// A reshape with two users is not passed.
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.exp
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.neg
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
// CHECK-NEXT:   tensor.collapse_shape
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x6xf32>) -> (tensor<24xf32>, tensor<24xf32>) {
  %e_out = tensor.empty() : tensor<4x6xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<4x6xf32>) outs(%e_out : tensor<4x6xf32>) : tensor<4x6xf32>
  %flat = tensor.collapse_shape %e [[0, 1]] : tensor<4x6xf32> into tensor<24xf32>
  %n_out = tensor.empty() : tensor<24xf32>
  %n = hip.neg(%ctx) ins(%flat : tensor<24xf32>) outs(%n_out : tensor<24xf32>) : tensor<24xf32>
  return %flat, %n : tensor<24xf32>, tensor<24xf32>
}

// -----

// A chain that loses its tail to another gives up the reshape that led there, but not a transpose.
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.exp
// CHECK-NEXT:   hip.transpose
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.abs
// CHECK-NEXT:   hip.add
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir1
// CHECK-NEXT:   tensor.collapse_shape
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x6xf32>, %y: tensor<24xf32>)
    -> tensor<24xf32> {
  %e_out = tensor.empty() : tensor<4x6xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<4x6xf32>) outs(%e_out : tensor<4x6xf32>) : tensor<4x6xf32>
  %t_out = tensor.empty() : tensor<6x4xf32>
  %t = hip.transpose(%ctx) ins(%e : tensor<4x6xf32>)
      outs(%t_out : tensor<6x4xf32>) {perm = [1, 0]} : tensor<6x4xf32>
  %flat = tensor.collapse_shape %t [[0, 1]] : tensor<6x4xf32> into tensor<24xf32>
  %a_out = tensor.empty() : tensor<24xf32>
  %a = hip.abs(%ctx) ins(%y : tensor<24xf32>) outs(%a_out : tensor<24xf32>) : tensor<24xf32>
  %s_out = tensor.empty() : tensor<24xf32>
  %s = hip.add(%ctx) ins(%flat, %a : tensor<24xf32>, tensor<24xf32>)
      outs(%s_out : tensor<24xf32>) -> tensor<24xf32>
  return %s : tensor<24xf32>
}

// -----

// tensor.reshape and slices end a chain.
// CHECK-NEXT: func.func @rocMlir2
// CHECK-NEXT:   hip.exp
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.neg
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.abs
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
// CHECK-NEXT:   tensor.reshape
// CHECK-NEXT:   hip.rocmlir
// CHECK-NEXT:   tensor.extract_slice
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x6xf32>) -> tensor<2x8xf32> {
  %e_out = tensor.empty() : tensor<4x6xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<4x6xf32>) outs(%e_out : tensor<4x6xf32>) : tensor<4x6xf32>
  %shape = arith.constant dense<[3, 8]> : tensor<2xindex>
  %r = tensor.reshape %e(%shape) : (tensor<4x6xf32>, tensor<2xindex>) -> tensor<3x8xf32>
  %n_out = tensor.empty() : tensor<3x8xf32>
  %n = hip.neg(%ctx) ins(%r : tensor<3x8xf32>) outs(%n_out : tensor<3x8xf32>) : tensor<3x8xf32>
  %part = tensor.extract_slice %n[1, 0] [2, 8] [1, 1] : tensor<3x8xf32> to tensor<2x8xf32>
  %a_out = tensor.empty() : tensor<2x8xf32>
  %a = hip.abs(%ctx) ins(%part : tensor<2x8xf32>) outs(%a_out : tensor<2x8xf32>) : tensor<2x8xf32>
  return %a : tensor<2x8xf32>
}

// -----

// A chain that only moves data is left alone.
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.cast
// CHECK-NEXT:   tensor.expand_shape
// CHECK-NEXT:   hip.transpose
// CHECK-NEXT:   hip.cast
func.func @main_graph(%ctx: !hip.context, %x: tensor<24xf32>) -> tensor<6x4xf32> {
  %c_out = tensor.empty() : tensor<24xf32>
  %c = hip.cast(%ctx) ins(%x : tensor<24xf32>)
      outs(%c_out : tensor<24xf32>) {to = 1} : tensor<24xf32>
  %rows = tensor.expand_shape %c [[0, 1]] output_shape [4, 6] : tensor<24xf32> into tensor<4x6xf32>
  %t_out = tensor.empty() : tensor<6x4xf32>
  %t = hip.transpose(%ctx) ins(%rows : tensor<4x6xf32>)
      outs(%t_out : tensor<6x4xf32>) {perm = [1, 0]} : tensor<6x4xf32>
  %d_out = tensor.empty() : tensor<6x4xf32>
  %d = hip.cast(%ctx) ins(%t : tensor<6x4xf32>)
      outs(%d_out : tensor<6x4xf32>) {to = 1} : tensor<6x4xf32>
  return %d : tensor<6x4xf32>
}

// -----

// One op that computes makes a kernel of it.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.cast
// CHECK-NEXT:   hip.transpose
// CHECK-NEXT:   hip.cast
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x6xf32>) -> tensor<6x4xf16> {
  %c_out = tensor.empty() : tensor<4x6xf32>
  %c = hip.cast(%ctx) ins(%x : tensor<4x6xf32>)
      outs(%c_out : tensor<4x6xf32>) {to = 1} : tensor<4x6xf32>
  %t_out = tensor.empty() : tensor<6x4xf32>
  %t = hip.transpose(%ctx) ins(%c : tensor<4x6xf32>)
      outs(%t_out : tensor<6x4xf32>) {perm = [1, 0]} : tensor<6x4xf32>
  %d_out = tensor.empty() : tensor<6x4xf16>
  %d = hip.cast(%ctx) ins(%t : tensor<6x4xf32>)
      outs(%d_out : tensor<6x4xf16>) {to = 10} : tensor<6x4xf16>
  return %d : tensor<6x4xf16>
}

// -----

// A kernel that amounts to a copy is outlined too.
// CHECK-NEXT: func.func @rocMlir0(%arg0: tensor<8xf16>) -> tensor<8xf16>
// CHECK-NEXT:   hip.max(%0) ins(%arg0, %arg0 :
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0 ins(%arg1 : tensor<8xf16>)
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf16>) -> tensor<8xf16> {
  %y_out = tensor.empty() : tensor<8xf16>
  %y = hip.max(%ctx) ins(%x, %x : tensor<8xf16>, tensor<8xf16>)
      outs(%y_out : tensor<8xf16>) : tensor<8xf16>
  return %y : tensor<8xf16>
}

// -----

// Dead ops are dropped, and their uses end no chain.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.exp
// CHECK-NEXT:   hip.neg
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %e_out = tensor.empty() : tensor<4x4xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<4x4xf32>) outs(%e_out : tensor<4x4xf32>) : tensor<4x4xf32>
  %w = hip.constant {value = dense<2.0> : tensor<4x4xf32>} : tensor<4x4xf32>
  %unused_out = tensor.empty() : tensor<4x4xf32>
  %unused = hip.matmul(%ctx) ins(%e, %w : tensor<4x4xf32>, tensor<4x4xf32>)
      outs(%unused_out : tensor<4x4xf32>) : tensor<4x4xf32>
  %also_unused_out = tensor.empty() : tensor<4x4xf32>
  %also_unused = hip.abs(%ctx) ins(%unused : tensor<4x4xf32>)
      outs(%also_unused_out : tensor<4x4xf32>) : tensor<4x4xf32>
  %n_out = tensor.empty() : tensor<4x4xf32>
  %n = hip.neg(%ctx) ins(%e : tensor<4x4xf32>) outs(%n_out : tensor<4x4xf32>) : tensor<4x4xf32>
  return %n : tensor<4x4xf32>
}

// -----

// A tensor with no elements is static like any other.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.add
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<0x4xf32>, %y: tensor<4xf32>)
    -> tensor<0x4xf32> {
  %s_out = tensor.empty() : tensor<0x4xf32>
  %s = hip.add(%ctx) ins(%x, %y : tensor<0x4xf32>, tensor<4xf32>)
      outs(%s_out : tensor<0x4xf32>) -> tensor<0x4xf32>
  return %s : tensor<0x4xf32>
}
