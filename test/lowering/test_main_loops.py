"""The ways that a slice takes to LDS, and the orders in which a wave multiplies it."""

import re

import numpy as np
import pytest
from support.checked import assembly, checked, conv, counters, only_kernel, with_config
from support.graphs import graph
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.dialects import constants
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.families.gemm.defaults import candidates
from rocfuse.mlir import ir
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

TILE = "contract:v1:mPerBlock=64,nPerBlock=64,kPerBlock=64,kpack=2"


def product(arch, config, m=72, n=56, k=328, layout="nt", dtype="f16"):
    """`layout` says of each operand whether it is transposed."""
    shapes = [(m, k), (k, n)]
    stored = (shape[:: -1 if form == "t" else 1] for shape, form in zip(shapes, layout))
    flags = {f"trans{name}": int(form == "t") for name, form in zip("AB", layout)}
    module = graph(
        lambda b, x, y: b.op("hip.gemm", x, y, None, **flags),
        *(f"{rows}x{columns}x{dtype}" for rows, columns in stored),
    )
    return with_config(module, config, arch) if config else module


def target_ir(program):
    return only_kernel(program).target_ir


@pytest.mark.parametrize(
    ("arch", "stages", "depth"),
    [("gfx942", 3, 64 * 6), ("gfx1151", 4, 64 * 8 + 8), ("gfx1201", 2, 64 * 13), ("sm_90", 3, 328)],
)
def test_stages_wait_in_registers_and_take_no_more_lds(arch, stages, depth):
    config = f"{TILE},numStages={stages},useAsyncCopy=0"
    program = checked(product(arch, config, k=depth), arch)
    assert only_kernel(program).resources.lds_bytes == 2 * 128 * 64 * 2


@pytest.mark.parametrize(
    ("arch", "keys", "depth", "layout"),
    [
        ("gfx942", "splitKFactor=2", 64 * 5, "nt"),
        ("gfx950", "numWaves=8", 147, "nn"),
        ("gfx1151", "workgroups=1", 136, "nt"),
        ("gfx1201", "splitKFactor=2", 64 * 5, "tn"),
    ],
)
def test_a_short_sum_is_fetched_whole(arch, keys, depth, layout):
    program = checked(product(arch, f"{TILE},numStages=4,{keys}", k=depth, layout=layout), arch)
    assert only_kernel(program).resources.lds_bytes == 3 * 128 * 64 * 2


def test_ptxas_is_not_asked_to_save_the_registers_of_a_prefetch():
    config = f"{TILE},numStages=3,useAsyncCopy=0"
    program = rocfuse.compile(product("sm_90", config), arch="sm_90")
    assert b".minnctapersm" in only_kernel(program).binary


@pytest.mark.parametrize("keys", ["numStages=4,useAsyncCopy=0", "numStages=3,splitKFactor=2"])
def test_an_unrolled_loop_ends_wherever_an_open_sum_does(keys):
    k = symbol("k", typical=128, least=1, most=256)
    module = symbolic_graph(
        lambda b, x, y: b.op("hip.gemm", x, y, None, transB=1), *["24, 8*k: f16"] * 2, k=k
    )
    program = rocfuse.compile(with_config(module, f"{TILE},{keys}", "gfx950"), arch="gfx950")
    for depth in (8, 64, 128, 136, 256, 264, 448):
        x, y = np.random.default_rng(depth).integers(-2, 3, (2, 24, depth)).astype(np.float16)
        np.testing.assert_array_equal(program.run([x, y], "sim")[0], x.astype(int) @ y.T)


@pytest.mark.parametrize("ping_pong", [0, 1])
def test_a_slice_that_fills_lds_is_still_prefetched(ping_pong):
    config = "gemm:mPerBlock=64,nPerBlock=128,kPerBlock=128,kpack=2,numWaves=8,numStages=2"
    program = checked(product("gfx942", f"{config},useBlockPingpong={ping_pong}", k=520))
    assert only_kernel(program).resources.lds_bytes == 192 * 128 * 2


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("gfx950", "numStages=2"),
        ("gfx950", "numStages=3,wavesAlongK=2"),
        ("gfx942", "numStages=3,streamK=1,workgroups=3"),
        ("gfx1151", "numStages=2,splitKFactor=2"),
    ],
)
def test_ping_pong(arch, keys):
    program = checked(product(arch, f"{TILE},useBlockPingpong=1,{keys}"), arch)
    assert "rocdl.s.setprio" in target_ir(program)


