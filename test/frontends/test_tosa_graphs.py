"""Whole TOSA functions: torch-mlir's idioms, and what cannot be converted."""

from pathlib import Path

import numpy as np
import pytest

import rocfuse
from rocfuse import mlir
from rocfuse.checking.inputs import random_inputs
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import dispatch, table
from rocfuse.embedding import ConvertTosa, Fuse, parse
from rocfuse.frontends.tosa import conversion

IDIOMS = Path(__file__).parents[1] / "lit" / "frontends" / "tosa-idioms.mlir"
CHUNKS = IDIOMS.read_text().split("// -----\n")


def function_of(module):
    return dispatch.functions_in(module.operation)[-1]


def converted(source, **options):
    module = parse(source, filename="model.mlir")
    ConvertTosa(**options).run(module)
    return module


@pytest.mark.parametrize("source", CHUNKS, ids=lambda text: text.split("@")[1].split("(")[0])
def test_an_idiom_computes_what_its_ops_do(source, monkeypatch):
    program = rocfuse.compile(source)
    inputs = list(random_inputs(program.inputs, 0).values())
    monkeypatch.setattr(conversion, "IDIOMS", {})
    monkeypatch.setattr("rocfuse.frontends.tosa.windows._untrimmed", lambda node: node.x)
    op_by_op = converted(source, simplify=False, strict=True)
    [expected], [found] = evaluate(function_of(op_by_op), inputs), program.run(inputs, device="sim")
    tolerance = 8 * np.finfo(expected.dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def test_pixels_that_a_window_would_reach_stay_sliced_off():
    [source] = (chunk for chunk in CHUNKS if "@trimmed" in chunk)
    wider = source.replace("1x4x4x2", "1x5x4x2")
    padded = source.replace("pad = array<i64: 0, 0, 0, 0>", "pad = array<i64: 1, 1, 0, 0>")
    for changed in (wider, padded.replace("1x2x2x2", "1x3x2x2")):
        assert "hip.slice" in str(converted(changed))


MIXED = """
func.func @main(%x: tensor<1x4x4xf32>, %go: tensor<i1>)
    -> (tensor<1x4x3xf32>, tensor<1x4x4xf32>) {
  %two = "tosa.const"() <{values = dense<2.0> : tensor<1x1x1xf32>}> : () -> tensor<1x1x1xf32>
  %a = tosa.add %x, %two : (tensor<1x4x4xf32>, tensor<1x1x1xf32>) -> tensor<1x4x4xf32>
  %re, %im = tosa.rfft2d %a : (tensor<1x4x4xf32>) -> (tensor<1x4x3xf32>, tensor<1x4x3xf32>)
  %y = tosa.sub %re, %im : (tensor<1x4x3xf32>, tensor<1x4x3xf32>) -> tensor<1x4x3xf32>
  %w = "tosa.cond_if"(%go) ({
    %b = tosa.sub %a, %two : (tensor<1x4x4xf32>, tensor<1x1x1xf32>) -> tensor<1x4x4xf32>
    tosa.yield %b : tensor<1x4x4xf32>
  }, {
    tosa.yield %a : tensor<1x4x4xf32>
  }) : (tensor<i1>) -> tensor<1x4x4xf32>
  return %y, %w : tensor<1x4x3xf32>, tensor<1x4x4xf32>
}
"""


def test_fusing_leaves_what_it_cannot_convert_with_its_constants():
    module = parse(MIXED)
    signature = function_of(module).attributes["function_type"]
    Fuse().run(module)
    module.operation.verify()
    function = function_of(module)
    names = [op.name for op in mlir.ops_in(mlir.body_of(function)) if op.name != "tensor.empty"]
    assert sorted(names) == [
        *("func.return", "rocfuse.dispatch", "rocfuse.dispatch"),
        *("tosa.cond_if", "tosa.const", "tosa.rfft2d", "ub.poison"),
    ]
    assert "tosa.sub" in str(function) and function.attributes["function_type"] == signature


@pytest.mark.parametrize("attempt", [rocfuse.compile, lambda text: converted(text, strict=True)])
def test_one_error_names_every_op_that_is_left(attempt):
    with pytest.raises(rocfuse.Error) as raised:
        attempt(MIXED)
    assert [line.partition(":")[2] for line in str(raised.value).splitlines()] == [
        "6:14: error: 'tosa.rfft2d' op is not supported",
        "8:8: error: 'tosa.cond_if' op is not supported",
    ]


@pytest.mark.parametrize(
    ("arguments", "op", "result", "reason"),
    [
        (
            "%x: tensor<2xi32>, %s: tensor<1xi8>",
            "tosa.mul %x, %x, %s : (tensor<2xi32>, tensor<2xi32>, tensor<1xi8>)",
            "tensor<2xi32>",
            "needs a constant for its shift",
        ),
        (
            "%x: tensor<2xf8E5M2>",
            "tosa.cast %x : (tensor<2xf8E5M2>)",
            "tensor<2xf32>",
            "unsupported type tensor<2xf8E5M2>",
        ),
        (
            "%x: tensor<2x!quant.uniform<i8:f32, 0.5>>",
            "tosa.identity %x : (tensor<2x!quant.uniform<i8:f32, 0.5>>)",
            "tensor<2x!quant.uniform<i8:f32, 0.5>>",
            "unsupported type",
        ),
        ("%x: tensor<2xi32>", "tosa.tanh %x : (tensor<2xi32>)", "tensor<2xi32>", "not take i32"),
        (
            "%x: tensor<1x2x2x1xi32>, %z: tensor<1xi32>",
            "tosa.avg_pool2d %x, %z, %z {acc_type = i32, kernel = array<i64: 2, 2>,"
            " pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>}"
            " : (tensor<1x2x2x1xi32>, tensor<1xi32>, tensor<1xi32>)",
            "tensor<1x1x1x1xi32>",
            "averages i32",
        ),
    ],
)
def test_a_rule_that_gives_up_leaves_nothing_behind(arguments, op, result, reason):
    source = (
        f"func.func @f({arguments}) -> {result} {{ %y = {op} -> {result} return %y : {result} }}"
    )
    assert str(converted(source)) == str(parse(source))
    with pytest.raises(rocfuse.Error, match=reason):
        rocfuse.compile(source)


RESOURCE = """
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %w = "tosa.const"() <{values = dense_resource<weights> : tensor<2xf32>}> : () -> tensor<2xf32>
  %y = tosa.add %x, %w : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32> loc("net.py":7:1)
  return %y : tensor<2xf32>
}
"""
BLOB = '{-# dialect_resources: {builtin: {weights: "0x040000000000803F00000040"}} #-}'


def test_weights_in_resources():
    [y] = rocfuse.compile(RESOURCE + BLOB).run([np.ones(2, np.float32)], device="sim")
    assert y.tolist() == [2, 3]


def test_a_file_without_its_resources_is_fused_but_not_compiled():
    module = parse(RESOURCE)
    Fuse().run(module)
    assert len(dispatch.kernels_in(module.operation)) == 1
    with pytest.raises(rocfuse.Error, match="dense_resource"):
        rocfuse.compile(RESOURCE)


def test_ops_keep_their_locations():
    ops = mlir.ops_in(mlir.body_of(function_of(module := converted(RESOURCE + BLOB))))
    assert [mlir.place(op.location) for op in ops if op.name in table.TABLE] == ["net.py:7:1"]
    module.operation.verify()
