"""The outliner under plans that the chain planner never makes."""

import random
import re

import numpy as np
import pytest
from support.graphs import graph, main_graph

from rocfuse import mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import dispatch, table
from rocfuse.dialects.verifier import verify
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.fusion.conventions import HipEpConvention, NativeConvention
from rocfuse.passes.fusion.graph import graphs_in
from rocfuse.passes.fusion.outline import outline
from rocfuse.passes.fusion.plan import Group, Plan, complete
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

X = np.arange(-8, 8, dtype=np.float32).reshape(4, 4) / 7


def apply(module, planner, convention=NativeConvention):
    with module.context, module.operation.location:
        [view] = graphs_in(module.operation, ["main_graph"])
        kernels = outline(view, planner(view), convention(module.operation, "gfx942"))
    verify(module)
    return kernels


def by_name(*groups, providers=None):
    """A planner for a graph in which no two ops have one name."""

    def planner(view):
        nodes = {node.name.rpartition(".")[2]: node for node in view.nodes}
        made = [Group([nodes[name] for name in group.split()]) for group in groups]
        named = {nodes[name]: n if n is None else made[n] for name, n in (providers or {}).items()}
        return Plan(made, providers=named)

    return planner


def steps(module):
    """The graph's ops, with a dispatch as `kernel:inputs->outputs`."""
    return [
        f"{dispatch.callee(op)}:{len(dispatch.inputs_of(op))}->{len(op.results)}"
        if dispatch.is_dispatch(op)
        else op.name
        for op in mlir.ops_in(mlir.body_of(main_graph(module)))[:-1]
        if op.name != "tensor.empty"
    ]


def assert_same_results(module, rewrite):
    before = evaluate(main_graph(module), [X])
    rewrite(module)
    verify(module)
    for old, new in zip(before, evaluate(main_graph(module), [X]), strict=True):
        np.testing.assert_array_equal(new, old, strict=True)


def outlined(body, planner):
    module = graph(body, X)
    assert_same_results(module, lambda module: apply(module, planner))
    return steps(module)


def diamond(b, x):
    top = b.op("hip.exp", x)
    return b.op("hip.sub", b.op("hip.tanh", top), b.op("hip.neg", top))


def test_a_dag_is_one_kernel_whatever_order_its_ops_are_listed_in():
    assert outlined(diamond, by_name("sub neg exp tanh")) == ["exp_tanh_neg_sub_0:1->1"]


def test_all_that_is_needed_outside_is_an_output():
    assert outlined(diamond, by_name("exp tanh")) == ["exp_tanh_0:1->2", "hip.neg", "hip.sub"]


def test_users_of_an_early_output_go_after_the_dispatch():
    assert outlined(diamond, by_name("exp neg")) == ["exp_neg_0:1->2", "hip.tanh", "hip.sub"]


def test_an_op_in_two_groups_is_recomputed_and_never_stored():
    assert outlined(diamond, by_name("exp tanh", "exp neg")) == [
        "exp_tanh_0:1->1",
        "exp_neg_1:1->1",
        "hip.sub",
    ]


@pytest.mark.parametrize(
    ("providers", "expected"),
    [
        ({}, ["exp_tanh_0:1->2", "exp_neg_1:1->1"]),
        ({"exp": 1}, ["exp_tanh_0:1->1", "exp_neg_1:1->2"]),
        ({"exp": None}, ["hip.exp", "exp_tanh_0:1->1", "exp_neg_1:1->1"]),
    ],
)
def test_one_provider_stores_a_recomputed_value(providers, expected):
    def body(b, x):
        top = b.op("hip.exp", x)
        return top, b.op("hip.tanh", top), b.op("hip.neg", top)

    assert outlined(body, by_name("exp tanh", "exp neg", providers=providers)) == expected


def test_a_group_that_provides_nothing_is_dropped():
    assert outlined(diamond, by_name("exp", "exp tanh neg sub")) == ["exp_tanh_neg_sub_0:1->1"]


def test_a_name_is_short_and_has_the_core_in_it():
    def body(b, x):
        for name in ("exp", "neg", "abs", "sqrt", "tanh", "miopen.softmax"):
            x = b.op(f"hip.{name}", x)
        return x

    planner = by_name("exp neg abs sqrt tanh softmax")
    assert outlined(body, planner) == ["exp_neg_abs_softmax_0:1->1"]


def test_only_the_used_results_of_an_op_are_outputs():
    def body(b, x):
        scale = b.reshape(b.slice(x, 0, 0, 1), [4])
        y, _, inverse_deviation = table.build("hip.layer_norm", b.context, [x, scale], results=3)
        return inverse_deviation, y

    assert outlined(body, by_name("slice collapse_shape layer_norm")) == ["slice_layer_norm_0:1->2"]


