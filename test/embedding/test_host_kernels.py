"""Kernels that a host has outlined, as later revisions of hip-ep do, are one launch and right."""

import numpy as np
import pytest
from support.hip_cases import by_onnxruntime, normal
from support.quantized import integers

import rocfuse
from rocfuse.embedding import CompileKernels, Pointwise, parse, to_text
from rocfuse.types.datatypes import TensorType

pytestmark = pytest.mark.sweep


def t(shape, dtype="f32"):
    return f"tensor<{shape}x{dtype}>"


def hip(result, name, inputs, result_type, attributes=""):
    separator = "->" if name in ("add", "mul", "miopen.softmax") else ":"
    names, types = ", ".join(inputs), ", ".join(inputs.values())
    return f"""{result}_out = tensor.empty() : {result_type}
      {result} = hip.{name}(%c) ins({names} : {types}) outs({result}_out : {result_type})
          {{{attributes}}} {separator} {result_type}"""


def module(inputs, results, *body):
    """The kernel's arguments are %x0, %x1 and so on, and its results %y0, %y1 and so on."""
    ins, outs = ([str(TensorType.of(x)) for x in arrays] for arrays in (inputs, results))
    xs, ys, es = (
        ", ".join(f"%{stem}{n}" for n in range(len(types)))
        for stem, types in zip("xye", (ins, outs, outs))
    )
    arguments, given = ", ".join(f"%x{n}: {x}" for n, x in enumerate(ins)), ", ".join(outs)
    empties = "\n".join(f"%e{n} = tensor.empty() : {y}" for n, y in enumerate(outs))
    lines = "\n".join(body)
    return f"""func.func @mlir_k({arguments}) -> ({given}) attributes {{rock.kernel}} {{
      %c = ub.poison : !hip.context
      {lines}
      return {ys} : {given}
    }}
    func.func @main_graph(%c: !hip.context, {arguments}) -> ({given}) {{
      {empties}
      {ys} = hip.rocmlir(%c) @mlir_k ins({xs} : {", ".join(ins)}) outs({es} : {given}) : {given}
      return {ys} : {given}
    }}
    {{-# dialect_resources: {{ builtin: {{ two: "0x0400000000000040" }} }} #-}}"""


def zero(name, shape="1", dtype="f32"):
    values = f"dense<{'0.0' if dtype == 'f32' else 0}> : {t(shape, dtype)}"
    return f'{name} = "tosa.const"() <{{values = {values}}}> : () -> {t(shape, dtype)}'


def custom(result, operator, inputs, result_type):
    names = f'domain_name = "rocmlir", implementation_attrs = "", operator_name = "{operator}"'
    signature = f"({', '.join(inputs.values())}) -> {result_type}"
    return f'{result} = "tosa.custom"({", ".join(inputs)}) <{{{names}}}> : {signature}'


def prologue_and_two_results():
    a, b, w = normal(32, 24), normal(24), normal(24, 40)
    y = (a + b) @ w
    return (
        [a, b, w],
        [y, np.tanh(y).T],
        hip("%a", "add", {"%x0": t("32x24"), "%x1": t(24)}, t("32x24")),
        hip("%y0", "matmul", {"%a": t("32x24"), "%x2": t("24x40")}, t("32x40")),
        hip("%t", "tanh", {"%y0": t("32x40")}, t("32x40")),
        hip("%y1", "transpose", {"%t": t("32x40")}, t("40x32"), "perm = [1, 0]"),
    )


def integer_anchor():
    a, w = integers(np.uint8, 32, 64), integers(np.int8, 64, 16)
    sums = (a.astype(np.int32) - 128) @ w
    return (
        [a, w],
        [np.clip(np.rint(sums / 512), -128, 127).astype(np.int8)],
        hip(
            "%s",
            "quant_matmul",
            {"%x0": t("32x64", "ui8"), "%x1": t("64x16", "i8")},
            t("32x16", "i32"),
        ),
        hip("%f", "cast", {"%s": t("32x16", "i32")}, t("32x16"), "to = 1"),
        "%scale = hip.constant {value = dense<512.0> : tensor<f32>} : tensor<f32>",
        hip(
            "%y0", "quantize_linear", {"%f": t("32x16"), "%scale": "tensor<f32>"}, t("32x16", "i8")
        ),
    )


