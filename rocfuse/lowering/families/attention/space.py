"""Tiles of queries and keys, pipelines and splits of the keys, for attention."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.attention.defaults import candidates
from rocfuse.lowering.families.attention.model import modelled_seconds
from rocfuse.lowering.families.attention.rules import ruled_config
from rocfuse.lowering.families.attention.tiling import tilings_of
from rocfuse.lowering.families.gemm.space import covering
from rocfuse.lowering.tile.staging import useful_stages
from rocfuse.lowering.tile.tiling import units_for
from rocfuse.support.errors import Error
from rocfuse.targets import products
from rocfuse.targets.architectures import SIMDS, architecture

_EXTENTS = (16, 32, 64, 128, 256)
_MOST_SUMS = 192
"""The most accumulators in one thread. More would leave no registers for the fragments."""
_MOST_SHARING_SUMS = 112
"""The limit for a thread whose wave is held to half of a SIMD's registers."""


def space(
    product: MatmulShape, default: AttentionConfig, card: products.Gpu
) -> Iterator[tuple[AttentionConfig, float]]:
    assert product.scores is not None
    target, units = architecture(card.arch), card.compute_units
    if default.unsplit:
        layered = _near_decoding(default)
    else:
        base = ruled_config(product, target, large=False)
        layered = (x for x in candidates(product, base, target) if x.layers > 1)
    yield from ((x, modelled_seconds(product, x, card)) for x in layered)
    default = replace(default, layers=1, unsplit=0)
    for m, n, waves, size in itertools.product(
        covering(_EXTENTS, product.m),
        covering(_EXTENTS, product.k),
        (1, 2, 4, 8),
        # 0 takes the smallest instruction.
        [0, *sorted({unit.m for unit in units_for(product.dtype, target)})[1:]],
    ):
        tile = replace(default, m=m, n=n, waves=waves, instruction_size=size, ping_pong=-1)
        try:
            both = tilings_of(tile, product.scores.depth, product.n, product.dtype, target)
        except Error:
            continue
        sums = (both.scores.accumulators + both.sums.accumulators) * both.sums.unit.d_slots
        # Waves beyond those with rows of their own still help to load.
        if sums > _MOST_SUMS or waves > max(both.sums.waves_m, 4):
            continue
        if target.is_amd and sums > _MOST_SHARING_SUMS:
            tile = replace(tile, waves_per_eu=0)
        may_alternate = target.counts_barrier_arrivals and waves == 2 * SIMDS
        tiles, slices = product.batch * ceil_div(product.m, m), ceil_div(product.k, n)
        for parts in {
            max(1, min(x * units // tiles, product.k // 128, slices)) for x in (0, 1, 2, 4)
        }:
            depths = {useful_stages(x, ceil_div(slices, parts)) for x in (1, 2, 3)}
            for stages, holds in itertools.product(depths, (0, 1)):
                config = replace(tile, split_k=parts, stages=stages, hold_queries=holds)
                seconds = modelled_seconds(product, config, card)
                yield config, seconds
                if may_alternate and stages > 1:
                    yield replace(config, ping_pong=1), seconds


def _near_decoding(default: AttentionConfig) -> Iterator[AttentionConfig]:
    splits = {max(1, default.split_k // 2), default.split_k, 2 * default.split_k}
    for fewer, shorter, stages, parts in itertools.product((1, 2), (1, 2), (2, 3), sorted(splits)):
        waves, keys = max(2, default.waves // fewer), default.n // shorter
        yield replace(default, n=keys, waves=waves, layers=waves, stages=stages, split_k=parts)
