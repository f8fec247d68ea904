// RUN: rocfuse-opt %s --assign-perf-config --split-input-file --verify-diagnostics

// expected-error @below {{bad perf_config 'elem:v1:256': it needs 5 values, not 1}}
func.func @k(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {rock.kernel, perf_config = "elem:v1:256"} {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{needs a string for 'perf_config'}}
func.func @k(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {rock.kernel, perf_config = 256} {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{32 waves are 2048 threads on gfx942}}
func.func @k(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {rock.kernel, perf_config = "elem:v1:256,1,32,1,0", rock.arch = "gfx942"} {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{the kernel has no matrix product or convolution}}
func.func @k(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {rock.kernel, perf_config = "gemm:"} {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{the kernel has no reduction}}
func.func @k(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {rock.kernel, perf_config = "reduce:v1:lanes=8"} {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{it reads no input across its results}}
func.func @k(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {rock.kernel, perf_config = "transpose:v1:read=8,write=8"} {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{unknown architecture 'gfx1'; known: gfx90a}}
func.func @k(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {rock.kernel, rock.arch = "gfx1"} {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{a kernel cannot take or give}}
func.func @k(%x: tensor<?xf32>) -> tensor<?xf32> attributes {rock.kernel} {
  return %x : tensor<?xf32>
}

// -----

// expected-error @below {{a kernel must have exactly one block}}
func.func private @k(tensor<8xf32>) -> tensor<8xf32> attributes {rock.kernel}
