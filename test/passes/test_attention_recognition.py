"""Spelled-out attention becomes one op with the same results, or is left alone."""

import numpy as np
import pytest
from support.graphs import main_graph
from support.rewriting import assert_close, build, kernel_ops, rewrite

import rocfuse
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import table
from rocfuse.mlir import ir
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.simplify import Simplify
from rocfuse.types.datatypes import DType

INF, LOWEST = float("inf"), float(np.finfo(np.float32).min)
Q, KV = "2x4x5x8xf32", "2x4x7x8xf32"
SWAP = (0, 1, 3, 2)

SHOWN = np.random.default_rng(0).random((2, 1, 5, 7)) < 0.6
SHOWN[..., 0], SHOWN[0, 0, 2] = True, False
"""One row has no visible key."""
PADDING = np.arange(7) >= np.reshape([0, 3], (2, 1, 1, 1))
"""The second item is padded on the left, so under a causal mask its first rows see nothing."""


def triangle(diagonal=0):
    return np.tri(5, 7, diagonal, dtype=bool)


def additive(shown, fill):
    return np.where(shown, 0, fill).astype(np.float32)


def scores(o, q, k):
    return o.mul(o.matmul(q, k, transB=1), 0.35)


def masked(masking):
    return lambda o, q, k, v, *masks: o.matmul(o.softmax(masking(o, scores(o, q, k), *masks)), v)


def fused(body, *inputs, tolerance=1e-6):
    """The one attention op that is left, the names of the other ops, and the result."""
    outcome = rewrite([Simplify()], body, *inputs or (Q, KV, KV), tolerance=tolerance)
    [op] = outcome.views("attention")
    assert "softmax" not in outcome.names

    return op, [name for name in outcome.names if name != "attention"], outcome.after[0]


def merged_to_transpose(o, k):
    return o.reshape(o.transpose(o.reshape(k, (8, 7, 8)), (0, 2, 1)), (2, 4, 8, 7))


PRODUCTS = {
    "after": lambda o, q, k: o.mul(0.25, o.matmul(q, o.transpose(k, SWAP))),
    "divided": lambda o, q, k: o.div(o.matmul(q, k, transB=1), 4),
    "on q": lambda o, q, k: o.matmul(o.div(q, 4), k, transB=1),
    "split": lambda o, q, k: o.matmul(o.mul(q, 0.5), o.mul(merged_to_transpose(o, k), 0.5)),
    "twice negated": lambda o, q, k: o.mul(o.matmul(o.mul(q, -0.5), k, transB=1), -0.5),
    "q transposed": lambda o, q, k: o.div(o.matmul(o.transpose(q, SWAP), k, transA=1, transB=1), 4),
    "shifted": lambda o, q, k: o.sub(s := o.div(o.matmul(q, k, transB=1), 4), o.reduce_max(s, [3])),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_scales_and_transposes_leave_nothing_behind(case):
    op, others, _ = fused(lambda o, q, k, v: o.matmul(o.softmax(PRODUCTS[case](o, q, k)), v))
    assert (op["scale"], others) == (0.25, [])


@pytest.mark.parametrize(
    ("q", "kv", "mask", "heads"),
    [
        ("5x8", "7x8", "7", (1, 1, 1)),
        ("6x5x8", "6x7x8", "6x1x7", (1, 6, 6)),
        ("6x5x8", "7x8", "5x7", (1, 6, 1)),
        ("2x4x5x8", "2x1x7x8", "4x1x1", (2, 4, 1)),
        ("2x4x5x8", "1x4x7x8", "1", (2, 4, 4)),
        ("2x3x2x5x8", "2x3x1x7x8", "2x1x1x5x7", (2, 6, 3)),
        ("2x3x2x5x8", "2x1x2x7x8", "2x5x7", (2, 6, 6)),
    ],
)
def test_any_batch_axes(q, kv, mask, heads):
    op, _, _ = fused(masked(lambda o, s, m: o.add(s, m)), *(f"{x}xf32" for x in (q, kv, kv, mask)))
    assert (*op.types[0].shape[:2], op.types[1].shape[1]) == heads


def test_heads_that_leave_the_batch_only_for_the_mask():
    def body(o, q, k, v, bias, mask):
        s = o.add(o.reshape(o.add(scores(o, q, k), bias), (2, 3, 5, 7)), mask)
        return o.matmul(o.softmax(o.reshape(s, (6, 5, 7))), v)

    fused(body, "6x5x8xf32", "6x7x8xf32", "6x7x3xf32", "6x1x7xf32", "2x1x5x7xf32")


def repeated(o, x, axis, shape):
    extents = [2, 2, 7, 8]
    x = o.reshape(x, (*extents[:axis], 1, *extents[axis:]))
    return o.reshape(o.expand(x, (*extents[:axis], 3, *extents[axis:])), shape)


def repeated_by_token(o, x):
    x = o.expand(o.reshape(x, (2, 7, 2, 1, 8)), (2, 7, 2, 3, 8))
    return o.transpose(o.reshape(x, (2, 7, 6, 8)), (0, 2, 1, 3))


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [
        (lambda o, x: repeated(o, x, 2, (2, 6, 7, 8)), 2),
        (repeated_by_token, 2),
        (lambda o, x: repeated(o, x, 1, (2, 6, 7, 8)), 6),  # tiled: head h has head h % 2
        (lambda o, x: repeated(o, x, 3, (2, 6, 7, 8)), 6),
    ],
)
def test_repeated_heads_are_shared_if_each_comes_in_a_run(repeat, heads):
    def body(o, q, k, v):
        return o.matmul(o.softmax(scores(o, q, repeat(o, k))), repeat(o, v))

    op, others, _ = fused(body, "2x6x5x8xf32", "2x2x7x8xf32", "2x2x7x8xf32")
    assert op.types[1].shape[1] == heads
    assert ("expand" in others) == (heads == 6)


