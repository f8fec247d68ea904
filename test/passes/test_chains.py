"""The chain planner: hip-ep's legality, its choice of heads, and the reasons that it gives."""

import random

import pytest
from support.graphs import graph

from rocfuse import mlir
from rocfuse.dialects import dispatch, table
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.fusion.chains import plan_chains
from rocfuse.passes.fusion.graph import graphs_in
from rocfuse.passes.fusion.plan import Reason
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import ALL_TYPES, DType, TensorType

pytestmark = pytest.mark.sweep

FLOATS = "f16 bf16 f32"
EVERY = f"{FLOATS} i1 i8 i16 i32 i64"
LEGAL = {
    **dict.fromkeys(["add", "sub", "mul", "min", "max", "equal", "less", "where"], EVERY),
    **dict.fromkeys(["abs", "neg"], EVERY),
    "sign": f"{FLOATS} i8 i16 i32 i64",
    "div": f"{FLOATS} i32 i64",
    "mod": "i32 i64",
    **dict.fromkeys(["and", "or", "not"], "i1"),
    **dict.fromkeys(["exp", "log", "sqrt", "reciprocal", "sin", "cos", "atan", "tanh"], FLOATS),
    **dict.fromkeys(["erf", "ceil", "floor", "round", "sigmoid", "silu", "softplus"], FLOATS),
    **dict.fromkeys(["leaky_relu", "gelu", "bias_gelu", "fast_gelu"], FLOATS),
    **dict.fromkeys(["miopen.add", "swish", "prelu", "swiglu", "isnan"], ""),
}


def planned(module):
    with module.context:
        [view] = graphs_in(module.operation, ["main_graph"])
        return view, plan_chains(view)


def chains(body, *inputs):
    module = graph(body, *inputs)
    return [[node.name for node in group.nodes] for group in planned(module)[1].groups]


@pytest.mark.parametrize("name", LEGAL)
def test_an_op_is_fusible_in_exactly_hip_eps_types(name):
    row = table.TABLE[f"hip.{name}"]

    def body(b, condition, x):
        return b.op(row.name, *(condition if role == "condition" else x for role in row.inputs))

    fused = {str(dtype) for dtype in row.dtypes if chains(body, "4xi1", f"4x{dtype}")}
    assert fused == set(LEGAL[name].split())


def test_a_cast_is_fusible_if_both_its_types_are():
    def body(b, *sources):
        return [b.cast(x, target) for x in sources for target in ALL_TYPES]

    module = graph(body, *(f"4x{dtype}" for dtype in ALL_TYPES))
    casts = [group.nodes[0].op for group in planned(module)[1].groups]
    fused = {(str(cast.types[0].dtype), str(cast.result.dtype)) for cast in casts}
    assert fused == {(a, b) for a in EVERY.split() for b in EVERY.split() if a != b}


@pytest.mark.parametrize("name", ["hip.bias_gelu", "hip.fast_gelu"])
def test_only_the_bias_of_a_gelu_may_broadcast(name):
    assert chains(lambda b, x, y: b.op(name, x, y), "2x4xf32", "4xf32") == [[name]]
    assert chains(lambda b, x, y: b.op(name, x, y), "4xf32", "2x4xf32") == []


def test_a_transpose_of_an_illegal_type_ends_an_anchors_chain():
    def body(b, x):
        return b.transpose(b.op("hip.matmul", x, x), [1, 0])

    assert chains(body, "4x4xi32") == [["hip.matmul", "hip.transpose"]]
    assert chains(body, "4x4xf64") == [["hip.matmul"]]


def test_an_anchor_that_cannot_be_lowered_stays_and_its_epilogue_forms_by_itself():
    def body(b, x):
        wide = mlir.tensor_type(TensorType((4, 4), DType.I32))
        out = mlir.create("tensor.empty", (), wide)
        return b.op(
            "hip.abs", b.op("hip.neg", mlir.create("hip.matmul", [b.context, x, x, out], wide))
        )

    assert chains(body, "4x4xi8") == [["hip.neg", "hip.abs"]]


def unary(*names):
    def body(b, x):
        for name in names:
            x = b.op(f"hip.{name}", x)
        return x

    return body


def flat(b, x):
    return b.reshape(x, [16])


