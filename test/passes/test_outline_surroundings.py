"""Both passes among things that cannot be compiled: regions, branches, memrefs, other symbols."""

import re
from functools import partial

import pytest

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.dialects.syntax.reader import parse
from rocfuse.dialects.verifier import verify
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir
from rocfuse.support.errors import Error

fuse_chains = partial(Fuse, planner="chains")
both_passes = pytest.mark.parametrize("kind", [HipFuseRocmlir, fuse_chains], ids=["hip-ep", "fuse"])


def read(text):
    """`T` is a tensor type, and `%y = exp %x` an op that writes to `%out`."""
    text = re.sub(r"= (exp|neg|abs) (%\w+)", r"= hip.\1(%ctx) ins(\2 : T) outs(%out : T) : T", text)
    return parse(re.sub(r"\bT\b", "tensor<4xf32>", text), "model.mlir", mlir.new_context())


def function(body, name="main_graph", arguments="", attributes=""):
    return f"""func.func @{name}(%ctx: !hip.context, %x: T{arguments}) -> T {attributes} {{
        %out = tensor.empty() : T
        {body}
    }}"""


def fused(fusion, text):
    module = read(text)
    fusion.run(module)
    verify(module)
    return module


def hip_ops(module):
    """By function, with dispatches left out."""
    found = {
        dispatch.symbol(op): re.findall(r'= "hip\.(?!rocmlir)(\w+)', str(op))
        for op in dispatch.functions_in(module.operation)
    }
    return found.pop("main_graph"), sorted(found.values())


EXP = "%y = exp %x\n return %y : T"


@both_passes
def test_a_value_used_in_a_region_stays_available(kind):
    body = """%e = exp %x
        %n = neg %e
        %y = scf.if %go -> T {
          %a = abs %e
          scf.yield %a : T
        } else {
          scf.yield %n : T
        }
        return %y : T"""
    module = fused(kind(), function(body, arguments=", %go: i1"))
    assert hip_ops(module) == (["abs"], [["exp"], ["neg"]])


@both_passes
def test_each_block_is_fused_and_values_reach_later_blocks(kind):
    body = """%e = exp %x
        %n = neg %e
        cf.cond_br %go, ^more, ^done(%n : T)
      ^more:
        %a = abs %e
        %b = neg %a
        cf.br ^done(%b : T)
      ^done(%z: T):
        %y = exp %z
        return %y : T"""
    module = fused(kind(), function(body, arguments=", %go: i1"))
    assert hip_ops(module) == ([], [["abs", "neg"], ["exp"], ["exp"], ["neg"]])


@both_passes
def test_ops_that_may_have_effects_are_not_dropped(kind):
    body = """%unused = "onnx.Foo"(%x) : (T) -> T
        hip.neg(%ctx) ins(%m : memref<4xf32>) outs(%m : memref<4xf32>)
        """
    text = str(fused(kind(), function(body + EXP, arguments=", %m: memref<4xf32>")))
    assert re.search(r"(?s)@main_graph.*onnx\.Foo.*hip\.neg.*kernel = ", text)


@both_passes
def test_dynamic_ops_stay_between_two_chains(kind):
    body = """%e = exp %x
        %d = tensor.extract_slice %e[0] [%n] [1] : T to tensor<?xf32>
        %free = tensor.empty(%n) : tensor<?xf32>
        %t = hip.tanh(%ctx) ins(%d : tensor<?xf32>) outs(%free : tensor<?xf32>) : tensor<?xf32>
        %s = tensor.cast %t : tensor<?xf32> to T
        %y = neg %s
        return %y : T"""
    module = fused(kind(), function(body, arguments=", %n: index"))
    assert hip_ops(module) == (["tanh"], [["exp"], ["neg"]])


def test_ops_that_differ_only_in_a_property_are_told_apart():
    body = """%a = "hip.mod"(%ctx, %i, %i, %i) <{fmod = 1}> : (!hip.context, I, I, I) -> I
        %b = "hip.mod"(%ctx, %a, %i, %i) <{fmod = 0}> : (!hip.context, I, I, I) -> I
        %c = "hip.mod"(%ctx, %b, %i, %i) <{fmod = 1}> : (!hip.context, I, I, I) -> I
        %y = hip.cast(%ctx) ins(%c : I) outs(%out : T) {to = 1} : T
        return %y : T"""
    text = function(body, arguments=", %i: I").replace("I", "tensor<4xi32>")
    assert hip_ops(fused(HipFuseRocmlir(), text)) == (["mod", "mod"], [["cast"], ["mod"]])


