// RUN: rocfuse-opt %s | rocfuse-opt | FileCheck %s --check-prefix=SYNTAX
// RUN: rocfuse-opt %s --arch gfx942 --fuse --convert-to-rocdl | FileCheck %s --check-prefix=FUSED
// RUN: rocfuse-opt %s --arch gfx942 --fuse --choose-recurrence=path=per-step --convert-to-rocdl \
// RUN:   | FileCheck %s --check-prefix=STEPS

// SYNTAX: rocfuse.lstm(%arg0) ins(%arg1, %arg2 : {{.*}}) initial_c(%arg3 : tensor<2x1x144xf32>) outs(
// SYNTAX-SAME: {direction = "bidirectional"}

// States cross between workgroups as atomic words, and no fence stands in the loop.

// FUSED:      gpu.module @lstm_neg_0
// FUSED-SAME:     perf_config = "recurrence:v1:lanes=16,numWaves=4,rows=1,teams=1,perStep=0
// FUSED:        llvm.store {{.*}} atomic syncscope("agent") monotonic {{.*}} : i64
// FUSED-NOT:    llvm.fence
// FUSED:        llvm.load {{.*}} atomic syncscope("agent") monotonic {{.*}} -> i64
// FUSED:      rocfuse.dispatch(%arg0) @lstm_neg_0
// FUSED-SAME:     cooperative, flag_bytes = 4616 : i64, grid_size = 18 : i64

// STEPS:      gpu.module @lstm_neg_0 {{.*}}perStep=1
// STEPS:        llvm.func @lstm_neg_0({{.*}}: i32)
// STEPS:      gpu.module @lstm_neg_0_fixup
// STEPS:      rocfuse.dispatch(%arg0) @lstm_neg_0
// STEPS-SAME:     block_size = 256 : i64, fixup_block_size = {{.*}}, fixup_kernel = @lstm_neg_0_fixup, {{.*}} launches = 4 : i64, workspace_bytes = 5760 : i64
func.func @main_graph(%ctx: !hip.context, %x: tensor<3x1x2x576xf32>, %r: tensor<2x576x144xf32>,
    %c: tensor<2x1x144xf32>) -> (tensor<3x2x1x144xf32>, tensor<2x1x144xf32>) {
  %y_out = tensor.empty() : tensor<3x2x1x144xf32>
  %h_out = tensor.empty() : tensor<2x1x144xf32>
  %y, %h = rocfuse.lstm(%ctx) ins(%x, %r : tensor<3x1x2x576xf32>, tensor<2x576x144xf32>)
      initial_c(%c : tensor<2x1x144xf32>)
      outs(%y_out, %h_out : tensor<3x2x1x144xf32>, tensor<2x1x144xf32>)
      {direction = "bidirectional"} : tensor<3x2x1x144xf32>, tensor<2x1x144xf32>
  %z_out = tensor.empty() : tensor<3x2x1x144xf32>
  %z = hip.neg(%ctx) ins(%y : tensor<3x2x1x144xf32>)
      outs(%z_out : tensor<3x2x1x144xf32>) : tensor<3x2x1x144xf32>
  return %z, %h : tensor<3x2x1x144xf32>, tensor<2x1x144xf32>
}
