"""Saving, editing and replaying a plan."""

import functools
import json
import random

import pytest
from support.graphs import ARCHITECTURES, graph
from support.random_graphs import bits, random_graph

import rocfuse
from rocfuse import mlir
from rocfuse.checking.inputs import random_inputs
from rocfuse.explain import plan_format
from rocfuse.explain.records import read_report
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.fusion.group_legality import MOST_ARGUMENTS
from rocfuse.tools import opt

pytestmark = pytest.mark.sweep

ARCH = "gfx942"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def save(program, path):
    plan_format.write(path, read_report(program.report()).graph)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def groups_of(program):
    return [launch["source_ops"] for launch in program.report()["launches"]]


def reasons_of(program):
    return {(e["producer"], e["consumer"]): e["reason"] for e in program.report()["unfused"]}


def simulated(program, inputs):
    return [bits(output) for output in program.run(inputs, device="sim")]


def replayed(path, body, *inputs, planner="none", **changes):
    """The pass alone, which is all that it takes to accept or refuse a plan."""
    Fuse(ARCH, planner, save_plan=path).run(graph(body, *inputs))
    edit(path, **changes)
    decisions = Fuse(ARCH, planner, plan=path).run_and_explain(graph(body, *inputs))
    return [[op.id for op in ops] for ops in decisions.kernels.values()]


def row_sum(b, x, axis=-1):
    return b.op("hip.reduce_sum", x, b.integers([axis]), keepdims=1)


def block(b, x, w):
    product = b.op("hip.matmul", b.op("hip.tanh", x), w)
    gated = b.op("hip.mul", product, b.op("hip.sigmoid", product))
    rows = b.op("hip.exp", b.reshape(gated, (4, 8, 16)))
    return b.op("hip.neg", b.op("rocfuse.softmax", rows, axis=-1))


BLOCK = (block, "32x16xf16", "16x16xf16")


@pytest.fixture(scope="module")
def default():
    return rocfuse.compile(graph(*BLOCK), ARCH)


@pytest.mark.parametrize("fusion", ["graph", "chains", "none"])
def test_an_unedited_plan_gives_the_same_file(path, tmp_path, fusion):
    first = rocfuse.compile(graph(*BLOCK), ARCH, fusion)
    save(first, path)
    first.save(tmp_path / "first")
    rocfuse.compile(graph(*BLOCK), ARCH, fusion, plan=path).save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_gives_the_same_kernels_under_another_planner(path, seed):
    """This also holds every kernel of the planner to the rules for an edited one."""
    arch, first, second = ARCHITECTURES[seed % 6], random_graph(seed)[0], random_graph(seed)[0]
    Fuse(arch, save_plan=path).run(first)
    Fuse(arch, "none", plan=path).run(second)
    assert str(first) == str(second)


EDITS = {
    "forbid an epilogue": (
        {"forbid": [["matmul.0", "mul.0"]]},
        ["tanh.0", "matmul.0"],
        {("matmul.0", "mul.0"): "forbidden", ("matmul.0", "sigmoid.0"): "plan_file"},
    ),
    "forbid across a reshape": (
        {"forbid": [["mul.0", "exp.0"]]},
        ["expand_shape.0", "exp.0"],
        {("mul.0", "expand_shape.0"): "forbidden"},
    ),
    "force a prologue": (
        {"groups": [], "force": [["tanh.0", "matmul.0"]]},
        ["tanh.0", "matmul.0"],
        {("exp.0", "softmax.0"): "plan_file", ("mul.0", "expand_shape.0"): "alias"},
    ),
    "move ops to the reduction": (
        {"groups": [["sigmoid.0", "mul.0", "exp.0", "softmax.0"]]},
        ["sigmoid.0", "mul.0", "expand_shape.0", "exp.0", "softmax.0"],
        {("softmax.0", "neg.0"): "plan_file"},
    ),
    "compute the product twice": (
        {"groups": [["(matmul.0)", "sigmoid.0"], ["(matmul.0)", "mul.0"]]},
        ["matmul.0", "mul.0"],
        {("sigmoid.0", "mul.0"): "plan_file"},
    ),
}


