import numpy as np
import pytest
from support.rewriting import build, kernel_ops, rewrite, sample

from rocfuse import Error
from rocfuse.dialects import table
from rocfuse.dialects.definition import Kind
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.rewrites.stages import EXPANSIONS
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.split_rows import LONG_ROW, SplitRows

EVEN, PRIME = 40960, 40009
TOLERANCES = {"f32": 1e-5, "f16": 2e-3, "bf16": 2e-2, "f64": 1e-12}


def row_lengths(module):
    with module.context:
        views = [table.view(op) for _, op in kernel_ops(module)]
        return [op.definition.rows(op).length for op in views if op.kind is Kind.REDUCTION]


def split(body, x, tolerance=1e-5):
    # Simplify must not put the stages together again.
    outcome = rewrite([SplitRows(), Simplify()], body, x, tolerance=tolerance)
    assert max(row_lengths(outcome.module)) < LONG_ROW
    return outcome


def test_every_reduction_can_be_split():
    assert set(EXPANSIONS) == {n for n, row in table.TABLE.items() if row.kind is Kind.REDUCTION}


def weights(o, count, extent):
    return [o.weight(f"{extent}xf32") for _ in range(count)]


OPS = {
    **{
        kind: lambda o, x, n, kind=kind: o.op(f"hip.reduce_{kind}", x, o.integers([2]), keepdims=0)
        for kind in ("sum", "mean", "max", "min", "l2")
    },
    "everything": lambda o, x, n: o.reduce_sum(x, []),
    "outer and inner": lambda o, x, n: o.reduce_mean(x, [0, 2]),
    "average pool": lambda o, x, n: o.global_pool(x, mode=0),
    "max pool": lambda o, x, n: o.global_pool(x, mode=1),
    "lp pool": lambda o, x, n: o.global_pool(x, mode=2, p=3),
    "argmax": lambda o, x, n: o.argmax(x, axis=2),
    "last argmin": lambda o, x, n: o.argmin(x, axis=-1, keepdims=0, select_last_index=1),
    "softmax": lambda o, x, n: o.softmax(x),
    "layer norm": lambda o, x, n: table.build(
        "hip.layer_norm", o.context, [x, *weights(o, 2, n)], results=3
    ),
    "rms norm": lambda o, x, n: o.rms_norm(x, *weights(o, 1, n), axis=1, epsilon=0.1, stash_type=1),
    "skip rms norm": lambda o, x, n: table.build(
        "hip.skip_rms_norm", o.context, [x, o.abs(x), *weights(o, 1, n), x], results=2, epsilon=0.1
    ),
    "instance norm": lambda o, x, n: o.instance_norm(x, *weights(o, 2, 2)),
    "group norm": lambda o, x, n: o.group_norm(
        x, *weights(o, 2, 2), groups=1, channels_last=0, activation=1
    ),
    "group norm, channels last": lambda o, x, n: o.group_norm(
        o.transpose(x, (0, 2, 1)), *weights(o, 2, 2), groups=1
    ),
}


@pytest.mark.parametrize(("length", "dtype"), [(EVEN, "f32"), (PRIME, "f16")])
@pytest.mark.parametrize("case", OPS)
def test_ops(case, length, dtype):
    split(lambda o, x: OPS[case](o, x, length), f"2x2x{length}x{dtype}", TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["i8", "ui8", "i32"])
@pytest.mark.parametrize("case", ["sum", "mean", "max", "min", "l2", "argmax", "last argmin"])
def test_integers(case, dtype):
    split(lambda o, x: OPS[case](o, x, PRIME), f"1x2x{PRIME}x{dtype}")


def test_a_product_is_padded_with_ones():
    x = np.ones(PRIME, np.float32)
    x[::4000] = -2
    assert split(lambda o, x: o.reduce_prod(x, [0]), x).after[0] == -2048


def test_booleans():
    x = np.arange(2 * PRIME).reshape(2, PRIME) > 0
    split(lambda o, x: [o.reduce_min(x, [1]), o.reduce_max(o.op("hip.not", x), [1])], x)


