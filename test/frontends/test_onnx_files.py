"""Model files and their external data."""

import numpy as np
import onnx
import pytest
from support.onnx_models import imported, model_of, node, on_reference

import rocfuse

WEIGHTS = np.arange(600, dtype=np.float32).reshape(20, 30)


def weighted():
    return model_of([node("Neg", "w")], initializers={"w": WEIGHTS})


def saved_apart(folder, **changes):
    """The path of a model whose weights are in `w.bin`, with fields of the reference changed."""
    folder.mkdir(exist_ok=True)
    path, model = folder / "model.onnx", weighted()
    onnx.save(model, path, save_as_external_data=True, location="w.bin")
    for entry in model.graph.initializer[0].external_data:
        entry.value = changes.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_a_module_does_not_change_with_its_external_data(tmp_path):
    module = imported(saved_apart(tmp_path / "my model"))
    with (tmp_path / "my model" / "w.bin").open("r+b") as stream:
        stream.write(np.float32(1).tobytes())
    assert "000000000000803F00000040" in str(module)


def test_a_model_and_its_data_may_both_be_links_into_a_cache(tmp_path):
    saved_apart(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "w.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    np.testing.assert_array_equal(on_reference(tmp_path / "snapshot" / "model.onnx")[0], -WEIGHTS)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_must_be_inside_the_models_folder(tmp_path, way):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(WEIGHTS.tobytes())
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[way]
    path = saved_apart(tmp_path / "model", location=location)
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(rocfuse.Error, match=r"initializer 'w'.*outside the model's folder"):
        imported(path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"location": "gone.bin"}, "'gone.bin', which is missing"),
        ({"location": ""}, "which is missing"),
        ({"offset": "4"}, "past the end"),
        ({"offset": "-4"}, "past the end"),
        ({"offset": "ten"}, "not a number"),
        ({"length": "8"}, "holds 8 bytes, but tensor<20x30xf32> needs 2400"),
    ],
)
def test_a_bad_reference_to_external_data_is_refused(tmp_path, changes, words):
    with pytest.raises(rocfuse.Error, match=words):
        imported(saved_apart(tmp_path, **changes))


def test_a_model_in_memory_cannot_name_a_file(tmp_path):
    model = onnx.load(saved_apart(tmp_path), load_external_data=False)
    with pytest.raises(rocfuse.Error, match="pass the model's path"):
        imported(model)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (None, "cannot read the model: No such file"),
        (b"", "not a complete ONNX model"),
        (b"func.func @main_graph() {}", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (weighted().SerializeToString()[:900], "damaged or cut short"),
        (weighted().SerializeToString().replace(b"Neg", b"N\xffg"), "not valid UTF-8"),
    ],
    ids=["missing", "empty", "text", "pointer", "truncated", "garbled"],
)
def test_a_file_that_is_no_model_is_refused(tmp_path, contents, words):
    path = tmp_path / "model.onnx"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(rocfuse.Error, match=words) as caught:
        imported(path)
    assert caught.value.where == str(path)