@pytest.mark.parametrize(("changes", "group", "reasons"), EDITS.values(), ids=EDITS)
def test_a_legal_edit_is_obeyed_and_changes_no_bit(default, path, changes, group, reasons):
    save(default, path)
    if "forbid" in changes:
        whole = ["tanh.0", "matmul.0", "sigmoid.0", "mul.0", "exp.0"]
        edit(path, groups=[whole, ["softmax.0", "neg.0"]])
    edit(path, **changes)
    edited = rocfuse.compile(graph(*BLOCK), ARCH, plan=str(path))
    assert group in groups_of(edited)
    assert reasons.items() <= reasons_of(edited).items()
    inputs = random_inputs(default.inputs, 0)
    assert simulated(edited, inputs) == simulated(default, inputs)


def test_forbid_takes_along_what_only_the_consumer_needs(path):
    def body(b, x, y):
        return b.op("hip.neg", b.op("hip.add", b.op("hip.exp", x), b.op("hip.tanh", y)))

    groups = replayed(path, body, "64xf32", "64xf32", planner="graph", forbid=[["exp.0", "add.0"]])
    assert groups == [["exp.0"], ["tanh.0", "add.0", "neg.0"]]


def test_a_file_may_have_a_bom_and_trailing_commas(path):
    Fuse(ARCH, save_plan=path).run(first := graph(*BLOCK))
    path.write_text(path.read_text().replace('"\n    ]', '",\r\n    ]'), encoding="utf-8-sig")
    Fuse(ARCH, "none", plan=path).run(second := graph(*BLOCK))
    assert str(first) == str(second)


def diamond(b, x):
    e = b.op("hip.exp", x)
    return b.op("hip.add", e, b.op("hip.neg", b.op("hip.tanh", e)))


def opaque(b, x):
    e = b.op("hip.exp", x)
    return b.op("hip.add", e, mlir.create("onnx.Foo", [e], x.type))


def with_its_transpose(b, y):
    return b.op("hip.add", y, b.transpose(y, [1, 0]))


def pooled(b, x):
    slides = {"kernel_shape": (3, 3), "strides": (1, 1), "pads": (0,) * 4, "dilations": (1, 1)}
    return b.op("hip.pool", x, pool_mode=0, ceil_mode=0, storage_order=0, **slides)


def pool_beside_rows(b, x):
    image = b.reshape(x, (16, 1, 3, 3))
    return b.op("hip.add", row_sum(b, x), b.reshape(pooled(b, image), (16, 1)))


def halving(b, x):
    for size in (2**n for n in range(14, 0, -1)):
        x = b.op("hip.add", b.slice(x, 0, 0, size), b.slice(x, 0, size, 2 * size))
    return x


def total(b, *xs):
    return functools.reduce(lambda x, y: b.op("hip.add", x, y), xs)


