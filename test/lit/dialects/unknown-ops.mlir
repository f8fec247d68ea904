// RUN: rocfuse-opt %s --verify-roundtrip --cse --canonicalize --simplify --pass-pipeline='func.func(hip-fuse-rocmlir)' --symbol-dce | FileCheck %s

// Ops of a later hip-ep keep their spelling and their order, even if they are equal or unused.
// CHECK-LABEL: func.func @main_graph
// CHECK:      %[[PACKED:.*]] = hip.constant
// CHECK:      %[[A:.*]] = hip.newer(%arg0) ins(%arg1 : tensor<6xf32>) zeros(%[[PACKED]] : tensor<6xui8>) outs(%arg1 : tensor<6xf32>) {bits = 4 : i64} -> tensor<6xf32>
// CHECK-NEXT: hip.newer(%arg0) ins(%arg1 : tensor<6xf32>) zeros(%[[PACKED]] : tensor<6xui8>) outs(%arg1 : tensor<6xf32>) {bits = 4 : i64} -> tensor<6xf32>
// CHECK-NEXT: %[[B:.*]] = hip.rocmlir(%arg0) @rocMlir0 ins(%[[A]],
// CHECK-NEXT: hip.store(%arg0) ins() outs(%arg2, %arg2 : memref<6xf32>, memref<6xf32>){{$}}
// CHECK-NEXT: hip.exp(%arg0) ins(%[[B]] : tensor<6xf32>) scale(%arg1 : tensor<6xf32>) outs(%arg1 : tensor<6xf32>) : tensor<6xf32>
// CHECK-NEXT: %[[C:.*]] = "hip.group"(%[[B]]) ({
// CHECK:        hip.neg
// CHECK:      }) {kind = "a"} : (tensor<6xf32>) -> tensor<6xf32>
// CHECK-NEXT: hip.where(%arg0) ins(%arg3, %[[C]], %[[C]] : tensor<6xi8>,
func.func @main_graph(%c: !hip.context, %x: tensor<6xf32>, %m: memref<6xf32>, %mask: tensor<6xi8>) -> tensor<6xf32> {
  %z = hip.constant {location = "z.bin", offset = 0, size = 3} : tensor<6xui8>
  %a = hip.newer(%c) ins(%x : tensor<6xf32>) zeros(%z : tensor<6xui8>) outs(%x : tensor<6xf32>) {bits = 4} -> tensor<6xf32>
  %same = hip.newer(%c) ins(%x : tensor<6xf32>) zeros(%z : tensor<6xui8>) outs(%x : tensor<6xf32>) {bits = 4} -> tensor<6xf32>
  %e = hip.exp(%c) ins(%a : tensor<6xf32>) outs(%x : tensor<6xf32>) : tensor<6xf32>
  %b = hip.tanh(%c) ins(%e : tensor<6xf32>) outs(%x : tensor<6xf32>) : tensor<6xf32>
  hip.store(%c) ins() outs(%m, %m : memref<6xf32>, memref<6xf32>)
  %unused = hip.exp(%c) ins(%b : tensor<6xf32>) scale(%x : tensor<6xf32>) outs(%x : tensor<6xf32>) : tensor<6xf32>
  %g = "hip.group"(%b) <{kind = "a"}> ({
    %n = hip.neg(%c) ins(%b : tensor<6xf32>) outs(%x : tensor<6xf32>) : tensor<6xf32>
    hip.yield %n : tensor<6xf32>
  }) : (tensor<6xf32>) -> tensor<6xf32>
  %y = hip.where(%c) ins(%mask, %g, %g : tensor<6xi8>, tensor<6xf32>, tensor<6xf32>) outs(%x : tensor<6xf32>) : tensor<6xf32>
  return %y : tensor<6xf32>
}
