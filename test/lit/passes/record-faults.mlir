// RUN: rocfuse-opt %s --fuse --record-faults | filecheck %s
// RUN: rocfuse-opt %s --hip-fuse-rocmlir --record-faults | filecheck %s --check-prefix=PLAIN

// A divisor that is known to be good needs no word, and `hip.rocmlir` has none to give.
// CHECK: hip.div({{.*}} {rocfuse.fault_word = 0 : i64}
// CHECK-NOT: rocfuse.fault_word
// CHECK: rocfuse.dispatch{{.*}}checks = [{complaint = "an integer is divided by zero", where = "share"}
// PLAIN-NOT: rocfuse.fault_word
// PLAIN: hip.rocmlir
// PLAIN-NOT: checks =
!T = tensor<4x4xi32>
!F = tensor<4x4xf32>
func.func @main_graph(%ctx: !hip.context, %x: !F, %w: !F, %d: !T) -> !T {
  %out = tensor.empty() : !T
  %two = hip.constant {value = dense<2> : tensor<i32>} : tensor<i32>
  %sums = tensor.empty() : !F
  %product = hip.matmul(%ctx) ins(%x, %w : !F, !F) outs(%sums : !F) : !F
  %0 = hip.cast(%ctx) ins(%product : !F) outs(%out : !T) {to = 6} : !T
  %1 = hip.div(%ctx) ins(%0, %d : !T, !T) outs(%out : !T) : !T loc("share")
  %2 = hip.div(%ctx) ins(%1, %two : !T, tensor<i32>) outs(%out : !T) : !T
  return %2 : !T
}
