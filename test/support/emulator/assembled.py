"""Kernels written in assembly, for testing the emulator itself."""

import subprocess
import tempfile
from pathlib import Path
from string import Template

import numpy as np
from support.emulator.driver import launch_on

from rocfuse.lowering.codegen.toolchain import rocm_tools
from rocfuse.runtime.format.manifest import Launch
from rocfuse.targets.architectures import architecture

_SOURCE = Template("""
.text
.globl kernel
.p2align 8
.type kernel, @function
kernel:
  s_load_dwordx4 s[4:7], s[0:1], 0
  s_waitcnt lgkmcnt(0)
  v_mul_u32_u24 v1, 16, v0
  $body
  s_waitcnt vmcnt(0) lgkmcnt(0)
  v_mul_u32_u24 v1, 16, v0
  global_store_dwordx4 v1, v[4:7], s[6:7]
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel kernel
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size $lds_bytes
  .amdhsa_next_free_vgpr 256
  .amdhsa_next_free_sgpr 32
  $directive
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.target: amdgcn-amd-amdhsa--$arch
amdhsa.kernels:
  - { .name: kernel, .symbol: kernel.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8,
      .group_segment_fixed_size: $lds_bytes, .private_segment_fixed_size: 0, .sgpr_count: 32,
      .vgpr_count: 256, .wavefront_size: $wave_size, .max_flat_workgroup_size: 1024,
      .args: [{ .offset: 0, .size: 8, .value_kind: global_buffer },
              { .offset: 8, .size: 8, .value_kind: global_buffer }] }
.end_amdgpu_metadata
""")
LDS_BYTES = 4096


def _assemble(source, arch):
    with tempfile.TemporaryDirectory() as folder:
        command = ["llvm-mc", "--triple=amdgcn-amd-amdhsa", f"--mcpu={arch}", "--filetype=obj"]
        subprocess.run([*command, "-o", "k.o"], input=source.encode(), cwd=folder, check=True)
        subprocess.run([*rocm_tools().linker, "-shared", "k.o", "-o", "k"], cwd=folder, check=True)
        return Path(folder, "k").read_bytes()


def run_assembly(arch, body, data=None, waves=1):
    """Runs one workgroup, and returns v4 to v7 of each thread as a row.

    The body starts with the thread's number in v0, 16 times that in v1, the address of `data` in
    s[4:5] and that of the results in s[6:7]. It must keep v0 and s[6:7]. A semicolon ends a line.
    """
    size = architecture(arch).wave_size
    source = _SOURCE.substitute(
        arch=arch,
        body=body.replace(";", "\n"),
        directive=".amdhsa_accum_offset 256" if size == 64 else ".amdhsa_wavefront_size32 1",
        lds_bytes=LDS_BYTES,
        wave_size=size,
    )
    threads = waves * size
    arrays = {"data": np.array(0 if data is None else data, order="C")}
    arrays["results"] = np.zeros((threads, 4), np.uint32)
    grid, block = (1, 1, 1), (threads, 1, 1)
    launch = Launch("kernel", grid, block, tuple(arrays), (), 0, 0, scratch=("results",))
    launch_on(_assemble(source, arch), launch, arrays)
    return arrays["results"]
