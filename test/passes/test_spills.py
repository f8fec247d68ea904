"""A default config that spills gives way to a smaller tile."""

from dataclasses import replace

import numpy as np
import pytest
from support.rewriting import build, sample

import rocfuse
from rocfuse.dialects import perf_config
from rocfuse.lowering.families.gemm.family import GemmFamily

SPILLING = perf_config.GemmConfig(m=128, n=128, k=16, waves=2)
"""Its sums alone take all 256 registers of a thread."""


def product(o, x):
    return o.matmul(x, o.weight("64x128xf16"))


@pytest.mark.slow
def test_the_tile_is_halved_until_it_fits_and_no_bit_changes(monkeypatch):
    monkeypatch.setattr(GemmFamily, "default", lambda *_: SPILLING)
    x, programs = sample("128x64xf16", np.random.default_rng(0)), []
    for _ in range(2):
        programs.append(rocfuse.compile(build(product, x), arch="gfx1201", cache=False))
        monkeypatch.setattr(GemmFamily, "leaner", lambda *_: None)
    [lean], [whole] = (program.manifest.kernels.values() for program in programs)
    assert whole.resources.scratch_bytes > 0 == lean.resources.scratch_bytes
    config = perf_config.parse(lean.perf_config)
    assert config != SPILLING == replace(config, m=128, n=128)
    first, second = (program.run([x], device="sim")[0] for program in programs)
    assert first.any() and first.tobytes() == second.tobytes()