SQUARE = "32x32xf32"
HALVING = [f"slice.{n}" for n in range(28)] + [f"add.{n}" for n in range(14)]
REFUSALS = [
    (diamond, SQUARE, {"groups": [["expo.0"]]}, "no op 'expo.0'; the nearest is exp.0"),
    (diamond, SQUARE, {"forced": []}, "unknown key 'forced'"),
    (diamond, SQUARE, {"version": 2}, "has version 2"),
    (diamond, SQUARE, {"version": True}, "has version True"),
    (diamond, SQUARE, {"format": "other"}, "not a plan file"),
    (diamond, SQUARE, {"fingerprint": "0"}, "for another graph"),
    (diamond, SQUARE, {"groups": ["exp.0"]}, "a group must be a list"),
    (diamond, SQUARE, {"force": ["exp.0", "tanh.0"]}, "takes [producer, consumer] pairs"),
    (diamond, SQUARE, {"force": [["tanh.0", "exp.0"]]}, "exp.0 does not read tanh.0"),
    (diamond, SQUARE, {"groups": [["exp.0"], ["exp.0"]]}, "exp.0 is listed twice"),
    (
        diamond,
        SQUARE,
        {"force": [["exp.0", "tanh.0"]], "forbid": [["exp.0", "tanh.0"]]},
        "'force' joins exp.0 and tanh.0, but 'forbid' parts them",
    ),
    (
        diamond,
        SQUARE,
        {"force": [["exp.0", "add.0"]]},
        "cycle: exp.0 -> tanh.0 -> neg.0 -> add.0 (with exp.0)",
    ),
    (opaque, SQUARE, {"force": [["exp.0", "Foo.0"]]}, "Foo.0 is an op that cannot be compiled"),
    (opaque, SQUARE, {"groups": [["exp.0", "add.0"]]}, "cycle: exp.0 -> Foo.0 -> add.0"),
    (
        lambda b, x: b.op("hip.exp", b.reshape(x, (1024,))),
        SQUARE,
        {"forbid": [["collapse_shape.0", "exp.0"]]},
        "only reshapes an input",
    ),
    (
        lambda b, x: b.op("hip.matmul", b.op("hip.matmul", x, x), x),
        SQUARE,
        {"force": [["matmul.0", "matmul.1"]]},
        "two contractions, matmul.0 and matmul.1",
    ),
    (
        lambda b, x: row_sum(b, b.op("hip.matmul", x, x)),
        SQUARE,
        {"force": [["matmul.0", "reduce_sum.0"]]},
        "the contraction matmul.0 and the reduction reduce_sum.0",
    ),
    (
        lambda b, x: row_sum(b, row_sum(b, x), 0),
        SQUARE,
        {"force": [["reduce_sum.0", "reduce_sum.1"]]},
        "different rows: reduce_sum.0 has 32 of 32 elements, and reduce_sum.1 has 1 of 32",
    ),
    (
        lambda b, x: [row_sum(b, x), row_sum(b, x, 0)],
        SQUARE,
        {"groups": [["reduce_sum.0", "reduce_sum.1"]]},
        "different configs",
    ),
    (
        lambda b, x: with_its_transpose(b, b.op("hip.matmul", x, x)),
        SQUARE,
        {"groups": [["matmul.0", "transpose.0", "add.0"]]},
        "the product of matmul.0 can be used only where it is summed",
    ),
    (
        lambda b, x: with_its_transpose(b, b.op("rocfuse.softmax", x, axis=-1)),
        SQUARE,
        {"groups": [["softmax.0", "transpose.0", "add.0"]]},
        "needs softmax.0 at other places than its own",
    ),
    (
        pool_beside_rows,
        "16x9xf32",
        {"groups": [["reduce_sum.0", "pool.0", "add.0"]]},
        "the window of pool.0 would be summed in another order",
    ),
    (halving, "32768xf32", {"groups": [HALVING]}, "the code is too long"),
]


@pytest.mark.parametrize(("body", "type", "changes", "message"), REFUSALS, ids=lambda x: "")
def test_an_illegal_edit_is_refused_with_its_reason(path, body, type, changes, message):
    with pytest.raises(rocfuse.Error) as refusal:
        replayed(path, body, type, **changes)
    assert message in refusal.value.message
    assert refusal.value.where == str(path)


def test_too_many_arguments_are_refused(path):
    adds = [f"add.{n}" for n in range(MOST_ARGUMENTS - 1)]
    with pytest.raises(rocfuse.Error, match=f"{MOST_ARGUMENTS + 1} arguments"):
        replayed(path, total, *["4xf32"] * MOST_ARGUMENTS, groups=[adds])


def test_a_plan_is_for_one_graph(path, default):
    save(default, path)
    with pytest.raises(rocfuse.Error, match="for another graph"):
        rocfuse.compile(graph(block, "32x16xf32", "16x16xf32"), ARCH, plan=path)

    def turned(axis):
        return graph(lambda b, x: b.op("rocfuse.softmax", x, axis=axis), SQUARE)

    Fuse(ARCH, save_plan=path).run(turned(0))
    with pytest.raises(rocfuse.Error, match="for another graph"):
        Fuse(ARCH, plan=path).run(turned(1))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "cannot read the plan: No such file"),
        (b'{\n "a": }', r"plan.json:2:7: error: the plan is not JSON"),
        (b'{"a": 1, "a": 2}', "has the key 'a' twice"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\xff\xfe", "cannot read the plan"),
        (b"9" * 10_000, "cannot read the plan"),
    ],
    ids=lambda x: "",
)
def test_an_unreadable_file_is_refused(path, contents, message):
    if contents:
        path.write_bytes(contents)
    with pytest.raises(rocfuse.Error, match=message):
        plan_format.read(path)