def wide(o, x):
    return o.cast(x, DType.F32)


UPCASTS = {
    "softmax": lambda o, q, k, v, m, to: o.matmul(
        o.cast(o.softmax(o.add(wide(o, scores(o, q, k)), m)), to), v
    ),
    "scores": lambda o, q, k, v, m, to: o.matmul(
        o.cast(o.softmax(o.add(scores(o, wide(o, q), wide(o, k)), m)), to), v
    ),
    "all": lambda o, q, k, v, m, to: o.cast(
        masked(lambda o, s: o.add(s, m))(o, *(wide(o, x) for x in (q, k, v))), to
    ),
}


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
@pytest.mark.parametrize("case", UPCASTS)
def test_casts_go(case, dtype):
    inputs = [f"2x4x{n}x8x{dtype}" for n in (5, 7, 7)] + [additive(SHOWN, LOWEST)]
    op, others, _ = fused(lambda *given: UPCASTS[case](*given, dtype), *inputs, tolerance=2e-2)
    assert (op.result.dtype, others) == (dtype, [])


def test_f32_queries_are_not_rounded_to_the_type_of_the_values():
    def body(o, q, k, v):
        return o.matmul(o.cast(o.softmax(scores(o, q, k)), DType.F16), v)

    op, _, _ = fused(body, Q, KV, "2x4x7x8xf16", tolerance=2e-3)
    assert op.result.dtype is DType.F32


