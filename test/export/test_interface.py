"""The C interface on a fake CUDA driver, under the sanitizers: its checks, and its failures."""

import ctypes
import functools
import itertools
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import control_flow
from support.exports import POSITIONS, Failure, Remote, Tensor, build, needs_gcc
from support.onnx_models import constant, model_of, node, normal
from support.recurrences import layer

import rocfuse
from rocfuse.export.project import export

pytestmark = [needs_gcc, pytest.mark.slow]

NAMES = ['a"b\\', "??/", "*/ int x; /*", "%s%n", "é\n😀", "while", "é" * 3000]
TABLE = {"table": normal(12)}


def _shapes():
    """Its inputs have `n`, `n + m` and `2 * n` rows, and an output's length comes from data."""
    nodes = [
        node("Concat", "a b", "ab", axis=0),
        node("Add", "ab c"),
        node("Concat", "a a", "aa", axis=0),
        node("Add", "aa d", "z"),
        node("NonZero", "a", "where"),
    ]
    inputs = {"a": ("n", 2), "b": ("m", 2), "c": ("sum", 2), "d": ("twice", 2)}
    return model_of(nodes, inputs, "y z where"), {"symbols": {"n": (1, 4, 9)}}


def _named():
    total = onnx.helper.make_node("Sum", NAMES, ["y"])
    return model_of([total], dict.fromkeys(NAMES, (NAMES[2],))), {}


def _broadcast():
    nodes = [node("Add", "x w", "t"), node("Add", "t z")]
    return model_of(nodes, {"x": ("m", "k"), "z": ("n", 4)}, "y", {"w": normal(4)}), {}


def _history():
    nodes = [node("Concat", "old x", "new", axis=1), node("ReduceSum", "new")]
    model = model_of(nodes, {"x": (2, "n"), "old": (2, "past")}, "y new")
    return model, {"state": {"new": "old"}, "symbols": {"past": (0, 8, 20000), "n": (1, 1, 4)}}


MODELS = {
    "shapes": _shapes,
    "int": _named,
    "bound": lambda: (model_of(POSITIONS, {"past": ("p q",), "x": ("n",)}, "r", TABLE), {}),
    "rocfuse": _broadcast,
    "history": _history,
    "constant": lambda: (model_of([constant("y", [True, False])]), {}),
    "nothing": lambda: (model_of([node("Neg", "x")], {"x": (0, 3)}), {}),
    "scan": lambda: (control_flow.scan()[0], {"symbols": {"n": (0, 4, 64)}}),
    "lstm": lambda: (layer(steps=2, hidden=256, outputs="y")[0], {}),
}


@functools.cache
def program_of(name):
    model, options = MODELS[name]()
    return rocfuse.compile(model, "sm_90", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    source, library = Path(__file__).with_name("fake_cuda.c"), folder / "libcuda.so.1"
    shared = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *shared, source, "-o", library], check=True)
    allocators = [f"-D{name}=failing_{name}" for name in ("malloc", "calloc", "realloc")]
    programs = {name: program_of(name) for name in MODELS}
    return build(programs, folder, *allocators, library, f"-Wl,-rpath,{folder}")


class Process(Remote):
    def __getitem__(self, variable):
        return self.word_at(self.address_of(variable))

    def __setitem__(self, variable, value):
        self.poke(self.address_of(variable), value.to_bytes(8, "little"))


@pytest.fixture
def c(folder):
    with Process(folder) as process:
        yield process
        assert process["live_objects"] == 0


def python_shapes(program, arrays):
    """The outputs' shapes, or the complaint."""
    planner = program.planner
    try:
        try:
            call = rocfuse.runtime.arguments.RunArguments(planner.inputs, {}, arrays, None)
            values = planner.solve(call.shapes({}))
        except rocfuse.Error:
            if (repeated := planner.broadcast(arrays)) is None:
                raise
            return python_shapes(program, list(repeated.values()))
    except rocfuse.Error as problem:
        return str(problem)
    shapes = (x.at(values).shape for x in program.outputs.values())
    return [tuple(n if isinstance(n, int) else -1 for n in shape) for shape in shapes]


