"""Real models under the reference evaluator, against onnxruntime.

They are read from the folder that ROCFUSE_TEST_MODELS names, which benchmarks/export_models.py
fills.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from support.onnx_models import on_onnxruntime, on_reference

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


@pytest.mark.parametrize("name", INPUTS)
def test_the_import_computes_what_onnxruntime_does(name):
    if "ROCFUSE_TEST_MODELS" not in os.environ:
        pytest.skip("set ROCFUSE_TEST_MODELS to a folder made by benchmarks/export_models.py")
    path, inputs = Path(os.environ["ROCFUSE_TEST_MODELS"]) / f"{name}.onnx", INPUTS[name]
    [actual] = on_reference(path, inputs, {key: x.shape for key, x in inputs.items()})
    [expected] = on_onnxruntime(path, inputs)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()
