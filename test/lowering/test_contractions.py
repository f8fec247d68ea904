import re

import numpy as np
import pytest
from support.checked import assembly, checked, conv, counters, only_kernel, relu, with_config
from support.graphs import ARCHITECTURES, graph

import rocfuse
from rocfuse.checking.inputs import random_inputs
from rocfuse.dialects import constants
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

UNITS = ("gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90")


def weights(shape, dtype):
    array = np.random.default_rng(0).standard_normal(shape).astype(DType(dtype).numpy)
    return constants.create(array, f"w{shape}")


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm_80"])
def test_ragged_product_with_epilogue(arch, dtype):
    module = graph(
        lambda b, x, w, bias: relu(b, b.op("hip.add", b.op("hip.matmul", x, w), bias)),
        f"2x37x150x{dtype}",
        f"150x45x{dtype}",
        f"45x{dtype}",
    )
    program = checked(module, arch)
    assert only_kernel(program).resources.scratch_bytes == 0
    has_instruction = dtype != "f32" or arch.startswith("gfx9")
    assert bool(counters(program)[0].matrix_instructions) == has_instruction


@pytest.mark.parametrize("arch", UNITS)
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm_transposes(arch, trans_a, trans_b):
    module = graph(
        lambda b, *xs: b.op("hip.gemm", *xs, transA=trans_a, transB=trans_b, alpha=0.5, beta=2.0),
        "200x72xf16" if trans_a else "72x200xf16",
        "40x200xf16" if trans_b else "200x40xf16",
        "72x1xf16",
    )
    checked(module, arch)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("1x1xf16", "1x1xf16"),
        ("1x512xf32", "512x100xf32"),
        ("70x1xf16", "1x33xf16"),
        ("33x64xbf16", "64x1xbf16"),
        ("3x1x17x24xf16", "2x24x9xf16"),
        ("20x30xf16", "3x30x16xf16"),
        ("4x0xf32", "0x5xf32"),
        ("19x21xf64", "21x18xf64"),
        ("19x21xi32", "21x18xi32"),
        ("19x70xi8", "70x18xi8"),
    ],
)
@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "sm_90"])
def test_degenerate_shapes_and_other_types(arch, a, b):
    checked(graph(lambda builder, x, y: builder.op("hip.matmul", x, y), a, b), arch)


