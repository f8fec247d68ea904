// RUN: rocfuse-opt %s --fuse --specialize-one-token | rocfuse-opt --specialize-one-token --assign-perf-config | filecheck %s
// RUN: rocfuse-opt %s --fuse --specialize-one-token=recompute=false | filecheck %s --check-prefix=APART

// For one token the norm launches nothing, and the product takes the norm's inputs.
// CHECK: func.func @matmul_1_one(
// CHECK: hip.rms_norm
// CHECK: hip.matmul
// CHECK: rocfuse.dispatch(%arg0) @rms_norm_0 {{.*}}variants = [{guard = "{{[^"]*}}"}
// CHECK: rocfuse.dispatch(%arg0) @matmul_1 {{.*}}takes = array<i64: 0, 1>, variants = [{guard = "{{[^"]*}}", kernel = @matmul_1_one, takes = array<i64: 1, 2, 3>}
// CHECK: rocfuse.dispatch(%arg0) @attention_2 {{.*}}kernel = @attention_2_one

// APART: rocfuse.dispatch(%arg0) @rms_norm_0 {{.*}}kernel = @rms_norm_0_one
// APART-NOT: takes
!X = tensor<1x1x?x32xf16, "extents: s[1:8:64]">
!G = tensor<32xf16>
!W = tensor<32x32xf16>
!K = tensor<1x1x100x32xf16>
func.func @main_graph(%ctx: !hip.context, %x: !X, %gain: !G, %w: !W, %k: !K, %out: !X) -> !X {
  %n = hip.rms_norm(%ctx) ins(%x, %gain : !X, !G) outs(%out : !X) {axis = -1 : i64, epsilon = 1.0e-5 : f32, stash_type = 1 : i64} : !X
  %q = hip.matmul(%ctx) ins(%n, %w : !X, !W) outs(%out : !X) : !X
  %y = rocfuse.attention(%ctx) ins(%q, %k, %k : !X, !K, !K) outs(%out : !X) {scale = 0.25 : f32} : !X
  return %y : !X
}
