"""Programs with symbols, from a template made by hand: plans, and the fake GPU's memory."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import programs
from support.fake_driver import FakeDriver, FakeTensor, consume
from support.symbolic import symbol

from rocfuse import Error
from rocfuse.runtime import timing
from rocfuse.runtime.format.manifest import Broadcasting, Buffer, Manifest
from rocfuse.runtime.format.template import (
    Dispatch,
    LaunchForm,
    LaunchVariant,
    ReadBack,
    Stage,
    Template,
    TypeForm,
)
from rocfuse.runtime.gpu import launcher
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes import planner
from rocfuse.runtime.shapes.formulas import ShapeExpressions
from rocfuse.runtime.shapes.resolving import Resolver
from rocfuse.runtime.shapes.solving import Solver
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.text import parse
from rocfuse.types.extents.values import substitute

N = Symbol("n", 0, 4, 100_000)


def copying(kernel, source, result, **changes):
    form = LaunchForm(
        kernel, "div(n + 7, 8)", 8, (source,), (result,), (), 0, 1, ("n",), "n", "n", 0, False
    )
    return replace(form, **changes)


def template_with(**changes):
    """Two copies of n bytes. From 64 up, the first is by another kernel, which needs n flags."""
    large = LaunchVariant(("n - 64",), (copying("large", "x", "t", flags="n", **changes),))
    dispatches = (
        Dispatch(("t",), (large, LaunchVariant((), (copying("small", "x", "t"),)))),
        Dispatch(("y",), (LaunchVariant((), (copying("small", "t", "y"),)),)),
    )
    return Template(
        (N,),
        dict.fromkeys("xyt", TypeForm(("n",), DType.I8)),
        "flags",
        dispatches,
        {"t": ()},
        (Stage(2),),
    )


def program_with(**changes):
    return program_of(template_with(**changes), {"x": "input", "y": "output"})


def program_of(template, roles):
    buffers = {name: Buffer(name, role, None) for name, role in roles.items()}
    kernels = {name: replace(programs.kernel("copy"), name=name) for name in ("small", "large")}
    unplanned = Manifest("gfx942", buffers, 0, kernels, (), {}, ())
    plan = Resolver(unplanned, template).at(template.typical)
    return Program(replace(plan.manifest, template=template), {}, {})


class CopyingDriver(FakeDriver):
    def execute(self, kernels, stream):
        for _, (source, result, *flags, size) in kernels:
            zeros = [(address, 4 * size) for address in flags]
            read, written, *used = self.access(stream, [(source, size)], [(result, size), *zeros])
            written[:] = read
            assert not any(x.any() for x in used)
            self._seconds += 1e-6


@pytest.fixture
def fake_driver():
    return CopyingDriver()


def data(size):
    return np.random.default_rng(size).integers(-100, 100, size, np.int8)


def assert_copies(program, size):
    np.testing.assert_array_equal(program.run([data(size)])[0], data(size), strict=True)


def test_a_bound_launch_follows_a_workspace_that_has_grown(gpu):
    program, x, y = program_with(), FakeTensor(gpu, data(70)), FakeTensor(gpu, data(70) * 0)
    bound = program.bind_tensors([x], [y])
    for size in (1, 500, 5000):
        assert_copies(program, size)
        for _ in range(3):
            bound.launch()
    np.testing.assert_array_equal(consume(gpu, y), data(70))


@pytest.mark.parametrize(
    "text",
    ["7", "n", "3*n*n - div(n + 1, 2)*n + 5", "max(div(n, min(n, 3)), 2)", "reciprocal(n, 64)"],
)
def test_formulas_agree_with_substitution(text):
    formulas = ShapeExpressions(template_with(grid=text))
    for n in (0, 1, 2, 63, 99_999):
        assert formulas.at({"n": n})[text] == substitute(parse(text, {"n": N}), {"n": n})


@pytest.mark.parametrize(
    ("extents", "shapes", "expected"),
    [
        (["a, b", "b"], [(2, 3), (3,)], {"a": 2, "b": 3}),
        (["a + b", "2*a + 1"], [(9,), (7,)], {"a": 3, "b": 6}),
        (["a*b, a", "b"], [(0, 0), (5,)], {"a": 0, "b": 5}),
        (["div(a,2) + b", "a"], [(4,), (5,)], {"a": 5, "b": 2}),
        (["a, b", "b"], [(2, 3), (4,)], "disagree on 'b': axis 1 of input 'x' has b = 3, but axis"),
        (["a", "b"], [(2,), (10,)], "input 'y' has b = 10, but symbol 'b' must be from 1 to 9"),
        (["a + b", "b"], [(2,), (3,)], "a = 2, but symbol 'a' must be from 0 to"),
        (["2*a", "b"], [(3,), (1,)], r"input 'x' has 2\*a = 3, which no value of 'a' gives"),
        (["a*b", "a"], [(0,), (0,)], "leaves symbol 'b' open"),
        (["a*b", "a + b"], [(6,), (5,)], "symbol 'a' cannot be worked out"),
    ],
)
def test_symbols_are_solved_from_shapes(extents, shapes, expected):
    a, b = symbol("a"), symbol("b", 2, 1, 9)
    symbols = {symbol.name: symbol for symbol in symbols_in(a, b)}
    spelled = (tuple(parse(n, symbols) for n in x.split(", ")) for x in extents)
    types = {name: TensorType(shape, DType.F32) for name, shape in zip("xy", spelled)}

    def solved():
        return Solver(symbols.values(), types).solve(dict(zip("xy", shapes)))

    if isinstance(expected, dict):
        assert solved() == expected
    else:
        with pytest.raises(Error, match=expected):
            solved()


def test_the_first_variant_that_applies_is_launched():
    at = program_with(scalars=("reciprocal(n, 64)",), repeats="div(n, 32)").planner.at
    assert at({"n": 0}).manifest.launches == ()
    assert [x.kernel for x in at({"n": 63}).manifest.launches] == ["small", "small"]
    *repeated, _ = at({"n": 64}).manifest.launches
    assert [x.args for x in repeated] == [("x", "t", "flags", n, -(2**63)) for n in range(2)]
    assert (at({"n": 63}).flag_bytes, at({"n": 64}).flag_bytes) == (0, 256)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"grid": "n*n*n*n*n*n"}, "launch 0 has the grid"),
        ({"grid": "n - 100"}, "launch 0 has the grid"),
        ({"scalars": (f"{2**64}*n",)}, "more than 64 bits"),
        ({"repeats": "n*n*n*n"}, "launched more than"),
    ],
)
def test_each_plan_is_checked_before_it_is_launched(gpu, changes, complaint):
    program = program_with(**changes)
    with pytest.raises(Error, match=f"cannot run with n = 64: .*{complaint}"):
        program.run([data(64)])
    assert gpu.calls["launch"] == 0
    assert_copies(program, 5)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"inputs": ("y",)}, "reads 'y' before"), ({"outputs": ("x",)}, "writes the input")],
)
def test_the_order_of_every_variant_is_checked_at_once(changes, complaint):
    with pytest.raises(Error, match=f"invalid program: dispatch 0 {complaint}"):
        program_with(**changes)


def test_outputs_must_have_the_shapes_that_the_inputs_give(gpu):
    for wrong in (data(6), FakeTensor(gpu, data(6))):
        with pytest.raises(Error, match=r"output 'y' has shape \(6,\), expected \(5,\) for n = 5"):
            program_with().run([data(5)], outputs=[wrong])
    with pytest.raises(Error, match=r"input 'x' has shape \(1, 1\), expected \(n,\)"):
        program_with().run([np.zeros((1, 1), np.int8)])


def test_code_is_loaded_once_and_memory_seldom_grows(gpu):
    program = program_with()
    for size in (*range(300), 0, 17):
        assert_copies(program, size)
    assert gpu.calls["load_module"] == 1
    assert gpu.calls["allocate"] < 60
    assert len(gpu.allocations) == 5
    program.close()
    assert not gpu.allocations


def test_an_empty_run_launches_nothing(gpu):
    program = program_with()
    for _ in range(3):
        [y] = program.run([FakeTensor(gpu, data(0))])
        assert y.numpy().shape == (0,)
    assert gpu.calls["launch"] == gpu.calls["create_graph"] == 0


def test_graphs_and_plans_are_kept_by_shape_up_to_a_bound(gpu, monkeypatch):
    monkeypatch.setattr(launcher, "MAX_GRAPHS_WITH_SYMBOLS", 4)
    monkeypatch.setattr(planner, "MAX_PLANS", 4)
    program = program_with()
    assert_copies(program, 100)
    for size in (3, 70, 9) * 4:
        assert_copies(program, size)
    assert (gpu.calls["create_graph"], gpu.calls["launch_graph"]) == (3, 9)
    plan = program.planner.at({"n": 3})
    assert program.planner.at({"n": 3}) is plan
    for size in range(10, 30):
        x = FakeTensor(gpu, data(size))
        y = FakeTensor(gpu, np.zeros(size, np.int8))
        for _ in range(2):
            program.run([x], stream=7, outputs=[y])
    assert gpu.live["graph"] == 4
    assert program.planner.at({"n": 3}) is not plan


def test_growing_waits_for_the_runs_that_are_queued(gpu):
    program, sizes = program_with(), (10, 100, 1000, 20, 5000)
    results = [program.run([FakeTensor(gpu, data(n))], stream=10 + n)[0] for n in sizes]
    for size, result in zip(sizes, results):
        np.testing.assert_array_equal(consume(gpu, result), data(size), strict=True)


def test_results_of_many_sizes_share_their_memory(gpu):
    gpu.capacity = 1 << 30
    program, sizes = program_with(), range(5000, 20_000, 250)
    inputs = [FakeTensor(gpu, data(size)) for size in sizes]
    before = len(gpu.allocations)
    for x in (*inputs, *reversed(inputs)):
        assert program.run([x])[0].shape == x.type.shape
    assert len(gpu.allocations) - before <= 5
    [small] = program.run([FakeTensor(gpu, data(5))])
    assert small._block.memory.size == 5


def test_a_run_that_is_too_large_leaves_the_program_usable(gpu):
    gpu.capacity = 50_000
    program = program_with()
    assert_copies(program, 100)
    with pytest.raises(Error, match=r"not enough memory .* for the flags"):
        program.run([data(10_000)])
    assert_copies(program, 100)


def test_a_captured_run_keeps_its_memory_when_the_program_grows(gpu):
    program = program_with()
    x, y, more, out = (FakeTensor(gpu, a) for n in (70, 900) for a in (data(n), 0 * data(n)))
    assert_copies(program, 80)
    gpu.captures[5] = []
    program.run([x], stream=5, outputs=[y])
    with pytest.raises(Error, match="run the program once at these shapes before capturing"):
        program.run([more], stream=5, outputs=[out])
    captured = gpu.captures.pop(5)
    assert_copies(program, 900)
    gc.collect()
    gpu.finish()
    gpu.execute(captured, 0)
    np.testing.assert_array_equal(consume(gpu, y), data(70))


def test_a_cooperative_grid_must_fit_at_each_shape(gpu):
    program = program_with(cooperative=True)
    assert_copies(program, 8 * gpu.most_resident)
    with pytest.raises(Error, match="needs 65 workgroups on the GPU at once"):
        program.run([data(8 * gpu.most_resident + 1)])


def test_threads_may_run_at_different_shapes(gpu):
    program = program_with()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: assert_copies(program, n * 37 % 200), range(100)))


def test_timing_follows_the_inputs_shapes(gpu):
    for size, launches in ((0, 0), (96, 2)):
        timings = timing.measure(program_with(), [data(size)], samples=1)
        assert timings.launch_seconds == pytest.approx((1e-6,) * launches)


def test_a_plain_number_of_repeats_has_the_same_limit():
    with pytest.raises(Error, match="launched more than"):
        program_with(repeats=2**40).planner.at({"n": 64})


@pytest.mark.parametrize(
    ("above", "complaint"),
    [
        ({"t": (), "u": ()}, "'u' may overlap 't'"),
        ({"t": ("u",), "u": ()}, "lies above one that has no place yet"),
    ],
)
def test_buffers_that_are_in_use_together_must_be_stacked(above, complaint):
    steps = [whole(source, result, "n") for source, result in ("xt", "tu", "uy")]
    types = dict.fromkeys("xytu", TypeForm(("n",), DType.I8))
    template = Template((N,), types, "flags", tuple(steps), above, (Stage(3),))
    with pytest.raises(Error, match=complaint):
        Program(replace(program_with().manifest, template=template), {}, {})


def whole(source, result, size):
    form = copying("small", source, result, grid=1, scalars=(size,), bytes_read=0, bytes_written=0)
    return Dispatch((result,), (LaunchVariant((), (form,)),))


def truncating():
    """y = x[:count]. The second stage needs a workspace, and the first one's copy of x."""
    steps = [("count", "read", 8), ("x", "kept", "n"), ("kept", "t", "m"), ("t", "y", "m")]
    types = dict.fromkeys(("count", "read"), TypeForm((), DType.I64))
    for size, names in ("n", ["x", "kept"]), ("m", ["t", "y"]):
        types |= dict.fromkeys(names, TypeForm((size,), DType.I8))
    stages = Stage(2, (ReadBack("read", "m", "the count", "cut"),)), Stage(2)
    dispatches = tuple(whole(*step) for step in steps)
    template = Template((Symbol("m", 0, 2, 500), N), types, "flags", dispatches, {"t": ()}, stages)
    roles = {"x": "input", "count": "input", "y": "output", "read": "carried", "kept": "carried"}
    return program_of(template, roles)


