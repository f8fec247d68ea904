"""Tuning a Program with symbols: which variants, at which shapes, and who gets their entries."""

import itertools
import json
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support.fake_driver import FakeDriver
from support.scripted_gpu import SIDE
from support.symbolic import pinned, symbol, symbolic_graph

import rocfuse
from rocfuse import mlir
from rocfuse.checking.check import check, first_failure
from rocfuse.checking.inputs import random_inputs
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.graphs import single
from rocfuse.dialects import dispatch, perf_config
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.codegen import pool
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.fuse import Fuse
from rocfuse.runtime.format.template import TypeForm
from rocfuse.storage.database import Database
from rocfuse.storage.records import Key, Trial
from rocfuse.storage.scopes import Place, Scope
from rocfuse.support.version import generator_version
from rocfuse.targets.products import typical_gpu
from rocfuse.tuning import build, candidates, examiner, source
from rocfuse.tuning.bench import GpuBench
from rocfuse.tuning.bundle import Bundle
from rocfuse.tuning.exam import cases_for
from rocfuse.tuning.search_order import ordered
from rocfuse.tuning.shapes import Shapes
from rocfuse.tuning.subjects import shapes_of, subjects_of
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.symbolic import of


def product_of(typical=64, most=160, depth=SIDE):
    rows = symbol("rows", typical, 1, most)
    return symbolic_graph(
        single("hip.matmul"), f"rows, {depth}: f16", f"{depth}, {SIDE}: f16", rows=rows
    )


def softmax_of(most_rows, most_length):
    extents = {"b": symbol("b", 4, 0, most_rows), "n": symbol("n", 128, 0, most_length)}
    return symbolic_graph(single("hip.miopen.softmax"), "b, n: f32", **extents)


def origins(module):
    """By kernel, without generating any code."""
    Fuse("gfx942").run(module)
    notes = AssignPerfConfig("gfx942").run_and_explain(module).notes
    return {name: note["config_origin"] for name, note in notes.items()}


def tune_typical_variant(module, **options):
    """However many others the kernel has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rocfuse.tuning.subjects.subjects_of", lambda x: subjects_of(x)[:1])
        [tuned] = rocfuse.tune(module, "gfx942", **options)["kernels"].values()
    return tuned


def space_of(module, count, *guard):
    """Of its kernel, taken as the only variant."""
    Fuse("gfx942").run(module)
    [function] = dispatch.kernels_in(module.operation)
    with module.context, function.location:
        graph, symbols = KernelGraph.of(function), symbols_of(function)
        shapes = shapes_of(function, graph, str(Scope(symbols, True, (Place(guard, ()),))))
        timed, unsplit = shapes.timed(), perf_config.GemmConfig(16, 32, 64)
        card = typical_gpu("gfx942")
        found = ordered(graph, unsplit, card, False, timed, shapes.extremes(timed))
        return [config for config, _ in islice(found, count)]


def with_launch(manifest, **changes):
    """A candidate's manifest, with other expressions for its launch."""
    [only] = manifest.template.dispatches
    [variant] = only.variants
    variant = replace(variant, launches=(replace(variant.launches[0], **changes),))
    dispatches = (replace(only, variants=(variant,)),)
    return replace(manifest, template=replace(manifest.template, dispatches=dispatches))


def launches(program, **values):
    return program.planner.at(values).manifest.launches


def is_right(program, **values):
    return first_failure(check(program, random_inputs(program.planner.at(values).inputs))) is None


@pytest.fixture(scope="module")
def open_bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "open.zip"
    tune_typical_variant(product_of(), prepare=path)
    return path


@pytest.fixture(scope="module")
def unbounded():
    """Its variants go by size, by alignment and by index width."""
    program = rocfuse.compile(softmax_of(LARGEST, LARGEST), "gfx942")
    return program, subjects_of(program.manifest)


@pytest.fixture
def open_script(script, monkeypatch):
    command = sys.executable, str(Path(__file__).with_name("open_rows_gpu.py"))
    monkeypatch.setattr(examiner, "WORKER", command)
    return script


@pytest.mark.slow
def test_each_variant_that_runs_pick_is_timed_where_they_pick_it(unbounded):
    program, subjects = unbounded
    for subject in subjects:
        assert launches(program, **subject.timed.values)[0].kernel == subject.name
        assert sum(x.bytes for x in subject.timed.listing.arguments) <= 64 * 2**20
    sizes = itertools.product((1, 4, 30, 1000), (1, 8, 127, 128, 1000, 1001, 40000, 40001))
    picked = {launches(program, b=b, n=n)[0].kernel for b, n in sizes}
    assert picked <= {subject.name for subject in subjects}
    assert (subjects[0].timed.values, subjects[0].launches) == ({"b": 4, "n": 128}, 1)
    assert {"b": 4, "n": 127} in [subject.timed.values for subject in subjects], "its ragged twin"


