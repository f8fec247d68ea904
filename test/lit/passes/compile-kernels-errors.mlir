// RUN: rocfuse-opt %s --compile-kernels --split-input-file --verify-diagnostics

func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> tensor<8xf32> {
  %out = tensor.empty() : tensor<8xf32>
  // expected-error @below {{there is no kernel 'absent' to compile}}
  %y = hip.rocmlir(%ctx) @absent ins(%x : tensor<8xf32>) outs(%out : tensor<8xf32>) : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// hip.rocmlir is one launch with no workspace, so K cannot be split.
func.func @main_graph(%ctx: !hip.context, %x: tensor<64x64xf16>) -> tensor<64x64xf16> {
  %out = tensor.empty() : tensor<64x64xf16>
  // expected-error @below {{splitKFactor}}
  %y = hip.matmul(%ctx) ins(%x, %x : tensor<64x64xf16>, tensor<64x64xf16>)
      outs(%out : tensor<64x64xf16>) {perf_config = "gemm:splitKFactor=2"} : tensor<64x64xf16>
  return %y : tensor<64x64xf16>
}

// -----

func.func @k(%x: tensor<8xf32>) -> tensor<8xf32> attributes {rock.kernel} {
  // expected-error @below {{'other.op' op is not supported}}
  %y = "other.op"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// expected-error @below {{cannot name a kernel on gfx1151}}
func.func @"\01k"(%x: tensor<8xf32>) -> tensor<8xf32> attributes {rock.kernel} {
  return %x : tensor<8xf32>
}
func.func @main_graph(%ctx: !hip.context, %x: tensor<8xf32>) -> tensor<8xf32> {
  %out = tensor.empty() : tensor<8xf32>
  %y = hip.rocmlir(%ctx) @"\01k" ins(%x : tensor<8xf32>) outs(%out : tensor<8xf32>) : tensor<8xf32>
  return %y : tensor<8xf32>
}
