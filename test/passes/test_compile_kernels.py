"""`--compile-kernels`, judged by the code objects that it embeds."""

from pathlib import Path

import pytest
from support.code_objects import metadata, symbols
from support.graphs import graph

import rocfuse
from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.syntax.reader import parse
from rocfuse.dialects.verifier import verify
from rocfuse.lowering.codegen import pool
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.compile_kernels import CompileKernels
from rocfuse.passes.convert_to_rocdl import ConvertToGpu, ConvertToRocdl
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir

pytestmark = pytest.mark.sweep

FUSION_TESTS = sorted((Path(__file__).parents[1] / "lit" / "passes").glob("hip-fuse-rocmlir*.mlir"))
T = "tensor<64xf32>"


def dispatches(module):
    return [op for op in mlir.ops_within(module.operation) if dispatch.is_dispatch(op)]


def binary_of(op):
    return op.attributes["kernel_binary"].value_bytes


def assert_hip_ep_can_launch(op):
    name, kernel = dispatch.callee(op), metadata(binary_of(op))
    assert symbols(binary_of(op)) == {name, f"{name}.kd"}
    pointers = len(op.operands) - 1
    layout = [(arg[".offset"], arg[".size"], arg[".value_kind"]) for arg in kernel[".args"]]
    assert layout == [(8 * n, 8, "global_buffer") for n in range(pointers)]
    assert kernel[".kernarg_segment_size"] == 8 * pointers
    assert kernel[".reqd_workgroup_size"] == [op.attributes["block_size"].value, 1, 1]
    assert op.attributes["grid_size"].value > 0 and not kernel[".uses_dynamic_stack"]


@pytest.mark.slow
@pytest.mark.parametrize("path", FUSION_TESTS, ids=lambda path: path.stem)
def test_whatever_is_outlined_compiles(path):
    launches = 0
    for chunk in path.read_text().split("// -----"):
        module = parse(chunk, path.name, mlir.new_context())
        CompileKernels().run(module)
        verify(module)
        for op in dispatches(module):
            assert_hip_ep_can_launch(op)
            launches += 1
        assert not dispatch.kernels_in(module.operation)
    assert launches


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1201"])
def test_library_calls_and_lds_add_no_hidden_arguments(arch):
    def body(b, x, y):
        product = b.op("hip.matmul", x, y)
        return b.op("hip.sin", product), b.op("hip.cos", product)

    module = graph(body, "40x24xf32", "24x40xf32")
    Fuse(arch).run(module)
    CompileKernels().run(module)
    for op in dispatches(module):
        assert_hip_ep_can_launch(op)
    assert metadata(binary_of(dispatches(module)[0]))[".group_segment_fixed_size"] > 0


def test_the_route_to_a_code_object_does_not_change_it():
    assign, convert, finish = AssignPerfConfig(), ConvertToRocdl(), CompileKernels()
    fuse, lower, binaries = HipFuseRocmlir(), ConvertToGpu(), set()
    routes = [[], [fuse, assign, assign], [convert, convert, assign], [finish, fuse, convert]]
    for route in (*routes, [lower, lower], [lower, convert]):
        module = graph(lambda b, x: b.op("hip.max", x, x), "256xf32")
        for step in (*route, finish):
            step.run(module)
        [op] = dispatches(module)
        assert_hip_ep_can_launch(op)
        binaries.add(binary_of(op))
    assert len(binaries) == 1


def kernel(name, argument="%x", alpha=0.5, constant="0.0", attributes=""):
    return f"""
    func.func @{name}(%x: {T}, %y: {T}) -> {T} attributes {{rock.kernel{attributes}}} {{
      %ctx = ub.poison : !hip.context
      %e = tensor.empty() : {T}
      %c = hip.constant {{value = dense<{constant}> : tensor<f32>}} : tensor<f32>
      %m = hip.mul(%ctx) ins({argument}, %c : {T}, tensor<f32>) outs(%e : {T}) -> {T}
      %r = "hip.leaky_relu"(%ctx, %m, %e) {{alpha = {alpha}}} : (!hip.context, {T}, {T}) -> {T}
      return %r : {T}
    }}"""