def truncated(program, size, count, **options):
    return program.run([data(size), np.int64(count)], **options)[0]


def test_a_read_back_sizes_what_follows_while_the_workspace_moves(gpu):
    program = truncating()
    for size, count in (9, 3), (400, 0), (400, 399), (9, 9), (900, 500):
        np.testing.assert_array_equal(
            truncated(program, size, count), data(size)[:count], strict=True
        )
    program.close()
    assert not gpu.allocations


def test_each_stage_is_one_graph_and_only_the_read_back_waits(gpu):
    program, x, count = truncating(), FakeTensor(gpu, data(50)), FakeTensor(gpu, np.array(7))
    y = FakeTensor(gpu, data(7))
    for _ in range(2):
        program.run([x, count], stream=5, outputs=[y])
    gpu.calls.clear()
    program.run([x, count], stream=5, outputs=[y])
    assert (gpu.calls["launch_graph"], gpu.calls["launch"], gpu.calls["download"]) == (2, 0, 1)
    assert gpu.calls["synchronize"] == gpu.calls["host_wait"] == gpu.calls["allocate"] == 0
    [result] = program.run([x, FakeTensor(gpu, np.array(20))], stream=6)
    assert gpu.calls["launch_graph"] == 2 and result.shape == (20,)
    np.testing.assert_array_equal(consume(gpu, result), data(50)[:20])


