"""Real kernels, damaged on purpose: checking must fail, and say which kernel is at fault."""

from dataclasses import replace

import pytest
from support.checked import checked, only_kernel, with_config
from support.graphs import graph

from rocfuse import Program, mlir
from rocfuse.checking.check import check
from rocfuse.lowering.lower import lower
from rocfuse.mlir import ir
from rocfuse.targets.architectures import ARCHITECTURES


def product(config, arch):
    module = graph(lambda b, x, y: b.op("hip.matmul", x, y), "40x72xf16", "72x40xf16")
    return checked(with_config(module, config, arch), arch)


def failure_with(program, module):
    """What `check` says once the program's kernel is `module`."""
    kernel = replace(only_kernel(program), target_ir=module.get_asm(print_generic_op_form=True))
    manifest = replace(program.manifest, kernels={kernel.name: kernel})
    [result] = check(Program(manifest, {}, {}))
    assert not result.passed and f"'{kernel.name}'" in result.failure
    return result.failure


def each_op(program, name):
    """Each op of that name in turn, in a copy of the kernel that is all its own."""
    with mlir.new_context(), ir.Location.unknown():
        text = only_kernel(program).target_ir
        for number in range(text.count(f'"{name}"')):
            module = ir.Module.parse(text).operation
            yield module, [op for op in mlir.ops_within(module) if op.name == name][number]


@pytest.mark.parametrize(
    "make",
    [
        lambda: checked(graph(lambda b, x: b.transpose(x, [1, 0]), "64x64xf32")),
        lambda: checked(graph(lambda b, x: b.op("hip.reduce_sum", x, b.integers([0])), "999xf32")),
        lambda: product("gemm:numStages=1", "gfx942"),
        lambda: product("gemm:numStages=2", "gfx1201"),
    ],
    ids=["transpose", "reduction", "product", "pipelined product"],
)
def test_a_missing_barrier(make):
    program, failures = make(), []
    for module, barrier in each_op(program, "gpu.barrier"):
        barrier.erase()
        failures.append(failure_with(program, module))
    assert failures and all("LDS" in failure for failure in failures)


def test_an_unmasked_tail():
    module = graph(lambda b, x: b.op("hip.neg", x), "301xf32")
    program = checked(with_config(module, "elem:v1:1024,1,4,1,0", "gfx942"))
    failures = []
    for module, branch in each_op(program, "scf.if"):
        with ir.InsertionPoint(branch):
            always = ir.BoolAttr.get(True)
            branch.operands[0] = mlir.create("arith.constant", (), always.type, value=always)
        failures.append(failure_with(program, module))
    vectors, last_element = failures
    assert "out-of-bounds read" in vectors and "two threads write offset 300" in last_element


@pytest.mark.parametrize(
    ("arch", "mistaken_for", "table"),
    [("gfx1100", "gfx1201", "d"), ("gfx1201", "gfx1100", "d"), ("gfx1201", "sm_80", "a")],
)
def test_a_wrong_lane_table(arch, mistaken_for, table, monkeypatch):
    program, target = product("gemm:", arch), ARCHITECTURES[arch]
    unit, other = target.matrix_units[0], ARCHITECTURES[mistaken_for].matrix_units[0]
    wrong = replace(unit, **{table: getattr(other, table)})
    monkeypatch.setitem(ARCHITECTURES, arch, replace(target, matrix_units=(wrong,)))
    with mlir.new_context(), ir.Location.unknown():
        source = ir.Module.parse(only_kernel(program).source)
        module, _ = lower(source.body.operations[0].operation)
        assert "in output 'output0'" in failure_with(program, module)
