"""The measure step: what may win, what is kept, and what a compile then uses."""

import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.checked import only_kernel

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.storage import sqlite_file
from rocfuse.storage.database import Database, default_path
from rocfuse.support.processes import child_environment
from rocfuse.tuning import bundle, candidates, examiner, pacing
from rocfuse.tuning.bundle import Bundle
from rocfuse.tuning.measure import Session

# The next trial needs a new page, and the file may not grow.
FULL_DISK = """PRAGMA max_page_count = 1;
CREATE TEMP TRIGGER grow AFTER INSERT ON trials
BEGIN UPDATE trials SET detail = hex(zeroblob(9999)); END"""


def configs(path):
    return [candidate.config for candidate in Bundle(path).read(0)[1]]


def trials():
    with Database() as database:
        return {trial.config: trial for trial in database.trials()}


def result(report):
    [kernel] = report["kernels"].values()
    return kernel


def compiled(model, **options):
    [kernel] = rocfuse.compile(model, "gfx942", **options).report()["kernels"].values()
    return kernel["perf_config"], kernel["config_origin"]


@pytest.mark.slow
def test_planted_candidates_lose_and_the_run_goes_on(prepared, product, script, monkeypatch):
    monkeypatch.setitem(examiner.LAUNCH_PATIENCE, "gpu", (2.0, 0))
    script(100, "idles", "wrong tile", "hangs", "dies", "faults", 80, 90)
    tuned = result(rocfuse.tune(prepared))
    found = [trials()[config] for config in configs(prepared)]
    assert [trial.status for trial in found] == [
        *("passed", "wrong", "wrong", "hung", "crashed", "crashed", "passed", "passed")
    ]
    assert "is nan" in found[1].detail and "element [16, 48]" in found[2].detail
    assert "Memory access fault" in found[4].detail and "IllegalAddress" in found[5].detail
    assert [t.seconds * 1e6 for t in found] == pytest.approx([100, 0, 0, 0, 0, 0, 80, 90])
    assert tuned["perf_config"] == found[6].config
    assert tuned["tried"] == {"passed": 3, "wrong": 2, "hung": 1, "crashed": 2}

    program = rocfuse.compile(product, "gfx942")
    assert only_kernel(program).perf_config == found[6].config
    assert compiled(product) == (found[6].config, "measured")
    assert first_failure(check(program)) is None
    assert compiled(product, numerics="fast") == (found[0].config, "default")


def test_subtler_faults_lose_and_harm_no_later_candidate(prepared, script):
    script(100, "overruns", "idles later", "spoils an input", 99, 101, 200, 98.5)
    tuned = result(rocfuse.tune(prepared))
    found = [trials()[config] for config in configs(prepared)]
    assert [trial.status for trial in found] == ["passed", *["wrong"] * 3, *["passed"] * 4]
    assert "outside its results" in found[1].detail and "other bits" in found[2].detail
    assert tuned["perf_config"] == tuned["default_config"], "gains within the noise do not count"


def test_a_wrong_default_is_reported_and_replaced(prepared, script):
    script("wrong tile", *range(100, 107))
    with pytest.warns(UserWarning, match="fails with its default config"):
        tuned = result(rocfuse.tune(prepared))
    assert (tuned["perf_config"], tuned["default_seconds"]) == (configs(prepared)[1], None)


@pytest.mark.slow
def test_an_interrupted_or_widened_search_resumes(prepared, product, script, monkeypatch):
    def interrupt(activity, done, total):
        if activity == "Candidate 4/8":
            raise KeyboardInterrupt

    script(100, 90, 95)
    with pytest.raises(KeyboardInterrupt):
        rocfuse.tune(prepared, progress=interrupt)
    assert compiled(product) == (configs(prepared)[1], "measured")

    script(99, 99, 99, 99, 85)
    assert result(rocfuse.tune(prepared))["tried"] == {"passed": 5}
    monkeypatch.setitem(candidates.SPACES, "full", 10)
    script(70, *[75] * 9)
    wider = result(rocfuse.tune(rocfuse.compile(product, "gfx942"), space="full"))
    assert len(trials()) == 8 + wider["tried"]["passed"] < 16, "none is tried twice"
    assert (wider["seconds"], wider["default_seconds"]) == pytest.approx((70e-6, 100e-6))


def test_a_budget_that_has_run_out_leaves_the_defaults(prepared, product, script):
    script()
    for source, arch in ((prepared, None), (product, "gfx942")):
        report = rocfuse.tune(source, arch, budget=1e-9)
        assert not report["complete"] and result(report)["config_origin"] == "default"


def test_kernels_share_a_budget_and_get_what_others_leave(prepared, script, tmp_path, monkeypatch):
    subject, built = Bundle(prepared).read(0)
    other = replace(subject, name="other", kernel=replace(subject.kernel, digest="other"))
    path, turns = tmp_path / "two.zip", []
    bundle.write(path, "gfx942", "any", [(subject, built), (other, built[:2])])
    # Each candidate takes a second.
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: len(turns)))
    script(*[100] * 10)
    report = rocfuse.tune(path, budget=12, progress=lambda _, done, total: turns.append(done))
    assert turns == [0] * 6 + [1] * 2 + [0] * 3, (
        "the sixth is put off until the other has had a turn"
    )
    assert report["complete"]
    assert [x["tried"] for x in report["kernels"].values()] == [{"passed": 8}, {"passed": 2}]


