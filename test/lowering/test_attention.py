import itertools
import re
from functools import partial

import numpy as np
import pytest
from support.attention import OWN, attention
from support.checked import assembly, checked, counters, only_kernel, with_config
from support.graphs import ARCHITECTURES, graph

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.selftest.recipe import compile_case
from rocfuse.checking.selftest.suites import attention as suite
from rocfuse.dialects import perf_config
from rocfuse.dialects.ops.attention import NAME
from rocfuse.elements.spaces import MatmulShape, Scores
from rocfuse.lowering.families.attention.defaults import attention_config
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

EVERY_UNIT = ("gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90")


def configured(config, arch="gfx942", **options):
    return rocfuse.compile(with_config(attention(**options), config, arch), arch=arch)


CASES = list(suite.cases())


@pytest.mark.parametrize(
    ("recipe", "arch"),
    [
        pytest.param(recipe, arch, id=f"{name}-{arch}", marks=[pytest.mark.large] * bool(turn))
        for number, (name, recipe) in enumerate(CASES)
        for turn in range(len(EVERY_UNIT))
        for arch in [EVERY_UNIT[(number + turn) % len(EVERY_UNIT)]]
    ],
)
def test_every_selftest_case_is_one_right_launch(recipe, arch):
    trial = compile_case(recipe, arch)
    assert not isinstance(trial, str), trial
    assert [launch.kernel for launch in trial.program.manifest.launches] == [
        only_kernel(trial.program).name
    ]
    assert only_kernel(trial.program).kind == "attention"
    [result], [expected] = trial.program.run(trial.inputs, "sim"), trial.expected
    assert compare(result, expected) is None


CONFIGS = [
    "attn:",
    "attn:v6:48,32,16,64,1,1,2,0,1,1,0,0,-1,-1,-1,-1,-1,-1,-1",
    OWN + "mPerBlockG0=64,numWaves=2,numStages=3,holdQueries=1",
    OWN + "numStages=2,workgroups=3,fastExp2=0",
    OWN + "mPerBlockG0=16,splitKFactor=10,workgroups=7,wavesPerEU=2",
]


