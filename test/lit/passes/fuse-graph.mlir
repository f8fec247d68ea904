// RUN: rocfuse-opt --split-input-file --arch gfx942 --fuse %s | rocfuse-opt --split-input-file \
// RUN:   | FileCheck %s
// RUN: rocfuse-opt --split-input-file --fuse=merge-siblings=false %s | FileCheck %s --check-prefix=APART

// An epilogue is a DAG, and its kernel stores the product as well as x * sigmoid(x).

// CHECK:      func.func @matmul_sigmoid_mul_0(
// CHECK:      func.func @main_graph
// CHECK:        %[[BOTH:.*]]:2 = rocfuse.dispatch(%arg0) @matmul_sigmoid_mul_0 ins(%arg1, %arg2 :
// CHECK-NEXT:   return %[[BOTH]]#0, %[[BOTH]]#1
// APART:      func.func @main_graph

!t = tensor<16x16xf16>
func.func @main_graph(%ctx: !hip.context, %x: !t, %w: !t) -> (!t, !t) {
  %out = tensor.empty() : !t
  %y = hip.matmul(%ctx) ins(%x, %w : !t, !t) outs(%out : !t) : !t
  %s = hip.sigmoid(%ctx) ins(%y : !t) outs(%out : !t) : !t
  %z = hip.mul(%ctx) ins(%y, %s : !t, !t) outs(%out : !t) -> !t
  return %y, %z : !t, !t
}

// -----

// Q, K and V are one contraction, whose epilogue stores the three parts.

// CHECK:      func.func @main_graph
// CHECK:        %[[QKV:[0-9]+]]:3 = rocfuse.dispatch(%arg0) @concat_matmul_slice_0
// CHECK-NEXT:   return %[[QKV]]#0, %[[QKV]]#1, %[[QKV]]#2
// APART:         func.func @main_graph
// APART-COUNT-3:   rocfuse.dispatch

!t = tensor<16x16xf16>
func.func @main_graph(%ctx: !hip.context, %x: !t, %wq: !t, %wk: !t, %wv: !t) -> (!t, !t, !t) {
  %out = tensor.empty() : !t
  %q = hip.matmul(%ctx) ins(%x, %wq : !t, !t) outs(%out : !t) : !t
  %k = hip.matmul(%ctx) ins(%x, %wk : !t, !t) outs(%out : !t) : !t
  %v = hip.matmul(%ctx) ins(%x, %wv : !t, !t) outs(%out : !t) : !t
  return %q, %k, %v : !t, !t, !t
}

// -----

// A region stays as it is. What it captures is stored first, and not by the kernel that follows.

// CHECK:      func.func @main_graph
// CHECK:        %[[E:.*]] = rocfuse.dispatch(%arg0) @exp_0
// CHECK-NEXT:   %[[CHOSEN:.*]] = scf.if
// CHECK-NEXT:     scf.yield %[[E]]
// CHECK:        rocfuse.dispatch(%arg0) @mul_neg_1 ins(%[[E]], %[[CHOSEN]] :

!t = tensor<16xf32>
func.func @main_graph(%ctx: !hip.context, %x: !t, %go: i1) -> !t {
  %out = tensor.empty() : !t
  %e = hip.exp(%ctx) ins(%x : !t) outs(%out : !t) : !t
  %chosen = scf.if %go -> !t {
    scf.yield %e : !t
  } else {
    scf.yield %x : !t
  }
  %m = hip.mul(%ctx) ins(%e, %chosen : !t, !t) outs(%out : !t) -> !t
  %n = hip.neg(%ctx) ins(%m : !t) outs(%out : !t) : !t
  return %n : !t
}
