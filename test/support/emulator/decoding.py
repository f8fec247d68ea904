"""The small decoder of `support.stateful`, on the emulator beside the simulator."""

import numpy as np
import pytest
from support.stateful import WORDS

import rocfuse


def assert_steps_alike(gpu, program):
    """Three steps, each after one that fails. Give the Program that took them on the simulator."""
    peer = program.bind(program.contents().parameters)
    for past in range(3):
        mask = np.ones((1, past + 1), np.int64)
        with pytest.raises(rocfuse.Error, match="out of range"):
            gpu.run(program, {"ids": np.array([[WORDS]]), "mask": mask})
        inputs = {"ids": np.array([[past + 1]]), "mask": mask}
        np.testing.assert_allclose(gpu.run(program, inputs), peer.run(inputs, "sim"), 0, 2e-5)
    return peer
