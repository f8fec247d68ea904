"""Kernels that load a cache's length and write into its buffer, as machine code."""

import numpy as np
import pytest
from support.emulator.driver import EmulatedGpu
from support.stateful import CACHES, WORDS, decoder

import rocfuse


def test_a_decoder_steps_as_on_the_simulator(arch):
    symbols = {"past": (0, 16, 40), "new": (1, 1, 1), "batch": (1, 1, 1)}
    state, gpu = CACHES | {"new_total": "total"}, EmulatedGpu(arch)
    with rocfuse.compile(decoder(), arch, state=state, symbols=symbols) as program:
        peer = program.bind(program.contents().parameters)
        for past in range(3):
            mask = np.ones((1, past + 1), np.int64)
            with pytest.raises(rocfuse.Error, match="out of range"):
                gpu.run(program, {"ids": np.array([[WORDS]]), "mask": mask})
            inputs = {"ids": np.array([[past + 1]]), "mask": mask}
            np.testing.assert_allclose(gpu.run(program, inputs), peer.run(inputs, "sim"), 0, 2e-5)
        for name, array in peer.state.read().items():
            np.testing.assert_allclose(program.state.read()[name], array, 0, 2e-5, strict=True)
