"""An attribute that rocfuse does not know may change what its op computes."""

import pytest

import rocfuse
from rocfuse import mlir
from rocfuse.dialects.syntax.reader import parse
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir

T = "tensor<1x2x4xf32>"
ROW = "tensor<1x2x1xf32>"
EXP = f"%y = hip.exp(%c) ins(%x : {T}) outs(%x : {T}) {{ATTRIBUTE}} : {T}"
BODIES = {
    "hip.exp": EXP,
    "hip.multi_head_attention": f"""%y = hip.multi_head_attention(%c)
        ins(%x, %x, %x : {T}, {T}, {T}) outs(%x : {T}) {{num_heads = 1, ATTRIBUTE}} : {T}""",
    "hip.constant": f"""%k = hip.constant {{value = dense<1.0> : {T}, ATTRIBUTE}} : {T}
        %y = hip.mul(%c) ins(%x, %k : {T}, {T}) outs(%x : {T}) -> {T}""",
    "tosa.tanh": f"%y = tosa.tanh %x {{ATTRIBUTE}} : ({T}) -> {T}",
    # The rule of the outer sum would take in the inner one.
    "tosa.reduce_sum": f"""%s = tosa.reduce_sum %x {{axis = 2 : i32, ATTRIBUTE}} : ({T}) -> {ROW}
        %t = tosa.reduce_sum %s {{axis = 0 : i32}} : ({ROW}) -> {ROW}
        %y = tosa.add %x, %t : ({T}, {ROW}) -> {T}""",
}


OPS = [name for name in BODIES if name != "hip.constant"]


def model(body, attribute="activation = 1"):
    body = body.replace("ATTRIBUTE", attribute)
    return f"func.func @main_graph(%c: !hip.context, %x: {T}) -> {T} {{\n{body}\nreturn %y : {T} }}"


def outside_kernels(text, fusion):
    module = parse(text, "m.mlir", mlir.new_context())
    fusion.run(module)
    return [op.name for op in mlir.own_ops(mlir.ops_in(module.body)[-1])]


@pytest.mark.parametrize("name", BODIES)
def test_it_is_an_error_if_the_op_must_be_compiled(name):
    with pytest.raises(rocfuse.Error, match="has the unknown attribute 'activation'"):
        rocfuse.compile(model(BODIES[name]), arch="gfx942")


@pytest.mark.parametrize("name", OPS)
def test_the_op_is_not_fused(name):
    with pytest.warns(UserWarning, match=f"'{name}' op has the unknown attribute 'activation'"):
        assert name in outside_kernels(model(BODIES[name]), Fuse())


@pytest.mark.parametrize("fusion", [Fuse(), HipFuseRocmlir()], ids=lambda fusion: fusion.name)
def test_it_is_told_from_a_like_op_without_the_attribute(fusion):
    plain = f"%y = hip.exp(%c) ins(%odd : {T}) outs(%x : {T}) : {T}"
    with pytest.warns(UserWarning, match="'hip.exp' op has the unknown attribute"):
        left = outside_kernels(model(EXP.replace("%y", "%odd") + "\n" + plain), fusion)
    assert left.count("hip.exp") == 1


@pytest.mark.parametrize("attribute", ["acme.note = 1", 'onnx_node_name = "n"'])
@pytest.mark.parametrize("name", OPS)
def test_one_that_carries_no_meaning_is_passed_over(name, attribute):
    assert name not in outside_kernels(model(BODIES[name], attribute), Fuse())
