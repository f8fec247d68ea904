"""What the verifier refuses, and what it lets pass though it cannot be compiled."""

import re

import pytest

from rocfuse import Error, mlir
from rocfuse.dialects import verifier
from rocfuse.dialects.syntax.reader import parse

pytestmark = pytest.mark.sweep

CONTEXT = mlir.new_context()
KERNELS = """
func.func private @k(tensor<6xf32>, tensor<1xf32>) -> tensor<6xf32> attributes {rock.kernel}
"""


def module(line):
    """In `line`, `$6xf32` is a value of `tensor<6xf32>`, and a group's types are filled in."""
    tensors = list(dict.fromkeys(re.findall(r"\$([\w?]+)", line)))

    def typed(match):
        types = ", ".join(f"tensor<{name}>" for name in re.findall(r"\$([\w?]+)", match[1]))
        return f"({match[1]} : {types})"

    line = re.sub(r"(?<=\w)\((\$[^)]*)\)", typed, line)
    line = re.sub(r"\$([\w?]+)", lambda match: f"%t{tensors.index(match[1])}", line)
    arguments = "".join(f", %t{n}: tensor<{name}>" for n, name in enumerate(tensors))
    source = f"func.func @f(%c: !hip.context{arguments}) {{\n  {line}\n  return\n}}{KERNELS}"
    return parse(source, "in.mlir", CONTEXT)


def op(name, inputs, result, attributes="", destination=None):
    return (
        f"%r = hip.{name} ins({inputs}) outs(${destination or result}) {{{attributes}}}"
        f" : tensor<{result}>"
    ).replace(f"hip.{name}", "hip." + re.sub(r"^(\w+)", r"\1(%c)", name))


def constant(attributes, tensor="6xf32"):
    return f"%r = hip.constant {{{attributes}}} : tensor<{tensor}>"


PACKED = constant('location = "w", offset = 0, size = 3', "6xi8")

VALID = [
    op("exp", "$?x4xf32", "?x4xf32"),
    op("sub", "$?x1xf32, $4xf32", "3x4xf32"),
    op("less", "$?xf32, $f32", "?xui8"),
    op("cast", "$?xf32", "?xf16", "to = 10"),
    op("exp", "$4xf32", "4xf32", destination="?xf32"),
    op("matmul", "$?x3xf32, $3x5xf32", "?x5xf32"),
    op("reduce_sum", "$2x3xf32, $1xi64", "2x1xf32"),
    op("exp", "$4xf8E8M0FNU", "4xf8E8M0FNU"),
    op("rocmlir @k", "$6xf32, $1xf32", "6xf32"),
    op("rocmlir @k", "$6xf32, $f32", "6xf32"),
    op("rocmlir @compiled", "$2xi8", "6xf32", r'kernel_binary = "\FF", grid_size = 1'),
    constant("value = dense<1.0> : tensor<6xf32>, serialization_order = 0"),
    constant("value = dense_resource<__elided__> : tensor<6xf32>"),
    constant("memory_address = 4096, size = 24"),
    PACKED + "\n%s = hip.dequant_bnb4(%c) ins(%r : tensor<6xi8>) outs($6xf32) : tensor<6xf32>",
    '"other.op"() {value = 1} : () -> ()',
]

