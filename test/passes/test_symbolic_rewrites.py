"""Rewrites and planners on symbolic extents. Each result is checked at several values."""

import math

import numpy as np
import pytest
from support.graphs import main_graph
from support.rewriting import Ops, Outcome, assert_close, operations, sample
from support.symbolic import pinned, symbol, symbolic_graph, values_for

from rocfuse import mlir
from rocfuse.checking.reference.evaluator import data_arguments, evaluate
from rocfuse.dialects import constants, dispatch
from rocfuse.dialects.symbols import symbols_of
from rocfuse.dialects.verifier import verify
from rocfuse.passes.assign_layouts import AssignLayouts
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.split_rows import SplitRows
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

B, N, PAST = symbol("b", 2), symbol("n", 7, most=32), symbol("past", 5, most=32)


def rewritten(passes, body, *inputs, tolerance=0.0, n=N):
    module = symbolic_graph(lambda b, *xs: body(Ops(b), *xs), *inputs, b=B, n=n, past=PAST)
    original = pinned(module, {})
    for each in passes:
        each.run(module)
    verify(module)
    rng = np.random.default_rng(0)
    for values in values_for(symbols_of(original.operation), seed=0, mixtures=1):
        before, after = pinned(original, values), pinned(module, values)
        arrays = [sample(mlir.type_of(x), rng) for x in data_arguments(main_graph(before))]
        for old, new in zip(*(evaluate(main_graph(x), arrays) for x in (before, after))):
            assert_close(new, old, tolerance)
    return Outcome(module, [], [])


def launches(outcome):
    return [dispatch.callee(op) for op in operations(outcome.module) if dispatch.is_dispatch(op)]


def test_idle_views_go():
    def body(o, x):
        flat = o.reshape(o.slice(x, 1, 0, 2**62), [B * N, 4])
        return o.neg(o.reshape(o.expand(flat, [1, B * N, 4]), [B, N, 4]))

    assert rewritten([Simplify()], body, "b, n, 4: f32").names == ["neg"]


def test_what_is_idle_only_at_some_values_stays():
    def body(o, x):
        return o.slice(x, 1, 0, 7), o.transpose(x, (1, 0)), o.pad(x, [B, 0, 0, 0])

    names = rewritten([Simplify()], body, "b, n: f32").names
    assert [name for name in names if name != "extents"] == ["slice", "transpose", "pad"]


def test_only_what_no_symbol_enters_is_folded_or_packed():
    def body(o, x):
        table = o.transpose(o.weight("4x32xf32"), (1, 0))
        window = o.slice(o.literal("40xf32"), 0, N, N + 4)
        return o.add(o.add(x, o.slice(table, 0, 0, N)), window)

    names = rewritten([Simplify(), PackWeights()], body, "n, 4: f32").names
    assert names.count("slice") == 2 and "transpose" not in names


def test_a_layer_norm_is_recognised():
    def body(o, x):
        centred = o.sub(x, o.reduce_mean(x, [-1]))
        variance = o.reduce_mean(o.mul(centred, centred), [-1])
        return o.div(centred, o.sqrt(o.add(variance, 2.0**-10)))

    assert rewritten([Simplify()], body, "b, n: f32", tolerance=1e-5).names == ["layer_norm"]


def test_a_sum_over_the_typical_length_is_no_mean():
    def body(o, x):
        return o.div(x, o.sqrt(o.div(o.reduce_sum(o.mul(x, x), [-1]), 7.0)))

    assert "rms_norm" not in rewritten([Simplify()], body, "b, n: f32").names


def _rows(o, first=PAST):
    return o.reshape(o.iota(N, first), [N, 1])


def _tril(o):
    whole = o.literal(np.tril(np.ones((1, 1, 64, 64), bool)))
    return o.slice(o.slice(whole, 2, PAST, PAST + N), 3, 0, PAST + N)


def _added(o, scores, first, fill):
    shown = o.less_equal(o.iota(PAST + N), _rows(o, first))
    bias = o.where(shown, o.scalar(0, DType.F32), o.scalar(fill, DType.F32))
    return o.add(scores, o.reshape(bias, [1, 1, N, PAST + N]))