def c_shapes(c, name, arrays):
    try:
        tensors = list(map(Tensor.like, arrays))
        return [x.shape for x in c.shapes(name, tensors, len(program_of(name).outputs))]
    except Failure as failure:
        return str(failure).removeprefix("BAD_SHAPE: ")


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("shapes", [[(n, 2) for n in x] for x in ((0, 1, 2, 10), (0, 3), (1, 2, 5), (1, 2, 4))]),
        ("shapes", [[(2, 2), (2, 3), (2,), ()], [(1, 2)], [(3, 2)], [(4, 2)]]),
        ("rocfuse", [[(1, 1), (1, 4), (3, 1), (0, 4)], [(1, 4), (3, 4), (2, 4)]]),
        ("bound", [[(0,), (8,), (9,)], [(4,), (12,), (13,)]]),
        ("rocfuse", [[(3, 4), (3, 3)], [(3, 4), (3, 1)]]),
    ],
)
def test_shapes_are_accepted_and_refused_as_in_python(c, name, choices):
    kinds = set()
    for shapes in itertools.product(*choices):
        arrays = [np.zeros(shape, np.float32) for shape in shapes]
        expected = python_shapes(program_of(name), arrays)
        assert c_shapes(c, name, arrays) == expected
        kinds.add(type(expected))
    assert kinds == {str, list}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"rank": 33}, r"BAD_SHAPE: input 'x' has 33 axes, expected \(1, 4\)"),
        ({"rank": -1}, "has -1 axes"),
        ({"extents": (-1, 4)}, "too large or has a negative extent"),
        ({"extents": (2**62, 2**62)}, "too large or has a negative extent"),
        ({"type": 1}, "BAD_ARGUMENT: input 'x' has element type F16, expected F32"),
        ({"type": -7}, "has element type none"),
    ],
)
def test_a_tensor_that_makes_no_sense(c, changes, complaint):
    x = Tensor.like(normal(1, 4))
    for field, value in changes.items():
        setattr(x, field, value)
    with pytest.raises(Failure, match=complaint):
        c.shapes("scan", [x, normal(2, 4)], 2)


def test_a_leak_would_fail_these_tests(folder, capfd):
    with pytest.raises(AssertionError), Remote(folder) as c:
        for _ in range(2):  # the last may still be in a register
            c.create("scan")
    assert "LeakSanitizer: detected memory leaks" in capfd.readouterr().err


def test_missing_arguments(c):
    program, tensors = c.address_of("scan_model"), c.store(bytes(2 * ctypes.sizeof(Tensor)))
    with c.session("scan") as session:
        for call, complaint in [
            (("rocfuse_run", 0), "the session is NULL"),
            (("rocfuse_wait", 0), "the session is NULL"),
            (("rocfuse_run", session, 0, 2), "the inputs are NULL"),
            (("rocfuse_run", session, tensors, 3), "expected 2 inputs, got 3"),
            (("rocfuse_run", session, tensors, 2, tensors, -1), "expected 2 outputs, got -1"),
            (("rocfuse_describe", 0), "the program is NULL"),
            (("rocfuse_create", program, 0, 0, tensors), "the path of the weights is NULL"),
            (("rocfuse_create", program), "the place for the session is NULL"),
            (("rocfuse_describe", tensors), "BAD_PROGRAM: .* different versions"),
        ]:
            with pytest.raises(Failure, match=complaint):
                c.checked(*call)
    c.checked("rocfuse_destroy", 0)


def test_names_stay_text(c):
    place = c.store(bytes(size := len(NAMES) * ctypes.sizeof(Tensor)))
    c.checked("rocfuse_describe", c.address_of("int_model"), place, len(NAMES))
    inputs = list((Tensor * len(NAMES)).from_buffer_copy(c.peek(place, size)))
    assert [c.text_at(x.name) for x in inputs] == [*NAMES[:-1], "é" * 498 + "..."]
    inputs[3].extents[0] += 1
    with pytest.raises(Failure, match=r"disagree on '\*/ int x; /\*': .* input '%s%n' has"):
        c.shapes("int", inputs, 1)


