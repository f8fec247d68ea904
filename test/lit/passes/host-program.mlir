// RUN: rocfuse-opt %s --arch gfx942 --fuse=planner=none --convert-to-host \
// RUN:   | rocfuse-opt --plan-buffers --convert-to-host --plan-buffers | FileCheck %s
// RUN: rocfuse-opt %s --convert-to-host 2>&1 | FileCheck %s --check-prefix=UNFUSED

// The two read-backs share one wait, so the negation moves up. What the second stage reads is
// carried. Of its three temporaries, the first and the last share their memory.

// CHECK:      func.func @main_graph
// CHECK:      %[[NEGATED:.*]] = rocfuse.buffer {role = "carried"}
// CHECK-NEXT: rocfuse.stage
// CHECK:        rocfuse.launch @neg_{{.*}} reads(%arg2 : {{.*}}) writes(%[[NEGATED]] :
// CHECK:      rocfuse.read_back %arg1 : tensor<i64> {extent = "n[1:8:64]"}
// CHECK-NEXT: rocfuse.read_back %[[NEGATED]] : tensor<i64> {extent = "2*n[1:8:64]"}
// CHECK-NEXT: rocfuse.buffer {role = "output"}
// CHECK-NEXT: %[[FIRST:.*]] = rocfuse.buffer {role = "workspace"}
// CHECK-NEXT: %[[LAST:.*]] = rocfuse.buffer {role = "workspace"}
// CHECK-NEXT: rocfuse.buffer above(%[[FIRST]], %[[LAST]] :
// CHECK-NEXT: rocfuse.stage
// CHECK:        rocfuse.launch @iota_{{.*}} writes(%[[FIRST]] : {{.*}}bytes_written = "8*n"
// CHECK-NOT:  rocfuse.stage
// CHECK-NOT:  rocfuse.dispatch

// UNFUSED: 'rocfuse.iota' op is in no kernel; run --fuse first

!s = tensor<i64>
!t = tensor<?xi64, "extents: n[1:8:64]">

func.func @main_graph(%ctx: !hip.context, %a: !s, %b: !s) -> !t {
  rocfuse.read_back %a : !s {extent = "n[1:8:64]"}
  %0 = rocfuse.iota : !t
  %scalar = tensor.empty() : !s
  %negated = hip.neg(%ctx) ins(%b : !s) outs(%scalar : !s) : !s
  rocfuse.read_back %negated : !s {extent = "2*n[1:8:64]"}
  %out = rocfuse.empty : !t
  %1 = hip.mul(%ctx) ins(%0, %negated : !t, !s) outs(%out : !t) -> !t
  %2 = hip.mul(%ctx) ins(%1, %negated : !t, !s) outs(%out : !t) -> !t
  %3 = hip.mul(%ctx) ins(%2, %negated : !t, !s) outs(%out : !t) -> !t
  return %3 : !t
}
