"""`fusion="persistent"` on the simulator: the same bits, no races, and no hang."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support import control_flow, persistent, random_graphs, recurrences, symbolic_graphs
from support.persistent import encoder, is_one_launch, tokens
from support.random_graphs import FIRST_ORDERED_SEED
from support.stateful import CACHES, F32, WORDS, decoder, model, normal, op

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.checking.simulator import stretch
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.program import SimulatedProgram
from rocfuse.passes import even_workgroups, fuse
from rocfuse.runtime.format.manifest import Footprint
from rocfuse.runtime.format.tasks import NO_COUNTER, Field
from rocfuse.runtime.persistent.stretches import stretches_of
from rocfuse.runtime.persistent.table import Table, table_of

ROWS = 48


@pytest.fixture(scope="module")
def layers():
    return rocfuse.compile(encoder(2, ROWS, attends=False), "gfx942", "persistent")


def simulated(program, manifest=None, **how):
    weights = {name: program.weight(name) for name in program.manifest.types("weight")}
    outputs = SimulatedProgram(manifest or program.manifest).run(tokens(ROWS) | weights, **how)
    return [x.tobytes() for x in outputs.values()]


def with_phases(program, change):
    own = program.manifest.persistent
    phases = {name: change(phase) for name, phase in own.phases.items()}
    return replace(program.manifest, persistent=replace(own, phases=phases))


def touching_nothing(phase):
    own = (Footprint(x.argument, x.starts, x.starts) for x in phase.footprints)
    return replace(phase, footprints=tuple(own))


def table_for(program):
    manifest = program.manifest
    return table_of(program.planner.typical, range(len(manifest.launches)), manifest.persistent)


@pytest.mark.large
@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1151", "sm_90"])
def test_one_launch_gives_the_bits_of_many(arch):
    one, many = (rocfuse.compile(encoder(1, ROWS), arch, x) for x in ("persistent", "graph"))
    assert is_one_launch(one.manifest)
    assert simulated(one) == simulated(many)


def test_any_number_of_workgroups_may_be_resident(layers):
    apart = simulated(layers, replace(layers.manifest, persistent=None))
    for resident, order in [(1, "forward"), (3, 1), (64, 2)]:
        assert simulated(layers, resident=resident, order=order) == apart


def test_equal_layers_share_code(layers):
    manifest = layers.manifest
    assert (len(manifest.launches), len(manifest.persistent.phases)) == (6, 3)
    assert manifest.kernels["persistent"].resources.scratch_bytes == 0


def test_a_tile_waits_only_for_its_own_rows(layers):
    table = table_for(layers)
    norm, product = (table.fields[table.phases == n] for n in (0, 1))
    assert (norm[:, Field.GROUP_COUNTER] != NO_COUNTER).all()
    counts = table.waits[product[:, Field.FIRST_WAIT]] >> 32
    assert (product[:, Field.WAIT_COUNT] == 1).all() and (counts < len(norm)).all()


def test_weights_are_loaded_before_the_wait(layers):
    phases, launches = layers.manifest.persistent.phases, layers.manifest.launches
    roles = {name: buffer.role for name, buffer in layers.manifest.buffers.items()}
    for launch in launches:
        settled = [launch.args[n] for n in phases[launch.kernel].settled]
        assert settled == [x for x in launch.args if roles[x] == "weight"]
    # Each phase, and the task that clears the counters, has its wait in a loop.
    before_waits = layers.manifest.kernels["persistent"].target_ir.split('"scf.while"')[:-2]
    starts = [x.rpartition('"llvm.atomicrmw"')[2] for x in before_waits if "atomicrmw" in x]
    assert len(starts) == len(phases) and all("xf16>" in x or "xf32>" in x for x in starts)


def test_a_dependency_that_is_missed_is_a_fault(layers):
    def shifted(phase):
        own = (Footprint(x.argument, x.starts[::-1], x.ends[::-1]) for x in phase.footprints[:1])
        return replace(phase, footprints=(*own, *phase.footprints[1:]))

    with pytest.raises(SimulationFault, match=r"phase 1, of kernel .*(race|unwritten)"):
        simulated(layers, with_phases(layers, shifted), resident=64)


def test_a_race_is_found_between_tasks_that_are_far_apart(monkeypatch):
    """Each thread reads what the same thread wrote, 64 tasks earlier."""
    monkeypatch.setattr(fuse, "PLANNERS", {"graph": fuse.PLANNERS["none"]})
    x, nodes = normal(0, 2**14), [op("Abs", "x", "a"), op("Sqrt", "a", "y")]
    program = rocfuse.compile(model(nodes, {"x": (F32, x.shape)}, "y", {}), "gfx942", "persistent")
    assert [launch.grid[0] for launch in program.manifest.launches] == [64, 64]
    with pytest.raises(SimulationFault, match=r"phase 1, of kernel .*race: read"):
        SimulatedProgram(with_phases(program, touching_nothing)).run({"x": x}, resident=1)


def test_a_task_may_have_more_words_than_its_phase_has_threads(monkeypatch):
    monkeypatch.setattr(even_workgroups, "_THREADS", 32)
    inputs = {f"x{n}": normal(n, 8) for n in range(16)}
    nodes = [op("Sum", " ".join(inputs), "y"), op("Abs", "z", "w")]
    inputs["z"] = normal(16, 3, 5)
    source = model(nodes, {name: (F32, x.shape) for name, x in inputs.items()}, "y w", {})
    one, many = (rocfuse.compile(source, "gfx1151", x) for x in ("persistent", None))
    assert is_one_launch(one.manifest) and {x.block[0] for x in one.manifest.launches} == {32}
    np.testing.assert_equal(one.run(inputs, "sim"), many.run(inputs, "sim"))


def test_reusing_memory_that_is_still_read_is_a_fault(layers, monkeypatch):
    manifest = layers.manifest
    [read], [written] = (manifest.launches[n].outputs for n in (0, 2))
    places = {read: 2**16, written: 2**16 + 4096}
    moved = {name: replace(manifest.buffers[name], offset=at) for name, at in places.items()}
    manifest = replace(manifest, buffers={**manifest.buffers, **moved}, workspace_bytes=2**17)
    simulated(layers, manifest, resident=64)  # the table makes the whole phase wait

    def careless(plan, numbers, own):
        return table_of(replace(plan, offsets={}), numbers, own)

    monkeypatch.setattr(stretch, "table_of", careless)
    with pytest.raises(SimulationFault, match=r"phase [12], of kernel .*race: .*reuse"):
        simulated(layers, manifest, resident=64)


@pytest.mark.parametrize("missing", ["4", "5"], ids=["acquire", "release"])
def test_a_fence_that_does_not_span_the_gpu_is_a_fault(layers, missing):
    kernel = layers.manifest.kernels["persistent"]
    whole = f'"llvm.fence"() <{{ordering = {missing} : i64, syncscope = "agent"}}>'
    text = kernel.target_ir.replace(whole, whole.replace("agent", "workgroup"))
    kernels = {**layers.manifest.kernels, "persistent": replace(kernel, target_ir=text)}
    with pytest.raises(SimulationFault, match="fence has a scope narrower than the device"):
        simulated(layers, replace(layers.manifest, kernels=kernels))


def test_a_wait_for_a_later_task_is_reported_as_a_hang(layers, monkeypatch):
    def backwards(table, address_of, in_order=Table.tasks):
        return in_order(table, address_of)[::-1].copy()

    monkeypatch.setattr(Table, "tasks", backwards)
    with pytest.raises(SimulationFault, match="hangs: no workgroup can end it"):
        simulated(layers, resident=2)


def test_check_names_the_phase_that_is_wrong(layers):
    assert [x.passed for x in check(layers)] == [True] * 6
    kernel, contents = layers.manifest.kernels["persistent"], layers.contents()
    text = kernel.target_ir.replace('"arith.maximumf"', '"arith.minimumf"')
    kernels = {**layers.manifest.kernels, "persistent": replace(kernel, target_ir=text)}
    manifest = replace(layers.manifest, kernels=kernels)
    results = check(rocfuse.Program(manifest, contents.parameters, contents.literals))
    assert [x.passed for x in results] == [True, False, True] * 2
    assert first_failure(results).kernel == manifest.launches[1].kernel


def test_check_numbers_a_phase_that_faults(layers):
    contents = layers.contents()
    manifest = with_phases(layers, touching_nothing)
    first, wrong = check(rocfuse.Program(manifest, contents.parameters, contents.literals))
    assert first.passed and wrong.failure.startswith("phase 1, of kernel")


def test_a_launch_that_is_large_enough_stays_apart(layers):
    launches, own = layers.manifest.launches, layers.manifest.persistent
    launches = [*launches[:2], replace(launches[2], grid=(own.most_tiles + 1, 1, 1)), *launches[3:]]
    assert list(stretches_of(launches, own)) == [range(2), range(2, 3), range(3, 6)]


@pytest.mark.slow
def test_symbols():
    source, symbols = encoder(1, "rows", attends=False), {"rows": (0, 20, 70)}
    one, many = (
        rocfuse.compile(source, "gfx1151", x, symbols=symbols) for x in ("persistent", None)
    )
    for rows in (1, 35):
        assert is_one_launch(one.planner.at({"rows": rows}).manifest)
        [got], [want] = (x.run(tokens(rows), "sim") for x in (one, many))
        np.testing.assert_array_equal(got, want, strict=True)
    assert one.run(tokens(0), "sim")[0].shape == (1, 0, persistent.WIDTH)


@pytest.mark.slow
def test_state_and_bad_data():
    options = {"state": CACHES | {"new_total": "total"}, "symbols": persistent.DECODER_SYMBOLS}
    one, many = (rocfuse.compile(decoder(), "gfx942", x, **options) for x in ("persistent", None))
    assert is_one_launch(one.manifest)
    for past in range(2):
        mask = np.ones((1, past + 1), np.int64)
        with pytest.raises(rocfuse.Error, match="out of range"):
            one.run({"ids": np.array([[WORDS]]), "mask": mask}, "sim")
        inputs = {"ids": np.array([[past + 1]]), "mask": mask}
        np.testing.assert_array_equal(one.run(inputs, "sim"), many.run(inputs, "sim"))
    np.testing.assert_equal(one.state.read(), many.state.read())
    assert first_failure(check(one, {"ids": np.array([[1]]), "mask": np.ones((1, 3), int)})) is None


@pytest.mark.parametrize("shape", [(3, 2048), (2048, 40)], ids=["rows", "columns"])
def test_a_smaller_workgroup_sums_in_the_same_order(shape):
    axis = {"axis": [shape.index(2048)]}
    source = model([op("ReduceSum", "x axis", "y")], {"x": (F32, shape)}, "y", axis)
    one, many = (rocfuse.compile(source, "gfx1151", x) for x in ("persistent", None))
    assert max(x.block[0] for x in one.manifest.launches) <= 256
    np.testing.assert_array_equal(*(x.run([normal(0, *shape)], "sim") for x in (one, many)))


def test_packed_weights():
    one, many = (rocfuse.compile(persistent.packed(), "gfx1151", x) for x in ("persistent", None))
    assert is_one_launch(one.manifest)
    np.testing.assert_array_equal(one.run(tokens(1), "sim"), many.run(tokens(1), "sim"))


@pytest.mark.large
@pytest.mark.parametrize("seed", [*range(40), *range(FIRST_ORDERED_SEED, FIRST_ORDERED_SEED + 6)])
def test_random_graphs(seed):
    assert list(random_graphs.faults_of(seed, ("none", "persistent"))) == []


@pytest.mark.large
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_with_symbols(seed):
    assert list(symbolic_graphs.faults_of(seed, ("graph", "persistent"))) == []


@pytest.mark.large
@pytest.mark.parametrize("name", ["merged_decoder", "scan", "nested_loops", "read_back_inside"])
def test_each_stage_is_joined_by_itself(name):
    source, feeds = getattr(control_flow, name)()
    one, many = (rocfuse.compile(source, "gfx1201", x) for x in ("persistent", None))
    for inputs in feeds:
        np.testing.assert_equal(one.run(inputs, "sim"), many.run(inputs, "sim"))


@pytest.mark.large
def test_the_steps_of_a_recurrence_are_phases():
    source, inputs = recurrences.layer()
    compile = partial(rocfuse.compile, source, "gfx942", recurrence="per-step")
    one = compile("persistent")
    assert is_one_launch(one.manifest)
    np.testing.assert_equal(one.run(inputs, "sim"), compile().run(inputs, "sim"))


@pytest.mark.large
@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "sm_90"])
def test_a_convolution_waits_for_its_neighbours(arch):
    nodes = [
        op("Conv", "x w", "a", pads=[1] * 4),
        op("Conv", "a d", "b", pads=[2] * 4, group=32),
        op("Conv", "b w", "c", pads=[1] * 4),
        op("MaxPool", "c", "p", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        op("Conv", "p w", "y", pads=[1] * 4),
    ]
    weights = {"w": persistent.halves(0, 32, 32, 3, 3), "d": persistent.halves(1, 32, 1, 5, 5)}
    x = persistent.halves(2, 1, 32, 24, 24)
    source = model(nodes, {"x": (persistent.F16, x.shape)}, "y", weights)
    one, many = (rocfuse.compile(source, arch, fusion) for fusion in ("persistent", None))
    assert is_one_launch(one.manifest)
    assert (table_for(one).fields[:, Field.GROUP_COUNTER] != NO_COUNTER).any()
    np.testing.assert_array_equal(one.run([x], "sim"), many.run([x], "sim"))
