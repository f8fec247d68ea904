// RUN: rocfuse-opt %s --split-input-file --verify-diagnostics
// RUN: not rocfuse-opt %s --split-input-file 2>&1 | FileCheck %s

func.func @separator(%ctx: !hip.context, %x: tensor<6xf32>) {
  // CHECK: diagnostics.mlir:7:76: error: custom op 'hip.silu' expected '->'
  // expected-error @+1 {{expected '->' before the result type, not ':'}}
  %0 = hip.silu(%ctx) ins(%x : tensor<6xf32>) outs(%x : tensor<6xf32>) {a} : tensor<6xf32>
  return
}

// -----

// CHECK: diagnostics.mlir:14:6: error: 'hip.constant' op needs exactly one source
%0 = hip.constant {size = 4} : tensor<f32>
// expected-error @above {{exactly one source}}

// -----

// expected-error-re @below {{unknown op 'rocfuse.{{[a-z]+}}'}}
"rocfuse.nothing"() : () -> ()

// -----

hip.free(%ctx, %nothing) i8 // expected-error {{expected ':'}}

// -----

// Every invalid op is reported.
func.func @several(%ctx: !hip.context, %x: tensor<6xf32>) {
  // CHECK: error: 'hip.not' op does not take f32
  // expected-error @below {{'hip.not' op does not take f32}}
  %0 = hip.not(%ctx) ins(%x : tensor<6xf32>) outs(%x : tensor<6xf32>) : tensor<6xf32>
  // CHECK: error: 'hip.or' op does not take f32
  // expected-error @below {{'hip.or' op does not take f32}}
  %1 = hip.or(%ctx) ins(%0, %x : tensor<6xf32>, tensor<6xf32>) outs(%x : tensor<6xf32>) : tensor<6xf32>
  return
}

// -----

// expected-note @below {{see existing symbol definition here}}
func.func private @f()
// expected-error @below {{redefinition of symbol named 'f'}}
func.func private @f()

// -----

// expected-error @below {{unknown op 'hip.newer' (such an op passes only in generic form or as}}
hip.newer %x : i32

// -----

// expected-error @below {{expected 'outs(...)' to be the last clause}}
%y = hip.newer(%c) ins() outs(%x : tensor<f32>) state(%x : tensor<f32>) : tensor<f32>
