"""An architecture may be given as `rocminfo` prints it, and then means just what its name does."""

import re
from pathlib import Path

import pytest
from support.graphs import graph

import rocfuse
from rocfuse.checking.selftest.bundle import Bundle
from rocfuse.storage.database import Database
from rocfuse.targets.architectures import ARCHITECTURES, architecture
from rocfuse.tools import opt
from rocfuse.tools.main import main

FULL = "amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = graph(lambda b, x: b.op("hip.neg", b.op("hip.matmul", x, x)), "16x16xf16")
    Path("m.mlir").write_text(str(module))
    return "m.mlir"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (FULL, "gfx942"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("gfx90a:xnack+:sramecc-", "gfx90a"),
        ("gfx950:xnack-", "gfx950"),
        ("amdgcn-amd-amdhsa--gfx1030", "gfx1030"),
        ("amdgcn-amd-amdhsa-unknown-gfx1153", "gfx1153"),
        ("amdgcn-amd-amdhsa:gfx90a:sramecc+", "gfx90a"),
    ],
)
def test_a_target_id_is_its_processor(text, name):
    assert architecture(text) is ARCHITECTURES[name]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gfx942:ecc+", "unknown feature 'ecc' of architecture 'gfx942'; known: sramecc, xnack"),
        ("gfx942:", "unknown feature '' of"),
        ("gfx942:xnack+-", "unknown feature 'xnack+' of"),
        ("gfx942:sramecc+,xnack-", "unknown feature 'sramecc+,xnack' of"),
        ("gfx942:xnack", "feature 'xnack' of architecture 'gfx942' must end in + or -"),
        ("gfx942:xnack+:xnack-", "feature 'xnack' of architecture 'gfx942' is given twice"),
        ("sm_90:xnack-", "'sm_90' takes no features"),
        ("gfx803:xnack-", "unknown architecture 'gfx803:xnack-'; known: gfx90a"),
        ("amdgcn-amd-amdhsa--gfx9-4-generic:xnack-", "unknown architecture"),
        ("amdgcn-amd-amdhsa--sm_90", "unknown architecture"),
        ("amdgcn-amd-amdpal--gfx942", "unknown architecture"),
    ],
)
def test_a_bad_target_id_is_explained(text, message):
    with pytest.raises(rocfuse.Error, match=re.escape(message)):
        architecture(text)


def test_the_program_is_the_same(model):
    assert main(["compile", model, "--arch", FULL, "-o", "full.rocfuse"]) == 0
    rocfuse.compile(model, "gfx942").save("bare.rocfuse")
    assert Path("full.rocfuse").read_bytes() == Path("bare.rocfuse").read_bytes()


def test_the_cache_entry_is_the_same(model, cache_folder, monkeypatch):
    first = rocfuse.compile(model, "gfx942")
    monkeypatch.setattr("rocfuse.driver.pipeline.assemble", lambda *_: pytest.fail("it was a miss"))
    assert rocfuse.compile(model, FULL).report() == first.report()


@pytest.mark.slow
def test_tuning_has_the_same_keys(model):
    def keys(source, arch, path):
        assert rocfuse.tune(source, arch, device="sim", database=path)["arch"] == "gfx942"
        with Database(Path(path)) as database:
            return [entry.key for entry in database.entries()]

    program = rocfuse.compile(model, "gfx942")
    assert keys(model, FULL, "a") == keys(program, FULL, "b") == keys(model, "gfx942", "c") != []


def test_a_selftest_bundle_has_the_name(model):
    assert main(["selftest", "--prepare", "b.zip", "--arch", FULL, "--only", "min-of-nan"]) == 0
    assert Bundle(Path("b.zip")).index.arch == "gfx942"


@pytest.mark.parametrize(
    "flags",
    [
        "--arch {} --hip-fuse-rocmlir",
        "--fuse=arch={} --assign-perf-config",
        "--pass-pipeline=builtin.module(hip-fuse-rocmlir{{arch={}}})",
        "--arch {} --convert-to-rocdl --assign-perf-config",
    ],
)
def test_passes_print_the_same(flags, model, capfd):
    def printed(arch):
        assert opt.main([model, *flags.format(arch).split()]) == 0
        return capfd.readouterr().out

    assert 'rock.arch = "gfx942"' in printed(FULL) == printed("gfx942")
