"""PackWeights, and the WeightTable that turns what it marks into a Program's weights."""

import gc

import numpy as np
import pytest
from support.graphs import main_graph
from support.quantized import integers
from support.rewriting import assert_close, build, kernel_ops, operations

from rocfuse import Error, mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import constants
from rocfuse.dialects.graph import is_weight
from rocfuse.dialects.syntax.reader import parse
from rocfuse.driver.weights import WeightTable
from rocfuse.frontends.model import Model
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.runtime.format import packing
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.validation import validate
from rocfuse.types.arrays import BINARY, UNARY
from rocfuse.types.datatypes import DType, TensorType


def table_of(module, folder=None, reserved=(), values=None):
    PackWeights().run(module)
    values = values or list(operations(module)[-1].operands)
    with module.context:
        assert all(map(is_weight, values))
        weights = WeightTable(values, folder and Model(b"", "", path=folder / "model"), reserved)
    manifest = Manifest("gfx942", {}, 0, {}, (), weights.parameter_types, tuple(weights.steps))
    validate(manifest, {name: TensorType.of(x) for name, x in weights.literals.items()})
    return weights, [weights.names[value] for value in values]


def loaded(weights, names, parameters=None):
    sources = {**(parameters or weights.parameters), **weights.literals}
    arrays = dict(packing.pack(weights.steps, sources, names))
    return [arrays[name] for name in names]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
