"""A model reads nothing outside its folder by any name, and no more than the limits."""

import os
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.onnx_models import constant, graph_of, model_of, node

import rocfuse
from rocfuse.storage import model_files
from rocfuse.tools import opt
from rocfuse.types import limits

WEIGHTS = np.arange(1, 7, dtype=np.float32)
T = "tensor<6xf32>"


def hip_text(source):
    return f"""func.func @main_graph(%c: !hip.context, %x: {T}) -> {T} {{
      %w = hip.constant {{{source}, size = 24}} : {T}
      %y = hip.add(%c) ins(%x, %w : {T}, {T}) outs(%x : {T}) -> {T}
      return %y : {T}
    }}"""


def external(location, name="w"):
    tensor = numpy_helper.from_array(WEIGHTS, name)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


def onnx_model(place, location):
    """y = x + w, with `w` stored in one of the places where ONNX can have a tensor."""
    w = external(location)
    nodes, functions = [], []
    match place:
        case "attribute":
            nodes = [node("Constant", "", "w", value=w)]
        case "sparse attribute":
            sparse = helper.make_sparse_tensor(w, numpy_helper.from_array(np.arange(6)), [6])
            nodes = [node("Constant", "", "w", sparse_value=sparse)]
        case "subgraph":
            branch = graph_of([node("Identity", "v", "u")], outputs="u")
            branch.initializer.append(external(location, "v"))
            nodes = [
                constant("c", True),
                node("If", "c", "w", then_branch=branch, else_branch=branch),
            ]
        case "function" | "function default":
            body, defaults = node("Constant", "", "v", value=w), []
            if place == "function default":
                body.attribute[0].ClearField("t")
                body.attribute[0].ref_attr_name = "given"
                defaults = [helper.make_attribute("given", w)]
            opsets = [helper.make_opsetid("", 21)]
            functions = [
                helper.make_function("local", "W", [], ["v"], [body], opsets, [], defaults)
            ]
            nodes = [node("W", "", "w", domain="local")]
    model = model_of([*nodes, node("Add", "x w")], {"x": (6,)}, functions=functions)
    if place == "initializer":
        model.graph.initializer.append(w)
    return model


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my model"
    for weights in (
        folder / "sub" / "w.bin",
        tmp_path / "w.bin",
        tmp_path / "my model 2" / "w.bin",
    ):
        weights.parent.mkdir(parents=True, exist_ok=True)
        WEIGHTS.tofile(weights)
    links = {"link": "../w.bin", "up": "..", "loop": "loop", "near": "sub/w.bin"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    return folder


def saved(folder, place, location):
    if place == "hip":
        text = hip_text(f'location = "{location}", offset = 0'.replace("\0", r"\00"))
        (path := folder / "model.mlir").write_text(text)
    else:
        (path := folder / "model.onnx").write_bytes(onnx_model(place, location).SerializeToString())
    return path


PLACES = (
    "initializer",
    "attribute",
    "sparse attribute",
    "subgraph",
    "function",
    "function default",
)
OUTSIDE = "outside the model's folder"


@pytest.mark.parametrize("place", ["hip", *PLACES])
def test_weights_come_only_from_inside_the_folder(folder, place, cache_folder):
    program = rocfuse.compile(saved(folder, place, "sub/../near"))
    np.testing.assert_array_equal(program.run([WEIGHTS], "sim")[0], 2 * WEIGHTS)
    for location, cause in {
        "../w.bin": OUTSIDE,
        "../absent.bin": OUTSIDE,
        "sub/../../w.bin": OUTSIDE,
        "../my model 2/w.bin": OUTSIDE,
        str(folder.parent / "w.bin"): OUTSIDE,
        "link": OUTSIDE,
        "up/w.bin": OUTSIDE,
        "loop/../link": "symbolic links|outside",
        "absent/../link": OUTSIDE,
        "loop": "symbolic links",
        "pipe": "not a regular file",
        "sub": "not a regular file",
        "near\0": "null",
        "n" * 5000: "too long",
    }.items():
        with pytest.raises(rocfuse.Error, match=cause):
            rocfuse.compile(saved(folder, place, location))


@pytest.mark.parametrize("place", ["hip", "initializer"])
def test_a_cached_program_does_not_excuse_a_link_that_now_leads_out(folder, place, cache_folder):
    rocfuse.compile(path := saved(folder, place, "near"))
    (folder / "link").replace(folder / "near")
    with pytest.raises(rocfuse.Error, match=OUTSIDE):
        rocfuse.compile(path)


def test_a_model_on_standard_input_has_no_folder():
    with pytest.raises(rocfuse.Error, match=OUTSIDE):
        model_files.read_extent(model_files.Extent("null", 0, 0), [Path("/dev/stdin").parent])


def test_an_address_is_never_read(tmp_path, capfd):
    for address in (WEIGHTS.ctypes.data, 8):
        (path := tmp_path / "model.mlir").write_text(hip_text(f"memory_address = {address}"))
        with pytest.raises(rocfuse.Error, match=r"2:12: error: .*another process's memory"):
            rocfuse.compile(path, dtype="f16")
        assert opt.main([str(path), "--simplify", "--fuse", "--compile-kernels"]) == 0
        assert f"memory_address = {address} " in capfd.readouterr().out


def test_weights_may_outnumber_the_files_that_can_be_open(folder):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        arrays = [
            model_files.read_extent(model_files.Extent("near", 4, 20), [folder])
            for _ in range(1000)
        ]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert {array.tobytes() for array in arrays} == {WEIGHTS[1:].tobytes()}
    assert not arrays[0].flags.writeable


@pytest.mark.parametrize("place", ["hip", "initializer"])
def test_a_program_does_not_change_with_its_file_of_weights(folder, place, cache_folder):
    path, data = saved(folder, place, "near"), folder / "near"
    programs = [rocfuse.compile(path) for _ in ("miss", "hit")]
    for contents in ((-WEIGHTS).tobytes(), b""):
        data.write_bytes(contents)  # in place, as cp does it
        for program in programs:
            np.testing.assert_array_equal(program.run([WEIGHTS], "sim")[0], 2 * WEIGHTS)


@pytest.mark.parametrize("suffix", [".onnx", ".mlir"])
def test_a_compile_holds_external_weights_once(tmp_path, suffix, cache_folder):
    count = 1 << 23
    np.ones(count, np.float32).tofile(tmp_path / "w.bin")
    if suffix == ".onnx":
        model = model_of([node("Add", "x w")], {"x": (count,)})
        model.graph.initializer.append(external("w.bin"))
        model.graph.initializer[0].dims[0] = count
        contents = model.SerializeToString()
    else:
        text = hip_text('location = "w.bin", offset = 0').replace("<6x", f"<{count}x")
        contents = text.replace("size = 24", f"size = {4 * count}").encode()
    (path := tmp_path / f"model{suffix}").write_bytes(contents)
    rocfuse.compile(path, cache=False)  # for the imports
    for _ in ("miss", "hit"):
        tracemalloc.start()
        try:
            rocfuse.compile(path).save(os.devnull)
            assert 4 * count < tracemalloc.get_traced_memory()[1] < 6 * count
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "most"),
    [
        ("a.mlir", b"", limits.MOST_TEXT_BYTES),
        ("a.mlirbc", model_files.BYTECODE_MAGIC, limits.MOST_BYTECODE_BYTES),
        ("a.onnx", b"", limits.MOST_ONNX_BYTES),
    ],
)
def test_a_file_that_is_too_large_is_refused_unread(tmp_path, capfd, name, start, most):
    (path := tmp_path / name).write_bytes(start)
    os.truncate(path, most + 1)  # a hole, which takes no room
    message = f"larger than the limit of {most >> 30} GiB"
    with pytest.raises(rocfuse.Error, match=message) as caught:
        rocfuse.compile(path)
    assert caught.value.where == str(path)
    assert opt.main([str(path)]) == 1
    assert message in capfd.readouterr().err


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MOST_TEXT_BYTES", 1 << 22)
    with pytest.raises(rocfuse.Error, match="larger than the limit"):
        rocfuse.compile("/dev/zero")
