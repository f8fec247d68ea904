"""Products, convolutions and attention with given configs, as machine code against NumPy.

The factors of products are small integers, so every sum is exact and one wrong element shows.
"""

import re

import numpy as np
import pytest
from support.attention import OWN, large_default
from support.checked import conv
from support.emulator.driver import EmulatedGpu
from support.graphs import graph

import rocfuse
from rocfuse.dialects import constants, dispatch
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType

SMALL = "mPerBlock=32,nPerBlock=32,kPerBlock=32,numWaves=2"
MEDIUM = "mPerBlock=64,nPerBlock=64,kPerBlock=32,numWaves=4"
on_cdna = pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
with_direct_loads = pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
off_and_on = pytest.mark.parametrize("switch", [0, 1])


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(DType(dtype).numpy)


def configured(result, config):
    result.owner.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config)
    return result


def run(arch, body, *inputs):
    """The result, and the text of the instructions that ran."""
    gpu = EmulatedGpu(arch)
    with rocfuse.compile(graph(body, *inputs), arch=arch) as program:
        first = program.manifest.launches[0].kernel
        assert program.report()["kernels"][first]["config_origin"] == "given"
        named = dict(zip(program.inputs, inputs))
        [result] = gpu.run(program, named)
        if program.manifest.types("flags"):  # each run must leave them ready for the next
            assert gpu.run(program, named)[0].tobytes() == result.tobytes()
    return result, "\n".join(x.text for x in gpu.executed)


def loads_directly(executed):
    return re.search(r"load_lds| lds\b", executed) is not None


def assert_exact(result, wanted):
    np.testing.assert_array_equal(result.astype(float), wanted.astype(result.dtype).astype(float))


def multiply(arch, keys, m, n, k, dtype="f16", layout="nt"):
    """`layout` says of each operand whether it is transposed."""
    a, b = integers(dtype, m, k), integers(dtype, k, n)
    stored = (x.T.copy() if form == "t" else x for x, form in zip((a, b), layout))

    def body(builder, *operands):
        turned = {f"trans{name}": int(form == "t") for name, form in zip("AB", layout)}
        return configured(builder.op("hip.gemm", *operands, None, **turned), f"contract:v1:{keys}")

    result, executed = run(arch, body, *stored)
    assert_exact(result, a.astype(float) @ b.astype(float))
    return executed