def test_rocfuse_opt_saves_and_replays(path, tmp_path, capsys):
    model = tmp_path / "model.mlir"
    model.write_text(str(graph(diamond, SQUARE)))
    assert opt.main([str(model), f"--fuse=save-plan={path}"]) == 0
    assert capsys.readouterr().out.count("rocfuse.dispatch") == 1
    assert " model.mlir:4:" in path.read_text() and str(tmp_path) not in path.read_text()
    edit(path, forbid=[["tanh.0", "neg.0"]])
    assert opt.main([str(model), f"--fuse=plan={path}"]) == 0
    assert capsys.readouterr().out.count("rocfuse.dispatch") == 2


def damaged(text, choose):
    """A few bytes, or one JSON value, replaced."""
    if choose.random() < 0.5:
        start = choose.randrange(len(text))
        piece = choose.choice([b"", b"\0", b'"', b"\\", b"(", b",", b"]", text[start // 2 :][:40]])
        return text[:start] + piece + text[start + choose.randrange(12) :]
    data = parent = json.loads(text)
    key = choose.choice([*data, "groups", "force", "forbid"])
    while isinstance(parent[key], list) and parent[key] and choose.random() < 0.7:
        parent, key = parent[key], choose.randrange(len(parent[key]))
    ids = ["exp.0", "(mul.0)", "expand_shape.0", "softmax.0", "matmul.0", "()", "\ud800", " "]
    pair = choose.choices(ids, k=2)
    parent[key] = choose.choice([None, -1, 1.0, {}, [], [[]], pair[0], pair, [pair], [[1, 2]]])
    return json.dumps(data).encode()


@pytest.mark.slow
def test_a_damaged_file_gives_a_result_or_an_error(path):
    Fuse(ARCH, save_plan=path).run(graph(*BLOCK))
    text, choose, refusals = path.read_bytes(), random.Random(0), 0
    module = graph(*BLOCK)
    for _ in range(300):
        path.write_bytes(damaged(text, choose))
        try:
            Fuse(ARCH, "none", plan=path).run(module)
        except rocfuse.Error:
            refusals += 1
        else:
            module.operation.verify()
            module = graph(*BLOCK)
    assert 30 < refusals < 270


def edit_at_random(path, report, choose):
    data = json.loads(path.read_text())
    ops = {op["id"]: op for op in report["graph"]["ops"]}
    edges = [[x["source"], id] for id in ops for x in ops[id]["inputs"] if x["source"] in ops]
    groups = [*data["groups"], []]
    source, target = choose.choice(groups[:-1] or groups), choose.choice(groups)
    match choose.choice(["force", "force", "forbid", "move", "join", "repeat"]):
        case "force" | "forbid" as key if edges:
            data[key].append(choose.choice(edges))
        case "move" if source:
            target.append(source.pop(choose.randrange(len(source))))
        case "join":
            target += [source.pop() for _ in list(source)]
        case "repeat" if ops:
            target.append(f"({choose.choice(list(ops))})")
    path.write_text(json.dumps(data | {"groups": groups}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.large] * (n > 3)) for n in range(1, 7)]
)
def test_random_edits_are_refused_or_change_no_bit(path, seed):
    choose, arch = random.Random(seed), ARCHITECTURES[seed % 6]
    module, inputs = random_graph(seed)
    usual = rocfuse.compile(module, arch, choose.choice(["graph", "none"]))
    save(usual, path)
    expected, accepted = simulated(usual, inputs), 0
    for _ in range(4):
        before = path.read_text()
        edit_at_random(path, usual.report(), choose)
        try:
            edited = rocfuse.compile(module, arch, plan=path)
        except rocfuse.Error as refusal:
            assert refusal.where == str(path)
            path.write_text(before)
        else:
            accepted += 1
            assert simulated(edited, inputs) == expected
    assert accepted