def pair(first, second, extra=""):
    text = f"""{first} {second}
    func.func @main_graph(%ctx: !hip.context, %x: {T}, %y: {T}) -> {T} {{
      %e = tensor.empty() : {T}
      %a = hip.rocmlir(%ctx) @first ins(%x, %y : {T}, {T}) outs(%e : {T}) : {T}
      %b = hip.rocmlir(%ctx) @second ins(%a, %y : {T}, {T}) outs(%e : {T}) : {T}
      {extra}
      return %b : {T}
    }}"""
    return parse(text, "pair.mlir", mlir.new_context())


@pytest.mark.parametrize("before", [AssignPerfConfig(), ConvertToRocdl()], ids=lambda p: p.name)
def test_identical_kernels_compile_once(before, monkeypatch):
    module, jobs, run_jobs = pair(kernel("first"), kernel("second")), [], pool.run_jobs
    monkeypatch.setattr(pool, "run_jobs", lambda *given: jobs.extend(given[0]) or run_jobs(*given))
    before.run(module)
    CompileKernels(cache=False).run(module)
    assert len(jobs) == 1
    for op in dispatches(module):
        assert dispatch.callee(op) == "first"
        assert_hip_ep_can_launch(op)


@pytest.mark.parametrize(
    "change",
    [
        {"constant": "-0.0"},
        {"constant": "1.0e-45"},
        {"alpha": 0.50000006},
        {"argument": "%y"},
        {"attributes": ', perf_config = "elem:v1:64,1,1,1,0"'},
        {"attributes": ', rock.arch = "gfx942"'},
    ],
    ids=str,
)
def test_kernels_that_differ_slightly_stay_apart(change):
    module = pair(kernel("first"), kernel("second", **change))
    CompileKernels().run(module)
    assert [dispatch.callee(op) for op in dispatches(module)] == ["first", "second"]
    for op in dispatches(module):
        assert_hip_ep_can_launch(op)


CONFIGURED_CONV = """
func.func @main_graph(%c: !hip.context, %x: tensor<1x4x6x6xf32>, %w: tensor<4x4x3x3xf32>)
    -> tensor<1x4x6x6xf32> {
  %pads = hip.constant {value = dense<[0, 0, 1, 1, 0, 0, 1, 1]> : tensor<8xi64>} : tensor<8xi64>
  %e = tensor.empty() : tensor<1x4x8x8xf32>
  %p = hip.pad(%c) ins(%x, %pads : tensor<1x4x6x6xf32>, tensor<8xi64>)
      outs(%e : tensor<1x4x8x8xf32>) : tensor<1x4x8x8xf32>
  %f = tensor.empty() : tensor<1x4x6x6xf32>
  %y = hip.conv(%c) ins(%p, %w : tensor<1x4x8x8xf32>, tensor<4x4x3x3xf32>)
      outs(%f : tensor<1x4x6x6xf32>) {dilations = [1, 1], group = 1, kernel_shape = [3, 3],
      pads = [0, 0, 0, 0], strides = [1, 1], perf_config = "gemm:mPerBlock=48"}
      : tensor<1x4x6x6xf32>
  return %y : tensor<1x4x6x6xf32>
}
"""


@pytest.mark.parametrize("dtype", [None, "f16"])
def test_a_config_on_an_op_outlives_rewrites_of_the_op(dtype):
    [kernel] = rocfuse.compile(CONFIGURED_CONV, dtype=dtype).report()["kernels"].values()
    assert "hip.pad" not in kernel["ops"]
    assert kernel["perf_config"] == "gemm:mPerBlock=48"


def test_rock_arch_may_be_a_whole_target_id():
    text = """
    func.func @k(%x: tensor<4xf32>) -> tensor<4xf32>
        attributes {rock.kernel, rock.arch = "amdgcn-amd-amdhsa:gfx90a:sramecc+:xnack-"} {
      return %x : tensor<4xf32>
    }
    """
    module = parse(text, "k.mlir", mlir.new_context())
    ConvertToRocdl().run(module)
    assert 'chip = "gfx90a"' in str(module)