def with_foreign_ops(b, x):
    early = b.op("hip.exp", x)
    first = mlir.create("test.first", [early], x.type)
    second = mlir.create("test.second", [], x.type)
    mlir.create("test.third", [x])
    return first, b.op("hip.add", early, second), b.op("hip.neg", x)


def test_foreign_ops_keep_their_order():
    module = graph(with_foreign_ops, X)
    apply(module, by_name("exp neg", "add"))
    assert steps(module) == [
        "exp_neg_0:1->2",
        "test.first",
        "test.second",
        "test.third",
        "add_1:2->1",
    ]


@pytest.mark.parametrize(
    ("body", "planner", "convention", "message"),
    [
        (diamond, by_name("exp sub"), NativeConvention, "has a cycle"),
        (diamond, by_name("exp sub", "tanh neg"), NativeConvention, "has a cycle"),
        (with_foreign_ops, by_name("exp add"), NativeConvention, "has a cycle"),
        (with_foreign_ops, by_name("exp first"), NativeConvention, "cannot be in a kernel"),
        (diamond, by_name("exp", providers={"neg": 0}), NativeConvention, "not in its provider"),
        (diamond, by_name("exp tanh"), HipEpConvention, "several outputs"),
    ],
)
def test_a_bad_plan_is_refused_and_changes_nothing(body, planner, convention, message):
    module = graph(body, X)
    before = str(module)
    with pytest.raises(Error, match=message):
        apply(module, planner, convention)
    assert str(module) == before


def random_graph(seed):
    choose = random.Random(seed).choice

    def body(b, x):
        values = [x, b.op("hip.sin", x)]

        def take():
            return choose(values[-5:])

        def row_sums(x):
            return b.expand(b.op("hip.reduce_sum", x, b.integers([1])), [4, 4])

        def corner(x):
            return b.reshape(b.slice(b.slice(x, 0, 0, 1), 1, 2, 3), [])

        half = b.scalar(0.5, DType.F32)
        makers = [
            *[lambda: b.op("hip.sub", take(), take())] * 2,
            lambda: b.op("hip.mul", take(), half),
            lambda: b.op("hip.max", take(), corner(take())),
            lambda: b.op("hip.sin", take()),
            lambda: b.op("hip.tanh", b.op("hip.matmul", take(), take())),
            lambda: b.transpose(take(), [1, 0]),
            lambda: b.reshape(b.reshape(take(), [16]), [4, 4]),
            lambda: row_sums(take()),
        ]
        for _ in range(14):
            values.append(choose(makers)())
        return values[-1], take(), choose(values)

    return graph(body, X)


@pytest.mark.parametrize("seed", range(40))
def test_any_acyclic_plan_keeps_the_results(seed):
    rng = random.Random(seed)

    def planner(view):
        """Cuts a random topological order into groups, which then recompute some producers."""
        rank = {}
        for node in view.nodes:
            if node.op:
                rank[node] = max(rank.get(x.producer, 0) for x in node.inputs) + rng.random()
        order, groups, providers = sorted(rank, key=rank.get), [], {}
        while order:
            own = [order.pop(0) for _ in range(min(len(order), rng.randint(1, 5)))]
            again = [x.producer for n in own for x in n.inputs if x.producer in providers]
            groups.append(Group([*own, *rng.sample(again, len(again) // 2)]))
            providers |= {n: None if n.is_reshape and seed % 2 else groups[-1] for n in own}
        rng.shuffle(groups)
        return complete(view, Plan(groups, providers=providers))

    assert_same_results(random_graph(seed), lambda module: apply(module, planner))


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("fusion", [HipFuseRocmlir(), Fuse(planner="chains"), Fuse(planner="none")])
def test_a_pass_keeps_the_results_and_finds_nothing_the_second_time(fusion, seed):
    module = random_graph(seed)
    assert_same_results(module, fusion.run)
    once = str(module)
    fusion.run(module)
    assert str(module) == once


@pytest.mark.parametrize("seed", range(15))
def test_fuse_leaves_only_dispatches_and_aliases_and_each_result_has_a_buffer(seed):
    module = random_graph(seed)
    Fuse(planner="chains").run(module)
    kept = r"[a-z][a-z_]*_\d+:.*|tensor\.(expand|collapse)_shape"
    assert [step for step in steps(module) if not re.fullmatch(kept, step)] == []
    buffers = []
    for value in mlir.ops_in(mlir.body_of(main_graph(module)))[-1].operands:
        while not dispatch.is_dispatch(op := mlir.defining_op(value)):
            value = op.operands[0]
        buffers.append(value)
    assert len(set(buffers)) == 3
