"""Products of 8-bit floats, on the units that take them and widened for the others."""

import numpy as np
import pytest
from support.checked import assembly
from support.quantized_products import every_float_by_every_other

import rocfuse

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [
        ("gfx942", "f8E4M3FN", "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx942", "f8E5M2FNUZ", "v_mfma_f32_16x16x32_bf8_bf8"),
        ("gfx942", "f8E5M2", "v_mfma_f32_16x16x16_f16"),
        ("gfx950", "f8E4M3FN", "v_mfma_f32_16x16x128_f8f6f4"),
        ("gfx1201", "f8E5M2", "v_wmma_f32_16x16x16_bf8_bf8"),
        ("gfx90a", "f8E5M2FNUZ", "v_mfma_f32_16x16x16bf16_1k"),
        ("gfx90a", "f8E4M3FN", "v_mfma_f32_16x16x16f16"),
        ("sm_90", "f8E4M3FN", "m16n8k32.row.col.f32.e4m3.e4m3.f32"),
    ],
)
def test_every_pair_of_numbers_has_its_exact_product(arch, dtype, instruction):
    module, inputs, wanted = every_float_by_every_other(dtype)
    program = rocfuse.compile(module, arch)
    np.testing.assert_array_equal(program.run(inputs, "sim")[0], wanted)
    assert instruction in assembly(program)


def test_ocp_bytes_that_come_one_by_one_are_guarded_too():
    module, inputs, wanted = every_float_by_every_other("f8E4M3FN", depth=19)
    np.testing.assert_array_equal(rocfuse.compile(module, "gfx942").run(inputs, "sim")[0], wanted)
