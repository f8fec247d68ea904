"""Casts of 8-bit floats as machine code. Widening needs the chip to keep subnormals."""

import numpy as np
from support.emulator.driver import EmulatedGpu
from support.graphs import graph, main_graph

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.reference.evaluator import expect
from rocfuse.types.datatypes import DType

TYPES = [dtype for dtype in DType if dtype.is_fp8]


def test_every_code_and_the_numbers_between(arch):
    def body(b, x, *codes):
        return [*(b.cast(x, t) for t in TYPES), *(b.cast(y, DType.F32) for y in codes)]

    halves = (np.arange(2**11, dtype=np.uint16) << 5).view(np.float16)
    inputs = [halves, *(np.arange(256, dtype=np.uint8).view(t.numpy) for t in TYPES)]
    module = graph(body, *inputs)
    expected = expect(main_graph(module), inputs)
    program = rocfuse.compile(module, arch=arch)
    results = EmulatedGpu(arch).run(program, dict(zip(program.inputs, inputs)))
    assert [compare(*pair) for pair in zip(results, expected, strict=True)] == [None] * 8
