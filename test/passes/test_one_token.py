"""A decoder's layer takes five launches for one token, and has the bits of its unfused ops."""

import numpy as np
import pytest
from support.graphs import graph
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse import mlir
from rocfuse.checking.inputs import random_inputs
from rocfuse.checking.selftest.suites.decoders import gated, halves, normed, projected, rotated
from rocfuse.dialects import dispatch
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.passes.fuse import Fuse

SIZE, HEADS, SHARED = 32, 4, 2


def layer(is_packed):
    """The new keys and values are returned, and attention reads only the cache."""

    def body(b, x, cos, sin, keys, values):
        batch, tokens, width = mlir.type_of(x).shape

        def heads(y, count, seed):
            y = projected(b, y, count * SIZE, is_packed, seed)
            return b.transpose(b.reshape(y, (batch, tokens, count, SIZE)), (0, 2, 1, 3))

        y = normed(b, x)
        q, k, v = heads(y, HEADS, 3), heads(y, SHARED, 4), heads(y, SHARED, 5)
        y = b.op("rocfuse.attention", rotated(b, q, cos, sin), keys, values, scale=0.2)
        y = b.reshape(b.transpose(y, (0, 2, 1, 3)), (batch, tokens, HEADS * SIZE))
        x = b.op("hip.add", x, projected(b, y, width, is_packed))
        y = projected(b, gated(b, normed(b, x), 96, is_packed), width, is_packed)
        return b.op("hip.add", x, y), rotated(b, k, cos, sin), v

    return body


def both(module, arch="gfx942"):
    text = print_module(module)
    return [rocfuse.compile(text, arch, fusion=fusion) for fusion in ("graph", "none")]


def assert_same_bits(programs, inputs=None):
    inputs = inputs or random_inputs(programs[0].inputs, 0)
    for ours, theirs in zip(*(program.run(inputs, device="sim") for program in programs)):
        assert np.isfinite(ours).all()
        np.testing.assert_array_equal(ours, theirs)


def launches(module, arch="gfx942"):
    assert_same_bits(programs := both(module, arch))
    return len(programs[0].manifest.launches)


def planned(body, *inputs):
    Fuse("gfx942").run(module := graph(body, *inputs))
    return len(dispatch.kernels_in(module.operation))


@pytest.mark.slow
def test_a_layer_takes_five_launches():
    inputs = "1x1x160xf16", *["1x32xf16"] * 2, *["1x2x9x32xf16"] * 2
    assert launches(graph(layer(is_packed=True), *inputs), "gfx1151") == 5


@pytest.mark.slow
def test_a_dynamic_layer_takes_five_for_one_token_and_seven_for_more(tmp_path):
    types = "1,s,160:f16", *["s,32:f16"] * 2, *["1,2,9,32:f16"] * 2
    module = symbolic_graph(layer(is_packed=False), *types, s=symbol("s", 1, 1, 3))
    program, unfused = both(module)
    program.save(path := tmp_path / "layer.rocfuse")
    program = rocfuse.load(path)
    assert len(program.manifest.launches) == 5
    for tokens in (1, 3):
        shapes = (1, tokens, 160), *[(tokens, 32)] * 2, *[(1, 2, 9, 32)] * 2
        inputs = [np.random.default_rng(0).normal(size=x).astype(np.float16) for x in shapes]
        assert_same_bits([program, unfused], inputs)
    assert len(program.manifest.template.dispatches) == 7


def joined(b, y, c):
    """Turn pairs as ONNX defines it, with one thread writing both results."""
    first, second = halves(b, y)
    low = b.op("hip.sub", b.op("hip.mul", first, c), second)
    return b.concat([low, b.op("hip.add", b.op("hip.mul", second, c), first)], 2)


@pytest.mark.parametrize(
    ("rows", "pairs", "arch"), [(1, 16, "gfx1201"), (19, 1, "gfx942"), (19, 12, "gfx1151")]
)
def test_pairs_at_any_distance_join_the_product(rows, pairs, arch):
    def body(b, x, c):
        y = b.reshape(projected(b, x, 96, is_packed=False), (rows, 48 // pairs, 2 * pairs))
        return joined(b, y, c)

    assert launches(graph(body, f"{rows}x40xf16", f"{rows}x1x{pairs}xf16"), arch) == 1


def test_columns_that_are_not_pairs_stay_apart():
    def shifted(b, x):
        y = projected(b, x, 96, is_packed=False)
        return b.op("hip.mul", b.slice(y, 1, 0, 48), b.slice(y, 1, 16, 64))

    def twice(b, x):
        y = b.op("hip.mul", *halves(b, projected(b, x, 96, is_packed=False)))
        return b.op("hip.mul", *halves(b, y))

    assert [planned(body, "4x40xf16") for body in (shifted, twice)] == [2, 2]


def test_a_layer_norm_keeps_its_bits_in_two_products():
    def body(b, x, scale, w):
        y = b.op("hip.layer_norm", x, scale, axis=-1, epsilon=1e-5)
        return projected(b, y, 24, is_packed=False), b.op("hip.matmul", y, w)

    assert launches(graph(body, "1x1100xf32", "1100xf32", "1100x1000xf32"), "gfx1151") == 2


def test_a_norm_that_is_needed_elsewhere_keeps_its_kernel():
    def returned(b, x):
        return projected(b, y := normed(b, x), 64, is_packed=False), y

    def added(b, x):
        return b.op("hip.add", projected(b, y := normed(b, x), 64, is_packed=False), y)

    assert [planned(body, "1x64xf16") for body in (returned, added)] == [2, 2]


def test_a_workgroup_takes_several_tiles_after_its_norm():
    def body(b, x):
        return gated(b, normed(b, x), 1234, is_packed=True)

    programs = both(graph(body, "1x2048xf16"), "gfx1151")
    assert_same_bits(programs)
    [fused], [_, product, *_] = (program.manifest.launches for program in programs)
    assert fused.grid[0] == -(-product.grid[0] // 2)
