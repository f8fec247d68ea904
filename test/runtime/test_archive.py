import json
import zipfile

import numpy as np
import pytest
from support import programs
from support.archives import REMOVE, edited, members_of, write_members

from rocfuse import Error
from rocfuse.runtime.program import Program, load
from rocfuse.support import zips


@pytest.fixture
def path(tmp_path):
    programs.scaling().save(tmp_path / "model.rocfuse")
    return tmp_path / "model.rocfuse"


def assert_original(program):
    assert program.manifest == programs.scaling_manifest()
    np.testing.assert_array_equal(program.weight("packed"), programs.scaling().weight("packed"))


def test_a_round_trip_gives_the_same_program_and_the_same_bytes(path, tmp_path):
    program = load(path)
    assert_original(program)
    assert list(program.outputs) == ["y", "z"]
    program.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    with zipfile.ZipFile(path) as source:
        assert {entry.date_time[0] for entry in source.infolist()} == {1980}


@pytest.mark.parametrize("shape", [(3, 5), (0, 5), (4, 4)])
def test_weights_are_stored_once_and_unpacked(path, shape, monkeypatch):
    monkeypatch.setattr(zips, "_CHUNK_BYTES", 16)
    w = programs.random(0, shape).T
    programs.scaling(shape=shape).bind({"w": w}).save(path)
    weights = {k: v for k, v in members_of(path).items() if k.startswith(("param", "literal"))}
    assert weights == {"literals/0": np.float32(2).tobytes(), "parameters/0": w.tobytes()}
    np.testing.assert_array_equal(load(path).weight("packed"), 2 * w.T)


def test_zip64_offsets(path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 32)
    programs.scaling().save(path)
    assert b"PK\x06\x06" in path.read_bytes()
    assert_original(load(path))


def test_other_weights_at_load(path):
    other = {"w": np.ones((5, 3), np.float32)}
    assert (load(path, weights=other).weight("packed") == 2).all()
    load(path).save(path, weights=False)
    assert "parameters/0" not in members_of(path)
    assert_original(load(path, weights=programs.weights()))
    assert load(path).report() == programs.scaling().report()
    for needs_weights in (lambda p: p.run([programs.random(0)]), lambda p: p.save(path)):
        with pytest.raises(Error, match="saved without its weights"):
            needs_weights(load(path))


def test_a_failed_save_leaves_the_old_file(path):
    manifest = programs.scaling_manifest()
    manifest.explanation["set"] = {1}
    with pytest.raises(Error, match="holds a set, which is not JSON data"):
        Program(manifest, programs.weights(), programs.LITERALS).save(path)
    with pytest.raises(Error, match="cannot write the file"):
        programs.scaling().save(path.parent / "missing" / "model.rocfuse")
    assert_original(load(path))


def test_files_that_are_no_program(path):
    whole, members = path.read_bytes(), members_of(path)
    for data, message in [
        (b"", "not a .rocfuse file"),
        (b"func.func @main()", "not a .rocfuse file"),
        (whole[:-30], "damaged or cut short"),
        (whole.replace(members["parameters/0"], bytes(60)), "Bad CRC-32"),
        ({"x.npy": b""}, "it has no manifest.json"),
        ({"manifest.json": "[" * 100_000}, "damaged"),
        (members | {"parameters/0": bytes(64)}, "weight 'w' has 64 bytes"),
        (members | {"kernels/0/code": b""}, "kernel 'multiply' has no code"),
        ({k: v for k, v in members.items() if k != "literals/0"}, "literals/0 is missing"),
    ]:
        write_members(path, data) if isinstance(data, dict) else path.write_bytes(data)
        with pytest.raises(Error, match=message) as caught:
            load(path)
        assert caught.value.where == str(path)
    with pytest.raises(Error, match="No such file"):
        load(path.parent / "missing")
    with pytest.raises(Error, match="Is a directory"):
        load(path.parent)


@pytest.mark.parametrize(
    "place, value, message",
    [
        ("version", 4, "format version 4, not 3; upgrade rocfuse"),
        ("version", 1, "format version 1, not 3; compile the model again"),
        ("version", True, "version cannot be True"),
        ("program arch", REMOVE, "lacks the field 'arch'"),
        ("program colour", 1, "has the unknown field 'colour'"),
        ("program workspace_bytes", 315, "buffer 't' lies outside the workspace"),
        ("program buffers t offset", -16, "buffer 't' lies outside the workspace"),
        ("program buffers t offset", 4, "buffer 't' is not aligned"),
        ("program buffers x role", "spare", r"buffers\['x'\].role cannot be 'spare'"),
        ("program buffers x type dtype", "f8", "dtype cannot be 'f8'"),
        ("program buffers x type shape", [-1], "negative or unknown extent"),
        ("program buffers x type shape", [0, 2**60], "too large"),
        ("program buffers packed type shape", [15], "its contents are a tensor<3x5xf32>"),
        ("program launches 0 kernel", "add", "launch 0 has unknown kernel 'add'"),
        ("program launches 0 args 0", "q", "launch 0 has unknown buffer 'q'"),
        ("program launches 0 args 2", 2**64, "more than 64 bits"),
        ("program launches 0 outputs", ["x"], "launch 0 writes the input 'x'"),
        ("program launches 0 grid", [1, 1], r"grid cannot be \[1, 1\]"),
        ("program launches 0 grid", [0, 1, 1], "has the grid"),
        ("program launches 0 block", [1024, 2, 1], "has the block"),
        ("program launches 2", REMOVE, "no launch writes output 'y'"),
        ("program packing 0 op", "eval", "unknown op 'eval'"),
        ("program packing 0 inputs", ["packed"], "which nothing before it defines"),
        ("program packing 0 result", "w", "weight 'w' is defined twice"),
        ("program explanation launches", [3], "is not an object"),
        ("program explanation options", json.loads("[" * 99 + "]" * 99), "nested too deeply"),
    ],
)
def test_inconsistent_manifests(path, place, value, message):
    keys = [int(key) if key.isdigit() else key for key in place.split()]
    write_members(path, edited(members_of(path), keys, value))
    with pytest.raises(Error, match=message):
        load(path)
