"""The config that attention gets when it has none.

It depends on the op alone, never on what is fused with it, since it fixes the bits. A table of
rules gives a tile that fits the target, and a model chooses among that and its neighbours.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import geometric_mean

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.index import Index
from rocfuse.elements.position import Position
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above, power_of_two_below
from rocfuse.lowering.families.attention.layered import MOST_JOINED_PARTS
from rocfuse.lowering.families.attention.model import modelled_seconds, tile_count
from rocfuse.lowering.families.attention.resources import resources_of, unit_of
from rocfuse.lowering.families.attention.rules import ruled_config
from rocfuse.lowering.families.gemm.defaults import lds_room
from rocfuse.lowering.tile.tiling import units_for
from rocfuse.lowering.variants.variant import typical_near
from rocfuse.targets.architectures import KIB, Architecture, round_up
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import of, possibly, symbols_in

_WAVES = ((4, 1), (8, 1), (4, 2), (8, 2), (4, 4), (8, 4))
"""The waves of a workgroup, and the layers that they form along the keys."""
_KEYS = (32, 64, 128)
"""The keys that a wave takes on each trip of a loop."""
_MOST_KEYS = 512
_NEAR = (1 / 3, 3)
"""A config for a dynamic dimension also has to serve at these multiples of its typical value."""
_ROOMY_REGISTERS = {"nvvm": 272, "rocdl": 176}
"""Estimates up to these do not spill. ptxas saves some at its limit, and LLVM can need more."""
_LEAST_KEYS_IN_A_PART = 180
_MOST_DECODED_ROWS, _MOST_DECODED_KEYS, _MOST_DECODING_WAVES = 16, 64, 4


def attention_config(
    product: MatmulShape, target: Architecture, *, may_split: bool
) -> AttentionConfig:
    """Choose for the symbols' typical values."""
    usual = product.typical
    assert usual.scores is not None
    large, base = (ruled_config(usual, target, x) for x in (True, False))
    # The model knows nothing of wider instructions or ping-pong, and their tiles come untimed.
    if large != base and tile_count(usual, large) >= typical_gpu(target.name).processors:
        return _no_larger(large, usual, target)
    near = (
        product.at({x.name: of(typical_near(x, x.typical * factor))}).typical
        for x in symbols_in(product.work)
        for factor in _NEAR
    )
    shapes = (replace(x, position=_nowhere) for x in (usual, *near))
    return _best((*shapes,), base, target, may_split, bool(symbols_in(product.k)))


def _nowhere(*place: Index) -> Position:
    """Stands for every product's own, so that equal shapes share an answer."""
    raise AssertionError("a config does not depend on positions")


@functools.lru_cache(maxsize=1024)  # a model repeats its layers
def _best(
    shapes: tuple[MatmulShape, ...],
    base: AttentionConfig,
    target: Architecture,
    may_split: bool,
    is_open: bool,
) -> AttentionConfig:
    """The first shape is the typical one, and counts as much as all the others."""
    (usual, *near), card = shapes, typical_gpu(target.name)

    def rank(config: AttentionConfig) -> float:
        others = [modelled_seconds(shape, config, card) for shape in near]
        return modelled_seconds(usual, config, card) * geometric_mean(others or [1])

    return min(candidates(usual, base, target, may_split=may_split, is_open=is_open), key=rank)