@pytest.mark.parametrize(
    ("config", "arch", "dtype"),
    [
        *(
            (config, arch, ("f16", "bf16", "f32")[(row + column) % 3])
            for row, config in enumerate(CONFIGS)
            for column, arch in enumerate(EVERY_UNIT)
        ),
        *(
            ("attn:mPerBlockG0=64,matrixInstrNonkdim=32,kpack=2", arch, dtype)
            for arch, dtype in (("gfx90a", "bf16"), ("gfx942", "f32"), ("gfx950", "f16"))
        ),
    ],
)
def test_a_config_is_obeyed(config, arch, dtype):
    module = attention(keys=310, size=40, dtype=dtype, causal=True, diagonal=200)
    program = checked(with_config(module, config, arch), arch)
    wanted, [launch] = perf_config.parse(config), program.manifest.launches
    assert launch.block[0] == wanted.waves * architecture(arch).wave_size
    tiles = 2 * -(-70 // wanted.m) * (-(-40 // wanted.columns) if wanted.columns else 1)
    assert launch.grid[0] == (wanted.workgroups or tiles)


@pytest.mark.parametrize(
    ("arch", "dtype", "keys", "options"),
    [
        ("gfx942", "f16", "numWaves=8,wavesAlongK=4,numStages=2", {"mask": ["70x150xf16"]}),
        ("gfx1151", "bf16", "wavesAlongK=2,splitKFactor=2", {"mask": ["150xi1"], "size": 13}),
        ("gfx90a", "f16", "wavesAlongK=2,holdQueries=1", {"causal": True, "diagonal": -3}),
        ("gfx1201", "f32", "numWaves=2,wavesAlongK=2,nPerBlockG1=16", {"keys": 20}),
    ],
)
def test_layers_of_waves_divide_the_keys_of_many_queries(arch, dtype, keys, options):
    config = f"{OWN}mPerBlockG0=32,nPerBlockG0=64,{keys}"
    checked(with_config(attention(dtype=dtype, **options), config, arch), arch)


@pytest.mark.parametrize("scale", [0.0, -0.3])
@pytest.mark.parametrize("mask", [(), ("150xi1",)])
def test_a_scale_need_not_be_positive(scale, mask):
    checked(attention(scale=scale, mask=mask, causal=True))


def padded(dtype, size=32):
    """With a mask of keys that is computed from integers, as an encoder's is."""

    def body(b, q, k, v, lengths):
        hidden = b.op("hip.less", lengths, b.scalar(0, DType.I64))
        mask = hidden if dtype.is_bool else b.cast(hidden, dtype)
        return b.op(NAME, q, k, v, mask, scale=0.3)

    return graph(body, f"1x2x64x{size}xf16", *[f"1x2x150x{size}xf16"] * 2, "1x1x1x150xi64")


@pytest.mark.parametrize("arch", EVERY_UNIT)
@pytest.mark.parametrize(
    ("dtype", "keys"),
    [(DType.F16, "numStages=2"), (DType.I1, "holdQueries=1"), (DType.F16, "splitKFactor=2")],
)
def test_a_mask_of_keys_is_read_once_for_all_rows(arch, dtype, keys):
    config = f"{OWN}mPerBlockG0=64,nPerBlockG0=64,{keys}"
    program = checked(with_config(padded(dtype), config, arch), arch)
    [counts], [launch] = counters(program), program.manifest.launches
    heads, waves, tiles_of_keys = 2, 4, 3 + 2  # the loop asks for two past the end
    assert counts.arguments[launch.args.index("input3")].accesses <= heads * waves * tiles_of_keys


@pytest.mark.slow
def test_a_mask_of_keys_takes_no_lds_that_would_cost_a_workgroup():
    config = OWN + "mPerBlockG0=64,nPerBlockG0=128,numStages=2,holdQueries=1"
    program = checked(with_config(padded(DType.F16, 64), config, "gfx942"))
    assert only_kernel(program).resources.lds_bytes == 32 * 1024


def test_the_largest_scale_picks_the_best_key():
    program = rocfuse.compile(attention(1, 2, 1, "f32", heads=1, scale=3e38))
    inputs = [np.reshape(x, (1, 1, -1, 1)).astype("f4") for x in ([1], [0.25, 0.5], [3, 7])]
    assert program.run(inputs, "sim")[0].item() == 7


@pytest.mark.parametrize(("queries", "keys", "size"), [(1, 1, 1), (5, 0, 8), (1, 40, 2)])
def test_tiny_extents(queries, keys, size):
    checked(attention(queries, keys, size))


def test_scores_never_reach_memory():
    report = rocfuse.compile(attention(4096, 4096, 64, heads=8)).report()
    assert (len(report["launches"]), report["workspace_bytes"]) == (1, 0)


@pytest.mark.slow
def test_causal_attention_skips_hidden_tiles():
    def multiplies(causal):
        program = configured("attn:", queries=512, keys=512, heads=1, causal=causal)
        return counters(program)[0].matrix_instructions

    assert multiplies(True) < 0.6 * multiplies(False)


@pytest.mark.parametrize("arch", EVERY_UNIT)
def test_a_short_query_splits_a_long_cache(arch):
    [launch] = rocfuse.compile(attention(1, 32768, 128, heads=8), arch=arch).manifest.launches
    assert launch.grid[0] >= 40


@pytest.mark.slow
def test_prologues_and_epilogues_join_the_kernel_and_change_no_bit():
    def body(b, q, k, v, lengths, gate):
        mask = b.op("hip.less", b.integers(range(50)), lengths)
        y = b.op(NAME, b.op("hip.tanh", q), b.transpose(k, (0, 1, 3, 2)), v, mask, scale=0.2)
        return b.op("hip.mul", y, gate), y

    types = "1x2x40x32xf16", "1x2x32x50xf16", "1x2x50x32xf16", "40x1xi64", "32xf16"
    random = np.random.default_rng(0)
    inputs = [random.normal(size=tuple(map(int, x.split("x")[:-1]))).astype("f2") for x in types]
    inputs[3] = random.integers(1, 50, (40, 1))
    fused, apart = (rocfuse.compile(graph(body, *types), fusion=x) for x in ("graph", "none"))
    assert (len(fused.manifest.launches), len(apart.manifest.launches)) == (1, 5)
    np.testing.assert_array_equal(fused.run(inputs, "sim"), apart.run(inputs, "sim"))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("gemm:", "attention needs attn: or attention:v1:"),
        ("elem:v1:256,1,4,1,0", "attention needs attn: or attention:v1:"),
        ("attn:mPerBlockG0=24", "must be a multiple of 16x16x16"),
        ("attn:nPerBlockG1=8", "nPerBlockG1 must be a multiple of 16"),
        ("attn:nPerBlockG0=512,numStages=2", "bytes of LDS"),
        ("attn:mPerBlockG0=512,nPerBlockG0=128,numWaves=1", "accumulators"),
    ],
)
def test_an_unsuitable_config_is_refused(config, reason):
    with pytest.raises(rocfuse.Error, match=reason):
        configured(config, keys=2000)


