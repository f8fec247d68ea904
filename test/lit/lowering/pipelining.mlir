// RUN: rocfuse-opt %s --convert-to-gpu | FileCheck %s

// One stage loads, waits and multiplies in turn, with a barrier on each side of the writes to LDS.
// CHECK-LABEL: gpu.module @one_stage
// CHECK-NOT:   buffer.load
// CHECK:       scf.for
// CHECK:         rocdl.raw.ptr.buffer.load
// CHECK:         gpu.barrier
// CHECK:         vector.store {{.*}} memref<1024xf16, 3>
// CHECK:         gpu.barrier
// CHECK-NOT:     buffer.load
// CHECK:         amdgpu.mfma
// CHECK-NOT:     buffer.load
// CHECK:         scf.yield
func.func @one_stage(%a: tensor<30x256xf16>, %b: tensor<256x32xf16>) -> tensor<30x32xf16>
    attributes {rock.kernel, rock.arch = "gfx942", perf_config = "gemm:kPerBlock=32,numWaves=2,numStages=1"} {
  %ctx = ub.poison : !hip.context
  %out = tensor.empty() : tensor<30x32xf16>
  %y = hip.matmul(%ctx) ins(%a, %b : tensor<30x256xf16>, tensor<256x32xf16>)
      outs(%out : tensor<30x32xf16>) : tensor<30x32xf16>
  return %y : tensor<30x32xf16>
}

// Two stages have two buffers in LDS, and one barrier in each iteration. The loop carries the next
// slice in registers, and between its multiplies it writes that to LDS and loads the one after.
// CHECK-LABEL: gpu.module @through_registers
// CHECK:       rocdl.raw.ptr.buffer.load
// CHECK:       vector.store {{.*}} memref<2048xf16, 3>
// CHECK:       scf.for {{.*}} -> ({{.*}}vector<8xf16>
// CHECK:         gpu.barrier
// CHECK-NOT:     gpu.barrier
// CHECK:         amdgpu.mfma
// CHECK-NOT:     gpu.barrier
// CHECK:         vector.store {{.*}} memref<2048xf16, 3>
// CHECK-NOT:     gpu.barrier
// CHECK:         rocdl.raw.ptr.buffer.load
// CHECK-NOT:     gpu.barrier
// CHECK:         amdgpu.mfma
// CHECK-NOT:     gpu.barrier
// CHECK:         scf.yield
func.func @through_registers(%a: tensor<30x256xf16>, %b: tensor<256x32xf16>) -> tensor<30x32xf16>
    attributes {rock.kernel, rock.arch = "gfx942", perf_config = "gemm:kPerBlock=32,numWaves=2,numStages=2"} {
  %ctx = ub.poison : !hip.context
  %out = tensor.empty() : tensor<30x32xf16>
  %y = hip.matmul(%ctx) ins(%a, %b : tensor<30x256xf16>, tensor<256x32xf16>)
      outs(%out : tensor<30x32xf16>) : tensor<30x32xf16>
  return %y : tensor<30x32xf16>
}

// Loads straight to LDS have a buffer for each stage. Two slices start before the loop, and each
// iteration waits for all but the newest. The loop carries only the sums.
// CHECK-LABEL:   gpu.module @straight_to_lds
// CHECK:         memref.view {{.*}} to memref<3072xf16, 3>
// CHECK-COUNT-2: rocdl.raw.ptr.buffer.load.async.lds
// CHECK:         rocdl.asyncmark
// CHECK-COUNT-2: rocdl.raw.ptr.buffer.load.async.lds
// CHECK:         rocdl.asyncmark
// CHECK:         scf.for {{.*}} -> (vector<4xf32>, vector<4xf32>)
// CHECK:           rocdl.wait.asyncmark 1
// CHECK:           gpu.barrier
// CHECK-COUNT-2:   rocdl.raw.ptr.buffer.load.async.lds
// CHECK:           rocdl.asyncmark
// CHECK:           scf.yield
// CHECK:         rocdl.wait.asyncmark 0
func.func @straight_to_lds(%a: tensor<30x256xf16>, %b: tensor<256x32xf16>) -> tensor<30x32xf16>
    attributes {rock.kernel, rock.arch = "gfx950", perf_config = "gemm:kPerBlock=32,numWaves=2,numStages=3"} {
  %ctx = ub.poison : !hip.context
  %out = tensor.empty() : tensor<30x32xf16>
  %y = hip.matmul(%ctx) ins(%a, %b : tensor<30x256xf16>, tensor<256x32xf16>)
      outs(%out : tensor<30x32xf16>) : tensor<30x32xf16>
  return %y : tensor<30x32xf16>
}

// In ping-pong, half of the waves start one barrier late. A wave multiplies at a raised priority,
// between two barriers, and the other half makes up the barrier after the loop.
// CHECK-LABEL: gpu.module @ping_pong
// CHECK:       scf.if
// CHECK-NEXT:    rocdl.s.waitcnt
// CHECK-NEXT:    gpu.barrier
// CHECK:       scf.for
// CHECK:         gpu.barrier
// CHECK:         rocdl.s.setprio 1
// CHECK-NOT:     load
// CHECK:         amdgpu.mfma
// CHECK-NOT:     load
// CHECK:         rocdl.s.setprio 0
// CHECK:         gpu.barrier
// CHECK:         scf.yield
// CHECK:       scf.if
// CHECK-NEXT:    rocdl.s.waitcnt
// CHECK-NEXT:    gpu.barrier
func.func @ping_pong(%a: tensor<30x256xf16>, %b: tensor<256x32xf16>) -> tensor<30x32xf16>
    attributes {rock.kernel, rock.arch = "gfx950", perf_config = "gemm:kPerBlock=32,numWaves=2,numStages=2,useBlockPingpong=1"} {
  %ctx = ub.poison : !hip.context
  %out = tensor.empty() : tensor<30x32xf16>
  %y = hip.matmul(%ctx) ins(%a, %b : tensor<30x256xf16>, tensor<256x32xf16>)
      outs(%out : tensor<30x32xf16>) : tensor<30x32xf16>
  return %y : tensor<30x32xf16>
}