@pytest.mark.parametrize("last", [0, 1])
def test_argmax_with_ties_infinities_and_nans(last):
    x = np.zeros((3, PRIME), np.float32)
    x[1], x[2, [9000, 30000]] = -np.inf, np.nan
    outcome = split(lambda o, x: o.argmax(x, axis=1, keepdims=0, select_last_index=last), x)
    assert list(outcome.after[0]) == ([PRIME - 1, PRIME - 1, 30000] if last else [0, 0, 9000])


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_partial_sums_stay_wide_when_narrowed(dtype):
    x = np.full((1, PRIME), 100, np.float32)
    passes = [SplitRows(), Narrow(dtype)]
    outcome = rewrite(passes, lambda o, x: o.reduce_mean(o.abs(x), [1]), x)
    assert outcome.dtypes("reduce_sum") == ["f32", "f32"]


@pytest.mark.parametrize("case", ["sum", "argmax", "softmax"])
def test_columns(case):
    bodies = {
        "sum": lambda o, x: o.reduce_sum(x, [1]),
        "argmax": lambda o, x: o.argmax(x, axis=1),
        "softmax": lambda o, x: o.op("rocfuse.softmax", x, axis=1),
    }
    assert max(row_lengths(split(bodies[case], "2x8209x65xf32").module)) == 206


@pytest.mark.parametrize(
    ("x", "axis", "arch", "lengths"),
    [
        ("10000000xf16", 0, "gfx942", [4000, 2500]),
        ("10000019xf16", 0, "gfx942", [4112, 2432]),
        ("16384x4096xf16", 0, "gfx942", [1024, 16]),
        ("16384x4096xf16", 1, "gfx942", [4096]),
        ("4x32768xf32", 1, "gfx942", [32768]),
        ("100x65536xf32", 1, "gfx942", [4096, 16]),
        ("100x65536xf32", 1, "gfx1151", [65536]),
        ("1024x512xf32", 0, "gfx942", [1024]),
        ("1024x131072xf32", 0, "gfx942", [1024]),
        ("0x65536xf32", 1, "gfx942", [65536]),
    ],
)
def test_what_is_split_and_how(x, axis, arch, lengths):
    module = build(lambda o, x: o.reduce_sum(x, [axis]), x)
    SplitRows(arch).run(module)
    assert row_lengths(module) == lengths


def test_an_unknown_architecture_is_refused():
    with pytest.raises(Error, match="gfx1"):
        SplitRows("gfx1").run(build(lambda o, x: x, "4xf32"))


def _layer_norm(scale):
    return lambda o, x: o.layer_norm(x, o.weight(scale), axis=2)


CHANNEL_OPS = {
    "instance norm": lambda o, x: o.instance_norm(x, *weights(o, 2, 16)),
    "spelled out": _layer_norm("1xf32"),
    "average pool": lambda o, x: o.global_pool(x, mode=0),
    "max pool": lambda o, x: o.global_pool(x, mode=1),
}


@pytest.mark.parametrize("pixels", ["5120", "71x73"])
@pytest.mark.parametrize("case", CHANNEL_OPS)
def test_long_channels_are_reduced_side_by_side(case, pixels):
    outcome = split(CHANNEL_OPS[case], f"2x16x{pixels}xf32")
    assert set(row_lengths(outcome.module)) == {128, 40 if pixels == "5120" else 41}
    with outcome.module.context:
        views = (table.view(op) for _, op in kernel_ops(outcome.module))
        assert not any(
            op.definition.rows(op).run_along_memory for op in views if op.definition.rows
        )


@pytest.mark.parametrize(
    ("scale", "x"), [("8192xf32", "1x64x8192"), ("1xf32", "1x64x4096"), ("1xf32", "1x4096x8192")]
)
def test_features_and_short_or_many_channels_stay_whole(scale, x):
    module = build(_layer_norm(scale), f"{x}xf32")
    SplitRows().run(module)
    assert len(row_lengths(module)) == 1


def test_a_variance_does_not_cancel_where_parts_have_other_means():
    x = sample(f"1x2x{PRIME}xf32", np.random.default_rng(0)) + np.float32(1000)
    x[..., PRIME // 3 :] += 10
    split(_layer_norm("1xf32"), x, tolerance=1e-4)
