"""Real models under the reference evaluator and the simulator, against onnxruntime.

They are read from the folder that ROCFUSE_TEST_MODELS names, which benchmarks/export_models.py
fills.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import on_onnxruntime, on_reference

import rocfuse

pytestmark = pytest.mark.large

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.normal(size=(1, 3, 224, 224)).astype(np.float32)
TOKENS = RANDOM.integers(0, 30_000, (1, 128))
POSITIONS = np.arange(128)[None]

INPUTS = {
    "resnet18": {"input": IMAGE},
    "resnet50": {"pixel_values": IMAGE},
    "minilm": {
        "input_ids": TOKENS,
        "attention_mask": (POSITIONS < 100).astype(np.int64),
        "token_type_ids": (POSITIONS > 50).astype(np.int64),
    },
    "vit": {"pixel_values": IMAGE},
    "distilgpt2": {"input_ids": TOKENS},
    "whisper_encoder": {"input_features": RANDOM.normal(size=(1, 80, 3000)).astype(np.float32)},
}


def path_of(name):
    if "ROCFUSE_TEST_MODELS" not in os.environ:
        pytest.skip("set ROCFUSE_TEST_MODELS to a folder made by benchmarks/export_models.py")
    return Path(os.environ["ROCFUSE_TEST_MODELS"]) / f"{name}.onnx"


def assert_agrees(outputs, source, inputs, tolerance=1e-4):
    [actual], [expected] = outputs, on_onnxruntime(source, inputs)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("name", INPUTS)
def test_the_import_computes_what_onnxruntime_does(name):
    path, inputs = path_of(name), INPUTS[name]
    shapes = {key: x.shape for key, x in inputs.items()}
    assert_agrees(on_reference(path, inputs, shapes), path, inputs)


def saved(source, dtype, folder):
    rocfuse.compile(source, dtype=dtype).save(folder / "model.rocfuse")
    return rocfuse.load(folder / "model.rocfuse")


PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), ("f16", 1e-2)])


@PRECISIONS
def test_one_minilm_runs_at_any_batch_and_length(dtype, tolerance, tmp_path):
    path = path_of("minilm")
    program = saved(path, dtype, tmp_path)
    assert program.symbols["sequence_length"] == (0, 128, 512)
    assert len(program.report()["launches"]) <= 46
    for batch, length in [(1, 1), (1, 7), (2, 61), (1, 257)]:
        places, lengths = np.arange(length), length - 9 * np.arange(batch)[:, None]
        inputs = {
            "input_ids": RANDOM.integers(0, 30_000, (batch, length)),
            "attention_mask": (places < lengths).astype(np.int64),
            "token_type_ids": (places > lengths // 2).astype(np.int64),
        }
        assert_agrees(program.run(inputs, device="sim"), path, inputs, tolerance)


@PRECISIONS
def test_one_resnet_runs_at_any_batch_and_image_size(dtype, tolerance, tmp_path):
    model = onnx.load(path_of("resnet18"))
    image, logits = (
        x[0].type.tensor_type.shape.dim for x in (model.graph.input, model.graph.output)
    )
    image[0].dim_param = logits[0].dim_param = "batch"
    image[2].dim_param, image[3].dim_param = "height", "width"
    program = saved(model, dtype, tmp_path)
    assert len(program.report()["launches"]) <= 26
    for shape in [(1, 3, 1, 1), (1, 3, 32, 32), (2, 3, 17, 45)]:
        inputs = {"input": RANDOM.normal(size=shape).astype(np.float32)}
        assert_agrees(program.run(inputs, device="sim"), model, inputs, tolerance)
