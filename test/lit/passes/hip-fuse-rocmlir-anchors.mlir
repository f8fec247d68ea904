// RUN: rocfuse-opt --split-input-file --hip-fuse-rocmlir %s | rocfuse-opt --split-input-file \
// RUN:   | grep -E 'func.func|= hip|= tensor.(expand|collapse|reshape|extract)' | FileCheck %s

// With only the functions and their main ops left, every line is matched.

// An anchor is outlined even with no epilogue. It takes no prologue, and no other anchor.
// CHECK:      func.func @rocMlir2
// CHECK-NEXT:   hip.abs
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.matmul
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.gemm
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir2
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir1
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x8xf32>, %w: tensor<8x8xf32>)
    -> tensor<4x8xf32> {
  %a_out = tensor.empty() : tensor<4x8xf32>
  %a = hip.abs(%ctx) ins(%x : tensor<4x8xf32>) outs(%a_out : tensor<4x8xf32>) : tensor<4x8xf32>
  %p_out = tensor.empty() : tensor<4x8xf32>
  %p = hip.matmul(%ctx) ins(%a, %w : tensor<4x8xf32>, tensor<8x8xf32>)
      outs(%p_out : tensor<4x8xf32>) : tensor<4x8xf32>
  %q_out = tensor.empty() : tensor<4x8xf32>
  %q = hip.gemm(%ctx) ins(%p, %w : tensor<4x8xf32>, tensor<8x8xf32>)
      outs(%q_out : tensor<4x8xf32>) {transB = 1} : tensor<4x8xf32>
  return %q : tensor<4x8xf32>
}

// -----

// A convolution keeps its epilogue, through a transpose and a reshape.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.conv
// CHECK-NEXT:   hip.silu
// CHECK-NEXT:   hip.transpose
// CHECK-NEXT:   tensor.collapse_shape
// CHECK-NEXT:   hip.add
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0 ins(%arg1, %arg2, %arg3 :
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x2x3x3xf16>, %w: tensor<4x2x1x1xf16>,
                      %shift: tensor<4xf16>) -> tensor<9x4xf16> {
  %c_out = tensor.empty() : tensor<1x4x3x3xf16>
  %c = hip.conv(%ctx) ins(%x, %w : tensor<1x2x3x3xf16>, tensor<4x2x1x1xf16>)
      outs(%c_out : tensor<1x4x3x3xf16>)
      {dilations = [1, 1], group = 1, kernel_shape = [1, 1], pads = [0, 0, 0, 0], strides = [1, 1]}
      : tensor<1x4x3x3xf16>
  %s_out = tensor.empty() : tensor<1x4x3x3xf16>
  %s = hip.silu(%ctx) ins(%c : tensor<1x4x3x3xf16>)
      outs(%s_out : tensor<1x4x3x3xf16>) -> tensor<1x4x3x3xf16>
  %t_out = tensor.empty() : tensor<1x3x3x4xf16>
  %t = hip.transpose(%ctx) ins(%s : tensor<1x4x3x3xf16>)
      outs(%t_out : tensor<1x3x3x4xf16>) {perm = [0, 2, 3, 1]} : tensor<1x3x3x4xf16>
  %rows = tensor.collapse_shape %t [[0, 1, 2], [3]] : tensor<1x3x3x4xf16> into tensor<9x4xf16>
  %y_out = tensor.empty() : tensor<9x4xf16>
  %y = hip.add(%ctx) ins(%rows, %shift : tensor<9x4xf16>, tensor<4xf16>)
      outs(%y_out : tensor<9x4xf16>) -> tensor<9x4xf16>
  return %y : tensor<9x4xf16>
}

// -----

