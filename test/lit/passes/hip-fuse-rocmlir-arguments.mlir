// RUN: rocfuse-opt --split-input-file --hip-fuse-rocmlir %s | rocfuse-opt --split-input-file \
// RUN:   | FileCheck %s

// The head's inputs come first, then each step's, and a repeated value keeps its first place.
// CHECK: func.func @rocMlir0(%arg0: tensor<4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<4xi1>,
// CHECK-SAME: %arg3: tensor<3x1xf32>) ->
// CHECK:   %[[S:.*]] = hip.sub(%0) ins(%arg0, %arg1 :
// CHECK:   %[[W:.*]] = hip.where(%0) ins(%arg2, %arg3, %[[S]] :
// CHECK:   = hip.mul(%0) ins(%arg1, %[[W]] :
// CHECK: func.func @main_graph
// CHECK:   = hip.rocmlir(%arg0) @rocMlir0 ins(%arg4, %arg2, %arg3, %arg1 :
func.func @main_graph(%ctx: !hip.context, %a: tensor<3x1xf32>, %b: tensor<3x4xf32>,
                      %c: tensor<4xi1>, %d: tensor<4xf32>) -> tensor<3x4xf32> {
  %s_out = tensor.empty() : tensor<3x4xf32>
  %s = hip.sub(%ctx) ins(%d, %b : tensor<4xf32>, tensor<3x4xf32>)
      outs(%s_out : tensor<3x4xf32>) : tensor<3x4xf32>
  %w_out = tensor.empty() : tensor<3x4xf32>
  %w = hip.where(%ctx) ins(%c, %a, %s : tensor<4xi1>, tensor<3x1xf32>, tensor<3x4xf32>)
      outs(%w_out : tensor<3x4xf32>) : tensor<3x4xf32>
  %y_out = tensor.empty() : tensor<3x4xf32>
  %y = hip.mul(%ctx) ins(%b, %w : tensor<3x4xf32>, tensor<3x4xf32>)
      outs(%y_out : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// -----

// Only a rank-0 hip.constant is copied in. A splat, a tensor<1xT> and an arith.constant are passed.
// CHECK: func.func @rocMlir0(%arg0: tensor<8xf32>, %arg1: tensor<8xf32>, %arg2: tensor<1xf32>,
// CHECK-SAME: %arg3: tensor<1xf32>) ->
// CHECK:   = hip.constant {value = dense<2.000000e+00> : tensor<f32>}
// CHECK:   = hip.mul
// CHECK:   = hip.add
// CHECK:   = hip.sub
// CHECK:   = hip.min
// CHECK: func.func @main_graph
// CHECK:   = hip.constant {value = dense<3.000000e+00> : tensor<8xf32>}
// CHECK:   = hip.constant {value = dense<4.000000e+00> : tensor<1xf32>}
// CHECK:   arith.constant dense<5.000000e-01> : tensor<f32>
// CHECK:   = hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> tensor<8xf32> {
  %scalar = hip.constant {value = dense<2.0> : tensor<f32>} : tensor<f32>
  %splat = hip.constant {value = dense<3.0> : tensor<8xf32>} : tensor<8xf32>
  %single = hip.constant {value = dense<4.0> : tensor<1xf32>} : tensor<1xf32>
  %upstream = arith.constant dense<0.5> : tensor<f32>
  %m_out = tensor.empty() : tensor<8xf32>
  %m = hip.mul(%ctx) ins(%x, %scalar : tensor<8xf32>, tensor<f32>)
      outs(%m_out : tensor<8xf32>) -> tensor<8xf32>
  %a_out = tensor.empty() : tensor<8xf32>
  %a = hip.add(%ctx) ins(%m, %splat : tensor<8xf32>, tensor<8xf32>)
      outs(%a_out : tensor<8xf32>) -> tensor<8xf32>
  %s_out = tensor.empty() : tensor<8xf32>
  %s = hip.sub(%ctx) ins(%a, %single : tensor<8xf32>, tensor<1xf32>)
      outs(%s_out : tensor<8xf32>) : tensor<8xf32>
  %y_out = tensor.empty() : tensor<8xf32>
  %y = hip.min(%ctx) ins(%s, %upstream : tensor<8xf32>, tensor<f32>)
      outs(%y_out : tensor<8xf32>) : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// A shared scalar is copied into each kernel, and stays for the op outside.
// CHECK: func.func @rocMlir1(%arg0: tensor<8xf32>) ->
// CHECK:   = hip.constant
// CHECK:   = hip.add
// CHECK: func.func @rocMlir0(%arg0: tensor<8xf32>) ->
// CHECK:   = hip.constant
// CHECK:   = hip.mul
// CHECK: func.func @main_graph
// CHECK:   = hip.constant
// CHECK:   = hip.rocmlir
// CHECK:   = hip.prelu
// CHECK:   = hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> tensor<8xf32> {
  %k = hip.constant {value = dense<0.25> : tensor<f32>} : tensor<f32>
  %a_out = tensor.empty() : tensor<8xf32>
  %a = hip.add(%ctx) ins(%x, %k : tensor<8xf32>, tensor<f32>)
      outs(%a_out : tensor<8xf32>) -> tensor<8xf32>
  %p_out = tensor.empty() : tensor<8xf32>
  %p = hip.prelu(%ctx) ins(%a, %k : tensor<8xf32>, tensor<f32>)
      outs(%p_out : tensor<8xf32>) : tensor<8xf32>
  %y_out = tensor.empty() : tensor<8xf32>
  %y = hip.mul(%ctx) ins(%p, %k : tensor<8xf32>, tensor<f32>)
      outs(%y_out : tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// Other rank-0 inputs cross as tensor<1xT>, which the ops inside read directly.
// CHECK:      func.func @rocMlir0({{.*}}, %arg2: tensor<1xf32>, %arg3: tensor<1xf32>) ->
// CHECK:        = hip.gemm(%0) ins(%arg0, %arg1, %arg2 : {{.*}}, tensor<1xf32>)
// CHECK:        = hip.min(%0) ins(%{{.*}}, %arg3 : tensor<2x4xf32>, tensor<1xf32>)
// CHECK:      func.func @main_graph
// CHECK:        %[[LIMIT:.*]] = hip.abs
// CHECK:        %[[ONE:.*]] = arith.constant dense<1> : tensor<1xindex>
// CHECK-NEXT:   %[[C:.*]] = tensor.reshape %arg3(%[[ONE]]) : {{.*}} -> tensor<1xf32>
// CHECK-NEXT:   %[[L:.*]] = tensor.reshape %[[LIMIT]](%[[ONE]])
// CHECK-NEXT:   = hip.rocmlir(%arg0) @rocMlir0 ins(%arg1, %arg2, %[[C]], %[[L]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x3xf32>, %w: tensor<3x4xf32>, %c: tensor<f32>)
    -> tensor<2x4xf32> {
  %limit_out = tensor.empty() : tensor<f32>
  %limit = hip.abs(%ctx) ins(%c : tensor<f32>) outs(%limit_out : tensor<f32>) : tensor<f32>
  %p_out = tensor.empty() : tensor<2x4xf32>
  %p = hip.gemm(%ctx) ins(%x, %w, %c : tensor<2x3xf32>, tensor<3x4xf32>, tensor<f32>)
      outs(%p_out : tensor<2x4xf32>) : tensor<2x4xf32>
  %y_out = tensor.empty() : tensor<2x4xf32>
  %y = hip.min(%ctx) ins(%p, %limit : tensor<2x4xf32>, tensor<f32>)
      outs(%y_out : tensor<2x4xf32>) : tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// A chain may pass through rank 0 by a reshape.
// CHECK: func.func @rocMlir0
// CHECK:   = hip.matmul
// CHECK:   %[[DOT:.*]] = tensor.collapse_shape %{{.*}} into tensor<f32>
// CHECK:   = hip.mul(%0) ins(%arg0, %[[DOT]] : tensor<1x8xf32>, tensor<f32>)
// CHECK: func.func @main_graph
// CHECK:   = hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x8xf32>, %y: tensor<8x1xf32>)
    -> tensor<1x8xf32> {
  %p_out = tensor.empty() : tensor<1x1xf32>
  %p = hip.matmul(%ctx) ins(%x, %y : tensor<1x8xf32>, tensor<8x1xf32>)
      outs(%p_out : tensor<1x1xf32>) : tensor<1x1xf32>
  %dot = tensor.collapse_shape %p [] : tensor<1x1xf32> into tensor<f32>
  %z_out = tensor.empty() : tensor<1x8xf32>
  %z = hip.mul(%ctx) ins(%x, %dot : tensor<1x8xf32>, tensor<f32>)
      outs(%z_out : tensor<1x8xf32>) -> tensor<1x8xf32>
  return %z : tensor<1x8xf32>
}

// -----

// Callers' buffers follow all inputs, and the last op's is the dispatch's destination.
// CHECK: func.func @rocMlir0
// CHECK:   = hip.exp(%0) ins(%arg0 : tensor<8xf32>) outs(%arg2 :
// CHECK:   = hip.add(%0) ins(%{{.*}}, %arg1 : {{.*}}) outs(%arg3 :
// CHECK: func.func @main_graph
// CHECK:   = hip.rocmlir(%arg0) @rocMlir0 ins(%arg3, %arg4, %arg1, %arg2 : {{.*}}) outs(%arg2 :
func.func @main_graph(%ctx: !hip.context, %scratch: tensor<8xf32>, %out: tensor<8xf32>,
                      %x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %e = hip.exp(%ctx) ins(%x : tensor<8xf32>) outs(%scratch : tensor<8xf32>) : tensor<8xf32>
  %z = hip.add(%ctx) ins(%e, %y : tensor<8xf32>, tensor<8xf32>)
      outs(%out : tensor<8xf32>) -> tensor<8xf32>
  return %z : tensor<8xf32>
}

// -----

// A view of a caller's buffer is made again inside.
// CHECK:      func.func @rocMlir0(%arg0: tensor<2x4xf32>, %arg1: tensor<8xf32>) ->
// CHECK:        %[[VIEW:.*]] = tensor.expand_shape %arg1
// CHECK-NEXT:   = hip.exp(%0) ins(%arg0 : tensor<2x4xf32>) outs(%[[VIEW]] :
// CHECK:      func.func @main_graph
// CHECK-NEXT:   %[[OUT:.*]] = tensor.expand_shape %arg2
// CHECK-NEXT:   = hip.rocmlir(%arg0) @rocMlir0 ins(%arg1, %arg2 : {{.*}}) outs(%[[OUT]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x4xf32>, %buffer: tensor<8xf32>)
    -> tensor<2x4xf32> {
  %out = tensor.expand_shape %buffer [[0, 1]] output_shape [2, 4]
      : tensor<8xf32> into tensor<2x4xf32>
  %y = hip.exp(%ctx) ins(%x : tensor<2x4xf32>) outs(%out : tensor<2x4xf32>) : tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// A 1-D convolution as the importer writes it: 2-D, between reshapes, with an expanded destination.
// CHECK:      func.func @rocMlir0(%arg0: tensor<1x2x1x5xf32>, %arg1: tensor<4x2x1x1xf32>) ->
// CHECK:        %[[EMPTY:.*]] = tensor.empty() : tensor<1x4x5xf32>
// CHECK-NEXT:   %[[OUT:.*]] = tensor.expand_shape %[[EMPTY]]
// CHECK-NEXT:   = hip.conv(%0) {{.*}} outs(%[[OUT]] :
// CHECK-NEXT:   tensor.collapse_shape
// CHECK:        = hip.tanh
// CHECK:      func.func @main_graph
// CHECK-NEXT:   tensor.expand_shape %arg1
// CHECK-NEXT:   tensor.empty() : tensor<1x4x5xf32>
// CHECK-NEXT:   = hip.rocmlir
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x2x5xf32>, %w: tensor<4x2x1x1xf32>)
    -> tensor<1x4x5xf32> {
  %x2 = tensor.expand_shape %x [[0], [1], [2, 3]] output_shape [1, 2, 1, 5]
      : tensor<1x2x5xf32> into tensor<1x2x1x5xf32>
  %out = tensor.empty() : tensor<1x4x5xf32>
  %out2 = tensor.expand_shape %out [[0], [1], [2, 3]] output_shape [1, 4, 1, 5]
      : tensor<1x4x5xf32> into tensor<1x4x1x5xf32>
  %c2 = hip.conv(%ctx) ins(%x2, %w : tensor<1x2x1x5xf32>, tensor<4x2x1x1xf32>)
      outs(%out2 : tensor<1x4x1x5xf32>)
      {dilations = [1, 1], group = 1, kernel_shape = [1, 1], pads = [0, 0, 0, 0], strides = [1, 1]}
      : tensor<1x4x1x5xf32>
  %c = tensor.collapse_shape %c2 [[0], [1], [2, 3]] : tensor<1x4x1x5xf32> into tensor<1x4x5xf32>
  %y_out = tensor.empty() : tensor<1x4x5xf32>
  %y = hip.tanh(%ctx) ins(%c : tensor<1x4x5xf32>)
      outs(%y_out : tensor<1x4x5xf32>) : tensor<1x4x5xf32>
  return %y : tensor<1x4x5xf32>
}

// -----

// Not so one of a rank-0 buffer, which would arrive with another rank.
// CHECK:      func.func @rocMlir0(%arg0: tensor<1x1xf32>, %arg1: tensor<1x1xf32>) ->
// CHECK-NEXT:   ub.poison
// CHECK-NEXT:   = hip.exp(%0) ins(%arg0 : tensor<1x1xf32>) outs(%arg1 :
// CHECK:      func.func @main_graph
// CHECK-NEXT:   %[[OUT:.*]] = tensor.expand_shape %arg2
// CHECK-NEXT:   = hip.rocmlir(%arg0) @rocMlir0 ins(%arg1, %[[OUT]] : {{.*}}) outs(%[[OUT]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<1x1xf32>, %buffer: tensor<f32>)
    -> tensor<1x1xf32> {
  %out = tensor.expand_shape %buffer [] output_shape [1, 1] : tensor<f32> into tensor<1x1xf32>
  %y = hip.exp(%ctx) ins(%x : tensor<1x1xf32>) outs(%out : tensor<1x1xf32>) : tensor<1x1xf32>
  return %y : tensor<1x1xf32>
}

// -----

// Being a destination is a use, but no step of a chain. The value is passed and not recomputed.
// CHECK: func.func @rocMlir1
// CHECK:   = hip.exp
// CHECK: func.func @rocMlir0
// CHECK:   = hip.neg(%0) ins(%arg0 : tensor<8xf32>) outs(%arg1 :
// CHECK: func.func @main_graph
// CHECK:   %[[E:.*]] = hip.rocmlir(%arg0) @rocMlir1
// CHECK:   = hip.rocmlir(%arg0) @rocMlir0 ins(%arg1, %[[E]] : {{.*}}) outs(%[[E]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> tensor<8xf32> {
  %e_out = tensor.empty() : tensor<8xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<8xf32>) outs(%e_out : tensor<8xf32>) : tensor<8xf32>
  %y = hip.neg(%ctx) ins(%x : tensor<8xf32>) outs(%e : tensor<8xf32>) : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// Destinations that cse has merged.
// CHECK:      func.func @rocMlir1(%arg0: tensor<8xf32>) ->
// CHECK:        %[[A:.*]] = tensor.empty
// CHECK-NEXT:   = hip.exp(%0) {{.*}} outs(%[[A]] :
// CHECK-NEXT:   = hip.neg(%0) {{.*}} outs(%[[A]] :
// CHECK:      func.func @rocMlir0(%arg0: tensor<8xf32>) ->
// CHECK:        %[[B:.*]] = tensor.empty
// CHECK-NEXT:   = hip.abs(%0) {{.*}} outs(%[[B]] :
// CHECK:      func.func @main_graph
// CHECK-NEXT:   %[[OUT:.*]] = tensor.empty
// CHECK-NEXT:   = hip.rocmlir(%arg0) @rocMlir1 {{.*}} outs(%[[OUT]] :
// CHECK-NEXT:   = hip.rocmlir(%arg0) @rocMlir0 {{.*}} outs(%[[OUT]] :
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %out = tensor.empty() : tensor<8xf32>
  %e = hip.exp(%ctx) ins(%x : tensor<8xf32>) outs(%out : tensor<8xf32>) : tensor<8xf32>
  %n = hip.neg(%ctx) ins(%e : tensor<8xf32>) outs(%out : tensor<8xf32>) : tensor<8xf32>
  %a = hip.abs(%ctx) ins(%x : tensor<8xf32>) outs(%out : tensor<8xf32>) : tensor<8xf32>
  return %n, %a : tensor<8xf32>, tensor<8xf32>
}
