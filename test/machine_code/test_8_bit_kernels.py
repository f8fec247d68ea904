"""Products and convolutions of 8-bit types, as machine code against NumPy in 64 bits."""

import numpy as np
import pytest
from support.emulator.driver import EmulatedGpu
from support.quantized_products import convolution, every_float_by_every_other, product

import rocfuse

TILE = "mPerBlock=32,nPerBlock=32,kPerBlock=64,numWaves=2,kpack=4"


def assert_exact(arch, module, inputs, wanted, sums="i32"):
    gpu = EmulatedGpu(arch)
    with rocfuse.compile(module, arch) as program:
        [result] = gpu.run(program, dict(zip(program.inputs, inputs)))
    np.testing.assert_array_equal(result, wanted)
    assert any(x.name.startswith((f"v_mfma_{sums}", f"v_wmma_{sums}")) for x in gpu.executed)


@pytest.mark.parametrize(
    ("left", "right", "layout"), [("i8", "i8", "nt"), ("ui8", "i8", "nn"), ("ui8", "ui8", "nt")]
)
def test_a_product(arch, left, right, layout):
    assert_exact(arch, *product(left, right, 37, 48, 144, TILE, layout))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
def test_the_larger_instruction(arch):
    assert_exact(arch, *product("i8", "ui8", 37, 48, 144, f"{TILE},matrixInstrNonkdim=32"))


def test_a_padded_convolution_that_gives_bytes(arch):
    assert_exact(arch, *convolution("i8", "i8", 16, -9, TILE, requantizes=True))


@pytest.mark.parametrize("dtype", ["f8E4M3FN", "f8E5M2", "f8E5M2FNUZ"])
def test_every_pair_of_8_bit_floats(arch, dtype):
    with np.errstate(invalid="ignore"):
        assert_exact(arch, *every_float_by_every_other(dtype), sums="f32")