REASONS = [
    (unary("exp", "neg"), []),
    (unary("exp", "miopen.softmax"), [("hip.exp", "hip.miopen.softmax", Reason.NOT_POINTWISE)]),
    (unary("miopen.softmax", "exp"), [("hip.miopen.softmax", "hip.exp", Reason.NO_CHAIN)]),
    (unary("exp", "swish"), [("hip.exp", "hip.swish", Reason.ILLEGAL)]),
    (
        lambda b, x: b.cast(b.op("hip.exp", x), DType.F64),
        [("hip.exp", "hip.cast", Reason.ILLEGAL)],
    ),
    (
        lambda b, x: b.op("hip.mul", *[b.op("hip.exp", x)] * 2),
        [("hip.exp", "hip.mul", Reason.SEVERAL_USES)],
    ),
    (
        lambda b, x: b.op("hip.add", b.op("hip.matmul", x, x), b.op("hip.exp", x)),
        [("hip.exp", "hip.add", Reason.TAKEN)],
    ),
    (
        lambda b, x: b.transpose(b.op("hip.cast", x, to=1), [1, 0]),
        [("hip.cast", "hip.transpose", Reason.ONLY_COPIES)],
    ),
    (
        lambda b, x: flat(b, b.op("hip.exp", x)),
        [("hip.exp", "tensor.collapse_shape", Reason.ALIAS)],
    ),
    (
        lambda b, x: b.op("hip.neg", mlir.create("onnx.Foo", [b.op("hip.exp", x)], x.type)),
        [("hip.exp", "onnx.Foo", Reason.UNSUPPORTED), ("onnx.Foo", "hip.neg", Reason.UNSUPPORTED)],
    ),
    (lambda b, x: b.op("hip.add", x, b.scalar(1, DType.F32)), []),
]


@pytest.mark.parametrize(("body", "expected"), REASONS)
def test_every_unfused_edge_has_its_reason(body, expected):
    decisions = Fuse(planner="chains").run_and_explain(graph(body, "4x4xf32"))
    edges = [(edge.producer.name, edge.consumer.name, edge.reason) for edge in decisions.unfused]
    assert edges == expected


def test_without_a_planner_no_edge_is_fused():
    decisions = Fuse(planner="none").run_and_explain(graph(unary("exp", "neg"), "4xf32"))
    assert {name: [op.name for op in ops] for name, ops in decisions.kernels.items()} == {
        "exp_0": ["hip.exp"],
        "neg_1": ["hip.neg"],
    }
    assert [edge.reason for edge in decisions.unfused] == [Reason.DISABLED]


def random_body(seed):
    """Mostly single-use values, so that chains are long and often meet."""
    choose = random.Random(seed).choice

    def body(b, x):
        unused, used = [], [x]

        def take():
            if unused and choose([True, True, False]):
                used.append(unused.pop(choose(range(len(unused)))))
                return used[-1]
            return choose([x, x, x, choose(used)])

        makers = [
            *[lambda: b.op("hip.add", take(), take())] * 3,
            lambda: b.op("hip.exp", take()),
            lambda: b.op("hip.cast", take(), to=1),
            lambda: b.op("hip.swish", take()),
            lambda: b.op("hip.matmul", take(), take()),
            lambda: b.transpose(take(), [1, 0]),
            lambda: b.reshape(flat(b, take()), [4, 4]),
        ]
        for _ in range(24):
            unused.append(choose(makers)())
        return unused

    return body


def greedy_chains(nodes):
    """The rules taken literally: outline one chain, the last that may start, and look again."""
    pointwise, groups, taken = ("hip.add", "hip.exp", "hip.cast"), set(), set()

    def chain_from(head):
        chain, passed, node = [head], [], head
        while len(users := node.outputs[0].users) == 1 and (node := users[0]) not in taken:
            if node.is_reshape:
                passed.append(node)
            elif node.name in (*pointwise, "hip.transpose"):
                chain, passed = [*chain, *passed, node], []
            else:
                break
        return chain

    while True:
        left = {n: chain_from(n) for n in nodes if n not in taken and n.op}
        anchors = [n for n in left if n.name == "hip.matmul"]
        reached = {n for head in left if head.name in pointwise for n in left[head][1:]}
        heads = [
            head
            for head, chain in left.items()
            if head.name in pointwise
            and head not in reached
            and any(n.name in ("hip.add", "hip.exp") for n in chain)
        ]
        if not anchors and not heads:
            return groups
        chain = left[(anchors or heads)[-1]]
        groups.add(tuple(node.index for node in chain))
        taken.update(chain)


@pytest.mark.parametrize("seed", range(60))
def test_one_sweep_finds_the_chains_that_greedy_rewriting_does(seed):
    module = graph(random_body(seed), "4x4xf32")
    view, plan = planned(module)
    found = {tuple(node.index for node in group.nodes) for group in plan.groups}
    assert found == greedy_chains(view.nodes)


@pytest.mark.parametrize(
    "fusion", [HipFuseRocmlir(), Fuse(planner="chains")], ids=lambda fusion: fusion.name
)
def test_a_chain_may_be_longer_than_pythons_stack_is_deep(fusion):
    module = graph(unary(*["neg"] * 3000), "4xf32")
    fusion.run(module)
    [kernel] = dispatch.kernels_in(module.operation)
    assert str(kernel).count("hip.neg") == 3000


@pytest.mark.parametrize("kind", [HipFuseRocmlir, Fuse])
def test_an_unknown_architecture_is_refused(kind):
    with pytest.raises(Error, match="unknown architecture 'gfx9000'"):
        kind(arch="gfx9000").run(graph(unary("neg"), "4xf32"))
