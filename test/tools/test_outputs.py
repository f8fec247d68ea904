"""No output replaces a file that it is made from, and none gives away or misuses a name."""

import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.archives import members_of
from support.onnx_models import model_of, node

import rocfuse
from rocfuse.storage.database import Database, default_path
from rocfuse.tools import opt
from rocfuse.tools.main import main

W = np.arange(512, dtype=np.float32)
T = "tensor<512xf32>"
MLIR = f"""func.func @main_graph(%c: !hip.context, %x: {T}) -> {T} {{
  %w = hip.constant {{location = "m.data", offset = 0, size = 2048}} : {T}
  %y = hip.add(%c) ins(%x, %w : {T}, {T}) outs(%x : {T}) -> {T}
  %z = hip.neg(%c) ins(%y : {T}) outs(%x : {T}) : {T} loc("/home/someone/net.py":3:1)
  return %z : {T}
}}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, cache_folder):
    monkeypatch.chdir(tmp_path)
    model = model_of([node("Add", "x w")], {"x": W}, initializers={"w": W})
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    Path("m.mlir").write_text(MLIR)
    np.savez("w.npz", w=W)
    Path("link").symlink_to("m.data")
    return tmp_path


def status(line):
    tool, *words = line.split()
    return (main if tool == "rocfuse" else opt.main)(words)


def contents():
    return {path: path.read_bytes() for path in Path.cwd().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("rocfuse-opt m.onnx --fuse=save-plan=m.onnx", "model"),
        ("rocfuse-opt m.onnx --fuse=save-plan=m.data", "weights"),
        ("rocfuse-opt m.mlir --fuse=save-plan=m.mlir", "module"),
        ("rocfuse-opt m.mlir --pass-pipeline=fuse{save-plan=link}", "weights"),
        ("rocfuse-opt m.mlir --fuse=plan=plan -o plan", "plan"),
        ("rocfuse-opt m.mlir --fuse=save-plan=new -o new", "module"),
        ("rocfuse explain m.onnx --html new --save-plan ./new", "page"),
        ("rocfuse explain m.onnx --html new --save-plan m.data", "weights"),
    ],
)
def test_a_command_refuses_to_overwrite(line, victim, capsys):
    assert status("rocfuse-opt m.mlir --fuse=save-plan=plan") == 0
    before = contents()
    assert status(line) == 1 and contents() == before
    assert f"would overwrite the {victim}" in capsys.readouterr().err


def test_the_tuning_database_is_no_output(capsys):
    with Database(writable=True):
        before = default_path().read_bytes()
    for _ in ("miss", "hit"):
        assert status(f"rocfuse compile m.onnx --arch gfx942 -o {default_path()}") == 1
        assert "would overwrite the tuning database" in capsys.readouterr().err
    assert default_path().read_bytes() == before


def test_a_file_may_be_rewritten_as_what_it_is():
    assert status("rocfuse-opt m.mlir --fuse=save-plan=/dev/null -o /dev/null") == 0
    assert status("rocfuse explain m.mlir --save-plan plan") == 0
    assert status("rocfuse explain m.mlir --plan plan --save-plan plan") == 0
    assert status("rocfuse-opt m.mlir --fuse -o m.mlir") == 0
    rocfuse.compile("m.mlir").save("p")
    rocfuse.load("p").save("p")
    np.testing.assert_array_equal(rocfuse.load("p").run([W], "sim")[0], -2 * W)


def test_a_program_remembers_what_it_is_made_from(folder, monkeypatch):
    assert status("rocfuse explain m.onnx --save-plan plan") == 0
    cold, warm = (rocfuse.compile("m.onnx", plan="plan") for _ in range(2))
    cold.save("p", weights=False)
    cases = [(x, name) for x in (cold, warm) for name in ("m.onnx", "m.data", "link", "plan")]
    cases += [(cold.bind("w.npz"), name) for name in ("m.onnx", "w.npz")]
    cases += [(rocfuse.load("p", "w.npz"), "w.npz"), (rocfuse.compile("m.mlir"), "m.mlir")]
    before = contents()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(os.sep)
        for program, name in cases:
            with pytest.raises(rocfuse.Error, match="would overwrite"):
                program.save(folder / name)
            with pytest.raises(rocfuse.Error, match="would overwrite"):
                rocfuse.tune(program, prepare=folder / name)
    assert contents() == before


def test_outputs_have_safe_and_distinct_members(capsys):
    kept = ["y", "head/y:0", "file", "z.npy", "%2Fy", "出力"]
    escaped = ["../../up", "/y", "y.npy", "a/../y", "head//y:0", "C:y", "a\\b", "y\0z", "n" * 70000]
    nodes = [node("Add", "x c", name) for name in (*kept, *escaped)]
    for number, add in enumerate(nodes):
        add.input[1] = f"c{number}"
    addends = {f"c{n}": np.float32([n, n]) for n in range(len(nodes))}
    onnx.save(model_of(nodes, {"x": (2,)}, " ".join(kept + escaped), addends), "names.onnx")
    np.save("x.npy", np.float32([0, 0]))
    assert status("rocfuse run names.onnx --input x=x.npy --device sim -o out.npz") == 0
    with np.load("out.npz") as saved, zipfile.ZipFile("out.npz") as archive:
        keys = list(saved)
        assert [saved[key][0] for key in keys] == list(range(len(nodes)))
        assert keys[: len(kept)] == kept and len(archive.namelist()) == len(nodes)
    assert not any(mark in key for key in keys[len(kept) :] for mark in "/\\:.\0")
    assert capsys.readouterr().err.count("is saved as") == len(escaped)


def test_no_absolute_path_is_saved(folder):
    assert status(f"rocfuse explain {folder}/m.mlir --save-plan plan --html page") == 0
    program = rocfuse.compile(folder / "m.mlir", plan=folder / "plan")
    program.save("p")
    assert [op["place"] for op in program.report()["graph"]["ops"]] == ["m.mlir:3:8", "net.py:3:1"]
    for data in (*members_of("p").values(), Path("plan").read_bytes(), Path("page").read_bytes()):
        assert bytes(folder) not in data and b"someone" not in data