def two_products(k=13, n=48):
    a, b, bias, w = normal(32, k), normal(n, k), normal(n), normal(n, 24)
    inputs = {"%x0": t(f"32x{k}"), "%x1": t(f"{n}x{k}"), "%x2": t(n)}
    return (
        [a, b, bias, w],
        [np.tanh(a @ b.T / 8 + bias) @ w],
        hip("%h", "gemm", inputs, t(f"32x{n}"), "transB = 1, alpha = 0.125 : f32"),
        hip("%t", "tanh", {"%h": t(f"32x{n}")}, t(f"32x{n}")),
        hip("%y0", "matmul", {"%t": t(f"32x{n}"), "%x3": t(f"{n}x24")}, t("32x24")),
    )


def column_between_products():
    return two_products(128, 1)


def softmax_between_products():
    q, k, v = normal(2, 16, 8), normal(2, 8, 24), normal(2, 24, 8)
    weights = np.exp(q @ k)
    return (
        [q, k, v],
        [weights / weights.sum(2, keepdims=True) @ v],
        hip("%s", "matmul", {"%x0": t("2x16x8"), "%x1": t("2x8x24")}, t("2x16x24")),
        hip("%p", "miopen.softmax", {"%s": t("2x16x24")}, t("2x16x24")),
        hip("%y0", "matmul", {"%p": t("2x16x24"), "%x2": t("2x24x8")}, t("2x16x8")),
    )


def tosa_grouped_conv():
    x, w, bias = normal(1, 5, 5, 8), normal(6, 3, 3, 4), np.float32([1, 2, 3, 5, 8, 13])
    [y] = by_onnxruntime("Conv", x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2), bias, group=2)
    window = "pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>"
    return (
        [x, w],
        [y.transpose(0, 2, 3, 1)],
        zero("%z"),
        f'%b = "tosa.const"() <{{values = dense<{bias.tolist()}> : {t(6)}}}> : () -> {t(6)}',
        f'%y0 = "tosa.conv2d"(%x0, %x1, %b, %z, %z) <{{{window}, acc_type = f32}}> {{group = 2}}',
        f": ({t('1x5x5x8')}, {t('6x3x3x4')}, {t(6)}, {t(1)}, {t(1)}) -> {t('1x3x3x6')}",
    )


def tosa_integer_matmul():
    a, b = integers(np.int8, 1, 32, 64), integers(np.int8, 1, 64, 16)
    types = ", ".join(t(shape, "i8") for shape in ("1x32x64", "1x64x16", 1, 1))
    return (
        [a, b],
        [a.astype(np.int32) @ b],
        zero("%z", dtype="i8"),
        f'%y0 = "tosa.matmul"(%x0, %x1, %z, %z) : ({types}) -> {t("1x32x16", "i32")}',
    )


