"""Kernels that load a cache's length and write into its buffer, as machine code."""

import numpy as np
from support.emulator.decoding import assert_steps_alike
from support.emulator.driver import EmulatedGpu
from support.stateful import CACHES, decoder

import rocfuse


def test_a_decoder_steps_as_on_the_simulator(arch):
    symbols = {"past": (0, 16, 40), "new": (1, 1, 1), "batch": (1, 1, 1)}
    state, gpu = CACHES | {"new_total": "total"}, EmulatedGpu(arch)
    with rocfuse.compile(decoder(), arch, state=state, symbols=symbols) as program:
        peer = assert_steps_alike(gpu, program)
        for name, array in peer.state.read().items():
            np.testing.assert_allclose(program.state.read()[name], array, 0, 2e-5, strict=True)
