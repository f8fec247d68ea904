"""Every op survives reading and printing, in both forms."""

import io

import pytest

from rocfuse import mlir
from rocfuse.dialects.syntax.forms import FORMS
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.dialects.syntax.reader import parse

pytestmark = pytest.mark.sweep

T, M = "tensor<6xf32>", "memref<6xf32, 1>"
CONTEXT = mlir.new_context()

# NAME/INPUTS[/OUTPUTS], written out here apart from the tables that the code reads.
USUAL = """
    add/2 sub/2 mul/2 min/2 max/2 div/2 mod/2 equal/2 less/2 and/2 or/2 not/1 where/3 abs/1 neg/1
    sign/1 exp/1 log/1 sqrt/1 reciprocal/1 sin/1 cos/1 atan/1 tanh/1 erf/1 ceil/1 floor/1 round/1
    sigmoid/1 silu/1 softplus/1 leaky_relu/1 gelu/1 bias_gelu/2 fast_gelu/1 cast/1 swish/1 prelu/2
    swiglu/2 pow/1 isnan/1 miopen.add/2 conv/2 conv/3 conv_transpose/3 matmul/2 gemm/2 gemm/3
    transpose/1 miopen.softmax/1 layer_norm/2/3 layer_norm/3 rms_norm/2 skip_rms_norm/3/2
    skip_rms_norm/4 instance_norm/3 batch_norm/5 group_norm/3 lrn/1 reduce_sum/2 reduce_mean/2
    reduce_max/2 reduce_min/2 reduce_prod/2 reduce_l2/2 pool/1 pool/1/2 global_pool/1 resize/1
    gqa/3/3 gqa/7/3 gqa/14/4 multi_head_attention/1 multi_head_attention/10/4 linear_attention/3/2
    rope/3 rope/4 causal_conv_with_state/2/2 causal_conv_with_state/4/2 gather/2 gather_elements/2
    gather_nd/2 scatter_elements/3 scatter_nd/3 slice/3 pad/2 tile/2 expand/2 compress/2 one_hot/3
    nonzero/1/2 top_k/2/2 cumsum/2 range/3 size/1 trilu/2 grid_sample/2 random_normal_like/1
    quantize_linear/2 dequantize_linear/2 dequant_bnb4/2 matmul_nbits/3 gather_block_quantized/3
    quant_conv/2 quant_matmul/2
    qadd/2 qmul/2 qmatmul/2 qgemm/2 qgemm/3 qconv/5 qlinear_conv/8 qlinear_matmul/8
    qlpnormalization/1 qsigmoid/1 qmoe/6 qmoe_amd/7
"""
ARROWS = {"add", "mul", "silu", "miopen.add", "miopen.softmax"}


def function(line, value_type=T):
    arguments = "".join(f", %arg{n}: {value_type}" for n in range(1, 7))
    return (
        f"module {{\n  func.func @f(%arg0: !hip.context{arguments}) {{\n"
        f"    {line}\n    return\n  }}\n}}\n"
    )


def group(keyword, numbers, value_type=T):
    values = ", ".join(f"%arg{n}" for n in numbers)
    return f"{keyword}({values} : {', '.join([value_type] * len(numbers))})"


def signature(operands, results=1):
    types = ", ".join([T] * results)
    return f"(!hip.context{f', {T}' * operands}) -> " + (types if results == 1 else f"({types})")


def printed(source, **flags):
    return print_module(parse(source, "in.mlir", CONTEXT), **flags)


def assert_survives(text):
    stream = io.BytesIO()
    parse(text, "in.mlir", CONTEXT).operation.write_bytecode(stream)
    assert printed(text) == text
    assert printed(printed(text, generic=True)) == text
    assert printed(printed(text, debug_info=True)) == text
    assert printed(stream.getvalue()) == text


