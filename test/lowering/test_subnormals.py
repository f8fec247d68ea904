"""gfx90a's 16-bit matrix instructions flush subnormals, and its kernels keep them all the same."""

import numpy as np
import pytest
from support.attention import OWN, attention
from support.checked import conv, only_kernel, with_config
from support.graphs import graph
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.checking.check import check
from rocfuse.checking.simulator.program import simulate
from rocfuse.types.datatypes import DType

ARCH = "gfx90a"
TILE = "contract:v1:mPerBlock=32,nPerBlock=32,kPerBlock=32"
SCALES = {
    "f16": [(2.0**-19, 8), (2.0**-19, 2.0**12)],
    "bf16": [(2.0**-130, 2.0**100), (2.0**-64, 2.0**-64)],
}
"""Of two operands. In f16 the first pair can be guarded. In bf16 the second has subnormal sums."""


def normal(dtype, shape, scale=1):
    values = np.random.default_rng(shape).standard_normal(shape) * scale
    return values.astype(DType(dtype).numpy)


def matmul(b, x, y):
    return b.op("hip.matmul", x, y)


def compiled(module, config=None, **options):
    module = with_config(module, config, ARCH) if config else module
    return rocfuse.compile(module, arch=ARCH, **options)


def assert_right(program, inputs):
    results = check(program, inputs)
    assert [x.failure for x in results] == [None] * len(results)
    assert not any(x.unconstrained for x in results)


def assert_keeps_subnormals(program, dtype, *shapes):
    for pair in SCALES[dtype]:
        for scales in (pair, pair[::-1]):
            assert_right(program, [normal(dtype, *x) for x in zip(shapes, scales)])


def matrix_instructions(program, *inputs):
    found, arrays = [], dict(zip(program.inputs, inputs))
    simulate(program.manifest, arrays, lambda launch, args, counts: found.append(counts), True)
    return sum(counts.matrix_instructions for counts in found)


@pytest.fixture(scope="module", params=["f16", "bf16"])
def four_waves(request):
    """Each has 16x16 results, and takes four instructions."""
    types = (f"{shape}x{request.param}" for shape in ("32x64", "64x32"))
    return compiled(graph(matmul, *types), TILE), request.param


def test_every_subnormal_comes_through(four_waves):
    program, dtype = four_waves
    numpy = DType(dtype).numpy
    bits = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    x = np.hstack([bits, bits | 0x8000]).view(numpy)
    for start in (0, 32):
        picks, wanted = np.eye(64, 32, -start, numpy), x[:, start : start + 32]
        np.testing.assert_array_equal(program.run([x, picks], "sim")[0], wanted)
        np.testing.assert_array_equal(program.run([picks.T.copy(), x.T.copy()], "sim")[0], wanted.T)


def test_only_the_waves_that_meet_an_unguarded_number_start_again(four_waves):
    program, dtype = four_waves
    x, y = normal(dtype, (32, 64)), normal(dtype, (64, 32), 0.02)
    x[:8], (last, beyond) = 0, {"f16": (63.97, -64), "bf16": (2.0**-56, -0.99 * 2.0**-56)}[dtype]
    x[20, 37] = last
    assert matrix_instructions(program, x, y) == 4 * 4
    x[20, 37] = beyond
    assert matrix_instructions(program, x, y) == 4 * 4 + 2 * 16
    assert_right(program, [x, y])


def test_infinity_times_a_subnormal_is_infinite(four_waves):
    program, dtype = four_waves
    x, y = np.ones((32, 64), np.uint16).view(DType(dtype).numpy), normal(dtype, (64, 32))
    y[5] = np.inf
    assert np.all(program.run([x, y], "sim")[0] == np.inf)


@pytest.mark.parametrize(
    ("dtype", "keys"),
    [
        ("f16", "splitKFactor=3,workgroups=5"),
        ("bf16", "streamK=1,workgroups=4"),
        ("f16", "wavesAlongK=2,splitKFactor=2,fixupKernel=1"),
        ("f16", "numWaves=2,matrixInstrNonkdim=32,kpack=2,numStages=2,useBlockPingpong=1"),
        ("f16", "useAsyncCopy=1,numStages=2"),
    ],
)
def test_however_the_work_is_shared(dtype, keys):
    program = compiled(graph(matmul, f"37x88x{dtype}", f"88x24x{dtype}"), f"{TILE},{keys}")
    assert_keeps_subnormals(program, dtype, (37, 88), (88, 24))


def test_a_convolution():
    module = graph(lambda b, x, w: conv(b, x, w, None, pad=1), "1x5x9x9xf16", "20x5x3x3xf16")
    program = compiled(module, TILE)
    assert_keeps_subnormals(program, "f16", (1, 5, 9, 9), (20, 5, 3, 3))


