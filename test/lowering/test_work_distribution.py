import re

import numpy as np
import pytest
from support.checked import checked, counters, with_config
from support.graphs import ARCHITECTURES, graph

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.inputs import random_inputs
from rocfuse.checking.selftest.recipe import compile_case
from rocfuse.checking.selftest.suites import distribution
from rocfuse.checking.simulator.program import simulate
from rocfuse.dialects import perf_config
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.families.gemm.defaults import gemm_config
from rocfuse.passes.compile_kernels import CompileKernels
from rocfuse.passes.convert_to_rocdl import ConvertToRocdl
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

TILE = "contract:v1:mPerBlock=32,nPerBlock=32,kPerBlock=16,numWaves=2,numStages=2,"
MFMA, WMMA = ("gfx942", "gfx950", "gfx90a"), ("gfx1151", "gfx1201", "gfx1100")


def product(m=70, n=40, k=296):
    return graph(lambda b, x, w: b.op("hip.matmul", x, w), f"{m}x{k}xf32", f"{k}x{n}xf32")


def assert_right(variant, size, arch):
    trial = compile_case(lambda: variant.recipe(*size), arch)
    assert not isinstance(trial, str), trial
    assert len(trial.program.manifest.launches) == 1 + variant.mode.endswith("kernel")
    results = trial.program.run(trial.inputs, "sim")
    assert len(results) == 1 + (variant.form == "auxiliary")
    for result, expected in zip(results, trial.expected):
        assert compare(result, expected) is None


@pytest.mark.parametrize("family", [MFMA, WMMA], ids=["mfma", "wmma"])
@pytest.mark.parametrize(
    ("number", "variant"), list(enumerate(distribution.covering_variants())), ids=str
)
def test_each_pair_of_features(number, variant, family):
    assert_right(variant, distribution.RAGGED, family[number % 3])


@pytest.mark.large
@pytest.mark.parametrize(
    ("number", "variant"), list(enumerate(distribution.every_variant())), ids=str
)
def test_the_whole_matrix(number, variant):
    assert_right(variant, distribution.RAGGED, (*MFMA, *WMMA, "sm_90")[number % 7])