def test_the_last_resort_is_not_tuned_and_takes_no_other_variants_entry(unbounded):
    program, subjects = unbounded
    last_resort = launches(program, b=2**20, n=2**12)[0].kernel
    assert program.manifest.kernels[last_resort].index_bits == 64
    with Database(writable=True) as database:
        for x in subjects:
            key = Key(x.kernel.digest, "gfx942", 304, 64, generator_version())
            database.record(x.kernel, Trial(key, "card", x.default, "passed", 1e-6), x.default)
    found = origins(softmax_of(LARGEST, LARGEST))
    assert found.pop(last_resort) == "default"
    assert {found[subject.name] for subject in subjects} == {"measured"}


@pytest.mark.slow
def test_quick_tries_fewer_for_shapes_that_are_not_typical(unbounded):
    typical, other, *_ = unbounded[1]
    subjects = typical, other, replace(other, is_large=True)
    assert [candidates.quota("quick", subject) for subject in subjects] == [8, 4, 0]
    assert [candidates.quota("full", subject) for subject in subjects] == [32] * 3


def shapes_in(guard, *earlier, row_bytes=4, own=None):
    whole = Symbol("b", 0, 1, LARGEST), Symbol("n", 0, 128, LARGEST)
    symbols = own or [replace(x, least=1) for x in whole]
    result = TensorType((*map(of, symbols), row_bytes), DType.I8)
    return Shapes(Scope(whole, True, (Place(guard, earlier),)), symbols, [result], [])


def test_shapes_are_found_inside_any_guard():
    aligned = "-n + 8*div(n, 8)"
    assert shapes_in((aligned, "100 - b*n")).timed() in ({"b": 1, "n": 88}, {"b": 1, "n": 96})
    assert shapes_in((), (aligned,)).timed() == {"b": 1, "n": 127}
    assert shapes_in(("b - 3", "3 - b"), ("2 - b",)).timed() == {"b": 3, "n": 128}
    found = shapes_in((aligned,), ("5000 - b*n",)).timed()
    assert 5000 < found["b"] * found["n"] < 7000 and found["n"] % 8 == 0
    assert not shapes_in((), ("512 - n",), ("n - 513",)).is_picked()

    bounded = shapes_in((aligned, "200 - b*n"))
    checked = bounded.checked(bounded.timed())
    assert len(checked) == 3 and all(x["n"] % 8 == 0 < x["b"] * x["n"] <= 200 for x in checked)
    assert {"b": 16, "n": 8} in bounded.extremes(bounded.timed())


def test_tensors_stay_small_unless_the_typical_ones_are_large():
    scaled_up = [Symbol("b", 1, 7, LARGEST), Symbol("n", 1, 888, LARGEST)]
    roomy = shapes_in((), ("1000 - b*n",), row_bytes=2**15, own=scaled_up)
    assert 1000 < roomy.timed()["b"] * roomy.timed()["n"] <= 2048
    large = shapes_in((), ("3000 - b*n",), row_bytes=2**15, own=scaled_up)
    assert large.is_large(large.timed()) and not roomy.is_large(roomy.timed())
    huge = shapes_in((), ("40000 - b*n",), row_bytes=2**15, own=scaled_up)
    assert huge.is_picked() and huge.timed() is None
    asked_for = shapes_in((), row_bytes=2**21)
    assert asked_for.timed() == {"b": 1, "n": 128} and not asked_for.is_large(asked_for.timed())


@pytest.mark.large
def test_stream_k_is_tried_only_for_fixed_extents():
    open_rows = product_of(64, 65, depth=8192)
    assert any(config.stream_k for config in space_of(pinned(open_rows, {"rows": 64}), 24))
    assert not any(config.stream_k for config in space_of(open_rows, 24))


@pytest.mark.slow
def test_a_split_is_tried_only_where_its_workspace_stays_in_proportion():
    def splits(most):
        rows = symbol("rows", 16, 1, most)
        operands = "rows, 2048: f16", "2048, 512: f16"
        module = symbolic_graph(single("hip.matmul"), *operands, rows=rows)
        return [config.split_k for config in space_of(module, 8)]

    assert max(splits(most=32)) > 1
    assert splits(most=2**18) == [1] * 8


def test_a_split_is_held_to_many_results_with_a_short_sum_too():
    extents = {"m": symbol("m", 16, 1, 4096), "n": symbol("n", 16, 1, 4096)}
    extents["k"] = symbol("k", 4096, 1, 2**20)
    module = symbolic_graph(single("hip.matmul"), "m, k: f16", "k, n: f16", **extents)
    assert {config.split_k for config in space_of(module, 8, f"{2**26} - k*m*n")} == {1}