@pytest.mark.parametrize("entry", USUAL.split())
def test_usual_op(entry):
    name, inputs, outputs = [*entry.split("/"), "1"][:3]
    inputs, outputs = [1 + n % 5 for n in range(int(inputs))], [6] * int(outputs)

    def custom(value_type):
        operands = f"{group('ins', inputs, value_type)} {group('outs', outputs, value_type)}"
        return f"hip.{name}(%arg0) {operands} {{note}}"

    on_memrefs = function(custom(M), M)
    assert printed(on_memrefs) == printed(printed(on_memrefs, generic=True)) == on_memrefs

    # Complex elements are valid for every op and compiled for none, so no shape rule objects.
    tensor = "tensor<6xcomplex<f32>>"
    results = "%0" if len(outputs) == 1 else f"%0:{len(outputs)}"
    separator = "->" if name in ARROWS else ":"
    types = ", ".join([tensor] * len(outputs))
    on_tensors = function(f"{results} = {custom(tensor)} {separator} {types}", tensor)
    assert printed(on_tensors) == printed(printed(on_tensors, generic=True)) == on_tensors


def test_the_list_above_and_the_special_ops_are_all_there_is():
    special = """constant rocmlir loop if yield readback_dim readback_scalar hipdnn_graph
        hipdnn_graph_outline miopen.graph hipblaslt.graph alloc alloc_output free get_pool
        get_host_scratch get_constant"""
    names = {f"hip.{entry.split('/')[0]}" for entry in f"{USUAL} {special}".split()}
    assert names == {name for name in FORMS if name.startswith("hip.")}


@pytest.mark.parametrize(
    ("name", "inputs", "clauses", "order", "segments"),
    [
        ("fast_gelu", [1], {"bias": [2]}, [1, 2], None),
        ("dequantize_linear", [1, 2], {"zero_point": [3]}, [1, 2, 3], None),
        ("gather_block_quantized", [1, 2, 3], {"zero_points": [4]}, [1, 2, 3, 4], None),
        ("pad", [1, 2], {"axes": [3]}, [1, 2, 3], "1, 1, 1, 0, 1, 1"),
        ("slice", [1, 2, 3], {"steps": [4]}, [1, 2, 3, 4], "1, 1, 1, 1, 0, 1, 1"),
        ("matmul_nbits", [1, 2, 3], {"bias": [4]}, [1, 2, 3, 4], "1, 1, 1, 1, 0, 0, 1, 1"),
        ("qgemm", [1, 2, 3], {"b_per_channel": [4, 5]}, [1, 2, 4, 5, 3], "1, 1, 1, 1, 1, 1, 1"),
        ("qgemm", [1, 2, 3], {}, [1, 2, 3], "1, 1, 1, 0, 0, 1, 1"),
        (
            "qmoe",
            [1] * 6,
            {"fc2_bias": [2], "router_weights": [3]},
            [1] * 6 + [2, 3],
            "1, 1, 1, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 1, 1",
        ),
    ],
)
def test_clauses_have_their_place_in_the_generic_form(name, inputs, clauses, order, segments):
    groups = [group(*pair) for pair in {"ins": inputs, **clauses, "outs": [6]}.items()]
    text = function(f"%0 = hip.{name}(%arg0) {' '.join(groups)} : {T}")
    assert_survives(text)
    operands = ", ".join(f"%arg{n}" for n in (0, *order, 6))
    properties = f" <{{operandSegmentSizes = array<i32: {segments}>}}>" if segments else ""
    assert f'"hip.{name}"({operands}){properties} : ' in printed(text, generic=True)