MASKINGS = {
    "filled with -inf": (lambda o, s, m: o.where(m, s, -INF), "NaN"),
    "filled where true": (lambda o, s, m: o.where(getattr(o, "not")(m), -INF, s), "NaN"),
    "filled with the lowest": (lambda o, s, m: o.where(m, s, LOWEST), "uniform"),
    "filled with -1e4": (lambda o, s, m: o.where(m, s, -1e4), "uniform"),
    "filled, then scaled": (lambda o, s, m: o.div(o.where(m, s, -1e9), 8), "uniform"),
    "filled twice": (lambda o, s, m: o.where(triangle(), o.where(m, s, -1e4), -1e4), "uniform"),
    "filled from both sides": (
        lambda o, s, m: o.where(o.weight(~SHOWN), -INF, o.where(m, s, -INF)),
        "NaN",
    ),
    "added -inf": (lambda o, s, m: o.add(o.where(m, 0, o.scalar(-INF, DType.F32)), s), "NaN"),
    "added lowest": (lambda o, s, m: o.add(s, o.mul(o.sub(1, wide(o, m)), LOWEST)), "uniform"),
    "subtracted": (lambda o, s, m: o.sub(s, o.mul(o.sub(1, wide(o, m)), 1e30)), "uniform"),
    "biased, then filled": (
        lambda o, s, m: o.where(m, o.mul(o.add(s, o.weight("4x5x7xf32")), 3), LOWEST),
        "uniform",
    ),
    "filled, then biased": (
        lambda o, s, m: o.add(o.where(m, s, LOWEST), o.weight("4x5x7xf32")),
        "uniform",
    ),
    "clamped": (lambda o, s, m: o.max(o.where(m, s, -INF), LOWEST), "uniform"),
}


@pytest.mark.parametrize("case", MASKINGS)
def test_a_fully_masked_row_keeps_its_meaning(case):
    masking, meaning = MASKINGS[case]
    identity = np.broadcast_to(np.eye(7, dtype=np.float32), (2, 4, 7, 7))
    _, _, result = fused(masked(masking), Q, KV, identity, SHOWN)
    wanted = {"NaN": np.nan, "uniform": 1 / 7}[meaning]
    np.testing.assert_allclose(result[0, :, 2], wanted, rtol=1e-6)


@pytest.mark.parametrize("fill", [-INF, -1e4])
def test_a_lone_where_becomes_a_boolean_mask(fill):
    op, others, _ = fused(masked(lambda o, s, m: o.where(m, s, fill)), Q, KV, KV, SHOWN)
    assert (op.types[3].dtype, op["fill"], others) == (DType.I1, fill, [])


def awkward_data():
    """Queries and keys whose scores are about -14,400, then others with junk in the last key."""
    q, k = (np.random.default_rng(n).integers(-2, 3, (2, 4, n, 8)).astype("f") for n in (5, 7))
    yield np.full_like(q, 60), k - 60
    for junk in (np.nan, INF, 1e20):
        yield q, np.where(np.arange(7)[:, None] == 6, np.float32(junk), k)


EARLY = np.arange(7) < 5
FILLS = {
    "filled": lambda o, s: o.where(EARLY, s, -1e4),
    "mild fill": lambda o, s: o.where(SHOWN, s, -3),
    "triangle": lambda o, s: o.where(triangle(), s, -1e4),
    "added triangle": lambda o, s: o.add(s, additive(triangle(), -1e4)),
    "window": lambda o, s: o.where(triangle() & ~triangle(-2), s, -1e4),
    "two fills": lambda o, s: o.where(triangle(), o.where(SHOWN, s, -1e4), -2e4),
    "rival masks": lambda o, s: o.add(o.where(triangle(), s, -1e4), additive(PADDING, -1e4)),
    "filled and added": lambda o, s: o.add(o.where(triangle(), s, -1e4), additive(triangle(), -1)),
    "over a bias": lambda o, s: o.where(EARLY, o.add(s, additive(SHOWN, -2)), -INF),
    "floor": lambda o, s: o.max(o.add(s, additive(triangle(), -1e4)), -1e4),
}
WEIGHTS = {
    **{name: lambda o, s, fill=fill: o.softmax(fill(o, s)) for name, fill in FILLS.items()},
    "isnan": lambda o, s: o.where(o.isnan(p := o.softmax(s)), 0, p),
    "masked again": lambda o, s: o.where(m := o.weight(EARLY), o.softmax(o.where(m, s, -1e4)), 0),
    "zeroed by the mask": lambda o, s: o.where(
        hidden_rows(o, bias := o.weight(additive(SHOWN, -INF))), 0, o.softmax(o.add(s, bias))
    ),
}