@pytest.mark.slow
def test_a_candidate_that_is_wrong_only_at_another_shape_loses(open_bundle, open_script, tmp_path):
    faults = "skips the last tile", "stores the whole tile", "adds what lies past its input"
    open_script(100, *faults, "dies on one row", 80, 90, 95)
    [tuned] = rocfuse.tune(open_bundle)["kernels"].values()
    with Database() as database:
        trials = {trial.config: trial for trial in database.trials()}
    subject, built = Bundle(open_bundle).read(0)
    _, *planted, best, _, _ = (trials[candidate.config] for candidate in built)
    tried = [sample.values["rows"] for sample in subject.samples]
    ragged = next(rows for rows in tried if rows > 16 and rows % 16)
    assert [(trial.status, trial.detail.partition(":")[0]) for trial in planted] == [
        ("wrong", f"at rows = {ragged}"),
        *[("wrong", "at rows = 1")] * 2,
        ("crashed", "at rows = 1"),
    ]
    assert "is nan" in planted[0].detail and "outside its results" in planted[1].detail
    assert (tuned["perf_config"], tuned["timed_at"]) == (best.config, {"rows": 64})
    assert tuned["seconds"] == pytest.approx(80e-6)

    program = rocfuse.compile(product_of(), "gfx942")
    assert program.manifest.kernels[subject.name].perf_config == best.config
    seen = list(map(json.loads, (tmp_path / "script.log").read_text().splitlines()))
    for rows in (ragged, 64):
        [launch] = launches(program, rows=rows)
        if launch.kernel == subject.name:
            assert [rows, launch.grid[0], list(launch.args[3:])] in seen, "as the Program runs it"
    assert is_right(program, rows=63)


@pytest.mark.slow
def test_entries_reach_only_the_same_symbols(open_bundle, open_script, command):
    def interrupt(activity, done, total):
        if activity == "Candidate 3/8":
            raise KeyboardInterrupt

    open_script(100, 50, *[100] * 6)
    with pytest.raises(KeyboardInterrupt):
        rocfuse.tune(open_bundle, database="results.db", progress=interrupt)
    status, printed, _ = command("tune", open_bundle, "--database", "results.db")
    assert status == 0 and "Tried 6 new" in printed and "100.00 µs untuned, 50.00" in printed
    assert set(origins(product_of()).values()) == {"default"}
    assert "1 entry added" in command("db", "merge", "results.db")[1]
    assert origins(product_of())[Bundle(open_bundle).read(0)[0].name] == "measured"
    for other in (pinned(product_of(), {"rows": 64}), product_of(typical=72), product_of(most=161)):
        assert set(origins(other).values()) == {"default"}

    assert "64x64x64 f16 at rows = 64" in command("db", "list")[1]
    assert command("db", "check")[0] == 0
    with Database(writable=True) as database:
        [kernel], [entry] = database.kernels().values(), database.entries()
        moved = replace(kernel, digest="moved", scope=kernel.scope.replace("160", "161"))
        database.offer(moved, replace(entry, key=replace(entry.key, kernel="moved")))
        streamed = replace(entry, config=str(perf_config.GemmConfig(stream_k=1, workgroups=4)))
        database.offer(kernel, replace(streamed, key=replace(entry.key, compute_units=1)))
    printed = command("db", "clean")[1]
    assert "does not have the key" in printed and "needs fixed extents" in printed
    with Database() as database:
        assert database.entries() == [entry]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"values": {"rows": 1}', b'"values": {"rows": 2}', "other tensors"),
        (b'"values": {"rows": 1}', b'"values": {}', "damaged"),
        (b'"grid": "', b'"grid": "open(rows) + ', "no function open"),
        (b'"grid": "', b'"grid": "-100 + ', "has the grid"),
    ],
)
def test_a_bundle_with_damaged_expressions_is_refused(open_bundle, tmp_path, old, new, message):
    with zipfile.ZipFile(open_bundle) as good, zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, good.read(name).replace(old, new))
    with pytest.raises(rocfuse.Error, match=message):
        Bundle(tmp_path / "bad.zip").read(0)


def test_a_config_whose_32_bit_guard_leaves_out_a_sample_is_refused(tmp_path, monkeypatch):
    program, run_jobs = rocfuse.compile(product_of(), "gfx942"), pool.run_jobs

    def narrower(jobs):
        [compiled] = run_jobs(jobs)
        return [replace(compiled, facts=replace(compiled.facts, guard=(63 - symbol("rows"),)))]

    monkeypatch.setattr(pool, "run_jobs", narrower)
    monkeypatch.setitem(candidates.SPACES, "quick", 2)
    tune_typical_variant(program, prepare=tmp_path / "b")
    [_, other] = Bundle(tmp_path / "b").read(0)[1]
    assert other.status == "refused" and "cannot count in 32 bits at rows = " in other.detail


