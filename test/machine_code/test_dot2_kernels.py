"""RDNA2's `dot2` and `dot4` kernels, built for gfx1100, since the emulator has no RDNA2."""

from dataclasses import replace

import pytest
from support.checked import conv
from support.emulator.driver import EmulatedGpu
from support.graphs import graph, main_graph

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.graphs import single
from rocfuse.checking.selftest.recipe import random_arrays
from rocfuse.lowering.codegen import kernel_cache
from rocfuse.lowering.codegen.worker import compile_job
from rocfuse.targets.architectures import ARCHITECTURES
from rocfuse.targets.matrix_units import RDNA2_UNITS

ARCH = "gfx1100"


@pytest.fixture(autouse=True)
def _dot2_in_place_of_wmma(monkeypatch, tmp_path):
    """A worker process would not see the changed row."""
    row = replace(ARCHITECTURES[ARCH], matrix_units=RDNA2_UNITS)
    monkeypatch.setitem(ARCHITECTURES, ARCH, row)
    monkeypatch.setattr(
        kernel_cache, "run_jobs", lambda jobs, *_: [compile_job(x, tmp_path) for x in jobs]
    )


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (single("hip.matmul"), ["37x70", "70x45"]),
        (lambda b, x, w: conv(b, x, w, pad=1), ["1x8x6x5", "20x8x3x3"]),
        (single("rocfuse.attention", scale=0.3, causal=True), ["1x1x40x24"] * 3),
    ],
    ids=["product", "convolution", "attention"],
)
def test_dot2_kernels(body, shapes):
    assert_runs_on("dot2", body, *(f"{shape}xf16" for shape in shapes))


@pytest.mark.parametrize("left", ["i8", "ui8"])
def test_dot4_kernels(left):
    assert_runs_on("dot4", single("rocfuse.quantized_matmul"), f"37x70x{left}", "70x45xi8")


def assert_runs_on(instruction, body, *types):
    gpu = EmulatedGpu(ARCH)
    module, inputs = graph(body, *types), random_arrays(*types)
    [expected] = expect(main_graph(module), inputs)
    with rocfuse.compile(module, ARCH) as program:
        [result] = gpu.run(program, dict(zip(program.inputs, inputs)))
    assert compare(result, expected) is None
    executed = "\n".join(x.text for x in gpu.executed)
    assert instruction in executed and "wmma" not in executed
