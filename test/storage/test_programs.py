"""Programs and kernels in the cache: what hits, what must not, and what a hit gives."""

import json
import shutil
from collections import UserList
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support.onnx_models import model_of, node

import rocfuse
from rocfuse.driver import pipeline
from rocfuse.driver.compiler import compile_keyed
from rocfuse.driver.options import Options
from rocfuse.driver.program_cache import callers_key
from rocfuse.embedding import Pointwise
from rocfuse.lowering.codegen import pool, toolchain
from rocfuse.storage.cache import Cache
from rocfuse.storage.database import Database, default_path
from rocfuse.storage.records import Key, Trial, TunedKernel
from rocfuse.support.version import generator_version
from rocfuse.tools import opt_job
from rocfuse.tools.main import main

X = np.linspace(-1, 1, 4096, dtype=np.float32)
W = np.arange(4096, dtype=np.float32)
T = "tensor<4096xf32>"
IN_A_FILE = f"""func.func @main_graph(%ctx: !hip.context, %x: {T}) -> {T} {{
  %e = tensor.empty() : {T}
  %w = hip.constant {{location = "w.data", offset = 0 : i64, size = 16384 : i64}} : {T}
  %y = hip.add(%ctx) ins(%x, %w : {T}, {T}) outs(%e : {T}) -> {T}
  return %y : {T}
}}"""


def affine(weights=W, scale=2.0, shape=X):
    nodes = [node("Mul", "x scale", "z"), node("Add", "z w")]
    return model_of(nodes, {"x": shape}, initializers={"w": weights, "scale": np.float32(scale)})


@pytest.fixture(autouse=True)
def work(cache_folder, monkeypatch):
    """How many Programs have been built, and how many kernels generated."""
    counts, build, run_jobs = SimpleNamespace(programs=0, kernels=0), pipeline.build, pool.run_jobs

    def building(*arguments):
        counts.programs += 1
        return build(*arguments)

    def generating(jobs, *rest):
        counts.kernels += len(jobs)
        return run_jobs(jobs, *rest)

    monkeypatch.setattr(pipeline, "build", building)
    monkeypatch.setattr(pool, "run_jobs", generating)
    return counts