CONVOLUTIONS = {
    "1d": ("2x8x50", (12, 8, 5), {"pad": 2, "stride": 2}),
    "stem": ("1x3x33x33", (16, 3, 7, 7), {"pad": 3, "stride": 2}),
    "3x3": ("2x16x14x14", (24, 16, 3, 3), {"pad": 1}),
    "1x1": ("1x32x16x16", (40, 32, 1, 1), {}),
    "dilated": ("1x8x15x13", (8, 8, 3, 2), {"pad": (2, 0, 1, 3), "dilation": 2}),
    "grouped": ("1x48x9x9", (18, 16, 3, 3), {"pad": 1, "group": 3}),
    "depthwise": ("2x16x12x12", (16, 1, 3, 3), {"pad": 1, "group": 16, "stride": 2}),
    "multiplier": ("1x6x10x10", (12, 1, 5, 5), {"pad": 2, "group": 6}),
    "3d": ("1x4x6x7x8", (10, 4, 3, 3, 3), {"pad": 1}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("arch", "dtype", "packed"),
    [
        ("gfx942", "f16", False),
        ("gfx950", "bf16", True),
        ("gfx1151", "f32", False),
        ("gfx1201", "f16", True),
        ("sm_90", "f16", True),
    ],
)
def test_convolution(name, arch, dtype, packed):
    x_shape, w_shape, options = CONVOLUTIONS[name]

    def body(b, x, w, bias):
        x = b.op("hip.neg", x)  # so that the input's layout is the compiler's to choose
        return relu(b, conv(b, x, weights(w_shape, dtype) if packed else w, bias, **options))

    w_type = "x".join(map(str, (*w_shape, dtype)))
    checked(graph(body, f"{x_shape}x{dtype}", w_type, f"{w_shape[0]}x{dtype}"), arch)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_epilogue_through_reshapes_transposes_and_a_broadcast(arch):
    def body(b, x, w, y):
        z = b.reshape(b.reshape(b.op("hip.matmul", x, w), [24 * 20]), [16, 30])
        return b.op("hip.add", b.transpose(b.op("hip.abs", z), [1, 0]), y)

    module = graph(body, "24x40xf32", "40x20xf32", "3x30x16xf32")
    HipFuseRocmlir(arch).run(module)
    assert len(checked(module, arch).manifest.launches) == 1


@pytest.mark.parametrize(
    ("arch", "config", "grid", "block"),
    [
        ("gfx942", "gemm:", 20, 256),
        ("gfx1151", "gemm:", 20, 128),
        ("gfx942", "gemm:mPerBlock=128,nPerBlock=64,kPerBlock=32,matrixInstrNonkdim=32", 4, 256),
        ("gfx950", "gemm:mPerBlock=64,nPerBlock=64,matrixInstrNonkdim=32,numStages=3", 6, 256),
        ("gfx90a", "gemm:mPerBlock=48,nPerBlock=16,kPerBlock=32,kpack=2,numWaves=8", 21, 512),
        ("gfx1201", "gemm:mPerBlock=128,nPerBlock=128,numWaves=8,gridGroupSize=2", 2, 256),
        ("gfx942", "gemm:v1:64,32,16,1,1,2,16,1,2,2,0", 12, 128),
        ("sm_90", "gemm:mPerBlock=128,nPerBlock=128,kPerBlock=64,numStages=3", 2, 128),
        ("sm_80", "gemm:numStages=1", 20, 128),
        ("sm_80", "gemm:numStages=2,useAsyncCopy=0", 20, 128),
    ],
)
def test_gemm_config_is_obeyed(arch, config, grid, block):
    module = graph(lambda b, x, y: b.op("hip.matmul", x, y), "136x200xf16", "200x104xf16")
    program = checked(with_config(module, config, arch), arch)
    [launch] = program.manifest.launches
    assert (launch.grid[0], launch.block[0]) == (grid, block)
    if "Nonkdim=32" in config:
        assert "v_mfma_f32_32x32x" in assembly(program)


@pytest.mark.parametrize(
    ("arch", "config", "cause"),
    [
        ("gfx942", "gemm:mPerBlock=24", "multiple of 16x16x16"),
        ("gfx1151", "gemm:matrixInstrNonkdim=32", "matrixInstrNonkdim must be 0 or 16"),
        ("gfx942", "gemm:numWaves=32", "2048 threads"),
        ("gfx942", "gemm:mPerBlock=256,nPerBlock=256,kPerBlock=128,numWaves=8", "bytes of LDS"),
        ("gfx942", "gemm:useBlockPingpong=1", "useBlockPingpong=1 needs an even numWaves"),
        ("gfx942", "gemm:useBf16x3ForF32=1", "useBf16x3ForF32=1 is not available"),
        ("gfx942", "transpose:v1:read=8,write=8", "reads no input across"),
    ],
)
def test_unsuitable_config_is_refused(arch, config, cause):
    module = graph(lambda b, x, y: b.op("hip.matmul", x, y), "136x200xf16", "200x104xf16")
    with pytest.raises(rocfuse.Error, match=cause):
        rocfuse.compile(with_config(module, config, arch), arch=arch)


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("gfx90a", "v_mfma_f32_16x16x16f16"),
        ("gfx942", "v_mfma_f32_16x16x16_f16"),
        ("gfx950", "v_mfma_f32_16x16x32_f16"),
        ("gfx1100", "v_wmma_f32_16x16x16_f16"),
        ("gfx1151", "v_wmma_f32_16x16x16_f16"),
        ("gfx1201", "v_wmma_f32_16x16x16_f16"),
    ],
)
def test_f16_convolution_uses_matrix_instructions(arch, instruction):
    module = graph(lambda b, x, w: conv(b, x, w, pad=1), "1x32x28x28xf16", "64x32x3x3xf16")
    assert instruction in assembly(rocfuse.compile(module, arch=arch))


@pytest.mark.parametrize(("arch", "stages"), [("gfx1151", 1), ("gfx942", 2), ("sm_90", 3)])
def test_a_slice_that_is_too_large_for_the_registers_is_gathered_in_a_loop(arch, stages):
    module = graph(lambda b, *xs: conv(b, *xs, pad=1, stride=2), "2x16x19x19xf16", "16x16x3x3xf16")
    config = f"gemm:mPerBlock=128,nPerBlock=16,kPerBlock=64,numWaves=1,numStages={stages}"
    kernel = only_kernel(checked(with_config(module, config, arch), arch))
    assert len(re.findall(r'(memref|buffer)\.load"', kernel.target_ir)) <= 2 * 16 * stages
    assert kernel.resources.scratch_bytes == 0


@pytest.mark.parametrize(
    ("arch", "left", "right"),
    [
        ("gfx1151", "10x128xf32", "128x256xf32"),
        ("gfx1201", "10x128xi64", "128x256xi64"),
        ("gfx1151", "10x64xi8", "64x250xi8"),
    ],
)
def test_a_short_loop_of_fmas_does_not_spill(arch, left, right):
    module = graph(lambda b, *xs: b.op("hip.matmul", *xs), left, right)
    assert only_kernel(checked(module, arch)).resources.scratch_bytes == 0


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_short_loop_of_wmmas_does_not_spill(dtype):
    shapes = f"8192x256x{dtype}", f"4095x256x{dtype}"
    module = graph(lambda b, *xs: b.op("hip.gemm", *xs, transB=1), *shapes)
    assert only_kernel(rocfuse.compile(module, arch="gfx1100")).resources.scratch_bytes == 0


