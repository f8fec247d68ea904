"""The table of architectures, against what LLVM knows of them."""

import re

import pytest
from support.checked import checked
from support.code_objects import metadata
from support.graphs import graph

import rocfuse
from rocfuse.lowering.codegen.jobs import Job
from rocfuse.lowering.codegen.worker import compile_job
from rocfuse.targets.architectures import ARCHITECTURES
from rocfuse.targets.matrix_units import fma_unit
from rocfuse.targets.products import typical_gpu

pytestmark = pytest.mark.sweep

AMD = [name for name, target in ARCHITECTURES.items() if target.is_amd]


def needing(target, number, vgprs, lds_bytes, threads):
    """A kernel that asks for full occupancy, so that LLVM says what it gets instead."""
    return f"""
    llvm.mlir.global internal @lds{number}() {{addr_space = 3 : i32}}
        : !llvm.array<{lds_bytes} x i8>
    llvm.func @k{number}() attributes {{gpu.kernel, rocdl.kernel,
        rocdl.flat_work_group_size = "{threads},{threads}",
        rocdl.waves_per_eu = {target.waves_per_simd} : i32}} {{
      %lds = llvm.mlir.addressof @lds{number} : !llvm.ptr<3>
      llvm.inline_asm has_side_effects "", "v,~{{v{vgprs - 1}}}" %lds : (!llvm.ptr<3>) -> ()
      llvm.return
    }}"""


@pytest.mark.parametrize("arch", AMD)
def test_occupancy_is_what_llvm_reports(arch, tmp_path, capfd):
    target = ARCHITECTURES[arch]
    needs = [(vgprs + more, 0, 256) for vgprs in range(56, 256, 8) for more in (0, 1)]
    needs += [(8, kib * 1024, n) for kib in (5, 10, 20, 30, 40, 60) for n in (64, 256, 512)]
    needs.append((8, target.lds_bytes, 256))
    kernels = "".join(needing(target, number, *need) for number, need in enumerate(needs))
    flags = ", flags = {no_wave64}" if target.wave_size == 32 else ""
    source = f'gpu.module @m [#rocdl.target<chip = "{arch}"{flags}>] {{{kernels}}}'
    compile_job(Job(source, arch, assembly=True), tmp_path)
    warnings = capfd.readouterr().err
    short = dict(re.findall(r"in 'k(\d+)'.* final occupancy is (\d+)", warnings))
    assert "error" not in warnings
    assert {need: target.occupancy(*need) for need in needs} == {
        need: int(short.get(str(n), target.waves_per_simd)) for n, need in enumerate(needs)
    }


@pytest.mark.parametrize("arch", AMD)
def test_code_objects_have_the_table_s_wave_size(arch):
    program = rocfuse.compile(graph(lambda b, x: b.op("hip.neg", x), "64xf32"), arch=arch)
    [launch] = program.manifest.launches
    kernel = metadata(program.code_object(launch.kernel))
    assert kernel["amdhsa.target"].endswith(f"-{arch}")
    assert kernel[".wavefront_size"] == ARCHITECTURES[arch].wave_size
    assert kernel[".max_flat_workgroup_size"] == launch.block[0]


@pytest.mark.parametrize("arch", ["gfx1030", "gfx1036", "gfx1152", "gfx1153"])
def test_a_small_network_is_right_with_the_device_library(arch):
    def body(b, x, w):
        return b.op("hip.miopen.softmax", b.op("hip.sin", b.op("hip.matmul", x, w)))

    checked(graph(body, "37x70xf16", "70x45xf16"), arch)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_row_is_complete(arch):
    target = ARCHITECTURES[arch]
    assert typical_gpu(arch).arch == arch
    for unit in (*target.matrix_units, fma_unit(target.wave_size)):
        for place, slots, rows, columns in (
            (unit.a, unit.a_slots, unit.m, unit.k),
            (unit.b, unit.b_slots, unit.n, unit.k),
            (unit.d, unit.d_slots, unit.m, unit.n),
        ):
            held = {place(lane, slot) for lane in range(target.wave_size) for slot in range(slots)}
            assert held == {(row, column) for row in range(rows) for column in range(columns)}
