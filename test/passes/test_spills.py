"""A default config that spills gives way to a smaller tile."""

from dataclasses import replace

import numpy as np
import pytest
from support.rewriting import build, sample

import rocfuse
from rocfuse.dialects import dispatch, perf_config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.families.gemm.family import GemmFamily
from rocfuse.passes.fuse import Fuse
from rocfuse.targets.architectures import architecture

SPILLING = perf_config.GemmConfig(m=128, n=128, k=16, waves=2)
"""Its sums alone take all 256 registers of a thread."""


def product(o, x):
    return o.matmul(x, o.weight("64x128xf16"))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx1201", pytest.param("sm_90", marks=pytest.mark.large)])
def test_the_tile_is_halved_until_it_fits_and_no_bit_changes(arch, monkeypatch):
    monkeypatch.setattr(GemmFamily, "default", lambda *_: SPILLING)
    x, programs = sample("128x64xf16", np.random.default_rng(0)), []
    for _ in range(2):
        programs.append(rocfuse.compile(build(product, x), arch=arch, cache=False))
        monkeypatch.setattr(GemmFamily, "leaner", lambda *_: None)
    [lean], [whole] = (program.manifest.kernels.values() for program in programs)
    assert whole.resources.scratch_bytes > 0 == lean.resources.scratch_bytes
    config = perf_config.parse(lean.perf_config)
    assert config != SPILLING == replace(config, m=128, n=128)
    first, second = (program.run([x], device="sim")[0] for program in programs)
    assert first.any() and first.tobytes() == second.tobytes()


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
@pytest.mark.parametrize(("dtype", "kpack"), [("f16", 1), ("f16", 2), ("f32", 1)])
def test_a_tile_can_be_halved_whatever_its_instructions(arch, dtype, kpack):
    x = sample(f"512x64x{dtype}", np.random.default_rng(0))
    module = build(lambda o, x: o.matmul(x, o.weight(f"64x128x{dtype}")), x)
    Fuse(arch).run(module)
    [kernel] = dispatch.kernels_in(module.operation)
    config = perf_config.GemmConfig(m=128, n=64, k=64, kpack=kpack, waves=8)
    with module.context, module.operation.location:
        leaner = GemmFamily().leaner(KernelGraph.of(kernel), config, architecture(arch))
    assert leaner == replace(config, m=64)
