"""Each TOSA op against its specification."""

import numpy as np
import pytest
from support.tosa_cases import CASES

import rocfuse
from rocfuse import mlir
from rocfuse.checking.reference.evaluator import data_arguments, evaluate
from rocfuse.dialects import dispatch, verifier
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.dialects.syntax.reader import parse
from rocfuse.frontends.tosa.conversion import RULES
from rocfuse.passes.convert_tosa import ConvertTosa
from rocfuse.runtime.shapes.solving import Solver

pytestmark = pytest.mark.sweep

LARGE = pytest.mark.large
EVERY_CASE = pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)


def assert_right(found, case):
    assert (found.shape, found.dtype) == (case.expected.shape, case.expected.dtype)
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, case.expected, rtol=2e-6, atol=2e-6)
    else:
        np.testing.assert_array_equal(found, case.expected)


def test_every_rule_has_a_case():
    assert {case.op for case in CASES} | {"const"} == RULES.keys()


@EVERY_CASE
def test_the_hip_ops_mean_what_the_op_does(case):
    module = parse(case.text(), "case.mlir", mlir.new_context())
    ConvertTosa(strict=True, simplify=False).run(module)
    verifier.verify(module)
    assert "tosa." not in str(module)
    [function] = dispatch.functions_in(module.operation)
    assert_right(evaluate(function, case.arguments)[0], case)


def test_a_negative_pad_is_no_crop():
    text = """func.func @main(%x: tensor<5xf32>, %fill: tensor<1xf32>) -> tensor<?xf32> {
      %widths = tosa.const_shape {values = dense<[2, -1]> : tensor<2xindex>} : () -> !tosa.shape<2>
      %y = tosa.pad %x, %widths, %fill
          : (tensor<5xf32>, !tosa.shape<2>, tensor<1xf32>) -> tensor<?xf32>
      return %y : tensor<?xf32> }"""
    with pytest.raises(rocfuse.Error, match="has a negative width"):
        ConvertTosa(strict=True).run(parse(text, "case.mlir", mlir.new_context()))


SHAPING = ("reshape", "slice", "tile", "reverse", "scatter", "resize", "conv2d")
# The first would assume that one of two open axes is a multiple, and the others need them fixed.
ONLY_THE_BATCH = ("reshape", "resize", "rescale")
OPEN_CASES = [
    *(pytest.param(x, (0,), marks=[] if x.op in SHAPING else LARGE, id=x.op) for x in CASES),
    *(pytest.param(x, (1, 2), marks=LARGE, id=x.op) for x in CASES if x.op not in ONLY_THE_BATCH),
]


@pytest.mark.parametrize(("case", "open_axes"), OPEN_CASES)
def test_they_mean_the_same_with_open_extents(case, open_axes):
    module = parse(case.text(open_axes), "case.mlir", mlir.new_context())
    ConvertTosa(strict=True, simplify=False).run(module)
    [function] = dispatch.functions_in(module.operation)
    types = dict(enumerate(map(mlir.type_of, data_arguments(function))))
    shapes = dict(enumerate(x.shape for x in case.arguments))
    substitute_in(function, Solver(symbols_of(function), types).solve(shapes))
    assert_right(evaluate(function, case.arguments)[0], case)


@LARGE
@EVERY_CASE
def test_the_kernels_compute_what_the_op_does(case):
    assert_right(rocfuse.compile(case.text()).run(case.arguments, device="sim")[0], case)
