// RUN: rocfuse-opt --hip-fuse-rocmlir %s | FileCheck %s --check-prefix=MAIN
// RUN: rocfuse-opt --hip-fuse-rocmlir=functions=body %s | FileCheck %s --check-prefix=BODY
// RUN: rocfuse-opt --hip-fuse-rocmlir=functions=main_graph,body %s | FileCheck %s --check-prefix=BOTH
// RUN: not rocfuse-opt --hip-fuse-rocmlir=functions=bdoy %s 2>&1 | FileCheck %s --check-prefix=TYPO

// MAIN:      func.func @rocMlir0
// MAIN:        hip.exp
// MAIN:      func.func @body
// MAIN:        hip.neg
// MAIN:      func.func @main_graph
// MAIN:        hip.rocmlir(%arg0) @rocMlir0

// BODY:      func.func @rocMlir0
// BODY:        hip.neg
// BODY:      func.func @body
// BODY:        hip.rocmlir(%arg0) @rocMlir0
// BODY:      func.func @main_graph
// BODY:        hip.exp

// BOTH:      func.func @body
// BOTH:        hip.rocmlir(%arg0) @rocMlir0
// BOTH:      func.func @main_graph
// BOTH:        hip.rocmlir(%arg0) @rocMlir1

// TYPO: error: there is no function named 'bdoy'

func.func @body(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %y_out = tensor.empty() : tensor<4xf32>
  %y = hip.neg(%ctx) ins(%x : tensor<4xf32>) outs(%y_out : tensor<4xf32>) : tensor<4xf32>
  return %y : tensor<4xf32>
}

func.func @main_graph(%ctx: !hip.context, %x: tensor<4xf32>) -> tensor<4xf32> {
  %y_out = tensor.empty() : tensor<4xf32>
  %y = hip.exp(%ctx) ins(%x : tensor<4xf32>) outs(%y_out : tensor<4xf32>) : tensor<4xf32>
  return %y : tensor<4xf32>
}