def test_weights_that_are_not_the_models_own(c, tmp_path):
    data, program = (c.folder / "scan_model.weights").read_bytes(), program_of("scan")
    export(program.bind({"w": np.ones((4, 4), np.float32)}), tmp_path, "scan")
    for contents, complaint in [
        ((tmp_path / "scan_model.weights").read_bytes(), "belong to another export"),
        ((c.folder / "lstm_model.weights").read_bytes(), "belong to another export"),
        (data[:-1], f"cut short: the file has {len(data) - 1} bytes, not {len(data)}"),
        (data[:20], "cut short"),
        (b"", "cut short"),
        (data + b"\0", "too long"),
        (b"PK" + data, "not a file of weights"),
        (data[:128] + data[-8:] + data[128:-8], "damaged"),
    ]:
        (path := tmp_path / "weights").write_bytes(contents)
        with pytest.raises(Failure, match=f"BAD_WEIGHTS: {path}: .*{complaint}"):
            c.create("scan", path)
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(Failure, match="cannot read the weights"):
            c.create("scan", path)


def test_ptx_serves_later_gpus_and_not_earlier_ones(c):
    c["major"] = 8
    with pytest.raises(Failure, match=r"WRONG_GPU: .* sm_90, but GPU 0 \(Fake GPU\) is sm_80"):
        c.create("scan")
    for major, has_cubins in (12, False), (9, True):
        c["major"] = major
        with c.session("scan"):
            assert bool(c["cubins"]) == has_cubins


def test_a_run_that_comes_again_is_one_graph(c):
    with c.session("lstm") as session:
        for graphs in range(3):
            c.run(session, [normal(2, 1, 12)], 1)
            assert c["launches"] == len(program_of("lstm").manifest.launches)
            assert (c["graph_launches"], c["cooperative_nodes"]) == (graphs, min(graphs, 1))


def test_a_gpu_with_no_cooperative_launches_and_no_graphs(folder):
    with Process(folder, {"ROCFUSE_GRAPHS": "0"}) as c:
        c["can_cooperate"] = 0
        with c.session("lstm") as session:
            for _ in range(3):
                c.run(session, [normal(2, 1, 12)], 1)
        planner = program_of("lstm").planner
        assert len(planner.typical.launches) < len(planner.fallback(planner.typical).launches)
        assert c["launches"] == 3 * len(planner.fallback(planner.typical).launches)
        assert c["graph_launches"] == 0
    with Process(folder, {"ROCFUSE_GRAPHS": "no"}) as c, pytest.raises(Failure, match="0 or 1"):
        c.create("lstm")


def test_a_model_may_have_no_inputs_or_no_kernels(c):
    assert not program_of("nothing").manifest.kernels
    cases = ("constant", [], (2,), np.bool_), ("nothing", [normal(0, 3)], (0, 3), np.float32)
    for name, inputs, shape, dtype in cases:
        with c.session(name) as session:
            for _ in range(3):
                [y] = c.run(session, inputs, 1)
                assert (y.shape, y.dtype) == (shape, dtype)


def test_one_graph_serves_every_length_of_a_cache(c):
    with c.session("history") as session:
        for _ in range(5):
            c.run(session, [normal(2, 1)], 1)
        assert (c["graph_launches"], c.read_state(session, 1)[0].shape) == (4, (2, 5))


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("scan", [[(1, 4), (3, 4)], [(1, 4), (6, 4)]]),
        ("rocfuse", [[(1, 1), (3, 4)], [(3, 4), (3, 4)], [(9, 4), (9, 4)]]),
        ("lstm", [[(2, 1, 12)]] * 2),
        ("history", [[(2, 3)]] * 2),
    ],
)
def test_any_call_may_fail_and_nothing_leaks(c, name, runs):
    """The session must stay usable too."""
    runs = [[c.on_host(normal(*shape)) for shape in shapes] for shapes in runs]
    count = len(program_of(name).outputs)
    for number in itertools.count(1):
        c["calls_until_failure"], c["has_failed"] = number, 0
        with suppress(Failure), c.session(name) as session:
            for inputs in runs:
                try:
                    c.run(session, inputs, count)
                except Failure as failure:
                    assert str(failure).startswith(("OUT_OF_MEMORY: ", "DRIVER_FAILED: "))
                    assert c["has_failed"]
                    c["has_failed"] = 2
                    with suppress(Failure):
                        c.run(session, inputs, count)
                        c["has_failed"] = 1
            if name == "history":
                c.write_state(session, c.read_state(session, 1))
        assert c["live_objects"] == 0
        assert c["has_failed"] < 2
        if not c["has_failed"]:
            break
    assert number > 40
