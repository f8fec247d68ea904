// RUN: rocfuse-opt --split-input-file --name-extents %s | rocfuse-opt --split-input-file \
// RUN:   | FileCheck %s
// RUN: rocfuse-opt --split-input-file --arch gfx942 --fuse %s | FileCheck %s --check-prefix=FUSED
// RUN: rocfuse-opt --split-input-file --name-extents=strict --verify-diagnostics %s

// The two batches are one symbol, and nothing is left of the arithmetic.

// CHECK:      func.func @main_graph
// CHECK-SAME:   %arg2: tensor<?x4xf32, "extents: x.0[0:1:2147483647]">
// CHECK-SAME:   -> tensor<?xf32, "extents: 4*x.0[0:1:2147483647]">
// CHECK-NEXT:   rocfuse.empty
// CHECK-NEXT:   hip.add
// CHECK-NEXT:   rocfuse.empty
// CHECK-NEXT:   hip.exp
// CHECK-NEXT:   rocfuse.extents
// CHECK-NEXT:   tensor.reshape
// CHECK-NEXT:   return
// FUSED:      rocfuse.dispatch(%arg0) @add_exp

!t = tensor<?x4xf32>
func.func @main_graph(%ctx: !hip.context, %x: !t {onnx.name = "x"}, %b: !t) -> tensor<?xf32> {
  %axis = arith.constant 0 : index
  %m = tensor.dim %x, %axis : !t
  %n = tensor.dim %b, %axis : !t
  %rows = arith.maxsi %m, %n : index
  %first = tensor.empty(%rows) : !t
  %sum = hip.add(%ctx) ins(%x, %b : !t, !t) outs(%first : !t) -> !t
  %second = tensor.empty(%rows) : !t
  %y = hip.exp(%ctx) ins(%sum : !t) outs(%second : !t) : !t
  %flat = tensor.collapse_shape %y [[0, 1]] : !t into tensor<?xf32>
  return %flat : tensor<?xf32>
}

// -----

// An extent that is read from data has no name, so the function stays as it is.

// CHECK:      func.func @main_graph(%arg0: !hip.context, %arg1: tensor<?xf32>, %arg2: tensor<i32>)
// CHECK-NEXT:   hip.readback_dim
// CHECK-NEXT:   tensor.extract_slice
// FUSED:      hip.readback_dim
// FUSED-NEXT: tensor.extract_slice

func.func @main_graph(%ctx: !hip.context, %x: tensor<?xf32>, %count: tensor<i32>) -> tensor<?xf32> {
  // expected-error @+1 {{gives an extent that depends on the values of the graph's inputs}}
  %n = hip.readback_dim(%ctx, %count : tensor<i32>) -> index
  %y = tensor.extract_slice %x[0] [%n] [1] : tensor<?xf32> to tensor<?xf32>
  return %y : tensor<?xf32>
}
