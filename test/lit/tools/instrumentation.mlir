// RUN: rocfuse-opt %s --pass-pipeline='builtin.module(func.func(hip-fuse-rocmlir,cse),symbol-dce)' --arch=gfx942 \
// RUN:   --dump-pass-pipeline --mlir-print-ir-before=hip-fuse-rocmlir --mlir-print-ir-after=cse,symbol-dce \
// RUN:   --mlir-print-ir-after-change --mlir-pass-statistics -o %t 2>&1 | FileCheck %s

// CHECK:      Pass Manager with 2 passes:
// CHECK-NEXT: builtin.module(
// CHECK-NEXT:   func.func(
// CHECK-NEXT:     hip-fuse-rocmlir{arch=gfx942},
// CHECK-NEXT:     cse
// CHECK-NEXT:   ),
// CHECK-NEXT:   symbol-dce
// CHECK-NEXT: )
// CHECK-NEXT: // -----// IR Dump Before HipFuseRocmlir: hip-fuse-rocmlir{arch=gfx942} //----- //
// CHECK-NEXT: func.func @main_graph
// CHECK:      // -----// IR Dump Before HipFuseRocmlir
// CHECK-NEXT: func.func @twice
// CHECK:      // -----// IR Dump After CSEPass: cse //----- //
// CHECK-NEXT: func.func @twice
// CHECK-NOT:  IR Dump
// CHECK:      ... Pass statistics report ...
// CHECK:      'func.func' Pipeline
// CHECK-NEXT:   HipFuseRocmlir
// CHECK:          (S) 1 num-added-hip.rocmlir
// CHECK:        CSEPass
// CHECK-NEXT:     (S) {{[0-9]}} num-cse'd - Number of operations CSE'd
// CHECK:      {{^}}SymbolDCEPass

// RUN: rm -f %t.crash
// RUN: not rocfuse-opt %s --cse --fuse=planner=none-such --mlir-print-ir-after-failure \
// RUN:   --mlir-pass-pipeline-crash-reproducer=%t.crash 2>&1 | FileCheck %s --check-prefix=FAILS
// RUN: FileCheck %s --check-prefix=SAVED < %t.crash
// RUN: not rocfuse-opt %t.crash --run-reproducer --mlir-print-ir-after-all --mlir-print-local-scope \
// RUN:   --mlir-print-debuginfo 2>&1 | FileCheck %s --check-prefix=AGAIN

// FAILS-NOT: cse
// FAILS:     // -----// IR Dump After Fuse Failed: fuse{planner=none-such} //----- //
// FAILS:     error: unknown fusion planner 'none-such'
// FAILS:     note: reproducer generated at `{{.*}}.crash`

// SAVED-COUNT-2: arith.addi
// SAVED:         mlir_reproducer: {
// SAVED-NEXT:      pipeline: "builtin.module(cse, fuse{planner=none-such})",

// AGAIN-NOT: warning
// AGAIN:     IR Dump After CSEPass: cse
// AGAIN:     hip.exp{{.*}} loc("{{.*}}instrumentation.mlir":
// AGAIN:     error: unknown fusion planner 'none-such'

func.func @main_graph(%c: !hip.context, %x: tensor<6xf32>) -> tensor<6xf32> {
  %y = hip.exp(%c) ins(%x : tensor<6xf32>) outs(%x : tensor<6xf32>) : tensor<6xf32>
  return %y : tensor<6xf32>
}

func.func @twice(%n: i32) -> (i32, i32) {
  %a = arith.addi %n, %n : i32
  %b = arith.addi %n, %n : i32
  return %a, %b : i32, i32
}
