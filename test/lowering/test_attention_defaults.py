"""The default config of attention suits the problem's size, on every target."""

import pytest

from rocfuse.elements.spaces import MatmulShape, Scores
from rocfuse.lowering.families.attention.defaults import attention_config
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import DType


def default(arch, heads, queries, keys, may_split=True, causal=False, fills=False):
    scores = Scores(queries, 64, causal, fills)
    product = MatmulShape(heads, queries, 64, keys, DType.F16, None, scores)
    return attention_config(product, architecture(arch), may_split=may_split)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "sm_90"])
@pytest.mark.parametrize("shape", [(3, 197, 197), (8, 100, 850), (6, 32, 1500)])
def test_the_waves_of_a_small_problem_divide_its_keys(arch, shape):
    assert default(arch, *shape).layers > 1


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "gfx1030", "sm_90"])
def test_keys_are_divided_only_where_that_is_needed_and_allowed(arch):
    full = default(arch, 1024, 512, 512)
    assert full.layers == full.split_k == 1
    assert default(arch, 1, 32, 4000).split_k > 1
    assert default(arch, 1, 32, 4000, may_split=False).split_k == 1
    assert default(arch, 1, 128, 128, causal=True).layers > 1
    assert default(arch, 1, 128, 128, causal=True, fills=True).layers == 1
