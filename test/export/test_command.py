"""`rocfuse export`: what it writes, what it leaves alone, and the ways to build the result."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.exports import STRICT
from support.onnx_models import model_of, node, normal
from support.stored_models import RELEASE, SAMPLES

import rocfuse
from rocfuse.export.folder import RECORD
from rocfuse.export.project import export, name_from
from rocfuse.tools.main import main

WINDOWS_CC = os.environ.get("ROCFUSE_TEST_WINDOWS_CC")


def command(sample, folder, *flags):
    return main(["export", str(RELEASE / f"{sample}.rocfuse"), "-o", str(folder), *flags])


def weights_of(sample, folder):
    np.savez(folder / "w.npz", **SAMPLES[sample].parameters())
    return f"--weights={folder / 'w.npz'}"


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("my model-v1.2", "my_model_v1_2"),
        ("3d", "m3d"),
        ("é", "m"),
        ("_x_", "x"),
        ("a" * 99, "a" * 40),
    ],
)
def test_a_file_gives_the_name(stem, name):
    assert name_from(stem) == name


@pytest.mark.parametrize("name", ["", "3d", "a-b", "../a", "é", "a\n", "a" * 41])
def test_a_name_that_c_cannot_take_is_refused(name, tmp_path, capsys):
    assert command("dynamic", tmp_path / "out", "--name", name) == 1
    assert "must be a letter" in capsys.readouterr().err
    assert not contents(tmp_path)


def test_a_program_without_weights_takes_them_from_a_file(tmp_path, capsys):
    assert command("split-k", tmp_path / "out") == 1
    assert "give --weights FILE" in capsys.readouterr().err
    assert command("split-k", tmp_path / "out", weights_of("split-k", tmp_path)) == 0
    assert (tmp_path / "out" / "split_k_model.weights").stat().st_size == 128 + 4096 * 32 * 2


def test_an_export_replaces_an_earlier_one_and_keeps_other_files(tmp_path):
    mine, fresh = tmp_path / "mine", tmp_path / "a" / "fresh"
    assert command("dynamic", mine, "--name=m") == 0
    (mine / "main.c").write_text("mine")
    assert command("gemm-mfma", mine, "--name=m") == command("gemm-mfma", fresh, "--name=m") == 0
    assert contents(mine) == contents(fresh) | {Path("main.c"): b"mine"}


@pytest.mark.parametrize("file", ["CMakeLists.txt", "dynamic_model.weights", RECORD])
@pytest.mark.parametrize("kind", ["file", "edit", "folder", "link"])
def test_no_file_of_the_users_is_replaced(tmp_path, capsys, file, kind):
    if kind == "edit":
        assert command("dynamic", tmp_path) == 0
    if kind == "folder":
        (tmp_path / file).mkdir()
    elif kind == "link":
        (tmp_path / file).symlink_to("elsewhere")
    else:
        (tmp_path / file).write_text("mine")
    before = contents(tmp_path)
    assert command("dynamic", tmp_path) == 1
    assert f"{tmp_path / file}: error: this file " in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_folder_may_not_be_a_file(tmp_path, capsys):
    (path := tmp_path / "file").write_text("mine")
    assert command("dynamic", path) == command("dynamic", path / "below") == 1
    assert "not a folder" in capsys.readouterr().err
    assert contents(tmp_path) == {Path("file"): b"mine"}


@pytest.mark.parametrize(
    ("has_export", "failure"), [(True, OSError(28, "No space left")), (False, KeyboardInterrupt())]
)
def test_a_failure_at_any_step_leaves_the_folder_as_it_was(tmp_path, has_export, failure):
    folder, program = tmp_path / "a" / "b", rocfuse.load(RELEASE / "gemm-mfma.rocfuse")
    if has_export:
        assert command("dynamic", folder, "--name=m") == 0
    before, left = contents(tmp_path), [0]

    def failing(function):
        def call(path, *arguments, **options):
            left[0] -= path.is_relative_to(tmp_path)
            if not left[0] and path.is_relative_to(tmp_path):
                raise failure
            return function(path, *arguments, **options)

        return call

    for step in range(1, 100):
        left[0] = step
        with pytest.MonkeyPatch.context() as patch:
            for name in ("open", "rename", "mkdir"):
                patch.setattr(Path, name, failing(getattr(Path, name)))
            try:
                export(program, folder, "m")
                break
            except (rocfuse.Error, KeyboardInterrupt):
                pass
        assert contents(tmp_path) == before
    assert 30 < step < 99


def test_an_equal_layer_adds_a_few_lines(tmp_path):
    def source_bytes(layers):
        nodes = [node("MatMul", f"x{n} w{n}", f"p{n}") for n in range(layers)]
        nodes = [x for n, p in enumerate(nodes) for x in (p, node("Tanh", f"p{n}", f"x{n + 1}"))]
        weights = {f"w{n}": normal(16, 16) + n for n in range(layers)}
        model = model_of(nodes, {"x0": ("m", 16)}, f"x{layers}", weights)
        files = export(rocfuse.compile(model, symbols={"m": (1, 8, 16)}), tmp_path, "m")
        return sum(path.stat().st_size for path in files if path.suffix == ".c")

    assert source_bytes(7) - source_bytes(3) < 4 * 200


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_links_two_models_into_a_cpp_program(tmp_path):
    assert command("dynamic", tmp_path / "one") == command("gemm-wmma", tmp_path / "t w o") == 0
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(both C CXX)
        add_subdirectory(one)
        add_subdirectory("t w o")
        add_executable(both main.cpp)
        target_link_libraries(both PRIVATE dynamic_model gemm_wmma_model)
    """)
    (tmp_path / "main.cpp").write_text("""
        #include <stdio.h>
        #include "dynamic_model.h"
        #include "gemm_wmma_model.h"
        int main() {
          rocfuse_tensor x = {}, y = {};
          rocfuse_session *session;
          rocfuse_describe(&dynamic_model, &x, 1);
          rocfuse_describe(&gemm_wmma_model, &y, 1);
          int status = rocfuse_create(&dynamic_model, "one/dynamic_model.weights", 999, &session);
          printf("%d %d %d", int(x.shape[0]), int(y.shape[0]), status == ROCFUSE_NO_GPU);
        }
    """)
    for step in (["-B", "build"], ["--build", "build"]):
        subprocess.run(["cmake", *step], cwd=tmp_path, check=True)
    assert subprocess.check_output("build/both", cwd=tmp_path) == b"32 48 1"


@pytest.mark.skipif(not WINDOWS_CC, reason="needs ROCFUSE_TEST_WINDOWS_CC, a cross-compiler")
def test_it_cross_compiles_for_windows(tmp_path):
    assert command("cooperative", tmp_path, weights_of("cooperative", tmp_path)) == 0
    subprocess.run([WINDOWS_CC, *STRICT, *tmp_path.glob("*.c")], cwd=tmp_path, check=True)
    assert (tmp_path / "a.exe").read_bytes().startswith(b"MZ")


@pytest.mark.skipif(not (WINDOWS_CC and shutil.which("cmake")), reason="needs a cross-compiler")
def test_cmake_cross_compiles_the_example_for_windows(tmp_path):
    assert command("dynamic", tmp_path) == 0
    settings = {"SYSTEM_NAME": "Windows", "C_COMPILER": WINDOWS_CC, "C_FLAGS": " ".join(STRICT)}
    flags = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    for step in (["-B", "build", *flags], ["--build", "build"]):
        subprocess.run(["cmake", *step], cwd=tmp_path, check=True)
    assert (tmp_path / "build" / "example.exe").read_bytes().startswith(b"MZ")
