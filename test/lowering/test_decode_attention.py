"""Attention for one query: one kernel and one grid for a cache of any length."""

import numpy as np
import pytest
from support.attention import OWN, attention
from support.checked import only_kernel, with_config
from support.graphs import graph
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.graphs import main_graph, single
from rocfuse.dialects.ops.attention import NAME
from rocfuse.types.datatypes import DType

ATTEND = single(NAME, scale=0.25, zero_hidden_rows=True)


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx90a", "f16"), ("gfx1151", "bf16"), ("gfx1030", "f32")]
)
def test_one_grid_serves_short_and_long_caches(arch, dtype):
    types = f"1,3,1,64:{dtype}", *[f"1,1,p,64:{dtype}"] * 2, "p:i1"
    module = symbolic_graph(ATTEND, *types, p=symbol("p", 512, 1, 4096))
    program, random = rocfuse.compile(module, arch), np.random.default_rng(0)
    assert "wavesAlongK" in only_kernel(program).perf_config
    [form] = program.manifest.forms()
    assert isinstance(form.grid, int)
    for keys, first in ((1, 0), (130, 130), (190, 0), (700, 300)):
        shapes = (1, 3, 1, 64), (1, 1, keys, 64), (1, 1, keys, 64)
        inputs = [random.normal(size=shape).astype(DType(dtype).numpy) for shape in shapes]
        inputs[2][0, 0, -1, :2] = 2.0**-20  # subnormal in f16, which gfx90a would flush
        inputs.append(np.arange(keys) >= first)
        pinned = graph(ATTEND, *inputs)
        [result], [expected] = program.run(inputs, "sim"), expect(main_graph(pinned), inputs)
        assert compare(result, expected) is None


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ("numWaves=3,wavesAlongK=2", {"queries": 1}, "must divide numWaves"),
        ("numWaves=8,wavesAlongK=2", {"queries": 17}, "cannot divide mPerBlockG0"),
        ("numWaves=2,wavesAlongK=2", {"queries": 2, "causal": True, "fill": -9.0}, "finite fill"),
    ],
)
def test_an_unsuitable_config_is_refused(config, options, reason):
    with pytest.raises(rocfuse.Error, match=reason):
        rocfuse.compile(with_config(attention(**options), OWN + config, "gfx942"), "gfx942")
