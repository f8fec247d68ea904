// RUN: rocfuse-opt --hip-fuse-rocmlir %s | FileCheck %s -DARCH=gfx1151
// RUN: rocfuse-opt --arch gfx942 --hip-fuse-rocmlir %s | FileCheck %s -DARCH=gfx942
// RUN: rocfuse-opt --hip-fuse-rocmlir --hip-fuse-rocmlir %s | FileCheck %s -DARCH=gfx1151

// Every line of the output. The later chain is made first, and each kernel goes to the top.

// CHECK:      module {
// CHECK-NEXT:   func.func @rocMlir1(%arg0: tensor<2x3xf32>) -> tensor<2x3xf32>
// CHECK-SAME:       attributes {rock.arch = "[[ARCH]]", rock.kernel} {
// CHECK-NEXT:     %0 = ub.poison : !hip.context
// CHECK-NEXT:     %1 = tensor.empty() : tensor<2x3xf32>
// CHECK-NEXT:     %2 = hip.tanh(%0) ins(%arg0 : tensor<2x3xf32>) outs(%1 : tensor<2x3xf32>)
// CHECK-NEXT:     return %2 : tensor<2x3xf32>
// CHECK-NEXT:   }
// CHECK-NEXT:   func.func @rocMlir0(%arg0: tensor<2x3xf32>, %arg1: tensor<3x5xf32>) -> tensor<2x5xf32>
// CHECK-SAME:       attributes {rock.arch = "[[ARCH]]", rock.kernel} {
// CHECK-NEXT:     %0 = ub.poison : !hip.context
// CHECK-NEXT:     %1 = tensor.empty() : tensor<2x5xf32>
// CHECK-NEXT:     %2 = hip.matmul(%0) ins(%arg0, %arg1 : {{.*}}) outs(%1 : tensor<2x5xf32>)
// CHECK-NEXT:     %3 = hip.constant {value = dense<0.000000e+00> : tensor<f32>} : tensor<f32>
// CHECK-NEXT:     %4 = tensor.empty() : tensor<2x5xf32>
// CHECK-NEXT:     %5 = hip.max(%0) ins(%2, %3 : {{.*}}) outs(%4 : tensor<2x5xf32>)
// CHECK-NEXT:     return %5 : tensor<2x5xf32>
// CHECK-NEXT:   }
// CHECK-NEXT:   func.func @main_graph(%arg0: !hip.context, %arg1: tensor<2x3xf32>)
// CHECK-NEXT:     %0 = hip.constant {value = dense<5.000000e-01> : tensor<3x5xf32>}
// CHECK-NEXT:     %1 = tensor.empty() : tensor<2x3xf32>
// CHECK-NEXT:     %2 = hip.rocmlir(%arg0) @rocMlir1 ins(%arg1 : tensor<2x3xf32>)
// CHECK-SAME:         outs(%1 : tensor<2x3xf32>) : tensor<2x3xf32>
// CHECK-NEXT:     %3 = tensor.empty() : tensor<2x5xf32>
// CHECK-NEXT:     %4 = hip.rocmlir(%arg0) @rocMlir0 ins(%2, %0 : tensor<2x3xf32>, tensor<3x5xf32>)
// CHECK-SAME:         outs(%3 : tensor<2x5xf32>) : tensor<2x5xf32>
// CHECK-NEXT:     return %4 : tensor<2x5xf32>
// CHECK-NEXT:   }
// CHECK-NEXT: }
func.func @main_graph(%ctx: !hip.context, %x: tensor<2x3xf32>) -> tensor<2x5xf32> {
  %w = hip.constant {value = dense<0.5> : tensor<3x5xf32>} : tensor<3x5xf32>
  %t_out = tensor.empty() : tensor<2x3xf32>
  %t = hip.tanh(%ctx) ins(%x : tensor<2x3xf32>) outs(%t_out : tensor<2x3xf32>) : tensor<2x3xf32>
  %p_out = tensor.empty() : tensor<2x5xf32>
  %p = hip.matmul(%ctx) ins(%t, %w : tensor<2x3xf32>, tensor<3x5xf32>)
      outs(%p_out : tensor<2x5xf32>) : tensor<2x5xf32>
  %zero = hip.constant {value = dense<0.0> : tensor<f32>} : tensor<f32>
  %y_out = tensor.empty() : tensor<2x5xf32>
  %y = hip.max(%ctx) ins(%p, %zero : tensor<2x5xf32>, tensor<f32>)
      outs(%y_out : tensor<2x5xf32>) : tensor<2x5xf32>
  return %y : tensor<2x5xf32>
}
