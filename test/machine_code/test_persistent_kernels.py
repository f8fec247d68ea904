"""Whole models in one launch, as machine code, with three workgroups resident at a time."""

import numpy as np
import pytest
from support import persistent
from support.emulator.decoding import assert_steps_alike
from support.emulator.driver import EmulatedGpu
from support.stateful import CACHES, decoder

import rocfuse


def launched(gpu):
    return [launch.kernel for launch in gpu.launches]


@pytest.mark.parametrize(("source", "rows"), [("encoder", 32), ("packed", 1)])
def test_one_launch_gives_the_bits_of_many(arch, source, rows):
    source = persistent.encoder(2, rows) if source == "encoder" else persistent.packed()
    gpu, inputs = EmulatedGpu(arch), persistent.tokens(rows)
    with rocfuse.compile(source, arch) as apart, rocfuse.compile(source, arch, "persistent") as one:
        [want] = EmulatedGpu(arch).run(apart, inputs)
        for _ in range(2):  # the second run finds the counters that the first has left
            np.testing.assert_array_equal(gpu.run(one, inputs)[0], want, strict=True)
        assert one.manifest.kernels["persistent"].resources.scratch_bytes == 0
    assert launched(gpu) == ["persistent"] * 2


def test_a_decoder_takes_one_launch_a_step(arch):
    state, gpu = CACHES | {"new_total": "total"}, EmulatedGpu(arch)
    options = {"state": state, "symbols": persistent.DECODER_SYMBOLS}
    with rocfuse.compile(decoder(), arch, "persistent", **options) as program:
        assert_steps_alike(gpu, program)
    assert launched(gpu) == ["persistent"] * 6
