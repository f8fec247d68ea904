"""A network stays channels-last through the ops between its convolutions."""

import json

import numpy as np
import pytest
from support.onnx_models import model_of, node, on_onnxruntime

import rocfuse

pytestmark = pytest.mark.sweep

RANDOM = np.random.default_rng(0)
CHANNELS = 24


def normal(*shape):
    return RANDOM.normal(0, 0.3, shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


SCALES = {"s": normal(CHANNELS), "b": normal(CHANNELS)}
# Each takes `a` to `z`. With it come its constants, and the channels of `z`.
BLOCKS = {
    "group norm": ([node("GroupNormalization", "a s b", "z", num_groups=4)], SCALES, 24),
    "exported group norm": (
        [
            node("Shape", "a", "shape"),
            node("Reshape", "a groups", "g"),
            node("InstanceNormalization", "g ones zeros", "n"),
            node("Reshape", "n shape", "r"),
            node("Mul", "r s", "m"),
            node("Add", "m b", "z"),
        ],
        {"groups": ints(0, 3, -1), "ones": np.ones(3, "f"), "zeros": np.zeros(3, "f")}
        | {name: x.reshape(-1, 1, 1) for name, x in SCALES.items()},
        24,
    ),
    "instance norm": ([node("InstanceNormalization", "a s b", "z")], SCALES, 24),
    "layer norm": (
        [
            node("Transpose", "a", "t", perm=[0, 2, 3, 1]),
            node("LayerNormalization", "t s b", "n"),
            node("MatMul", "n w", "m"),
            node("Transpose", "m", "z", perm=[0, 3, 1, 2]),
        ],
        SCALES | {"w": normal(24, 24)},
        24,
    ),
    "softmax": ([node("Softmax", "a", "z", axis=1)], {}, 24),
    "excitation": ([node("GlobalAveragePool", "a", "p"), node("Mul", "a p", "z")], {}, 24),
    "strips": (
        [node("ReduceMean", "a axes", "p"), node("Mul", "a p", "z")],
        {"axes": ints(3)},
        24,
    ),
    "nearest": ([node("Resize", "a _ by", "z")], {"by": np.float32([1, 1, 2, 2])}, 24),
    "bilinear": (
        [node("Resize", "a _ by", "z", mode="linear")],
        {"by": np.float32([1, 1, 1.5, 2])},
        24,
    ),
    "pixel shuffle": (
        [
            node("Conv", "a w wb", "c"),
            node("Relu", "c", "r"),
            node("DepthToSpace", "r", "z", blocksize=2, mode="CRD"),
        ],
        {"w": normal(32, 24, 1, 1), "wb": normal(32)},
        8,
    ),
    "blocks as channels": ([node("SpaceToDepth", "a", "z", blocksize=2)], {}, 96),
    "spelled-out layer norm": (
        [
            node("ReduceMean", "a axes", "mean"),
            node("Sub", "a mean", "d"),
            node("Mul", "d d", "squares"),
            node("ReduceMean", "squares axes", "variance"),
            node("Sqrt", "variance", "deviation"),
            node("Div", "d deviation", "z"),
        ],
        {"axes": ints(1)},
        24,
    ),
    "channel shuffle": (
        [
            node("Reshape", "a halves", "h"),
            node("Transpose", "h", "t", perm=[0, 2, 1, 3]),
            node("Shape", "a", "shape"),
            node("Reshape", "t shape", "z"),
        ],
        {"halves": ints(0, 2, 12, -1)},
        24,
    ),
}


def network(block, shape):
    nodes, constants, channels = BLOCKS[block]
    weights = {"first": normal(CHANNELS, 4, 1, 1), "bias": normal(CHANNELS)}
    weights |= {"last": normal(4, channels, 1, 1)}
    nodes = [node("Conv", "x first bias", "a"), *nodes, node("Conv", "z last")]
    return model_of(nodes, {"x": shape}, initializers=weights | constants)


def checked(model, shape, tolerance=1e-5, **options):
    """The launches and the tensors between them, once the results are known to be right."""
    program = rocfuse.compile(model, **({"arch": "gfx942"} | options))
    x = normal(*shape)
    [expected] = on_onnxruntime(model, {"x": x})
    np.testing.assert_allclose(program.run([x], device="sim")[0], expected, atol=tolerance)
    report = program.report()
    between = [x for x in report["buffers"].values() if x["role"] == "workspace"]
    return report["launches"], between


@pytest.mark.parametrize("block", BLOCKS)
def test_a_small_block_has_its_channels_innermost(block):
    shape = (2, 4, 10, 14)
    launches, between = checked(network(block, shape), shape)
    assert len(launches) <= 3 + (block == "layer norm")
    assert {x["shape"][-1] for x in between} <= {CHANNELS, 32, 8}


@pytest.mark.parametrize(
    ("block", "declared", "arch"),
    [
        ("group norm", (1, 4, 61, 47), "gfx942"),
        ("exported group norm", (1, 4, "height", 47), "gfx1151"),
        ("instance norm", (1, 4, 61, 47), "gfx1151"),
    ],
)
def test_a_large_norm_stores_no_wide_image(block, declared, arch):
    shape = (1, 4, 61, 47)
    launches, between = checked(network(block, declared), shape, 1e-2, arch=arch, dtype="f16")
    assert 4 <= len(launches) <= 5
    images = [x for x in between if x["shape"][2:3] == [47]]
    assert {(x["shape"][-1], x["dtype"]) for x in images} == {(CHANNELS, "f16")}
    assert all(x["bytes"] * 16 < images[0]["bytes"] for x in between if x not in images)


def test_a_spelled_out_norm_of_two_types_is_one_launch():
    shape = (1, 4, 10, 14)
    launches, between = checked(network("spelled-out layer norm", shape), shape, 1e-2, dtype="f16")
    assert len(launches) == 3
    assert {x["dtype"] for x in between} == {"f16"}


def test_the_filters_ahead_of_a_pixel_shuffle_are_reordered():
    program = rocfuse.compile(network("pixel shuffle", (1, 4, 6, 6)), arch="gfx942")
    buffers = program.report()["buffers"].items()
    [bias] = (program.weight(name) for name, x in buffers if list(x["shape"]) in ([32], [4, 8, 1]))
    np.testing.assert_array_equal(
        bias.ravel(), BLOCKS["pixel shuffle"][1]["wb"].reshape(8, 4).T.ravel()
    )


def test_a_group_with_a_large_mean_keeps_its_variance():
    """Sums of squares about zero would leave no digit of it. The input itself keeps three."""
    x = normal(1, 61, 47, CHANNELS) + 1000
    x[:, 30:] += 1
    norm = node("GroupNorm", "x s b", domain="com.microsoft", groups=4, activation=0)
    program = rocfuse.compile(model_of([norm], {"x": x}, initializers=SCALES), arch="gfx942")
    assert len(program.report()["launches"]) == 3
    groups = x.astype(np.float64).reshape(-1, 4, 6)
    groups = (groups - groups.mean((0, 2), keepdims=True)) / groups.std((0, 2), keepdims=True)
    expected = groups.reshape(x.shape) * SCALES["s"] + SCALES["b"]
    np.testing.assert_allclose(program.run([x], device="sim")[0], expected, atol=3e-4)


def test_a_plan_from_before_a_norm_was_split_is_replayed(tmp_path):
    shape, types = (1, 4, 61, 47), ("1x24x61x47xf32", "1x4x61x47xf32")
    nodes = [
        node("Conv", "x first", "a", name="first"),
        node("Relu", "a", "r", name="before"),
        node("GroupNormalization", "r s b", "n", num_groups=4, name="norm"),
        node("Tanh", "n", "z", name="after"),
        node("Conv", "z last", name="last"),
    ]
    weights = {"first": normal(CHANNELS, 4, 1, 1), "last": normal(4, CHANNELS, 1, 1)}
    groups = [
        [f"conv.0 hip.conv {types[0]} first"],
        [
            f"max.0 hip.max {types[0]} before",
            f"group_norm.0 hip.group_norm {types[0]} norm",
            f"tanh.0 hip.tanh {types[0]} after",
        ],
        [f"conv.1 hip.conv {types[1]} last"],
    ]
    plan = {"format": "rocfuse-plan", "version": 1, "fingerprint": "0" * 32, "groups": groups}
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.warns(UserWarning, match="from another release"):
        launches, _ = checked(
            model_of(nodes, {"x": shape}, "y", weights | SCALES), shape, plan=path
        )
    assert len(launches) == 7


def test_a_result_that_is_flattened_by_channel_keeps_its_layout():
    nodes = [node("Conv", "x w", "a"), node("Flatten", "a", "f"), node("MatMul", "f m")]
    weights = {"w": normal(8, 4, 1, 1), "m": normal(8 * 5 * 6, 16)}
    shape = (2, 4, 5, 6)
    _, between = checked(model_of(nodes, {"x": shape}, initializers=weights), shape)
    assert [x["shape"] for x in between] == [[2, 8, 5, 6]]
