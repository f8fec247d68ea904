"""Exchanges between lanes on AMD: that they are exact, and that they stay out of LDS."""

import re
from functools import partial

import numpy as np
import pytest
from support.checked import assembly
from support.graphs import graph
from support.recurrences import layer
from support.simulated_kernels import target_ir

import rocfuse
from rocfuse import mlir
from rocfuse.checking.selftest.graphs import single
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.dialects.ops.attention import NAME
from rocfuse.elements.value import Value
from rocfuse.lowering.backends import backend_for
from rocfuse.mlir import ir
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

FAMILIES = ("gfx942", "gfx950", "gfx1030", "gfx1151", "gfx1201")
MODELS = {
    "softmax": partial(graph, single("hip.miopen.softmax"), "6x1024xf32"),
    "layer norm": partial(graph, single("hip.layer_norm"), "6x768xf32", "768xf32"),
    "gemv": partial(graph, single("hip.gemm", transB=1), "1x2048xf32", "24x2048xf32"),
    "attention": partial(graph, single(NAME, scale=0.2), *["1x1x40x32xf16"] * 3),
    "lstm": lambda: layer(steps=2, hidden=64)[0],
}


def exchanging(arch, dtype, distance):
    """A kernel that stores what `shuffle` makes of each thread's element."""
    memref = f"memref<?x{dtype}, 1>"
    body = f"%v = memref.load %x[%tid] : {memref}\nmemref.store %v, %y[%tid] : {memref}"
    with mlir.new_context(), ir.Location.unknown():
        module = ir.Module.parse(target_ir(f"%x: {memref}, %y: {memref}", body, arch))
        [store] = [op for op in mlir.ops_within(module.operation) if op.name == "memref.store"]
        with ir.InsertionPoint(store):
            own = Value(store.operands[0], dtype)
            store.operands[0] = backend_for(architecture(arch)).shuffle(own, distance).ssa
        return str(module)


@pytest.mark.parametrize("dtype", [DType.F32, DType.I32])
@pytest.mark.parametrize("arch", ["gfx90a", *FAMILIES])
def test_a_shuffle_is_an_xor_of_lanes_and_keeps_every_bit(arch, dtype):
    words = np.random.default_rng(0).integers(2**32, size=128, dtype=np.uint32)
    words[:4] = 0, 0x8000_0000, 0x7F80_0001, 1
    for bit in range(architecture(arch).wave_size.bit_length() - 1):
        y = np.zeros(128, dtype.numpy)
        simulated = SimulatedKernel(exchanging(arch, dtype, 1 << bit))
        simulated.launch([1], [128], [words.view(dtype.numpy), y], [1])
        assert y.view(np.uint32).tolist() == words[np.arange(128) ^ 1 << bit].tolist(), bit


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151"])
def test_only_cdna3_and_earlier_use_the_crossbar_and_only_between_rows(arch, model):
    program = rocfuse.compile(MODELS[model](), arch)
    code = "".join(assembly(program, kernel) for kernel in program.manifest.kernels.values())
    swizzles, permutes = re.findall(r"ds_swizzle_b32.*", code), code.count("ds_bpermute")
    if arch == "gfx942":
        assert all("SWAP,16" in line for line in swizzles) and permutes <= len(swizzles)
    else:
        assert not swizzles and not permutes
    assert re.search("_dpp|v_permlane|ds_swizzle", code)


@pytest.mark.parametrize("arch", FAMILIES)
def test_a_sum_within_a_row_takes_no_moves_but_one_on_cdna(arch):
    code = assembly(rocfuse.compile(MODELS["layer norm"](), arch))
    sums = 2
    assert len(re.findall(r"v_add_f32\w*_dpp", code)) == 4 * sums
    assert code.count("v_mov_b32_dpp") == (sums if arch.startswith("gfx9") else 0)