@pytest.mark.parametrize("case", WEIGHTS)
def test_nothing_is_assumed_of_the_scores(case):
    def body(o, q, k, v):
        return o.matmul(WEIGHTS[case](o, o.mul(o.matmul(q, k, transB=1), 0.5)), v)

    before, after = (build(body, Q, KV, KV) for _ in range(2))
    Simplify().run(after)
    assert "attention" in dict(kernel_ops(after))
    v = np.random.default_rng(0).standard_normal((2, 4, 7, 8), np.float32)
    for q, k in awkward_data():
        [wanted], [found] = (evaluate(main_graph(x), [q, k, v]) for x in (before, after))
        assert_close(found, wanted, 1e-6)


def hidden_rows(o, x):
    return o.equal(o.reduce_max(x, [3]), -INF)


def negated(o, x):
    return getattr(o, "not")(x)


GUARDS = {
    "isnan": lambda o, p, s, bias: o.where(o.isnan(p), 0, p),
    "by the peak": lambda o, p, s, bias: o.where(hidden_rows(o, s), 0, p),
    "all": lambda o, p, s, bias: o.where(o.reduce_min(o.equal(s, -INF), [3]), 0, p),
    "not any": lambda o, p, s, bias: o.where(
        negated(o, o.reduce_max(negated(o, o.equal(s, -INF)), [3])), 0, p
    ),
}


def guarded(guard):
    def body(o, q, k, v, bias):
        s = o.add(scores(o, q, k), bias)
        return o.matmul(guard(o, o.softmax(s), s, bias), v)

    return body


@pytest.mark.parametrize("case", GUARDS)
def test_guards_against_hidden_rows(case):
    op, others, result = fused(guarded(GUARDS[case]), Q, KV, KV, additive(SHOWN, -INF))
    assert (op["zero_nan_rows" if case == "isnan" else "zero_hidden_rows"], others) == (True, [])
    assert not result[0, :, 2].any()


def test_a_mask_that_is_applied_again_to_the_weights():
    def body(o, q, k, v, m):
        return o.matmul(o.where(m, o.softmax(o.where(m, scores(o, q, k), LOWEST)), 0), v)

    op, others, _ = fused(body, Q, KV, KV, SHOWN)
    assert (op["zero_hidden_rows"], others) == (True, [])


def test_other_rows_that_are_zeroed_are_zeroed_afterwards():
    def guard(o, p, s, bias):
        return o.where(o.less(o.reduce_max(bias, [3]), 1), 0, p)

    op, others, _ = fused(guarded(guard), Q, KV, KV, "2x1x5x7xf32")
    assert (op["zero_hidden_rows"], others[-1]) == (False, "where")


def counted(o, queries, keys, diagonal=0):
    """A triangle as it is left when it is too large to fold."""
    distances = o.sub(o.literal(np.arange(keys)[None]), o.literal(np.arange(queries)[:, None]))
    return o.less_equal(distances, diagonal)


WINDOW = triangle() & ~triangle(-2)
UNEVEN = np.stack([triangle(), triangle(1)])[:, None]

