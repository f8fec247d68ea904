"""A small product of one row, recomputed by each workgroup of the product that widens it again."""

import numpy as np
import pytest
from support.checked import checked, conv, only_kernel, relu
from support.graphs import graph
from support.plans import legal

import rocfuse
from rocfuse import mlir
from rocfuse.checking.inputs import random_inputs
from rocfuse.dialects import constants, dispatch
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.mlir import ir
from rocfuse.passes.legalize_kernels import LegalizeKernels
from rocfuse.types.datatypes import DType


def weight(name, dtype, *shape):
    values = np.random.default_rng(shape).standard_normal(shape) / 4
    return constants.create(values.astype(DType(dtype).numpy), name)


def gate(channels, hidden, dtype="f16", as_matmuls=False, images=1, after=lambda b, y, z: z):
    def layer(b, x, name, inputs, outputs):
        bias = weight(f"{name}.bias", dtype, outputs)
        if as_matmuls:
            return b.op(
                "hip.add", b.op("hip.matmul", x, weight(name, dtype, inputs, outputs)), bias
            )
        return conv(b, x, weight(name, dtype, outputs, inputs, 1, 1), bias)

    def body(b, x):
        squeezed = relu(b, layer(b, x, "squeeze", channels, hidden))
        return after(
            b, squeezed, b.op("hip.sigmoid", layer(b, squeezed, "excite", hidden, channels))
        )

    return graph(body, f"{images}x{channels}x{'' if as_matmuls else '1x1x'}{dtype}")


@pytest.mark.parametrize(
    ("arch", "sizes"),
    [
        ("gfx942", (672, 28)),
        ("gfx1151", (24, 6)),
        ("sm_90", (250, 35, "bf16")),
        ("gfx1201", (96, 24, "f32", True)),
    ],
)
def test_it_is_one_launch_with_the_bits_of_two(arch, sizes):
    fused, apart = checked(gate(*sizes), arch), rocfuse.compile(gate(*sizes), arch, fusion="none")
    assert only_kernel(fused).resources.scratch_bytes == 0
    inputs = random_inputs(fused.inputs, 0)
    assert fused.run(inputs, "sim")[0].tobytes() == apart.run(inputs, "sim")[0].tobytes()


def test_its_kernel_compiles_again_from_its_source():
    source = only_kernel(rocfuse.compile(gate(24, 6), "gfx1151")).source
    with mlir.new_context() as context:
        module = parse_generic(source, context)
        before = str(module)
        LegalizeKernels().run(module)
        assert str(module) == before


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 2048, "hidden": 128},
        {"channels": 64, "hidden": 48},
        {"channels": 64, "hidden": 16, "images": 2},
        {"channels": 64, "hidden": 16, "after": lambda _, y, z: [y, z]},
    ],
)
def test_the_first_keeps_its_launch_if_it_is_large_or_stored(options):
    assert legal(gate(**options)).ops == ["conv max", "conv sigmoid"]


@pytest.mark.parametrize("number", [0, 1], ids=["max", "sigmoid"])
def test_a_config_on_an_epilogue_keeps_the_products_apart(number):
    def configure(_, *values):
        config = ir.StringAttr.get("gemm:mPerBlock=16,nPerBlock=16")
        values[number].owner.attributes[dispatch.PERF_CONFIG] = config
        return values[1]

    assert legal(gate(64, 16, after=configure)).ops == ["conv max", "conv sigmoid"]


@pytest.mark.parametrize(("side", "launches"), [(2, 1), (20, 2)])
def test_a_thread_writes_only_a_few_copies_of_its_sum(side, launches):
    def scaled(b, _, z):
        return b.op("hip.mul", z, weight("image", "f16", 1, 24, side, side))

    assert len(legal(gate(24, 6, after=scaled), "sm_90").ops) == launches
