"""Tuning outlives an upgrade. The samples were written by the release that names their folder."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import astuple, replace

import pytest
from support.fake_driver import FakeDriver
from support.stored_models import RELEASE, SAMPLES
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.checking.selftest.graphs import graph, main_graph, single
from rocfuse.dialects import perf_config
from rocfuse.lowering.codegen import pool
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.fuse import Fuse
from rocfuse.storage.database import Database, default_path
from rocfuse.storage.records import Key, Trial
from rocfuse.support.version import generator_version
from rocfuse.tuning import candidates
from rocfuse.tuning.bundle import Bundle
from rocfuse.tuning.subjects import subjects_of
from rocfuse.types.extents.symbolic import of

pytestmark = pytest.mark.sweep

TUNED = json.loads((RELEASE / "tuned.json").read_text())
RARE = "contract:v1:mPerBlock=64,nPerBlock=16,workgroups=3"
"""No space has it, as the quick one lacks most winners of a wider search."""
SQUARES = ["64x64xf16"] * 2
matmul = single("hip.matmul")


def negated_matmul(b, x, y):
    return b.op("hip.neg", matmul(b, x, y))


@pytest.fixture
def released_database():
    default_path().parent.mkdir(parents=True)
    return shutil.copy(RELEASE / "tuning.db", default_path())


def choices(program):
    return {(x["perf_config"], x["config_origin"]) for x in program.report()["kernels"].values()}


def measured(program):
    return {perf_config.parse(x) for x, origin in choices(program) if origin == "measured"}


def plant_old_winner(model, config, generator="earlier"):
    [subject] = subjects_of(rocfuse.compile(model, "gfx942", cache=False).manifest)
    key = Key(subject.kernel.digest, "gfx942", FakeDriver().compute_units, 64, generator)
    with Database(writable=True) as database:
        database.record(subject.kernel, Trial(key, FakeDriver().name, config, "passed", 5e-5), "")
    return subject.default


def test_a_released_database_opens_whole(released_database, tmp_path):
    with closing(sqlite3.connect(released_database)) as connection:
        kernels, trials, entries = (
            set(connection.execute(f"SELECT * FROM {table}"))
            for table in ("kernels", "trials", "entries")
        )
    with Database() as old, Database(tmp_path / "new.db", writable=True) as new:
        assert new.merge(old) == len(entries) > 0
        for database in (old, new):
            assert set(map(astuple, database.kernels().values())) == kernels
            assert {(*astuple(x.key), *astuple(x)[1:]) for x in database.trials()} == trials
            assert {(*astuple(x.key), *astuple(x)[1:]) for x in database.entries()} == entries


def test_a_released_bundle_is_measured(script):
    _, built = Bundle(RELEASE / "candidates.zip").read(0)
    script(100, 90, 50, 90, 90, 90, 90, 90)
    [kernel] = rocfuse.tune(RELEASE / "candidates.zip")["kernels"].values()
    assert kernel["tried"] == {"passed": 8} and kernel["perf_config"] == built[2].config
    program = rocfuse.compile(graph(matmul, *SQUARES), "gfx942")
    assert measured(program) == {perf_config.parse(built[2].config)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TUNED)
def test_a_released_database_tunes_todays_compiles(released_database, name):
    program = SAMPLES[name].compile()
    assert measured(program) == set(map(perf_config.parse, TUNED[name]))
    inputs = dict(zip(program.inputs, SAMPLES[name].inputs()[-1]))
    assert first_failure(check(program, inputs)) is None


def test_cleaning_keeps_a_released_database(released_database, command):
    status, printed, _ = command("db", "clean")
    assert status == 0 and ", 0 stale" in printed
    assert "no: " not in command("db", "list")[1]


def test_a_released_program_can_be_tuned(tmp_path):
    report = rocfuse.tune(RELEASE / "dynamic.rocfuse", prepare=tmp_path / "b", budget=1e-9)
    assert len(report["kernels"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("cut", [8, 40])
def test_a_winner_goes_to_the_variant_that_now_runs_its_shapes(released_database, monkeypatch, cut):
    """The release had one variant for 1 to 48 rows, and timed it at 32."""

    def two_variants(graph, target, has_config):
        [rows] = {symbol for tensor in graph.result_types for symbol in tensor.symbols}
        few = replace(rows, typical=min(cut, rows.typical), most=cut)
        return [
            (KernelVariant((cut - of(rows),), {"rows": of(few)}), True),
            (KernelVariant((), {}), False),
        ]

    monkeypatch.setattr("rocfuse.passes.infra.variants.variants_of", two_variants)
    program = SAMPLES["dynamic"].compile()
    kernels = program.report()["kernels"]
    for rows in (1, 32, 48):
        launches = program.planner.at({"rows": rows}).manifest.launches
        origin = "measured" if (rows <= cut) == (cut >= 32) else "default"
        assert {kernels[x.kernel]["config_origin"] for x in launches} == {origin}
    assert measured(program) == set(map(perf_config.parse, TUNED["dynamic"]))
    other_range = rocfuse.compile(SAMPLES["dynamic"].model(), symbols={"rows": (1, 32, 64)})
    assert not measured(other_range) and not measured(SAMPLES["dynamic"].compile(numerics="fast"))


def test_a_winner_is_generated_once(product, cache_folder, monkeypatch):
    plant_old_winner(product, RARE)
    run_jobs, generated = pool.run_jobs, []
    monkeypatch.setattr(
        pool, "run_jobs", lambda x, *rest: generated.extend(x) or run_jobs(x, *rest)
    )
    assert choices(rocfuse.compile(product, "gfx942")) == {(RARE, "measured")}
    assert len(generated) == 1


@pytest.mark.parametrize("is_inherited", [False, True])
def test_a_winner_that_now_spills_is_not_used(product, monkeypatch, is_inherited):
    """That it fits the kernel that it was tuned for today says nothing of an heir."""
    if is_inherited:
        tuned, product = graph(matmul, *SQUARES), graph(negated_matmul, *SQUARES)
        [(default, _)] = choices(rocfuse.compile(product, "gfx942", cache=False))
        for generator in ("earlier", generator_version()):
            plant_old_winner(tuned, RARE, generator)
    else:
        default = plant_old_winner(product, RARE)
    run_jobs = pool.run_jobs

    def spilling(jobs, keep):
        for number, (job, code) in enumerate(zip(jobs, run_jobs(jobs))):
            resources = replace(code.resources, scratch_bytes=16 * (RARE in job.source))
            keep(number, replace(code, resources=resources))

    monkeypatch.setattr(pool, "run_jobs", spilling)
    with pytest.warns(UserWarning, match="spills to 16 bytes"):
        assert choices(rocfuse.compile(product, "gfx942")) == {(default, "default")}


def test_a_winner_with_symbols_stays_with_its_anchor():
    rows = symbol("rows", typical=8, least=1, most=8)
    tuned, heir = (
        symbolic_graph(body, "rows, 64: f16", "64, 64: f16", rows=rows)
        for body in (matmul, negated_matmul)
    )
    plant_old_winner(tuned, RARE)
    program = rocfuse.compile(heir, "gfx942")
    assert choices(program) == {(RARE, "measured")}
    assert first_failure(check(program)) is None


def test_a_kernel_with_symbols_and_no_dispatch_inherits_nothing():
    [subject] = subjects_of(rocfuse.compile(graph(matmul, *SQUARES), "gfx942").manifest)
    key = Key(subject.kernel.digest, "gfx942", FakeDriver().compute_units, 64, "earlier")
    with Database(writable=True) as database:
        trial = Trial(key, FakeDriver().name, RARE, "passed", 5e-5)
        database.record(replace(subject.kernel, plain_abi=True), trial, "")
    module = symbolic_graph(matmul, *["n, 64, 64: f16"] * 2, n=symbol("n", least=1, most=32))
    Fuse("gfx942").run(module)
    main_graph(module).erase()
    [note] = AssignPerfConfig().run_and_explain(module).notes.values()
    assert note["config_origin"] == "default"


@pytest.mark.slow
@pytest.mark.parametrize("in_bundle", [False, True])
@pytest.mark.parametrize(("microseconds", "stays"), [(80, True), (120, False)])
def test_tune_measures_a_winner_again(
    product, script, monkeypatch, tmp_path, in_bundle, microseconds, stays
):
    monkeypatch.setitem(candidates.SPACES, "quick", 2)
    default, source = plant_old_winner(product, RARE), rocfuse.compile(product, "gfx942")
    if in_bundle:
        rocfuse.tune(product, "gfx942", prepare=(source := tmp_path / "bundle"))
    script(100, microseconds, 110)
    [kernel] = rocfuse.tune(source)["kernels"].values()
    assert (kernel["tried"], kernel["perf_config"]) == ({"passed": 3}, RARE if stays else default)
    assert kernel["seconds"] == pytest.approx(min(microseconds, 100) * 1e-6)
    assert choices(rocfuse.compile(product, "gfx942")) == {(kernel["perf_config"], "measured")}
    assert [x["tried"] for x in rocfuse.tune(source)["kernels"].values()] == [{}]


@pytest.mark.slow
def test_tune_replaces_a_winner_that_is_no_longer_legal(product, script, monkeypatch, recwarn):
    monkeypatch.setitem(candidates.SPACES, "quick", 2)
    default = plant_old_winner(product, "gemm:mPerBlock=20")
    script(100, 110)
    [kernel] = rocfuse.tune(product, "gfx942")["kernels"].values()
    assert (kernel["tried"], kernel["perf_config"]) == ({"passed": 2, "refused": 1}, default)
    assert "multiple of 16x16" in str(recwarn.pop().message)
    assert choices(rocfuse.compile(product, "gfx942")) == {(default, "measured")}
    assert not recwarn.list