MASKS = {
    "places": (lambda o, s: o.where(o.less_equal(o.iota(PAST + N), _rows(o)), s, -math.inf), PAST),
    "hiding": (
        lambda o, s: o.where(
            o.less(o.add(_rows(o, 1), o.integers([PAST])), o.iota(PAST + N)), -math.inf, s
        ),
        PAST + 1,
    ),
    "a stored triangle": (lambda o, s: o.where(_tril(o), s, -math.inf), PAST),
    "a finite bias": (lambda o, s: _added(o, s, PAST, -1e9), PAST),
    "a finite bias over a whole row": (lambda o, s: _added(o, s, PAST - 1, -1e4), PAST - 1),
    "the other side": (
        lambda o, s: o.where(o.less_equal(_rows(o), o.iota(PAST + N)), s, -math.inf),
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKS)
def test_attention_is_recognised_with_its_triangle(name):
    masked, diagonal = MASKS[name]

    def body(o, q, k, v):
        scores = o.mul(o.matmul(q, o.transpose(k, (0, 1, 3, 2))), 0.5)
        return o.matmul(o.softmax(masked(o, scores)), v)

    keys = "b, 2, past + n, 4: f32"
    outcome = rewritten([Simplify()], body, "b, 2, n, 4: f32", keys, keys, tolerance=2e-3)
    [attention] = outcome.views("attention")
    assert attention["causal"] == (diagonal is not None) != attention.has(3)
    assert attention["diagonal"] == (0 if diagonal is None else diagonal)


def test_siblings_are_merged():
    def body(o, x):
        return [o.add(o.matmul(x, o.weight("8x4xf32")), o.weight("4xf32")) for _ in range(3)]

    outcome = rewritten([MergeSiblings()], body, "b, n, 8: f32", tolerance=1e-6)
    assert outcome.names.count("matmul") == 1


@pytest.mark.parametrize(
    "body",
    [
        lambda o, x: o.reduce_mean(x, [1]),
        lambda o, x: o.reduce_mean(o.cast(o.mul(x, 9), DType.I32), [1]),
        lambda o, x: o.softmax(x),
        lambda o, x: o.argmax(o.pad(x, [0, 1, 0, 0]), axis=1, select_last_index=1),
    ],
)
def test_rows_that_are_typically_long_are_split_at_any_length(body):
    outcome = rewritten([SplitRows()], body, "b, n: f32", tolerance=1e-5, n=symbol("n", 33000))
    assert sum(name.startswith(("reduce", "arg")) for name in outcome.names) >= 2


@pytest.mark.slow
def test_narrowing_keeps_the_symbols():
    body = lambda o, x: o.tanh(o.matmul(x, o.weight("8x4xf32")))  # noqa: E731
    assert rewritten([Narrow()], body, "b, n, 8: f32", tolerance=1e-2).dtypes("matmul") == ["f16"]


def _counted(o, x):
    places = o.reshape(o.cast(o.iota(N), DType.F32), [N, 1])
    return o.reshape(o.mul(o.add(x, places), o.scalar(N, DType.F32)), [B * N, 4])


@pytest.mark.parametrize(("planner", "count"), [("graph", 1), ("chains", 5), ("none", 6)])
def test_a_shape_takes_no_launch_and_a_count_none_of_its_own(planner, count):
    assert len(launches(rewritten([Fuse(planner=planner)], _counted, "b, n, 4: f32"))) == count


@pytest.mark.parametrize("planner", ["graph", "none"])
def test_extents_can_be_a_shape_and_a_result_at_once(planner):
    def body(o, x):
        flat = o.reshape(x, [B * N])
        return o.neg(flat), flat.owner.operands[1], o.slice(flat, 0, 1, B * N)

    passes = [Simplify(), Fuse(planner=planner)]
    assert len(launches(rewritten(passes, body, "b, n: f32"))) <= 3


@pytest.mark.slow
def test_images_of_any_size_are_stored_channels_last():
    def body(o, x):
        for _ in range(2):
            x = o.convolve(x, o.weight("8x8x3x3xf32"), pads=(1, 1, 1, 1))
        return x

    passes = [Fuse(), AssignLayouts()]
    outcome = rewritten(passes, body, "b, 8, n + 1, n + 1: f32", tolerance=1e-6)
    first = next(filter(dispatch.is_dispatch, operations(outcome.module)))
    assert mlir.type_of(first.result).shape == (B, N + 1, N + 1, 8)


def test_hip_ep_s_pass_leaves_symbolic_ops_alone():
    def body(o, x, y):
        return o.neg(o.exp(x)), o.neg(o.exp(y))

    outcome = rewritten([HipFuseRocmlir()], body, "n: f32", "4: f32")
    assert outcome.names == ["exp", "neg"] and len(launches(outcome)) == 1


@pytest.mark.parametrize(("start", "is_left"), [(0, False), (-1, True)])
def test_a_gather_from_ones_goes_unless_it_has_indices_to_check(start, is_left):
    def body(b):
        ones = b.cast(b.expand(b.scalar(1, DType.I64), (1, N + 1)), DType.I1)
        return b.op("hip.gather", b.reshape(ones, (N + 1, 1)), b.iota(N, start), axis=0)

    module = symbolic_graph(body, n=N)
    Simplify().run(module)
    assert ("gather" in Outcome(module, [], []).names) == is_left
    fixed = pinned(module, {"n": 3})
    [found] = evaluate(main_graph(fixed), [])
    assert found.tolist() == [[True]] * 3


def test_positions_times_frequencies_need_no_matmul():
    def body(b):
        positions = b.reshape(b.cast(b.iota(N), DType.F32), (1, N))
        return b.op("hip.matmul", constants.create(np.float32([[2], [-3]])), positions)

    module = symbolic_graph(body, n=N)
    Simplify().run(module)
    assert "matmul" not in Outcome(module, [], []).names
    fixed = pinned(module, {"n": 2})
    [found] = evaluate(main_graph(fixed), [])
    assert found.tobytes() == np.float32([[0, 2], [0, -3]]).tobytes()