# The diagonal that the op gets, and whether it still has a mask.
LITERALS = {
    "zeros": (lambda o, s, m: o.add(s, np.zeros((5, 7), np.float32)), None, False),
    "-inf": (lambda o, s, m: o.add(s, additive(triangle(2), -INF)), 2, False),
    "-inf, empty rows": (lambda o, s, m: o.where(triangle(-2), s, -INF), -2, False),
    "lowest": (lambda o, s, m: o.add(s, additive(triangle(), LOWEST)), 0, False),
    "-1e4": (lambda o, s, m: o.where(~triangle(1), -1e4, s), 1, False),
    "counted": (lambda o, s, m: o.where(counted(o, 5, 7, 1), s, LOWEST), 1, False),
    "window": (lambda o, s, m: o.where(WINDOW, s, LOWEST), 0, True),
    "and padding": (lambda o, s, m: o.where(getattr(o, "and")(triangle(), m), s, -INF), 0, True),
    "or padding": (
        lambda o, s, m: o.where(getattr(o, "or")(negated(o, m), ~triangle()), -INF, s),
        0,
        True,
    ),
    "plus padding": (
        lambda o, s, m: o.add(o.where(m, s, LOWEST), additive(triangle(), -INF)),
        0,
        True,
    ),
    "over a bias": (lambda o, s, m: o.where(triangle(), o.add(s, wide(o, m)), -INF), 0, True),
    "finite, empty rows": (lambda o, s, m: o.where(triangle(-1), s, LOWEST), -1, False),
    "filled and added": (
        lambda o, s, m: o.add(o.where(triangle(), s, -1e4), additive(triangle(), -1e4)),
        0,
        False,
    ),
    "finite, and padding": (
        lambda o, s, m: o.where(getattr(o, "and")(triangle(), m), s, LOWEST),
        0,
        True,
    ),
    "finite, shifted window": (
        lambda o, s, m: o.where(triangle(4) & ~triangle(2), s, LOWEST),
        4,
        True,
    ),
    "mild": (lambda o, s, m: o.add(s, additive(triangle(), -3)), None, True),
    "upper": (lambda o, s, m: o.where(~triangle(-1), s, -INF), None, True),
    "uneven": (lambda o, s, m: o.where(UNEVEN, s, -INF), None, True),
    "by key": (lambda o, s, m: o.where(np.arange(7) < 4, s, -INF), None, True),
    "a parameter": (lambda o, s, m: o.where(o.weight(triangle()), s, -INF), None, True),
}


@pytest.mark.parametrize("case", LITERALS)
def test_literal_masks(case):
    masking, diagonal, has_mask = LITERALS[case]
    op, _, _ = fused(masked(masking), Q, KV, KV, PADDING)
    assert (op["diagonal"] if op["causal"] else None, op.has(3)) == (diagonal, has_mask)
    assert not op.has(4) or case == "plus padding"


def test_a_triangle_that_is_too_large_to_store():
    length = 2**17
    body = masked(lambda o, s: o.where(counted(o, length, length), s, -INF))
    module = build(body, *[f"1x1x{length}x8xf32"] * 3)
    Simplify().run(module)
    [(_, operation)] = kernel_ops(module)
    with module.context, ir.Location.unknown():
        assert table.view(operation)["causal"]


def also_returned(step):
    def body(o, q, k, v, _):
        weights = o.softmax(scaled := o.mul(product := o.matmul(q, k, transB=1), 0.3))
        return o.matmul(weights, v), (product, scaled, weights)[step]

    return body


def biased_by_row_and_column(o, q, k, v, rows, columns):
    grid = o.add(o.add(o.reshape(scores(o, q, k), (2, 4, 2, 3, 2, 3)), rows), columns)
    return o.matmul(o.softmax(o.reshape(grid, (2, 4, 6, 6))), v)


def shifted_windows(o, q, k, v, bias, mask):
    windows = o.add(o.reshape(o.add(scores(o, q, k), bias), (2, 3, 4, 5, 5)), mask)
    return o.matmul(o.softmax(o.reshape(windows, (6, 4, 5, 5))), v)


def channels_first(o, q, k, v):
    weights = o.softmax(o.mul(o.matmul(q, k, transA=1), 0.35))
    return o.matmul(v, o.transpose(weights, (0, 2, 1)))


def scaled_by_head(o, q, k, v, factor):
    return o.matmul(o.softmax(o.mul(o.matmul(q, k, transB=1), factor)), v)


VISION = {
    "shifted windows": (shifted_windows, *["6x4x5x8xf32"] * 3, "4x5x5xf32", "3x1x5x5xf32"),
    "a bias by row and by column": (
        biased_by_row_and_column,
        *["2x4x6x8xf32"] * 3,
        *("2x4x2x3x2x1xf32", "4x2x3x1x3xf32"),
    ),
    "channels first": (channels_first, "2x8x5xf32", "2x8x7xf32", "2x6x7xf32"),
    "channels first, by flags": (
        lambda o, q, k, v: o.matmul(v, o.softmax(scores(o, q, k)), transA=1, transB=1),
        *(Q, KV, KV),
    ),
    "a scale for each head": (scaled_by_head, Q, KV, KV, "4x1x1xf32"),
}


