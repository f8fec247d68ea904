"""What a release stored opens whole, and gives the results that it gave then.

Each folder here was written by the release that names it, with `write_samples.py`. Never write one
again: if a test fails, it is the reader that has to change. test/tuning/test_upgrade.py has the
tests of the tuning database and the tuning bundle.
"""

import json

import numpy as np
import pytest
from support.archives import edited, members_of, write_members
from support.stored_models import RELEASE, SAMPLES

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.runtime.format.template import Stage
from rocfuse.tools.main import main

every_program = pytest.mark.parametrize("name", SAMPLES)


def loaded(name):
    sample = SAMPLES[name]
    weights = None if sample.has_weights else sample.parameters()
    return rocfuse.load(RELEASE / f"{name}.rocfuse", weights)


def assert_stored_results(program, name, ulps):
    """The simulator leaves sums and functions to NumPy, whose last bits depend on the CPU."""
    with np.load(RELEASE / "results.npz") as results:
        for number, inputs in enumerate(SAMPLES[name].inputs()):
            [got], stored = program.run(inputs, "sim"), results[f"{name}.{number}"]
            tolerance = ulps * np.spacing(np.abs(stored).max())
            np.testing.assert_allclose(got, stored, rtol=0, atol=tolerance, strict=True)


def is_within(part, whole):
    """Whether JSON data has all that `part` has. Later releases may add keys."""
    if isinstance(part, dict):
        return all(key in whole and is_within(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(is_within, part, whole))
    return part == whole


def test_the_samples_have_every_kind_of_launch():
    assert any(launch.cooperative for launch in loaded("cooperative").manifest.launches)
    assert loaded("split-k").manifest.types("flags")
    assert loaded("dynamic").symbols == {"rows": (1, 32, 48)}
    kinds = {x.kind for name in SAMPLES for x in loaded(name).manifest.kernels.values()}
    assert kinds >= {"contraction", "attention", "reduction", "recurrence"}


@every_program
def test_a_program_gives_the_same_results(name):
    assert_stored_results(loaded(name), name, ulps=2)


@every_program
def test_a_program_loses_nothing_when_it_is_saved_again(name, tmp_path):
    loaded(name).save(tmp_path / "again", weights=SAMPLES[name].has_weights)
    old, new = members_of(RELEASE / f"{name}.rocfuse"), members_of(tmp_path / "again")
    before, after = (json.loads(x.pop("manifest.json"))["program"] for x in (old, new))
    assert is_within(before, after) and old.items() <= new.items()


def test_a_program_gains_a_host_program_and_the_sizes_of_its_arguments(tmp_path):
    old = loaded("dynamic").manifest
    assert old.template.stages == (Stage(len(old.template.dispatches)),)
    assert old.template.above.keys() >= old.types("workspace").keys()
    for launch in old.launches:
        sizes = old.kernels[launch.kernel].declaration.sizes
        assert any(x.is_bound for x in sizes) and len(sizes) > len(launch.outputs)
    members = members_of(RELEASE / "split-k.rocfuse")
    write_members(
        path := tmp_path / "p", edited(members, ["program", "launches", 0, "grid", 0], 99)
    )
    with pytest.raises(rocfuse.Error, match=r"has the grid \(99, 1, 1\), but its kernel needs"):
        rocfuse.load(path)


@every_program
def test_a_program_is_the_same_in_the_newest_format(name, tmp_path):
    (program := loaded(name)).save(path := tmp_path / "again", weights=False)
    assert json.loads(members_of(path)["manifest.json"])["version"] == 3
    assert rocfuse.load(path).manifest == program.manifest
    assert program.planner.typical.workspace_bytes == program.manifest.workspace_bytes


@every_program
def test_a_program_can_be_checked_and_explained(name, tmp_path, capsys):
    program, path = loaded(name), str(RELEASE / f"{name}.rocfuse")
    assert (
        first_failure(check(program, dict(zip(program.inputs, SAMPLES[name].inputs()[0])))) is None
    )
    assert main(["explain", path]) == 0
    printed = capsys.readouterr().out
    assert all(launch.kernel in printed for launch in program.manifest.launches)
    assert main(["explain", path, "--html", str(tmp_path / "page.html")]) == 0


def test_a_plan_is_replayed():
    program = SAMPLES["conv-norm"].compile(plan=RELEASE / "plan.json")
    edges = {(x["producer"], x["consumer"]): x["reason"] for x in program.report()["unfused"]}
    assert edges["layer_norm.0", "tanh.0"] == "forbidden" and len(program.manifest.launches) == 3
    assert_stored_results(program, "conv-norm", ulps=64)  # new configs may sum in another order


def test_a_selftest_bundle_passes(tmp_path):
    bundle, report = RELEASE / "selftest.zip", tmp_path / "report.json"
    assert main(["selftest", "--bundle", str(bundle), "--device", "sim", "-o", str(report)]) == 0
    assert json.loads(report.read_text())["totals"] == {"passed": 2, "failed": 0, "error": 0}
