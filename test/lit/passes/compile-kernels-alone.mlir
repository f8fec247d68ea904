// RUN: rocfuse-opt %s --compile-kernels=fallback --verify-diagnostics | FileCheck %s

// A kernel that comes without its caller carries its own binary and launch.
// CHECK: func.func @fits{{.*}}block_size = 256 : i64, grid_size = 2 : i64, {{.*}}kernel_binary = "\7FELF
func.func @fits(%x: tensor<300xf32>) -> tensor<300xf32> attributes {rock.kernel, rock.arch = "gfx942"} {
  %y = tosa.tanh %x : (tensor<300xf32>) -> tensor<300xf32>
  return %y : tensor<300xf32>
}

// CHECK: func.func @newer{{.*}}attributes {rocfuse.refusal = "'hip.newer' op is not supported", rock.kernel}
// CHECK-NEXT: tosa.tanh
func.func @newer(%x: tensor<8xf32>) -> tensor<8xf32> attributes {rock.kernel} {
  %y = tosa.tanh %x : (tensor<8xf32>) -> tensor<8xf32>
  // expected-warning @below {{kernel 'newer' is refused: 'hip.newer' op is not supported}}
  "hip.newer"(%y) : (tensor<8xf32>) -> ()
  return %y : tensor<8xf32>
}