@pytest.fixture
def path(tmp_path):
    onnx.save(affine(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def result(program):
    return program.run([X], device="sim")[0].tolist()


def saved(program, folder):
    program.save(folder / "saved.rocfuse")
    return (folder / "saved.rocfuse").read_bytes()


def with_external_data(model, folder):
    (folder / "w.data").unlink(missing_ok=True)
    where = {"save_as_external_data": True, "location": "w.data", "size_threshold": 0}
    onnx.save(model, folder / "external.onnx", **where)
    return folder / "external.onnx"


@pytest.mark.parametrize("kind", ["onnx", "external", "proto", "mlir"])
def test_a_hit_is_the_same_program_and_holds_no_copy_of_the_weights(kind, path, work):
    source = {"onnx": path, "proto": affine(), "mlir": path.with_name("model.mlir")}.get(kind)
    if kind == "mlir":
        source.write_text(IN_A_FILE)
        W.tofile(path.with_name("w.data"))
    source = source or with_external_data(affine(), path.parent)
    cold, warm = rocfuse.compile(source), rocfuse.compile(source)
    assert (work.programs, work.kernels) == (1, 1)
    assert result(warm) == (X * (1 if kind == "mlir" else 2) + W).tolist()
    assert warm.report() == cold.report()
    assert saved(warm, path.parent) == saved(cold, path.parent)
    assert saved(warm, path.parent) == saved(rocfuse.compile(source, cache=False), path.parent)
    assert not any(W.tobytes() in entry.read_bytes() for entry in Cache().folder.iterdir())


def test_weights_that_are_in_no_file_are_stored(work):
    model = affine()
    model.graph.initializer[0].ClearField("raw_data")
    model.graph.initializer[0].float_data.extend(W)
    rocfuse.compile(model)
    assert (result(rocfuse.compile(model)), work.programs) == ((X * 2 + W).tolist(), 1)


def test_the_key_is_the_contents_and_not_the_path(path, work):
    rocfuse.compile(path)
    rocfuse.compile(shutil.copy(path, path.with_name("copy.onnx")))
    assert work.programs == 1
    onnx.save(affine(-W), path)
    assert result(rocfuse.compile(path)) == (X * 2 - W).tolist()
    assert (work.programs, work.kernels) == (2, 1)


def test_a_program_outlives_its_model_file(path):
    programs = rocfuse.compile(path), rocfuse.compile(path)
    path.write_bytes(b"")
    assert list(map(result, programs)) == [(X * 2 + W).tolist()] * 2


def test_external_data_is_part_of_the_model(tmp_path):
    for weights, scale in ((W, 2), (-W, 2), (-W, 4)):
        source = with_external_data(affine(weights, scale), tmp_path)
        assert result(rocfuse.compile(source)) == (X * scale + weights).tolist()


def test_a_hit_refuses_the_files_that_a_compile_would(tmp_path):
    (folder := tmp_path / "model").mkdir()
    rocfuse.compile(source := with_external_data(affine(), folder))
    (folder / "w.data").rename(tmp_path / "w.data")
    with pytest.raises(rocfuse.Error, match="missing"):
        rocfuse.compile(source)
    (folder / "w.data").symlink_to(tmp_path / "w.data")
    with pytest.raises(rocfuse.Error, match="outside the model's folder"):
        rocfuse.compile(source)


def test_weights_that_change_during_a_compile_are_not_trusted(tmp_path, monkeypatch):
    source, build = with_external_data(affine(), tmp_path), pipeline.build

    def build_and_change(*arguments):
        built = build(*arguments)
        with (tmp_path / "w.data").open("r+b") as stream:
            stream.seek(-4, 2)
            stream.write(np.float32(4).tobytes())
        return built

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "build", build_and_change)
        rocfuse.compile(source)
    assert result(rocfuse.compile(source)) == (X * 4 + W).tolist()


def test_each_option_is_part_of_the_key(work):
    model, shapes = affine(shape=["n", 4096]), {"x": (1, 4096)}
    changes = [{}, {"arch": "gfx1151"}, {"fusion": "none"}, {"numerics": "fast"}]
    changes += [{"dtype": "f16"}, {"shapes": {"x": (2, 4096)}}]
    for change in changes * 2:
        rocfuse.compile(model, **{"shapes": shapes} | change)
    rocfuse.compile(model, shapes={"x": np.array([1, 4096])})
    assert work.programs == len(changes)


def test_the_plan_is_part_of_the_key(path, work):
    plan = path.with_name("plan.json")
    for fusion, launches in (("graph", 1), ("none", 2)):
        assert main(["explain", str(path), f"--fusion={fusion}", f"--save-plan={plan}"]) == 0
        before = work.programs
        for _ in range(2):
            assert len(rocfuse.compile(path, plan=plan).report()["launches"]) == launches
        assert work.programs == before + 1


def tune(digest, config):
    trial = Trial(Key(digest, "gfx942", 304, 64, generator_version()), "card", config, "passed", 1)
    with Database(writable=True) as database:
        database.record(TunedKernel(digest, "exact", False, "", ""), trial, default="")


def test_only_the_tuning_entries_that_it_uses_matter(path, work):
    def kernel():
        [found] = rocfuse.compile(path).report()["kernels"].values()
        return found

    untuned = kernel()
    tune("another kernel", config := "elem:v1:512,1,2,1,0")
    assert (kernel(), work.programs) == (untuned, 1)
    tune(untuned["tuning_key"], config)
    assert (kernel()["config_origin"], kernel()["perf_config"]) == ("measured", config)
    assert work.programs == 2
    default_path().write_bytes(b"damaged" * 1000)
    with pytest.warns(UserWarning, match="untuned"):
        assert kernel() == untuned


def test_another_toolchain_builds_again(path, work, monkeypatch):
    rocfuse.compile(path)
    tools = toolchain.rocm_tools()
    (bitcode := path.with_name("bitcode")).mkdir()
    for name in ("ocml.bc", "ockl.bc"):
        shutil.copy(tools.bitcode / name, bitcode)
    monkeypatch.setattr(toolchain, "rocm_tools", lambda: toolchain.RocmTools(tools.linker, bitcode))
    rocfuse.compile(path)
    assert work.programs == 1
    (bitcode / "ocml.bc").write_bytes(b"another")
    rocfuse.compile(path)
    assert (work.programs, work.kernels) == (2, 2)


def test_truncated_entries_are_rebuilt(path, work):
    first = saved(rocfuse.compile(path), path.parent)
    entries = {entry: entry.read_bytes() for entry in Cache().folder.iterdir()}
    for entry, whole in entries.items():
        entry.write_bytes(whole[: len(whole) // 2])
    assert saved(rocfuse.compile(path), path.parent) == first
    assert (work.programs, work.kernels) == (2, 2)
    assert {entry: entry.read_bytes() for entry in Cache().folder.iterdir()} == entries


def test_a_kernel_with_a_follow_up_comes_back_whole(work, tmp_path):
    long = np.ones((16, 16384), np.float16)
    model = model_of([node("MatMul", "x w")], {"x": long}, initializers={"w": long.T})
    cold = rocfuse.compile(model, "sm_90")
    model.doc_string = "the same kernels in another model"
    assert saved(rocfuse.compile(model, "sm_90"), tmp_path) == saved(cold, tmp_path)
    assert (work.programs, work.kernels) == (2, 1)


def test_turning_it_off(path, work, cache_folder, capsys):
    command = ["explain", str(path), "--json", "--no-cache"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out) == rocfuse.compile(path, cache=False).report()
    assert not cache_folder.exists()
    rocfuse.compile(path)
    rocfuse.compile(path, cache=False)
    assert (work.programs, work.kernels) == (4, 4)
    with pytest.raises(rocfuse.Error, match="cache must be True or False"):
        rocfuse.compile(path, cache="off")


def test_a_folder_that_cannot_be_made_only_warns(path, monkeypatch, capsys):
    monkeypatch.setenv("ROCFUSE_CACHE_DIR", str(path / "below a file"))
    assert main(["compile", str(path), "--arch=gfx942", "-o", f"{path}.rocfuse"]) == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith("rocfuse: warning: cannot write to the cache in ")
    assert result(rocfuse.load(f"{path}.rocfuse")) == (X * 2 + W).tolist()


def test_a_callers_key(work):
    def keyed(key, weights, scale):
        bound = {"w": weights, "scale": np.float32(scale)}
        return result(compile_keyed(key, lambda: affine(weights, scale), bound, arch="gfx1151"))

    assert keyed("a", W, 2) == (X * 2 + W).tolist()
    assert (keyed("a", -W, 2), work.programs) == ((X * 2 - W).tolist(), 1)
    assert (keyed("a", W, 4), work.programs) == ((X * 4 + W).tolist(), 2)
    assert (keyed("b", W, 4), work.programs) == ((X * 4 + W).tolist(), 3)


@pytest.mark.parametrize(
    "line",
    [
        "compile --arch=gfx942 -o",
        "run --arch=gfx942 --random --device=sim -o",
        "explain --html",
        "explain --save-plan",
        "tune --arch=gfx942 --prepare",
    ],
)
def test_no_output_replaces_a_file_of_weights(line, tmp_path, work, capsys):
    source, data = with_external_data(affine(), tmp_path), tmp_path / "w.data"
    before = data.read_bytes()
    for _ in ("miss", "hit"):
        assert main([*line.split(), str(data), str(source)]) == 1
        assert "would overwrite" in capsys.readouterr().err
    assert (data.read_bytes(), work.programs) == (before, 1)


def test_nor_does_a_bundle_or_imported_ir(tmp_path, capsys):
    source, data = with_external_data(affine(), tmp_path), tmp_path / "w.data"
    (text := tmp_path / "model.mlir").write_text(IN_A_FILE)
    before = data.read_bytes(), source.read_bytes()
    for model in (source, text):
        with pytest.raises(rocfuse.Error, match="would overwrite"):
            rocfuse.tune(model, "gfx942", prepare=data)
    for output in (data, source):
        assert opt_job.run([str(source), "-o", str(output)]) == 1
        assert "would overwrite" in capsys.readouterr().err
    assert (data.read_bytes(), source.read_bytes()) == before


def naming_an_unread_file(holder, location):
    spare = onnx.numpy_helper.from_array(W, "spare")
    onnx.external_data_helper.set_external_data(spare, location)
    spare.ClearField("raw_data")
    model = affine()
    if holder == "initializer":
        model.graph.initializer.append(spare)
    else:
        constant = onnx.helper.make_node("Constant", [], ["spare"], value=spare)
        opsets = model.opset_import
        model.functions.append(
            onnx.helper.make_function("local", "Unused", [], ["spare"], [constant], opsets)
        )
    return model.SerializeToString()


@pytest.mark.parametrize("holder", ["initializer", "function", "hip"])
def test_a_file_of_weights_that_nothing_reads_is_kept_too(holder, tmp_path, work, capsys):
    (data := tmp_path / "w.data").write_bytes(W.tobytes())
    if holder == "hip":
        (source := tmp_path / "model.mlir").write_text(IN_A_FILE.replace("%x, %w", "%x, %x"))
    else:
        (source := tmp_path / "model.onnx").write_bytes(naming_an_unread_file(holder, "w.data"))
    for _ in ("miss", "hit"):
        assert main(["compile", "--arch=gfx942", str(source), "-o", str(data)]) == 1
        assert "would overwrite" in capsys.readouterr().err
    assert opt_job.run([str(source), "-o", str(data)]) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert (data.read_bytes(), work.programs) == (W.tobytes(), 1)


def test_an_unread_name_that_no_file_can_have_stops_no_output(tmp_path):
    (source := tmp_path / "model.onnx").write_bytes(naming_an_unread_file("initializer", "w\0"))
    assert main(["compile", "--arch=gfx942", str(source), "-o", f"{source}.rocfuse"]) == 0
    assert result(rocfuse.load(f"{source}.rocfuse")) == (X * 2 + W).tolist()


def test_a_page_does_not_replace_the_plan(path, capsys):
    plan = path.with_name("plan.json")
    assert main(["explain", str(path), f"--save-plan={plan}"]) == 0
    assert main(["explain", str(path), f"--plan={plan}", f"--html={plan}"]) == 1
    assert "would overwrite" in capsys.readouterr().err and json.loads(plan.read_text())


def test_a_symbols_range_is_part_of_the_key(work):
    ranges = [(1, 2, 8), (1, 2, 9), (1, 4, 8), (2, 2, 8)]
    keys = {callers_key("", Options.of(symbols={"n": given})) for given in ranges}
    assert len(keys) == len(ranges)
    model = affine(shape=["n", 4096])
    cold, warm = (rocfuse.compile(model, symbols={"n": ranges[0]}) for _ in range(2))
    assert (warm.manifest, work.programs) == (cold.manifest, 1)


def test_a_hosts_rows_are_part_of_the_key_in_any_sequence():
    class Rows(UserList):
        __repr__ = object.__repr__

    rows = Rows([Pointwise("acme.f", "x", "x + 1")])
    before = callers_key("", Options.of(ops=rows))
    rows[0] = Pointwise("acme.f", "x", "x + 2")
    assert callers_key("", Options.of(ops=rows)) != before
