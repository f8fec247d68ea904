"""The random ops: their generator, their distributions, and what a seed promises."""

import math

import numpy as np
import pytest
from support.graphs import graph
from support.onnx_models import constant, graph_of, model_of, node, on_reference

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.checking.reference.random import philox
from rocfuse.tools.main import main
from rocfuse.types.datatypes import DType, TensorType

VECTORS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
"""The counter, key and result of Philox4x32-10, from Random123's known-answer tests."""

COUNT = 40_000


def test_the_published_vectors():
    counters, keys, results = (np.array(column, np.uint32) for column in zip(*VECTORS))
    words = philox(counters.T.astype(np.uint64), keys.T.astype(np.uint64))
    np.testing.assert_array_equal(np.transpose(words), results)

    inputs = [keys.view(np.int64)[:, 0], *counters.view(np.int64).T[::-1]]
    result = TensorType((3,), DType.F64)
    module = graph(lambda b, *x: b.op("rocfuse.random", *x, result=result), *inputs)
    [uniform] = rocfuse.compile(module).run(inputs, "sim")
    np.testing.assert_array_equal(uniform * 2**53, results.view(np.uint64)[:, 0] >> 11)


@pytest.mark.parametrize("dtype", [1, 11], ids=["f32", "f64"])
@pytest.mark.parametrize(
    ("op_type", "attributes", "cdf"),
    [
        ("RandomUniform", {"low": -2.0, "high": 6.0}, lambda x: (x + 2) / 8),
        ("RandomNormal", {"mean": 3.0, "scale": 0.5}, lambda x: math.erfc((3 - x) * 2**0.5) / 2),
    ],
)
def test_the_distributions(op_type, attributes, cdf, dtype):
    nodes = [node(op_type, "", name, shape=[COUNT], dtype=dtype, **attributes) for name in "yz"]
    y, z = on_reference(model_of(nodes, outputs="y z"))
    shares = np.array([cdf(x) for x in np.sort(y).tolist()])
    # Kolmogorov and Smirnov's bound, which one sample in a thousand would exceed.
    assert np.abs(shares - np.arange(COUNT) / COUNT).max() < 1.95 / math.sqrt(COUNT)
    for other in (z, np.roll(y, 1)):
        assert abs(np.corrcoef(y, other)[0, 1]) < 4 / math.sqrt(COUNT)


def test_a_narrow_uniform_number_stays_below_its_end():
    [y] = on_reference(model_of([node("RandomUniform", "", shape=[COUNT], dtype=10)]))
    assert y.max() == 1 - 2**-11


def assert_shares(found, wanted):
    assert (np.abs(found - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / COUNT)).all()


def test_bernoulli():
    p = np.float32([0, 0.01, 0.3, 1])
    inputs = {"x": np.tile(p, (COUNT, 1))}
    [y] = on_reference(model_of([node("Bernoulli", "x", dtype=9)], inputs), inputs)
    assert_shares(y.mean(0), p)


def test_multinomial():
    p = np.array([[0.5, 0, 0.49, 0.01], [0.25] * 4])
    with np.errstate(divide="ignore"):
        inputs = {"x": np.float32(np.log(p) + np.array([[0], [1e8]]))}
    [y] = on_reference(model_of([node("Multinomial", "x", sample_size=COUNT)], inputs), inputs)
    assert (y.shape, y.dtype) == ((2, COUNT), np.int32)
    assert_shares(np.array([np.bincount(row, minlength=4) for row in y]) / COUNT, p)


NOISY = model_of(
    [
        node("RandomNormalLike", "x", "a", mean=0.1, scale=1.7),
        node("RandomNormalLike", "x", "b", mean=0.1, scale=1.7),
        node("Transpose", "b", "turned"),
        node("RandomUniform", "", "own", shape=[3, 5], seed=7.0),
        node("Multinomial", "x", "classes", sample_size=3),
    ],
    {"x": ("n", 6)},
    "a turned own classes",
)
X = [np.zeros((5, 6), np.float32)]


@pytest.fixture(scope="module")
def program():
    return rocfuse.compile(NOISY, shapes={"x": (5, 6)})


@pytest.mark.slow
def test_a_seed_decides_all_but_what_has_its_own(program):
    assert list(program.inputs) == ["x"]
    first, again, other, fresh, fresher = (
        program.run(X, "sim", seed=seed) for seed in (3, np.array(3), 2**64 - 1, None, None)
    )
    np.testing.assert_equal(again, first)
    for a, b in ((first, other), (fresh, fresher)):
        assert [np.array_equal(x, y) for x, y in zip(a, b)] == [False, False, True, False]
    assert not np.isin(first[0], first[1]).any()
    assert first_failure(check(program, seed=3)) is None


@pytest.mark.slow
def test_the_numbers_do_not_depend_on_how_it_is_compiled(program):
    options = {"fusion": "none", "numerics": "fast", "symbols": {"n": (2, 5, 9)}, "dtype": "f16"}
    other = rocfuse.compile(NOISY, "gfx1100", **options)
    np.testing.assert_equal(other.run(X, "sim", seed=3), program.run(X, "sim", seed=3))


def test_the_flag(program, tmp_path):
    program.save(saved := tmp_path / "noisy.rocfuse")
    np.save(tmp_path / "x.npy", X[0])
    flags = ["--device", "sim", "--input", f"x={tmp_path}/x.npy", "-o", f"{tmp_path}/y.npz"]
    assert main(["run", str(saved), "--seed", "3", *flags]) == 0
    np.testing.assert_equal(np.load(tmp_path / "y.npz")["a"], program.run(X, "sim", seed=3)[0])


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "3"])
def test_a_bad_seed(program, seed):
    with pytest.raises(rocfuse.Error, match="seed must be an integer from 0"):
        program.run(X, "sim", seed=seed)


@pytest.mark.parametrize("attributes", [{}, {"seed": 1.0}])
def test_each_trip_of_an_unrolled_loop_draws_again(attributes):
    draw = node("RandomUniform", "", "u", shape=[2], **attributes)
    inputs = {"i": np.array(0), "on": np.array(True)}
    body = graph_of([draw, node("Identity", "on", "still")], inputs, "still u")
    nodes = [constant("n", 3), constant("go", True), node("Loop", "n go", body=body)]
    assert np.unique(on_reference(model_of(nodes))[0]).size == 6


def test_each_trip_of_compiled_loops_draws_again():
    counters = {"i": np.array(0), "on": np.array(True)}
    going = node("Identity", "on", "still")
    draws = [
        node("RandomUniform", "", "u", shape=[2]),
        node("RandomUniform", "", "v", shape=[2], seed=1.0),
    ]
    inner = graph_of([*draws, node("Concat", "u v", "row", axis=0), going], counters, "still row")
    outer = graph_of([node("Loop", "n on", "rows", body=inner), going], counters, "still rows")
    nodes = [constant("go", True), node("Loop", "n go", body=outer)]
    program = rocfuse.compile(model_of(nodes, {"n": np.array(0)}))
    first, again, other = (program.run([np.array(3)], "sim", seed=n)[0] for n in (1, 1, 2))
    assert np.unique(first).size == first.size == 36
    np.testing.assert_array_equal(again, first)
    assert ((other == first) == [False, False, True, True]).all()