@pytest.mark.parametrize("case", VISION)
def test_the_forms_of_vision_models(case):
    _, others, _ = fused(*VISION[case], tolerance=1e-5)
    assert "matmul" not in others


def test_f16_queries_do_not_take_a_scale_that_could_overflow_them():
    q, k = (np.full((1, 2, 3, 8), x, np.float16) for x in (1000, 0.001))
    factor = np.full((2, 1, 1), 100, np.float16)
    outcome = rewrite([Simplify()], scaled_by_head, q, k, k, factor, tolerance=1e-3)
    assert np.isfinite(outcome.after[0]).all()


def test_nor_do_f32_queries_that_will_be_narrowed():
    q, k = (np.full((1, 2, 3, 8), x, np.float32) for x in (1000, 0.001))
    inputs = q, k, k, np.full((2, 1, 1), 100, np.float32)
    program = rocfuse.compile(build(scaled_by_head, *inputs), "gfx942", dtype="f16")
    np.testing.assert_allclose(program.run(list(inputs), "sim")[0], k, rtol=2e-3)


@pytest.mark.parametrize(
    ("normalised", "is_fused"),
    [
        (lambda o, q, n: o.div(q, o.expand(o.min(o.max(n, 1e-4), INF), (2, 4, 5, 8))), True),
        (lambda o, q, n: o.where(o.equal(n, 0), 0, o.div(q, n)), True),
        (lambda o, q, n: o.div(q, o.min(n, 0.5)), False),
        (lambda o, q, n: o.div(o.exp(q), n), False),
    ],
)
def test_f16_queries_of_unit_length_take_their_scale(normalised, is_fused):
    def body(o, q, *others):
        return scaled_by_head(o, normalised(o, q, o.reduce_l2(q, [3])), *others)

    types = (x.replace("f32", "f16") for x in (Q, KV, KV, "4x1x1xf32"))
    assert ("attention" in rewrite([Simplify()], body, *types, tolerance=5e-3).names) == is_fused


def test_a_tiny_f32_factor_stays_out_of_f16_scores():
    def body(o, q, k):
        tiny = o.mul(o.cast(o.matmul(q, k, transB=1), DType.F32), 1e-7)
        return o.softmax(o.mul(o.tanh(tiny), 1e7))

    rewrite([Simplify()], body, "5x8xf16", "7x8xf16", tolerance=1e-6)


def test_scores_that_are_regrouped_into_other_rows_are_left_alone():
    def body(o, q, k, v):
        return o.matmul(o.softmax(o.reshape(scores(o, q, k), (2, 4, 7, 5))), v)

    assert "attention" not in rewrite([Simplify()], body, Q, KV, Q).names


@pytest.mark.parametrize(
    ("q", "k", "size", "first"),
    [
        ("f16", "f16", 512, "widening_matmul"),
        ("bf16", "bf16", 512, "widening_matmul"),
        ("f16", "bf16", 512, "matmul"),
        ("f16", "f16", 8, "attention"),
    ],
)
def test_f32_scores_of_narrow_operands_need_no_f32_matmul(q, k, size, first):
    def body(o, q, k, v):
        products = o.matmul(wide(o, q), o.transpose(wide(o, k), (1, 0)))
        return o.matmul(o.softmax(o.mul(products, 0.05)), v)

    types = f"5x{size}x{q}", f"7x{size}x{k}", "7x8xf32"
    names = rewrite([Simplify()], body, *types, tolerance=1e-5).names
    assert next(x for x in names if x.endswith(("matmul", "attention"))) == first


