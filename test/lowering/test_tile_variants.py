"""The tiles that a product with symbols gets, beside those of the same product pinned."""

import itertools
import statistics
from functools import partial

import pytest
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.dialects.perf_config import GemmConfig, ReductionConfig
from rocfuse.elements.spaces import MatmulShape, Scores
from rocfuse.lowering.families.attention.defaults import attention_config
from rocfuse.lowering.families.attention.family import by_length
from rocfuse.lowering.families.attention.model import modelled_seconds as attention_seconds
from rocfuse.lowering.families.gemm.model import modelled_seconds
from rocfuse.lowering.families.gemm.routing import product_config
from rocfuse.lowering.families.gemm.variants import by_work
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.atoms import LARGEST
from rocfuse.types.extents.values import substitute

ARCHES = ("gfx942", "gfx1151", "sm_90")


def linear(rows, n=1536, k=768):
    return MatmulShape(1, rows, n, k, DType.F16, None)


def picker(product, arch):
    """From values for the symbols to the config of the variant that is launched there."""
    target = architecture(arch)
    variants = by_work(product, target)
    assert 1 <= len(variants) <= 4 and variants[-1].guard == ()

    def config_at(**values):
        first = next(x for x in variants if all(substitute(n, values) >= 0 for n in x.guard))
        return product_config(product.at(first.values), target)

    return config_at


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("usual", [2, 128, 3000])
def test_the_typical_size_has_its_own_tile_and_others_lose_little(arch, usual):
    config_at = picker(linear(symbol("m", usual, 0, LARGEST)), arch)
    target, card = architecture(arch), typical_gpu(arch)
    assert config_at(m=usual) == product_config(linear(usual), target)

    def loss(m):
        configs = config_at(m=m), product_config(linear(m), target)
        ours, pinned = (modelled_seconds(linear(m), config, card) for config in configs)
        return ours / pinned

    # The loss peaks beside each guard, so a few sizes would tell more of luck than of the tiles.
    rows = [m for m in (*(round(3 * 1.5**n) for n in range(25)), 90000) if 8 * m >= usual]
    assert statistics.geometric_mean(map(loss, rows)) < 1.2
    assert loss(rows[-1]) < 1.15


@pytest.mark.parametrize("arch", ARCHES)
def test_one_typical_row_is_a_reduction_and_many_are_still_tiled(arch):
    config_at = picker(linear(symbol("m", 1, 0, LARGEST)), arch)
    assert isinstance(config_at(m=1), ReductionConfig)
    assert isinstance(config_at(m=2), GemmConfig)
    assert config_at(m=2).m <= 32 < config_at(m=4096).m


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_a_little_more_than_the_typical_work_does_not_take_a_second_round_of_tiles(arch):
    config_at = picker(linear(120 * symbol("m", 128, 1, 2**14), 128, 1408), arch)
    there, card = linear(120 * 168, 128, 1408), typical_gpu(arch)
    configs = config_at(m=168), product_config(there, architecture(arch))
    ours, pinned = (modelled_seconds(there, config, card) for config in configs)
    assert ours < 1.05 * pinned


def test_a_narrow_range_takes_one_variant():
    assert len(by_work(linear(symbol("m", 128, 120, 136)), architecture("gfx942"))) == 1


@pytest.mark.parametrize("usual", [0, 1, 64])
@pytest.mark.parametrize("axis", ["batch", "m", "n", "k"])
def test_each_variant_is_launched_at_the_size_that_it_was_made_for(axis, usual):
    extents = {"batch": 2, "m": 200, "n": 96, "k": 256, axis: symbol("x", usual, 0, 2**16)}
    product = MatmulShape(**extents, dtype=DType.F16, position=None)
    target, config_at = architecture("gfx942"), picker(product, "gfx942")
    for variant in by_work(product, target):
        there = product.at(variant.values).typical
        assert config_at(x=getattr(there, axis)) == product_config(there, target)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("length", [200, 1000, 8192])
def test_attention_with_one_head_has_the_tile_of_a_full_gpu_at_a_large_batch(arch, length):
    batch, n = symbol("batch", 1, 1, LARGEST), symbol("n", 128, 1, LARGEST)
    product = MatmulShape(batch, n, 64, n, DType.F16, None, Scores(n, 64, True))
    values, target = {"batch": 4096, "n": length}, architecture(arch)
    variants = by_length(product, target)
    first = next(x for x in variants if all(substitute(n, values) >= 0 for n in x.guard))
    ours, pinned = (
        attention_config(product.at(x), target, may_split=True) for x in (first.values, values)
    )
    assert ours.m >= 64 and ours.layers == ours.split_k == 1
    # A pinned length can have a tile that takes just its keys, in one trip.
    seconds = partial(attention_seconds, product.at(values), card=typical_gpu(arch))
    assert seconds(ours) < 1.25 * seconds(pinned)


def long_sum(b, *inputs):
    return b.op("hip.matmul", *inputs)


def long_cache(b, *inputs):
    return b.op("rocfuse.attention", *inputs, scale=0.125)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", pytest.param("sm_90", marks=pytest.mark.large)])
@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        (long_sum, ["m, k: f16", "k, n: f16"]),
        pytest.param(
            long_cache, ["m, 1, n, 64: f16", *["m, 1, k, 64: f16"] * 2], marks=pytest.mark.large
        ),
    ],
)
def test_a_split_for_a_long_sum_is_not_launched_for_many_short_ones(body, inputs, arch):
    typical = {"m": 15, "n": 15, "k": 8191}
    symbols = {name: symbol(name, n, 1, LARGEST) for name, n in typical.items()}
    program = rocfuse.compile(symbolic_graph(body, *inputs, **symbols), arch=arch)
    assert program.manifest.workspace_bytes > 0
    for m, n, k in itertools.product((1, 64, 2**14), (1, 64, 2**14), (1, 300, 2**14)):
        plan = program.planner.at({"m": m, "n": n, "k": k})
        tensors = sum(x.bytes for x in (*plan.inputs.values(), *plan.outputs.values()))
        assert plan.manifest.workspace_bytes <= 2**29 + 16 * tensors, (m, n, k)
