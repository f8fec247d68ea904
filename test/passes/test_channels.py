"""A wide convolution whose channels are filled up to whole vectors."""

import numpy as np
import pytest
from support.onnx_models import model_of, node, normal, on_onnxruntime

import rocfuse
from rocfuse.passes.rewrites import channels


@pytest.mark.parametrize("least", [0, channels.LEAST_PRODUCTS])
def test_a_large_one_loads_its_joined_image_in_vectors(least, monkeypatch):
    monkeypatch.setattr(channels, "LEAST_PRODUCTS", least)
    inputs = {"x": normal(1, 64, 9), "pitch": normal(1, 1, 9)}
    nodes = [node("Concat", "x pitch", "both", axis=1), node("Conv", "both w b", pads=[1, 1])]
    model = model_of(nodes, inputs, initializers={"w": normal(64, 65, 3), "b": normal(64)})
    program = rocfuse.compile(model, "gfx942", cache=False)
    [actual], [expected] = program.run(inputs, "sim"), on_onnxruntime(model, inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
    stored = [x.shape for x in program.manifest.types("workspace").values()]
    assert ((1, 9, 72) in stored) == (least == 0)
