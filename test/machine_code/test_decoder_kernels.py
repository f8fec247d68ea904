"""A decoder's kernels for one token, as machine code."""

import numpy as np
from support.emulator.driver import EmulatedGpu

from rocfuse.checking.compare import compare
from rocfuse.checking.selftest.recipe import compile_case
from rocfuse.checking.selftest.suites import attention, decoders


def emulated(arch, program, inputs):
    return EmulatedGpu(arch).run(program, dict(zip(program.inputs, inputs)))


def test_a_norm_and_paired_columns_in_a_product(arch):
    trial = compile_case(dict(decoders.cases())["decoder/f16/rows1"], arch)
    assert len(trial.program.manifest.launches) == 2
    results = emulated(arch, trial.program, trial.inputs)
    for result, wanted in zip(results, trial.program.run(trial.inputs, "sim")):
        np.testing.assert_allclose(result, wanted, rtol=4e-3, atol=2e-3)


def test_attention_for_one_token(arch):
    trial = compile_case(dict(attention.cases())["attention/one-token/f16"], arch)
    [result] = emulated(arch, trial.program, trial.inputs)
    assert compare(result, *trial.expected) is None