INVALID = [
    (op("sub", "$6xf32, $6xf16", "6xf32"), "needs one element type, but has f32 and f16"),
    (op("sub", "$6xf32, $5xf32", "6xf32"), "cannot broadcast 6 with 5"),
    (op("exp", "$6xf32", "6xf32", destination="5xf32"), "has a destination of tensor<5xf32>"),
    (op("cast", "$6xf32", "6xf16"), "needs the attribute 'to'"),
    (op("exp", "$?xi32", "?xi32"), "does not take i32"),
    (op("exp", "$?xf32", "?xf16"), "has a result of f16, but its inputs give f32"),
    (op("exp", "$?xf32", "?xf32", destination="?xf16"), "has a destination of tensor<?xf16>"),
    (op("sub", "$?xf32, $?xf16", "?xf32"), "needs one element type"),
    (op("sub", "$?x3xf32, $4xf32", "?x4xf32"), "cannot broadcast tensor<?x3xf32> to"),
    (op("transpose", "$?x3xf32", "3x?xf32"), "needs the attribute 'perm'"),
    (op("matmul", "$?x3xf32, $3x5xf16", "?x5xf32"), "needs one element type"),
    ("hip.exp(%c) ins($6xf32) outs($6xf32)", "needs a result for each tensor destination"),
    ('"hip.exp"(%c) : (!hip.context) -> ()', "cannot have 1 operand(s) and 0 result(s)"),
    ('%r = "hip.alloc"(%c, %c) : (!hip.context, !hip.context) -> memref<?xi8>', "needs index"),
    ('"hip.gqa"(%c) : (!hip.context) -> ()', "needs the attribute 'operandSegmentSizes'"),
    ('"hip.if"(%c) <{operandSegmentSizes = array<i32: 1>}> : (!hip.context) -> ()', "do not match"),
    ('"hip.miopen.graph"() : () -> ()', "needs one region"),
    ('"hip.a b"() : () -> ()', "unknown op 'hip.a b'"),
    ('"rocfuse.nothing"() : () -> ()', "unknown op 'rocfuse.nothing'"),
    (constant(""), "needs exactly one source"),
    (constant("value = dense<1.0> : tensor<6xf32>, size = 24"), "needs exactly one source"),
    (constant('location = "w", size = 24'), "needs exactly one source"),
    (constant('location = "w", offset = 0, size = 24, memory_address = 1'), "exactly one source"),
    (constant("value = dense<1.0> : tensor<6xf16>"), "has a value of tensor<6xf16>"),
    (constant("value = 1.0"), "needs dense elements"),
    (constant('location = "w", offset = 0, size = 12'), "tensor<6xf32> takes 24 bytes"),
    (constant('location = "w", offset = -1, size = 24'), "offset = -1"),
    (constant('location = "", offset = 0, size = 24'), "empty 'location'"),
    (constant("location = 1, offset = 0, size = 24"), "needs a string for 'location'"),
    (constant("memory_address = 0, size = 24"), "null 'memory_address'"),
    (constant("memory_address = 8, size = 24 : i32"), "needs an i64 for 'size'"),
    (constant("memory_address = 8, size = 24, serialization_order = -1"), "below 0"),
    (constant("memory_address = 8, size = 24", "?xf32"), "static shape"),
    (PACKED + "\n%s = hip.abs(%c) ins(%r : tensor<6xi8>) outs($6xi8) : tensor<6xi8>", "6 bytes"),
    (op("rocmlir @k", "$6xf32", "6xf32"), "passes 1 value(s), but @k takes 2"),
    (op("rocmlir @k", "$6xf32, $f16", "6xf32"), "tensor<f16> as value 1, but @k takes"),
    (op("rocmlir @k", "$6xf32, $1xf32", "6xf16"), "but @k returns tensor<6xf32>"),
    (op("rocmlir @z", "$6xf32", "6xf32", destination="5xf32"), "has a destination of"),
    (op("rocmlir @z", "$6xf32", "6xf32", "grid_size = -2"), "grid_size = -2"),
    (op("rocmlir @z", "$6xf32", "6xf32", "kernel_binary = 1"), "needs a string"),
    ("%r:2 = hip.rocmlir(%c) @z ins() outs($i8) : tensor<i8>, tensor<i8>", "one result for each"),
    ("%r = rocfuse.dispatch(%c) @z ins() outs($i8, $i8) : tensor<i8>", "one result for each"),
    ("%r = hip.qgemm(%c) ins($i8, $i8) b_per_channel($i8) outs($i8) : tensor<i8>", "2 operands in"),
]


@pytest.mark.parametrize("line", VALID)
def test_passes(line):
    parsed = module(line)
    verifier.verify(parsed)
    assert len(mlir.body_of(parsed.body.operations[0]).operations) == line.count("\n") + 2


@pytest.mark.parametrize(("line", "message"), INVALID)
def test_refuses(line, message):
    with pytest.raises(Error, match=re.escape(message)) as raised:
        module(line)
    column = 3 + re.search(r'"|hip\.|rocfuse\.', line).start()
    assert raised.value.where == f"in.mlir:2:{column}"


def test_ops_of_equal_types_are_each_held_to_their_own_constants():
    def reduction(axis):
        return (
            f"%a{axis} = arith.constant dense<{axis}> : tensor<1xi64>\n"
            f"%r{axis} = hip.reduce_sum(%c) ins($2x3xf32, %a{axis}"
            " : tensor<2x3xf32>, tensor<1xi64>) outs($2x1xf32) : tensor<2x1xf32>\n"
        ).replace("ins(", "ins (")

    with pytest.raises(Error, match=r"in\.mlir:5:7: .* its inputs give tensor<1x3xf32>"):
        module(reduction(1) + reduction(0))


def test_a_module_changed_in_memory_is_checked_again():
    parsed = module(op("gelu", "$6xf32", "6xf32"))
    gelu = mlir.body_of(parsed.body.operations[0]).operations[0]
    gelu.attributes["approximate"] = mlir.ir.StringAttr.get("roughly", CONTEXT)
    with pytest.raises(Error, match=r"in\.mlir:2:8: error: 'hip\.gelu' op has approximate"):
        verifier.verify(parsed)
