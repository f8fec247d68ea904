"""Each schedule of a product by packed weights, as machine code against the reference."""

import pytest
from support.emulator.driver import EmulatedGpu

from rocfuse.checking.compare import compare
from rocfuse.checking.selftest.recipe import compile_case
from rocfuse.checking.selftest.suites import packed
from rocfuse.targets.architectures import architecture


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("schedule", ["vector", "wide-team", "direct", "tiled"])
def test_a_schedule(arch, schedule, dtype):
    make = dict(packed.cases(architecture(arch))).get(f"matmul/packed/{schedule}/{dtype}")
    if make is None:
        pytest.skip("its matrix unit flushes subnormals")
    trial = compile_case(make, arch)
    [result] = EmulatedGpu(arch).run(trial.program, dict(zip(trial.program.inputs, trial.inputs)))
    assert compare(result, *trial.expected) is None
