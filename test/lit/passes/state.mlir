// RUN: rocfuse-opt %s --update-in-place="outputs=present,h2 inputs=past,h capacity=64" | filecheck %s
// RUN: rocfuse-opt %s --update-in-place="outputs=present,h2 inputs=past,h capacity=64" --fuse --commit-state --commit-state | filecheck %s --check-prefix=COMMIT
// RUN: rocfuse-opt %s --update-in-place="outputs=present,h2 inputs=past,h capacity=64" --fuse --commit-state --convert-to-host | filecheck %s --check-prefix=HOST

// The cache becomes its whole buffer, and only the new row is stored.
// CHECK: func.func @main_graph({{.*}}%[[PAST:arg2]]: tensor<64x4xf32> {onnx.name = "past", rocfuse.state = {growth = 1 : i64, length = "n[0:32:64]", output = "present"}}
// CHECK: %[[ROW:.*]] = rocfuse.store({{.*}}extent = 64
// CHECK: %[[CACHE:.*]] = rocfuse.stored ins(%[[PAST]], %[[ROW]] :
// CHECK: hip.pad(%arg0) ins(%[[CACHE]],
// CHECK-NOT: tensor.concat

// COMMIT: func.func @tanh_extents_store_0({{.*}}: tensor<i64> {rocfuse.length = "n"})
// COMMIT: rocfuse.dispatch(%arg0) @commit_0 {{.*}}rocfuse.commits
// COMMIT: rocfuse.dispatch(%arg0) @commit_1 {{.*}}rocfuse.commits
// COMMIT-NOT: rocfuse.dispatch

// HOST: rocfuse.launch @tanh_extents_store_0{{.*}} writes(%arg2 : tensor<64x4xf32>) {block = {{[0-9]+}} : i64, bytes_read = 16 : i64, bytes_written = 16 : i64, grid = 1 : i64}
// HOST: rocfuse.launch @commit_0{{.*}} writes(%arg3 :
// HOST: rocfuse.launch @commit_1{{.*}} writes(%arg4 :
!R = tensor<1x4xf32>
func.func @main_graph(%ctx: !hip.context, %x: !R, %past: tensor<?x4xf32, "extents: n[0:128:9999]"> {onnx.name = "past"}, %h: !R {onnx.name = "h"})
    -> (!R, tensor<?x4xf32, "extents: n[0:128:9999] + 1"> {onnx.name = "present"}, !R {onnx.name = "h2"}) {
  %out = tensor.empty() : !R
  %axes = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %row = hip.tanh(%ctx) ins(%x : !R) outs(%out : !R) : !R
  %all = tensor.concat dim(0) %past, %row : (tensor<?x4xf32, "extents: n[0:128:9999]">, !R) -> tensor<?x4xf32, "extents: n[0:128:9999] + 1">
  %sum = hip.reduce_sum(%ctx) ins(%all, %axes : tensor<?x4xf32, "extents: n[0:128:9999] + 1">, tensor<1xi64>) outs(%out : !R) : !R
  %h2 = hip.add(%ctx) ins(%h, %sum : !R, !R) outs(%out : !R) -> !R
  return %sum, %all, %h2 : !R, tensor<?x4xf32, "extents: n[0:128:9999] + 1">, !R
}
