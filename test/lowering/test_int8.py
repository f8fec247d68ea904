"""Products of bytes on every kind of matrix unit, against NumPy in 64 bits."""

import re

import numpy as np
import pytest
from support.checked import assembly, only_kernel
from support.graphs import graph
from support.quantized_products import any_bytes, convolution, product

import rocfuse
from rocfuse.checking.selftest.graphs import single
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.families.gemm.defaults import gemm_config
from rocfuse.lowering.families.gemm.model import modelled_seconds
from rocfuse.mlir import ir
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

TILE = "mPerBlock=32,nPerBlock=32,kPerBlock=128,numWaves=2"


def exact(arch, module, inputs, wanted):
    program = rocfuse.compile(module, arch)
    np.testing.assert_array_equal(program.run(inputs, "sim")[0], wanted)
    return program


@pytest.mark.parametrize(
    ("arch", "left", "right", "keys", "instruction"),
    [
        ("gfx90a", "ui8", "i8", "kpack=4", "v_mfma_i32_16x16x16i8"),
        ("gfx942", "ui8", "ui8", "kpack=2,splitKFactor=2", "v_mfma_i32_16x16x32_i8"),
        ("gfx950", "i8", "ui8", "wavesAlongK=2", "v_mfma_i32_16x16x64_i8"),
        ("gfx1030", "ui8", "ui8", "numStages=2", "v_dot4c_i32_i8"),
        ("gfx1151", "ui8", "i8", "streamK=1,workgroups=3", "v_wmma_i32_16x16x16_iu8"),
        ("gfx1201", "i8", "ui8", "kpack=2", "v_wmma_i32_16x16x16_iu8"),
        ("sm_90", "i8", "ui8", "numStages=3", "m16n8k32.row.col.s32.s8.u8.s32"),
    ],
)
def test_a_ragged_product_of_any_signs(arch, left, right, keys, instruction):
    program = exact(arch, *product(left, right, 37, 45, 400, f"{TILE},{keys}"))
    assert instruction in assembly(program)


@pytest.mark.parametrize(
    ("arch", "left", "padding"),
    [("gfx942", "i8", -128), ("gfx950", "ui8", 0), ("gfx1151", "ui8", 131), ("sm_90", "i8", 5)],
)
def test_padding_and_requantization_in_one_kernel(arch, left, padding):
    program = exact(arch, *convolution(left, "i8", 48, padding, requantizes=True))
    stores = re.findall(r"store.* : \((.+), memref<\w+, 1>", only_kernel(program).target_ir)
    assert stores and set(stores) <= {"vector<4xi8>", "vector<8xi8>", "vector<16xi8>"}


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_sums_wrap(arch):
    a = np.full((2, 2**15 + 512), 255, np.uint8)
    module = graph(single("rocfuse.quantized_matmul", transB=1), a, a)
    exact(arch, module, [a, a], np.full((2, 2), 255**2 * a.shape[1] - 2**32))


@pytest.mark.parametrize(
    ("arch", "dtype", "keys"),
    [
        ("gfx942", "i8", "kPerBlock=16"),
        ("gfx1151", "ui8", "kPerBlock=8,matrixInstrNonkdim=32"),
        ("sm_90", "i8", "kPerBlock=4,kpack=2"),
    ],
)
def test_a_config_that_suits_no_matrix_unit_is_left_to_fmas(arch, dtype, keys):
    """Release 0.1.0 multiplied all integers so, and its configs must still apply."""
    a, b = any_bytes(dtype, 37, 50), any_bytes(dtype, 50, 45)

    def body(builder, *operands):
        y = builder.op("hip.matmul", *operands)
        y.owner.attributes["perf_config"] = ir.StringAttr.get(f"gemm:{keys}")
        return y

    program = exact(arch, graph(body, a, b), [a, b], a @ b)
    assert only_kernel(program).perf_config == f"gemm:{keys}"


def test_a_matrix_times_a_vector():
    program = exact("gfx1151", *product("ui8", "i8", 1, 70, 1040))
    assert only_kernel(program).perf_config.startswith("reduce")


@pytest.mark.parametrize(
    ("arch", "least"), [("gfx90a", 1), ("gfx942", 1.7), ("gfx1030", 1.7), ("gfx1201", 1.7)]
)
def test_the_model_follows_the_chip(arch, least):
    def seconds(dtype):
        shape = MatmulShape(1, 4096, 4096, 4096, dtype, None)
        config = gemm_config(shape, architecture(arch), may_split=True)
        return modelled_seconds(shape, config, typical_gpu(arch))

    assert least < seconds(DType.F16) / seconds(DType.I8) < 2.1


def test_other_types_are_refused():
    with pytest.raises(rocfuse.Error, match="cannot multiply i8 by f16"):
        graph(single("rocfuse.quantized_matmul"), "2x3xi8", "3x2xf16")
    with pytest.raises(rocfuse.Error, match="needs a padding of tensor<ui8>, not tensor<i8>"):
        window = {"kernel_shape": (1,), "strides": (1,), "pads": (1, 1), "dilations": (1,)}
        graph(single("rocfuse.quantized_conv", group=1, **window), "1x2x3xui8", "4x2x1xi8", "i8")
