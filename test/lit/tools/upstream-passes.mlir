// Upstream passes know neither dispatches nor hip's region ops, yet must keep the kernels they name.

// RUN: rocfuse-opt %s --duplicate-function-elimination --symbol-dce --inline --canonicalize="top-down=false" --cse | FileCheck %s
// RUN: rocfuse-opt %s -pass-pipeline='builtin.module(duplicate-function-elimination, symbol-dce, func.func(canonicalize{top-down=false}, cse))' | FileCheck %s

!T = tensor<6xf32>

// CHECK:     func.func private @first
// CHECK-NOT: @twin
// CHECK:     func.func private @tuned
// CHECK-NOT: @unused
func.func private @first(%x: !T) -> !T attributes {rock.kernel} {
  return %x : !T
}
func.func private @twin(%x: !T) -> !T attributes {rock.kernel} {
  return %x : !T
}
func.func private @tuned(%x: !T) -> !T attributes {perf_config = "elem:v1:64,1,1,1,0", rock.kernel} {
  return %x : !T
}
func.func private @unused() {
  return
}

// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT:    %0 = tensor.empty()
// CHECK-NEXT:    %1 = hip.rocmlir(%arg0) @first ins(%arg1 : tensor<6xf32>) outs(%0 :
// CHECK-NEXT:    %2 = hip.rocmlir(%arg0) @first ins(%1 : tensor<6xf32>) outs(%0 :
// CHECK-NEXT:    hip.miopen.graph {
// CHECK-NEXT:      rocfuse.dispatch(%arg0) @tuned
// CHECK-NEXT:    } {note}
// CHECK-NEXT:    return %2
func.func @main_graph(%ctx: !hip.context, %x: !T) -> !T {
  %e0 = tensor.empty() : !T
  %0 = hip.rocmlir(%ctx) @first ins(%x : !T) outs(%e0 : !T) : !T
  %e1 = tensor.empty() : !T
  %1 = "hip.rocmlir"(%ctx, %0, %e1) <{kernel = @twin}> : (!hip.context, !T, !T) -> !T
  hip.miopen.graph {
    %2 = rocfuse.dispatch(%ctx) @tuned ins(%1 : !T) outs(%e1 : !T) : !T
  } {note}
  return %1 : !T
}
