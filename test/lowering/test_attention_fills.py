"""A finite fill hides a key only from a row that has far larger scores."""

import numpy as np
import pytest
from support.attention import OWN, attention
from support.checked import counters, with_config

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.graphs import main_graph

FILL = -256.0


def inputs_of(program):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x.shape).astype(x.dtype.numpy) for x in program.inputs.values()]


def run(program, inputs, **options):
    """The result, which is within the reference's bounds."""
    [result] = program.run(inputs, "sim")
    module = attention(**options)
    [expected] = expect(main_graph(module), inputs)
    assert compare(result, expected) is None
    return result.astype(np.float64)


@pytest.mark.parametrize(
    ("arch", "dtype", "keys", "adds_fill"),
    [
        ("gfx942", "f16", "mPerBlockG0=64,numStages=2,holdQueries=1", True),
        ("gfx950", "bf16", "mPerBlockG0=64,numStages=3,useBlockPingpong=1,workgroups=1", False),
        ("gfx1151", "f16", "splitKFactor=3", False),
        ("gfx1201", "f32", "mPerBlockG0=16,nPerBlockG0=16,splitKFactor=2", True),
    ],
)
def test_keys_past_the_diagonal_count_where_a_row_is_no_higher(arch, dtype, keys, adds_fill):
    options = {"queries": 70, "keys": 90, "size": 8, "heads": 1, "dtype": dtype, "scale": 0.5}
    options |= {"causal": True, "fill": FILL, "adds_fill": adds_fill}
    program = rocfuse.compile(with_config(attention(**options), OWN + keys, arch), arch=arch)
    q, k, v = inputs_of(program)
    q[..., 0], k[..., 0], v[..., 0] = 0, 0, np.arange(90) == 80
    ordinary = run(program, [q, k, v], **options)
    assert not ordinary[..., 0].any()

    # Row 33's score for key 80 is then about that of its visible keys.
    q[..., 33, 0], k[..., 80 if adds_fill else slice(None), 0] = 32, 16 if adds_fill else -16
    result = run(program, [q, k, v], **options)
    assert np.flatnonzero(result[..., 0]).tolist() == [33]
    np.testing.assert_array_equal(np.delete(result, 33, 2), np.delete(ordinary, 33, 2))

    k[..., 89, 3] = np.nan
    assert (np.isnan(run(program, [q, k, v], **options)) == adds_fill).all()


@pytest.mark.slow
@pytest.mark.parametrize("adds_fill", [False, True])
def test_ordinary_data_takes_no_more_multiplies_than_under_minus_infinity(adds_fill):
    def multiplies(**options):
        module = attention(queries=100, keys=100, heads=1, causal=True, **options)
        program = rocfuse.compile(with_config(module, OWN + "splitKFactor=2", "gfx942"), "gfx942")
        return counters(program)[0].matrix_instructions

    assert multiplies(fill=-1e4, adds_fill=adds_fill) == multiplies() > 0


@pytest.mark.parametrize(
    "options", [{"mask": ["40xi1"], "fill": -2.0}, {"mask": ["9x40xf32", "40xi1"], "floor": -1.0}]
)
def test_a_replaced_score_owes_nothing_to_its_key(options):
    options |= {"queries": 9, "keys": 40, "size": 8, "heads": 1}
    program = rocfuse.compile(attention(**options), "gfx942")
    inputs = inputs_of(program)
    inputs[1][..., 30:, :], inputs[-1] = np.nan, np.arange(40) < 30
    assert np.isfinite(run(program, inputs, **options)).all()


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_score_may_fit_only_once_it_is_scaled(dtype):
    module = attention(queries=1, keys=2, size=1, dtype=dtype, heads=1, scale=1e-3)
    program = rocfuse.compile(module, "gfx942")
    given = zip(([1e20], [1e20, 2e20], [5, 7]), program.inputs.values())
    inputs = [np.reshape(x, like.shape).astype(like.dtype.numpy) for x, like in given]
    assert program.run(inputs, "sim")[0].item() == 7