def test_a_product_refuses_an_attention_config():
    module = graph(lambda b, x: b.op("hip.matmul", x, x), "32x32xf16")
    with pytest.raises(rocfuse.Error, match="it has no attention"):
        rocfuse.compile(with_config(module, "attn:", "gfx942"))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_exp2_policy(arch):
    dtypes, sizes = (DType.F16, DType.BF16, DType.F32), (32, 64, 80, 96, 128, 256)
    for dtype, size, length in itertools.product(dtypes, sizes, (1, 1024, 2048, 4095, 4096, 8192)):
        product = MatmulShape(32, length, size, 8192, dtype, None, Scores(length, size, True))
        config = attention_config(product, architecture(arch), may_split=True)
        is_plain = (arch, dtype, size) == ("gfx942", DType.BF16, 128) and length < 4096
        assert config.fast_exp2 == (not is_plain), (dtype, size, length)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_plain_exp2_scales_its_range_and_fast_does_not(arch):
    fast, plain = (assembly(configured(f"{OWN}fastExp2={n}", arch)) for n in (1, 0))
    minus_126 = "0xc2fc0000"
    assert minus_126 in plain and minus_126 not in fast
    assert len(re.findall("v_exp_f32", fast)) == len(re.findall("v_exp_f32", plain)) > 0


def test_only_plain_exp2_keeps_a_tiny_weight():
    """The second key's weight is 2^-130, and its value 2^120."""
    scores, values = ([0, -130 * np.log(2)], [0, 2.0**120])
    inputs = [np.reshape(x, (1, 1, -1, 1)).astype("f4") for x in ([1], scores, values)]
    options = {"queries": 1, "keys": 2, "size": 1, "dtype": "f32", "heads": 1, "scale": 1.0}
    fast, plain = (configured(f"{OWN}fastExp2={n}", **options).run(inputs, "sim") for n in (1, 0))
    assert fast[0].item() == 0
    assert plain[0].item() == pytest.approx(2.0**-10, rel=1e-4)


@pytest.mark.slow
def test_a_config_without_an_exp2_follows_the_rules():
    def code(config):
        return only_kernel(configured(config, size=128, dtype="bf16")).binary

    assert code("attn:") == code(OWN + "fastExp2=0") != code(OWN + "fastExp2=1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "module"),
    [
        ("gfx1100", partial(attention, 512, 4096, 192)),
        ("gfx1201", partial(attention, 16, 2047, 32, mask=["2047xf16"])),
        ("gfx1100", partial(attention, 16, 2047, 160, "f32", 256, causal=True)),
    ],
)
def test_what_the_usual_order_of_instructions_would_spill_fits_in_registers(arch, module):
    program = rocfuse.compile(module(), arch=arch)
    assert only_kernel(program).resources.scratch_bytes == 0
    assert "scratch_store" not in assembly(program)


@pytest.mark.large
@pytest.mark.parametrize("size", [32, 64, 80, 96, 128, 192, 256])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(
    "arch", [*(x for x in ARCHITECTURES if x.startswith("gfx")), "gfx1030", "sm_90"]
)
def test_no_default_spills(arch, dtype, size):
    for module in (
        attention(2000, 2000, size, dtype, 32, causal=True),
        attention(777, 777, size, dtype, 32, ["777x777xf32"]),
        attention(1, 5001, size, dtype, 8, ["5001xi1"]),
    ):
        assert only_kernel(rocfuse.compile(module, arch=arch)).resources.scratch_bytes == 0