def test_a_stage_is_planned_again_only_for_its_own_symbols():
    stage = truncating().planner.stage
    assert stage(0, {"n": 9, "m": 1}) is stage(0, {"n": 9, "m": 2})
    assert stage(1, {"n": 9, "m": 1}) is not stage(1, {"n": 9, "m": 2})


@pytest.mark.parametrize("count", [501, -1, 2**62])
def test_a_count_out_of_range_launches_nothing_more(gpu, count):
    program = truncating()
    with pytest.raises(Error, match=f"cut: .*the count is {count}, but symbol 'm' must be from 0"):
        truncated(program, 600, count)
    assert gpu.calls["launch"] == 2
    assert truncated(program, 600, 5).shape == (5,)


def test_a_run_that_reads_back_cannot_be_captured(gpu):
    program, tensors = truncating(), [FakeTensor(gpu, x) for x in (data(9), np.array(9), data(9))]
    program.run(tensors[:2], outputs=tensors[2:])
    gpu.captures[5] = []
    with pytest.raises(Error, match="cannot be captured if its shapes depend on its data"):
        program.run(tensors[:2], stream=5, outputs=tensors[2:])
    assert gpu.captures.pop(5) == []


def test_timing_follows_the_data(gpu):
    for count, launches in ((0, 2), (30, 4)):
        timings = timing.measure(truncating(), [data(40), np.int64(count)], samples=1)
        assert timings.launch_seconds == pytest.approx((1e-6,) * launches)
        assert timings.total_seconds == pytest.approx(1e-6 * launches)
        assert timings.manifest.buffers["y"].type.shape == (count,)


def test_an_input_on_the_gpu_is_broadcast_unless_the_run_is_captured(gpu):
    template = template_with()
    template = replace(template, types={**template.types, "z": template.types["x"]})
    manifest = program_with().manifest
    buffers = {**manifest.buffers, "z": replace(manifest.buffers["x"], name="z")}
    either = Broadcasting(((("x", 0),),), ())
    changes = {"buffers": buffers, "template": template, "broadcasting": either}
    program = Program(replace(manifest, **changes), {}, {})
    inputs = {"x": FakeTensor(gpu, data(1)), "z": data(9)}
    [y] = program.run(inputs)
    np.testing.assert_array_equal(consume(gpu, y), data(1).repeat(9))
    gpu.captures[7] = []
    with pytest.raises(Error, match="'x' must have its full shape in a run that is being captured"):
        program.run(inputs, stream=7)
    gpu.captures.clear()
