"""The reference evaluator against answers worked out by hand."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.graphs import graph, main_graph

from rocfuse import Error, mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.checking.reference.rules import RULES
from rocfuse.checking.selftest.op_cases import Case, module_of
from rocfuse.dialects.syntax.reader import parse
from rocfuse.dialects.table import TABLE
from rocfuse.types.datatypes import DType, TensorType

INF, NAN = np.inf, np.nan
I32_MIN, I32_MAX = -(2**31), 2**31 - 1


def result_of(op, *inputs, **attributes):
    module, arrays, _ = module_of([Case(op, inputs, attributes)])
    return evaluate(main_graph(module), arrays)[0]


def evaluate_text(text, inputs, folder=None):
    module = parse(text, "test.mlir", mlir.new_context())
    return evaluate(main_graph(module), inputs, folder)


def test_every_row_has_a_rule():
    assert RULES.keys() == TABLE.keys() - {"rocfuse.formula"}  # which is made of other rows


CONVENTIONS = [
    ("hip.add", bool, ([0, 0, 1, 1], [0, 1, 0, 1]), {}, [0, 1, 1, 0]),
    ("hip.sub", bool, ([0, 0, 1, 1], [0, 1, 0, 1]), {}, [0, 1, 1, 0]),
    ("hip.mul", bool, ([0, 0, 1, 1], [0, 1, 0, 1]), {}, [0, 0, 0, 1]),
    ("hip.max", bool, ([0, 0, 1, 1], [0, 1, 0, 1]), {}, [0, 1, 1, 1]),
    ("hip.less", bool, ([0, 0, 1, 1], [0, 1, 0, 1]), {}, [0, 1, 0, 0]),
    ("hip.and", np.uint8, ([2, 2, 0], [4, 0, 1]), {}, [1, 0, 0]),
    ("hip.not", np.uint8, ([0, 1, 2],), {}, [1, 0, 0]),
    ("hip.add", np.int8, ([127], [1]), {}, [-128]),
    ("hip.add", np.float16, ([2048, 2050, 65504], [1, 1, 16]), {}, [2048, 2052, INF]),
    ("hip.max", np.float16, ([NAN, 1, 2], [1, NAN, 3]), {}, [NAN, NAN, 3]),
    ("hip.div", np.int32, ([-7, 7, I32_MIN], [2, -2, -1]), {}, [-3, -3, I32_MIN]),
    ("hip.mod", np.int32, ([-7, 7, I32_MIN], [3, -3, -1]), {}, [2, -2, 0]),
    ("hip.mod", np.int32, ([-7, 7], [3, -3]), {"fmod": 1}, [-1, 1]),
    ("hip.round", np.float32, ([0.5, 1.5, 2.5, -2.5],), {}, [0, 2, 2, -2]),
    ("hip.softplus", np.float32, ([100, -INF, INF],), {}, [100, 0, INF]),
    ("hip.sigmoid", np.float32, ([-INF, 0, INF, NAN],), {}, [0, 0.5, 1, NAN]),
    ("hip.pow", np.float32, ([-2, -INF],), {"exponent": 3.0}, [-8, -INF]),
    ("rocfuse.pow", np.int8, ([3, 2, 1, -1, -1], [5, -1, -9, -3, -4]), {}, [-13, 0, 1, -1, 1]),
    ("rocfuse.shift_left", np.int8, ([3, 3, 3], [6, 8, -1]), {}, [-64, 0, 0]),
    ("rocfuse.shift_right", np.int8, ([-8, -8, 8], [1, 100, 100]), {}, [-4, -1, 0]),
    ("rocfuse.shift_right", np.uint8, ([200, 200], [7, 8]), {}, [1, 0]),
    ("rocfuse.argmin", np.float32, ([1, NAN, -5, NAN],), {}, [1]),
    ("rocfuse.argmax", np.float32, ([9, NAN, 9, NAN, 0],), {"select_last_index": 1}, [3]),
    ("rocfuse.argmin", np.int8, ([0, -128, 127, -128],), {}, [1]),
    ("hip.gather", np.int32, ([10, 20, 30], [-1, -3, -4, 3, I32_MAX]), {}, [30, 10, 10, 30, 30]),
    ("hip.gemm", np.float32, ([[2]], [[3]], [[NAN]]), {"beta": 0.0}, [[6]]),
    ("hip.matmul", np.int8, ([[100, 100]], [[1], [1]]), {}, [[-56]]),
    ("hip.matmul", np.float16, ([[2048, 1, 1]], [[1], [1], [1]]), {}, [[2050]]),
]


@pytest.mark.parametrize(("op", "dtype", "inputs", "attributes", "expected"), CONVENTIONS)
def test_conventions(op, dtype, inputs, attributes, expected):
    found = result_of(op, *(np.array(x, dtype) for x in inputs), **attributes)
    np.testing.assert_array_equal(found, np.array(expected, found.dtype))


@pytest.mark.parametrize(
    ("given", "to", "expected"),
    [
        (np.float32([INF, -INF, NAN, -1.9, 2**31]), "i32", [I32_MAX, I32_MIN, 0, -1, I32_MAX]),
        (np.float64([2**63, -(2.0**64)]), "i64", [2**63 - 1, -(2**63)]),
        (np.float16([-3, 300]), "ui8", [0, 255]),
        (np.int32([256, 0]), "i1", [True, False]),
        (np.int32([257, -1]), "ui8", [1, 255]),
        (np.uint8([2, 0]).view(bool), "i32", [1, 0]),
        # Each of these is just above a tie, which rounding in two steps would lose.
        (np.float64([1 + 2**-8 + 2**-40]), "bf16", [1 + 2**-7]),
        (np.float64([1 + 2**-11 + 2**-40]), "f16", [1 + 2**-10]),
        (np.int32([2**24 + 2**16 + 1]), "bf16", [2**24 + 2**17]),
        (np.int64([-(2**62 + 2**38 + 1)]), "f32", [-(2**62 + 2**39)]),
        (np.float64([1e300, -1e-300, NAN]), "bf16", [INF, 0, NAN]),
    ],
)
def test_casts(given, to, expected):
    found = result_of("hip.cast", given, to=1, result=TensorType(given.shape, DType(to)))
    assert found.dtype == DType(to).numpy
    np.testing.assert_array_equal(found.astype(np.array(expected).dtype), expected)


def test_a_cast_to_an_imported_bool_gives_0_or_1():
    found = result_of("hip.cast", np.int32([256, 0, 7]), to=9, result=TensorType((3,), DType.UI8))
    assert found.tolist() == [1, 0, 1]


def test_an_integer_mean_is_summed_widely_and_truncates():
    found = result_of("hip.reduce_mean", np.int8([[127, 126], [-128, -127]]), [1], keepdims=0)
    assert found.tolist() == [126, -127]


def test_each_op_rounds_to_its_type():
    module = graph(lambda b, x, y: b.op("hip.sub", b.op("hip.add", x, y), x), "1xbf16", "1xbf16")
    [found] = evaluate(main_graph(module), [np.array([256], bfloat16), np.array([1], bfloat16)])
    assert found.tolist() == [0]


def test_a_long_chain_needs_no_recursion_and_keeps_no_dead_values():
    def chain(b, x):
        for _ in range(2001):
            x = b.op("hip.neg", x)
        return x

    module, x = graph(chain, "50000xi32"), np.arange(50000, dtype=np.int32)
    tracemalloc.start()
    [found] = evaluate(main_graph(module), [x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, -x)
    assert peak < 100 * x.nbytes


OUTLINED = """
func.func @k(%a: tensor<2xf32>, %s: tensor<1xf32>) -> tensor<2xf32> attributes {rock.kernel} {
  %c = ub.poison : !hip.context
  %e = tensor.empty() : tensor<2xf32>
  %r = hip.mul(%c) ins(%a, %s : tensor<2xf32>, tensor<1xf32>) outs(%e : tensor<2xf32>)
         -> tensor<2xf32>
  return %r : tensor<2xf32>
}
func.func @main_graph(%c: !hip.context, %s: tensor<f32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %w = hip.constant {location = "w.data", offset = 4 : i64, size = 8 : i64} : tensor<2xf32>
  %shape = arith.constant dense<1> : tensor<1xindex>
  %v = tensor.reshape %s(%shape) : (tensor<f32>, tensor<1xindex>) -> tensor<1xf32>
  %e = tensor.empty() : tensor<2xf32>
  %r = hip.rocmlir(%c) @k ins(%w, %v : tensor<2xf32>, tensor<1xf32>) outs(%e : tensor<2xf32>)
         : tensor<2xf32>
  return %r, %e : tensor<2xf32>, tensor<2xf32>
}
"""


def test_dispatches_weights_files_and_empty_tensors(tmp_path):
    np.float32([9, 1, 2]).tofile(tmp_path / "w.data")
    product, empty = evaluate_text(OUTLINED, [np.float32([3])], tmp_path)
    assert (product.tolist(), empty.tolist()) == ([3, 6], [0, 0])


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ([], "takes 1 inputs, but was given 0"),
        ([np.float64(3)], "expected tensor<f32>, but was given tensor<f64>"),
        ([np.float32([3, 4])], "expected tensor<f32>, but was given tensor<2xf32>"),
        ([np.float32(3)], "test.mlir:10:8: error: the constant is in the file 'w.data'"),
    ],
)
def test_bad_calls_are_errors(inputs, complaint):
    with pytest.raises(Error, match=complaint):
        evaluate_text(OUTLINED, inputs)