@pytest.mark.large
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize("variant", distribution.deep_variants(), ids=str)
def test_a_deep_product(variant, arch):
    assert_right(variant, distribution.DEEP, arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
@pytest.mark.parametrize(
    ("mode", "grids"),
    [
        ("workgroups=100", [6]),
        ("splitKFactor=19", [114]),
        ("splitKFactor=3,workgroups=5", [5]),
        ("streamK=1,workgroups=4", [4]),
        ("streamK=1,workgroups=57", [57]),
    ],
)
def test_the_bits_do_not_depend_on_who_comes_last(arch, mode, grids):
    program = checked(with_config(product(), TILE + mode, arch), arch)
    assert [launch.grid[0] for launch in program.manifest.launches] == grids
    inputs = random_inputs(program.inputs)
    first, *others = (
        simulate(program.manifest, inputs, order=order)["output0"]
        for order in ("forward", "reversed", 7)
    )
    for other in others:
        np.testing.assert_array_equal(other, first)


LAYERED = [
    "mPerBlock=32,nPerBlock=64,kPerBlock=64,wavesAlongK=4,numStages=3",
    "mPerBlock=16,nPerBlock=16,kPerBlock=128,wavesAlongK=4",
    "mPerBlock=48,nPerBlock=32,kPerBlock=64,wavesAlongK=2,numStages=2,workgroups=2",
    "kPerBlock=64,wavesAlongK=2,numStages=2,streamK=1,workgroups=5",
    "kPerBlock=64,wavesAlongK=2,numStages=2,splitKFactor=3,fixupKernel=1",
]


@pytest.mark.parametrize(
    ("config", "arch", "dtype"),
    [
        (config, arch, ("f16", "f32", "bf16", "f64", "i32")[(row + column) % 5])
        for row, config in enumerate(LAYERED)
        for column, arch in enumerate(("gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90"))
        if not (config == LAYERED[0] and column == 3)  # f64 needs more LDS than there is
    ],
)
def test_waves_share_a_tile_along_k(config, arch, dtype):
    module = graph(lambda b, x, w: b.op("hip.matmul", x, w), f"70x296x{dtype}", f"296x40x{dtype}")
    checked(with_config(module, "contract:v1:" + config, arch), arch)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90"])
def test_waves_along_k_read_less_from_lds_and_share_no_bank(arch):
    def counted(layers):
        module = graph(lambda b, x, w: b.op("hip.gemm", x, w, transB=1), *["32x2048xf16"] * 2)
        config = f"contract:v1:kPerBlock=128,kpack=2,numStages=2,wavesAlongK={layers}"
        return counters(checked(with_config(module, config, arch), arch))[0]

    plain, layered = counted(1), counted(4)
    assert layered.lds_accesses < 0.75 * plain.lds_accesses
    assert layered.bank_conflict_cycles == 0


def test_a_layer_with_idle_waves_is_refused():
    config = "contract:v1:mPerBlock=16,nPerBlock=16,kPerBlock=32,wavesAlongK=2"
    with pytest.raises(rocfuse.Error, match="the 2 waves of a layer cannot share the tile equally"):
        rocfuse.compile(with_config(product(), config, "gfx942"))


@pytest.mark.parametrize("mode", ["splitKFactor=2", "splitKFactor=2,fixupKernel=1"])
def test_the_epilogue_runs_once_on_the_whole_sum(mode):
    def body(b, x, w, bias):
        return b.op("hip.max", b.op("hip.gemm", x, w, bias), b.scalar(0, DType.F32))

    module = with_config(graph(body, "2x32xf32", "32x2xf32", "2xf32"), TILE + mode, "gfx942")
    x = np.zeros((2, 32), np.float32)
    x[:, 0], x[:, 31] = 3, -5
    bias = np.array([0, 10], np.float32)
    [y] = rocfuse.compile(module).run([x, np.ones((32, 2), np.float32), bias], "sim")
    np.testing.assert_array_equal(y, [[0, 8], [0, 8]])


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm_90"])
@pytest.mark.parametrize(("m", "n", "k"), [(49, 512, 4608), (16, 16, 2**20), (512, 512, 8192)])
def test_defaults_split_until_half_the_gpu_has_work(arch, m, n, k):
    config = gemm_config(
        MatmulShape(1, m, n, k, DType.F16, None), architecture(arch), may_split=True
    )
    workgroups = -(-m // config.m) * -(-n // config.n) * config.split_k
    assert workgroups >= typical_gpu(arch).compute_units / 2
    assert not config.fixup_kernel


def test_defaults_split_neither_a_shallow_product_nor_one_that_fills_the_gpu():
    for m, n, k in ((32, 32, 384), (8192, 8192, 8192)):
        shape = MatmulShape(1, m, n, k, DType.F16, None)
        assert gemm_config(shape, architecture("gfx942"), may_split=True).split_k == 1


def test_a_default_split_finishes_in_one_launch():
    program = checked(product(20, 24, 2000))
    [launch] = program.manifest.launches
    assert perf_config.parse(program.manifest.kernels[launch.kernel].perf_config).split_k > 1
    assert [program.manifest.buffers[name].role for name in launch.scratch] == [
        "workspace",
        "flags",
    ]


@pytest.mark.parametrize(("m", "n"), [(1, 300), (300, 1)])
@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_a_matrix_vector_product_is_a_reduction(arch, m, n):
    [kernel] = checked(product(m, n, 520), arch).manifest.kernels.values()
    assert (kernel.kind, kernel.perf_config.partition(":")[0]) == ("contraction", "reduce")


@pytest.mark.parametrize("passes", [(CompileKernels(),), (ConvertToRocdl(), CompileKernels())])
def test_a_dispatch_carries_its_second_kernel(passes):
    module = with_config(product(), TILE + "splitKFactor=3,fixupKernel=1", "gfx942")
    for step in passes:
        step.run(module)
    text = print_module(module.operation)
    assert "gpu.module" not in text and "rock.kernel" not in text
    assert "fixup_kernel = @matmul_0_fixup" in text and "workspace_bytes = 73728" in text
    assert len(re.findall(r'kernel_binary = "\\7FELF', text)) == 2


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("streamK=1", "needs a number of workgroups"),
        ("streamK=1,workgroups=4,splitKFactor=2", "no splitKFactor"),
        ("wavesAlongK=4", "wavesAlongK must divide numWaves"),
        ("wavesAlongK=2,kpack=4,matrixInstrNonkdim=16", "the tile must be a multiple of 16x16x32"),
    ],
)
def test_contradictory_modes_are_refused(mode, cause):
    with pytest.raises(rocfuse.Error, match=cause):
        rocfuse.compile(with_config(product(), TILE + mode, "gfx942"))


@pytest.mark.parametrize("arch", ["gfx1151", "sm_90"])
def test_a_narrow_product_has_no_padding_in_its_tile(arch):
    shape = MatmulShape(1, 160 * 160, 48, 48, DType.F16, None)
    config = gemm_config(shape, architecture(arch), may_split=True)
    assert (config.n, config.k) == (48, 48)