def tosa_unsigned():
    a, b, x = integers(np.int8, 40), integers(np.int8, 1, 40)[0] | 1, normal(40) * 100
    u, v, byte = a.view(np.uint8), b.view(np.uint8), t(40, "i8")
    return (
        [a, b, x],
        [
            u.astype(np.int32),
            (u // v).view(np.int8),
            np.maximum(u, v).view(np.int8),
            x.clip(-128, 127).astype(np.int8),
        ],
        custom("%y0", "unsigned_cast", {"%x0": byte}, t(40, "i32")),
        custom("%y1", "unsigned_div", {"%x0": byte, "%x1": byte}, byte),
        custom("%y2", "unsigned_max", {"%x0": byte, "%x1": byte}, byte),
        custom("%y3", "fp_to_int_cast", {"%x2": t(40)}, byte),
    )


def scalar_in_a_resource():
    x, values = normal(6), f"values = dense_resource<two> : {t(1)}"
    return (
        [x],
        [x + 2],
        f'%two = "tosa.const"() <{{{values}}}> : () -> {t(1)}',
        f"%y0 = tosa.add %x0, %two : ({t(6)}, {t(1)}) -> {t(6)}",
    )


def tables_in_a_kernel():
    x = normal(1, 2, 5)
    modes = "mode = 0, coord_transform = 1, nearest_mode = 2"
    return (
        [x],
        [np.triu(x[..., np.arange(7) * 5 // 7])],
        hip("%r", "resize", {"%x0": t("1x2x5")}, t("1x2x7"), modes),
        hip("%y0", "trilu", {"%r": t("1x2x7")}, t("1x2x7")),
    )


@pytest.mark.parametrize(
    "kernel",
    [
        prologue_and_two_results,
        integer_anchor,
        two_products,
        column_between_products,
        softmax_between_products,
        tosa_grouped_conv,
        tosa_integer_matmul,
        tosa_unsigned,
        tables_in_a_kernel,
        scalar_in_a_resource,
    ],
)
def test_a_kernel_is_one_launch_with_its_inputs_and_outputs_alone(kernel):
    inputs, expected, *_ = parts = kernel()
    program = rocfuse.compile(module(*parts), arch="gfx942")
    [launch] = program.report()["launches"]
    assert len(launch["args"]) == len(inputs) + len(expected)
    for y, wanted in zip(program.run(inputs, device="sim"), expected, strict=True):
        np.testing.assert_allclose(y, wanted, 0, 2e-5, strict=True)


def test_a_kernel_that_does_not_fit_is_left_as_it_was_with_the_reason():
    text = module(*two_products(k=200))
    with pytest.raises(rocfuse.Error, match=r"'hip.gemm' op sums 200 products"):
        CompileKernels().run(parse(text))
    left = parse(text)
    with pytest.warns(UserWarning, match=r"kernel 'mlir_k' is refused: 'hip.gemm' op sums 200"):
        CompileKernels(fallback=True).run(left)
    assert to_text(left).count("rocfuse.refusal = \"'hip.gemm' op sums 200") == 2
    assert "hip.gemm(" in to_text(left)
    assert "kernel_binary" not in to_text(left)


def test_a_table_that_is_too_large_for_a_kernel_is_named():
    modes = "mode = 1, coord_transform = 0, nearest_mode = 0"
    resize = hip("%y0", "resize", {"%x0": t(100)}, t(170), modes)
    with pytest.raises(rocfuse.Error, match="needs a table of 170 numbers, and can hold 64"):
        CompileKernels().run(parse(module([normal(100)], [normal(170)], resize)))


NEWER = f"""func.func @main_graph(%c: !hip.context, %x: {t(6)}, %b: {t(6)}) -> {t(6)} {{
  %y = hip.gated(%c) ins(%x : {t(6)}) gate(%b : {t(6)}) outs(%x : {t(6)})
      {{alpha = 2.0, onnx_node_name = "g"}} : {t(6)}
  return %y : {t(6)}
}}"""


def test_a_host_can_describe_a_hip_op_that_rocfuse_does_not_know():
    x, b = normal(2, 6)
    row = Pointwise("hip.gated", "x b", "alpha * x * b", {"alpha": 1.0})
    [y] = rocfuse.compile(NEWER, ops=[row]).run([x, b], device="sim")
    np.testing.assert_array_equal(y, 2 * x * b)
    with pytest.raises(rocfuse.Error, match=r"has 2 input\(s\) and a destination"):
        rocfuse.compile(NEWER, ops=[Pointwise("hip.gated", "x b c", "x + b + c", {"alpha": 1.0})])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("", "", "2:8: error: 'hip.gated' op is not supported$"),
        ("return %y", "return %x", "'hip.gated' op is not supported"),
        ("hip.gated", "hip.expp", "'hip.expp' op is not supported; did you mean 'hip.exp'"),
        ("hip.gated", "hip.exp", "'hip.exp' op has a clause that rocfuse does not know"),
    ],
)
def test_an_unknown_op_cannot_be_compiled_even_if_it_is_unused(old, new, complaint):
    with pytest.raises(rocfuse.Error, match=complaint):
        rocfuse.compile(NEWER.replace(old, new))
