"""Products of tensors over 4 GiB, which a buffer load's 32-bit offsets cannot span.

A few workgroups run, on arrays of which only the pages that are touched exist.
"""

import mmap

import numpy as np
import pytest
from support.emulator.driver import launch_on
from support.graphs import graph

import rocfuse

DEPTH = 512
LONG = 2**32 // (2 * DEPTH) + 2**16 + 8


def untouched(*shape):
    """NumPy's own zeros would come in huge pages."""
    pages = mmap.mmap(-1, 2 * shape[0] * shape[1], mmap.MAP_PRIVATE)
    return np.frombuffer(pages, np.float16).reshape(shape)


@pytest.mark.parametrize("turned", [1, 0], ids=["far_rows", "long_strides"])
def test_a_right_operand_over_4_gib(arch, turned):
    rng, stored = np.random.default_rng(0), untouched(*((LONG, DEPTH) if turned else (DEPTH, LONG)))
    left, right = rng.integers(-3, 4, (16, DEPTH)), stored.T if turned else stored
    inputs, result = (left.astype(np.float16), stored, np.ones(1, np.float16)), untouched(16, LONG)
    module = graph(lambda b, *operands: b.op("hip.gemm", *operands, transB=turned), *inputs)
    program = rocfuse.compile(module, arch=arch)
    [launch] = program.manifest.launches
    arrays = dict(zip((*program.inputs, *program.outputs), (*inputs, result)))
    count = launch.grid[0]
    groups = [(x, 0, 0) for x in (0, count // 2 + 1, count - 2, count - 1)]

    # On zeros the result is the bias, which shows the columns that these workgroups compute.
    launch_on(program.code_object(launch.kernel), launch, arrays, groups)
    columns = np.flatnonzero(result[0])
    assert columns.max() * 2 * DEPTH > 2**32
    right[:, columns] = rng.integers(-3, 4, (DEPTH, len(columns)))
    launch_on(program.code_object(launch.kernel), launch, arrays, groups)
    assert (result[:, columns] == left @ right[:, columns].astype(float) + 1).all()