LEFT_ALONE = {
    **{f"step {n} is returned": also_returned(n) for n in range(3)},
    "capped": masked(lambda o, s, m: o.tanh(s)),
    "multiplied": masked(lambda o, s, m: o.mul(s, wide(o, m))),
    "floor, then bias": masked(lambda o, s, m: o.add(o.max(s, -1), wide(o, m))),
    "masked again, under a fill that may count": lambda o, q, k, v, m: o.matmul(
        o.where(m, o.softmax(o.where(m, scores(o, q, k), -1e4)), 0), v
    ),
    "negated mask": masked(lambda o, s, m: o.mul(o.where(m, s, LOWEST), -1)),
    "subtracted from": masked(lambda o, s, m: o.sub(wide(o, m), s)),
    "over columns": lambda o, q, k, v, m: o.matmul(
        o.op("rocfuse.softmax", scores(o, q, k), axis=2), v
    ),
    "dropout": lambda o, q, k, v, m: o.matmul(o.where(m, o.softmax(scores(o, q, k)), 0), v),
    "any, not all": lambda o, q, k, v, m: guarded(
        lambda o, p, s, _: o.where(o.reduce_max(o.equal(s, -INF), [3]), 0, p)
    )(o, q, k, v, additive(SHOWN, -INF)),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_what_the_op_cannot_say_is_left_alone(case):
    outcome = rewrite([Simplify()], LEFT_ALONE[case], Q, KV, KV, SHOWN, tolerance=1e-6)
    assert "attention" not in outcome.names


@pytest.mark.parametrize(
    "types",
    [
        ("5x8xf64", "7x8xf64", "7x8xf64"),
        ("5x257xf32", "7x257xf32", "7x8xf32"),
        ("5x8xf32", "7x8xf32", "7x257xf32"),
        ("5x8xf32", "7x8xf32", "3x7x8xf32"),
        ("0x8xf32", "7x8xf32", "7x8xf32"),
    ],
)
def test_types_and_sizes_that_the_op_does_not_take(types):
    assert "attention" not in rewrite([Simplify()], masked(lambda o, s: s), *types).names


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(
    ("masking", "mask"),
    [
        (lambda o, s, m: o.add(s, m), additive(SHOWN, LOWEST)),
        (lambda o, s, m: o.add(o.add(s, m), o.weight("7xf32")), additive(SHOWN, LOWEST)),
        (lambda o, s, m: o.add(s, o.weight(additive(SHOWN, -1e9))), SHOWN),
        (lambda o, s, m: o.add(s, o.mul(o.sub(1, wide(o, m)), -1e4)), SHOWN),
    ],
)
def test_narrowing_leaves_the_mask_in_f32(dtype, masking, mask):
    passes = [Simplify(), Narrow(dtype), Simplify()]
    outcome = rewrite(passes, masked(masking), Q, KV, KV, mask, tolerance=2e-2)
    [op] = outcome.views("attention")
    assert [str(tensor.dtype) for tensor in op.types] == [dtype] * 3 + ["f32"]
    assert np.isfinite(outcome.after[0]).all()


def test_values_that_may_not_fit_keep_attention_and_what_follows_in_f32():
    def body(o, q, k, v):
        return o.neg(masked(lambda o, s: s)(o, q, k, o.mul(v, 1e6)))

    outcome = rewrite([Simplify(), Narrow("f16")], body, Q, KV, KV, tolerance=1e-6)
    assert outcome.dtypes("attention") == outcome.dtypes("neg") == ["f32"]


@pytest.mark.slow
def test_every_planner_gives_the_same_bits():
    module = build(masked(lambda o, s, m: o.where(m, s, LOWEST)), Q, KV, KV, SHOWN)
    rng = np.random.default_rng(0)
    inputs = [*(rng.standard_normal((2, 4, n, 8), np.float32) for n in (5, 7, 7)), SHOWN]
    results = []
    for fusion in ("none", "chains", "graph"):
        program = rocfuse.compile(module, arch="gfx1151", fusion=fusion, dtype="f16")
        assert "attention" in {kernel["kind"] for kernel in program.report()["kernels"].values()}
        results += program.run(inputs, device="sim")
    assert np.isfinite(results[0]).all()
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
