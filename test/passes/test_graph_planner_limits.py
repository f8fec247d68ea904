"""The graph planner on graphs that are random, very wide or very deep."""

import functools

import numpy as np
import pytest
from support.graphs import graph, main_graph
from support.plans import check_seed, legal, planned, simulate_seed

from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import dispatch
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.fusion.by_cost.producers import MOST_COPIES
from rocfuse.passes.fusion.by_cost.state import MOST_BUFFERS
from rocfuse.passes.fusion.plan import Reason

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    check_seed(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_fusion_changes_no_bit(seed):
    simulate_seed(seed, planners=("none", "graph"))


@pytest.mark.parametrize("planner", ["graph", "none"])
def test_a_concat_of_600_inputs(planner):
    module = graph(lambda b, *parts: b.concat(parts, 1), *["2x3xf32"] * 600)
    Fuse(planner=planner).run(module)
    kernels = list(map(KernelGraph.of, dispatch.kernels_in(module.operation)))
    assert len(kernels) == 14
    assert max(len(k.arguments) + len(k.results) for k in kernels) <= MOST_BUFFERS
    parts = list(np.arange(3600, dtype=np.float32).reshape(600, 2, 3))
    assert np.array_equal(evaluate(main_graph(module), parts)[0], np.concatenate(parts, 1))


@pytest.mark.parametrize("after_a_product", [False, True])
def test_a_sum_of_1000_inputs(after_a_product):
    def body(b, first, *others):
        first = b.op("hip.matmul", first, first) if after_a_product else first
        return functools.reduce(lambda total, x: b.op("hip.add", total, x), others, first)

    found = legal(graph(body, *["16x16xf32"] * 1000))
    assert len(found.kernels) == 22
    assert Reason.TOO_MANY_BUFFERS in found.plan.unfused.values()


def test_200_results():
    found = legal(graph(lambda b, x: [b.op("hip.neg", x) for _ in range(200)], "64xf32"))
    assert len(found.kernels) == 5


def repeated(step, times):
    return lambda b, x: functools.reduce(lambda y, _: step(b, y), range(times), x)


@pytest.mark.parametrize("op", ["hip.tanh", "hip.miopen.softmax"])
def test_a_long_chain_is_cut(op):
    found = planned(graph(repeated(lambda b, x: b.op(op, x), 500), "4x64xf32"))
    assert 1 < len(found.kernels) <= 100
    assert set(found.plan.unfused.values()) == {Reason.TOO_MUCH_CODE}


def symmetrised(b, x):
    return b.op("hip.add", x, b.transpose(x, (1, 0)))


def smoothed(b, x):
    wide = b.op("hip.pad", x, b.integers([0, 1, 0, 1]))
    left, middle, right = (b.slice(wide, 1, n, n + 16) for n in range(3))
    return b.op("hip.add", b.op("hip.add", left, middle), right)


def shuffled(b, x):
    return b.reshape(b.transpose(b.reshape(x, (2, 8, 16)), (2, 0, 1)), (16, 16))


@pytest.mark.parametrize("step", [symmetrised, smoothed, shuffled])
def test_reads_at_several_places_do_not_multiply(step):
    legal(graph(repeated(step, 7), "16x16xf32"))
    found = planned(graph(repeated(step, 100), "16x16xf32"))
    assert len(found.kernels) <= 50
    assert sum(len(kernel.members) for kernel in found.kernels) <= 6 * 100


def test_a_view_is_not_copied_into_any_number_of_kernels():
    def body(b, x, *weights):
        flipped = b.transpose(x, (1, 0))
        return [b.op("hip.matmul", flipped, w) for w in weights]

    for readers, launches in ((MOST_COPIES, MOST_COPIES), (MOST_COPIES + 1, MOST_COPIES + 2)):
        found = planned(graph(body, *["16x16xf32"] * (1 + readers)))
        assert len(found.kernels) == launches
    assert set(found.plan.unfused.values()) == {Reason.TOO_MANY_COPIES}