@pytest.mark.parametrize("buffers", [0, 1])
@pytest.mark.parametrize(("arch", "layout"), [("gfx942", "nt"), ("gfx950", "tn")])
def test_loads_straight_to_lds_fill_the_edges_with_zeros(arch, layout, buffers):
    config = f"{TILE},numStages=2,useAsyncCopy=1,useBufferOps={buffers}"
    text = target_ir(checked(product(arch, config, layout=layout), arch))
    assert ("buffer.load.async.lds" in text, "global.load.async.lds" in text) == (
        buffers,
        not buffers,
    )


@pytest.mark.parametrize(
    ("arch", "key"),
    [("gfx1151", "useAsyncCopy"), ("sm_90", "useBufferOps"), ("sm_90", "useBlockPingpong")],
)
def test_an_instruction_that_the_target_lacks_is_refused(arch, key):
    with pytest.raises(rocfuse.Error, match=f"{key}=1 is not available on {arch}"):
        rocfuse.compile(product(arch, f"{TILE},numStages=2,{key}=1"), arch=arch)


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("gfx942", "llvm.amdgcn.perm"),
        ("gfx950", "amdgpu.transpose_load"),
        ("gfx1151", "llvm.amdgcn.perm"),
        ("gfx1201", "amdgpu.global_transpose_load"),
    ],
)
@pytest.mark.parametrize("tile", [(64, 128, 32), (128, 64, 64)])
def test_transposed_operands_meet_no_bank_conflict(arch, instruction, tile):
    config = "gemm:mPerBlock={},nPerBlock={},kPerBlock={},kpack=2,numStages=2".format(*tile)
    program = checked(product(arch, config, 136, 120, 192, "tn"), arch)
    assert instruction in target_ir(program)
    assert counters(program)[0].bank_conflict_cycles == 0


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "sm_90"])
@pytest.mark.parametrize(("size", "pad", "dilation"), [(3, 1, 1), (5, 3, 2), (6, 2, 1)])
def test_padding_is_right_at_every_tap(arch, size, pad, dilation):
    """Up to 32 taps are looked up in a table, and more are compared one by one."""
    filters = np.random.default_rng(0).standard_normal((16, size, size, 32)).astype(np.float16)

    def body(b, x):
        x, w = (b.transpose(y, (0, 3, 1, 2)) for y in (x, constants.create(filters, "w")))
        y = conv(b, x, w, pad=pad, dilation=dilation)
        y.owner.attributes["perf_config"] = ir.StringAttr.get("gemm:kPerBlock=32,numStages=3")
        return b.transpose(y, (0, 2, 3, 1))

    checked(graph(body, "2x7x6x32xf16"), arch)


@pytest.mark.parametrize(
    ("rows", "columns", "is_streamed"),
    [(1, 4096, True), (16, 4096, True), (16, 64, False), (1024, 4096, False)],
)
def test_only_large_weights_that_are_read_once_bypass_the_cache(rows, columns, is_streamed):
    program = rocfuse.compile(product("gfx950", None, rows, columns, 2048), arch="gfx950")
    loads = re.findall(r"(?:buffer|global)_load_dwordx4 .*", assembly(program))
    streamed = [load for load in loads if " nt" in load]
    assert bool(streamed) == is_streamed and len(streamed) < len(loads)


def test_each_chiplet_gets_neighbouring_tiles():
    """Workgroups 0, 8, 16 and 24 run on the first of eight chiplets, and share one row of tiles."""
    config = "gemm:mPerBlock=16,nPerBlock=16,numWaves=1,gridGroupSize=1"
    program = checked(product("gfx942", config, 16 * 9, 16 * 4, 16))
    [launch], result = program.manifest.launches, np.zeros((16 * 9, 16 * 4), np.float16)
    operands = [np.ones(x.shape, np.float16) for x in program.inputs.values()]
    SimulatedKernel(target_ir(program)).launch(
        launch.grid, launch.block, [*operands, result], [2], workgroups=[0, 8, 16, 24]
    )
    assert (result[:16] == 16).all() and not result[16:].any()


@pytest.mark.parametrize(
    ("arch", "columns"), [("gfx942", 256), ("gfx950", 256), ("gfx1151", 128), ("gfx1201", 256)]
)
def test_amd_searches_small_and_large_tiles_layers_and_deep_pipelines(arch, columns):
    """gfx11's fragments are twice as large, and leave no registers for the largest tile."""
    shapes = (MatmulShape(1, side, side, 4096, DType.F16, None) for side in (64, 512))
    found = [x for shape in shapes for x in candidates(shape, architecture(arch), may_split=True)]
    assert {(16, 16), (256, columns)} <= {(x.m, x.n) for x in found}
    assert max(x.layers for x in found) == 4 and max(x.stages for x in found) >= 4
