"""Two published text-to-speech models, whole, against onnxruntime."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from support.graphs import ARCHITECTURES
from support.onnx_models import node, onnxruntime_session

import rocfuse

pytestmark = pytest.mark.large

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def spills_of(program):
    kernels = program.manifest.kernels.values()
    return {x.name: x.resources.scratch_bytes for x in kernels if x.resources.scratch_bytes}


def decibels_apart(a, b):
    """The mean difference of two spectrograms, which are floored at 60 dB under their peak."""
    frames = np.lib.stride_tricks.sliding_window_view(np.concatenate([a, b]), 1024, axis=1)
    levels = np.abs(np.fft.rfft(frames[:, ::256] * np.hanning(1024)))
    first, second = 20 * np.log10(levels + levels[1].max() / 1000)
    return np.abs(first - second).mean()


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("model", [KOKORO, PIPER], ids=["kokoro", "piper"])
def test_it_compiles_with_no_options_and_no_spills(model, arch):
    assert not spills_of(rocfuse.compile(hf_hub_download(*model), arch=arch))


def test_piper_without_noise_matches_every_sample():
    path = hf_hub_download(*PIPER)
    program, session = rocfuse.compile(path), onnxruntime_session(path)
    for ids in ([1, 20, 2], [1, 0, 59, 0, 24, 2]):
        inputs = {
            "input": np.int64([ids]),
            "input_lengths": np.int64([len(ids)]),
            "scales": np.float32([0, 0.3, 0]),
        }
        [actual], [expected] = program.run(inputs, "sim"), session.run(None, inputs)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5, strict=True)


def with_factors_in_f16(path):
    """The model in f32, but for the factors of its products, which any f16 Program must round."""
    model, nodes = onnx.load(path), []
    for original in model.graph.node:
        if original.op_type in ("Conv", "ConvTranspose", "Gemm", "LSTM", "MatMul"):
            for number in range(3 if original.op_type == "LSTM" else 2):
                half, whole = (f"{original.output[0]}.{number}.{bits}" for bits in (16, 32))
                nodes.append(node("Cast", original.input[number], half, to=TensorProto.FLOAT16))
                nodes.append(node("Cast", half, whole, to=TensorProto.FLOAT))
                original.input[number] = whole
        nodes.append(original)
    graph = model.graph
    model.graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    return model


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", None), ("gfx1201", "f16")])
def test_kokoro_matches_by_its_spectrogram(arch, dtype):
    """The model reads the phases of bins that hold only rounding errors, so samples cannot match.

    The bound is twice what onnxruntime's own result moves by when the style is rounded to f16.
    In f16, it is a quarter more than that result moves by when the factors of products are rounded.
    The pitch then moves a little, and a running sum of it gives the phases.
    """
    path = hf_hub_download(*KOKORO)
    program, session = rocfuse.compile(path, arch=arch, dtype=dtype), onnxruntime_session(path)
    narrow = onnxruntime_session(with_factors_in_f16(path)) if dtype else None
    assert not spills_of(program)
    style = np.random.default_rng(1).normal(scale=0.1, size=(1, 256)).astype(np.float32)
    for ids in ([0, 50, 83, 54, 156, 31, 0], [0, 65, 156, 87, 0]):
        inputs = {"input_ids": np.int64([ids]), "style": style, "speed": np.float32([1.5])}
        if narrow:
            margin, [moved] = 1.25, narrow.run(None, inputs)
        else:
            rounded = inputs | {"style": style.astype(np.float16).astype(np.float32)}
            margin, [moved] = 2, session.run(None, rounded)
        [actual], [expected] = program.run(inputs, "sim"), session.run(None, inputs)
        assert actual.shape == expected.shape
        ours, own = decibels_apart(actual, expected), decibels_apart(moved, expected)
        print(f"{ours:.2f} dB, and onnxruntime moves by {own:.2f}")
        assert ours <= margin * own
