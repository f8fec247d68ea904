"""Products, convolutions and attention with given configs, as machine code against NumPy.

The factors of products are small integers, so every sum is exact and one wrong element shows.
"""

import numpy as np
import pytest
from support.checked import conv, with_config
from support.emulator.driver import EmulatedGpu
from support.graphs import graph

import rocfuse
from rocfuse.datatypes import DType

SMALL = "mPerBlock=32,nPerBlock=32,kPerBlock=32,numWaves=2"
MEDIUM = "mPerBlock=64,nPerBlock=64,kPerBlock=32,numWaves=4"
on_cdna = pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(DType(dtype).numpy)


def run(arch, config, body, *inputs):
    """The result, and the text of the instructions that ran."""
    gpu = EmulatedGpu(arch)
    with rocfuse.compile(with_config(graph(body, *inputs), config, arch), arch=arch) as program:
        named = dict(zip(program.inputs, inputs))
        [result] = gpu.run(program, named)
        if program.manifest.types("flags"):  # each run must leave them ready for the next
            assert gpu.run(program, named)[0].tobytes() == result.tobytes()
    return result, "\n".join(x.text for x in gpu.executed)


def assert_exact(result, wanted):
    np.testing.assert_array_equal(result.astype(float), wanted.astype(result.dtype).astype(float))


def multiply(arch, keys, m, n, k, dtype="f16", layout="nt"):
    """`layout` says of each operand whether it is transposed."""
    a, b = integers(dtype, m, k), integers(dtype, k, n)
    stored = (x.T.copy() if form == "t" else x for x, form in zip((a, b), layout))

    def body(builder, *operands):
        turned = {f"trans{name}": int(form == "t") for name, form in zip("AB", layout)}
        return builder.op("hip.gemm", *operands, None, **turned)

    result, executed = run(arch, f"contract:v1:{keys}", body, *stored)
    assert_exact(result, a.astype(float) @ b.astype(float))
    return executed


def convolve(arch, keys, channels, stride):
    """3x3 and padded, on two channels-last images."""
    images, filters = integers("f16", 2, 9, 7, channels), integers("f16", 40, 3, 3, channels)

    def body(builder, *operands):
        x, w = (builder.transpose(operand, (0, 3, 1, 2)) for operand in operands)
        return builder.transpose(conv(builder, x, w, stride=stride, pad=1), (0, 2, 3, 1))

    result, executed = run(arch, f"contract:v1:{keys}", body, images, filters)
    padded = np.pad(images.astype(float), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    assert_exact(result, np.einsum("nhwcij,fijc->nhwf", windows[:, ::stride, ::stride], filters))
    return executed


def attend(arch, keys, length, size, causal, dtype="f16"):
    inputs = np.random.default_rng(0).standard_normal((3, 1, 1, length, size))
    inputs = inputs.astype(DType(dtype).numpy)

    def body(builder, *operands):
        return builder.op("rocfuse.attention", *operands, scale=size**-0.5, causal=causal)

    result, executed = run(arch, f"attention:v1:{keys}", body, *inputs)
    q, k, v = inputs.astype(float)
    shares = np.exp(q @ k.mT * size**-0.5) * (np.tri(length) if causal else 1)
    wanted, limit = shares @ v / shares.sum(-1, keepdims=True), {"f16": 2e-3, "bf16": 1.6e-2}[dtype]
    np.testing.assert_allclose(result.astype(float), wanted, limit, limit, equal_nan=False)
    return executed


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_a_large_tile_with_ragged_edges(arch, layout):
    keys = "mPerBlock=128,nPerBlock=128,kPerBlock=32,kpack=2,numWaves=4,numStages=2"
    multiply(arch, keys, 136, 120, 200, layout=layout)


def test_odd_extents(arch):
    multiply(arch, f"{MEDIUM},numStages=2", 67, 45, 131, layout="nn")


@on_cdna
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_32x32_instructions(arch, dtype):
    keys = f"{MEDIUM},matrixInstrNonkdim=32,numStages=2"
    assert "32x32" in multiply(arch, keys, 70, 64, 96, dtype, "nn")


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ("splitKFactor=10", "f16"),
        ("splitKFactor=10", "f32"),
        ("splitKFactor=4,fixupKernel=1", "f16"),
        ("streamK=1,workgroups=7", "bf16"),
    ],
)
def test_workgroups_that_share_a_tile(arch, keys, dtype):
    multiply(arch, f"{SMALL},numStages=2,{keys}", 72, 48, 320, dtype)


def test_waves_along_k_in_workgroups_that_stay_on(arch):
    keys = "mPerBlock=32,nPerBlock=32,kPerBlock=64,numStages=2,wavesAlongK=2,workgroups=4"
    multiply(arch, keys, 72, 64, 264)


@pytest.mark.parametrize(("channels", "stride"), [(32, 1), (24, 2)])
def test_a_padded_convolution(arch, channels, stride):
    convolve(arch, f"{MEDIUM},numStages=2", channels, stride)


@pytest.mark.parametrize("keys", ["numStages=1", "numStages=2,holdQueries=1", "splitKFactor=2"])
def test_attention(arch, keys):
    attend(arch, f"mPerBlockG0=64,nPerBlockG0=32,{keys}", 150, 64, causal=True)
