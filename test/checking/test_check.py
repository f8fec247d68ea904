"""`check` passes right Programs, and names the kernel at fault in broken ones."""

from dataclasses import replace

import numpy as np
import pytest
from support.graphs import graph

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.dialects import constants
from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import DType


def three_steps(b, x, w):
    return b.op("hip.tanh", b.op("hip.add", b.op("hip.matmul", x, w), x))


@pytest.fixture(scope="module")
def program():
    return rocfuse.compile(
        graph(three_steps, "37x24xf32", "24x24xf32"), arch="gfx942", fusion="none"
    )


def with_kernel(program, launch, **changes):
    manifest = program.manifest
    name = manifest.launches[launch].kernel
    kernels = {**manifest.kernels, name: replace(manifest.kernels[name], **changes)}
    return Program(replace(manifest, kernels=kernels), None, {})


def kernel_of(program, launch):
    return program.manifest.kernels[program.manifest.launches[launch].kernel]


def test_a_right_program_passes_in_every_element(program):
    results = check(program)
    assert [result.kernel for result in results] == [x.kernel for x in program.manifest.launches]
    assert [(r.passed, r.elements, r.unconstrained) for r in results] == [(True, 37 * 24, 0)] * 3
    assert first_failure(results) is None


def test_only_the_wrong_kernel_fails(program):
    adder = kernel_of(program, 1)
    broken = with_kernel(program, 1, target_ir=adder.target_ir.replace("arith.addf", "arith.subf"))
    x, w = np.zeros((37, 24), np.float32), 3 * np.eye(24, dtype=np.float32)
    x[30, 7] = 1
    results = check(broken, [x, w])
    assert [result.passed for result in results] == [True, False, True]
    [output] = program.manifest.launches[1].outputs
    assert first_failure(results).failure == (
        f"kernel '{adder.name}': in output '{output}', element [30, 7] is 2.0, "
        "but the reference gives 4.0 and allows only that (1 of 888 elements differ)"
    )


def test_the_seed_chooses_the_inputs(program):
    target_ir = kernel_of(program, 1).target_ir.replace("arith.addf", "arith.subf")
    broken = with_kernel(program, 1, target_ir=target_ir)
    first, again, other = (first_failure(check(broken, seed=n)).mismatch for n in (1, 1, 2))
    assert first == again != other


def test_a_fault_of_the_simulator_is_that_kernels_failure(program):
    first, second, third = program.manifest.launches
    launches = (first, replace(second, block=(second.block[0] // 2, 1, 1)), third)
    results = check(Program(replace(program.manifest, launches=launches), None, {}))
    assert [result.passed for result in results] == [True, False]
    assert results[1].failure.startswith(f"kernel '{second.kernel}': ")
    assert results[1].mismatch is None


def test_a_source_that_does_not_fit_its_launch_is_an_error(program):
    with pytest.raises(rocfuse.Error, match="does not match its launch"):
        check(with_kernel(program, 1, source=kernel_of(program, 2).source))


def test_wrong_inputs_are_an_error(program):
    with pytest.raises(rocfuse.Error, match="expected 2 inputs"):
        check(program, [np.zeros((37, 24), np.float32)])


@pytest.mark.parametrize("numerics", ["exact", "fast"])
def test_a_saved_program_with_packed_weights_passes(numerics, tmp_path):
    weights = np.random.default_rng(0).normal(size=(16, 8, 3, 3)).astype(np.float16)

    def body(b, x):
        geometry = {"kernel_shape": (3, 3), "strides": (1, 1), "dilations": (1, 1)}
        w = constants.create(weights, "w")
        y = b.op("hip.conv", x, w, pads=(1, 1, 1, 1), group=1, **geometry)
        y = b.op("hip.div", b.op("hip.mul", y, y), b.scalar(3, DType.F16))
        return b.op("hip.floor", y), b.op("hip.global_pool", y, mode=0)

    module = graph(body, "1x8x9x9xf16")
    rocfuse.compile(module, arch="gfx1151", numerics=numerics).save(tmp_path / "p.rocfuse")
    results = check(rocfuse.load(tmp_path / "p.rocfuse"))
    assert results
    assert first_failure(results) is None
