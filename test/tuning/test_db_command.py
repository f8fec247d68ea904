"""`rocfuse db`, and how a compile treats entries that have gone bad."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import rocfuse
from rocfuse.checking.selftest.graphs import graph, single
from rocfuse.lowering.codegen import pool
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.storage.database import Database, default_path
from rocfuse.storage.records import Key, Trial
from rocfuse.support.version import generator_version
from rocfuse.tuning.subjects import subjects_of

GOOD = "gemm:mPerBlock=16,nPerBlock=64"


@pytest.fixture(scope="module")
def kernel(product):
    [subject] = subjects_of(rocfuse.compile(product, "gfx942").manifest)
    return subject.kernel


def plant(kernel, config=GOOD, **key):
    key = replace(Key(kernel.digest, "gfx942", 304, 64, generator_version()), **key)
    with Database(writable=True) as database:
        database.record(kernel, Trial(key, "card", config, "passed", 1e-6), "default")


def entries(path=None):
    with Database(path) as database:
        return database.entries()


@pytest.mark.slow
def test_check_says_why_and_clean_removes_only_those(kernel, command, monkeypatch):
    run_jobs = pool.run_jobs

    def flawed(job):
        if "=48" in job.source:
            return rocfuse.Error("no")
        [compiled] = run_jobs([job])
        spilled = 16 * ("mPerBlock=64" in job.source)
        return replace(compiled, resources=replace(compiled.resources, scratch_bytes=spilled))

    monkeypatch.setattr(pool, "run_jobs", lambda jobs: list(map(flawed, jobs)))
    reasons = {
        "does not parse: bad perf_config": (kernel, "gemm:tile=3", {"compute_units": 1}),
        "multiple of 16x16": (kernel, "gemm:mPerBlock=20", {"compute_units": 2}),
        "does not compile: no": (kernel, "gemm:mPerBlock=48", {"compute_units": 3}),
        "does not fit: it spills": (kernel, "gemm:mPerBlock=64", {"generator": "old"}),
        "unknown architecture 'gfx1'": (kernel, GOOD, {"arch": "gfx1"}),
        "for waves of 32": (kernel, GOOD, {"wave_size": 32}),
        "does not have the key": (replace(kernel, digest="moved"), GOOD, {}),
        "(unreadable, gfx942) does not apply": (
            replace(kernel, digest="x", summary="unreadable", source="func.func @"),
            GOOD,
            {},
        ),
    }
    for planted, config, key in reasons.values():
        plant(planted, config, **key)
    plant(kernel)
    before = entries()
    status, listed, _ = command("db", "list")
    assert status == 0 and "no: superseded" in listed and "no: other card" in listed
    status, printed, _ = command("db", "check")
    assert status == 1 and "9 entries, 8 stale" in printed and entries() == before
    assert [printed.count(reason) for reason in reasons] == [1] * 8

    status, printed, _ = command("db", "clean")
    assert status == 0 and entries(printed.rpartition("Backup: ")[2].strip()) == before
    assert [(x.config, x.key.kernel) for x in entries()] == [(GOOD, kernel.digest)]
    with Database() as database:
        assert len(database.trials()) == len(database.kernels()) == 1
    assert command("db", "check")[0] == 0 and "Backup" not in command("db", "clean")[1]


def test_a_broken_toolchain_condemns_no_entry(kernel, command, monkeypatch):
    plant(kernel)
    monkeypatch.setattr(pool, "run_jobs", lambda jobs: [rocfuse.Error("no linker")] * len(jobs))
    status, _, message = command("db", "clean")
    assert status == 1 and "cannot check entries" in message and len(entries()) == 1


@pytest.mark.parametrize("config", ["nonsense", "gemm:mPerBlock=20", "transpose:v1:read=8,write=8"])
def test_a_compile_checks_an_entry_before_using_it(kernel, product, config):
    plant(kernel, config)
    with pytest.warns(UserWarning, match="ignoring the tuning entry"):
        report = rocfuse.compile(product, "gfx942").report()
    assert [x["config_origin"] for x in report["kernels"].values()] == ["default"]


def test_a_split_never_reaches_a_kernel_without_a_workspace(kernel):
    def assigned():
        module = graph(single("hip.matmul"), "64x64xf16", "64x64xf16")
        [note] = AssignPerfConfig("gfx942").run_and_explain(module).notes.values()
        return note

    split = "gemm:splitKFactor=2"
    plant(kernel, split)
    assert assigned()["config_origin"] == "default" and assigned()["plain_abi"]
    plant(replace(kernel, digest=assigned()["tuning_key"]), split)
    with pytest.warns(UserWarning, match="needs a workspace"):
        assert assigned()["config_origin"] == "default"


def test_a_newer_database_stops_tune_and_db_but_not_compile(kernel, product, command):
    plant(kernel)
    with closing(sqlite3.connect(default_path())) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = default_path().read_bytes()
    Path("m.mlir").write_text(product)
    Path("empty.db").touch()
    for words in (
        "tune m.mlir --arch gfx942",
        "db list",
        "db check",
        "db clean",
        "db merge empty.db",
    ):
        status, _, message = command(*words.split())
        assert status == 1 and "schema version 99" in message
    with pytest.warns(UserWarning, match="schema version 99.*untuned"):
        rocfuse.compile(product, "gfx942")
    assert default_path().read_bytes() == before


def test_looking_creates_nothing(command):
    for action in ("list", "check", "clean"):
        assert command("db", action)[0] == 0
    for words in ("db merge absent.db", "db list --database absent.db"):
        assert "no such database" in command(*words.split())[2]
    assert not default_path().parent.exists() and not Path("absent.db").exists()