// The anchor reaches the add through exp and takes it from the cast, although that comes later.
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.cast
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.conv
// CHECK-NEXT:   hip.exp
// CHECK-NEXT:   hip.add
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   %[[SKIP:.*]] = hip.rocmlir(%arg0) @rocMlir1 ins(%arg3 :
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0 ins(%arg1, %arg2, %[[SKIP]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x2x3x3xf32>, %w: tensor<4x2x1x1xf32>,
                      %skip: tensor<1x4x3x3xf16>) -> tensor<1x4x3x3xf32> {
  %c_out = tensor.empty() : tensor<1x4x3x3xf32>
  %c = hip.conv(%ctx) ins(%x, %w : tensor<1x2x3x3xf32>, tensor<4x2x1x1xf32>)
      outs(%c_out : tensor<1x4x3x3xf32>)
      {dilations = [1, 1], group = 1, kernel_shape = [1, 1], pads = [0, 0, 0, 0], strides = [1, 1]}
      : tensor<1x4x3x3xf32>
  %e_out = tensor.empty() : tensor<1x4x3x3xf32>
  %e = hip.exp(%ctx) ins(%c : tensor<1x4x3x3xf32>)
      outs(%e_out : tensor<1x4x3x3xf32>) : tensor<1x4x3x3xf32>
  %wide_out = tensor.empty() : tensor<1x4x3x3xf32>
  %wide = hip.cast(%ctx) ins(%skip : tensor<1x4x3x3xf16>)
      outs(%wide_out : tensor<1x4x3x3xf32>) {to = 1} : tensor<1x4x3x3xf32>
  %y_out = tensor.empty() : tensor<1x4x3x3xf32>
  %y = hip.add(%ctx) ins(%wide, %e : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>)
      outs(%y_out : tensor<1x4x3x3xf32>) -> tensor<1x4x3x3xf32>
  return %y : tensor<1x4x3x3xf32>
}

// -----

// A whole prefix that comes earlier becomes one kernel as well.
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.abs
// CHECK-NEXT:   hip.sqrt
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.gemm
// CHECK-NEXT:   hip.mul
// CHECK-NEXT:   hip.tanh
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir1
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x8xf32>, %w: tensor<8x6xf32>,
                      %scale: tensor<6xf32>) -> tensor<4x6xf32> {
  %a_out = tensor.empty() : tensor<6xf32>
  %a = hip.abs(%ctx) ins(%scale : tensor<6xf32>) outs(%a_out : tensor<6xf32>) : tensor<6xf32>
  %r_out = tensor.empty() : tensor<6xf32>
  %r = hip.sqrt(%ctx) ins(%a : tensor<6xf32>) outs(%r_out : tensor<6xf32>) : tensor<6xf32>
  %p_out = tensor.empty() : tensor<4x6xf32>
  %p = hip.gemm(%ctx) ins(%x, %w : tensor<4x8xf32>, tensor<8x6xf32>)
      outs(%p_out : tensor<4x6xf32>) : tensor<4x6xf32>
  %m_out = tensor.empty() : tensor<4x6xf32>
  %m = hip.mul(%ctx) ins(%p, %r : tensor<4x6xf32>, tensor<6xf32>)
      outs(%m_out : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y_out = tensor.empty() : tensor<4x6xf32>
  %y = hip.tanh(%ctx) ins(%m : tensor<4x6xf32>) outs(%y_out : tensor<4x6xf32>) : tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}

// -----

// A prefix that is left only moving data stays in the graph.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.matmul
// CHECK-NEXT:   hip.add
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.cast
// CHECK-NEXT:   hip.transpose
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %p_out = tensor.empty() : tensor<4x4xf32>
  %p = hip.matmul(%ctx) ins(%x, %x : tensor<4x4xf32>, tensor<4x4xf32>)
      outs(%p_out : tensor<4x4xf32>) : tensor<4x4xf32>
  %c_out = tensor.empty() : tensor<4x4xf32>
  %c = hip.cast(%ctx) ins(%x : tensor<4x4xf32>)
      outs(%c_out : tensor<4x4xf32>) {to = 1} : tensor<4x4xf32>
  %t_out = tensor.empty() : tensor<4x4xf32>
  %t = hip.transpose(%ctx) ins(%c : tensor<4x4xf32>)
      outs(%t_out : tensor<4x4xf32>) {perm = [1, 0]} : tensor<4x4xf32>
  %y_out = tensor.empty() : tensor<4x4xf32>
  %y = hip.add(%ctx) ins(%p, %t : tensor<4x4xf32>, tensor<4x4xf32>)
      outs(%y_out : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// -----

// Where two anchors meet the later goes on. The other keeps what lies before.
// CHECK-NEXT: func.func @rocMlir1
// CHECK-NEXT:   hip.matmul
// CHECK-NEXT:   hip.neg
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.gemm
// CHECK-NEXT:   hip.add
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir1
// CHECK-NEXT:   hip.rocmlir(%arg0) @rocMlir0
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x8xbf16>, %v: tensor<8x6xbf16>,
                      %w: tensor<8x6xbf16>) -> tensor<4x6xbf16> {
  %p_out = tensor.empty() : tensor<4x6xbf16>
  %p = hip.matmul(%ctx) ins(%x, %v : tensor<4x8xbf16>, tensor<8x6xbf16>)
      outs(%p_out : tensor<4x6xbf16>) : tensor<4x6xbf16>
  %q_out = tensor.empty() : tensor<4x6xbf16>
  %q = hip.gemm(%ctx) ins(%x, %w : tensor<4x8xbf16>, tensor<8x6xbf16>)
      outs(%q_out : tensor<4x6xbf16>) : tensor<4x6xbf16>
  %n_out = tensor.empty() : tensor<4x6xbf16>
  %n = hip.neg(%ctx) ins(%p : tensor<4x6xbf16>) outs(%n_out : tensor<4x6xbf16>) : tensor<4x6xbf16>
  %y_out = tensor.empty() : tensor<4x6xbf16>
  %y = hip.add(%ctx) ins(%n, %q : tensor<4x6xbf16>, tensor<4x6xbf16>)
      outs(%y_out : tensor<4x6xbf16>) -> tensor<4x6xbf16>
  return %y : tensor<4x6xbf16>
}

// -----

// An epilogue may broadcast the product to a larger shape.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.matmul
// CHECK-NEXT:   hip.sub
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x8xf32>, %w: tensor<8x1xf32>,
                      %z: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %p_out = tensor.empty() : tensor<4x1xf32>
  %p = hip.matmul(%ctx) ins(%x, %w : tensor<4x8xf32>, tensor<8x1xf32>)
      outs(%p_out : tensor<4x1xf32>) : tensor<4x1xf32>
  %y_out = tensor.empty() : tensor<2x4x3xf32>
  %y = hip.sub(%ctx) ins(%z, %p : tensor<2x4x3xf32>, tensor<4x1xf32>)
      outs(%y_out : tensor<2x4x3xf32>) : tensor<2x4x3xf32>
  return %y : tensor<2x4x3xf32>
}

// -----

// The types that end a chain do not bar an anchor.
// CHECK-NEXT: func.func @rocMlir0
// CHECK-NEXT:   hip.matmul
// CHECK-NEXT: func.func @main_graph
// CHECK-NEXT:   hip.rocmlir
// CHECK-NEXT:   hip.neg
func.func @main_graph(%ctx: !hip.context, %x: tensor<4x4xf64>) -> tensor<4x4xf64> {
  %p_out = tensor.empty() : tensor<4x4xf64>
  %p = hip.matmul(%ctx) ins(%x, %x : tensor<4x4xf64>, tensor<4x4xf64>)
      outs(%p_out : tensor<4x4xf64>) : tensor<4x4xf64>
  %y_out = tensor.empty() : tensor<4x4xf64>
  %y = hip.neg(%ctx) ins(%p : tensor<4x4xf64>) outs(%y_out : tensor<4x4xf64>) : tensor<4x4xf64>
  return %y : tensor<4x4xf64>
}
