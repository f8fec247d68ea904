"""f16 products on RDNA2, which has `dot2` and no matrix unit."""

import re
from functools import partial

import numpy as np
import pytest
from support.checked import assembly, checked, conv, counters, only_kernel, with_config
from support.graphs import graph
from support.simulated_kernels import evaluate

import rocfuse
from rocfuse.checking.check import check
from rocfuse.checking.compare import compare
from rocfuse.checking.selftest.catalogue import catalogue
from rocfuse.checking.selftest.graphs import single
from rocfuse.checking.simulator import matrix
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.dialects.ops.attention import NAME
from rocfuse.targets import cost
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import PRODUCTS
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

ARCH = "gfx1030"
PAIRS = """%a = vector.from_elements %x0, %x1 : vector<2xf16>
    %b = vector.from_elements %x2, %x3 : vector<2xf16>
    %r = rocdl.fdot2 %a, %b, %x4 : (vector<2xf16>, vector<2xf16>, f32) -> f32"""


def product(m, n, k, dtype="f16"):
    return graph(single("hip.matmul"), f"{m}x{k}x{dtype}", f"{k}x{n}x{dtype}")


def convolution(images, channels, side, dtype="f16"):
    types = f"{images}x{channels}x{side}x{side}x{dtype}", f"{channels}x{channels}x3x3x{dtype}"
    return graph(lambda b, x, w: conv(b, b.op("hip.neg", x), w, None, pad=1), *types)


def attention(heads, length, size, dtype="f16"):
    return graph(single(NAME, scale=0.2, causal=True), *[f"1x{heads}x{length}x{size}x{dtype}"] * 3)


SMALL = {
    "product": partial(product, 37, 45, 150),
    "convolution": partial(convolution, 1, 12, 9),
    "attention": partial(attention, 1, 70, 20),
}


def dot2(a0, a1, b0, b1, c, chip=ARCH):
    halves = (np.array([x], np.float16) for x in (a0, a1, b0, b1))
    return evaluate(PAIRS, "f32", *halves, np.array([c], np.float32), chip=chip).item()


def test_the_simulated_instruction():
    assert dot2(2, 3, 5, -7, 0.5) == -10.5
    assert dot2(65504, 0, 65504, 0, 0) == 65504**2
    assert dot2(2.0**-24, 0, 2.0**-24, 0, 0) == 2.0**-48
    assert np.isnan(dot2(np.inf, 1, 0, 1, 0))
    with pytest.raises(SimulationFault, match="flushes subnormals on gfx90a"):
        dot2(1, 1, 1, 1, 1, "gfx90a")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("kind", SMALL)
def test_f16_uses_dot2_and_bf16_does_not(kind, dtype):
    program = checked(SMALL[kind](dtype), ARCH)
    code = assembly(program)
    assert ("v_dot2c_f32_f16" in code) == (dtype == "f16")
    assert only_kernel(program).resources.scratch_bytes == 0
    assert re.findall(r"\.amdhsa_float_denorm_mode_(\w+) 3", code) == ["32", "16_64"]


@pytest.mark.slow
def test_the_selftest_would_notice_a_flush(monkeypatch):
    [make] = (x for name, x in catalogue(architecture(ARCH)).items() if "f16/subnormals" in name)
    exact = matrix._dot2

    def passes(instruction):
        monkeypatch.setattr(matrix, "_dot2", instruction)
        recipe = make()
        program = rocfuse.compile(with_config(recipe.module, recipe.gemm_config, ARCH), ARCH)
        return compare(program.run(recipe.inputs, "sim")[0], recipe.expected[0]) is None

    def flushed(x):
        return np.where(abs(x) < 2.0**-14, 0, x)

    assert passes(exact)
    assert not passes(lambda a, b, c: exact(flushed(a), b, c))
    assert not passes(lambda a, b, c: exact(a, flushed(b), c))


@pytest.mark.parametrize("module", [partial(product, 16, 16, 8192), SMALL["attention"]])
def test_the_bounds_hold_if_the_hardware_cuts_its_sums_towards_zero(module, monkeypatch):
    calls = []

    def cut(a, b, c):
        calls.append(None)
        exact = (a.astype(np.float64) * b).sum(axis=0, keepdims=True) + c
        nearest = exact.astype(np.float32)
        return np.where(abs(nearest) > abs(exact), np.nextafter(nearest, np.float32(0)), nearest)

    monkeypatch.setattr(matrix, "_dot2", cut)
    assert all(result.passed for result in check(rocfuse.compile(module(), ARCH))) and calls


@pytest.mark.slow
@pytest.mark.parametrize(
    "module", [partial(product, 4096, 4096, 4096), partial(attention, 32, 2048, 64)]
)
def test_large_problems_read_16_bytes_for_a_dozen_instructions_and_do_not_spill(module):
    program = rocfuse.compile(module(), ARCH)
    code = assembly(program)
    products = code[code.index("v_dot2c") : code.rindex("v_dot2c")]
    reads = re.findall(r"ds_read\w+", products)
    assert set(reads) == {"ds_read_b128"} and products.count("v_dot2c") >= 12 * len(reads)
    assert only_kernel(program).resources.scratch_bytes == 0


@pytest.mark.slow
def test_a_gathered_convolution_does_not_spill():
    module = graph(partial(conv, pad=3, stride=2), "8x3x224x224xf16", "64x3x7x7xf16")
    assert only_kernel(rocfuse.compile(module, ARCH)).resources.scratch_bytes == 0


@pytest.mark.parametrize("depth", [16, 32, 64])
def test_fragments_are_read_without_bank_conflicts(depth):
    config = f"gemm:mPerBlock=64,nPerBlock=64,kPerBlock={depth}"
    module = graph(single("hip.gemm", transB=1), "64x128xf16", "64x128xf16")
    program = rocfuse.compile(with_config(module, config, ARCH), ARCH)
    [counts] = counters(program)
    assert counts.bank_conflict_cycles == 0


@pytest.mark.parametrize("card", [card for card in PRODUCTS if card.arch.startswith("gfx10")])
def test_the_cost_model_gives_f16_alone_twice_the_rate_of_fmas(card):
    f16, bf16, f32 = (cost.matrix_flops_per_second(DType(x), card) for x in ("f16", "bf16", "f32"))
    assert bf16 == f32 == card.vector_tflops * 1e12 == pytest.approx(f16 / 2, rel=0.02)