def convolve(arch, keys, channels, stride, cuts=()):
    """3x3 and padded, on two channels-last images. Their channels may arrive in parts."""
    images, filters = integers("f16", 2, 9, 7, channels), integers("f16", 40, 3, 3, channels)

    def body(builder, *parts):
        operands = builder.concat(parts, 3), constants.create(filters, "w")
        x, w = (builder.transpose(y, (0, 3, 1, 2)) for y in operands)
        y = configured(conv(builder, x, w, stride=stride, pad=1), f"contract:v1:{keys}")
        return builder.transpose(y, (0, 2, 3, 1))

    result, executed = run(arch, body, *(x.copy() for x in np.split(images, cuts, 3)))
    padded = np.pad(images.astype(float), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    assert_exact(result, np.einsum("nhwcij,fijc->nhwf", windows[:, ::stride, ::stride], filters))
    return executed


def attend(arch, keys, length, size, causal, dtype="f16"):
    inputs = np.random.default_rng(0).standard_normal((3, 1, 1, length, size))
    inputs = inputs.astype(DType(dtype).numpy)

    def body(builder, *operands):
        y = builder.op("rocfuse.attention", *operands, scale=size**-0.5, causal=causal)
        return configured(y, f"attention:v1:{keys}")

    result, executed = run(arch, body, *inputs)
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


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201"])
@pytest.mark.parametrize(("channels", "stride", "cuts"), [(32, 1, (16,)), (3, 2, ())])
def test_a_convolution_from_patches(arch, channels, stride, cuts):
    keys = f"{SMALL},numStages=3,patchWidth=8,patchChannels={min(channels + 5, 16)}"
    convolve(arch, keys, channels, stride, cuts)


@pytest.mark.parametrize(
    "keys", ["numStages=1", "numStages=2,holdQueries=1", "splitKFactor=2", "wavesAlongK=2"]
)
def test_attention(arch, keys):
    attend(arch, f"mPerBlockG0=64,nPerBlockG0=32,{keys}", 150, 64, causal=True)


@off_and_on
def test_buffer_loads(arch, switch):
    keys = f"{MEDIUM},numStages=2,useAsyncCopy=0,useBufferOps={switch}"
    for executed in (multiply(arch, keys, 72, 56, 136), convolve(arch, keys, 32, 1)):
        assert ("buffer_load" in executed) == switch


@with_direct_loads
@off_and_on
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_loads_straight_to_lds(arch, switch, stages):
    """With buffer loads and without. Only those can fill an edge with zeros."""
    keys = f"{MEDIUM},numStages={stages},useAsyncCopy=1,useBufferOps={switch}"
    assert loads_directly(multiply(arch, keys, 64, 128, 224))
    multiply(arch, keys, 72, 56, 136, layout="nn")


@with_direct_loads
@off_and_on
def test_padding_with_and_without_loads_straight_to_lds(arch, switch):
    keys = f"{MEDIUM},numStages=3,useAsyncCopy={switch}"
    assert loads_directly(convolve(arch, keys, 32, 2)) == switch


@with_direct_loads
@pytest.mark.parametrize(("switch", "cuts"), [(1, [32]), (0, [32]), (1, [8, 48])])
def test_an_image_in_parts(arch, switch, cuts):
    executed = convolve(arch, f"{MEDIUM},numStages=3,useAsyncCopy={switch}", 64, 2, cuts)
    assert loads_directly(executed) == switch


@pytest.mark.parametrize(
    ("stages", "depth"), [(1, 72), (3, 64), (3, 232), (4, 88), (4, 104), (4, 256)]
)
def test_stages_through_registers(arch, stages, depth):
    multiply(arch, f"{MEDIUM},numStages={stages},useAsyncCopy=0", 72, 56, depth)


@off_and_on
@pytest.mark.parametrize("stages", [2, 3])
def test_ping_pong(arch, switch, stages):
    keys = "mPerBlock=128,nPerBlock=64,kPerBlock=64,numWaves=8"
    keys += f",numStages={stages},useBlockPingpong={switch}"
    assert "s_setprio" in multiply(arch, keys, 136, 64, 328) or not switch


def test_ping_pong_in_a_workgroup_that_stays_on(arch):
    keys = f"{MEDIUM},numStages=2,useBlockPingpong=1,streamK=1,workgroups=3"
    multiply(arch, keys, 72, 72, 232)


@on_cdna
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_the_largest_tile(arch, layout):
    keys = "mPerBlock=256,nPerBlock=256,kPerBlock=64,kpack=2,numWaves=8,numStages=2"
    multiply(arch, keys, 264, 248, 200, layout=layout)


@pytest.mark.parametrize(
    ("arch", "instruction"), [("gfx950", "ds_read_b64_tr_b16"), ("gfx1201", "global_load_tr_b128")]
)
@pytest.mark.parametrize(("layout", "dtype"), [("nn", "f16"), ("tt", "bf16"), ("tn", "f16")])
def test_transposing_loads(arch, instruction, layout, dtype):
    assert instruction in multiply(arch, f"{MEDIUM},numStages=2", 64, 128, 160, dtype, layout)
    multiply(arch, f"{MEDIUM},numStages=2", 72, 56, 136, dtype, layout)


def test_every_tile_is_computed_when_tiles_are_ordered_by_chiplet(arch):
    multiply(arch, "mPerBlock=16,nPerBlock=16,kPerBlock=32,numWaves=1", 16 * 19, 16 * 17, 32)


@on_cdna
@pytest.mark.parametrize(("causal", "dtype"), [(True, "f16"), (False, "bf16")])
def test_attention_with_32x32_instructions(arch, causal, dtype):
    keys = "mPerBlockG0=128,nPerBlockG0=64,matrixInstrNonkdim=32,numStages=2,holdQueries=1"
    assert "32x32" in attend(arch, keys, 200, 128, causal, dtype)


@pytest.mark.parametrize(("size", "dtype"), [(128, "f16"), (192, "bf16")])
def test_attention_with_the_defaults_of_large_problems(arch, size, dtype):
    keys = str(large_default(arch, size, dtype)).removeprefix(OWN)
    attend(arch, keys, 200, size, causal=True, dtype=dtype)


@with_direct_loads
@off_and_on
def test_attention_with_and_without_loads_straight_to_lds(arch, switch):
    keys = f"mPerBlockG0=64,nPerBlockG0=32,numStages=2,useAsyncCopy={switch}"
    assert loads_directly(attend(arch, keys, 150, 64, causal=True)) == switch


@pytest.mark.parametrize(
    ("dtype", "left", "right", "starts_again"),
    [
        ("f16", -24, 4, False),
        ("f16", -24, 12, True),
        ("bf16", 0, 0, False),
        ("bf16", -133, 90, True),
    ],
)
def test_gfx90a_guards_subnormals(dtype, left, right, starts_again):
    """The emulator flushes nothing, so it also matters which instructions ran."""
    x, y = integers(dtype, 37, 88), integers(dtype, 88, 24)
    x, y = ((z.astype(float) * 2.0**power).astype(z.dtype) for z, power in ((x, left), (y, right)))

    def body(builder, *operands):
        return configured(builder.op("hip.matmul", *operands), f"contract:v1:{SMALL}")

    result, executed = run("gfx90a", body, x, y)
    assert_exact(result, x.astype(float) @ y.astype(float))
    assert ("v_mfma_f32_16x16x4f32" in executed) == starts_again


@pytest.mark.parametrize(("key", "starts_again"), [(1, False), (100, True)])
def test_gfx90a_guards_attention(key, starts_again):
    """The values are subnormal, and one element of one key may be too large for its guard."""
    q, k, v = (integers("f16", 1, 1, 40, 16) * np.float16(x) for x in (0.25, -0.25, 2**-18))
    q[..., 3], k[..., 20, 3] = -(2.0**-12), key

    def body(builder, *operands):
        return configured(builder.op("rocfuse.attention", *operands, scale=1.0), OWN + "numWaves=2")

    result, executed = run("gfx90a", body, q, k, v)
    shares = np.exp(q.astype(float) @ k.astype(float).mT)
    wanted = shares @ v.astype(float) / shares.sum(-1, keepdims=True)
    np.testing.assert_allclose(result.astype(float), wanted, 0, 2**-24, equal_nan=False)
    assert ("v_mfma_f32_16x16x4f32" in executed) == starts_again
