"""Attention's loop on AMD: its instructions, its order of work, and the steps that it skips."""

from pathlib import Path

import numpy as np
import pytest
from support.attention import OWN, attention, large_default
from support.checked import assembly, checked, only_kernel, with_config
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.graphs import main_graph
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

TRITONS_VALU = {"gfx942": 1.78, "gfx950": 2.5, "gfx1151": 7.0, "gfx1201": 5.3}
"""For each 16x16 matrix instruction, in f16 with heads of 128."""


def compiled(config, arch="gfx942", **options):
    return rocfuse.compile(with_config(attention(**options), OWN + config, arch), arch=arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", TRITONS_VALU)
def test_the_default_loop_meets_its_guards(arch, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gfx_loops import measure
    from loops.cases import Attention

    result = measure(Attention(32, 2048, causal=True), arch, None, None)
    assert result.missed == []
    assert result.rocfuse.loop.copies == 0
    assert result.rocfuse.loop.valu <= TRITONS_VALU[arch]
    assert ("32x32" in "".join(result.rocfuse.loop.instructions)) == arch.startswith("gfx9")


@pytest.mark.parametrize(
    ("arch", "size", "dtype"),
    [
        ("gfx942", 128, "bf16"),
        ("gfx950", 128, "f16"),
        ("gfx1151", 192, "f16"),
        ("gfx1201", 80, "bf16"),
    ],
)
def test_the_defaults_of_large_problems_are_right(arch, size, dtype):
    module = attention(260, 280, size, dtype, heads=1, causal=True, diagonal=20)
    checked(with_config(module, str(large_default(arch, size, dtype)), arch), arch)


@pytest.mark.parametrize(("arch", "mask"), [("gfx942", "70x150xf16"), ("gfx950", "150xf32")])
def test_masks_follow_the_order_of_keys_in_32x32_instructions(arch, mask):
    config = f"{OWN}mPerBlockG0=64,nPerBlockG0=64,matrixInstrNonkdim=32,kpack=2,splitKFactor=2"
    checked(with_config(attention(mask=[mask]), config, arch), arch)


@pytest.mark.parametrize(
    ("arch", "keys", "size"),
    [
        ("gfx950", "numStages=2,splitKFactor=2", 32),
        ("gfx942", "numStages=3,useAsyncCopy=1,workgroups=2", 32),
        ("gfx942", "numStages=2,nPerBlockG0=128,holdQueries=1", 96),  # one buffer in LDS
        ("gfx1201", "numStages=2", 32),
    ],
)
def test_ping_pong(arch, keys, size):
    module = attention(keys=300, size=size, mask=["300xi1"], causal=True, diagonal=200)
    config = f"{OWN}mPerBlockG0=64,useBlockPingpong=1,{keys}"
    assert "s.setprio" in only_kernel(checked(with_config(module, config, arch), arch)).target_ir


@pytest.mark.parametrize(("buffers", "copies"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_the_kinds_of_load_are_obeyed(buffers, copies):
    config = f"{OWN}numStages=2,useBufferOps={buffers},useAsyncCopy={copies}"
    text = only_kernel(checked(with_config(attention(), config, "gfx950"), "gfx950")).target_ir
    assert ("buffer.load" in text, "load.async.lds" in text) == (buffers, copies)


@pytest.mark.parametrize("keys", ["numStages=2", "numStages=2,splitKFactor=3"])
@pytest.mark.parametrize("causal", [False, True])
def test_an_open_length_leaves_the_descriptors_of_loads_scalar(keys, causal):
    def body(b, *inputs):
        return b.op("rocfuse.attention", *inputs, scale=0.1, causal=causal)

    module = symbolic_graph(body, *["1, 2, n, 32: f16"] * 3, n=symbol("n", 128, 100, 8192))
    program = rocfuse.compile(with_config(module, OWN + keys, "gfx1201"), arch="gfx1201")
    text = assembly(program)
    assert "buffer_load" in text and "v_cmpx_eq_u64" not in text


def with_scores(dtype, factors, scores, values, arch="gfx942"):
    """Row i's score for key j is `factors[i] * scores[j]`. The result is within the bounds."""
    options = {"queries": len(factors), "keys": len(scores), "size": 1, "heads": 1, "scale": 1.0}
    numpy = DType(dtype).numpy
    inputs = [np.reshape(x, (1, 1, -1, 1)).astype(numpy) for x in (factors, scores, values)]
    [result] = compiled("numStages=2", arch, dtype=dtype, **options).run(inputs, "sim")
    module = attention(dtype=dtype, **options)
    [expected] = expect(main_graph(module), inputs)
    assert compare(result, expected) is None
    return result.ravel().astype(float)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_scores_may_rise_at_any_rate_and_to_any_size(arch, dtype):
    """From one tile to the next they stay within f16's headroom, pass it, or are huge."""
    factors = [0, 0.01, 0.1, 0.17, 0.18, 0.3, 1, 5, 6, -5, 1000, 60000, -60000]
    values = np.random.default_rng(0).integers(-8, 8, 160)
    result = with_scores(dtype, factors, np.arange(1, 161), values, arch)
    assert list(result[-3:]) == [values[-1], values[-1], values[0]]


def test_a_row_is_rescaled_whatever_its_neighbours_need():
    scores, values = np.arange(1, 161), np.random.default_rng(0).standard_normal(160)
    slow = np.linspace(0.01, 0.15, 12)
    calm, beside_steep = (with_scores("f16", [*slow, x], scores, values) for x in (0, 1000))
    np.testing.assert_array_equal(calm[:-1], beside_steep[:-1])


def test_the_largest_bf16_values_do_not_overflow_their_sum():
    scores, values = np.zeros((2, 160))
    scores[100], values[100] = 5, 2.0**127
    assert np.isfinite(with_scores("bf16", [1] * 13, scores, values)).all()


def test_rounding_a_weight_to_bf16_loses_no_nan():
    program = compiled("numStages=1", queries=1, keys=2, dtype="bf16", heads=1, mask=["2xf32"])
    inputs = [np.ones(x.shape, x.dtype.numpy) for x in program.inputs.values()]
    inputs[3].view(np.uint32)[1] = 0x7FFFFFFF
    assert np.isnan(program.run(inputs, "sim")[0].astype(float)).all()


def rows_written(program, workgroups):
    """By head and tile."""
    [launch], shapes = program.manifest.launches, [x.shape for x in program.inputs.values()]
    *inputs, result = (np.ones(shape, np.float16) for shape in (*shapes, shapes[0]))
    result[...] = 0
    SimulatedKernel(only_kernel(program).target_ir).launch(
        launch.grid, launch.block, [*inputs, result], [3], workgroups=[*workgroups]
    )
    return result[0, :, ::16, 0] != 0


@pytest.mark.parametrize(("causal", "heads", "spare"), [(False, 16, 0), (True, 19, 3)])
def test_a_head_stays_on_one_chiplet(causal, heads, spare):
    """Every eighth workgroup runs on the same one. Heads that are left over are shared out."""
    options = {"queries": 128, "keys": 128, "size": 16, "heads": heads, "causal": causal}
    program = compiled("mPerBlockG0=16,numWaves=1", **options)
    by_chiplet = np.array([rows_written(program, range(n, heads * 8, 8)) for n in range(8)])
    assert (by_chiplet.sum(0) == 1).all()
    assert (by_chiplet[:, spare:].all(2).sum(1) == 2).all()


def test_causal_heads_go_in_groups_with_their_longest_tiles_first():
    options = {"queries": 16 * 160, "keys": 16, "size": 16, "heads": 17, "causal": True}
    program = compiled("mPerBlockG0=16,numWaves=1", **options)
    first = rows_written(program, [0, *range(160, 168), 9 * 160, 17 * 160 - 1])
    assert np.argwhere(first).tolist() == [*([head, 159] for head in range(10)), [16, 0]]
