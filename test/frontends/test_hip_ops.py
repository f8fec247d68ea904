"""Every compute op of hip-ep's dialect is compiled and run, or is refused by name."""

from dataclasses import replace

import numpy as np
import pytest
from support.hip_cases import CASES, IMAGE, PLACES, ROWS, Case, Fixed, normal
from support.onnx_models import function_of

import rocfuse
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects.ops import opaque
from rocfuse.dialects.table import TABLE
from rocfuse.embedding import parse
from rocfuse.frontends.hip.expansions import RULES

pytestmark = pytest.mark.sweep


def run(text, inputs, **options):
    return rocfuse.compile(text, arch="gfx942").run(inputs, device="sim", **options)


def first_case(op):
    return next(case for case in CASES if case.op == op)


def test_every_op_is_in_the_table_or_has_a_case_or_is_known_to_be_refused():
    """test_op_table.py runs the ops of the table."""
    assert {f"hip.{case.op}" for case in CASES} == RULES.keys()
    refused = {row.name for row in opaque.ROWS} - RULES.keys() - TABLE.keys()
    assert refused == {
        "hip.linear_attention",
        "hip.qmoe",
        "hip.qmoe_amd",
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_an_op_gives_what_it_defines(case):
    module = parse(case.text())
    evaluated = evaluate(function_of(module), case.arguments)
    for results in (run(case.text(), case.arguments), evaluated):
        for y, expected in zip(results, case.expected, strict=True):
            np.testing.assert_allclose(y, expected, 0, case.tolerance, strict=True)


OPEN = """func.func @main_graph(%c: !hip.context, %x: tensor<1x?xf32>)
    -> (tensor<1x?xf32>, tensor<2x?xi64>, tensor<i32>, tensor<i64>) {
  %one = arith.constant 1 : index
  %n = tensor.dim %x, %one : tensor<1x?xf32>
  %twice = arith.addi %n, %n : index
  %e = tensor.empty(%twice) : tensor<1x?xf32>
  %y = hip.resize(%c) ins(%x : tensor<1x?xf32>) outs(%e : tensor<1x?xf32>)
      {mode = 0, coord_transform = 0, nearest_mode = 0} : tensor<1x?xf32>
  %f = tensor.empty(%n) : tensor<2x?xi64>
  %g = tensor.empty() : tensor<i32>
  %found, %count = hip.nonzero(%c) ins(%x : tensor<1x?xf32>)
      outs(%f, %g : tensor<2x?xi64>, tensor<i32>) {input_data_type = 1}
      : tensor<2x?xi64>, tensor<i32>
  %h = tensor.empty() : tensor<i64>
  %size = hip.size(%c) ins(%y : tensor<1x?xf32>) outs(%h : tensor<i64>) : tensor<i64>
  return %y, %found, %count, %size : tensor<1x?xf32>, tensor<2x?xi64>, tensor<i32>, tensor<i64>
}"""


def test_destinations_may_have_open_extents():
    program = rocfuse.compile(OPEN, arch="gfx942")
    for x in (normal(1, n).clip(0) for n in (3, 21)):
        y, found, count, size = program.run([x], device="sim")
        np.testing.assert_array_equal(y, x.repeat(2, 1))
        np.testing.assert_array_equal(found[:, :count], np.nonzero(x))
        assert size == y.size


def test_random_ops_without_a_seed_take_the_runs_and_differ():
    t = "tensor<2000xf32>"
    op = f"hip.random_normal_like(%c) ins(%x : {t}) outs(%x : {t}) {{scale = 3.0 : f32}} : {t}"
    text = f"""func.func @main_graph(%c: !hip.context, %x: {t}) -> ({t}, {t}) {{
      %a = {op}\n %b = {op}\n return %a, %b : {t}, {t} }}"""
    program = rocfuse.compile(text, arch="gfx942")
    (a, b), (again, _), (other, _) = (
        program.run([normal(2000)], device="sim", seed=seed) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(a, again)
    assert abs(a.mean()) < 0.3
    assert abs(a.std() - 3) < 0.3
    assert abs(np.corrcoef([a, b, other]) - np.eye(3)).max() < 0.1


def test_a_bad_index_of_a_scatter_is_an_error():
    case = first_case("scatter_nd")
    with pytest.raises(rocfuse.Error, match="index"):
        run(case.text(), [ROWS, np.int64([[3], [0]]), normal(2, 20)])


@pytest.mark.parametrize(
    ("op", "changes", "complaint"),
    [
        (
            "resize",
            {"attributes": {"mode": 2, "coord_transform": 0, "nearest_mode": 0}},
            "mode = 2",
        ),
        ("resize", {"expected": [ROWS]}, "cannot resize"),
        ("top_k", {"inputs": [ROWS, Fixed([5])]}, r"is given \[5\] for an extent of 4"),
        ("scatter_nd", {"attributes": {"reduction": "mean"}}, 'has reduction = "mean"'),
        ("cumsum", {"attributes": {"step": 2}}, "has the unknown attribute 'step'"),
        ("cumsum", {"inputs": [ROWS]}, "has 1 input"),
        ("cumsum", {"inputs": [ROWS, Fixed(1), ROWS], "clause": "start"}, "unknown clause 'start'"),
        ("causal_conv_with_state", {"attributes": {"ndim": 2}}, "only with ndim = 1"),
        ("trilu", {"expected": [PLACES]}, "has a result of"),
    ],
)
def test_a_form_that_makes_no_sense_is_refused(op, changes, complaint):
    with pytest.raises(rocfuse.Error, match=f"'hip.{op}' op .*{complaint}"):
        rocfuse.compile(replace(first_case(op), **changes).text())


@pytest.mark.parametrize(
    ("op", "count", "results"), [("qmoe", 6, 1), ("qmoe_amd", 2, 1), ("linear_attention", 3, 2)]
)
def test_the_ops_that_are_left_are_refused_by_name(op, count, results):
    with pytest.raises(rocfuse.Error, match=f"'hip.{op}' op is not supported$"):
        rocfuse.compile(Case(op, [IMAGE] * count, [IMAGE] * results).text())