def test_a_dequantised_weight_is_an_ordinary_input():
    module = fused(
        HipFuseRocmlir(),
        """func.func @main_graph(%ctx: !hip.context, %a: tensor<2x8xf32>, %q: tensor<16xui8>,
                                 %s: tensor<2xf32>) -> tensor<2x4xf32> {
          %0 = tensor.empty() : tensor<8x4xf32>
          %w = hip.dequant_bnb4(%ctx) ins(%q, %s : tensor<16xui8>, tensor<2xf32>)
              outs(%0 : tensor<8x4xf32>) {K = 4, N = 8, block_size = 16, quant_type = 1}
              : tensor<8x4xf32>
          %1 = tensor.empty() : tensor<2x4xf32>
          %y = hip.matmul(%ctx) ins(%a, %w : tensor<2x8xf32>, tensor<8x4xf32>)
              outs(%1 : tensor<2x4xf32>) : tensor<2x4xf32>
          return %y : tensor<2x4xf32>
        }""",
    )
    assert hip_ops(module) == (["dequant_bnb4"], [["matmul"]])


@both_passes
def test_a_scalar_in_a_file_is_passed(kind):
    body = """%k = hip.constant {location = "w.data", offset = 0, size = 4} : tensor<f32>
        %y = hip.sub(%ctx) ins(%x, %k : T, tensor<f32>) outs(%out : T) : T
        return %y : T"""
    assert hip_ops(fused(kind(), function(body))) == (["constant"], [["sub"]])


def test_a_shape_known_only_from_the_result_type_is_no_argument():
    body = """%y = hip.expand(%ctx) ins(%one, %shape : tensor<1xf32>, tensor<1xi64>)
            outs(%out : T) : T
        return %y : T"""
    module = fused(Fuse(), function(body, arguments=", %one: tensor<1xf32>, %shape: tensor<1xi64>"))
    [kernel] = dispatch.kernels_in(module.operation)
    assert "@expand_0(%arg0: tensor<1xf32>) ->" in str(kernel)
    assert "dense<4> : tensor<1xi64>" in str(kernel)


def test_a_function_without_a_context_can_still_dispatch():
    module = fused(Fuse(), "func.func @main_graph(%x: T) -> T { return %x : T }")
    assert "rocfuse.dispatch(%0) @copy_0 ins(%arg0 :" in print_module(module)


@pytest.mark.parametrize(("kind", "stem"), [(HipFuseRocmlir, "rocMlir"), (Fuse, "exp_")])
def test_names_avoid_other_symbols_and_compiled_kernels(kind, stem):
    compiled = f"""%c = hip.rocmlir(%ctx) @{stem}1 ins(%x : T) outs(%out : T)
            {{kernel_binary = "ELF", grid_size = 1, block_size = 64}} : T
        %y = exp %c
        return %y : T"""
    module = fused(kind(), f"func.func private @{stem}0()\n" + function(compiled))
    assert [dispatch.symbol(op) for op in dispatch.kernels_in(module.operation)] == [f"{stem}2"]


@both_passes
@pytest.mark.parametrize(
    ("text", "functions"),
    [
        (function(EXP, "other"), ("main_graph",)),
        (function(EXP, "k", attributes="attributes {rock.kernel}"), ("k",)),
        ("func.func private @main_graph(T) -> T", ("main_graph",)),
    ],
)
def test_other_functions_kernels_and_declarations_are_left_alone(kind, text, functions):
    assert str(fused(kind(functions=functions), text)) == str(read(text))


@both_passes
def test_a_missing_function_is_an_error_before_anything_changes(kind):
    module = read(function(EXP))
    with pytest.raises(Error, match="no function named 'step'"):
        kind(functions=("main_graph", "step")).run(module)
    assert dispatch.kernels_in(module.operation) == []


@both_passes
def test_ops_keep_their_locations_and_a_dispatch_has_its_heads(kind):
    module = fused(kind(), function("%e = exp %x\n %y = neg %e\n return %y : T"))
    lines = {
        op.name: mlir.place(op.location).split(":")[1]
        for parent in dispatch.functions_in(module.operation)
        for op in mlir.ops_in(mlir.body_of(parent))
        if op.name.startswith(("hip.", "rocfuse."))
    }
    assert list(lines.values()) == ["3", "4", "3"]


def test_decisions_name_the_users_lines():
    module = read(function("%e = exp %x\n %y = neg %e\n return %y : T"))
    [edge] = Fuse(planner="none").run_and_explain(module).unfused
    assert edge.producer.place.startswith("model.mlir:3:")
    assert edge.consumer.place.startswith("model.mlir:4:")