@pytest.mark.parametrize(
    ("argument", "offset", "message"),
    [(3, -1, "outside its results or its scratch"), (4, 0, "leaves a flag set")],
    ids=["partial sums", "flags"],
)
def test_scratch_has_margins_too(open_bundle, argument, offset, message):
    class Stray(FakeDriver):
        def execute(self, kernels, stream):
            [(_, addresses)] = kernels
            self.access(stream, writes=[(addresses[argument] + offset, 1)])[0][:] = 1

    subject, (default, *_) = Bundle(open_bundle).read(0)
    [manifest] = default.manifests
    types = {**manifest.template.types, "sums": TypeForm(("64*rows",), DType.F32)}
    manifest = with_launch(manifest, partials=("sums",), flags="rows")
    manifest = replace(
        manifest, template=replace(manifest.template, types=types, above={"sums": ()})
    )
    with (driver := Stray()).current():
        bench = GpuBench(driver, cases_for(subject))
        bench.load(manifest)
        bench.stage(0)
        bench.launch()
        assert message in bench.judge().detail


@pytest.mark.large
def test_a_modelled_favourite_that_is_wrong_at_a_ragged_shape_loses(monkeypatch):
    poor, manifest_of, built = perf_config.GemmConfig(128, 128, 16, waves=2), build._manifest, []
    monkeypatch.setattr("rocfuse.lowering.families.gemm.routing.gemm_config", lambda *_, **__: poor)

    def planted(order, *others):
        """The favourite gets a grid that rounds down, which is right only for whole tiles."""
        built.append(order.config)
        manifest = manifest_of(order, *others)
        grid = f"max(1, {manifest.launches[0].grid[0]}*div(rows, 64))"
        return with_launch(manifest, grid=grid) if len(built) == 2 else manifest

    monkeypatch.setattr(build, "_manifest", planted)
    monkeypatch.setitem(candidates.SPACES, "quick", 3)
    with ThreadPoolExecutor(1) as in_order:
        tuned = tune_typical_variant(product_of(depth=256), device="sim", executor=in_order)
    assert (tuned["tried"], tuned["perf_config"]) == ({"wrong": 1, "passed": 1}, built[2])
    assert "modelled" in origins(product_of(depth=256)).values()


def with_cache(b, q, past, new):
    keys = b.concat([past, new], 2)
    return b.op("rocfuse.attention", q, keys, keys, scale=0.2)


def all_but_the_first(b, x):
    return b.op("hip.exp", b.slice(x, 0, 1, mlir.type_of(x).shape[0]))


KINDS = {
    "split product": (single("hip.matmul"), "b, 4, 2048: f16", "2048, 32: f16"),
    "open depth": (single("hip.matmul"), "24, n: f16", "n, 40: f16"),
    "matrix-vector": (single("hip.matmul"), "1, n: f16", "n, 40: f16"),
    "attention": (single("rocfuse.attention", scale=0.2), *["b, 1, n, 32: f16"] * 3),
    "cache": (with_cache, "1, 2, b, 32: f16", "1, 2, n, 32: f16", "1, 2, b, 32: f16"),
    "reduction": (single("hip.miopen.softmax"), "b, n: f32"),
    "transpose": (lambda b, x: b.transpose(x, (1, 0)), "n, 72: f16"),
    "slice": (all_but_the_first, "n + 1, 24: f32"),
}


@pytest.mark.large
@pytest.mark.parametrize(("kind", "arch"), list(zip(KINDS, itertools.cycle(["gfx942", "gfx1201"]))))
def test_candidates_of_each_kind_are_right_at_every_sample(kind, arch, monkeypatch):
    monkeypatch.setattr(build, "modelled_gains", lambda configs: configs)
    monkeypatch.setitem(candidates.SPACES, "full", 4)
    module = symbolic_graph(*KINDS[kind], b=symbol("b", 2, 0, 6), n=symbol("n", 64, 0, 300))
    subjects = subjects_of(rocfuse.compile(module, arch).manifest)
    with ThreadPoolExecutor(1) as threads, closing(examiner.Examiner("sim", arch)) as simulator:
        builder = build.Builder(typical_gpu(arch), "full", threads, is_modelled=True)
        for subject in subjects:
            cases = cases_for(subject)
            for case in cases:
                with source.parsed(subject.kernel.source) as function:
                    substitute_in(function, case.values)
                    for ours, theirs in zip(case.expected, expect(function, case.inputs)):
                        assert np.array_equal(ours.value, theirs.value, equal_nan=True)
            built = [future.result() for future in builder.start(subject, ()).pending]
            outcomes = [simulator.attempt(cases, x) for x in built if x.status != "spills"]
            assert len(outcomes) > 1 or not subject.launches
            assert [x for x in outcomes if x.status != "passed"] == []
