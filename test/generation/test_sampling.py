"""The distributions that the sampler's kernels draw from."""

import numpy as np
import onnx
import pytest

import rocfuse
from rocfuse.generation import Sampling
from rocfuse.generation.nodes import Nodes

CHANCES = np.array([0.05, 0.3, 0, 0.1, 0.25, 0.02, 0.2, 0.08])
ROWS = 1000


def draw(sampling, logits, **options):
    model = onnx.helper.make_model(
        onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 13)]
    )
    add = Nodes(model)
    add.output(sampling.choose(add, add.input("logits", onnx.TensorProto.FLOAT, logits.shape)))
    inputs = {name: np.array(x, np.float64) for name, x in sampling.inputs.items()}
    program = rocfuse.compile(model, "gfx1151", **options)
    return program.run({"logits": logits, **inputs}, "sim", seed=5)[0][:, 0]


@pytest.mark.parametrize(
    ("sampling", "kept", "dtype"),
    [
        (Sampling(0), [1], None),
        (Sampling(1e-300), [1], "f16"),
        (Sampling(2), range(8), None),
        (Sampling(0.5, top_k=3), [1, 4, 6], None),
        (Sampling(top_k=100, top_p=0.8), [1, 4, 6, 3], None),
        (Sampling(top_p=1e-300), [1], None),
        # Top-p counts after the temperature, and within what top-k has left.
        (Sampling(0.5, top_p=0.7), [1, 4], "f16"),
        (Sampling(top_k=3, top_p=0.7), [1, 4], None),
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_they_should_be(sampling, kept, dtype):
    with np.errstate(divide="ignore"):
        logits = np.tile(np.log(CHANCES, dtype=np.float32) + 50, (ROWS, 1))
    counts = np.bincount(draw(sampling, logits, dtype=dtype), minlength=8)
    chances = np.zeros(8)
    chances[kept] = CHANCES[kept] ** (1 / sampling.temperature) if len(kept) > 1 else 1
    chances /= chances.sum()
    assert (abs(counts - ROWS * chances) <= 3.5 * np.sqrt(ROWS * chances * (1 - chances))).all()


@pytest.mark.parametrize(
    "bad",
    [{"temperature": x} for x in (-1, np.nan, np.inf, "1")]
    + [{"top_k": x} for x in (0, 1.5)]
    + [{"top_p": x} for x in (0, 1.1, np.nan)],
    ids=str,
)
def test_bad_settings_are_named(bad):
    with pytest.raises(rocfuse.Error, match=next(iter(bad)).replace("_", "-")):
        Sampling(**bad)