def test_an_op_that_skips_an_optional_input_stays_generic():
    sizes = "1, 1, 1, 0, 1, 1, 1"  # a past state but no bias
    assert_survives(
        function(
            '%0:2 = "hip.causal_conv_with_state"(%arg0, %arg1, %arg2, %arg3, %arg5, %arg6) '
            f"<{{ndim = 2 : i64, operandSegmentSizes = array<i32: {sizes}>}}> {{note}} : "
            + signature(5, results=2)
        )
    )


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("swish", "alpha = 1.0", ""),
        ("swish", "alpha = 1.0 : f32", " {alpha = 1.000000e+00 : f32}"),
        ("leaky_relu", "alpha = 0.02", " {alpha = 2.000000e-02 : f64}"),
        ("gelu", 'approximate = "none", z = "a, b = }"', ' {z = "a, b = }"}'),
        ("gelu", '"approximate" = "tanh", "a b"', ' {"a b", approximate = "tanh"}'),
        ("compress", "axis = 0, flatten = false", ""),
        ("multi_head_attention", "mask_filter_value = -10000.0 : f32, scale = 0.0 : f32", ""),
        ("multi_head_attention", "scale = -0.0 : f32", " {scale = -0.000000e+00 : f32}"),
        ("exp", "f = (i1) -> (i1, i1), l = [1, {a}]", " {f = (i1) -> (i1, i1), l = [1, {a}]}"),
        ("exp", "", ""),
    ],
)
def test_only_defaults_are_left_out(name, given, kept):
    op = f"%0 = hip.{name}(%arg0) {group('ins', [1])} {group('outs', [2])}"
    assert printed(function(f"{op} {{{given}}} : {T}")) == function(f"{op}{kept} : {T}")


@pytest.mark.parametrize("as_bytecode", [False, True])
def test_properties_become_ordinary_attributes(as_bytecode):
    source = function(
        f'%0 = "hip.swish"(%arg0, %arg1, %arg2) <{{alpha = 2.0}}> {{note}} : {signature(2)}\n'
        '"hip.miopen.graph"() <{a}> ({ "hip.hipblaslt.graph"() <{b}> ({}) : () -> () }) {c}'
        " : () -> ()"
    )
    if as_bytecode:
        stream = io.BytesIO()
        mlir.ir.Module.parse(source, CONTEXT).operation.write_bytecode(stream)
        source = stream.getvalue()
    module = parse(source, "in.mlir", CONTEXT)
    swish, outer, _ = mlir.ops_in(mlir.body_of(module.body.operations[0]))
    [inner] = mlir.ops_in(mlir.body_of(outer))
    names = [list(op.attributes.keys()) for op in (swish, outer, inner)]
    assert names == [["alpha", "note"], ["a", "c"], ["b"]]


@pytest.mark.parametrize(
    "line",
    [
        f'%0 = "hip.exp"(%arg1, %arg1, %arg2) : ({T}, {T}, {T}) -> {T}',
        f'%0 = "hip.exp"(%arg0, %arg1) : {signature(1)}',
        f'%0 = "hip.rocmlir"(%arg0, %arg1) <{{kernel = "k"}}> : {signature(1)}',
        f'%0 = "hip.rocmlir"(%arg0, %arg1) <{{kernel = @a::@b}}> : {signature(1)}',
        f'%0 = "hip.layer_norm"(%arg0, %arg1, %arg2, %arg3) : {signature(3)}',
        f'%0 = "hip.unheard_of"(%arg0) : {signature(0)}',
        '"hip.constant"() : () -> ()',
        '"hip.miopen.graph"() : () -> ()',
        '"hip.miopen.graph"() ({\n    }, {\n    }) : () -> ()',
    ],
)
def test_what_the_custom_form_cannot_say_is_printed_generically(line):
    without_properties = line.replace("<{", "{").replace("}>", "}")
    module = mlir.ir.Module.parse(function(without_properties), CONTEXT)
    assert print_module(module) == function(line)


def test_foreign_ops_are_left_alone():
    assert_survives(
        function(
            '%0 = "onnx.Loop"(%arg1) <{a = #x.y<hip.add(1)>}> ({\n'
            f"      %1 = hip.exp(%arg0) {group('ins', [1])} {group('outs', [2])} : {T}\n"
            f"    }}) {{hip.add = @hip.add, rocfuse.packed}} : ({T}) -> !x.y<hip.mul>"
        )
    )


def test_one_op_of_a_module_can_be_printed():
    line = f"%0 = hip.exp(%arg0) {group('ins', [1])} {group('outs', [2])} : {T}"
    module = parse(function(line), "in.mlir", CONTEXT)
    assert print_module(mlir.body_of(module.body.operations[0]).operations[0]) == line
