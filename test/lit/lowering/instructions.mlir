// RUN: rocfuse-opt %s --arch gfx942 --convert-to-gpu | FileCheck %s --check-prefix=CDNA3
// RUN: rocfuse-opt %s --arch gfx950 --convert-to-gpu | FileCheck %s --check-prefix=CDNA4
// RUN: rocfuse-opt %s --arch gfx1030 --convert-to-gpu | FileCheck %s --check-prefix=RDNA2
// RUN: rocfuse-opt %s --arch gfx1151 --convert-to-gpu | FileCheck %s --check-prefix=RDNA3
// RUN: rocfuse-opt %s --arch gfx1201 --convert-to-gpu | FileCheck %s --check-prefix=RDNA4
// RUN: rocfuse-opt %s --arch sm_90 --convert-to-gpu | FileCheck %s --check-prefix=SM90

// The right operand's memory runs along N, so each target transposes it in its own way.

// CDNA3-LABEL: gpu.module @matmul
// CDNA3:       rocdl.raw.ptr.buffer.load {{.*}} : vector<8xf16>
// CDNA3:       amdgpu.mfma 16x16x16 {{.*}} : vector<4xf16>, vector<4xf16>, vector<4xf32>

// CDNA4-LABEL: gpu.module @matmul
// CDNA4:       rocdl.raw.ptr.buffer.load.async.lds
// CDNA4:       amdgpu.transpose_load {{.*}}f16, 3> -> vector<4xf16>
// CDNA4:       amdgpu.mfma 16x16x32 {{.*}} : vector<8xf16>, vector<8xf16>, vector<4xf32>

// RDNA2-LABEL: gpu.module @matmul
// RDNA2:       rocdl.fdot2

// RDNA3-LABEL: gpu.module @matmul
// RDNA3:       rocdl.raw.ptr.buffer.load {{.*}} : vector<8xf16>
// RDNA3:       llvm.amdgcn.perm
// RDNA3:       amdgpu.wmma 16x16x16 {{.*}} : vector<16xf16>, vector<16xf16>, vector<8xf32>

// RDNA4-LABEL: gpu.module @matmul
// RDNA4:       amdgpu.global_transpose_load {{.*}}f16, 1> -> vector<8xf16>
// RDNA4:       rocdl.s.wait.dscnt 0
// RDNA4-NEXT:  gpu.barrier
// RDNA4:       amdgpu.wmma 16x16x16 {{.*}} : vector<8xf16>, vector<8xf16>, vector<8xf32>

// `nvgpu.device_async_copy` is cp.async.
// SM90-LABEL:  gpu.module @matmul
// SM90:        nvgpu.device_async_copy {{.*}}, 8 {bypassL1}
// SM90:        nvgpu.device_async_create_group
// SM90:        nvgpu.device_async_wait
// SM90:        nvgpu.ldmatrix {{.*}}transpose = false
// SM90:        nvgpu.ldmatrix {{.*}}transpose = true
// SM90:        nvgpu.mma.sync{{.*}}mmaShape = [16, 8, 16]
func.func @matmul(%a: tensor<30x256xf16>, %b: tensor<256x32xf16>) -> tensor<30x32xf16>
    attributes {rock.kernel, perf_config = "gemm:kPerBlock=32,numWaves=2,numStages=2"} {
  %ctx = ub.poison : !hip.context
  %out = tensor.empty() : tensor<30x32xf16>
  %y = hip.matmul(%ctx) ins(%a, %b : tensor<30x256xf16>, tensor<256x32xf16>)
      outs(%out : tensor<30x32xf16>) : tensor<30x32xf16>
  return %y : tensor<30x32xf16>
}

// The 32 lanes of a row exchange at distances 1, 2, 4, 8 and 16. DPP serves all but the last.
// Controls 177 and 78 are quad_perm, 321 is row_half_mirror, 296 is row_ror:8, and 352 + n is row_xmask:n.

// CDNA3-LABEL: gpu.module @softmax
// CDNA3:       rocdl.update.dpp {{.*}} with 177,
// CDNA3:       rocdl.update.dpp {{.*}} with 78,
// CDNA3:       rocdl.update.dpp {{.*}} with 321,
// CDNA3:       rocdl.update.dpp {{.*}} with 296,
// CDNA3:       rocdl.ds_swizzle
// CDNA3-NOT:   gpu.shuffle

// CDNA4-LABEL: gpu.module @softmax
// CDNA4:       rocdl.update.dpp {{.*}} with 296,
// CDNA4:       rocdl.permlane16.swap

// RDNA2-LABEL: gpu.module @softmax
// RDNA2:       rocdl.permlanex16

// RDNA3-LABEL: gpu.module @softmax
// RDNA3:       rocdl.update.dpp {{.*}} with 356,
// RDNA3:       rocdl.update.dpp {{.*}} with 360,
// RDNA3:       rocdl.permlanex16
// RDNA3-NOT:   gpu.shuffle

// RDNA4-LABEL: gpu.module @softmax
// RDNA4:       rocdl.permlanex16

// SM90-LABEL:   gpu.module @softmax
// SM90-COUNT-5: gpu.shuffle xor
func.func @softmax(%x: tensor<8x32xf32>) -> tensor<8x32xf32>
    attributes {rock.kernel, perf_config = "reduce:v1:lanes=32"} {
  %ctx = ub.poison : !hip.context
  %out = tensor.empty() : tensor<8x32xf32>
  %y = hip.miopen.softmax(%ctx) ins(%x : tensor<8x32xf32>) outs(%out : tensor<8x32xf32>) -> tensor<8x32xf32>
  return %y : tensor<8x32xf32>
}