def candidates(
    product: MatmulShape,
    base: AttentionConfig,
    target: Architecture,
    *,
    may_split: bool = True,
    is_open: bool = False,
) -> Iterator[AttentionConfig]:
    """Vary the rules' config. If `is_open`, there may be more keys than `product` has."""
    units, ruled = typical_gpu(target.name).processors, _no_larger(base, product, target)
    # Resources are judged for the longest loop that a kernel may run.
    longest = replace(product, k=product.k + _MOST_KEYS * base.stages) if is_open else product
    known = resources_of(replace(longest, k=longest.k + _MOST_KEYS), base, target)
    registers = max(known.registers, _ROOMY_REGISTERS[target.dialect])
    if not unit_of(base, product.dtype, target).has_matrix_instruction:
        registers = known.registers  # LLVM loads operands ahead, which the estimate does not count

    def fits(config: AttentionConfig) -> bool:
        needs = resources_of(longest, config, target)
        return needs.registers <= registers and needs.lds_bytes <= lds_room(target)

    # Parts take a workspace, which is not worth what they would gain by evening out a full GPU.
    is_idle = may_split and tile_count(product, ruled) <= units
    deepest = max(1, product.k // _LEAST_KEYS_IN_A_PART) if is_idle else 1
    for tile in dict.fromkeys([ruled, *filter(fits, _tiles(product, base, target, is_open))]):
        tiles, slices = tile_count(product, tile), ceil_div(product.k, tile.n)
        splits = (1, units // (2 * tiles), units // tiles, 2 * units // tiles)
        for split in sorted({max(1, min(x, deepest, slices)) for x in splits}):
            yield replace(tile, split_k=split)


def _no_larger(
    config: AttentionConfig, product: MatmulShape, target: Architecture
) -> AttentionConfig:
    least_m = unit_of(config, product.dtype, target).m
    m = min(config.m, max(least_m, power_of_two_above(product.m)))
    return replace(config, m=m, n=min(config.n, max(32, power_of_two_above(product.k))))


def _tiles(
    product: MatmulShape, base: AttentionConfig, target: Architecture, is_open: bool
) -> Iterator[AttentionConfig]:
    assert product.scores is not None
    unit = unit_of(base, product.dtype, target)
    step, most_m = math.lcm(unit.n, unit.k), max(unit.m, power_of_two_above(product.m))
    holds = (0, 1) if unit.has_matrix_instruction else (base.hold_queries,)
    for (waves, layers), bands in itertools.product(_WAVES, (1, 2)):
        m = waves // layers * bands * unit.m
        if layers > 1 and (m > most_m or product.scores.fills_past_diagonal):
            continue
        if is_open and m > max(base.m, 64):
            continue
        # One trip over all the keys needs no rescaling, and pads them least.
        whole = round_up(ceil_div(product.k, layers), step)
        if whole * (layers - 1) >= product.k:
            continue  # a layer would have no keys
        looped = {min(base.n, _KEYS[0]), *_KEYS}
        if is_open:
            # A sequence may be far shorter than a long tile.
            lengths = {x for x in looped if x * layers <= _KEYS[-1]}
        else:
            lengths = {whole, *(x for x in looped if x < whole)}
        for keys, held in itertools.product(sorted(lengths), holds):
            if keys * layers <= _MOST_KEYS:
                tile = {"m": min(m, most_m), "n": keys * layers, "waves": waves, "layers": layers}
                yield replace(base, **tile, stages=min(base.stages, 2), hold_queries=held)


def decode_config(product: MatmulShape, target: Architecture) -> AttentionConfig | None:
    """For one query, if the heads cannot fill the GPU. It serves any number of keys."""
    assert product.scores is not None
    units, unit = typical_gpu(target.name).compute_units, units_for(product.dtype, target)[0]
    if possibly(product.scores.queries != 1) or symbols_in(product.batch, product.m):
        return None
    # A tile of keys and values is as large as lets three of them wait in LDS or in registers.
    room = 64 * KIB if target.lds_bytes > 192 * KIB else 32 * KIB
    heads = sum(power_of_two_above(max(n, unit.n)) for n in (product.scores.depth, product.n))
    keys = min(power_of_two_below(room // (heads * product.dtype.bytes)), _MOST_DECODED_KEYS)
    waves = min(keys // unit.n, _MOST_DECODING_WAVES)
    if (
        product.m > _MOST_DECODED_ROWS
        or product.batch > units
        or waves < 2
        or product.scores.is_causal
    ):
        return None
    return AttentionConfig(
        m=round_up(product.m, unit.m),
        n=keys,
        waves=waves,
        layers=waves,
        stages=3,
        split_k=min(units // product.batch, MOST_JOINED_PARTS),
        unsplit=3,
        fast_exp2=1,
    )