def test_the_host_gives_the_bits_of_the_reference(dtype):
    def body(o):
        w, row = o.weight(f"4x6x{dtype}"), o.literal(f"6x{dtype}")
        return [
            *(o.op(f"hip.{name}", w, row) for name in BINARY),
            *(o.op(f"hip.{name}", w) for name in UNARY),
            *(o.cast(w, target) for target in (DType.F16, DType.BF16, DType.F32, DType.F64)),
            o.transpose(o.reshape(w, (2, 4, 3)), (2, 0, 1)),
            o.slice(w, 1, 5, -100, -2),
            o.concat([w, o.expand(row, (2, 6))], 0),
            o.pad(w, [1, 0, 2, 3], 0),
        ]

    module = build(body)
    for found, wanted in zip(loaded(*table_of(module)), evaluate(main_graph(module), [])):
        assert_close(found, wanted, 0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_the_host_wraps_and_saturates_as_the_reference_does(dtype):
    def body(o):
        w, row = o.weight(integers(dtype, 4, 6)), o.weight(integers(dtype, 6))
        floats = o.weight(np.array([np.nan, -1e9, -1.5, 2.5, 127.5, np.inf], "f"))
        return [
            *(o.op(f"hip.{name}", w, row) for name in ("add", "sub", "mul")),
            *(o.cast(row, target) for target in (DType.I16, DType.UI32, DType.F16, DType.F32)),
            o.op("hip.neg", w),
            o.op("hip.reduce_sum", o.cast(w, DType.I32), o.integers([0])),
            o.cast(o.op("hip.round", floats), DType.of(dtype)),
        ]

    module = build(body)
    for found, wanted in zip(loaded(*table_of(module)), evaluate(main_graph(module), [])):
        np.testing.assert_array_equal(found, wanted, strict=True)


UNPACKED = {
    "tanh": lambda o, x: o.tanh(o.weight("4xf32")),
    "input": lambda o, x: o.add(o.weight("4xf32"), x),
    "quotient of integers": lambda o, x: o.div(o.weight("4xi32"), 3),
    "cast of integers": lambda o, x: o.cast(o.weight("4x2xi8"), DType.F32),
    "other fill": lambda o, x: o.pad(o.weight("4xf32"), [1, 1], -0.0),
    "fill that may change": lambda o, x: o.pad(
        o.weight("4xf32"), [1, 1], o.weight(np.zeros((), "f"))
    ),
    "cropping": lambda o, x: o.pad(o.weight("4xf32"), [-1, 1]),
    "broadcast": lambda o, x: o.expand(o.weight("64xf32"), (1000, 64)),
    "outer product": lambda o, x: o.mul(o.weight("500x1xf32"), o.weight("500xf32")),
}


@pytest.mark.parametrize("case", UNPACKED)
def test_left_to_the_gpu(case):
    module = build(UNPACKED[case], "4xf32")
    PackWeights().run(module)
    assert len(kernel_ops(module)) == 1
    assert not is_weight(operations(module)[-1].operands[0])


def test_growth_is_limited_over_a_whole_chain():
    def body(o):
        w = o.weight("4096xf32")
        for _ in range(6):
            w = o.concat([w, w], 0)
        return w

    module = build(body)
    PackWeights().run(module)
    assert len(kernel_ops(module)) == 4


def test_rewritten_weights_follow_new_parameters():
    def folded(seed):
        def body(o, x):
            o.rng = np.random.default_rng(seed)
            y = o.convolve(x, o.weight("4x2x3x3xf32"))
            statistics = [o.weight("4xf32") for _ in range(3)]
            return o.batch_norm(y, *statistics, o.weight(np.full(4, seed, np.float32)))

        module = build(body, "1x2x5x5xf32")
        Simplify().run(module)
        Narrow().run(module)
        conv = next(op for op in operations(module) if op.name == "hip.conv")
        return table_of(module, values=list(conv.operands)[2:5])

    first, second = folded(1), folded(2)
    for rebound, wanted in zip(loaded(*first, second[0].parameters), loaded(*second)):
        assert_close(rebound, wanted, 0)


def test_names_are_unique_and_avoid_reserved_ones():
    def body(o):
        named = [constants.create(np.full(2, n, "f"), name) for n, name in enumerate(names)]
        return o.literal(np.full(2, 9, "f")), o.neg(named[0]), *named

    names = ["x", "literal", "x@packed", "x@weight"]
    weights, buffers = table_of(build(body), reserved={"x", "literal.1"})
    assert sorted(weights.parameters) == sorted(names)
    assert len(set(buffers) - {"x", "literal.1"}) == 6
    assert [array[0] for array in loaded(weights, buffers)] == [9, 0, 0, 1, 2, 3]


def test_one_name_for_two_types_is_refused():
    module = build(lambda o: [constants.create(np.ones(n, "f"), "w") for n in (2, 3)])
    with pytest.raises(Error, match="weight 'w' is both a tensor<2xf32> and a tensor<3xf32>"):
        table_of(module)


def test_arrays_outlive_the_module_and_are_not_copies():
    large = np.arange(4096, dtype=np.float32)
    weights, names = table_of(build(lambda o: [o.weight(large), o.literal(large[:5].copy())]))
    parameters, literals = weights.parameters, weights.literals
    del weights
    gc.collect()
    assert np.shares_memory(parameters[names[0]], large)
    assert literals[names[1]].tolist() == [0, 1, 2, 3, 4]


IN_FILES = """
func.func @main_graph(%c: !hip.context) -> (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) {
  %0 = hip.constant {location = "w.data", offset = 8 : i64, size = 8 : i64} : tensor<2xf32>
  %1 = hip.constant {location = "w.data", offset = 8 : i64, size = 8 : i64} : tensor<2xf32>
  %2 = hip.constant {location = "w.data", offset = 0 : i64, size = 24 : i64,
                     symbol_name_hint = "table"} : tensor<3x2xf32>
  %3 = tensor.extract_slice %2[2, 0] [1, 2] [1, 1] : tensor<3x2xf32> to tensor<2xf32>
  return %0, %1, %3 : tensor<2xf32>, tensor<2xf32>, tensor<2xf32>
}
"""


def test_constants_in_files(tmp_path):
    np.arange(6, dtype=np.float32).tofile(tmp_path / "w.data")
    weights, names = table_of(parse(IN_FILES, "model.mlir", mlir.new_context()), tmp_path)
    assert list(weights.parameters) == ["w.data+8", "table"]
    assert [array.tolist() for array in loaded(weights, names)] == [[2, 3], [2, 3], [4, 5]]