def test_open_extents():
    m, k = symbol("m", typical=32, least=1, most=64), symbol("k", typical=8, least=1, most=20)
    module = symbolic_graph(matmul, "m, 8*k: f16", "8*k, 16: f16", m=m, k=k)
    program = compiled(module, TILE + ",splitKFactor=2")
    for rows, depth in ((1, 8), (33, 72)):
        assert_keeps_subnormals(program, "f16", (rows, depth), (depth, 16))


def test_rows_past_the_edge_start_nothing_again():
    """There, the prologue is 1 / 0."""
    module = graph(
        lambda b, x, y: matmul(b, b.op("hip.reciprocal", x), y), "20x32xf16", "32x32xf16"
    )
    program = compiled(module, TILE)
    x = np.ones((20, 32), np.float16)
    assert matrix_instructions(program, x, normal("f16", (32, 32))) == 4 * 2


def test_the_largest_tile_has_registers_for_both_loops():
    config = "contract:v1:mPerBlock=256,nPerBlock=256,kPerBlock=16,numWaves=8"
    program = compiled(graph(matmul, "256x32xf16", "32x256xf16"), config)
    assert only_kernel(program).resources.scratch_bytes == 0


def test_only_fast_flushes():
    x, y = np.full((16, 16), 5e-5, np.float16), np.full((16, 16), 1000, np.float16)
    for numerics, wanted in (("exact", 0.8), ("fast", 0)):
        program = compiled(graph(matmul, x, y), numerics=numerics)
        np.testing.assert_allclose(program.run([x, y], "sim")[0], wanted, rtol=1e-3)
        assert_right(program, [x, y])


@pytest.fixture(scope="module", params=["f16", "bf16"])
def attending(request):
    """One wave, with 16 queries and 96 keys. A scale of 16 lets small numbers move the scores."""
    module = attention(16, 96, 16, request.param, heads=1, scale=16.0)
    return compiled(module, f"{OWN}mPerBlockG0=16,numWaves=1"), request.param


def heads(dtype, q, k, v, queries=16, keys=96):
    """Each argument scales normal numbers."""
    shapes = [(1, 1, length, 16) for length in (queries, keys, keys)]
    generator, numpy = np.random.default_rng(0), DType(dtype).numpy
    return [(generator.standard_normal(x) * y).astype(numpy) for x, y in zip(shapes, (q, k, v))]


def test_attention_keeps_subnormal_queries_keys_and_values(attending):
    program, dtype = attending
    tiny, large = {"f16": (2.0**-16, (8, 2.0**10)), "bf16": (2.0**-128, (2.0**122,))}[dtype]
    for other in large:
        assert_right(program, heads(dtype, tiny, other, 1))
        assert_right(program, heads(dtype, other, tiny, 1))
    q, k, v = heads(dtype, 0, 1, 1)
    v[...] = tiny
    assert np.all(program.run([q, k, v], "sim")[0] == tiny)


def test_attention_keeps_small_weights_at_full_speed(attending):
    """The first key has all the weight but no value, so the result is made of the others."""
    program, dtype = attending
    q, k, v = heads(dtype, 0, 0, 0)
    drop, value = {"f16": (0.75, 32), "bf16": (5.25, 2.0**-10)}[dtype]
    q[..., 0], k[..., 1:, 0], v[..., 1:, :] = 1, -drop, value
    wanted = 95 * np.exp(-16 * drop) * value
    np.testing.assert_allclose(program.run([q, k, v], "sim")[0].astype(float), wanted, rtol=0.01)
    assert matrix_instructions(program, q, k, v) == 2 * 6


def test_a_key_that_overflows_its_guard_does_not_pass_for_hidden(attending):
    program, dtype = attending
    q, k, v = heads(dtype, 0.1, 0.1, 1)
    q[..., 3], k[..., 40, 3] = -(2.0**-12), 100
    assert_right(program, [q, k, v])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("splitKFactor=2,kpack=2,holdQueries=1", {"mask": ["70xf32"]}),
        ("matrixInstrNonkdim=32", {"causal": True, "fill": -2.0}),
    ],
)
def test_waves_of_attention_that_start_again_join_those_that_do_not(keys, options):
    program = compiled(attention(20, 70, 16, heads=1, **options), OWN + keys)
    q, k, v = heads("f16", 1, 1, 1, 20, 70)
    masks = [normal("f32", (70,))] * ("mask" in options)
    assert_right(program, [q, k, v, *masks])
    v[..., 5, 2] = 1000
    assert_right(program, [q, k, v, *masks])
