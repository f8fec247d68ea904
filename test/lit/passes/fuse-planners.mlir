// RUN: rocfuse-opt --arch gfx942 --fuse=planner=chains %s | FileCheck %s --check-prefix=CHAINS
// RUN: rocfuse-opt --arch gfx942 --fuse=planner=chains --fuse %s | FileCheck %s --check-prefix=CHAINS
// RUN: rocfuse-opt --fuse=planner=none %s | FileCheck %s --check-prefix=NONE
// RUN: not rocfuse-opt --fuse=planner=best %s 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// CHAINS:      func.func @conv_add_max_0({{.*}} attributes {rock.arch = "gfx942", rock.kernel}
// CHAINS-NEXT:   ub.poison : !hip.context
// CHAINS:      func.func @global_pool_1(
// CHAINS:      func.func @softmax_2(
// CHAINS:      func.func @main_graph
// CHAINS-NEXT:   %0 = tensor.empty() : tensor<1x4x3x3xf32>
// CHAINS-NEXT:   %1 = rocfuse.dispatch(%arg0) @conv_add_max_0 ins(%arg1, %arg2, %arg3 : {{.*}}) outs(%0 :
// CHAINS-NEXT:   %2 = tensor.empty() : tensor<1x4x1x1xf32>
// CHAINS-NEXT:   %3 = rocfuse.dispatch(%arg0) @global_pool_1 ins(%1 : {{.*}}) outs(%2 :
// CHAINS-NEXT:   %[[ROW:.*]] = tensor.collapse_shape %3
// CHAINS-NEXT:   %4 = tensor.empty() : tensor<1x4xf32>
// CHAINS-NEXT:   %5 = rocfuse.dispatch(%arg0) @softmax_2 ins(%[[ROW]] : {{.*}}) outs(%4 :
// CHAINS-NEXT:   return %5

// NONE:     func.func @main_graph
// NONE:       @conv_0 ins
// NONE:       @add_1 ins
// NONE:       @max_2 ins
// NONE:       @global_pool_3 ins
// NONE:       tensor.collapse_shape
// NONE:       @softmax_4 ins
// NONE-NEXT:  return

// UNKNOWN: error: unknown fusion planner 'best'; known: graph, chains, none

func.func @main_graph(%ctx: !hip.context, %x: tensor<1x2x3x3xf32>, %w: tensor<4x2x1x1xf32>,
                      %skip: tensor<1x4x3x3xf32>) -> tensor<1x4xf32> {
  %c_out = tensor.empty() : tensor<1x4x3x3xf32>
  %c = hip.conv(%ctx) ins(%x, %w : tensor<1x2x3x3xf32>, tensor<4x2x1x1xf32>)
      outs(%c_out : tensor<1x4x3x3xf32>)
      {dilations = [1, 1], group = 1, kernel_shape = [1, 1], pads = [0, 0, 0, 0], strides = [1, 1]}
      : tensor<1x4x3x3xf32>
  %s_out = tensor.empty() : tensor<1x4x3x3xf32>
  %s = hip.add(%ctx) ins(%c, %skip : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>)
      outs(%s_out : tensor<1x4x3x3xf32>) -> tensor<1x4x3x3xf32>
  %zero = hip.constant {value = dense<0.0> : tensor<f32>} : tensor<f32>
  %r_out = tensor.empty() : tensor<1x4x3x3xf32>
  %r = hip.max(%ctx) ins(%s, %zero : tensor<1x4x3x3xf32>, tensor<f32>)
      outs(%r_out : tensor<1x4x3x3xf32>) : tensor<1x4x3x3xf32>
  %p_out = tensor.empty() : tensor<1x4x1x1xf32>
  %p = hip.global_pool(%ctx) ins(%r : tensor<1x4x3x3xf32>)
      outs(%p_out : tensor<1x4x1x1xf32>) {mode = 0} : tensor<1x4x1x1xf32>
  %row = tensor.collapse_shape %p [[0], [1, 2, 3]] : tensor<1x4x1x1xf32> into tensor<1x4xf32>
  %y_out = tensor.empty() : tensor<1x4xf32>
  %y = hip.miopen.softmax(%ctx) ins(%row : tensor<1x4xf32>)
      outs(%y_out : tensor<1x4xf32>) -> tensor<1x4xf32>
  return %y : tensor<1x4xf32>
}