@pytest.mark.parametrize(
    ("filters", "to_oihw", "launches"),
    [("32x3x3x64", (0, 3, 1, 2), 1), ("3x3x64x32", (3, 2, 0, 1), 2)],
)
def test_a_channels_last_conv_loads_vectors_of_filters_that_are_an_input(
    filters, to_oihw, launches
):
    def module():
        def body(b, x, w):
            return conv(b, b.transpose(x, (0, 3, 1, 2)), b.transpose(w, to_oihw))

        return graph(body, "1x10x10x64xf16", f"{filters}xf16")

    program = checked(module())
    assert len(program.manifest.launches) == launches
    text = program.manifest.kernels[program.manifest.launches[-1].kernel].target_ir
    assert set(re.findall(r'buffer\.load".* -> (.*)', text)) == {"vector<8xf16>"}
    inputs = random_inputs(program.inputs)
    unfused = rocfuse.compile(module(), fusion="none")
    np.testing.assert_array_equal(*(x.run(inputs, "sim")[0] for x in (program, unfused)))


def test_the_tensor_between_two_such_convs_is_channels_last():
    def body(b, x, *filters):
        x = b.transpose(x, (0, 3, 1, 2))
        for w in filters:
            x = conv(b, x, b.transpose(w, (0, 3, 1, 2)))
        return x

    program = checked(graph(body, "1x10x10x64xf16", *["64x3x3x64xf16"] * 2))
    first, second = program.manifest.launches
    between = counters(program)[1].arguments[second.args.index(first.outputs[0])]
    assert between.bytes_read >= between.accesses * 64 * 8


@pytest.mark.parametrize(
    ("image", "filters", "perms", "group"),
    [
        ("1x16x16x16", "3x3x1x16", [(0, 3, 1, 2), (3, 2, 0, 1)], 16),
        ("8x16x8x8", "8x32x8x8", [(1, 0, 2, 3)] * 2, 1),
    ],
    ids=["depthwise", "gradient-of-weights"],
)
def test_filters_that_gain_nothing_from_turning_get_no_launch(image, filters, perms, group):
    def body(b, *operands):
        return conv(b, *map(b.transpose, operands, perms), pad=1, group=group)

    assert len(checked(graph(body, f"{image}xf16", f"{filters}xf16")).manifest.launches) == 1


def test_a_stored_operand_of_the_epilogue_may_leave_transposed():
    """The layout pass turns a kernel's results after the planner has found its group legal."""
    text = """
    func.func private @k(%x: tensor<24x40xf32>, %w: tensor<40x20xf32>, %y: tensor<24x20xf32>)
        -> (tensor<20x24xf32>, tensor<24x20xf32>) attributes {rock.kernel} {
      %ctx = ub.poison : !hip.context
      %wide = tensor.empty() : tensor<24x20xf32>
      %tall = tensor.empty() : tensor<20x24xf32>
      %p = hip.matmul(%ctx) ins(%x, %w : tensor<24x40xf32>, tensor<40x20xf32>)
          outs(%wide : tensor<24x20xf32>) : tensor<24x20xf32>
      %e = hip.exp(%ctx) ins(%y : tensor<24x20xf32>)
          outs(%wide : tensor<24x20xf32>) : tensor<24x20xf32>
      %z = hip.mul(%ctx) ins(%p, %e : tensor<24x20xf32>, tensor<24x20xf32>)
          outs(%wide : tensor<24x20xf32>) -> tensor<24x20xf32>
      %t = hip.transpose(%ctx) ins(%e : tensor<24x20xf32>)
          outs(%tall : tensor<20x24xf32>) {perm = [1, 0]} : tensor<20x24xf32>
      return %t, %z : tensor<20x24xf32>, tensor<24x20xf32>
    }
    func.func @main_graph(%ctx: !hip.context, %x: tensor<24x40xf32>, %w: tensor<40x20xf32>,
        %y: tensor<24x20xf32>) -> (tensor<20x24xf32>, tensor<24x20xf32>) {
      %wide = tensor.empty() : tensor<24x20xf32>
      %tall = tensor.empty() : tensor<20x24xf32>
      %t, %z = rocfuse.dispatch(%ctx) @k
          ins(%x, %w, %y : tensor<24x40xf32>, tensor<40x20xf32>, tensor<24x20xf32>)
          outs(%tall, %wide : tensor<20x24xf32>, tensor<24x20xf32>)
          : tensor<20x24xf32>, tensor<24x20xf32>
      return %t, %z : tensor<20x24xf32>, tensor<24x20xf32>
    }"""
    assert only_kernel(checked(text, "gfx950")).kind == "contraction"
