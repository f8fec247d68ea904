"""TOSA with `?` extents, in the forms that torch-mlir gives it."""

import numpy as np
import pytest

import rocfuse
from rocfuse.dialects import dispatch
from rocfuse.embedding import ConvertTosa, Fuse, NameExtents, parse

LINEAR = """
func.func @main(%x: tensor<?x4xf32>) -> tensor<?x2xf32> {
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %w = "tosa.const"() <{values = dense<[[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]]]>
      : tensor<1x4x2xf32>}> : () -> tensor<1x4x2xf32>
  %rows = tosa.const_shape {values = dense<[1, -1, 4]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %flat = tosa.const_shape {values = dense<[-1, 2]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %a = tosa.reshape %x, %rows : (tensor<?x4xf32>, !tosa.shape<3>) -> tensor<1x?x4xf32>
  %b = tosa.matmul %a, %w, %zero, %zero
      : (tensor<1x?x4xf32>, tensor<1x4x2xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x?x2xf32>
  %y = tosa.reshape %b, %flat : (tensor<1x?x2xf32>, !tosa.shape<2>) -> tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}
"""


def test_one_program_serves_every_batch():
    program = rocfuse.compile(LINEAR, symbols={"input0.0": (0, 2, 6)})
    for batch in (0, 1, 5):
        x = np.arange(batch * 4, dtype=np.float32).reshape(batch, 4)
        [y] = program.run([x], device="sim")
        np.testing.assert_array_equal(y, x @ np.arange(1, 9).reshape(4, 2))


def test_a_shape_pins_it():
    program = rocfuse.compile(LINEAR, shapes={"input0": (3, 4)})
    assert (program.outputs["output0"].shape, dict(program.symbols)) == ((3, 2), {})


@pytest.mark.parametrize("first", [[], [NameExtents(strict=True)]])
def test_it_is_fused(first):
    module = parse(LINEAR)
    for step in (*first, Fuse()):
        step.run(module)
        module.operation.verify()
    assert dispatch.kernels_in(module.operation) and "tosa." not in str(module)


def pool(before, after, kernel=3):
    return f"""
    func.func @main(%x: tensor<1x?x1x1xf32>) -> tensor<1x?x1x1xf32> {{
      %y = tosa.max_pool2d %x {{kernel = array<i64: {kernel}, 1>, stride = array<i64: 2, 1>,
          pad = array<i64: {before}, {after}, 0, 0>}} : (tensor<1x?x1x1xf32>) -> tensor<1x?x1x1xf32>
      return %y : tensor<1x?x1x1xf32>
    }}"""


def test_uneven_pads_hold_only_at_the_sizes_that_they_were_chosen_for():
    """torch-mlir drops the last pad of `MaxPool2d(3, 2, 1)`, which an odd height would need."""
    even, odd = (np.arange(n, dtype=np.float32).reshape(1, n, 1, 1) for n in (4, 5))
    program = rocfuse.compile(pool(1, 0))
    assert program.run([even], device="sim")[0].ravel().tolist() == [1, 3]
    with pytest.raises(rocfuse.Error, match=r"input0\.1/2"):
        program.run([odd], device="sim")
    assert rocfuse.compile(pool(1, 1)).run([odd], device="sim")[0].ravel().tolist() == [1, 3, 4]


def with_shape(op, values, result):
    return f"""
    func.func @main(%x: tensor<?x4xf32>) -> {result} {{
      %s = tosa.const_shape {{values = dense<{values}> : tensor<2xindex>}} : () -> !tosa.shape<2>
      %y = tosa.{op} %x, %s : (tensor<?x4xf32>, !tosa.shape<2>) -> {result}
      return %y : {result}
    }}"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (with_shape("tile", [-1, 1], "tensor<?x4xf32>"), "does not say how often it repeats"),
        (pool(1, 0, kernel=2), "'tosa.max_pool2d' op has uneven pads"),
    ],
)
def test_what_cannot_be_expressed_is_left_by_the_pass_and_refused_by_compile(source, reason):
    ConvertTosa().run(module := parse(source))
    assert str(module) == str(parse(source))
    with pytest.raises(rocfuse.Error, match=reason):
        ConvertTosa(strict=True).run(module)
    with pytest.raises(rocfuse.Error, match=reason):
        rocfuse.compile(source)


def test_a_fixed_result_pins_the_input():
    program = rocfuse.compile(with_shape("reshape", [2, 6], "tensor<2x6xf32>"))
    assert program.inputs["input0"].shape == (3, 4)
