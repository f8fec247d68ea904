// RUN: rocfuse-opt %s | FileCheck %s
// RUN: rocfuse-opt %s --mlir-print-op-generic | rocfuse-opt | FileCheck %s
// RUN: rocfuse-opt %s --emit-bytecode | rocfuse-opt | FileCheck %s

!T = tensor<6xf32>

// CHECK-LABEL: func.func @usual
func.func @usual(%ctx: !hip.context, %x: !T, %i: tensor<6xi64>, %k: tensor<i64>) -> !T {
  %e = tensor.empty() : !T
  // CHECK: hip.constant {location = "w.bin", offset = 0 : i64, size = 24 : i64} : tensor<6xf32>
  %w = hip.constant {size = 24, offset = 0, location = "w.bin"} : !T
  // CHECK: %2 = hip.add(%arg0) ins(%arg1, %1 : tensor<6xf32>, tensor<6xf32>) outs(%0 : tensor<6xf32>) -> tensor<6xf32>
  %sum = hip.add(%ctx) ins(%x, %w : !T, !T)
                       outs(%e : !T) -> !T
  // CHECK: hip.leaky_relu(%arg0) ins(%2 : tensor<6xf32>) outs(%0 : tensor<6xf32>) : tensor<6xf32>
  %leaky = hip.leaky_relu(%ctx) ins(%sum : !T) outs(%e : !T) {alpha = 0.01} : !T
  // CHECK: hip.fast_gelu(%arg0) ins(%3 : tensor<6xf32>) bias(%1 : tensor<6xf32>) outs(%0 : tensor<6xf32>) {note} : tensor<6xf32>
  %gelu = hip.fast_gelu(%ctx) ins(%leaky : !T) bias(%w : !T) outs(%e : !T) {note} : !T
  // CHECK: %5:2 = hip.top_k(%arg0) ins(%4, %arg3 : tensor<6xf32>, tensor<i64>) outs(%0, %arg2 : tensor<6xf32>, tensor<6xi64>) {largest = false} : tensor<6xf32>, tensor<6xi64>
  %top:2 = hip.top_k(%ctx) ins(%gelu, %k : !T, tensor<i64>) outs(%e, %i : !T, tensor<6xi64>)
      {axis = -1, largest = false} : !T, tensor<6xi64>
  // CHECK: "onnx.Foo"(%5#0) <{mode = "hip.add(%x)"}> {hip.tag} : (tensor<6xf32>) -> tensor<6xf32>
  %foreign = "onnx.Foo"(%top#0) <{mode = "hip.add(%x)"}> {hip.tag} : (!T) -> !T
  return %foreign : !T
}

// CHECK-LABEL: func.func @dispatches
func.func @dispatches(%ctx: !hip.context, %x: !T) {
  // CHECK: hip.rocmlir(%arg0) @k ins(%arg1 : tensor<6xf32>) outs(%arg1 : tensor<6xf32>) : tensor<6xf32>
  %0 = hip.rocmlir(%ctx) @k ins(%x : !T) outs(%x : !T) {grid_size = 0, kernel_binary = ""} : !T
  // CHECK: rocfuse.dispatch(%arg0) @"a b" ins() outs(%0, %0 : tensor<6xf32>, tensor<6xf32>) {grid_size = 2 : i64, kernel_binary = "\7FELF\00\22}"} : tensor<6xf32>, tensor<6xf32>
  %1, %2 = rocfuse.dispatch(%ctx) @"a b" ins() outs(%0, %0 : !T, !T)
      {grid_size = 2, kernel_binary = "\7FELF\00\"}"} : !T, !T
  return
}

// CHECK-LABEL: func.func @control
func.func @control(%ctx: !hip.context, %x: !T, %count: tensor<i32>, %go: i1) {
  // CHECK: %0 = hip.readback_dim(%arg0, %arg2 : tensor<i32>) -> index
  %n = hip.readback_dim(%ctx, %count : tensor<i32>) -> index
  // CHECK: hip.readback_scalar(%arg0, %arg2 : tensor<i32>) {note} -> i32
  %s = hip.readback_scalar(%ctx, %count : tensor<i32>) {note} -> i32
  // CHECK: hip.loop(%arg0, %0, %arg3) iter_args(%arg1 : tensor<6xf32>) captures(%1 : i32) -> (tensor<6xf32>) body @step {cond_is_passthrough, num_loop_carried = 1 : i32}
  %l = hip.loop(%ctx, %n, %go) iter_args(%x : !T) captures(%s : i32) -> (!T)
      body @step {num_loop_carried = 1 : i32, cond_is_passthrough}
  // CHECK: hip.loop(%arg0, %0) body @step {num_loop_carried = 0 : i32}
  hip.loop(%ctx, %n) body @step {num_loop_carried = 0 : i32}
  // CHECK: hip.if(%arg0, %arg3) outs(%arg1 : tensor<6xf32>) captures(%2 : tensor<6xf32>) -> (tensor<6xf32>) then @yes else @no {num_outputs = 1 : i32}
  %i = hip.if(%ctx, %go) outs(%x : !T) captures(%l : !T) -> (!T)
      then @yes else @no {num_outputs = 1 : i32}
  // CHECK: hip.hipdnn_graph(%arg0) graph_id(3) ins(%3 : tensor<6xf32>) outs(%arg1 : tensor<6xf32>) {input_uids = [0], output_uids = [1]} : tensor<6xf32>
  %g = hip.hipdnn_graph(%ctx) graph_id(3) ins(%i : !T) outs(%x : !T)
      {input_uids = [0], output_uids = [1]} : !T
  // CHECK:      hip.hipdnn_graph_outline ins(%4 : tensor<6xf32>) -> tensor<6xf32> {
  // CHECK-NEXT: ^bb0(%arg4: tensor<6xf32>):
  // CHECK-NEXT:   hip.yield %arg4 : tensor<6xf32>
  // CHECK-NEXT: } {hip.note = 1 : i64}
  %o = hip.hipdnn_graph_outline ins(%g : !T) -> !T {
  ^bb0(%a: !T):
    hip.yield %a : !T
  } {hip.note = 1}
  return
}

!M = memref<6xf32, 1>

// CHECK-LABEL: func.func @memrefs
func.func @memrefs(%ctx: !hip.context, %n: index, %number: i64) {
  // CHECK: %0 = hip.alloc(%arg0) : memref<6xf32, 1>
  %m = hip.alloc(%ctx) : !M
  // CHECK: hip.alloc_output(%arg0, %arg1, %arg1) {out_idx = 0 : i64} : memref<?x?xf16>
  %out = hip.alloc_output(%ctx, %n, %n) {out_idx = 0} : memref<?x?xf16>
  // CHECK: hip.get_pool(%arg0, %arg1) : memref<?xi8>
  %pool = hip.get_pool(%ctx, %n) {domain_id = 0} : memref<?xi8>
  // CHECK: hip.get_host_scratch(%arg0, %arg1) : memref<?xi8>
  %scratch = hip.get_host_scratch(%ctx, %n) : memref<?xi8>
  // CHECK: %4 = hip.get_constant(%arg0, %arg2) : memref<6xf32, 1>
  %w = hip.get_constant(%ctx, %number) : !M
  // CHECK:      hip.miopen.graph {
  // CHECK-NEXT:   hip.hipblaslt.graph {
  // CHECK-NEXT:     hip.mul(%arg0) ins(%4, %4 : memref<6xf32, 1>, memref<6xf32, 1>) outs(%0 : memref<6xf32, 1>){{$}}
  // CHECK-NEXT:   }
  // CHECK-NEXT:   hip.layer_norm(%arg0) ins(%4, %4 : memref<6xf32, 1>, memref<6xf32, 1>) outs(%0, %0 : memref<6xf32, 1>, memref<6xf32, 1>){{$}}
  // CHECK-NEXT: }
  hip.miopen.graph {
    hip.hipblaslt.graph { hip.mul(%ctx) ins(%w, %w : !M, !M) outs(%m : !M) }
    hip.layer_norm(%ctx) ins(%w, %w : !M, !M) outs(%m, %m : !M, !M)
  }
  // CHECK: hip.free(%arg0, %0) : memref<6xf32, 1>
  hip.free(%ctx, %m) : !M
  return
}