MEASURE_WITHOUT_THE_COMPILER = """
import sys
from support import scripted_gpu
scripted_gpu.forbid_the_compiler()
from rocfuse.tools.main import main
from rocfuse.tuning import examiner
examiner.WORKER = scripted_gpu.COMMAND
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_the_three_steps_run_apart(prepared, product, script, command, cache_folder):
    before = compiled(product)
    script(100, 99, 60, *[100] * 5)
    words = ["tune", prepared, "--database", "results.db"]
    measured = subprocess.run(
        [sys.executable, "-c", MEASURE_WITHOUT_THE_COMPILER, *words],
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    assert "100.00 µs untuned, 60.00 µs tuned" in measured.stdout, measured.stderr
    assert compiled(product) == before == (configs(prepared)[0], "default")
    assert command("db", "merge", "results.db")[:2] == (0, "results.db: 1 entry added or changed\n")
    assert compiled(product) == (configs(prepared)[2], "measured"), "not the cached Program"
    assert "0 entries added" in command("db", "merge", "results.db")[1]
    assert command("db", "check")[0] == 0


def test_a_folder_that_cannot_be_written_only_warns(prepared, script, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROCFUSE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    script(*[100] * 8)
    with pytest.warns(UserWarning, match="The results go to"):
        report = rocfuse.tune(prepared)
    with Database(report["database"]) as spare:
        assert len(spare.trials()) == 8 and not os.path.lexists(default_path())


def test_a_disk_that_fills_midway_only_warns(prepared, script, tmp_path, monkeypatch):
    connect, opened = sqlite_file.connect, []

    def connecting(path, **how):
        opened.append(connect(path, **how))
        return opened[-1]

    def fill_the_disk(activity, done, total):
        if activity == "Candidate 4/8":
            opened[0].executescript(FULL_DISK)

    monkeypatch.setattr(sqlite_file, "connect", connecting)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    script(*[100] * 8, 50)
    with pytest.warns(UserWarning, match="disk is full. The results go to"):
        report = rocfuse.tune(prepared, progress=fill_the_disk)
    assert len(trials()) == 3 and result(report)["tried"] == {"passed": 5}
    with Database(report["database"]) as spare, Database(writable=True) as usual:
        usual.merge(spare)
    assert len(trials()) == 8


@pytest.mark.slow
@pytest.mark.parametrize("units", [0, 1])
def test_tuning_again_brings_a_cards_entries_back(prepared, product, script, units):
    script(100, 50, *[100] * 6)
    ours = result(rocfuse.tune(prepared))["perf_config"]
    subject, first = Bundle(prepared).read(0)[0], next(iter(trials().values()))
    key = replace(first.key, compute_units=first.key.compute_units + units)
    theirs = replace(first, key=key, device="another card", config=configs(prepared)[2])
    with Database(writable=True) as database:
        database.record(subject.kernel, theirs, subject.default)
    assert compiled(product) == (theirs.config, "measured")
    again = result(rocfuse.tune(prepared))
    assert (again["tried"], again["perf_config"]) == ({}, ours)
    assert compiled(product) == (ours, "measured")


def test_the_simulator_does_not_retry_what_was_measured(prepared, script):
    script(100, 50, *[100] * 6)
    rocfuse.tune(prepared)
    card = next(iter(trials().values())).key
    with Database() as database:
        session = Session(database, examiner.Examiner("sim", "gfx942"), card)
        assert session.known(Bundle(prepared).read(0)[0]) == set(configs(prepared))


@pytest.mark.parametrize("flag", ["--symbol=n=1:2:4", "--dtype=f16", "--prepare=other.zip"])
def test_a_bundle_takes_no_flag_for_building(prepared, command, flag):
    status, _, message = command("tune", prepared, flag)
    assert status == 1 and "a bundle" in message


@pytest.mark.parametrize(
    ("member", "damage", "message"),
    [
        ("tuning.json", lambda x: x.replace(b'"version": 1', b'"version": 2'), "version 2"),
        ("0.json", lambda x: x[:-9], "damaged"),
        ("0.json", lambda x: x.replace(b'"launches"', b'"lunches"'), "field"),
        ("0.json", lambda x: x.replace(b'"hip.matmul"', b'"hip.unheard_of"'), "unheard_of"),
        ("0.bin", lambda x: x[:100], "kernel"),
    ],
)
def test_a_damaged_bundle_is_refused(prepared, tmp_path, member, damage, message):
    with zipfile.ZipFile(prepared) as old, zipfile.ZipFile(tmp_path / "bad.zip", "w") as new:
        for name in old.namelist():
            new.writestr(name, damage(old.read(name)) if name == member else old.read(name))
    with pytest.raises(rocfuse.Error, match=message):
        Bundle(tmp_path / "bad.zip").read(0)


def test_a_kernel_whose_ops_are_damaged_is_passed_over(prepared, script, tmp_path):
    subject, built = Bundle(prepared).read(0)
    listing = subject.timed.listing
    listing = replace(listing, steps=tuple(replace(x, inputs=(0, 99)) for x in listing.steps))
    broken = replace(subject, samples=(replace(subject.timed, listing=listing),))
    bundle.write(tmp_path / "b", "gfx942", "any", [(broken, built)])
    script()
    with pytest.warns(UserWarning, match="is not tuned"):
        assert "cannot evaluate" in result(rocfuse.tune(tmp_path / "b"))["problem"]
    assert trials() == {}
