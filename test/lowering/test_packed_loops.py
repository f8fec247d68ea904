"""The instructions that a 4-bit weight costs in a matrix-vector loop."""

from pathlib import Path

import pytest


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_a_weight_takes_few_instructions(arch, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gfx_loops import measure
    from loops.cases import Packed

    result = measure(Packed(1, 2048, 32768), arch, None, None)
    assert result.missed == []
    assert 1 < result.rocfuse.loop.valu <= 2.5
